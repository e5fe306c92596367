"""What planning starts from, and what it aims at. No I/O."""

from collections.abc import Collection, Mapping, Sequence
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
from gpusteward.vendors.drivers import DRIVERS


@dataclass(frozen=True)
class Target:
    mode: Mode | None = None  # None: it is left alone
    why_not: str = ""  # why it is left alone
    on_vfio: bool = False
    manages_vgpus: bool = False  # the agent makes its vGPUs
    vgpus: Counts | None = None  # None until they are known, or if they are not the agent's
    excluded: bool = False
    as_found: bool = False  # nothing asks for a mode
    empty: bool = False  # its layout is to have no devices
    warning: str = ""
    unreported: bool = False  # it is left alone because its parent, or its VFs, serve instead
    vfs: int | None = None  # None: those that it has are kept
    rule: Rule = field(default_factory=Rule)  # the profile's, if it is for containers
    sharing: SharingConfig = field(default_factory=SharingConfig)
    allocation: AllocationMethod = DEVICE_PLUGIN
    on_demand: bool = False
    unmet: Reason | None = None


@dataclass(frozen=True)
class PlanInput:
    """All that planning needs to know of a node. A GPUNode holds every part of it."""

    gpus: Sequence[GPUStatus]
    drivers: Sequence[DriverStatus] = ()
    operands: Sequence[OperandUse] = ()
    deployed: Sequence[str] = ()  # the operands that have a pod, or may soon have
    running: Sequence[str] | None = None  # the ones that were last asked for, if that is known
    stopped_services: Sequence[str] = ()
    unsure_services: Sequence[str] = ()  # of those, the ones that may be running
    builds: Sequence[Build] = ()
    needs_unload: Collection[str] = ()  # driver operands whose loaded modules must not be adopted
    restarts: Mapping[str, str] = field(default_factory=dict)  # why a repair stops each of these
    repairs: Sequence[Step] = ()  # to be taken as well
    dra: DraSupport | None = None

    def why_replaced(self, operand: str) -> str:
        """Say what a driver that runs is to be stopped and started again for, if it is."""
        successors = (each.successor for each in self.builds if each.operand == operand)
        successor = next(filter(None, successors), "")
        return self.restarts.get(operand) or (successor and f"to replace it by {successor}")

    def may_adopt(self, operand: str, vendor: str) -> bool:
        """Whether the loaded modules are the ones that this operand would load."""
        loaded = self.driver(vendor)
        same = (
            each.digest == loaded.digest and each.describes(loaded.version)
            for each in self.builds
            if each.operand == operand
        )
        fresh = operand not in self.needs_unload and not self.why_replaced(operand)
        return fresh and bool(loaded.digest) and any(same)

    def keeps(self, operand: OperandUse) -> bool:
        """One that has been told to stop must finish stopping, even if it is wanted again.

        A pinned one counts as kept, so that it runs on when it is the agent's again.
        """
        asked_for = self.running is None or operand.name in self.running
        return operand.pinned or (operand.name in self.deployed and asked_for)

    def running_drivers(self, vendor: str) -> list[str]:
        """Return the operands that bring this vendor's driver now."""
        drivers = (o for o in self.operands if o.role == "Driver" and o.concerns(vendor))
        return [operand.name for operand in drivers if self.keeps(operand)]

    def driver(self, vendor: str) -> DriverStatus:
        return next((each for each in self.drivers if each.vendor == vendor), DriverStatus(vendor))

    def has_foreign_container(self, vendor: str) -> bool:
        """Whether somebody else's driver container serves, such as the vendor's own operator's."""
        driver = self.driver(vendor)
        ours = {
            each.name for each in self.operands if each.role == "Driver" and each.concerns(vendor)
        }
        started = ours & {*self.deployed, *self.needs_unload}
        return bool(ours) and driver.ready and not (driver.on_host or started)

    def has_other_driver(self, vendor: str) -> bool:
        return self.driver(vendor).on_host or self.has_foreign_container(vendor)

    def driver_operand(self, vendor: str, mode: Mode) -> OperandUse | None:
        """Return the operand that would bring this vendor's driver for a mode."""
        if self.has_other_driver(vendor):
            return None
        drivers = (each for each in self.operands if each.role == "Driver")
        return next((each for each in drivers if each.fits(vendor, mode)), None)

    def vgpu_operand(self, vendor: str) -> OperandUse | None:
        makers = (each for each in self.operands if each.creates_vgpus)
        return next((each for each in makers if each.fits(vendor, VGPU)), None)


def makes_vgpus(gpu: GPUStatus) -> bool:
    return DRIVERS[gpu.vendor].vgpu_manager is not None


def model_resource(model: str, names: Sequence[ResourceName]) -> str:
    """Return the policy's resource name for a model of GPU. Empty if it gives none."""
    matching = (entry.name for entry in names if fnmatchcase(model.lower(), entry.model.lower()))
    return next(matching, "")
