"""Tells whether an AMD GPU or partition has memory to spare for a probe's kernel."""

from gpusteward.host.base import Host
from gpusteward.vendors import headroom
from gpusteward.vendors.amd import kfd
from gpusteward.vendors.headroom import MemoryUse
from gpusteward.vendors.host_memory import host_memory
from gpusteward.vendors.model import Device, Gpu


def shortage(host: Host, gpu: Gpu, device: Device) -> str:
    """Say why no kernel may run now; empty if one may. It blocks.

    KFD holds each partition to its own size. Only a whole GPU's count includes graphics.
    """
    used = sum(kfd.memory_by_process(host, [node.path for node in device.access.nodes]).values())
    if len(gpu.devices) == 1 and not gpu.unified_memory_mib:
        used = max(used, host.number(f"{gpu.function.path}/mem_info_vram_used") or 0)
    free = (device.memory_mib << 20) - used
    if gpu.unified_memory_mib and (of_host := host_memory(host)):
        free = min(free, of_host.free)
    return headroom.shortage(MemoryUse(used, free))
