"""Which repairs suit a GPU's failure, gentlest first. No I/O."""

from collections.abc import Collection, Mapping

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.repairs import reload_scope, reset_scope
from gpusteward.api.health import RepairAction
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing
from gpusteward.api.profile import CONTAINER, Rule
from gpusteward.api.selectors import first_rule
from gpusteward.api.steps import Step
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult

Escalation = tuple[RepairAction, ...]

NODE_FAULTS = (reasons.NODE_MISSING, reasons.NODE_STALE, reasons.NODE_CLOSED)
PROBE_FAULTS = ("DriverFailed", "WrongDevice", "ComputeFailed", "WrongResult")
NEEDING_RESET = (
    reasons.RECOVERABLE_XID,
    reasons.UNCORRECTABLE_ECC,
    reasons.REMAP_PENDING,
    reasons.WEDGED,
)
NEEDING_REPLACEMENT = (reasons.REMAP_FAILED, reasons.BAD_PAGE_LIMIT)
# No work can go on. A pending remap, or a card that needs replacing, still computes.
DEAD = (
    reasons.RECOVERABLE_XID,
    reasons.UNCORRECTABLE_ECC,
    reasons.WEDGED,
    reasons.OFF_BUS,
    reasons.FATAL_XID,
)
# The hardware or its driver says so. Any other fault rests on a probe's word, or is the host's.
REPORTED = (*DEAD, *NEEDING_REPLACEMENT, reasons.REMAP_PENDING, reasons.BAD_PAGE_IN_USE)
# Nothing is known against the GPU, but a pod that waits for it is better off on another.
STUCK = (reasons.PROCESSES_LEFT_BEHIND, reasons.CHECK_NOT_RUN, reasons.UNRESPONSIVE)
_OF_THE_DRIVER = (
    reasons.UNRESPONSIVE,
    reasons.MISMATCH,
    reasons.WRONG_VERSION,
    reasons.CUDA_INIT_FAILED,
    reasons.FABRIC,
    reasons.STALLED,
    reasons.KFD_LOCKED,
)

_FOR_FAULTS: Mapping[str, Escalation] = {
    **dict.fromkeys(NODE_FAULTS, ("MendNodes", "RestartDriver", "Reboot")),
    **dict.fromkeys(PROBE_FAULTS, ("RestartDriver", "ResetGPU", "Reboot")),
    # The hardware has asked for a reset. A driver's reload is only a roundabout way to one.
    **dict.fromkeys(NEEDING_RESET, ("ResetGPU", "RestartDriver", "Reboot")),
    **dict.fromkeys((reasons.OFF_BUS, reasons.FATAL_XID), ("Reboot",)),
}
# Nothing is known against the GPU, so it is never reset, and the node is never rebooted.
_FOR_UNCHECKED: Mapping[str, Escalation] = {
    reasons.NOT_LOADED: ("MendNodes",),
    reasons.NO_PEER_MEMORY: ("MendNodes", "RestartDriver"),
    **dict.fromkeys(_OF_THE_DRIVER, ("RestartDriver",)),
}


def suitable_repairs(verdict: CheckResult) -> Escalation:
    """Return the repairs that could help, whether or not they are possible here."""
    return (_FOR_FAULTS if verdict.result == "Fault" else _FOR_UNCHECKED).get(verdict.reason, ())


def possible_repairs(
    verdict: CheckResult,
    gpu: Gpu,
    node: NodeState,
    plan: Plan,
    spec: NodeSpec,
    failing: Collection[str],
) -> Escalation:
    """Return the suitable repairs that are allowed and possible. `failing` has the broken GPUs."""
    if not (spec.healing and suitable_repairs(verdict)):
        return ()
    driver = node.installations.get(gpu.vendor.name)
    needs_installing = gpu.vendor.driver_manager and not is_vfio(gpu.function.driver)
    installed = driver and driver.mode and (driver.on_host or driver.ready)
    if (
        needs_installing
        and not installed
        and verdict.reason not in (reasons.OFF_BUS, reasons.STALLED)
    ):
        return ()  # somebody is still installing or starting the driver
    if driver and driver.awaits and verdict.result != "Fault":
        return ()  # attempts would be spent before they could work
    possible: Mapping[RepairAction, bool] = {
        "MendNodes": _may_mend(verdict, gpu, plan),
        "RestartDriver": _may_restart(verdict, gpu, node, plan, failing),
        "ResetGPU": _may_reset(gpu, node, plan),
        "Reboot": True,
    }
    return tuple(a for a in suitable_repairs(verdict) if allows(spec.healing, a) and possible[a])


