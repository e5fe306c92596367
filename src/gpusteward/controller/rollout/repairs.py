"""Tries the remedy for a trouble that several nodes share on one of them first. No I/O.

The others are held until it has helped. If it has not, one more node may try, provided that this
costs no working pod: the first may simply have a dead GPU. After that the remedy is halted.
Everything here follows from the agents' reports and the stored halts, so
a new leader comes to the same decisions.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from gpusteward.api.health import RemedyHold, RemedyStage
from gpusteward.api.meta import clip, timestamp_at
from gpusteward.api.rollout import Halt, Trial
from gpusteward.controller.cache.nodes import GPUNodeRecord
from gpusteward.controller.rollout.halts import ResumedHalts
from gpusteward.controller.rollout.settings import digest

# Troubles that begin further apart have nothing to do with each other. A busy GPU is probed only
# between tenants, so one false alarm can take this long to go round.
SAME_OUTBREAK = 3600
# A hold is renewed this often, and lasts twice as long. A node with no API server then goes on.
RENEWAL_INTERVAL = 300

_GATHER_TIME = 5  # in which a node with less to lose may still take over as the canary
_PRECEDENCE: tuple[RemedyStage, ...] = ("Trying", "Failed", "Pending")


@dataclass(frozen=True, slots=True)
class NodeFault:
    """One node's GPUs that have the same reason."""

    stage: RemedyStage | None  # None: all of them have been repaired
    since: float = 0.0
    helped_at: float = 0.0
    reported: bool = False  # by the hardware, so it is no false alarm
    pods: int = 0
    granted: bool = False
    blocked: bool = False  # its repair waits for pods that are not evicted
    live: bool = True
    attempts: str = ""


def node_faults(gpu_node: GPUNodeRecord | None, *, live: bool) -> dict[str, NodeFault]:
    """Return a node's troubles that have a remedy which disrupts, by reason."""
    if gpu_node is None or gpu_node.status is None:
        return {}
    report, grant = gpu_node.status, gpu_node.spec.grant
    records = [gpu.repairs for gpu in report.gpus if gpu.repairs and gpu.repairs.stage]
    granted = bool(report.ask and report.ask.repair and grant and grant.stage != "Queued")
    troubles = {}
    for reason in {record.reason for record in records if record.since}:
        own = [record for record in records if record.reason == reason and record.since]
        stage = next((s for s in _PRECEDENCE if any(record.stage == s for record in own)), None)
        worst = next((record for record in own if record.stage == stage), own[0])
        helped = (_moment(record.since) for record in own if record.stage == "Helped")
        troubles[reason] = NodeFault(
            None if gpu_node.spec.is_read_only and stage != "Failed" else stage,
            since=_moment(worst.since),
            helped_at=max(helped, default=0.0),
            reported=worst.reported,
            pods=report.offering.pods,
            granted=granted,
            blocked=granted and bool(grant and grant.blocked_by),
            live=live,
            attempts=", ".join(f"{count} x {name}" for name, count in worst.attempts.items()),
        )
    return troubles


@dataclass(frozen=True)
class _Outbreak:
    held: frozenset[str] = frozenset()
    canary: str = ""
    halts: tuple[Halt, ...] = ()
    awaits: str = ""
    until: str = ""


