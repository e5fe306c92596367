"""NVML, CUDA and ioctls in process, through the clients that real programs use."""

import asyncio
import ctypes
import threading
from functools import partial

import pynvml
import pytest

from gpusteward.host.tasks import Native, TaskError, TaskTimeoutError, View
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.host import SimulatedHost, run_process
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.vectoradd import vectoradd


def view_of(machine, *gpus, without=None, env=None):
    """What a container with these GPUs would be given, less one file."""
    nodes = []
    for gpu in (machine.gpus[index] for index in gpus):
        if gpu.minor is None:
            nodes += [f"dri/renderD{gpu.drm[0].render}", "kfd"]
        else:
            nodes += [f"nvidia{gpu.minor}", "nvidiactl", "nvidia-uvm"]
    return View(
        {f"/dev/{name}": f"/dev/{name}" for name in nodes if name != without},
        {name: f"/usr/lib/x86_64-linux-gnu/{name}" for name in LIBRARIES if name != without},
        env or {},
    )


async def workload(machine, view):
    return (await run_process(machine, view, partial(vectoradd, view=view)))[1]


def list_gpus(native: Native, request: None) -> list[str]:
    pynvml.nvmlLib = native.load("libnvidia-ml.so.1")
    pynvml.nvmlInitWithFlags(0)
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]


def describe(native: Native, address: str) -> dict[str, object]:
    list_gpus(native, None)
    gpu = pynvml.nvmlDeviceGetHandleByPciBusId(address)
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(fabric))
    return {
        "name": pynvml.nvmlDeviceGetName(gpu),
        "MiB": pynvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20,
        "versions": (pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()),
        "bus": pynvml.nvmlDeviceGetPciInfo(gpu).busId,
        "mig": pynvml.nvmlDeviceGetMigMode(gpu),
        "fabric": (bytes(fabric.clusterUuid).hex(), fabric.cliqueId, fabric.state),
        "link": pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, 17),
    }


async def test_nvml_describes_an_h100():
    machine = Machine("a=h100:8")
    assert await SimulatedHost(machine).run(describe, "0000:1a:00.0", view_of(machine, 1), 5) == {
        "name": "NVIDIA H100 80GB HBM3",
        "MiB": 81920,
        "versions": ["550.163.01", 12040],
        "bus": "00000000:1A:00.0",
        "mig": [0, 0],
        "fabric": [f"{1:032x}", 0, pynvml.NVML_GPU_FABRIC_STATE_COMPLETED],
        "link": pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
    }


async def test_processes_of_several_machines_each_see_only_their_own_gpus():
    machines = [Machine(f"n{n}=t4:4") for n in range(4)]
    runs = [SimulatedHost(m).run(list_gpus, None, view_of(m, n), 5) for n, m in enumerate(machines)]
    assert await asyncio.gather(*runs) == [[m.gpus[n].uuid] for n, m in enumerate(machines)]


@pytest.mark.parametrize(
    ("fault", "error"), [("off-bus", "GpuIsLost"), ("version-mismatch", "LibRmVersionMismatch")]
)
async def test_nvml_reports_faults(fault, error):
    machine = Machine("a=t4", faults=[fault])
    with pytest.raises(TaskError, match=error):
        await SimulatedHost(machine).run(list_gpus, None, view_of(machine, 0), 5)


@pytest.mark.parametrize(
    ("model", "fault", "symptom"),
    [
        ("t4", "compute-broken", "element 0"),
        ("t4", "off-bus", "NO_DEVICE"),
        ("t4", "uvm-missing", "cuInit: CUDA_ERROR_UNKNOWN"),
        ("t4", "uvm-stale", "cuInit: CUDA_ERROR_UNKNOWN"),
        ("t4", "busy", "cuCtxCreate_v2: CUDA_ERROR_OUT_OF_MEMORY"),
        ("t4", "version-mismatch", "(803)"),
        ("t4", "library-missing", "libcuda.so.1"),
        ("mi300x", "compute-broken", "Input/output error"),
        ("mi210", "off-bus", "No such device"),
        ("flex-170", "compute-broken", "Input/output error"),
        ("arc-b60", "compute-broken", "Input/output error"),
    ],
)
async def test_a_fault_breaks_the_workload_until_cleared(model, fault, symptom):
    machine = Machine(f"a={model}", faults=[fault])
    assert symptom in await workload(machine, view_of(machine, 0))
    machine.fault(fault, clear=True)
    assert "Test PASSED" in await workload(machine, view_of(machine, 0))


