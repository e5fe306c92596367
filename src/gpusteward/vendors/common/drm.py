"""The DRM nodes of a device, which all three vendors have."""

import asyncio
import re
from collections.abc import Sequence

from gpusteward.host.base import Host
from gpusteward.host.devices import sysfs_numbers
from gpusteward.host.native import Result, Task, TaskError, View
from gpusteward.vendors.types import DeviceNode, DiscoveredGpu

# Enough to wake a sleeping GPU. A survey waits this long for one that hangs.
_PATIENCE = 10.0


def drm_nodes(host: Host, folder: str) -> tuple[DeviceNode, ...]:
    """Return the card and render nodes of the device at a sysfs folder, in that order."""
    return tuple(
        DeviceNode(
            key=match[1],
            path=f"/dev/dri/{name}",
            source=f"/dev/dri/{name}",
            numbers=sysfs_numbers(host, f"{folder}/drm/{name}"),
        )
        for name in host.names(f"{folder}/drm")
        if (match := re.fullmatch(r"(card|render)D?\d+", name))
    )


async def query_render_nodes(
    host: Host, task: Task[str, Result], gpus: Sequence[DiscoveredGpu]
) -> list[Result | None]:
    """Run a task on each GPU's render node, apart, so that one that fails costs only its answer."""

    async def ask(gpu: DiscoveredGpu) -> Result | None:
        if not gpu.devices:
            return None
        node = gpu.devices[0].edits.nodes[-1]
        try:
            return await host.run(task, node.path, View({node.path: node.source}), _PATIENCE)
        except TaskError:
            return None  # it is for the probe to judge the GPU

    return await asyncio.gather(*map(ask, gpus))
