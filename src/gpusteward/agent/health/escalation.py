"""Which remedies suit a GPU's trouble, gentlest first. No I/O."""

from collections.abc import Collection, Mapping

from gpusteward.agent.model import Gpu
from gpusteward.agent.plan.assign import Assignment
from gpusteward.api.health import RepairAction
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing
from gpusteward.api.profile import CONTAINER, Rule
from gpusteward.api.rules import first_rule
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


def remedies(verdict: CheckResult) -> Escalation:
    """Return those that could help, whether or not they are possible here."""
    return (_FOR_FAULTS if verdict.result == "Fault" else _FOR_UNCHECKED).get(verdict.reason, ())


def ladder(
    verdict: CheckResult, card: Gpu, now: Assignment, spec: NodeSpec, failing: Collection[str]
) -> Escalation:
    """Return those that are allowed and possible. `failing` has the GPUs known not to work."""
    if not remedies(verdict):
        return ()
    installation = now.found.installations.get(card.vendor.name)
    brought = card.vendor.driver_manager is not None and not is_vfio(card.gpu.function.driver)
    there = installation and installation.mode and (installation.on_host or installation.ready)
    absent = brought and not there
    if absent and verdict.reason not in (reasons.OFF_BUS, reasons.STALLED):
        return ()  # somebody is still installing or starting the driver
    if installation and installation.awaits and verdict.result != "Fault":
        return ()  # attempts would be spent before they could work
    possible: Mapping[RepairAction, bool] = {
        "MendNodes": _may_mend(verdict, card, now),
        "RestartDriver": _may_restart(verdict, card, now, spec, failing),
        "ResetGPU": _may_reset(card, now),
        "Reboot": True,
    }
    allowed = (each for each in remedies(verdict) if spec.healing and allows(spec.healing, each))
    return tuple(each for each in allowed if possible[each])


def allows(rules: Healing, remedy: RepairAction) -> bool:
    return {
        "MendNodes": rules.device_nodes,
        "RestartDriver": rules.driver_restart,
        "ResetGPU": rules.reset,
        "Reboot": rules.reboot,
    }[remedy]


def driver_operands(now: Assignment, vendor: str) -> list[str]:
    """Return the operands that bring this vendor's driver now."""
    node = now.inventory
    drivers = (each for each in node.operands if each.role == "Driver" and each.concerns(vendor))
    return [each.name for each in drivers if node.keeps(each)]


def reset_scope(card: Gpu, now: Assignment) -> list[Gpu]:
    """Return the GPU, and after it all that its reset disturbs."""
    others = [each for each in now.picture.cards if each.address in card.gpu.reset_with]
    physical = [card, *(each for each in others if each is not card)]
    addresses = {each.address for each in physical}
    return physical + [each for each in now.picture.cards if each.wiring.parent in addresses]


def reload_scope(card: Gpu, now: Assignment) -> list[Gpu]:
    """Return the GPUs that a reload of this one's driver stops; none if it is not on its driver."""
    driver = card.gpu.function.driver
    on_driver = (other for other in now.picture.cards if other.gpu.function.driver == driver)
    return list(on_driver) if driver in card.vendor.drivers else []


def _may_mend(verdict: CheckResult, card: Gpu, now: Assignment) -> bool:
    # A change may have taken the driver away on purpose.
    changing = verdict.reason == reasons.NOT_LOADED and card.address in now.plan.touched
    return card.vendor.repairer is not None and card.gpu.driver_mode == CONTAINER and not changing


def _may_restart(
    verdict: CheckResult, card: Gpu, now: Assignment, spec: NodeSpec, failing: Collection[str]
) -> bool:
    """A restart takes every GPU of the driver, so none is made while one of them may work."""
    served = {
        each.address
        for each in now.picture.cards
        if each.vendor is card.vendor and not is_vfio(each.gpu.function.driver)
        if each.mode or not card.gpu.function.virtual
    }
    operands = driver_operands(now, card.vendor.name)
    if verdict.reason == reasons.KFD_LOCKED:  # then no GPU works, whatever proof a held one has
        scope = reload_scope(card, now)
        may_reload = not card.discovery.cannot_reload and _may_disturb(scope, now)
        return bool(scope) and (bool(operands) or may_reload)
    if verdict.reason == reasons.STALLED:  # the controller recreates the pod, which costs nothing
        # Only a crash can be the loaded modules' doing. Pods are not evicted for a registry.
        builds = (each for each in spec.builds if each.operand in operands)
        futile = any(each.recreations and each.crashing for each in builds)
        operands = operands if futile and now.inventory.driver(card.vendor.name).version else []
    return bool(operands) and card.address in served and served <= set(failing)


def _may_reset(card: Gpu, now: Assignment) -> bool:
    driven = card.gpu.driver_mode == CONTAINER and card.gpu.function.driver in card.vendor.drivers
    able = card.vendor.repairer is not None and driven and not card.wiring.lost
    return able and not card.gpu.cannot_reset and _may_disturb(reset_scope(card, now), now)


def _may_disturb(cards: Collection[Gpu], now: Assignment) -> bool:
    rules = now.plan.purpose.rules if now.plan.purpose else ()

    def may_disturb(each: Gpu) -> bool:
        rule = first_rule(rules, each.described()) or Rule()
        guarded = each.wiring.console or each.wiring.vfs
        ours = each.mode or now.plan.targets[each.address].unreported
        return bool(ours) and not rule.exclude and (rule.allow_reset or not guarded)

    return all(map(may_disturb, cards))
