"""NVIDIA's `LoadTester`: run one of `load_task`'s tests with what a pod would be given."""

import asyncio
from collections.abc import Sequence

from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.vendors.common.load_tests import LoadResult, LoadTest
from gpusteward.vendors.nvidia import load_task
from gpusteward.vendors.types import TASK_TIMEOUT, ContainerEdits, Device, DiscoveredGpu


async def load_test(
    host: Host,
    test: LoadTest,
    seed: int,
    gpu: DiscoveredGpu,
    devices: Sequence[Device],
    edits: ContainerEdits,
) -> LoadResult:
    if edits.folders:
        return LoadResult("NotRun", "MPS would hold the test to a share of the GPU")
    if test == "MemoryPatterns" and gpu.unified_memory_mib:
        return LoadResult("NotRun", "its memory is the host's")
    cpus = await asyncio.to_thread(pci.local_cpus, host, gpu.function)
    ids = ",".join(device.id for device in devices)
    view = edits.view(CUDA_VISIBLE_DEVICES=ids, CUDA_CACHE_DISABLE="1")
    request = load_task.LoadRequest(test, seed, ids, cpus)
    return await host.run(load_task.run, request, view, TASK_TIMEOUT)
