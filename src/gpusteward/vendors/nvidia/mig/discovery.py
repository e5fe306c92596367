"""Turns what NVML says of a GPU's instances into the devices that pods can ask for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from gpusteward.api.mig import MigProfile, MigStatus
from gpusteward.host.base import Host
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.nvidia.mig import caps, profiles, shapes
from gpusteward.vendors.nvidia.mig.query import MigReport
from gpusteward.vendors.nvidia.mig.work import slices_of
from gpusteward.vendors.nvidia.nvml import NvmlGpu
from gpusteward.vendors.nvidia.userspace import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu

PROFILE = "profile"  # the trait that marks an instance; the others are labels


def with_layout(gpu: DiscoveredGpu, answer: NvmlGpu) -> DiscoveredGpu:
    """Fill in the mode, the profiles and the places that are taken."""
    if (report := answer.mig) is None:
        return gpu
    table = table_of(answer, gpu.function.device_id or 0)
    return replace(
        gpu,
        mig=MigStatus(report.enabled, report.pending, table),
        width=profiles.width(table) if report.enabled else 0,
        slices=slices_of(report),
    )


def table_of(answer: NvmlGpu, device_id: int) -> tuple[MigProfile, ...]:
    report, generation = answer.mig or MigReport(), answer.capability[0] if answer.capability else 0
    usual = profiles.of_board(device_id, generation, answer.memory_mib)
    if device_id == profiles.A30:  # NVML miscounts how many of each fit on it
        most = {each.name: each.most for each in usual}
        listed = (structs.replace(p, most=most.get(p.name, p.most)) for p in report.profiles)
        report = structs.replace(report, profiles=tuple(listed))
    return report.profiles if report.enabled else report.profiles or usual


def for_containers(
    host: Host, found: Driver, gpu: DiscoveredGpu, minor: int, report: MigReport
) -> DiscoveredGpu:
    """Return a GPU in MIG mode, with its instances in place of itself."""
    computes = [compute for each in report.instances for compute in each.computes]
    if report.failure or not all(each.uuid for each in computes):
        # With no profiles it counts as undescribed, so nothing that it hides is destroyed.
        reason = report.failure or "one has no UUID"
        problem = unchecked("nodes", "DriverNotReady", f"NVML lists no MIG instances: {reason}")
        mig = MigStatus(report.enabled, report.pending)
        return replace(gpu, devices=(), slices=(), mig=mig, problem=gpu.problem or problem)
    devices = tuple(_devices(host, found, gpu, minor, report))
    layout = profiles.spell(Counter(each.profile for each in computes)) or "MIG, no instances"
    empty = None if devices else _empty()
    table = gpu.mig.profiles if gpu.mig else ()
    gpu = replace(gpu, placements=shapes.shapes(table), shared_counters=shapes.room(table))
    return replace(gpu, layout=layout, devices=devices, problem=gpu.problem or empty)


def _empty() -> CheckResult:
    message = "MIG mode is on, and it has no instances; ask for a MIG layout, or for all-disabled"
    return unchecked("driver", reasons.VACANT, message)


def _devices(
    host: Host, found: Driver, gpu: DiscoveredGpu, minor: int, mig: MigReport
) -> Iterator[Device]:
    for instance in mig.instances:
        for compute in instance.computes:
            needed = (caps.path(minor, instance.id), caps.path(minor, instance.id, compute.id))
            yield Device(
                id=compute.uuid,
                resource=profiles.WHOLE,
                edits=ContainerEdits((*gpu.nodes, *caps.nodes(host, found, needed).values())),
                resource_if_mixed=profiles.resource(compute.profile),
                traits={PROFILE: compute.profile, **compute.traits},
                memory_mib=int(compute.traits.get("memory", 0)),
            )
