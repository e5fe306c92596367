"""MIG in the simulator, through NVIDIA's own binding, the host's programs and the workload."""

import ctypes
import re
from functools import partial

import msgspec
import pynvml as nv
import pytest

from gpusteward.host.base import HostError
from gpusteward.host.tasks import View
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.kernel.caps import NODE_PREFIX, node_path, possible
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.process import Process
from gpusteward_lab.hardware.spec import SpecError, parse_node
from gpusteward_lab.hardware.state import DRIVER_ROOT, Gpu
from gpusteward_lab.hardware.userspace import nvidia_nodes
from gpusteward_lab.light.vectoradd import vectoradd

CAPS = "/proc/driver/nvidia/capabilities"
ONE, ONE_MEDIA, ONE_DOUBLE, TWO, THREE, FOUR = 19, 20, 15, 14, 9, 5  # profile ids
ANY_INSTANCE = "the capability of each GPU instance that there could be"
HALVES = "a=a100,mig=3g.40gb:2"


def cap_node(machine, name):
    text = machine.tree.read(f"{CAPS}/{name}").decode()
    return "/dev/nvidia-caps/nvidia-cap" + re.search(r"DeviceFileMinor: (\d+)", text)[1]


def access(instance):
    return f"gpu0/mig/gi{instance}/access", f"gpu0/mig/gi{instance}/ci0/access"


def view_of(machine, *caps, env=None):
    root = machine.boot.nvidia_root
    nodes = ["/dev/nvidiactl", "/dev/nvidia-uvm", *(f"/dev/nvidia{g.minor}" for g in machine.gpus)]
    nodes += [cap_node(machine, name) for name in caps if name != ANY_INSTANCE]
    if ANY_INSTANCE in caps:
        minors = [minor for name, minor in possible().items() if re.match(r"gpu0/gi\d+/acc", name)]
        with machine.changing() as boot:
            nvidia_nodes.make(boot, root, *(f"{NODE_PREFIX}{minor}" for minor in minors))
        nodes += map(node_path, minors)
    return View(
        {path: root + path for path in nodes},
        {name: f"{root}/usr/lib/x86_64-linux-gnu/{name}" for name in LIBRARIES},
        env or {},
    )


def run(machine, view, main):
    return Process(machine, view, "test", "/").run(main)


def nvml(machine, work, caps=("mig/config", "mig/monitor", ANY_INSTANCE)):
    """Call `work` with the first GPU's handle, in a process that has these capabilities."""

    def main(native):
        nv.nvmlLib = native.load("libnvidia-ml.so.1")
        nv.nvmlInitWithFlags(0)
        return work(nv.nvmlDeviceGetHandleByPciBusId(machine.gpus[0].address))

    return run(machine, view_of(machine, *caps), main)


def workload(machine, *caps, visible=None):
    view = view_of(machine, *caps, env={"CUDA_VISIBLE_DEVICES": visible} if visible else None)
    return run(machine, view, partial(vectoradd, view=view))[1]


async def smi(machine, *arguments):
    root = machine.boot.nvidia_root or "/"
    return await SimulatedHost(machine).execute(["nvidia-smi", *arguments], root=root, deadline=5)


def enable(gpu):
    return nv.nvmlDeviceSetMigMode(gpu, 1), *nv.nvmlDeviceGetMigMode(gpu)


def place(gpu, profile, start, size):
    placement = nv.c_nvmlGpuInstancePlacement_t(start, size)
    return nv.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile, ctypes.byref(placement))


def devices(gpu):
    handles = []
    for index in range(nv.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        try:
            handles.append(nv.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index))
        except nv.NVMLError_NotFound:
            continue
    return handles


def uuids(gpu):
    return {nv.nvmlDeviceGetGpuInstanceId(d): nv.nvmlDeviceGetUUID(d) for d in devices(gpu)}


def destroy(gpu, number):
    instance = nv.nvmlDeviceGetGpuInstanceById(gpu, number)
    nv.nvmlComputeInstanceDestroy(nv.nvmlGpuInstanceGetComputeInstanceById(instance, 0))
    nv.nvmlGpuInstanceDestroy(instance)


