"""MIG instances on simulated GPUs: finding them, making them, and changing the mode."""

import errno

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig, Share
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.profile import Rule
from gpusteward.host.base import HostError
from gpusteward.vendors.abilities import AdvertisedDevice
from gpusteward.vendors.nvidia.mig import apply, profiles
from gpusteward_lab.hardware.abi import nvml_mig
from gpusteward_lab.hardware.abi.library import StatusError
from gpusteward_lab.hardware.kernel import mig as simulated_mig

WHOLE = Mig(enabled=False)


@pytest.fixture(autouse=True)
def no_retry_delays(monkeypatch):
    monkeypatch.setattr(apply, "_RETRY_DELAYS", (0, 0, 0))


async def steps_to(node, mig):
    gpu = await node.gpu()
    address = gpu.function.address
    status = GPUStatus(
        address, "nvidia", 0, memory_mib=gpu.memory_mib, slices=gpu.slices, mig=gpu.mig
    )
    mig = Mig(devices=mig) if isinstance(mig, dict) else mig
    return node.vendor.partitioner.plan_layouts(
        [status], {address: Rule(mig=mig)}, DesiredConfig()
    ).steps


async def partition(node, mig):
    (step,) = await steps_to(node, mig)
    await node.vendor.partitioner.partition(node.context, step)
    assert await steps_to(node, mig) == ()
    return await node.gpu()


def calls(node, part):
    return [write for write in node.machine.journal if part in str(write)]


def ids(gpu):
    return {device.id for device in gpu.devices}


async def test_instances_are_found_named_and_each_is_proven_through_its_own_nodes(rig):
    node = rig("a100,mig=3g.40gb+1g.10gb.me")
    discovery = await node.discover()
    (gpu,) = discovery.gpus
    assert (gpu.layout, gpu.width, gpu.problem) == ("1 x 1g.10gb+me, 1 x 3g.40gb", 8, None)
    assert {(device.resource, device.resource_if_mixed) for device in gpu.devices} == {
        ("nvidia.com/gpu", "nvidia.com/mig-3g.40gb"),
        ("nvidia.com/gpu", "nvidia.com/mig-1g.10gb.me"),
    }
    assert {part.device for part in gpu.slices} == ids(gpu)
    assert node.machine.journal == []

    async def probe(device, access):
        return await node.vendor.probe(
            node.host, gpu, device, discovery.common_edits + access, "compute"
        )

    first, second = gpu.devices
    assert [file.key for file in first.edits.nodes] == [
        "nvidia",
        "gpu-instance",
        "compute-instance",
    ]
    assert [(await probe(device, device.edits)).passed for device in gpu.devices] == [True, True]
    assert not (await probe(first, second.edits)).passed


@pytest.mark.parametrize("hardware", ["a100", "h100", "a30", "a100,driver=container"])
async def test_a_gpu_is_divided_and_made_whole_again(rig, hardware):
    node = rig(hardware)
    if "container" in hardware:
        node.machine.start_driver("compute")
    whole = await node.gpu()
    smallest = whole.mig.profiles[0]
    gpu = await partition(node, {smallest.name: smallest.most})
    assert len(ids(gpu)) == smallest.most
    assert all(node.host.find(n.source) for device in gpu.devices for n in device.edits.nodes)
    # What is known while the mode is off is what the driver says once it is on.
    assert gpu.mig.profiles == whole.mig.profiles
    assert await partition(node, WHOLE) == whole


@pytest.mark.parametrize("hardware", ["a100,mig=on", "h100,mig=on,driver=container"])
async def test_seven_instances_are_made_with_no_failed_attempt(rig, hardware):
    node = rig(hardware)
    if "container" in hardware:
        node.machine.start_driver("compute")
    assert len((await partition(node, {"1g.10gb": 7})).devices) == 7
    pair = ["nvmlDeviceCreateGpuInstance", "nvmlGpuInstanceCreateComputeInstance"]
    assert [write.path for write in calls(node, "nvml")] == pair * 7


async def test_an_empty_gpu_instance_with_no_node_is_found_and_finished(rig):
    node = rig("h100,mig=on,driver=container")  # whose nvidia-smi makes no node for it
    node.machine.start_driver("compute")
    with node.machine.changing() as boot:
        [gpu] = boot.gpus
        simulated_mig.create_instance(boot, gpu.address, gpu.model.mig.whole)
    assert [part.profile for part in (await node.gpu()).slices] == ["7g.80gb"]
    assert (await partition(node, {"7g.80gb": 1})).layout == "1 x 7g.80gb"


