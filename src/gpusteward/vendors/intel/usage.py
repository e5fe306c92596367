"""Tells whether an Intel GPU has memory to spare for a probe's kernel."""

import asyncio

from gpusteward.host.base import Host
from gpusteward.host.holders import holders
from gpusteward.vendors.common import free_memory
from gpusteward.vendors.common.drm import query_render_nodes
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.intel import ioctls
from gpusteward.vendors.intel.present import CARD
from gpusteward.vendors.types import Device, DiscoveredGpu


async def shortage(host: Host, gpu: DiscoveredGpu, device: Device) -> str:
    """Say why no kernel may run now; empty if one may."""
    if not gpu.memory_mib:
        why = free_memory.shortage(await asyncio.to_thread(host_memory, host))
    elif gpu.function.driver == "i915":
        return free_memory.shortage(await asyncio.to_thread(_i915_memory, host, gpu, device))
    elif used := (await query_render_nodes(host, ioctls.xe_memory_used, [gpu]))[0]:
        return free_memory.shortage(MemoryUse(used, (gpu.memory_mib << 20) - used))
    else:  # Older kernels tell only a privileged process.
        why = "it is too busy for a kernel: it is in use, and xe does not tell its free memory"
    render = device.edits.nodes[-1].numbers
    users = await asyncio.to_thread(holders, host, {render}) if why and render else []
    return why if users else ""


def _i915_memory(host: Host, gpu: DiscoveredGpu, device: Device) -> MemoryUse | None:
    """Only Intel's builds tell. The kernel's own i915 makes room by moving buffers to the host."""
    card = f"{gpu.function.path}/drm/{device.traits[CARD]}"
    total, free = (host.number(f"{card}/lmem_{kind}_bytes") for kind in ("total", "avail"))
    return None if total is None or free is None else MemoryUse(total - free, free)