def count_instances(gpu, profile):
    handles, count = (nv.c_nvmlGpuInstance_t * 7)(), ctypes.c_uint()
    nv.nvmlDeviceGetGpuInstances(gpu, profile, handles, ctypes.byref(count))
    return count.value


def placements(gpu, profile):
    count = ctypes.c_uint()
    nv.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile, None, ctypes.byref(count))
    places = (nv.c_nvmlGpuInstancePlacement_t * count.value)()
    nv.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile, places, ctypes.byref(count))
    return [placement.start for placement in places], places[0].size


async def test_ampere_needs_a_reset_that_persistence_mode_blocks():
    machine = Machine("a=a100")
    assert nvml(machine, enable) == (nv.NVML_ERROR_IN_USE, 0, 1)
    with pytest.raises(HostError, match="In use by another client"):
        await smi(machine, "-r", "-i", "0")
    await smi(machine, "-pm", "0")
    assert machine.list_dir("/run/nvidia-persistenced") == ["socket"]  # It still runs.
    assert nvml(machine, enable) == (nv.NVML_ERROR_NO_PERMISSION, 0, 1)
    await smi(machine, "-r", "-i", machine.gpus[0].address)
    assert nvml(machine, nv.nvmlDeviceGetMigMode) == [1, 1]


async def test_an_ignored_reset_leaves_the_mode_pending_until_the_next_boot(tmp_path):
    machine = Machine("a=a100,persistenced=off", faults=["mig-reset-ignored"], state=tmp_path)
    assert "pending enable" in await smi(machine, "-mig", "1")
    assert "successfully reset" in await smi(machine, "-r")
    assert nvml(machine, nv.nvmlDeviceGetMigMode) == [0, 1]
    assert nvml(Machine("a=a100", state=tmp_path), nv.nvmlDeviceGetMigMode) == [1, 1]


def test_hopper_switches_as_soon_as_it_is_idle():
    machine = Machine("a=h100", faults=["held"])
    assert nvml(machine, enable) == (nv.NVML_ERROR_IN_USE, 0, 1)
    machine.fault("held", clear=True)
    assert nvml(machine, enable) == (nv.NVML_SUCCESS, 1, 1)


@pytest.mark.parametrize(("model", "kept"), [("a100", True), ("h100", False)])
@pytest.mark.parametrize("event", ["reboot", "reload"])
async def test_instances_end_with_the_driver_and_only_ampere_keeps_the_mode(model, kept, event):
    machine = Machine(f"a={model},driver=container,persistenced=off")
    machine.start_driver("compute")
    await smi(machine, "-mig", "1")
    nvml(machine, lambda gpu: nv.nvmlDeviceCreateGpuInstance(gpu, THREE))
    machine.reboot() if event == "reboot" else machine.stop_driver()
    machine.start_driver("compute")
    assert nvml(machine, nv.nvmlDeviceGetMigMode) == [kept, kept]
    assert machine.list_dir(f"{CAPS}/gpu0/mig") == []


@pytest.mark.parametrize(
    ("model", "constant", "name", "most", "where"),
    [
        ("a100", 0, "1g.10gb", 7, ([0, 1, 2, 3, 4, 5, 6], 1)),
        ("a100", 7, "1g.10gb+me", 1, ([0, 1, 2, 3, 4, 5, 6], 1)),
        ("h100", 9, "1g.20gb", 4, ([0, 2, 4, 6], 2)),
        ("h100", 1, "2g.20gb", 3, ([0, 2, 4], 2)),
        ("gh200", 2, "3g.48gb", 2, ([0, 4], 4)),
        ("a100-40", 3, "4g.20gb", 1, ([0], 4)),
        ("a100-40", 4, "7g.40gb", 1, ([0], 8)),
        ("a30", 8, "2g.12gb+me", 1, ([0, 2], 2)),
    ],
)
def test_profiles_lie_where_nvidia_smi_lists_them(model, constant, name, most, where):
    def describe(gpu):
        info = nv.nvmlDeviceGetGpuInstanceProfileInfo(gpu, constant)
        old = nv.nvmlDeviceGetGpuInstanceProfileInfo(gpu, constant, version=1)
        assert (old.id, old.memorySizeMB) == (info.id, info.memorySizeMB)
        return info.name, info.instanceCount, placements(gpu, info.id)

    assert nvml(Machine(f"a={model},mig=on"), describe) == (f"MIG {name}", most, where)