async def test_no_instance_is_made_if_its_node_cannot_be(rig, monkeypatch):
    node = rig("a100,mig=on")

    def read_only(path, *_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(node.host, "make_node", read_only)
    with pytest.raises(HostError, match=r"cannot make /dev/nvidia-caps/\S+: Read-only"):
        await partition(node, {"7g.80gb": 1})
    assert calls(node, "nvml") == []


async def test_a_user_who_may_not_make_nodes_still_sees_the_instances(rig, monkeypatch):
    node = rig("a100,mig=3g.40gb")
    [device] = (await node.gpu()).devices
    node.host.remove_file(device.edits.nodes[1].source)

    def not_root(path, *_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(node.host, "make_node", not_root)
    assert (await node.gpu()).devices == (device,)


async def test_an_old_driver_that_lists_no_profiles_is_planned_for_all_the_same(rig, monkeypatch):
    node, lookup = rig("a100"), nvml_mig._profile_for

    def only_in_mig_mode(offered, constant):
        if not node.machine.gpus[0].mig:
            raise StatusError(nvml_mig.NvmlReturn.NOT_SUPPORTED)
        return lookup(offered, constant)

    monkeypatch.setattr(nvml_mig, "_profile_for", only_in_mig_mode)
    assert (await node.gpu()).mig.profiles == profiles.documented_profiles(0x20B2, 8, 81920)
    assert len((await partition(node, {"4g.40gb": 1, "3g.40gb": 1})).devices) == 2


async def test_a_change_keeps_shared_instances_and_the_other_gpus_fingerprint(rig):
    node = rig("a100:2,mig=3g.40gb+1g.10gb:2")
    before, poll = await node.gpu(), node.poll()
    after = await partition(node, {"3g.40gb": 1, "2g.20gb": 1})
    assert ids(before) & ids(after) == {s.device for s in before.slices if s.profile == "3g.40gb"}
    changed, other = (function.address for function in node.functions())
    assert node.poll().layouts[changed] != poll.layouts[changed]
    assert node.poll().layouts[other] == poll.layouts[other]


async def test_compute_instances_share_a_gpu_instance(rig):
    node = rig("h100")
    before = await partition(node, {"3c.7g.80gb": 1, "2c.7g.80gb": 2})
    after = await partition(node, {"3c.7g.80gb": 1, "1c.7g.80gb": 4})
    assert len(node.machine.gpus[0].instances) == 1
    assert len(ids(before) & ids(after)) == 1
    assert "nvidia.com/mig-1c.7g.80gb" in {device.resource_if_mixed for device in after.devices}


async def test_a_step_can_be_taken_twice(rig):
    node = rig("a100,mig=3g.40gb")
    (step,) = await steps_to(node, {"3g.40gb": 2})
    await node.vendor.partitioner.partition(node.context, step)
    writes = len(node.machine.journal)
    await node.vendor.partitioner.partition(node.context, step)
    assert len(node.machine.journal) == writes


async def test_a_step_that_only_adds_destroys_nothing_that_has_appeared_since(rig):
    node = rig("a100,mig=on")
    (stale,) = await steps_to(node, {"3g.40gb": 1})
    theirs = await partition(node, {"7g.80gb": 1})
    with pytest.raises(HostError, match="changed since"):
        await node.vendor.partitioner.partition(node.context, stale)
    assert await node.gpu() == theirs


async def test_a_failed_compute_instance_leaves_no_orphan(rig):
    node = rig("a100,mig=on")
    node.machine.fault("mig-create-fails")
    with pytest.raises(HostError, match=r"cannot create a 3g\.40gb"):
        await partition(node, {"3g.40gb": 2})
    assert node.machine.gpus[0].instances == ()
    assert len((await partition(node, {"3g.40gb": 2})).devices) == 2


async def test_an_instance_that_lingers_in_use_is_destroyed_in_the_same_step(rig):
    node = rig("a100,mig=3g.40gb")
    node.machine.fault("mig-destroy-busy")
    assert (await partition(node, {"7g.80gb": 1})).layout == "1 x 7g.80gb"
    assert len(calls(node, "ComputeInstanceDestroy")) == 3


async def test_a_process_that_keeps_an_instance_in_use_is_named(rig):
    node = rig("a100,mig=3g.40gb")
    (device,) = (await node.gpu()).devices
    node.machine.start_process("bystander", "/dev/nvidia0")
    pid = node.machine.start_process("dcgm", *(file.source for file in device.edits.nodes))
    with pytest.raises(HostError, match=rf"{device.id}: .* held by process {pid} \(dcgm\)$"):
        await partition(node, {"7g.80gb": 1})


async def test_a_mode_that_a_process_keeps_pending_names_it_and_asks_for_no_reboot(rig):
    node = rig("a100")
    node.machine.fault("held")
    with pytest.raises(HostError, match=r"needs a reset, but the GPU is in use by process \d+"):
        await partition(node, Mig())
    assert (await node.gpu()).mig.pending
    node.machine.fault("held", clear=True)
    assert (await partition(node, Mig())).problem.reason == "MIGEnabled"


async def test_a_reset_without_effect_is_tried_once_and_a_reboot_finishes_it(rig):
    node = rig("a100")
    node.machine.fault("mig-reset-ignored")
    for _ in range(3):
        with pytest.raises(HostError, match="a reboot is needed: a reset of the GPU had no effect"):
            await partition(node, {"7g.80gb": 1})
    assert len(calls(node, " -r")) == 1
    node.machine.reboot()
    assert (await partition(node, {"7g.80gb": 1})).layout == "1 x 7g.80gb"


async def test_a_pending_mode_that_is_no_longer_wanted_is_taken_back(rig):
    node = rig("a100")
    node.machine.fault("mig-reset-ignored")
    with pytest.raises(HostError):
        await partition(node, Mig())
    await partition(node, WHOLE)
    node.machine.reboot()
    assert not (await node.gpu()).mig.enabled


async def test_the_console_gpu_is_never_reset(rig):
    node = rig("a100")
    node.machine.fault("mig-reset-ignored")
    node.machine.override(f"{node.function().path}/boot_vga", "1")
    with pytest.raises(HostError, match="a reboot is needed: it has the console"):
        await partition(node, Mig())
    assert calls(node, " -r") == []


async def test_the_persistence_daemon_lets_go_for_the_reset_and_comes_back(rig):
    node = rig("a100,driver=container")
    node.machine.start_driver("compute")
    await partition(node, Mig())
    assert [str(write).count("-pm 1") for write in calls(node, "-pm")] == [0, 1]


async def labels(node, naming, share=None, rename=""):
    discovery = await node.discover()
    offerings = [
        AdvertisedDevice(gpu, device, device.resource + rename, share or Share())
        for gpu in discovery.gpus
        for device in gpu.devices
    ]
    presented = node.vendor.labeler.present(discovery, offerings, naming, NodeSpec()).labels
    return {key.removeprefix("nvidia.com/"): value for key, value in presented.items()}


A100 = "NVIDIA-A100-SXM4-80GB"
LABELS = {
    "single": (
        ("a100:2,mig=3g.40gb:2", "single"),
        {"mig.strategy": "single", "gpu.product": f"{A100}-MIG-3g.40gb", "gpu.count": "4"}
        | {"gpu.memory": "40192", "gpu.multiprocessors": "42", "gpu.slices.gi": "3"}
        | {"gpu.engines.copy": "3", "gpu.replicas": "1", "gpu.family": "ampere"},
    ),
    "single, with two sizes": (
        ("a100,mig=3g.40gb+1g.10gb", "single"),
        {"gpu.product": f"{A100}-MIG-INVALID", "gpu.count": "0", "gpu.memory": "0"},
    ),
    "mixed and shared": (
        ("a100,mig=1g.10gb.me+1g.10gb:2", "mixed", Share(4)),
        {"mig.strategy": "mixed", "gpu.product": A100, "gpu.count": "1", "gpu.replicas": "0"}
        | {"mig-1g.10gb.count": "2", "mig-1g.10gb.replicas": "4", "mig-1g.10gb.me.count": "1"}
        | {"mig-1g.10gb.me.product": f"{A100}-MIG-1g.10gb.me-SHARED"}
        | {"mig-1g.10gb.me.engines.ofa": "1", "mig-1g.10gb.sharing-strategy": "time-slicing"},
    ),
    "none": (
        ("a100,mig=3g.40gb:2", "none"),
        {"mig.strategy": None, "gpu.product": A100, "gpu.count": "1", "gpu.memory": "81920"},
    ),
    "time-sliced": (
        ("t4:2", "auto", Share(5)),
        {"gpu.product": "Tesla-T4-SHARED", "gpu.count": "2", "gpu.replicas": "5"}
        | {"gpu.sharing-strategy": "time-slicing", "mps.capable": "false", "mig.strategy": None},
    ),
    "MPS, renamed": (
        ("t4", "single", Share(3, "mps"), ".shared"),
        {"gpu.product": "Tesla-T4", "gpu.sharing-strategy": "mps", "mps.capable": "true"},
    ),
}


@pytest.mark.parametrize(("given", "expected"), LABELS.values(), ids=list(LABELS))
async def test_labels_describe_what_is_offered(rig, given, expected):
    actual = await labels(rig(given[0]), *given[1:])
    assert {key: actual.get(key) for key in expected} == expected


async def set_vgpus(node, counts):
    await node.vendor.vgpu_manager.set_vgpus(node.context, await node.gpu(), counts)
    return await node.gpu()


@pytest.mark.parametrize(("model", "board"), [("a100", "A100DX"), ("h100", "H100XM")])
async def test_mig_backed_vgpus_bring_their_instances_and_take_them_away(rig, model, board):
    node = rig(f"{model},driver=vgpu")
    half, seventh = f"{board}-3-40C", f"{board}-1-10C"
    first = await set_vgpus(node, {half: 1})
    more = await set_vgpus(node, {half: 1, seventh: 4})
    assert (more.layout, more.problem) == (f"4 x {seventh}, 1 x {half}", None)
    assert ids(first) < ids(more)
    assert calls(node, "Destroy") == []

    sliced = await set_vgpus(node, {f"{board}-40C": 2})
    assert (len(sliced.devices), sliced.mig.enabled) == (2, False)
    assert len((await set_vgpus(node, {f"{seventh}ME": 1, half: 1})).devices) == 2
    empty = await set_vgpus(node, {})
    assert (empty.mig.enabled, empty.mig.pending, empty.function.enabled_vfs) == (False, False, 0)
