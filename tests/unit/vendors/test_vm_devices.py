"""Whole GPUs and VFs for VMs: their names, their nodes and their probe."""

from dataclasses import replace

import pytest

from gpusteward.host import pci, vfio
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.types import ContainerEdits, VfioDevice

PCI_IDS = """\
10de  NVIDIA Corporation
\t25b6  GA107GL [A2 / A16]
\t\t10de 14a9  A16
"""


def group_of(node, address):
    return node.host.link_name(f"{pci.DEVICES}/{address}/iommu_group")


NAMES = {
    "a10": ("nvidia.com/GA102GL_A10", "10DE:2236", "NVIDIA A10"),
    "t4": ("nvidia.com/TU104GL_TESLA_T4", "10DE:1EB8", "Tesla T4"),
    "mi210": ("amd.com/gpu_pf", "1002:740F", ""),
    "flex-170": ("gpu.intel.com/pf", "8086:56C0", "Intel Data Center GPU Flex 170"),
}


@pytest.mark.parametrize(("model", "names"), NAMES.items(), ids=list(NAMES))
async def test_a_gpu_on_vfio_has_its_vendors_names_and_is_proven(rig, model, names):
    node = rig(f"{model},vfio=all")
    gpu, address = node.passed_through(), node.function().address
    (device,) = gpu.devices
    assert (device.resource, device.vfio.selector, gpu.model) == names
    assert device.id == (group_of(node, address) if model == "mi210" else address)
    assert (gpu.driver_mode, gpu.problem, device.vfio.address) == ("vm-passthrough", None, address)
    result = await vm_devices.probe(node.host, device)
    assert (result.result, result.depth) == ("Pass", "driver")
    assert node.machine.journal == []


@pytest.mark.parametrize("model", ["rtx-4090", "t4", "a10", "l40s", "a100", "h100"])
async def test_a_model_has_one_name_with_its_driver_and_without(rig, model):
    assert rig(f"{model},vfio=all").passed_through().model == (await rig(model).gpu()).model


def test_an_unlisted_board_is_named_by_the_hosts_database_or_else_by_its_id(rig):
    node = rig("a10,vfio=all")
    function = replace(node.function(), device_id=0x25B6)
    assert node.passed_through(function).devices[0].resource == "nvidia.com/25b6"
    node.machine.override("/usr/share/misc/pci.ids", PCI_IDS)
    gpu = node.passed_through(function)
    assert gpu.devices[0].resource == "nvidia.com/GA107GL_A2___A16"
    assert gpu.model == "NVIDIA A2 / A16"


@pytest.mark.parametrize(
    ("hardware", "resource"),
    [("mi210,driver=gim,vfs=1", "amd.com/gpu_vf"), ("flex-170,vfs=2", "gpu.intel.com/vf")],
)
async def test_a_vf_has_a_resource_of_its_own(rig, hardware, resource):
    node = rig(hardware)
    address = pci.virtual_functions(node.host, node.function().address)[0]
    await vfio.bind(node.host, address)
    (device,) = node.passed_through(pci.read_function(node.host, address)).devices
    assert (device.resource, device.vfio.address) == (resource, address)
    assert (await vm_devices.probe(node.host, device)).passed


@pytest.mark.parametrize("iommufd", [True, False])
def test_a_vm_gets_each_node_of_the_card_once(rig, iommufd):
    node = rig("rtx-4090,vfio=all" + ("" if iommufd else ",iommufd=off"))
    nodes = node.passed_through().devices[0].edits.nodes
    expected = ["/dev/vfio/vfio", f"/dev/vfio/{group_of(node, node.function().address)}"]
    if iommufd:  # the second is the audio function's
        expected += ["/dev/iommu", "/dev/vfio/devices/vfio0", "/dev/vfio/devices/vfio1"]
    assert [file.path for file in nodes] == expected
    assert len({file.key for file in nodes}) == len(nodes)


def test_the_text_that_goes_into_stored_fingerprints_keeps_its_form(rig):
    node = rig("rtx-4090,vfio=all,iommufd=off")
    drivers = '[["0000:17:00.1", "vfio-pci"]]'
    nodes = '[["container", "/dev/vfio/vfio", [125, 196]], ["group", "/dev/vfio/5", [126, 5]]]'
    assert node.poll().layouts == {"0000:17:00.0": f"[{drivers}, {nodes}]"}


async def test_a_group_that_a_vm_has_open_passes(rig):
    node = rig("a10,vfio=all")
    node.machine.start_process("qemu-kvm", 0)
    result = await vm_devices.probe(node.host, node.passed_through().devices[0])
    assert result.passed
    assert "a VM has" in result.message


async def test_the_probe_has_only_the_devices_nodes(rig):
    node = rig("a10,vfio=all")
    (device,) = node.passed_through().devices
    nodes = tuple(file for file in device.edits.nodes if file.key != "container")
    result = await vm_devices.probe(node.host, replace(device, edits=ContainerEdits(nodes)))
    assert result.result == "Fault"
    assert "/dev/vfio/vfio" in result.message


async def test_a_companion_on_a_host_driver_is_noticed_and_named(rig):
    node = rig("rtx-4090,vfio=all")
    (device,), before = node.passed_through().devices, node.poll()
    audio = device.id[:-1] + "1"
    await vfio.restore(node.host, audio)
    assert node.poll() != before
    for result in (node.passed_through().problem, await vm_devices.probe(node.host, device)):
        assert (result.result, result.reason) == ("Fault", "GroupNotViable")
        assert audio in result.message
        assert "snd_hda_intel" in result.message


def test_a_vm_is_not_given_another_vendors_card_with_its_own(rig):
    node = rig("a10+mi210,group=pairs,vfio=all")
    problem = node.passed_through().problem
    assert problem.reason == "GroupShared"
    assert node.machine.gpus[1].address in problem.message


LABELS = {
    "a10:2,vfio=all": {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.count": None},
    "a10:3,vfio=0": {"nvidia.com/gpu.count": "2", "nvidia.com/gpu.product": "NVIDIA-A10"},
    "mi210:2,vfio=all": {"amd.com/gpu.device-id": "740f", "amd.com/gpu.vram": None},
    "flex-170,vfio=all": {
        "gpu.intel.com/product": "Flex_170",
        "intel.feature.node.kubernetes.io/gpu": None,
    },
}


@pytest.mark.parametrize(("hardware", "labels"), LABELS.items(), ids=list(LABELS))
async def test_labels_promise_containers_only_what_they_can_have(rig, hardware, labels):
    given = (await rig(hardware).discover()).labels
    assert {key: given.get(key) for key in labels} == labels


def test_kubevirt_finds_the_devices_in_its_variable():
    cards = [VfioDevice("0000:3b:00.0", "1002:740F"), VfioDevice("0000:5e:00.0", "1002:740F")]
    assert vm_devices.environment("amd.com/gpu_pf", cards) == {
        "PCI_RESOURCE_AMD_COM_GPU_PF": "0000:3b:00.0,0000:5e:00.0"
    }
    mdev = VfioDevice("a-uuid", "NVIDIA A10-12Q", mediated=True)
    assert vm_devices.environment("nvidia.com/NVIDIA_A10-12Q", [mdev]) == {
        "MDEV_PCI_RESOURCE_NVIDIA_COM_NVIDIA_A10-12Q": "a-uuid"
    }
