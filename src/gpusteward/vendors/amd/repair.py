"""Repairs AMD's GPUs: loads the driver, makes device nodes, and resets. This is AMD's `Repairer`.

A GPU is reset through amdgpu's trigger in debugfs, since the driver knows the method for each chip
and keeps the partitions. A VF has no trigger, and neither has a host without debugfs. Those are
reset by a reload of the module, since unbinding the one GPU would lock /dev/kfd for all. Either
way, KFD stops the queues of the processes on every GPU, and does not start them again.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.amd import discovery, health, partition, reload_state
from gpusteward.vendors.amd.reload_state import MODULE
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.common.repair import bind_drivers, recreate_nodes, reset_function, run_reset
from gpusteward.vendors.types import DiscoveredGpu, HostContext

_DEBUGFS = "/sys/kernel/debug"
_NEEDS_DEBUGFS = f"the reset of a hive needs debugfs, which the host must mount at {_DEBUGFS}"


async def mend_nodes(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Bind amdgpu to the GPUs that have no driver, and make missing or stale device nodes."""
    host = context.host
    try:
        if not reload_state.read(host).under_way:  # or the driver is unloaded on purpose
            await bind_drivers(host, functions, [MODULE])
    finally:
        await asyncio.to_thread(_recreate_nodes, host, functions)


async def reset(context: HostContext, gpu: DiscoveredGpu) -> None:
    """Reset an idle GPU and those of its `reset_with`, and take their error counts as settled."""
    host, function = context.host, gpu.function
    addresses = (function.address, *gpu.reset_with)
    current = await asyncio.to_thread(partition.read_partitions, host, addresses)
    if gpu.cannot_reset:
        raise HostError(gpu.cannot_reset)
    await partition.wait_until_kfd_is_closed(host)
    if trigger := await asyncio.to_thread(_find_trigger, host, function):
        await _reset_by_trigger(host, trigger)
    else:
        while_unloaded = partial(_reset_unbound, host, function)
        await partition.reload(host, list(current), {}, current, while_unloaded)
    for address in addresses:
        await asyncio.to_thread(health.set_baseline, host, address)


def with_reset_scope(
    host: Host, gpu: DiscoveredGpu, on_amdgpu: Sequence[str], cannot_reload: str
) -> DiscoveredGpu:
    """Note on a GPU which others its reset affects on this host, or why it cannot be reset.

    `gpu.reset_with` must be the rest of its hive. `on_amdgpu` is every address on the driver.
    """
    others = tuple(address for address in on_amdgpu if address != gpu.function.address)
    if _find_trigger(host, gpu.function):
        outside_hive = (address for address in others if address not in gpu.reset_with)
        return replace(gpu, reset_stops=tuple(outside_hive))
    if gpu.reset_with:  # only amdgpu can reset the GPUs of a hive together
        return replace(gpu, cannot_reset=_NEEDS_DEBUGFS)
    cannot_reset = cannot_reload and f"its reset is a reload of amdgpu, but {cannot_reload}"
    return replace(gpu, reset_with=others, cannot_reset=cannot_reset)


def _recreate_nodes(host: Host, functions: Sequence[pci.Function]) -> None:
    bound = pci.read_bound_functions(host, [function.address for function in functions], [MODULE])
    folders = discovery.drm_folders(host, bound)
    nodes = (node for folder in folders for node in drm_nodes(host, folder))
    recreate_nodes(host, (discovery.kfd_device_node(host), *nodes))


def _find_trigger(host: Host, function: pci.Function) -> str | None:
    """Return the debugfs file that resets a GPU, if there is one."""
    minors = (node.path.rpartition("card")[2] for node in drm_nodes(host, function.path)[:1])
    paths = (f"{_DEBUGFS}/dri/{minor}/amdgpu_gpu_recover" for minor in minors)
    return next(filter(host.find, paths), None)


async def _reset_by_trigger(host: Host, trigger: str) -> None:
    """Reset a GPU by reading its trigger. That gives 0 or a negative errno; old kernels, text."""
    try:
        answer = await run_reset(host.read_bytes, trigger, 64)
    except OSError as error:
        raise HostError(f"cannot read {trigger}: {error.strerror}") from error
    if failure := re.match(rb"-(\d+)", answer):
        raise HostError(f"amdgpu could not reset it: {os.strerror(int(failure[1]))}")


def _reset_unbound(host: Host, function: pci.Function) -> None:
    """Reset the PCI function while amdgpu is unloaded. It blocks."""
    try:
        if not function.console:  # the firmware's setup of the display would not survive it
            reset_function(host, function.address)
    except OSError as error:
        raise HostError(f"cannot reset {function.address}: {error.strerror}") from error
