"""Finds the DRM nodes of a GPU under /dev/dri, and runs tasks on its render node."""

import asyncio
import re
from collections.abc import Sequence

from gpusteward.host.base import Host
from gpusteward.host.devices import sysfs_numbers
from gpusteward.host.tasks import Result, Task, TaskError, View
from gpusteward.vendors.types import DeviceNode, DiscoveredGpu

# Enough to wake a sleeping GPU. Discovery waits this long for a GPU that hangs.
_QUERY_TIMEOUT = 10.0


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
    """Run a task on each GPU's render node, and return the results in order; None for a failure.

    Each GPU has a process of its own, so that a GPU that fails costs only its own result.
    """

    async def query(gpu: DiscoveredGpu) -> Result | None:
        if not gpu.devices:
            return None
        node = gpu.devices[0].edits.nodes[-1]
        try:
            return await host.run(task, node.path, View({node.path: node.source}), _QUERY_TIMEOUT)
        except TaskError:
            return None  # it is for the probe to judge the GPU

    return await asyncio.gather(*map(query, gpus))