def test_with_the_mode_off_only_the_older_profile_query_and_placements_answer():
    def ask(gpu):
        assert nv.nvmlDeviceGetGpuInstanceProfileInfo(gpu, 2, version=1).id == THREE
        assert placements(gpu, THREE) == ([0, 4], 4)
        assert nv.nvmlDeviceGetMaxMigDeviceCount(gpu) == 0
        for call in (nv.nvmlDeviceGetGpuInstanceProfileInfo, nv.nvmlDeviceCreateGpuInstance):
            with pytest.raises(nv.NVMLError_NotSupported):
                call(gpu, 0)

    nvml(Machine("a=a100"), ask)


def test_an_instance_needs_a_free_place_and_its_engines():
    def fill(gpu):
        instances = [nv.nvmlDeviceCreateGpuInstance(gpu, p) for p in (ONE_MEDIA, TWO, THREE)]
        assert [nv.nvmlGpuInstanceGetInfo(gi).id for gi in instances] == [13, 5, 1]
        nv.nvmlGpuInstanceDestroy(instances[1])
        left = partial(nv.nvmlDeviceGetGpuInstanceRemainingCapacity, gpu)
        assert [left(profile) for profile in (ONE, ONE_MEDIA, ONE_DOUBLE, FOUR)] == [2, 0, 1, 0]
        with pytest.raises(nv.NVMLError_InsufficientResources):
            place(gpu, TWO, 2, 2)
        for start, size in ((5, 2), (4, 1)):
            with pytest.raises(nv.NVMLError_InvalidArgument):
                place(gpu, TWO, start, size)
        assert nv.nvmlGpuInstanceGetInfo(place(gpu, TWO, 4, 2)).id == 5
        with pytest.raises(nv.NVMLError_InvalidArgument):  # Its id is back, but not its handle.
            nv.nvmlGpuInstanceGetInfo(instances[1])

    nvml(Machine("a=a100,mig=on"), fill)


def test_compute_instances_share_their_gpu_instance():
    def split(gpu):
        instance = nv.nvmlDeviceCreateGpuInstance(gpu, THREE)
        for constant in (1, 0):
            profile = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, constant, 0)
            compute = nv.nvmlGpuInstanceCreateComputeInstance(instance, profile.id)
        info = nv.nvmlComputeInstanceGetInfo(compute)
        assert (profile.name, info.id, info.placement.start) == ("MIG 1c.3g.40gb", 1, 2)
        with pytest.raises(nv.NVMLError_InsufficientResources):
            nv.nvmlGpuInstanceCreateComputeInstance(instance, profile.id)
        with pytest.raises(nv.NVMLError_InUse):
            nv.nvmlGpuInstanceDestroy(instance)
        first = devices(gpu)[0]
        parent = nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(first)
        assert [bool(nv.nvmlDeviceIsMigDeviceHandle(handle)) for handle in (first, parent)] == [
            1,
            0,
        ]
        assert nv.nvmlDeviceGetName(first) == "NVIDIA A100-SXM4-80GB MIG 2c.3g.40gb"
        sizes = nv.nvmlDeviceGetAttributes(first)
        assert (sizes.multiprocessorCount, sizes.computeInstanceSliceCount) == (28, 2)
        assert nv.nvmlDeviceGetMemoryInfo(first).total >> 20 == sizes.memorySizeMB == 40192

    nvml(Machine("a=a100,mig=on"), split)


def test_the_same_layout_has_the_same_uuids_and_every_change_is_journaled():
    machine = Machine(HALVES)
    before = nvml(machine, uuids)
    assert (len(set(before.values())), machine.journal) == (2, [])
    nvml(machine, partial(destroy, number=1))
    nvml(machine, lambda gpu: nv.nvmlGpuInstanceCreateComputeInstance(place(gpu, THREE, 0, 4), 2))
    assert nvml(machine, uuids) == before
    assert [(write.path, write.data.partition(" ")[2]) for write in machine.journal] == [
        ("nvmlComputeInstanceDestroy", "gi1 ci0"),
        ("nvmlGpuInstanceDestroy", "gi1"),
        ("nvmlDeviceCreateGpuInstance", "3g.40gb at 0"),
        ("nvmlGpuInstanceCreateComputeInstance", "gi1 3g.40gb"),
    ]


