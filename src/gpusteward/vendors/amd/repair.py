"""Resets a GPU through amdgpu, which knows the method for each chip and keeps the partitions.

A VF has no trigger for that, and neither has a host without debugfs. Those are reset by a reload of
the module, since unbinding the one GPU would lock /dev/kfd for all. Either way, KFD stops the
queues of the processes on every GPU, and does not start them again.
"""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.amd import health, labels, partition
from gpusteward.vendors.amd.reload_state import Before
from gpusteward.vendors.common import repair
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.types import DiscoveredGpu

_DEBUGFS = "/sys/kernel/debug"
_NEEDS_DEBUGFS = f"the reset of a hive needs debugfs, which the host must mount at {_DEBUGFS}"


def hive_mates(function: pci.Function, hives: Mapping[str, int]) -> tuple[str, ...]:
    """Given each GPU's hive, return those that amdgpu resets together with this one."""
    if not (hive := hives[function.address]) or labels.is_virtual(function):
        return ()
    return tuple(each for each in sorted(hives) if hives[each] == hive and each != function.address)


def with_reach(
    host: Host, gpu: DiscoveredGpu, on_driver: Sequence[str], cannot_reload: str
) -> DiscoveredGpu:
    """Add to a GPU, whose `reset_with` is its hive, all that its reset reaches on this host."""
    others = tuple(address for address in on_driver if address != gpu.function.address)
    if _trigger(host, gpu.function):
        outside_hive = (address for address in others if address not in gpu.reset_with)
        return replace(gpu, reset_stops=tuple(outside_hive))
    if gpu.reset_with:  # only amdgpu can reset the GPUs of a hive together
        return replace(gpu, cannot_reset=_NEEDS_DEBUGFS)
    obstacle = cannot_reload and f"its reset is a reload of amdgpu, but {cannot_reload}"
    return replace(gpu, reset_with=others, cannot_reset=obstacle)


async def reset(host: Host, gpu: DiscoveredGpu, now: Mapping[str, Before]) -> None:
    """`now` has the GPU and those of its `reset_with`, as they are."""
    function = gpu.function
    if gpu.cannot_reset:
        raise HostError(gpu.cannot_reset)
    await partition.until_no_compute(host)
    if trigger := await asyncio.to_thread(_trigger, host, function):
        await _recover(host, trigger)
    else:
        await partition.reload(host, list(now), {}, now, partial(_reset_unbound, host, function))
    for address in (function.address, *gpu.reset_with):
        await asyncio.to_thread(health.settle, host, address)


def _reset_unbound(host: Host, function: pci.Function) -> None:
    try:
        if not function.console:  # the firmware's setup of the display would not survive it
            repair.reset_function(host, function.address)
    except OSError as error:
        raise HostError(f"cannot reset {function.address}: {error.strerror}") from error


def _trigger(host: Host, function: pci.Function) -> str | None:
    cards = (node.path.rpartition("card")[2] for node in drm_nodes(host, function.path)[:1])
    paths = (f"{_DEBUGFS}/dri/{minor}/amdgpu_gpu_recover" for minor in cards)
    return next(filter(host.find, paths), None)


async def _recover(host: Host, trigger: str) -> None:
    """Reading the file resets the GPU, and gives 0 or a negative errno. Old kernels give words."""
    try:
        answer = await repair.run_reset(host.read_bytes, trigger, 64)
    except OSError as error:
        raise HostError(f"cannot read {trigger}: {error.strerror}") from error
    if failure := re.match(rb"-(\d+)", answer):
        raise HostError(f"amdgpu could not reset it: {os.strerror(int(failure[1]))}")
