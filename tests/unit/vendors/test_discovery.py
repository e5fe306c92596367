"""What each vendor finds, and the labels that it gives."""

import contextlib

import pytest

from gpusteward.agent.devices.topology import prefer
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.agent.standalone import discover, examine
from gpusteward.clock import Clock
from gpusteward.host import ioctl, pci
from gpusteward.vendors.amd import ioctls as amd_ioctls
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.intel import ioctls as intel_ioctls
from gpusteward.vendors.names import is_hardware_label
from gpusteward.vendors.nvidia.labels import family
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.file_tree import Link
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine


def context(machine):
    return HostContext(SimulatedHost(machine), "/run/nvidia/driver")


def path_of(machine, index):
    return f"/sys/bus/pci/devices/{machine.gpus[index].address}"


LABELS = {
    "rtx-4090,driver=container": {
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.product": "NVIDIA-GeForce-RTX-4090",
        "nvidia.com/gpu.family": "ada-lovelace",
        "nvidia.com/gpu.mode": "graphics",
        "nvidia.com/gpu.machine": "Lab-Server",
        "nvidia.com/mig.capable": "false",
        "nvidia.com/gpu.clique": None,
    },
    "t4:3+a100:2": {
        "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB",
        "nvidia.com/gpu.count": "2",
        "gpusteward.io/model.Tesla-T4": "3",
        "gpusteward.io/model.NVIDIA-A100-SXM4-80GB": "2",
    },
    "a100+t4:2,mig=on": {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.count": "2"},
    "mi300x:2": {
        "amd.com/gpu.vram": "192G",
        "amd.com/gpu.cu-count": "304",
        "amd.com/gpu.simd-count": "1216",
        "amd.com/gpu.device-id": "74a1",
        "amd.com/gpu.family": "AI",
        "amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM",
        "amd.com/gpu.driver-version": "6.10.5",
        "amd.com/gpu.compute-memory-partition": "spx_nps1",
        "amd.com/gpu.compute-partitioning-supported": "true",
        "beta.amd.com/gpu.vram.192G": "2",
        "beta.amd.com/gpu.firmware.MEC.fw.177": "2",
        "feature.node.kubernetes.io/amd-gpu-mi300x": "true",
    },
    "mi300x:2,partition=dpx": {
        "amd.com/gpu.vram": "96G",
        "amd.com/gpu.cu-count": "152",
        "beta.amd.com/gpu.cu-count.152": "4",
        "beta.amd.com/gpu.device-id.74a1": "2",
    },
    "mi210+mi300x": {
        "amd.com/gpu.vram": None,
        "amd.com/gpu.vram.64G": "1",
        "amd.com/gpu.vram.192G": "1",
        "amd.com/gpu.compute-memory-partition": None,
    },
    "flex-170:2+arrow-lake": {
        "intel.feature.node.kubernetes.io/gpu": "true",
        "gpu.intel.com/product": "Flex_170",
        "gpu.intel.com/family": "Flex_Series",
        "gpu.intel.com/device.count": "2",
        "gpu.intel.com/device-id.0380-56c0.count": "2",
        "gpu.intel.com/device-id.0300-7d67.present": "true",
    },
}


@pytest.mark.parametrize(("hardware", "expected"), LABELS.items(), ids=list(LABELS))
async def test_labels(hardware, expected):
    machine = Machine(f"n={hardware}")
    if machine.spec.driver_container:
        machine.start_driver("compute")
    node = await discover(context(machine))
    assert {key: node.labels.get(key) for key in expected} == expected
    assert [key for key in node.labels if not is_hardware_label(key)] == []
    assert node.warnings == ()


async def test_labels_and_indices_do_not_depend_on_enumeration_order():
    seen, minors = set(), set()
    for seed in range(20):
        machine = Machine("n=arrow-lake+rtx-4090+t4:2+l40s+mi210+mi300x", shuffle=seed)
        node = await discover(context(machine))
        cards = [(card.index, card.function.address, card.uuid) for card in node.gpus]
        seen.add((*node.labels.items(), *cards))
        minors.add(tuple(gpu.minor for gpu in machine.gpus))
    assert len(minors) > 5
    assert len(seen) == 1


async def test_a_console_card_does_not_give_the_node_its_product():
    machine = Machine("n=rtx-4090+t4")
    machine.override(f"{path_of(machine, 0)}/boot_vga", "1\n")
    assert (await discover(context(machine))).labels["nvidia.com/gpu.product"] == "Tesla-T4"


@pytest.mark.parametrize("hardware", ["t4", "mi210", "flex-170", "arc-b60"])
@pytest.mark.parametrize("file", ["device", "vendor", "class", "numa_node"])
async def test_an_unreadable_id_never_costs_the_gpu(hardware, file):
    machine = Machine(f"n={hardware}")
    machine.override(f"{path_of(machine, 0)}/{file}", None)
    decision = await examine(context(machine), probe=True)
    assert [offer.objection for offer in decision.plugin.devices.values()] == [""]


async def test_an_unreadable_id_costs_its_label_and_a_warning():
    node = await discover(context(Machine("n=mi210", faults=["pci-id-unreadable"])))
    assert "amd.com/gpu.device-id" not in node.labels
    assert node.labels["amd.com/gpu.cu-count"] == "104"
    assert "PCI id" in node.warnings[0]


async def test_an_unknown_model_is_looked_up_on_the_host_or_costs_a_warning():
    machine = Machine("n=flex-170")
    machine.override(f"{path_of(machine, 0)}/device", "0xabcd\n")
    node = await discover(context(machine))
    assert node.gpus[0].devices
    assert "model" in node.warnings[0]
    ids = "8086  Intel\n\t0001  First\n\t\t8086 abcd  Sub\n\tabcd  New GPU\n"
    ids += "9999  Other\n\tabcd  Wrong\n"
    machine.override("/usr/share/misc/pci.ids", ids)
    assert (await discover(context(machine))).labels["gpusteward.io/model.New-GPU"] == "1"


async def test_a_name_that_is_no_label_costs_only_that_label():
    machine = Machine("n=mi210")
    machine.override(f"{path_of(machine, 0)}/product_name", "Radeon™ Pro / Duo\n")
    node = await discover(context(machine))
    assert "amd.com/gpu.product-name" not in node.labels
    assert node.labels["amd.com/gpu.vram"] == "64G"
    assert "not a valid label" in node.warnings[0]


async def test_a_radeon_is_named_from_libdrm():
    machine = Machine("n=mi210")
    machine.override(f"{path_of(machine, 0)}/product_name", None)
    machine.override(
        "/usr/share/libdrm/amdgpu.ids", "740F,\t01,\tNo\n740F,\t02,\tAMD Radeon (TM) X\n"
    )
    labels = (await discover(context(machine))).labels
    assert labels["amd.com/gpu.product-name"] == "AMD_Radeon_TM_X"


async def test_different_amd_layouts_get_different_resource_names():
    machine = Machine("n=mi300x:2,partition=dpx")
    machine.override(f"{path_of(machine, 1)}/current_compute_partition", "QPX\n")
    decision = await examine(context(machine), probe=False)
    offered = {(device.gpu.index, device.resource) for device in decision.plugin.devices.values()}
    assert offered == {(0, "amd.com/dpx_nps1"), (1, "amd.com/qpx_nps1")}
    assert (
        decision.health.node.gpus[1].shortfall
        == "QPX should give 4 partitions, but the kernel made 2"
    )


async def test_one_gpu_that_hangs_nvml_does_not_hide_the_others(monkeypatch):
    machine = Machine("n=t4:3", faults=["hang@1"])
    run = SimulatedHost.run

    async def short_timeout_for_that_gpu(self, task, request, view, deadline):
        hangs = f"/dev/nvidia{machine.gpus[1].minor}" in view.nodes
        return await run(self, task, request, view, 0.05 if hangs else deadline)

    monkeypatch.setattr(SimulatedHost, "run", short_timeout_for_that_gpu)
    decision = await examine(context(machine), probe=True)
    reasons = [decision.health.records[gpu.uuid].verdict.reason for gpu in machine.gpus]
    assert reasons == ["Proven", "DriverUnresponsive", "Proven"]


async def test_a_vgpu_guest_names_its_hosts_driver():
    machine = Machine("n=a10")
    config = bytearray(machine.tree.read(f"{path_of(machine, 0)}/config").ljust(256, b"\0"))
    records = b"\x07\x03\x00" + b"\x00\x16" + b"550.163.02" + b"r553_74".ljust(10, b"\0")
    capability = bytes([0x09, 0, 5 + len(records)]) + b"VF" + records
    config[0x06], config[0x34], config[0x40:0x42] = 0x10, 0x40, b"\x01\x68"
    config[0x68 : 0x68 + len(capability)] = capability
    machine.override(f"{path_of(machine, 0)}/config", bytes(config))
    labels = (await discover(context(machine))).labels
    assert labels["nvidia.com/vgpu.present"] == "true"
    assert labels["nvidia.com/vgpu.host-driver-version"] == "550.163.02"
    assert labels["nvidia.com/vgpu.host-driver-branch"] == "r553_74"


@pytest.mark.parametrize("driver", [None, Link("../drivers/nouveau")])
async def test_a_gpu_without_its_driver_says_which_it_needs(driver):
    machine = Machine("n=t4")
    machine.override(f"{path_of(machine, 0)}/driver", driver)
    node = await discover(context(machine))
    (target,) = node.gpus[0].probe_targets
    assert (target.problem.result, target.problem.reason) == ("CouldNotCheck", "DriverNotLoaded")
    assert "nvidia.com/gpu.product" not in node.labels


async def test_a_function_divided_into_vfs_is_left_alone():
    machine = Machine("n=flex-170,vfs=2")
    assert (
        "2 virtual functions"
        in (await examine(context(machine), probe=False)).health.node.gpus[0].config.left_alone
    )


async def test_links_and_bridges_reach_the_preferred_allocation():
    cards = (await discover(context(Machine("n=h100:8")))).gpus
    assert {tuple(card.links.values()) for card in cards} == {(18,) * 7}
    available = {str(index): cards[index] for index in (0, 2, 4, 6, 7)}
    assert sorted(prefer(available, [], 2)) == ["6", "7"]


def test_nvidia_families():
    capabilities = [(7, 0), (7, 5), (8, 6), (8, 9), (12, 0), (99, 0)]
    expected = ["volta", "turing", "ampere", "ada-lovelace", "blackwell", "undefined"]
    assert [family(*capability) for capability in capabilities] == expected


def test_ioctl_numbers_are_those_of_the_kernels_headers():
    assert ioctl.DRM_IOCTL_VERSION == 0xC0406400
    assert (amd_ioctls.AMDGPU_INFO, amd_ioctls.KFD_GET_VERSION) == (0x40206445, 0x80084B01)
    assert (intel_ioctls.I915_GETPARAM, intel_ioctls.XE_DEVICE_QUERY) == (0xC0106446, 0xC0286440)


@pytest.mark.parametrize("model", ["a10,driver=vgpu,vfs=32", "flex-170,vfs=2"])
@pytest.mark.parametrize("moment", ["has lost its link", "vanishes as it is read"])
async def test_a_vf_that_is_being_removed_is_not_taken_for_a_gpu(monkeypatch, model, moment):
    machine = Machine(f"n={model}")
    host = SimulatedHost(machine)
    last = pci.virtual_functions(host, machine.gpus[0].address)[-1]
    link, lstat = f"{pci.DEVICES}/{last}/physfn", host.lstat

    def removing(path):
        if path == link:
            machine.override(f"{pci.DEVICES}/{last}", None)
        return lstat(path)

    if moment == "has lost its link":
        machine.override(link, None)
    else:
        monkeypatch.setattr(host, "lstat", removing)
    observer = HardwareObserver(HostContext(host, "/run/nvidia/driver"), DRIVERS.values(), Clock())
    with contextlib.closing(observer):
        seen = [
            function
            for vendor in (await observer.observe(60)).vendors
            for function in vendor.polled.functions
        ]
    assert [function.address for function in seen if not function.parent] == [
        machine.gpus[0].address
    ]
