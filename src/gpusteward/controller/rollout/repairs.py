"""Tries the repair for a fault that several nodes share on one of them first. No I/O.

The other nodes are held until the repair has helped. If it has not, one more node may try, provided
that this costs no working pod: the first may simply have a dead GPU. After that the repair is
halted. Everything here follows from the agents' reports and the stored halts, so a new leader comes
to the same decisions. The API calls a repair a remedy.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from gpusteward.api.health import RepairHold, RepairStage
from gpusteward.api.meta import clip, parse_timestamp, timestamp_at
from gpusteward.api.rollout import Halt, Trial
from gpusteward.controller.cache.nodes import GPUNodeRecord
from gpusteward.controller.rollout.halts import ResumedHalts
from gpusteward.controller.rollout.settings import digest

# Faults that begin further apart have nothing to do with each other. A busy GPU is probed only
# between tenants, so one false alarm can take this long to reach every node.
_CORRELATION_PERIOD = 3600
# A hold is renewed this often, and lasts twice as long. A node with no API server then goes on.
_RENEWAL_INTERVAL = 300
_GATHER_PERIOD = 5  # in which a node with less to lose may still take over as the canary
_STAGE_PRECEDENCE: tuple[RepairStage, ...] = ("Trying", "Failed", "Pending")


@dataclass(frozen=True, slots=True)
class NodeFault:
    """The state of the repair of those of one node's GPUs that fail for the same reason."""

    stage: RepairStage | None  # None: all of them have been repaired
    since: float = 0.0
    helped_at: float = 0.0
    reported: bool = False  # by the hardware, so it is no false alarm
    pods: int = 0
    granted: bool = False  # its repair holds a slot in the budget
    blocked: bool = False  # its repair waits for pods that are not evicted
    live: bool = True  # the node's agent is ready
    attempts: str = ""  # in words


def node_faults(gpu_node: GPUNodeRecord | None, *, live: bool) -> dict[str, NodeFault]:
    """Return those of a node's faults whose repair disrupts it, by reason."""
    if gpu_node is None or gpu_node.status is None:
        return {}
    report, grant = gpu_node.status, gpu_node.spec.grant
    all_repairs = [gpu.repairs for gpu in report.gpus if gpu.repairs and gpu.repairs.stage]
    granted = bool(report.ask and report.ask.repair and grant and grant.stage != "Queued")
    faults = {}
    for reason in {repair.reason for repair in all_repairs if repair.since}:
        repairs = [repair for repair in all_repairs if repair.reason == reason and repair.since]
        stages = {repair.stage for repair in repairs}
        stage = next((stage for stage in _STAGE_PRECEDENCE if stage in stages), None)
        worst = next((repair for repair in repairs if repair.stage == stage), repairs[0])
        helped = (_parse_time(repair.since) for repair in repairs if repair.stage == "Helped")
        faults[reason] = NodeFault(
            None if gpu_node.spec.is_read_only and stage != "Failed" else stage,
            since=_parse_time(worst.since),
            helped_at=max(helped, default=0.0),
            reported=worst.reported,
            pods=report.offering.pods,
            granted=granted,
            blocked=granted and bool(grant and grant.blocked_by),
            live=live,
            attempts=", ".join(f"{count} x {name}" for name, count in worst.attempts.items()),
        )
    return faults


def halt_id(reason: str, node: str, fault: NodeFault) -> str:
    """Return the id of the halt that a failed repair on this node makes."""
    return digest(reason, node, fault.since)[:8]


@dataclass(frozen=True)
class _RepairPlan:
    """For one reason: the node that tries the repair, and the nodes that wait."""

    held: frozenset[str] = frozenset()
    canary: str = ""
    halts: tuple[Halt, ...] = ()
    awaits: str = ""
    until: str = ""


