"""Reads the sensors of i915 and xe. This module is Intel's `Telemetry`.

The drivers count energy and idle time, and report neither power nor utilization. `with_rates`
derives those from two readings.
"""

from collections.abc import Iterable, Sequence

from gpusteward.host.base import Host
from gpusteward.host.pci import Function
from gpusteward.vendors.common.drm import query_render_nodes
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.common.telemetry import (
    MIB,
    Reading,
    from_sysfs,
    hwmon,
    scaled,
    temperatures,
)
from gpusteward.vendors.intel import ioctls
from gpusteward.vendors.types import DiscoveredGpu, HostContext


async def sample(context: HostContext, gpus: Sequence[DiscoveredGpu]) -> dict[str, Reading]:
    """Read each GPU's sensors from sysfs, and ask xe for the memory in use of those awake."""
    readings = await from_sysfs(context.host, gpus, _read)
    # Only a GPU that sleeps has a utilization yet, which is 0.
    awake = {address for address, reading in readings.items() if reading.utilization is None}
    on_xe = [gpu for gpu in gpus if gpu.function.driver == "xe" and gpu.function.address in awake]
    used_bytes = await query_render_nodes(context.host, ioctls.xe_vram_used, on_xe)
    for gpu, used in zip(on_xe, used_bytes, strict=True):
        # The driver itself always uses some. Zero is how older kernels decline to say.
        readings[gpu.function.address].memory_used = used or None
    for gpu in gpus:
        if reading := readings.get(gpu.function.address):
            reading.memory_total = gpu.memory_mib * MIB or None
    return readings


def i915_memory(host: Host, card_folder: str) -> MemoryUse | None:
    """Return a card's used and free memory, which only Intel's own build of i915 shows."""
    total, free = (host.number(f"{card_folder}/lmem_{kind}_bytes") for kind in ("total", "avail"))
    return None if total is None or free is None else MemoryUse(total - free, free)


def _read(host: Host, function: Function) -> Reading:
    path, folder = function.path, hwmon(host, function)
    degrees = dict(temperatures(host, folder))
    # The first channel is the card's, and the second the package's.
    energies = (scaled(host, f"{folder}/energy{channel}_input", 1e6) for channel in (1, 2))
    reading = Reading(
        temperature=degrees.get("pkg", degrees.get("")),
        joules=next((joules for joules in energies if joules is not None), None),
    )
    if function.driver == "xe":
        tiles = (f"{path}/{name}" for name in host.names(path) if name.startswith("tile"))
        reading.idle_seconds = _idle_seconds(host, tiles, "gtidle/idle_residency_ms")
    elif card := next((name for name in host.names(f"{path}/drm") if "card" in name), None):
        reading.idle_seconds = _idle_seconds(host, [f"{path}/drm/{card}/gt"], "rc6_residency_ms")
        memory = i915_memory(host, f"{path}/drm/{card}")
        reading.memory_used = memory.used if memory else None
    return reading


def _idle_seconds(host: Host, folders: Iterable[str], file: str) -> dict[str, float]:
    """Return the idle time of each GT, which is a group of engines.

    Since Meteor Lake the video engines have a GT of their own. A VF shows none.
    """
    return {
        name: seconds
        for folder in folders
        for name in host.names(folder)
        if name.startswith("gt")
        and (seconds := scaled(host, f"{folder}/{name}/{file}", 1e3)) is not None
    }
