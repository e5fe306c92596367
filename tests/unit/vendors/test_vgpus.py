"""NVIDIA's vGPUs, through each of the driver's three interfaces."""

import errno
import itertools

import pytest

from gpusteward.host.base import HostError
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.nvidia import vgpu, vgpu_sysfs
from gpusteward.vendors.nvidia.nvml import VgpuType
from gpusteward_lab.hardware.file_tree import Link

CARDS = {
    "t4": ("T4-8Q", "T4-4Q", "nvidia.com/GRID_T4-8Q", "GRID T4-8Q"),
    "a10": ("A10-12Q", "A10-6Q", "nvidia.com/NVIDIA_A10-12Q", "NVIDIA A10-12Q"),
    "l40s": ("L40S-24Q", "L40S-12Q", "nvidia.com/NVIDIA_L40S-24Q", "10DE:26B9"),
}
each_interface = pytest.mark.parametrize("model", CARDS)


async def set_vgpus(node, counts):
    await node.vendor.vgpu_manager.set_vgpus(node.context, await node.gpu(), counts)
    return await node.gpu()


def failing_once(write, after):
    made = itertools.count()

    def wrapped(path, text):
        if next(made) == after:
            raise OSError(errno.EIO, "Input/output error")
        write(path, text)

    return wrapped


def ids(gpu):
    return {device.id for device in gpu.devices}


@each_interface
async def test_an_undivided_gpu_tells_its_types_and_needs_no_cuda(rig, model):
    node, (half, quarter, *_) = rig(f"{model},driver=vgpu"), CARDS[model]
    discovery = await node.discover()
    (gpu,) = discovery.gpus
    assert (gpu.driver_mode, gpu.devices, gpu.problem, gpu.layout) == ("vm-vgpu", (), None, "")
    assert (gpu.vgpu_types[half], gpu.vgpu_types[quarter]) == (2, 4)
    assert (discovery.common_edits.items, discovery.toolkit) == ((), None)
    assert "nvidia.com/gpu.product" in discovery.labels
    assert not [key for key in discovery.labels if "cuda" in key]
    assert node.machine.journal == []


@each_interface
async def test_vgpus_are_made_named_proven_and_made_only_once(rig, model):
    node, (half, _, resource, selector) = rig(f"{model}:2,driver=vgpu"), CARDS[model]
    before = node.poll()
    gpu = await set_vgpus(node, {half: 2})
    assert (gpu.layout, gpu.problem, len(ids(gpu))) == (f"2 x {half}", None, 2)
    assert gpu.vgpu_types[half] == 2  # although sysfs now lists none
    for device in gpu.devices:
        guest = device.vfio
        assert (device.resource, guest.selector, guest.vgpu_type) == (resource, selector, half)
        assert (guest.address, guest.mediated) == (device.id, model != "l40s")
        assert (await vm_devices.probe(node.host, device)).passed
    changed = [key for key, text in node.poll().layouts.items() if text != before.layouts[key]]
    assert changed == [gpu.function.address]

    writes = node.machine.journal
    assert await set_vgpus(node, {half: 2}) == gpu
    assert node.machine.journal == writes


@each_interface
async def test_vgpus_that_are_right_stay_even_under_a_vm(rig, model):
    node, (half, quarter, *_) = rig(f"{model},driver=vgpu"), CARDS[model]
    first = await set_vgpus(node, {quarter: 1})
    node.machine.fault("held", 0)
    more = await set_vgpus(node, {quarter: 2, quarter.replace("Q", "A"): 2})
    assert ids(first) < ids(more)
    assert len(more.devices) == 4
    node.machine.fault("held", 0, clear=True)
    assert (await set_vgpus(node, {quarter: 1})).layout == f"1 x {quarter}"
    assert (await set_vgpus(node, {half: 2})).layout == f"2 x {half}"


@each_interface
async def test_vgpus_have_the_same_ids_after_a_reboot(rig, model):
    node, counts = rig(f"{model},driver=vgpu"), {CARDS[model][0]: 2}
    before = ids(await set_vgpus(node, counts))
    node.machine.reboot()
    assert ids(await set_vgpus(node, counts)) == before


