"""Brings a GPU to a MIG layout. It starts from what NVML shows, so it can resume anywhere."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from gpusteward.api.change import Step
from gpusteward.api.layout import Slice
from gpusteward.api.mig import MigProfile
from gpusteward.host.base import HostError
from gpusteward.vendors.nvidia import device_nodes
from gpusteward.vendors.nvidia.mig import caps, placement, profiles, task
from gpusteward.vendors.nvidia.mig.handle import Handle
from gpusteward.vendors.nvidia.mig.mode import set_mode
from gpusteward.vendors.nvidia.mig.query import MigReport
from gpusteward.vendors.nvidia.mig.work import Work, work_for
from gpusteward.vendors.types import HostContext

# An instance stays in use for a moment after its last process has ended.
_RETRY_DELAYS = (0.1, 0.3, 1.0)

Chooser = Callable[[MigReport, Sequence[MigProfile]], Work]


async def partition(context: HostContext, step: Step) -> None:
    assert step.mig is not None
    gpu, mig = Handle(context, step.gpus[0]), step.mig
    switches = (await gpu.mode()).enabled != mig.enabled
    if switches and not step.disruptive:
        raise HostError("its MIG mode has changed since the step was planned")
    if not mig.enabled:
        await make_whole(gpu)
        return
    await set_mode(gpu, on=True)

    def choose(report: MigReport, table: Sequence[MigProfile]) -> Work:
        # Places that were planned while the mode was off need not be the driver's own.
        layout = solved(table, mig.devices) if switches else step.slices
        work = work_for(report.instances, layout)
        if work.computes and not step.disruptive:
            raise HostError("its instances have changed since the step was planned")
        return work

    await rebuild(gpu, choose)


async def set_partitions(context: HostContext, address: str, places: Sequence[Slice]) -> None:
    await rebuild(Handle(context, address), lambda report, _: work_for(report.instances, places))


async def make_whole(gpu: Handle) -> None:
    await empty(gpu)
    await set_mode(gpu, on=False)


async def empty(gpu: Handle) -> None:
    if (await gpu.mode()).enabled:
        await rebuild(gpu, lambda report, _: work_for(report.instances, ()))


def solved(table: Sequence[MigProfile], wanted: Mapping[str, int]) -> placement.Layout:
    layout = placement.place(table, wanted)
    if layout is None:
        raise HostError(f"by the driver's own profiles, {profiles.spell(wanted)} does not fit")
    return layout


async def rebuild(gpu: Handle, choose: Chooser) -> None:
    for pause in (*_RETRY_DELAYS, None):
        report, table = await gpu.read()
        work = choose(report, table)
        if work == Work():
            return
        future: dict[str, str] = {}
        if any(creation.instance is None for creation in work.creations):
            future = await device_nodes.make_future_capabilities(gpu.context, gpu.minor)
        order = task.Order(gpu.address, report.profile_ids, work)
        outcome = await gpu.run(task.carry_out, order, future)
        await device_nodes.make_capabilities(gpu.context, gpu.minor)
        if not outcome.failure:
            return
        if not outcome.in_use:
            raise HostError(outcome.failure)
        if pause is None:
            raise HostError(f"{outcome.failure}; {await asyncio.to_thread(_holders, gpu, work)}")
        await asyncio.sleep(pause)


def _holders(gpu: Handle, work: Work) -> str:
    minor = gpu.minor
    doomed = [caps.path(minor, instance, compute.id) for instance, compute in work.computes]
    doomed += (caps.path(minor, each.id) for each in work.instances)
    if users := gpu.users(doomed):
        return f"it is held by {users}"
    if users := gpu.users():
        return f"the GPU is open in {users}"
    return "no process has it open, so restart whatever monitors the GPU, such as DCGM"
