"""Reads a GPU's MIG state through NVML: as devices for a discovery, and afresh during a change."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import structs

from gpusteward.api.layouts import MigProfile, MigStatus
from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.tasks import Request, Result, Task, TaskError, View
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import unchecked
from gpusteward.vendors.nvidia import container_edits, device_nodes, nvml, procfs, userspace
from gpusteward.vendors.nvidia.mig import placement, profiles
from gpusteward.vendors.nvidia.mig.task import ComputeInstance, MigReport
from gpusteward.vendors.nvidia.nvml import NvmlGpu
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DiscoveredGpu,
    HostContext,
)

_AMPERE = 8  # its compute capability
_NO_INSTANCES = unchecked(
    "driver",
    reasons.VACANT,
    "MIG mode is on, and it has no instances; ask for a MIG layout, or for all-disabled",
)


def with_mig_status(gpu: DiscoveredGpu, answer: NvmlGpu) -> DiscoveredGpu:
    """Return the GPU with its MIG mode, its profiles and the slices that are taken."""
    if (report := answer.mig) is None:
        return gpu
    table = _profile_table(answer, report, gpu.function.device_id or 0)
    return replace(
        gpu,
        mig=MigStatus(report.enabled, report.pending, table),
        width=profiles.memory_slice_count(table) if report.enabled else 0,
        slices=placement.current_layout(report),
    )


def with_mig_devices(
    host: Host, driver: UserspaceDriver, gpu: DiscoveredGpu, minor: int, report: MigReport
) -> DiscoveredGpu:
    """Return a GPU in MIG mode, with its compute instances as its devices."""
    computes = [(parent.id, compute) for parent in report.instances for compute in parent.computes]
    if report.failure or not all(compute.uuid for _, compute in computes):
        # With no profiles it counts as undescribed, so nothing that it hides is destroyed.
        cause = report.failure or "one has no UUID"
        problem = unchecked("nodes", reasons.NOT_READY, f"NVML lists no MIG instances: {cause}")
        mig = MigStatus(report.enabled, report.pending)
        return replace(gpu, devices=(), slices=(), mig=mig, problem=gpu.problem or problem)
    counts = Counter(compute.profile for _, compute in computes)
    table = gpu.mig.profiles if gpu.mig else ()
    return replace(
        gpu,
        layout=profiles.format_counts(counts) or "MIG, no instances",
        devices=tuple(mig_device(host, driver, gpu, minor, *pair) for pair in computes),
        problem=gpu.problem or (None if computes else _NO_INSTANCES),
        placements=placement.all_placements(table),
        shared_counters=placement.shared_counters(table),
    )


def mig_device(
    host: Host,
    driver: UserspaceDriver,
    gpu: DiscoveredGpu,
    minor: int,
    instance_id: int,
    compute: ComputeInstance,
) -> Device:
    """Describe a compute instance as a device, with the GPU's node and its two capabilities."""
    capabilities = (
        procfs.capability_path(minor, instance_id),
        procfs.capability_path(minor, instance_id, compute.id),
    )
    nodes = device_nodes.capability_nodes(host, driver, capabilities).values()
    return Device(
        id=compute.uuid,
        resource=profiles.WHOLE_GPU,
        edits=ContainerEdits((*gpu.nodes, *nodes)),
        resource_if_mixed=profiles.resource_name(compute.profile),
        traits={profiles.PROFILE_TRAIT: compute.profile, **compute.traits},
        memory_mib=int(compute.traits.get("memory", 0)),
    )


def _profile_table(answer: NvmlGpu, report: MigReport, device_id: int) -> tuple[MigProfile, ...]:
    """Return the profiles that NVML lists, or the documented ones if it lists none."""
    generation = answer.capability[0] if answer.capability else 0
    documented = profiles.documented_profiles(device_id, generation, answer.memory_mib)
    listed = report.profiles
    if device_id == profiles.A30:  # NVML miscounts how many of each fit on it
        most = {profile.name: profile.most for profile in documented}
        listed = tuple(
            structs.replace(profile, most=most.get(profile.name, profile.most))
            for profile in listed
        )
    return listed if report.enabled else listed or documented


@dataclass(frozen=True)
class MigGpu:
    """Runs NVML tasks on one GPU while it is being changed. Each method raises HostError.

    No other GPU is opened, so none is kept busy or can make a task hang.
    """

    context: HostContext
    address: str

    @property
    def function(self) -> pci.Function:
        return pci.read_function(self.context.host, self.address)

    @property
    def minor(self) -> int:
        return procfs.require_minor(self.context.host, self.address)

    async def read_mode(self) -> MigReport:
        """Return a report of which only `enabled` and `pending` are sure to be filled in."""
        return (await self._query())[1]

    async def read_instances(self) -> tuple[MigReport, tuple[MigProfile, ...]]:
        """Return the instances and the profiles of a GPU that is in MIG mode."""
        await device_nodes.make_capability_nodes(self.context, self.minor)
        answer, report = await self._query()
        if report.failure:
            raise HostError(f"NVML lists no MIG instances: {report.failure}")
        return report, _profile_table(answer, report, self.function.device_id or 0)

    async def mode_survives_reboot(self) -> bool:
        """Whether a pending mode outlasts a reboot. Only Ampere stores it on the board."""
        capability = (await self._query())[0].capability
        return capability is not None and capability[0] == _AMPERE

    async def run(
        self, task: Task[Request, Result], request: Request, extra_nodes: Mapping[str, str] = {}
    ) -> Result:
        """Run a task that sees this GPU, its capabilities and `extra_nodes`."""
        view = await asyncio.to_thread(self._view, extra_nodes)
        try:
            return await self.context.host.run(task, request, view, TASK_TIMEOUT)
        except TaskError as error:
            raise HostError(f"NVML: {error}") from error

    async def _query(self) -> tuple[NvmlGpu, MigReport]:
        report = await self.run(nvml.query, [self.address])
        answer = report.gpus.get(self.address, NvmlGpu())
        if problem := report.problem or answer.problem:
            raise HostError(problem.message)
        if answer.mig is None:
            raise HostError(f"{self.address} has no MIG mode")
        return answer, answer.mig

    def _view(self, extra_nodes: Mapping[str, str]) -> View:
        host, driver, minor = self.context.host, userspace.find_driver(self.context), self.minor
        nodes = {path: driver.dev_root + path for path in ("/dev/nvidiactl", f"/dev/nvidia{minor}")}
        nodes |= device_nodes.existing_capability_nodes(host, driver, [minor])
        return View({**nodes, **extra_nodes}, container_edits.libraries(host, driver))
