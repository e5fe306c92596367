"""A probe runs no kernel where a tenant may need the memory."""

import ctypes
from types import SimpleNamespace

import pynvml
import pytest

from gpusteward.vendors.common import free_memory
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.nvidia import cuda
from gpusteward_lab.hardware.abi import syscalls
from gpusteward_lab.hardware.abi.cuda_copies import CudaWithCopies
from gpusteward_lab.hardware.abi.library import StatusError

MIB, GIB = 1 << 20, 1 << 30
RAN, DEFERRED = ("Pass", "compute", (), 1), ("Pass", "driver", ("compute",), 0)


async def probe(node, index=0):
    """Return the verdict on one of the first GPU's devices, and whether any kernel was launched."""
    discovery, before = await node.discover(), node.machine.launches[0]
    gpu = discovery.gpus[0]
    device = gpu.devices[index]
    result = await node.vendor.probe(
        node.host, gpu, device, discovery.common_edits + device.edits, "compute"
    )
    return result.result, result.depth, result.deferred, int(node.machine.launches[0] > before)


async def start_tenant(node, memory, index=0):
    paths = (file.source for file in (await node.gpu()).devices[index].edits.nodes)
    return node.machine.start_process("tenant", *paths, memory=memory)


@pytest.mark.parametrize(
    ("used", "free", "spares"),
    [
        pytest.param(20 * MIB, 900 * MIB, True, id="a small GPU that nobody uses"),
        pytest.param(200 * MIB, 800 * MIB, False, id="a small GPU with a tenant"),
        pytest.param(39 * GIB, 40 * GIB, True, id="tenants could double"),
        pytest.param(39 * GIB, 40 * GIB - 1, False, id="they could not, beside the probe"),
    ],
)
def test_tenants_can_double_their_memory_beside_a_probe(used, free, spares):
    assert (not free_memory.shortage(MemoryUse(used, free))) == spares


@pytest.mark.parametrize(
    ("hardware", "little", "much"),
    [
        ("t4", 6, 8),
        ("gb10", 50, 60),
        ("mi210,runtime=yes", 30, 33),
        ("strix-halo,runtime=yes", 50, 60),
        ("flex-170,runtime=yes", 6, 7),
        ("arc-b60,runtime=yes", 11, 12),
        ("arrow-lake,runtime=yes", 50, 60),
    ],
)
async def test_a_kernel_runs_beside_tenants_only_with_ample_memory(rig, hardware, little, much):
    node = rig(hardware)
    await start_tenant(node, little * GIB)
    assert await probe(node) == RAN
    second = await start_tenant(node, (much - little) * GIB)
    assert await probe(node) == DEFERRED
    node.machine.end_process(second)
    assert await probe(node) == RAN


@pytest.mark.parametrize(
    ("hardware", "gib"), [("a100,mig=3g.40gb:2", 30), ("mi300x,partition=cpx,runtime=yes", 20)]
)
async def test_a_partition_is_judged_by_its_own_memory(rig, hardware, gib):
    node = rig(hardware)
    await start_tenant(node, gib * GIB, index=1)
    assert [await probe(node, index) for index in (0, 1)] == [RAN, DEFERRED]


async def test_no_cuda_context_is_made_to_find_out(rig, monkeypatch):
    def refuse(*_):
        raise StatusError(999)

    node = rig("t4")
    create = CudaWithCopies.exports["cuCtxCreate_v2"]
    monkeypatch.setitem(CudaWithCopies.exports, "cuCtxCreate_v2", create._replace(method=refuse))
    assert (await probe(node))[0] == "Fault"
    await start_tenant(node, 12 * GIB)
    assert await probe(node) == DEFERRED


@pytest.mark.parametrize("hardware", ["gb10", "strix-halo,runtime=yes", "arrow-lake,runtime=yes"])
async def test_a_busy_host_defers_the_kernel_only_if_the_gpu_has_users(rig, hardware):
    node = rig(hardware)
    node.machine.override("/proc/meminfo", "MemTotal: 125506464 kB\nMemAvailable: 1500000 kB\n")
    assert await probe(node) == RAN
    await start_tenant(node, GIB)
    assert await probe(node) == DEFERRED


async def test_an_xe_that_hides_its_memory_gets_a_kernel_only_without_users(rig, monkeypatch):
    monkeypatch.setattr(syscalls, "_XE_OWN_MEMORY", 0)
    node = rig("arc-b60,runtime=yes")
    assert await probe(node) == RAN
    await start_tenant(node, 0)
    assert await probe(node) == DEFERRED


@pytest.mark.parametrize(("used", "spares"), [(0, True), (300 * MIB, False)])
def test_what_nvidias_driver_reserves_is_no_tenants(used, spares):
    def memory_v2(_, buffer):
        memory = pynvml.c_nvmlMemory_v2_t.from_buffer(buffer)
        assert (memory.version, ctypes.sizeof(memory)) == (pynvml.nvmlMemory_v2, 40)
        memory.total, memory.reserved, memory.used = GIB, 200 * MIB, used
        memory.free = memory.total - memory.reserved - used
        return 0

    succeeding = ("nvmlInit_v2", "nvmlDeviceGetHandleByUUID", "nvmlShutdown")
    functions = dict.fromkeys(succeeding, lambda *_: 0) | {"nvmlDeviceGetMemoryInfo_v2": memory_v2}
    native = SimpleNamespace(load=lambda _: SimpleNamespace(**functions))
    assert (not cuda.memory_shortage(native, "GPU-1", host_memory_low=False)) == spares