def allows(rules: Healing, action: RepairAction) -> bool:
    """Whether the policy's healing rules enable a repair."""
    return {
        "MendNodes": rules.device_nodes,
        "RestartDriver": rules.driver_restart,
        "ResetGPU": rules.reset,
        "Reboot": rules.reboot,
    }[action]


def repair_begun_by(step: Step, gpu: Gpu) -> RepairAction | None:
    """Return the repair that a step is, or starts, for a GPU."""
    match step.action:
        case "StopDriver" if step.vendor == gpu.vendor.name:
            return "RestartDriver"
        case "ReloadDriver" if gpu.address in step.gpus:
            return "RestartDriver"
        case "MendNodes" | "ResetGPU" | "Reboot" if gpu.address in step.gpus:
            return None if gpu.address in step.bystanders else step.action
    return None


def _may_mend(verdict: CheckResult, gpu: Gpu, plan: Plan) -> bool:
    # A change may have taken the driver away on purpose.
    changing = verdict.reason == reasons.NOT_LOADED and gpu.address in plan.touched
    return gpu.vendor.repairer is not None and gpu.driver_mode == CONTAINER and not changing


def _may_restart(
    verdict: CheckResult, gpu: Gpu, node: NodeState, plan: Plan, failing: Collection[str]
) -> bool:
    """Whether the driver may be restarted. That takes all its GPUs, so none of them may work."""
    served = {
        other.address
        for other in node.gpus
        if other.vendor is gpu.vendor and not is_vfio(other.function.driver)
        if other.config.mode or not gpu.function.virtual
    }
    operands = plan.inputs.running_drivers(gpu.vendor.name)
    if verdict.reason == reasons.KFD_LOCKED:  # then no GPU works, whatever verdict a held one has
        scope = reload_scope(gpu, node)
        may_reload = not gpu.discovery.cannot_reload and _may_disturb(scope, plan)
        return bool(scope) and (bool(operands) or may_reload)
    if verdict.reason == reasons.STALLED:  # the controller recreates the pod, which costs nothing
        # Only a crash can be the loaded modules' doing. Pods are not evicted for a registry.
        builds = (build for build in plan.inputs.builds if build.operand in operands)
        futile = any(build.recreations and build.crashing for build in builds)
        operands = operands if futile and plan.inputs.driver(gpu.vendor.name).version else []
    return bool(operands) and gpu.address in served and served <= set(failing)


def _may_reset(gpu: Gpu, node: NodeState, plan: Plan) -> bool:
    on_own_driver = gpu.driver_mode == CONTAINER and gpu.function.driver in gpu.vendor.drivers
    able = gpu.vendor.repairer is not None and on_own_driver and not gpu.pci.lost
    return able and not gpu.cannot_reset and _may_disturb(reset_scope(gpu, node), plan)


def _may_disturb(gpus: Collection[Gpu], plan: Plan) -> bool:
    """Whether all these GPUs are managed, and none has a console or VFs without `allowReset`."""
    rules = plan.desired.rules if plan.desired else ()

    def may_disturb(gpu: Gpu) -> bool:
        rule = first_rule(rules, gpu.to_status()) or Rule()
        guarded = gpu.pci.console or gpu.pci.vfs
        managed = gpu.config.mode or plan.targets[gpu.address].unreported
        return bool(managed) and not rule.exclude and (rule.allow_reset or not guarded)

    return all(map(may_disturb, gpus))