@pytest.mark.parametrize(
    ("without", "symptom"),
    [
        ("nvidiactl", "NO_DEVICE"),
        ("nvidia0", "NO_DEVICE"),
        ("nvidia-uvm", "UNKNOWN"),
        ("libnvidia-ptxjitcompiler.so.1", "JIT_COMPILER_NOT_FOUND"),
    ],
)
async def test_cuda_needs_every_part(without, symptom):
    machine = Machine("a=t4")
    assert symptom in await workload(machine, view_of(machine, 0, without=without))


async def test_a_node_with_another_gpus_numbers_gives_no_gpu():
    machine = Machine("a=t4:2")
    view, other = view_of(machine, 0), machine.gpus[1].minor
    view.nodes[f"/dev/nvidia{machine.gpus[0].minor}"] = f"/dev/nvidia{other}"
    assert "NO_DEVICE" in await workload(machine, view)


async def test_cuda_visible_devices_narrows_by_uuid_or_index():
    machine = Machine("a=t4:3", faults=["compute-broken@1"])
    env = {"CUDA_VISIBLE_DEVICES": f"{machine.gpus[2].uuid},0,nonsense,1"}
    assert "Test PASSED" in await workload(machine, view_of(machine, 0, 1, 2, env=env))
    assert machine.launches == {0: 1, 1: 0, 2: 1}


async def test_mig_mode_without_instances_leaves_cuda_nothing():
    machine = Machine("a=a100,mig=on")
    assert "NO_DEVICE" in await workload(machine, view_of(machine, 0))


async def test_an_inactive_partition_slot_does_not_open():
    machine = Machine("a=mi300x,partition=dpx")
    outputs = []
    for device in machine.gpus[0].drm[1:3]:
        path = f"/dev/dri/renderD{device.render}"
        outputs.append(await workload(machine, View({path: path, "/dev/kfd": "/dev/kfd"})))
    assert "Test PASSED" in outputs[0]
    assert "No such file" in outputs[1]


async def test_a_hang_passes_the_deadline_and_leaves_no_thread():
    machine, before = Machine("a=t4:2", faults=["hang@0"]), set(threading.enumerate())
    host = SimulatedHost(machine)
    with pytest.raises(TaskTimeoutError):
        await host.run(list_gpus, None, view_of(machine, 0), 0.05)
    assert await host.run(list_gpus, None, view_of(machine, 1), 5) == [machine.gpus[1].uuid]
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


async def test_a_stalled_kernel_resumes_once_cleared():
    machine = Machine("a=t4", faults=["compute-stalled"])
    running = asyncio.create_task(workload(machine, view_of(machine, 0)))
    while not machine.launches[0]:
        assert not (await asyncio.wait([running], timeout=0.01))[0]
    machine.fault("compute-stalled", clear=True)
    assert "Test PASSED" in await running


def describe_vgpus(native: Native, request: None) -> list[object]:
    list_gpus(native, None)
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    kind = pynvml.nvmlDeviceGetSupportedVgpus(gpu)[2]
    return [
        pynvml.nvmlDeviceGetVirtualizationMode(gpu),
        pynvml.nvmlVgpuTypeGetName(kind),
        pynvml.nvmlVgpuTypeGetFramebufferSize(kind) >> 20,
        pynvml.nvmlVgpuTypeGetMaxInstances(gpu, kind),
        kind in pynvml.nvmlDeviceGetCreatableVgpus(gpu),
    ]


async def test_only_the_vgpu_driver_lists_types():
    machine = Machine("a=l40s,driver=vgpu,vfs=32")
    answer = await SimulatedHost(machine).run(describe_vgpus, None, view_of(machine, 0), 5)
    assert answer == [
        pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU,
        "NVIDIA L40S-1Q",
        1024,
        32,
        True,
    ]
    machine = Machine("a=l40s")
    with pytest.raises(TaskError, match="NotSupported"):
        await SimulatedHost(machine).run(describe_vgpus, None, view_of(machine, 0), 5)
