"""Reads the sensors of i915 and xe. They count energy and idle time, and tell neither as a rate."""

from collections.abc import Iterable, Sequence

from gpusteward.host.base import Host
from gpusteward.host.pci import Function
from gpusteward.vendors.common.drm import query_render_nodes
from gpusteward.vendors.common.telemetry import (
    MIB,
    Reading,
    from_sysfs,
    hwmon,
    scaled,
    temperatures,
)
from gpusteward.vendors.intel import ioctls
from gpusteward.vendors.types import DiscoveredGpu


async def sample(host: Host, gpus: Sequence[DiscoveredGpu]) -> dict[str, Reading]:
    found = await from_sysfs(host, gpus, _read)
    awake = {address for address, each in found.items() if each.utilization is None}  # or it is 0
    on_xe = [
        each for each in gpus if each.function.driver == "xe" and each.function.address in awake
    ]
    for gpu, used in zip(
        on_xe, await query_render_nodes(host, ioctls.xe_memory_used, on_xe), strict=True
    ):
        # The driver itself always uses some. Zero is how older kernels decline to say.
        found[gpu.function.address].memory_used = used or None
    for gpu in gpus:
        if reading := found.get(gpu.function.address):
            reading.memory_total = gpu.memory_mib * MIB or None
    return found


def _read(host: Host, function: Function) -> Reading:
    path, folder = function.path, hwmon(host, function)
    degrees = dict(temperatures(host, folder))
    joules = (scaled(host, f"{folder}/energy{channel}_input", 1e6) for channel in (1, 2))
    reading = Reading(
        temperature=degrees.get("pkg", degrees.get("")),
        joules=next((each for each in joules if each is not None), None),  # card, else package
    )
    if function.driver == "xe":
        tiles = (f"{path}/{name}" for name in host.names(path) if name.startswith("tile"))
        reading.idle_seconds = _idle_seconds(host, tiles, "gtidle/idle_residency_ms")
    elif card := next((each for each in host.names(f"{path}/drm") if "card" in each), None):
        reading.idle_seconds = _idle_seconds(host, [f"{path}/drm/{card}/gt"], "rc6_residency_ms")
        # Only Intel's own build of i915 has these.
        total, free = (host.number(f"{path}/drm/{card}/lmem_{e}_bytes") for e in ("total", "avail"))
        reading.memory_used = None if total is None or free is None else total - free
    return reading


def _idle_seconds(host: Host, folders: Iterable[str], file: str) -> dict[str, float]:
    """Read each GT. Since Meteor Lake the video engines have one of their own. A VF shows none."""
    return {
        name: seconds
        for folder in folders
        for name in host.names(folder)
        if name.startswith("gt")
        and (seconds := scaled(host, f"{folder}/{name}/{file}", 1e3)) is not None
    }