class RepairRollout:
    def __init__(self, halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None
        self._by_node: dict[str, Mapping[str, NodeFault]] = {}
        self._by_reason: dict[str, dict[str, NodeFault]] = {}
        # By reason, the failures on nodes that have left. An autoscaler removes an emptied node.
        self._departed: dict[str, dict[str, NodeFault]] = {}
        for halt in halts:
            failure = NodeFault(
                "Failed", _moment(halt.since), attempts=halt.cause.removeprefix("after ")
            )
            self._departed.setdefault(halt.key, {})[halt.node] = failure
        self._trying_since: dict[tuple[str, str], float] = {}  # by reason and node
        self._helped_at: dict[str, float] = {}  # by reason
        self._outbreaks: dict[str, _Outbreak] = {}
        self._changed: set[str] = set()  # reasons
        self._resumed = ResumedHalts()

    def note(self, name: str, troubles: Mapping[str, NodeFault] | None, now: float) -> bool:
        """Take in a node's troubles, and return whether they are news. None: it has left."""
        for failures in self._departed.values() if troubles is not None else ():
            failures.pop(name, None)
        if (before := self._by_node.get(name, {})) == (troubles or {}):
            return False
        self._changed.update(before, troubles or ())
        self._by_node.pop(name, None)
        for reason, trouble in before.items():
            del self._by_reason[reason][name]
            if not self._by_reason[reason]:
                del self._by_reason[reason]
            if troubles is None and trouble.stage == "Failed":
                self._departed.setdefault(reason, {})[name] = replace(trouble, live=True)
            if reason not in (troubles or ()) or (troubles or {})[reason].stage != "Trying":
                self._trying_since.pop((reason, name), None)
        for reason, trouble in (troubles or {}).items():
            self._by_node[name] = troubles or {}
            self._by_reason.setdefault(reason, {})[name] = trouble
            if trouble.stage == "Trying":
                self._trying_since.setdefault((reason, name), now)
            if trouble.helped_at:
                self._has_helped(reason, min(trouble.helped_at, now))
        return True

    def advance(self, resumed: ResumedHalts, now: float) -> set[str]:
        """Return the nodes that this has news for."""
        if resumed != self._resumed or now >= (self.next_due or math.inf):
            self._changed.update(self._by_reason, self._departed)
        news: set[str] = set()
        for reason in self._changed:
            old = self._outbreaks.pop(reason, _Outbreak())
            if any(halt.id in resumed.accepted for halt in old.halts):
                self._has_helped(reason, now)
            if (new := self._outbreak(reason, old.canary, resumed, now)).held:
                self._outbreaks[reason] = new
            else:
                gone = self._departed.pop(reason, {}).items()
                if recent := {name: it for name, it in gone if now - it.since < SAME_OUTBREAK}:
                    self._departed[reason] = recent
            reworded = (old.awaits, old.until) != (new.awaits, new.until)
            news |= old.held | new.held if reworded else old.held ^ new.held
        self._changed, self._resumed = set(), resumed
        self.next_due = _next_renewal(now) if self._outbreaks else None
        return news

    def holds(self, name: str) -> tuple[RemedyHold, ...]:
        return tuple(
            RemedyHold(reason, outbreak.awaits, outbreak.until)
            for reason, outbreak in sorted(self._outbreaks.items())
            if name in outbreak.held
        )

    def grant_awaits(self, name: str) -> str:
        """Say why a node's repair gets no place. Its agent may ask before it hears of a hold."""
        troubles, holds = self._by_node.get(name, {}), self.holds(name)
        due = {reason for reason, it in troubles.items() if it.stage in ("Pending", "Trying")}
        return holds[0].awaits if holds and due <= {hold.reason for hold in holds} else ""

    def halts(self) -> list[Halt]:
        return [halt for _, outbreak in sorted(self._outbreaks.items()) for halt in outbreak.halts]

    def trials(self) -> list[Trial]:
        return [
            Trial(outbreak.canary, _what(reason), len(outbreak.held))
            for reason, outbreak in sorted(self._outbreaks.items())
            if outbreak.canary
        ]

    def _has_helped(self, reason: str, moment: float) -> None:
        self._helped_at[reason] = max(moment, self._helped_at.get(reason, 0))

    def _outbreak(
        self, reason: str, last_canary: str, resumed: ResumedHalts, now: float
    ) -> _Outbreak:
        troubles = dict(self._unanswered(reason, resumed, now))
        due = {name: it for name, it in troubles.items() if it.stage != "Failed"}
        if not due:
            return _Outbreak()
        start = min(trouble.since for trouble in due.values()) - SAME_OUTBREAK
        failed = {
            name: it for name, it in troubles.items() if it.stage == "Failed" and it.since >= start
        }
        blocked = {name for name, trouble in due.items() if trouble.blocked}
        spent = len(failed) + len(blocked)

        def rank(name: str) -> tuple[bool, bool, bool, int, float, str]:
            it = due[name]
            # Each hold names the canary, so choosing another writes to every held node.
            stays = name == last_canary and now - it.since > _GATHER_TIME
            return it.stage != "Trying", not it.granted, not stays, it.pods, it.since, name

        may_try = (
            name
            for name, it in due.items()
            if name not in blocked and (it.live or it.stage == "Trying")
            if not spent or it.granted or (spent == 1 and (it.reported or not it.pods))
        )
        canary = min(may_try, key=rank, default="")
        # A node that has been emptied for an attempt may as well make it.
        held = frozenset(name for name, it in due.items() if name != canary and not it.granted)
        if tester := canary or ("" if failed else min(blocked, default="")):
            awaits, halts = f"the same remedy to help on node {tester}", []
        else:
            halts = [_halt(reason, name, it, len(held)) for name, it in sorted(failed.items())]
            why = f"the same remedy has not helped on node {min(failed, default='')}"
            awaits = f"`gpusteward rollout resume`, as {why}" if failed else "a ready agent"
        until = timestamp_at(_next_renewal(now) + RENEWAL_INTERVAL)
        return _Outbreak(held, tester, tuple(halts), clip(awaits), until)

    def _unanswered(
        self, reason: str, resumed: ResumedHalts, now: float
    ) -> Iterator[tuple[str, NodeFault]]:
        """Yield the troubles for which the remedy has not been seen to help since they began."""
        troubles = self._departed.get(reason, {}) | self._by_reason.get(reason, {})
        for name, reported in troubles.items():
            overdue = now - self._trying_since.get((reason, name), now) > SAME_OUTBREAK
            trouble = replace(reported, stage="Failed") if overdue else reported
            if trouble.stage is None or trouble.since <= self._helped_at.get(reason, 0):
                continue
            if trouble.stage == "Failed" and halt_id(reason, name, trouble) in resumed:
                continue
            # A GPU that its hardware calls broken loses nothing by a remedy, so it waits less.
            old = now - trouble.since > SAME_OUTBREAK
            gone = old and (not trouble.live or (trouble.reported and trouble.stage == "Failed"))
            if not (gone or (trouble.reported and trouble.blocked)):
                yield name, trouble


def _what(reason: str) -> str:
    return f"the remedy for {reason}"


def _halt(reason: str, node: str, trouble: NodeFault, waiting: int) -> Halt:
    id, cause = halt_id(reason, node, trouble), clip(f"after {trouble.attempts}")
    return Halt(
        id,
        "Remedy",
        clip(_what(reason)),
        cause,
        timestamp_at(trouble.since),
        node,
        waiting,
        key=reason,
    )


def halt_id(reason: str, node: str, trouble: NodeFault) -> str:
    return digest(reason, node, trouble.since)[:8]


def _next_renewal(now: float) -> float:
    return (now // RENEWAL_INTERVAL + 1) * RENEWAL_INTERVAL


def _moment(time: str) -> float:
    """An agent wrote the time, and the API server accepts more spellings than Python does."""
    try:
        return datetime.fromisoformat(time.upper()).timestamp()
    except ValueError:
        return 0.0