class RepairRollout:
    """Holds every node's faults, and decides whose repairs wait."""

    def __init__(self, halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None  # when to advance even if nothing has happened
        self._by_node: dict[str, Mapping[str, NodeFault]] = {}
        self._by_reason: dict[str, dict[str, NodeFault]] = {}
        # By reason, the failures on nodes that have left. An autoscaler removes a drained node.
        self._departed: dict[str, dict[str, NodeFault]] = {}
        for halt in halts:
            attempts = halt.cause.removeprefix("after ")
            failure = NodeFault("Failed", _parse_time(halt.since), attempts=attempts)
            self._departed.setdefault(halt.key, {})[halt.node] = failure
        self._trying_since: dict[tuple[str, str], float] = {}  # by reason and node
        self._helped_at: dict[str, float] = {}  # by reason
        self._plans: dict[str, _RepairPlan] = {}  # by reason, if any node is held
        self._changed_reasons: set[str] = set()
        self._resumed = ResumedHalts()

    def set_node(self, name: str, faults: Mapping[str, NodeFault] | None, now: float) -> bool:
        """Record a node's faults, and return whether they have changed. None: it has left."""
        has_left, faults = faults is None, faults or {}
        if not has_left:
            for failures in self._departed.values():
                failures.pop(name, None)
        if (before := self._by_node.get(name, {})) == faults:
            return False
        self._changed_reasons.update(before, faults)
        self._by_node.pop(name, None)
        for reason, fault in before.items():
            del self._by_reason[reason][name]
            if not self._by_reason[reason]:
                del self._by_reason[reason]
            if has_left and fault.stage == "Failed":
                self._departed.setdefault(reason, {})[name] = replace(fault, live=True)
            if reason not in faults or faults[reason].stage != "Trying":
                self._trying_since.pop((reason, name), None)
        if faults:
            self._by_node[name] = faults
        for reason, fault in faults.items():
            self._by_reason.setdefault(reason, {})[name] = fault
            if fault.stage == "Trying":
                self._trying_since.setdefault((reason, name), now)
            if fault.helped_at:
                self._record_help(reason, min(fault.helped_at, now))
        return True

    def advance(self, resumed: ResumedHalts, now: float) -> set[str]:
        """Plan anew for each reason that has changed. Return the nodes that must be reconciled."""
        if resumed != self._resumed or now >= (self.next_due or math.inf):
            self._changed_reasons.update(self._by_reason, self._departed)
        affected: set[str] = set()
        for reason in self._changed_reasons:
            old = self._plans.pop(reason, _RepairPlan())
            if any(halt.id in resumed.accepted for halt in old.halts):
                self._record_help(reason, now)
            if (new := self._plan(reason, old.canary, resumed, now)).held:
                self._plans[reason] = new
            elif recent := {
                name: fault
                for name, fault in self._departed.pop(reason, {}).items()
                if now - fault.since < _CORRELATION_PERIOD
            }:
                self._departed[reason] = recent
            reworded = (old.awaits, old.until) != (new.awaits, new.until)
            affected |= old.held | new.held if reworded else old.held ^ new.held
        self._changed_reasons, self._resumed = set(), resumed
        self.next_due = _next_renewal(now) if self._plans else None
        return affected

    def holds(self, name: str) -> tuple[RepairHold, ...]:
        """Return the repairs that a node must not begin, for its `spec.heldRemedies`."""
        return tuple(
            RepairHold(reason, plan.awaits, plan.until)
            for reason, plan in sorted(self._plans.items())
            if name in plan.held
        )

    def grant_awaits(self, name: str) -> str:
        """Say why a node's repair gets no slot. Its agent may ask before it hears of a hold."""
        faults, holds = self._by_node.get(name, {}), self.holds(name)
        due = {reason for reason, fault in faults.items() if fault.stage in ("Pending", "Trying")}
        return holds[0].awaits if holds and due <= {hold.reason for hold in holds} else ""

    def halts(self) -> list[Halt]:
        return [halt for _, plan in sorted(self._plans.items()) for halt in plan.halts]

    def trials(self) -> list[Trial]:
        return [
            Trial(plan.canary, _describe(reason), len(plan.held))
            for reason, plan in sorted(self._plans.items())
            if plan.canary
        ]

    def _record_help(self, reason: str, moment: float) -> None:
        self._helped_at[reason] = max(moment, self._helped_at.get(reason, 0))

    def _plan(
        self, reason: str, last_canary: str, resumed: ResumedHalts, now: float
    ) -> _RepairPlan:
        """Choose the canary among the nodes with this fault, or halt if none may try."""
        faults = dict(self._open_faults(reason, resumed, now))
        due = {name: fault for name, fault in faults.items() if fault.stage != "Failed"}
        if not due:
            return _RepairPlan()
        start = min(fault.since for fault in due.values()) - _CORRELATION_PERIOD
        failed = {
            name: fault
            for name, fault in faults.items()
            if fault.stage == "Failed" and fault.since >= start
        }
        blocked = {name for name, fault in due.items() if fault.blocked}
        tries = len(failed) + len(blocked)

        def rank(name: str) -> tuple[bool, bool, bool, int, float, str]:
            fault = due[name]
            # Each hold names the canary, so choosing another writes to every held node.
            stays = name == last_canary and now - fault.since > _GATHER_PERIOD
            waiting = fault.stage != "Trying"
            return waiting, not fault.granted, not stays, fault.pods, fault.since, name

        may_try = (
            name
            for name, fault in due.items()
            if name not in blocked and (fault.live or fault.stage == "Trying")
            if not tries or fault.granted or (tries == 1 and (fault.reported or not fault.pods))
        )
        chosen = min(may_try, key=rank, default="")
        # A node that has been drained for an attempt may as well make it.
        held = frozenset(
            name for name, fault in due.items() if name != chosen and not fault.granted
        )
        if canary := chosen or ("" if failed else min(blocked, default="")):
            awaits, halts = f"the same remedy to help on node {canary}", []
        else:
            halts = [_halt(reason, name, failed[name], len(held)) for name in sorted(failed)]
            why = f"the same remedy has not helped on node {min(failed, default='')}"
            awaits = f"`gpusteward rollout resume`, as {why}" if failed else "a ready agent"
        until = timestamp_at(_next_renewal(now) + _RENEWAL_INTERVAL)
        return _RepairPlan(held, canary, tuple(halts), clip(awaits), until)

    def _open_faults(
        self, reason: str, resumed: ResumedHalts, now: float
    ) -> Iterator[tuple[str, NodeFault]]:
        """Yield the faults for which the repair has not been seen to help since they began."""
        faults = self._departed.get(reason, {}) | self._by_reason.get(reason, {})
        for name, reported in faults.items():
            overdue = now - self._trying_since.get((reason, name), now) > _CORRELATION_PERIOD
            fault = replace(reported, stage="Failed") if overdue else reported
            if fault.stage is None or fault.since <= self._helped_at.get(reason, 0):
                continue
            if fault.stage == "Failed" and halt_id(reason, name, fault) in resumed:
                continue
            # A GPU that its hardware calls broken loses nothing by a repair, so it waits less.
            old = now - fault.since > _CORRELATION_PERIOD
            expired = old and (not fault.live or (fault.reported and fault.stage == "Failed"))
            if not (expired or (fault.reported and fault.blocked)):
                yield name, fault


def _describe(reason: str) -> str:
    return f"the remedy for {reason}"


def _halt(reason: str, node: str, fault: NodeFault, waiting: int) -> Halt:
    return Halt(
        id=halt_id(reason, node, fault),
        kind="Remedy",
        what=clip(_describe(reason)),
        cause=clip(f"after {fault.attempts}"),
        since=timestamp_at(fault.since),
        node=node,
        waiting=waiting,
        key=reason,
    )


def _next_renewal(now: float) -> float:
    return (now // _RENEWAL_INTERVAL + 1) * _RENEWAL_INTERVAL


def _parse_time(text: str) -> float:
    """Parse a time that an agent wrote. The API server accepts more spellings than Python does."""
    try:
        return parse_timestamp(text.upper())
    except ValueError:
        return 0.0
