"""Runs the rollout of revisions: chooses canaries, and keeps the proofs and the halts. No I/O.

    new -> on trial on one canary -> proven: like nodes take it, within the budget
                                  -> halted: the canary returns to its last good revision
                                  -> inconclusive: another node tries it

A revision is proven for one kind of hardware at a time, and trials that share a new setting take
turns, so one mistake costs one node. Trials are stored in the GPUNodes, and proofs and halts in the
policy's status, from which a new leader takes them over.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from msgspec import structs

from gpusteward.api import names, rollout
from gpusteward.api.meta import clip
from gpusteward.api.policy import PolicySpec, seconds
from gpusteward.api.rollout import Halt, NodeRollout, Revision, Rollback
from gpusteward.controller.budget import slot_count
from gpusteward.controller.rollout.canary import CanaryTrial, Harm
from gpusteward.controller.rollout.halts import ResumedHalts, describe_halt
from gpusteward.controller.rollout.holdback import (
    NO_SETTINGS,
    Decision,
    Evidence,
    acceptance,
    changes_of,
    decide,
)
from gpusteward.controller.rollout.node_state import NodeGroup, RolloutNode
from gpusteward.controller.rollout.settings import Settings

# kubectl labels nodes one after another. The best canary may not be the first to be seen.
GATHER_PERIOD = 0.5
_MOST_PROVEN = 512
_CHECKS = ("checks",)


@dataclass(frozen=True, slots=True)
class Assignment:
    """What a node gets now, as it is written to the GPUNode."""

    revision: Revision
    rollout: NodeRollout
    grant_awaits: str = ""  # why a planned change gets no place in the budget


class RevisionRollout:
    def __init__(self, proven: Iterable[str] = (), halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None  # when to advance even if nothing has happened
        self.proven = dict.fromkeys(proven)  # the oldest first
        self._halts = {halt.id: halt for halt in halts}
        self._policy = PolicySpec()
        self._trials: dict[str, CanaryTrial] = {}  # by node
        self._members: dict[str, RolloutNode] = {}
        self._groups: dict[NodeGroup, dict[str, None]] = {}  # of the nodes that are not settled
        self._wanted = Counter[Settings]()
        self._labelled: set[str] = set()
        self._last_arrival = 0.0
        self._gave_way: dict[str, float] = {}  # when each was last replaced as a canary
        self._recalled: set[str] = set()  # of those, the ones that still have what they tried
        # Checks take no place in the budget, and their programs may be on some hosts only. So
        # proven ones reach as many nodes at a time as the budget has places, and each is judged.
        self._checking: set[str] = set()
        self._decided: dict[NodeGroup | str, object] = {}

    def note(self, name: str, member: RolloutNode | None, now: float) -> bool:
        """Take in a node's present state, and return whether it is news."""
        if member and member.outcome.starting and self._has_proven_settings(member.group):
            member = member.as_if_offering()
        if (before := self._members.get(name)) == member:
            return False
        if before:
            self._remove(name, before.group)
        if member is None:
            self._forget(name, now)
            return True
        group = member.group
        self._members[name] = member
        self._wanted[group.wanted] += 1
        if group.labelled:
            self._labelled.add(name)
        if not group.is_settled:
            self._groups.setdefault(group, {})[name] = None
        if group.last_good in (None, group.current):
            self._recalled.discard(name)
        if before and before.group.wanted != group.wanted:
            self._last_arrival = now
        if before is None and member.trial:
            self._inherit(name, member)
        if name not in self._trials:
            self._witness(name, member)
        return True

    def advance(
        self, policy: PolicySpec, resumed: ResumedHalts, stored: Collection[str], now: float
    ) -> set[str]:
        """Judge trials and choose canaries. Return the nodes that this has news for.

        `stored` has the ids of the halts that the policy's status shows.
        """
        self._policy, self.next_due = policy, None
        for halt in list(self._halts.values()):
            if halt.id in resumed.accepted:
                self._prove(halt.key)
                self._prove(acceptance(halt.changes))
            if halt.id in resumed or not any(each.has(halt.changes) for each in self._wanted):
                del self._halts[halt.id]
        for trial in list(self._trials.values()):
            if self._is_over(trial, stored, now):
                del self._trials[trial.node]
        self._choose_canaries(now)
        self._pace_checks()

        before = self._decided
        self._decided = {group: self._decide(group) for group in self._groups}
        self._decided |= dict.fromkeys(self._checking, _CHECKS)
        self._decided |= {halt.node: halt.id for halt in self._halts.values()}
        self._decided |= self._trials.items()
        news: set[str] = set()
        for key in before.keys() | self._decided.keys():
            if before.get(key) != self._decided.get(key):
                news.update([key] if isinstance(key, str) else self._groups.get(key, ()))
        return news

    def assignment(self, name: str) -> Assignment | None:
        if (member := self._members.get(name)) is None:
            return None
        group, trial = member.group, self._trials.get(name)
        current = group.current or group.wanted
        own = next((h for h in self._halts.values() if h.node == name and not trial), None)
        obeyed = own is not None and own.returned_to is None and current.has(own.changes)
        decision = Decision(current) if obeyed and group.last_good else self._decide_for(name)
        settings, halt = decision.settings, self._halts.get(decision.halt)
        awaits = ""
        if self._gets_proven_checks(group) and not (trial or name in self._checking):
            settings = settings.with_values_of(current, _CHECKS)
            awaits = "its turn to take up validation.checks"
        elif group.current and (settings.id != group.wanted.id or not decision.may_disrupt):
            awaits = self._awaited(member, decision, halt)

        unproven = settings != current and not self._evidence().is_proven(settings, group)
        may_return = group.last_good or unproven or name in self._checking
        has_past = group.current and not (obeyed or current.revision.observe_only)
        fallback = member.fallback if may_return and has_past else None
        returned = own.returned_to if own and own is halt else None
        drivers = settings.revision.drivers
        state = NodeRollout(
            labels=settings.revision.labels,
            drivers={name: drivers[name] for name in member.drivers if name in drivers},
            trial=trial.key if trial else "",
            last_good=trial.last_good if trial else fallback,
            awaits=clip(awaits),
            halted=bool(awaits and halt),
            rollback=Rollback(own.id, returned.gpus) if own and returned else None,
        )
        grant_awaits = f"an end to the halt: {awaits}" if halt else awaits
        return Assignment(settings.revision, state, "" if decision.may_disrupt else grant_awaits)

    def halts(self) -> list[Halt]:
        waiting = self._count_waiting()
        return [structs.replace(h, waiting=waiting[h.id]) for h in self._halts.values()]

    def trials(self) -> list[rollout.Trial]:
        waiting = self._count_waiting()
        running = (trial for trial in self._trials.values() if trial.halt is None)
        return [rollout.Trial(trial.node, clip(trial.what), waiting[trial]) for trial in running]

    def _evidence(self) -> Evidence:
        blockers: list[Halt | CanaryTrial] = [*self._halts.values(), *self._trials.values()]
        return Evidence(self.proven, blockers, self._policy.disruption.canary == "All")

    def _decide(self, group: NodeGroup) -> Decision:
        return decide(group, self._evidence())

    def _decide_for(self, name: str) -> Decision:
        group = self._members[name].group
        if (trial := self._trials.get(name)) and group.current:
            return Decision(group.current.with_values_of(trial.settings, trial.replaces))
        if name in self._recalled and group.last_good and not self._has_proven_settings(group):
            group = replace(group, current=group.last_good, asks=False)
        return self._decide(group)

    def _has_proven_settings(self, group: NodeGroup) -> bool:
        return group.current is not None and group.current.key(group.hardware) in self.proven

    def _remove(self, name: str, group: NodeGroup) -> None:
        del self._members[name]
        self._labelled.discard(name)
        self._wanted[group.wanted] -= 1
        if not self._wanted[group.wanted]:
            del self._wanted[group.wanted]
        if group in self._groups:
            del self._groups[group][name]
            if not self._groups[group]:
                del self._groups[group]

    def _forget(self, name: str, now: float) -> None:
        """A cloud replaces a node that hangs, and the next canary must not follow it."""
        trial = self._trials.pop(name, None)
        if trial and (trial.begun or trial.harmed_since) and not trial.halt:
            self._halt(trial, Harm("the node left the cluster before it served again", now), now)
        self._gave_way.pop(name, None)
        self._recalled.discard(name)
        self._checking.discard(name)

    def _inherit(self, name: str, member: RolloutNode) -> None:
        current = member.group.current
        halted = any((h.node, h.key) == (name, member.trial) for h in self._halts.values())
        if member.outcome.works:
            self._prove(member.trial)
        elif current and not halted:
            trial = self._new_trial(name, current)
            changes = trial.changes or current.changes_from(NO_SETTINGS)
            self._trials[name] = replace(trial, key=member.trial, changes=changes)

    def _witness(self, name: str, member: RolloutNode) -> None:
        """Learn from a node that is no canary."""
        group, outcome = member.group, member.outcome
        if group.current is None:
            return
        key = group.current.key(group.hardware)
        rechecked = group.last_good and "checks" in changes_of(group.current, group)
        if outcome.harm and rechecked and key in self.proven:
            del self.proven[key]  # so that the others wait until this node's trial has ended
            self._trials[name] = self._new_trial(name, group.current)
        if not (outcome.works and outcome.flawless):
            return
        for halt in list(self._halts.values()):
            if halt.node == name and not halt.returned_to and group.current.has(halt.changes):
                del self._halts[halt.id]
        if key not in self.proven and all(it.key != key for it in self._evidence().blockers):
            self._prove(key)

    def _prove(self, key: str) -> None:
        self.proven[key] = None
        if len(self.proven) > _MOST_PROVEN:
            groups = {member.group for member in self._members.values()}
            in_use = {group.current.key(group.hardware) for group in groups if group.current}
            self.proven.pop(next((old for old in self.proven if old not in in_use), ""), None)

    def _is_over(self, trial: CanaryTrial, stored: Collection[str], now: float) -> bool:
        member = self._members[trial.node]
        group, outcome = member.group, member.outcome
        if trial.halt:
            return trial.halt.id in stored or trial.halt.id not in self._halts
        if not trial.is_wanted(group.wanted):
            return True
        if member.trial != trial.key or group.current is None:
            return False  # its GPUNode has yet to be written
        if harm := trial.observe(member, self._policy, now):
            if self._has_come(harm.halts_at, now):
                self._halt(trial, harm, now)
            return False
        if outcome.works:
            self._prove(trial.key)
            self._prove(group.current.key(group.hardware))  # its drivers may be others by now
        if outcome.done and outcome.unchecked:  # that may last, so a further edit takes over
            decision = self._decide(group)
            return bool(decision.candidate) or decision.settings.id != group.current.id
        return outcome.works or outcome.inconclusive

    def _has_come(self, moment: float, now: float) -> bool:
        if now < moment:
            self.next_due = min(moment, self.next_due or moment)
        return now >= moment

    def _halt(self, trial: CanaryTrial, harm: Harm, now: float) -> None:
        others_wait = trial.node not in self._trials or self._count_waiting()[trial] > 0
        trial.halt = trial.halted(harm, now, others_wait=others_wait)
        self._halts[trial.halt.id] = trial.halt
        self.proven.pop(trial.key, None)

    def _choose_canaries(self, now: float) -> None:
        for trial in list(self._trials.values()):
            if self._should_give_way(trial, now):
                del self._trials[trial.node]
                self._gave_way[trial.node] = now
                self._recalled.add(trial.node)
        while best := min(self._candidates(), default=None, key=lambda found: found[0]):
            _, name, settings = best
            group = self._members[name].group
            unbeatable = group.labelled or (group.idle and not self._labelled)
            alone = len(self._members) == 1 or group.last_good
            if not (unbeatable or alone or self._has_come(self._last_arrival + GATHER_PERIOD, now)):
                return
            self._trials[name] = self._new_trial(name, settings)
            self._recalled.discard(name)

    def _candidates(self) -> Iterator[tuple[tuple[object, ...], str, Settings]]:
        """Yield each node that could be a canary now, after its rank. Lower is better."""
        for group, nodes in self._groups.items():
            if group.eligible and (settings := self._decide(group).candidate):
                for name in nodes.keys() - self._trials.keys():
                    member = self._members[name]
                    # A canary whose revision was corrected has been emptied already.
                    spent = group.last_good and not member.outcome.offers
                    emptied = spent and name not in self._recalled
                    rank = (not emptied, self._gave_way.get(name, 0), not group.labelled)
                    yield (*rank, not member.healthy, member.pods, name), name, settings

    def _new_trial(self, name: str, settings: Settings) -> CanaryTrial:
        member = self._members[name]
        group = member.group
        had_them = group.last_good is None and settings == group.current
        last_good = None if had_them else member.fallback
        changes = changes_of(settings, group)
        replaces = {*changes, *settings.changes_from(group.current or settings)}
        return CanaryTrial(
            name, settings.key(group.hardware), settings, changes, replaces, last_good
        )

    def _should_give_way(self, trial: CanaryTrial, now: float) -> bool:
        """Whether a canary that has changed nothing holds up a node that could go at once.

        One that waits for pods may have evicted others, so only an idle node takes over from it.
        """
        member = self._members[trial.node]
        group, outcome = member.group, member.outcome
        if trial.halt or outcome.begun or outcome.harm or member.trial != trial.key:
            return False
        silent_at = (trial.stalled_since or now) + seconds(self._policy.healing.stall_after)
        stuck = not group.eligible and (member.paused or self._has_come(silent_at, now))
        waits = outcome.blocked or (outcome.done and outcome.unchecked)
        slow = outcome.timed_out or (waits and not group.labelled)
        return (stuck or slow) and any(
            other.eligible and (stuck or other.idle) and self._decide(other).trial is trial
            for other, nodes in self._groups.items()
            if other.at_stake and nodes.keys() - self._trials.keys()
        )

    def _gets_proven_checks(self, group: NodeGroup) -> bool:
        """Whether the group's nodes are about to take up checks that have passed on another."""
        if not (group.current and group.at_stake and group.eligible):
            return False
        checks, evidence = group.wanted.revision.checks, self._evidence()
        if not (checks and evidence.stages_all) or checks == group.current.revision.checks:
            return False
        settings = self._decide(group).settings
        changes = changes_of(settings, group)
        new = "checks" in changes and evidence.is_staged(changes)
        return new and evidence.is_proven(settings, group)

    def _pace_checks(self) -> None:
        def is_busy(name: str) -> bool:
            group, outcome = self._members[name].group, self._members[name].outcome
            proving = group.last_good and group.eligible and not (outcome.done or outcome.waiting)
            return name not in self._trials and bool(proving or self._gets_proven_checks(group))

        self._checking = set(filter(is_busy, self._checking))
        free = slot_count(self._policy.disruption.max_unavailable, len(self._members))
        due = (
            name
            for group, nodes in self._groups.items()
            if self._gets_proven_checks(group)
            for name in nodes
            if name not in self._checking and name not in self._trials
        )
        self._checking.update(list(islice(due, max(0, free - len(self._checking)))))

    def _count_waiting(self) -> Counter[object]:
        """Count the nodes that each trial, and each halt's id, holds up. A canary is not one."""
        tried = {*self._trials, *(halt.node for halt in self._halts.values())}
        waiting = Counter[object]()
        for group, nodes in self._groups.items():
            decision = self._decide(group)
            waiting[decision.halt or decision.trial] += len(nodes) - len(tried & nodes.keys())
        return waiting

    def _awaited(self, member: RolloutNode, decision: Decision, halt: Halt | None) -> str:
        if halt:
            return describe_halt(halt)
        if decision.trial:
            return f"the canary node {decision.trial.node} to prove {decision.trial.what}"
        group = member.group
        what = group.wanted.describe(group.wanted.changes_from(decision.settings))
        what = what or group.wanted.describe(changes_of(group.wanted, group))
        if member.paused:
            return f"the label {names.PAUSED} to be removed, or another node to prove {what}"
        if member.trial:
            return f"its own trial to end, to take up {what}"
        return f"a canary to try {what}: a node that is not paused, with a ready agent"