def test_a_process_sees_and_changes_only_what_its_capabilities_allow():
    machine = Machine(HALVES)
    assert list(nvml(machine, uuids, ["mig/monitor"])) == [1, 2]
    assert nvml(machine, partial(count_instances, profile=THREE), ["mig/config"]) == 2
    assert list(nvml(machine, uuids, access(2))) == [2]
    assert nvml(machine, uuids, access(2)[:1]) == {}
    for work, caps in (
        (enable, ["mig/monitor"]),
        (lambda gpu: nv.nvmlDeviceGetGpuInstanceRemainingCapacity(gpu, ONE), ["mig/monitor"]),
        (partial(count_instances, profile=THREE), ["mig/monitor"]),
        (partial(destroy, number=2), ["mig/monitor", *access(2)]),
        (partial(destroy, number=2), ["mig/config", "mig/monitor", *access(1)]),
        (partial(placements, profile=THREE), access(2)),
        (nv.nvmlDeviceGetMemoryInfo, access(2)),
    ):
        with pytest.raises(nv.NVMLError_NoPermission):
            nvml(machine, work, caps)


@pytest.mark.parametrize(
    ("program", "root"), [("nvidia-smi", DRIVER_ROOT), ("nvidia-modprobe", "")]
)
async def test_capability_nodes_appear_only_when_a_privileged_program_makes_them(program, root):
    machine = Machine(f"a=h100,mig=on{',driver=container' if root else ''}")
    if root:
        machine.start_driver("compute")
    nvml(machine, lambda gpu: nv.nvmlGpuInstanceCreateComputeInstance(place(gpu, THREE, 4, 4), 2))
    assert "NO_DEVICE" in workload(machine, *access(2))
    files = [word for name in access(2) for word in ("-f", f"{CAPS}/{name}")]
    argv = [program, *(files if program == "nvidia-modprobe" else ["-L"])]
    await SimulatedHost(machine).execute(argv, root=root or "/", deadline=5)
    assert "Test PASSED" in workload(machine, *access(2))
    node = machine.tree.lookup(root + cap_node(machine, access(2)[1]))[1]
    assert f"{node.major} nvidia-caps\n" in machine.tree.read("/proc/devices").decode()
    minors = machine.tree.read("/proc/driver/nvidia-caps/mig-minors").decode().splitlines()
    assert node.minor == 22
    assert {"config 1", "gpu0/gi2/ci0/access 22", "gpu31/gi14/ci7/access 4322"} < set(minors)


async def test_cuda_sees_the_one_instance_that_it_is_given():
    machine = Machine(HALVES)
    ids = nvml(machine, uuids)
    assert f"  MIG 3g.40gb     Device  1: (UUID: {ids[2]})\n" in await smi(machine, "-L")
    both = (*access(1), *access(2))
    line = "GPU 0: NVIDIA A100-SXM4-80GB MIG 3g.40gb (UUID: {})\nTest PASSED\n".format
    assert workload(machine, *both) == line(ids[1])
    assert workload(machine, *both, visible=f"{ids[2]},{ids[1]}") == line(ids[2])
    assert workload(machine, *access(2)) == line(ids[2])
    assert "NO_DEVICE" in workload(machine, *access(2), visible=ids[1])
    assert "NO_DEVICE" in workload(machine, "mig/monitor")


def test_a_cuda_process_has_its_instances_memory_and_pins_only_that_instance():
    machine = Machine(HALVES)

    def main(native):
        cuda, word = native.load("libcuda.so.1"), ctypes.c_uint64()
        assert cuda.cuInit(0) == cuda.cuDeviceTotalMem_v2(ctypes.byref(word), 0) == 0
        assert word.value >> 20 == 40192
        nv.nvmlLib = native.load("libnvidia-ml.so.1")
        nv.nvmlInitWithFlags(0)
        destroy(gpu := nv.nvmlDeviceGetHandleByIndex(0), 1)
        with pytest.raises(nv.NVMLError_InUse):
            destroy(gpu, 2)

    run(machine, view_of(machine, "mig/config", access(1)[0], *access(2)), main)
    nvml(machine, partial(destroy, number=2))
    assert machine.gpus[0].instances == ()


