"""The planner's input, and the target that it sets for each GPU. No I/O."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gpusteward.agent.plan.sharing import SharingConfig
from gpusteward.agent.plan.vgpus import Counts
from gpusteward.agent.state import Reason
from gpusteward.api.layouts import DEVICE_PLUGIN, AllocationMethod
from gpusteward.api.node import DraSupport, DriverStatus, GPUStatus
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import VGPU, Mode, Rule
from gpusteward.api.steps import Step
from gpusteward.vendors.driver_registry import DRIVERS


@dataclass(frozen=True)
class Target:
    """What one GPU is to become. The default leaves the GPU alone."""

    mode: Mode | None = None
    why_not: str = ""  # why the GPU has no mode
    on_vfio: bool = False
    manages_vgpus: bool = False  # the agent creates its vGPUs, and no operand does
    vgpus: Counts | None = None  # None until they are known, or if the agent does not manage them
    excluded: bool = False
    as_found: bool = False  # nothing asks for a mode
    empty: bool = False  # its layout is to have no devices
    warning: str = ""
    unreported: bool = False  # its physical function, or its VFs, are offered in its place
    vfs: int | None = None  # None keeps the VFs that it has
    rule: Rule = field(default_factory=Rule)  # the profile's, if the GPU is for containers
    sharing: SharingConfig = field(default_factory=SharingConfig)
    allocation: AllocationMethod = DEVICE_PLUGIN
    on_demand: bool = False
    unmet: Reason | None = None  # a part of the config that the cluster cannot serve


Targets = Mapping[str, Target]  # by PCI address


@dataclass(frozen=True)
class PlanInput:
    """All that the planner knows of a node. `gpusteward plan` builds it from a GPUNode."""

    gpus: Sequence[GPUStatus]
    drivers: Sequence[DriverStatus] = ()
    operands: Sequence[OperandUse] = ()
    deployed: Sequence[str] = ()  # the operands that have a pod, or may soon have
    requested: Sequence[str] | None = None  # the operands that the agent last asked for, if known
    stopped_services: Sequence[str] = ()
    unsure_services: Sequence[str] = ()  # the stopped services that may be running all the same
    builds: Sequence[Build] = ()
    needs_unload: Collection[str] = ()  # driver operands whose loaded modules must not be adopted
    restarts: Mapping[str, str] = field(default_factory=dict)  # by driver operand: why it restarts
    repairs: Sequence[Step] = ()  # to be added to the plan
    dra: DraSupport | None = None

    def gpus_of(self, vendor: str) -> list[GPUStatus]:
        return [gpu for gpu in self.gpus if gpu.vendor == vendor]

    def driver(self, vendor: str) -> DriverStatus:
        matching = (driver for driver in self.drivers if driver.vendor == vendor)
        return next(matching, DriverStatus(vendor))

    def driver_operands(self, vendor: str) -> list[OperandUse]:
        """Return the operands that can bring a vendor's driver."""
        return [op for op in self.operands if op.role == "Driver" and op.concerns(vendor)]

    def running_drivers(self, vendor: str) -> list[str]:
        """Return the names of the operands that bring a vendor's driver now."""
        return [op.name for op in self.driver_operands(vendor) if self.is_running(op)]

    def driver_operand(self, vendor: str, mode: Mode) -> OperandUse | None:
        """Return the operand that would bring a vendor's driver for a mode."""
        if self.has_other_driver(vendor):
            return None
        return next((op for op in self.driver_operands(vendor) if op.fits(vendor, mode)), None)

    def vgpu_operand(self, vendor: str) -> OperandUse | None:
        """Return the operand that creates a vendor's vGPUs in place of the agent, if any."""
        return next(
            (op for op in self.operands if op.creates_vgpus and op.fits(vendor, VGPU)), None
        )

    def is_running(self, operand: OperandUse) -> bool:
        """Whether an operand is deployed, and has not been told to stop.

        An operand that was told to stop must finish stopping, even if it is wanted again. A pinned
        operand counts as running, so that it runs on when its pin is removed.
        """
        is_requested = self.requested is None or operand.name in self.requested
        return operand.pinned or (operand.name in self.deployed and is_requested)

    def why_replaced(self, operand: str) -> str:
        """Say why a running driver operand is to be restarted. Empty if it is not."""
        successors = (build.successor for build in self.builds if build.operand == operand)
        successor = next(filter(None, successors), "")
        return self.restarts.get(operand) or (successor and f"to replace it by {successor}")

    def may_adopt(self, operand: str, vendor: str) -> bool:
        """Whether the loaded modules are those that a driver operand would load."""
        loaded = self.driver(vendor)
        if operand in self.needs_unload or self.why_replaced(operand) or not loaded.digest:
            return False
        return any(
            build.digest == loaded.digest and build.describes(loaded.version)
            for build in self.builds
            if build.operand == operand
        )

    def has_foreign_container(self, vendor: str) -> bool:
        """Whether another operator's driver container runs where a driver operand could."""
        driver, operands = self.driver(vendor), {op.name for op in self.driver_operands(vendor)}
        started = operands & {*self.deployed, *self.needs_unload}
        return bool(operands) and driver.ready and not (driver.on_host or started)

    def has_other_driver(self, vendor: str) -> bool:
        """Whether the host or another operator provides a vendor's driver."""
        return self.driver(vendor).on_host or self.has_foreign_container(vendor)


def makes_vgpus(gpu: GPUStatus) -> bool:
    """Whether a GPU's driver divides it into typed vGPUs, rather than into plain VFs."""
    return DRIVERS[gpu.vendor].vgpu_manager is not None


def addresses_of(gpus: Iterable[GPUStatus]) -> tuple[str, ...]:
    return tuple(gpu.address for gpu in gpus)


def model_resource(model: str, names: Sequence[ResourceName]) -> str:
    """Return the policy's resource name for a model of GPU. Empty if the policy gives none."""
    matching = (entry.name for entry in names if fnmatchcase(model.lower(), entry.model.lower()))
    return next(matching, "")
