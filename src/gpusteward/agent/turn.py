"""Which of a plan's steps may be taken now, or what they wait for. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusteward.agent.ask import is_granted
from gpusteward.agent.plan.planner import CLEARING, SELF_CONTAINED, Plan
from gpusteward.api import names
from gpusteward.api.change import DisruptionRequest, Step
from gpusteward.api.node import DriverStatus, NodeSpec
from gpusteward.vendors import reasons

_AWAITED = {
    "StopOperands": "the pod of operand {} to end",
    "StopDriver": "the pod of operand {} to end",
    "StartDriver": "operand {} to load its driver (see its pod's events and log)",
    "AwaitDaemon": "operand {} (see its pod's events and log), to {}",
    "StartOperands": "the controller to deploy operand {}",
}


class Wait(NamedTuple):
    reason: str
    message: str


@dataclass(frozen=True)
class Occupancy:
    """Who has, or could get, the GPUs that a plan disrupts."""

    withdrawn: bool = True
    pods: Sequence[str] = ()
    # The address of the GPU that each has open. None if they have not been looked for.
    processes: Mapping[str, str] | None = field(default_factory=dict)


def is_idle(plan: Plan, occupancy: Occupancy) -> bool:
    clients_run = any(step.action in CLEARING for step in plan.steps)
    no_process = occupancy.processes is not None and not occupancy.processes
    return occupancy.withdrawn and not (occupancy.pods or clients_run) and no_process


def turn(
    plan: Plan,
    spec: NodeSpec,
    ask: DisruptionRequest | None,
    withheld: frozenset[str],
    occupancy: Occupancy,
    drivers: Sequence[DriverStatus] = (),
) -> tuple[list[Step], Wait | None]:
    """Return the steps to take, and a wait unless nothing is left to do."""
    due = plan.due
    if not due:
        return [], None
    if spec.paused:
        return [], _wait("Paused", [f"the label {names.PAUSED} to be removed"], due)
    harmless = due[0].action == "MendNodes"
    if (
        plan.disrupted
        and not harmless
        and (wait := _until_emptied(plan, spec, ask, withheld, occupancy))
    ):
        return _unhindered(due, wait, ask, occupancy), wait
    awaited = [_awaited(step, spec, drivers) for step in due if step.operands]
    if awaited and (len(awaited) == len(due)):
        starting = {name for step in due if step.action == "StartDriver" for name in step.operands}
        stalled = any(each.stalled for each in spec.builds if each.operand in starting)
        reason = reasons.STALLED if stalled else "AwaitingOperands"
        return due, Wait(reason, f"waiting for {'; and for '.join(awaited)}")
    reason = "Repairing" if harmless or plan.repair else "Changing"
    return due, Wait(reason, f"working to {'; '.join(step.text for step in due)}")


def _awaited(step: Step, spec: NodeSpec, drivers: Sequence[DriverStatus]) -> str:
    operands = ", ".join(step.operands)
    causes = (
        *(each.stalled for each in spec.builds if each.operand in step.operands),
        *(
            f"it needs {each.awaits}"
            for each in drivers
            if each.vendor == step.vendor and each.awaits
        ),
    )
    if step.action == "StartDriver" and (cause := next(filter(None, causes), "")):
        return f"operand {operands} to load its driver ({cause})"
    return _AWAITED[step.action].format(operands, step.text)


def _unhindered(
    due: Sequence[Step], wait: Wait, ask: DisruptionRequest | None, occupancy: Occupancy
) -> list[Step]:
    """Where no grant is needed, as after a reboot, a process holds up only its own GPU."""
    if ask or wait.reason != "HeldByProcess":
        return []
    busy = set((occupancy.processes or {}).values())
    return [step for step in due if step.action in SELF_CONTAINED and busy.isdisjoint(step.gpus)]


def _until_emptied(
    plan: Plan,
    spec: NodeSpec,
    ask: DisruptionRequest | None,
    withheld: frozenset[str],
    occupancy: Occupancy,
) -> Wait | None:
    grant, goal = spec.grant, [step for step in plan.steps if step.disruptive]
    told = grant.waiting_for if grant and ask and grant.id == ask.id else ()
    if withheld != plan.disrupted:  # they are withheld only under a grant, or if nobody has them
        return _wait("Queued", told or ["the controller to grant the change"], goal)
    if not occupancy.withdrawn:
        return _wait("Withdrawing", ["the kubelet to stop handing the GPUs out"], goal)
    if occupancy.pods:
        return _wait("Emptying", told or [f"pod {pod} to end" for pod in occupancy.pods], goal)
    if plan.due[0].action in CLEARING:
        return None
    if occupancy.processes:
        return _wait("HeldByProcess", list(occupancy.processes), goal)
    if occupancy.processes is None:
        return _wait("Emptying", ["the agent's own checks to end"], goal)
    if grant and is_granted(ask, grant) and grant.stage != "Cleared":
        return _wait("Emptying", told or ["the controller to see the GPUs free"], goal)
    return None


def _wait(reason: str, things: Sequence[str], goal: Sequence[Step]) -> Wait:
    more = " and more" if len(goal) > 1 else ""
    return Wait(reason, f"waiting for {'; and for '.join(things)}, to {goal[0].text}{more}")
