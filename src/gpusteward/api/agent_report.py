"""The part of a GPUNode's status that the controller reads. The rest is skipped, to save memory."""

import msgspec

from gpusteward.api.conditions import Condition
from gpusteward.api.health import GpuEvent, RepairStatus, StrandedPod
from gpusteward.api.layouts import PartitionStatus
from gpusteward.api.meta import Model
from gpusteward.api.node import ResourceStatus, State
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.api.rollout import Offering
from gpusteward.api.steps import DisruptionRequest


class _GpuReport(Model, frozen=True):
    address: str = ""
    vendor: str = ""
    index: int = 0
    mode: Mode | None = None
    left_alone: str = ""
    partition: PartitionStatus | None = None
    repairs: RepairStatus | None = None


class _DriverReport(Model, frozen=True):
    digest: str = ""


class _StepReport(Model, frozen=True):
    action: str = ""
    disruptive: bool = False
    gpus: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()


class AgentReport(Model, frozen=True):
    """Some fields of NodeStatus. A node has written them, so they are not trusted."""

    boot_id: str = msgspec.field(default="", name="bootID")
    observed_generation: int = 0
    state: State | None = None
    mode: Mode | None = None
    ask: DisruptionRequest | None = None
    orphans: tuple[str, ...] = ()
    stranded: tuple[StrandedPod, ...] = ()
    offering: Offering = Offering()
    claimable: int = 0
    operands: tuple[str, ...] | None = None
    resources: tuple[ResourceStatus, ...] = ()
    labels: dict[str, str] | None = None
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    conditions: tuple[Condition, ...] = ()
    gpus: tuple[_GpuReport, ...] = ()
    drivers: tuple[_DriverReport, ...] = ()
    steps: tuple[_StepReport, ...] = ()

    @property
    def offers(self) -> bool:
        """Whether the node offers any device, as a resource or for claims."""
        return bool(self.claimable) or any(resource.allocatable for resource in self.resources)

    def has_gpus_of(self, vendor: str) -> bool:
        return any(gpu.vendor == vendor for gpu in self.gpus)

    def has_none_for_containers(self, vendor: str) -> bool:
        """Whether every GPU of the vendor is known to be for VMs, or is left alone."""
        gpus = [gpu for gpu in self.gpus if gpu.vendor == vendor]
        return bool(gpus) and all(
            gpu.mode != CONTAINER and (gpu.mode or gpu.left_alone) for gpu in gpus
        )
