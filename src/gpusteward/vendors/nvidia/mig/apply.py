"""NVIDIA's `Partitioner` and `DynamicPartitioner`: bring a GPU to a MIG layout.

Each change starts from what NVML shows, so it can resume anywhere. A reset ends a GPU's instances,
and no profile brings back those that were adopted as found. So a repair saves the layout on the
host first, and the layout is restored even if the agent dies in between.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import msgspec

from gpusteward.api.layouts import MigProfile, Slice
from gpusteward.api.steps import Step
from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import unchecked
from gpusteward.vendors.nvidia import device_nodes, processes, procfs
from gpusteward.vendors.nvidia.mig import placement, profiles, task
from gpusteward.vendors.nvidia.mig.discovery import MigGpu
from gpusteward.vendors.nvidia.mig.mode import set_mode
from gpusteward.vendors.nvidia.mig.plan import plan_layouts as plan_layouts  # part of the ability
from gpusteward.vendors.nvidia.mig.task import InstanceChanges, MigReport
from gpusteward.vendors.types import DiscoveredGpu, Discovery, HostContext

# An instance stays in use for a moment after its last process has ended.
_RETRY_DELAYS = (0.1, 0.3, 1.0)
# For this reason the agent calls `mend_nodes`, and holds nothing against the GPU.
_RESTORE_PENDING = unchecked(
    "driver", reasons.NOT_LOADED, "a reset has yet to restore its MIG layout"
)


async def partition(context: HostContext, step: Step) -> None:
    """Take a step of `plan_layouts`. A step that was planned as harmless destroys nothing."""
    assert step.mig is not None
    gpu, mig = MigGpu(context, step.gpus[0]), step.mig
    _forget_layout(context.host, gpu.address)
    changes_mode = (await gpu.read_mode()).enabled != mig.enabled
    if changes_mode and not step.disruptive:
        raise HostError("its MIG mode has changed since the step was planned")
    if not mig.enabled:
        await destroy_instances(gpu)
        await set_mode(gpu, on=False)
        return
    await set_mode(gpu, on=True)

    def plan(report: MigReport, table: Sequence[MigProfile]) -> InstanceChanges:
        # Placements that were planned while the mode was off need not be the driver's own.
        layout = require_layout(table, mig.devices) if changes_mode else step.slices
        changes = placement.changes(report.instances, layout)
        if changes.destroy_computes and not step.disruptive:
            raise HostError("its instances have changed since the step was planned")
        return changes

    await change_instances(gpu, plan)


async def set_partitions(context: HostContext, address: str, places: Sequence[Slice]) -> None:
    """Bring a GPU in MIG mode to exactly these instances. Those that it has already work on."""
    _forget_layout(context.host, address)
    await _set_layout(MigGpu(context, address), places)


async def destroy_instances(gpu: MigGpu) -> None:
    if (await gpu.read_mode()).enabled:
        await _set_layout(gpu, ())


def require_layout(table: Sequence[MigProfile], wanted: Mapping[str, int]) -> placement.Layout:
    """Place the wanted devices on an empty GPU. Raises HostError if they do not fit."""
    layout = placement.place(table, wanted)
    if layout is None:
        devices = profiles.format_counts(wanted)
        raise HostError(f"by the driver's own profiles, {devices} does not fit")
    return layout


async def change_instances(
    gpu: MigGpu, plan: Callable[[MigReport, Sequence[MigProfile]], InstanceChanges]
) -> None:
    """Read the GPU's instances and profiles, and make the changes that `plan` returns for them.

    If an instance is in use, it waits and starts over a few times.
    """
    for delay in (*_RETRY_DELAYS, None):
        report, table = await gpu.read_instances()
        changes = plan(report, table)
        if changes == InstanceChanges():
            return
        new_nodes: dict[str, str] = {}
        if any(new.existing_id is None for new in changes.create):
            new_nodes = await device_nodes.make_reserved_instance_nodes(gpu.context, gpu.minor)
        request = task.MigChangeRequest(gpu.address, report.profile_ids, changes)
        result = await gpu.run(task.apply_changes, request, new_nodes)
        await device_nodes.make_capability_nodes(gpu.context, gpu.minor)
        if not result.failure:
            return
        if not result.in_use:
            raise HostError(result.failure)
        if delay is None:
            users = await asyncio.to_thread(_describe_users, gpu, changes)
            raise HostError(f"{result.failure}; {users}")
        await asyncio.sleep(delay)


async def _set_layout(gpu: MigGpu, layout: Sequence[Slice]) -> None:
    await change_instances(gpu, lambda report, _: placement.changes(report.instances, layout))


def _describe_users(gpu: MigGpu, changes: InstanceChanges) -> str:
    """Say what keeps the instances in use that are to be destroyed."""
    host, minor = gpu.context.host, gpu.minor
    capabilities = [
        *(procfs.capability_path(minor, id, old.id) for id, old in changes.destroy_computes),
        *(procfs.capability_path(minor, old.id) for old in changes.destroy_instances),
    ]
    if users := processes.describe_instance_users(host, capabilities):
        return f"it is held by {users}"
    if users := processes.describe_gpu_users(host, gpu.address):
        return f"the GPU is open in {users}"
    return "no process has it open, so restart whatever monitors the GPU, such as DCGM"


# Keeping a layout across a reset.


def save_layout(host: Host, gpu: DiscoveredGpu) -> None:
    """Save the layout of a GPU in MIG mode, unless an earlier reset still has one to restore."""
    address = gpu.function.address
    if gpu.mig and gpu.mig.enabled and _saved_layout(host, address) is None:
        state_files.write(host, _record_path(address), msgspec.json.encode(_without_devices(gpu)))


async def restore_layout(context: HostContext, address: str) -> None:
    """Restore a GPU's saved layout, if it has one. It is tried once."""
    if (layout := _saved_layout(context.host, address)) is None:
        return
    gpu = MigGpu(context, address)
    try:
        await set_mode(gpu, on=True)
        if layout:
            await _set_layout(gpu, layout)
    except HostError:
        _forget_layout(context.host, address)
        raise
    _forget_layout(context.host, address)


def with_pending_restores(context: HostContext, discovery: Discovery) -> Discovery:
    """Return the discovery with a problem on each GPU whose layout is yet to be restored."""

    def check(gpu: DiscoveredGpu) -> DiscoveredGpu:
        if not gpu.mig or (layout := _saved_layout(context.host, gpu.function.address)) is None:
            return gpu
        if gpu.mig.enabled and set(layout) == set(_without_devices(gpu)):
            if context.may_write:
                _forget_layout(context.host, gpu.function.address)
            return gpu
        has_other_problem = gpu.problem and gpu.problem.reason != reasons.VACANT
        return gpu if has_other_problem else replace(gpu, problem=_RESTORE_PENDING)

    return replace(discovery, gpus=tuple(map(check, discovery.gpus)))


def _without_devices(gpu: DiscoveredGpu) -> list[Slice]:
    return [msgspec.structs.replace(part, device="") for part in gpu.slices]


def _saved_layout(host: Host, address: str) -> list[Slice] | None:
    return state_files.read(host, _record_path(address), list[Slice])


def _forget_layout(host: Host, address: str) -> None:
    if host.find(_record_path(address)):
        state_files.write(host, _record_path(address), b"")


def _record_path(address: str) -> str:
    return f"/run/gpusteward/reset-mig-{address}.json"  # a reboot ends the instances, and this
