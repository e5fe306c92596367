"""Gives a GPU its MIG layout back after a reset, even if the agent dies in between.

A reset ends the instances, and no profile brings back those that were adopted as found.
"""

from dataclasses import replace

import msgspec
from msgspec import structs

from gpusteward.api.layout import Slice
from gpusteward.host import records
from gpusteward.host.base import Host, HostError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import unchecked
from gpusteward.vendors.nvidia.mig import apply, mode
from gpusteward.vendors.nvidia.mig.handle import Handle
from gpusteward.vendors.nvidia.mig.work import work_for
from gpusteward.vendors.types import DiscoveredGpu, Discovery, HostContext

# This reason has `mend` called, and holds nothing against the GPU.
_UNFINISHED = unchecked("driver", reasons.NOT_LOADED, "a reset has yet to restore its MIG layout")


def remember(host: Host, gpu: DiscoveredGpu) -> None:
    """Record the layout of a GPU in MIG mode, unless an earlier reset still has one to restore."""
    address = gpu.function.address
    if gpu.mig and gpu.mig.enabled and _recorded(host, address) is None:
        records.write(host, _path(address), msgspec.json.encode(_layout(gpu)))


def forget(host: Host, address: str) -> None:
    if host.find(_path(address)):
        records.write(host, _path(address), b"")


async def finish(context: HostContext, address: str) -> None:
    """Restore the recorded layout, if there is one. It is tried once."""
    if (layout := _recorded(context.host, address)) is None:
        return
    try:
        await mode.set_mode(handle := Handle(context, address), on=True)
        if layout:
            await apply.rebuild(handle, lambda report, _: work_for(report.instances, layout))
    except HostError:
        forget(context.host, address)
        raise
    forget(context.host, address)


def applied(context: HostContext, discovery: Discovery) -> Discovery:
    """Keep out the GPUs whose layout is yet to be restored."""
    return replace(discovery, gpus=tuple(_applied(context, gpu) for gpu in discovery.gpus))


def _applied(context: HostContext, gpu: DiscoveredGpu) -> DiscoveredGpu:
    if not gpu.mig or (layout := _recorded(context.host, gpu.function.address)) is None:
        return gpu
    if gpu.mig.enabled and set(layout) == set(_layout(gpu)):
        if context.may_write:
            forget(context.host, gpu.function.address)
        return gpu
    keeps_own = gpu.problem and gpu.problem.reason != reasons.VACANT
    return gpu if keeps_own else replace(gpu, problem=_UNFINISHED)


def _layout(gpu: DiscoveredGpu) -> list[Slice]:
    return [structs.replace(place, device="") for place in gpu.slices]


def _recorded(host: Host, address: str) -> list[Slice] | None:
    return records.read(host, _path(address), list[Slice])


def _path(address: str) -> str:
    return f"/run/gpusteward/reset-mig-{address}.json"  # a reboot ends the instances, and this