@each_interface
async def test_a_change_that_is_cut_short_at_any_write_resumes(rig, model, monkeypatch):
    half, quarter, *_ = CARDS[model]
    for allowed in range(5):  # three removals and two creations
        node = rig(f"{model},driver=vgpu")
        await set_vgpus(node, {quarter: 3})

        monkeypatch.setattr(node.host, "write", failing_once(node.host.write, allowed))
        with pytest.raises(HostError, match="Input/output error"):
            await set_vgpus(node, {half: 2})
        assert (await set_vgpus(node, {half: 2})).layout == f"2 x {half}"


@each_interface
async def test_vgpus_and_vfs_are_removed_without_nvml(rig, model):
    node = rig(f"{model},driver=vgpu")
    await set_vgpus(node, {CARDS[model][0]: 2})
    node.machine.fault("version-mismatch")
    assert (await node.gpu()).problem.reason == "VersionMismatch"
    await set_vgpus(node, {})
    assert node.machine.boot.vgpus == {}
    assert (node.function().enabled_vfs, node.function().driver) == (0, "nvidia")


async def test_a_containers_own_script_manages_the_vfs(rig):
    node = rig("a10,driver=container")
    node.machine.stop_driver()
    node.machine.start_driver("vgpu")
    assert (await set_vgpus(node, {})).function.enabled_vfs == 0
    assert (await set_vgpus(node, {"A10-24Q": 1})).layout == "1 x A10-24Q"


async def test_without_the_script_the_kernel_is_asked_for_vfs(rig):
    node = rig("a10,driver=vgpu")
    node.machine.override("/usr/lib/nvidia/sriov-manage", None)
    with pytest.raises(HostError, match=r"sriov-manage is not installed.*sriov_numvfs"):
        await set_vgpus(node, {"A10-24Q": 1})


async def test_a_script_that_strands_the_gpu_is_reported(rig, monkeypatch):
    node = rig("a10,driver=vgpu")

    async def execute(argv, **_):
        node.machine.override(f"{node.function().path}/driver", Link("../drivers/pci-pf-stub"))
        raise HostError(f"{argv[0]} failed")

    monkeypatch.setattr(node.host, "execute", execute)
    with pytest.raises(HostError, match=r"sriov-manage failed, and left .* bound to pci-pf-stub"):
        await set_vgpus(node, {"A10-24Q": 1})


async def test_a_driver_that_never_offers_types_is_named(rig, monkeypatch):
    monkeypatch.setattr(vgpu, "_TYPES_TIMEOUT", 0.05)
    node = rig("t4,driver=vgpu")
    node.machine.override(f"{node.function().path}/mdev_supported_types", None)
    node.machine.override(f"{node.function().path}/sriov_totalvfs", None)
    with pytest.raises(HostError, match="offers no vGPU type"):
        await set_vgpus(node, {"T4-8Q": 2})


REFUSALS = {
    "an unknown type": ("a10,driver=vgpu", {"A10-13Q": 1}, "no type A10-13Q; .* A10-12Q"),
    "too many": ("a10,driver=vgpu", {"A10-12Q": 2, "A10-12A": 1}, "at most 2 fit"),
    "two sizes": ("a10,driver=vgpu", {"A10-12Q": 1, "A10-6Q": 1}, "of one size"),
    "two kinds": ("a100,driver=vgpu", {"A100DX-40C": 1, "A100DX-3-40C": 1}, "both MIG-backed"),
    "the wrong driver": ("a10", {"A10-12Q": 2}, "no vGPU host driver"),
}


@pytest.mark.parametrize(("hardware", "counts", "message"), REFUSALS.values(), ids=list(REFUSALS))
async def test_a_bad_request_writes_nothing(rig, hardware, counts, message):
    node = rig(hardware)
    with pytest.raises(HostError, match=message):
        await set_vgpus(node, counts)
    assert node.machine.journal == []


def test_types_that_need_mig_are_told_from_the_others():
    names = ("GRID A100-40C", "GRID A100-1-5C", "GRID A100-1-5CME", "NVIDIA RTX6000-Ada-48Q")
    types = [VgpuType(number, name, 1) for number, name in enumerate(names)]
    assert list(filter(vgpu.is_mig_backed, vgpu_sysfs.capacities(types))) == [
        "A100-1-5C",
        "A100-1-5CME",
    ]
