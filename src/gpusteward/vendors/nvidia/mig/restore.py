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
from gpusteward.vendors.finding import unchecked
from gpusteward.vendors.model import Gpu, Site, Survey
from gpusteward.vendors.nvidia.mig import build, mode
from gpusteward.vendors.nvidia.mig.handle import Handle
from gpusteward.vendors.nvidia.mig.work import work_for

# This reason has `mend` called, and holds nothing against the GPU.
_UNFINISHED = unchecked("driver", reasons.NOT_LOADED, "a reset has yet to restore its MIG layout")


def remember(host: Host, gpu: Gpu) -> None:
    """Record the layout of a GPU in MIG mode, unless an earlier reset still has one to restore."""
    address = gpu.function.address
    if gpu.mig and gpu.mig.enabled and _recorded(host, address) is None:
        records.write(host, _path(address), msgspec.json.encode(_layout(gpu)))


def forget(host: Host, address: str) -> None:
    if host.find(_path(address)):
        records.write(host, _path(address), b"")


async def finish(site: Site, address: str) -> None:
    """Restore the recorded layout, if there is one. It is tried once."""
    if (layout := _recorded(site.host, address)) is None:
        return
    try:
        await mode.set_mode(handle := Handle(site, address), on=True)
        if layout:
            await build.rebuild(handle, lambda report, _: work_for(report.instances, layout))
    except HostError:
        forget(site.host, address)
        raise
    forget(site.host, address)


def applied(site: Site, survey: Survey) -> Survey:
    """Keep out the GPUs whose layout is yet to be restored."""
    return replace(survey, gpus=tuple(_applied(site, gpu) for gpu in survey.gpus))


def _applied(site: Site, gpu: Gpu) -> Gpu:
    if not gpu.mig or (layout := _recorded(site.host, gpu.function.address)) is None:
        return gpu
    if gpu.mig.enabled and set(layout) == set(_layout(gpu)):
        if site.may_write:
            forget(site.host, gpu.function.address)
        return gpu
    keeps_own = gpu.problem and gpu.problem.reason != reasons.VACANT
    return gpu if keeps_own else replace(gpu, problem=_UNFINISHED)


def _layout(gpu: Gpu) -> list[Slice]:
    return [structs.replace(place, device="") for place in gpu.slices]


def _recorded(host: Host, address: str) -> list[Slice] | None:
    return records.read(host, _path(address), list[Slice])


def _path(address: str) -> str:
    return f"/run/gpusteward/reset-mig-{address}.json"  # a reboot ends the instances, and this
