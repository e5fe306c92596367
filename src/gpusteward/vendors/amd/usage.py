"""Tells whether an AMD GPU or partition has memory to spare for a probe's kernel."""

from gpusteward.host.base import Host
from gpusteward.vendors.amd import kfd
from gpusteward.vendors.common import free_memory
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.types import Device, DiscoveredGpu


def shortage(host: Host, gpu: DiscoveredGpu, device: Device) -> str:
    """Say why no kernel may run now; empty if one may. It blocks.

    KFD holds each partition to its own size. Only a whole GPU's count includes graphics.
    """
    used = sum(kfd.memory_by_process(host, [node.path for node in device.edits.nodes]).values())
    if len(gpu.devices) == 1 and not gpu.unified_memory_mib:
        used = max(used, host.number(f"{gpu.function.path}/mem_info_vram_used") or 0)
    free = (device.memory_mib << 20) - used
    if gpu.unified_memory_mib and (of_host := host_memory(host)):
        free = min(free, of_host.free)
    return free_memory.shortage(MemoryUse(used, free))