def test_the_mode_stays_on_while_there_are_instances():
    with pytest.raises(nv.NVMLError_InUse):
        nvml(Machine("a=h100,mig=1g.10gb"), lambda gpu: nv.nvmlDeviceSetMigMode(gpu, 0))


def test_transient_faults_end_by_themselves():
    machine = Machine("a=h100,mig=on", faults=["mig-create-fails", "mig-destroy-busy"])

    def work(gpu):
        instance = nv.nvmlDeviceCreateGpuInstance(gpu, ONE)
        with pytest.raises(nv.NVMLError_InsufficientResources):
            nv.nvmlGpuInstanceCreateComputeInstance(instance, 0)
        nv.nvmlGpuInstanceCreateComputeInstance(instance, 0)
        for _ in range(2):
            with pytest.raises(nv.NVMLError_InUse):
                destroy(gpu, 13)
        destroy(gpu, 13)

    nvml(machine, work)
    with pytest.raises(FaultError, match="Ampere"):
        machine.fault("mig-reset-ignored")


def test_a_boot_layout_is_placed_whatever_its_order_and_survives_the_control_socket():
    [gpu] = Machine("a=a100,mig=3g.40gb+1g.10gb.me+1g.10gb:3").gpus
    assert [(gi.profile.name, gi.start) for gi in gpu.instances][:2] == [
        ("3g.40gb", 4),
        ("1g.10gb+me", 0),
    ]
    assert msgspec.json.decode(msgspec.json.encode(gpu), type=Gpu) == gpu


@pytest.mark.parametrize(
    "text", ["3g.40gb:3", "1g.5gb", "1g.10gb.me:2", "7g.80gb,driver=container"]
)
def test_an_impossible_boot_layout_is_refused(text):
    with pytest.raises(SpecError, match=r"does not fit|needs a driver"):
        parse_node(f"a=a100,mig={text}")


@pytest.mark.parametrize(
    ("hardware", "name"),
    [("a100,vfs=20", "GRID A100DX-3-40C"), ("h100,vfs=32", "NVIDIA H100XM-3-40C")],
)
def test_a_mig_backed_vgpu_takes_a_free_instance_of_its_profile(hardware, name):
    machine = Machine(f"a={hardware},driver=vgpu,mig=on")

    def creatable(gpu):
        return {nv.nvmlVgpuTypeGetName(kind): kind for kind in nv.nvmlDeviceGetCreatableVgpus(gpu)}

    def profiles(gpu):
        kinds = nv.nvmlDeviceGetSupportedVgpus(gpu)
        assert {nv.nvmlVgpuTypeGetClass(kind) for kind in kinds} == {"Compute"}
        return {nv.nvmlVgpuTypeGetName(k): nv.nvmlVgpuTypeGetGpuInstanceProfileId(k) for k in kinds}

    supported = nvml(machine, profiles)
    assert (supported[name], supported[name.replace("-3-", "-")]) == (THREE, 0xFFFF_FFFF)
    assert supported[name.replace("3-40C", "1-10CME")] == ONE_MEDIA
    assert nvml(machine, creatable) == {}
    nvml(machine, lambda gpu: place(gpu, THREE, 0, 4))
    [(creatable_name, kind)] = nvml(machine, creatable).items()
    assert creatable_name == name
    vf = f"/sys/bus/pci/devices/{machine.boot.vfs(machine.gpus[0].address)[0]}"
    if "A100" in name:
        uuid = b"00000000-0000-0000-0000-000000000001"
        machine.write(f"{vf}/mdev_supported_types/nvidia-{kind}/create", uuid)
    else:
        machine.write(f"{vf}/nvidia/current_vgpu_type", b"%d" % kind)
    assert nvml(machine, creatable) == {}
    with pytest.raises(nv.NVMLError_InUse):
        nvml(
            machine, lambda gpu: nv.nvmlGpuInstanceDestroy(nv.nvmlDeviceGetGpuInstanceById(gpu, 1))
        )
