"""Rolls out revisions: chooses canaries, and keeps the proofs and the halts. No I/O.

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

from gpusteward.api import rollout
from gpusteward.api.labels import PAUSED_LABEL
from gpusteward.api.meta import clip, parse_duration
from gpusteward.api.policy import PolicySpec
from gpusteward.api.rollout import Halt, NodeRollout, Revision, Rollback
from gpusteward.controller.budget import slot_count
from gpusteward.controller.rollout.canary import CanaryTrial, Harm
from gpusteward.controller.rollout.halts import ResumedHalts, describe_halt
from gpusteward.controller.rollout.holdback import (
    NO_SETTINGS,
    Evidence,
    GroupDecision,
    acceptance,
    changes_of,
    decide,
)
from gpusteward.controller.rollout.node_state import NodeGroup, RolloutNode
from gpusteward.controller.rollout.settings import Settings

# kubectl labels nodes one after another. The best canary may not be the first to be seen.
GATHER_PERIOD = 0.5
_MAX_PROVEN = 512
_CHECKS = ("checks",)


@dataclass(frozen=True, slots=True)
class Assignment:
    """What a node gets now, as it is written to the GPUNode."""

    revision: Revision
    rollout: NodeRollout
    grant_awaits: str = ""  # why a planned change gets no slot in the budget


class RevisionRollout:
    """Holds every node's state, and decides which revision each gets."""

    def __init__(self, proven: Iterable[str] = (), halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None  # when to advance even if nothing has happened
        self.proven = dict.fromkeys(proven)  # the oldest first
        self._halts = {halt.id: halt for halt in halts}
        self._policy = PolicySpec()
        self._trials: dict[str, CanaryTrial] = {}  # by node
        self._nodes: dict[str, RolloutNode] = {}
        self._groups: dict[NodeGroup, dict[str, None]] = {}  # of the nodes that are not settled
        self._wanted = Counter[Settings]()  # how many nodes are asked for each
        self._labelled_canaries: set[str] = set()
        self._last_edit = 0.0  # when a node was last asked for other settings
        self._replaced_at: dict[str, float] = {}  # when each was last replaced as a canary
        self._recalled: set[str] = set()  # of those, the ones that still have what they tried
        # Checks take no slot in the budget, and their programs may be on some hosts only. So
        # proven ones reach as many nodes at a time as the budget has slots, and each is judged.
        self._taking_checks: set[str] = set()
        self._decisions: dict[NodeGroup | str, object] = {}  # as of the last `advance`

    def set_node(self, name: str, node: RolloutNode | None, now: float) -> bool:
        """Record a node's state, and return whether it has changed. None: it is not managed."""
        if node and node.outcome.starting and self._has_proven_settings(node.group):
            node = node.as_if_offering()
        if (before := self._nodes.get(name)) == node:
            return False
        if before:
            self._remove(name, before.group)
        if node is None:
            self._forget(name, now)
            return True
        group = node.group
        self._nodes[name] = node
        self._wanted[group.wanted] += 1
        if group.labelled:
            self._labelled_canaries.add(name)
        if not group.is_settled:
            self._groups.setdefault(group, {})[name] = None
        if group.last_good in (None, group.current):
            self._recalled.discard(name)
        if before and before.group.wanted != group.wanted:
            self._last_edit = now
        if before is None and node.trial:
            self._resume_trial(name, node)
        if name not in self._trials:
            self._learn_from(name, node)
        return True

    def advance(
        self, policy: PolicySpec, resumed: ResumedHalts, stored: Collection[str], now: float
    ) -> set[str]:
        """Judge trials and choose canaries. Return the nodes that must be reconciled.

        `stored` has the ids of the halts that the policy's status shows.
        """
        self._policy, self.next_due = policy, None
        for halt in list(self._halts.values()):
            if halt.id in resumed.accepted:
                self._prove(halt.key)
                self._prove(acceptance(halt.changes))
            if halt.id in resumed or not any(wanted.has(halt.changes) for wanted in self._wanted):
                del self._halts[halt.id]
        for trial in list(self._trials.values()):
            if self._evaluate_trial(trial, stored, now):
                del self._trials[trial.node]
        self._choose_canaries(now)
        self._pace_checks()

        before = self._decisions
        self._decisions = {group: self._decide(group) for group in self._groups}
        self._decisions |= dict.fromkeys(self._taking_checks, _CHECKS)
        self._decisions |= {halt.node: halt.id for halt in self._halts.values()}
        self._decisions |= self._trials.items()
        affected: set[str] = set()
        for key in before.keys() | self._decisions.keys():
            if before.get(key) != self._decisions.get(key):
                affected.update([key] if isinstance(key, str) else self._groups.get(key, ()))
        return affected

    def assignment(self, name: str) -> Assignment | None:
        """Return the revision that a node gets now; None for a node that takes no part."""
        if (node := self._nodes.get(name)) is None:
            return None
        group, trial = node.group, self._trials.get(name)
        current = group.current or group.wanted
        own_halt = next(
            (halt for halt in self._halts.values() if halt.node == name and not trial), None
        )
        obeyed = (
            own_halt is not None and own_halt.returned_to is None and current.has(own_halt.changes)
        )
        decision = GroupDecision(current) if obeyed and group.last_good else self._decide_for(name)
        settings, halt = decision.settings, self._halts.get(decision.halt)
        awaits = ""
        if self._gets_proven_checks(group) and not (trial or name in self._taking_checks):
            settings = settings.with_values_of(current, _CHECKS)
            awaits = "its turn to take up validation.checks"
        elif group.current and (settings.id != group.wanted.id or not decision.may_disrupt):
            awaits = self._awaited(node, decision, halt)

        unproven = settings != current and not self._evidence().is_proven(settings, group)
        may_return = group.last_good or unproven or name in self._taking_checks
        has_past = group.current and not (obeyed or current.revision.observe_only)
        fallback = node.fallback if may_return and has_past else None
        returned = own_halt.returned_to if own_halt and own_halt is halt else None
        drivers = settings.revision.drivers
        state = NodeRollout(
            labels=settings.revision.labels,
            drivers={name: drivers[name] for name in node.drivers if name in drivers},
            trial=trial.key if trial else "",
            last_good=trial.last_good if trial else fallback,
            awaits=clip(awaits),
            halted=bool(awaits and halt),
            rollback=Rollback(own_halt.id, returned.gpus) if own_halt and returned else None,
        )
        grant_awaits = f"an end to the halt: {awaits}" if halt else awaits
        return Assignment(settings.revision, state, "" if decision.may_disrupt else grant_awaits)

    def halts(self) -> list[Halt]:
        waiting = self._count_waiting()
        return [structs.replace(halt, waiting=waiting[halt.id]) for halt in self._halts.values()]

    def trials(self) -> list[rollout.Trial]:
        waiting = self._count_waiting()
        running = (trial for trial in self._trials.values() if trial.halt is None)
        return [rollout.Trial(trial.node, clip(trial.what), waiting[trial]) for trial in running]

    def _evidence(self) -> Evidence:
        blockers: list[Halt | CanaryTrial] = [*self._halts.values(), *self._trials.values()]
        return Evidence(self.proven, blockers, self._policy.disruption.canary == "All")

    def _decide(self, group: NodeGroup) -> GroupDecision:
        return decide(group, self._evidence())

    def _decide_for(self, name: str) -> GroupDecision:
        group = self._nodes[name].group
        if (trial := self._trials.get(name)) and group.current:
            return GroupDecision(group.current.with_values_of(trial.settings, trial.replaces))
        if name in self._recalled and group.last_good and not self._has_proven_settings(group):
            group = replace(group, current=group.last_good, requests_disruption=False)
        return self._decide(group)

    def _has_proven_settings(self, group: NodeGroup) -> bool:
        return group.current is not None and group.current.key(group.hardware) in self.proven

    def _remove(self, name: str, group: NodeGroup) -> None:
        del self._nodes[name]
        self._labelled_canaries.discard(name)
        self._wanted[group.wanted] -= 1
        if not self._wanted[group.wanted]:
            del self._wanted[group.wanted]
        if group in self._groups:
            del self._groups[group][name]
            if not self._groups[group]:
                del self._groups[group]

    def _forget(self, name: str, now: float) -> None:
        """Drop a node that has left, and halt a trial that had begun on it.

        A cloud replaces a node that hangs, and the next canary must not suffer the same.
        """
        trial = self._trials.pop(name, None)
        if trial and (trial.begun or trial.harmed_since) and not trial.halt:
            self._halt(trial, Harm("the node left the cluster before it served again", now), now)
        self._replaced_at.pop(name, None)
        self._recalled.discard(name)
        self._taking_checks.discard(name)

    def _resume_trial(self, name: str, node: RolloutNode) -> None:
        """Take over a trial that an earlier leader has stored in a GPUNode."""
        current = node.group.current
        halted = any((halt.node, halt.key) == (name, node.trial) for halt in self._halts.values())
        if node.outcome.works:
            self._prove(node.trial)
        elif current and not halted:
            trial = self._new_trial(name, current)
            changes = trial.changes or current.changes_from(NO_SETTINGS)
            self._trials[name] = replace(trial, key=node.trial, changes=changes)

    def _learn_from(self, name: str, node: RolloutNode) -> None:
        """Take a proof from a node that is no canary, or withdraw one if checks fail on it."""
        group, outcome = node.group, node.outcome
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
        if key not in self.proven and all(
            blocker.key != key for blocker in self._evidence().blockers
        ):
            self._prove(key)

    def _prove(self, key: str) -> None:
        """Add a proof. If there are too many, drop the oldest that no node runs."""
        self.proven[key] = None
        if len(self.proven) > _MAX_PROVEN:
            groups = {node.group for node in self._nodes.values()}
            in_use = {group.current.key(group.hardware) for group in groups if group.current}
            self.proven.pop(next((old for old in self.proven if old not in in_use), ""), None)

    def _evaluate_trial(self, trial: CanaryTrial, stored: Collection[str], now: float) -> bool:
        """Record a trial's proof or its halt. Return whether the trial can be dropped."""
        node = self._nodes[trial.node]
        group, outcome = node.group, node.outcome
        if trial.halt:
            return trial.halt.id in stored or trial.halt.id not in self._halts
        if not trial.is_wanted(group.wanted):
            return True
        if node.trial != trial.key or group.current is None:
            return False  # its GPUNode has yet to be written
        if harm := trial.observe(node, self._policy, now):
            if self._is_due(harm.halts_at, now):
                self._halt(trial, harm, now)
            return False
        if outcome.works:
            self._prove(trial.key)
            self._prove(group.current.key(group.hardware))  # its drivers may be others by now
        if outcome.done and outcome.unchecked:  # that may last, so a further edit takes over
            decision = self._decide(group)
            return bool(decision.candidate) or decision.settings.id != group.current.id
        return outcome.works or outcome.inconclusive

    def _is_due(self, moment: float, now: float) -> bool:
        """Whether a moment has come. If not, make sure that `advance` is called then."""
        if now < moment:
            self.next_due = min(moment, self.next_due or moment)
        return now >= moment

    def _halt(self, trial: CanaryTrial, harm: Harm, now: float) -> None:
        others_wait = trial.node not in self._trials or self._count_waiting()[trial] > 0
        trial.halt = trial.to_halt(harm, now, others_wait=others_wait)
        self._halts[trial.halt.id] = trial.halt
        self.proven.pop(trial.key, None)

    def _choose_canaries(self, now: float) -> None:
        """Replace the canaries that are stuck, and start a trial of each new revision."""
        for trial in list(self._trials.values()):
            if self._should_be_replaced(trial, now):
                del self._trials[trial.node]
                self._replaced_at[trial.node] = now
                self._recalled.add(trial.node)
        while best := min(self._candidates(), default=None, key=lambda candidate: candidate[0]):
            _, name, settings = best
            group = self._nodes[name].group
            unbeatable = group.labelled or (group.idle and not self._labelled_canaries)
            alone = len(self._nodes) == 1 or group.last_good
            if not (unbeatable or alone or self._is_due(self._last_edit + GATHER_PERIOD, now)):
                return
            self._trials[name] = self._new_trial(name, settings)
            self._recalled.discard(name)

    def _candidates(self) -> Iterator[tuple[tuple[object, ...], str, Settings]]:
        """Yield each node that could be a canary now, after its rank. Lower is better."""
        for group, group_nodes in self._groups.items():
            if group.eligible and (settings := self._decide(group).candidate):
                for name in group_nodes.keys() - self._trials.keys():
                    node = self._nodes[name]
                    # A canary whose revision was corrected has been drained already.
                    spent = group.last_good and not node.outcome.offers
                    drained = spent and name not in self._recalled
                    rank = (not drained, self._replaced_at.get(name, 0), not group.labelled)
                    yield (*rank, not node.healthy, node.pods, name), name, settings

    def _new_trial(self, name: str, settings: Settings) -> CanaryTrial:
        node = self._nodes[name]
        group = node.group
        had_them = group.last_good is None and settings == group.current
        last_good = None if had_them else node.fallback
        changes = changes_of(settings, group)
        replaces = {*changes, *settings.changes_from(group.current or settings)}
        return CanaryTrial(
            name, settings.key(group.hardware), settings, changes, replaces, last_good
        )

    def _should_be_replaced(self, trial: CanaryTrial, now: float) -> bool:
        """Whether a canary that has changed nothing holds up a node that could go at once.

        A canary that waits for pods may have evicted others, so only an idle node replaces it.
        """
        node = self._nodes[trial.node]
        group, outcome = node.group, node.outcome
        if trial.halt or outcome.begun or outcome.harm or node.trial != trial.key:
            return False
        silent_at = (trial.stalled_since or now) + parse_duration(self._policy.healing.stall_after)
        stuck = not group.eligible and (node.paused or self._is_due(silent_at, now))
        waits = outcome.blocked or (outcome.done and outcome.unchecked)
        slow = outcome.timed_out or (waits and not group.labelled)
        return (stuck or slow) and any(
            other.eligible and (stuck or other.idle) and self._decide(other).trial is trial
            for other, group_nodes in self._groups.items()
            if other.at_stake and group_nodes.keys() - self._trials.keys()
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
        """Choose the nodes that take up proven checks now."""

        def is_busy(name: str) -> bool:
            group, outcome = self._nodes[name].group, self._nodes[name].outcome
            proving = group.last_good and group.eligible and not (outcome.done or outcome.waiting)
            return name not in self._trials and bool(proving or self._gets_proven_checks(group))

        self._taking_checks = set(filter(is_busy, self._taking_checks))
        free = slot_count(self._policy.disruption.max_unavailable, len(self._nodes))
        due = (
            name
            for group, group_nodes in self._groups.items()
            if self._gets_proven_checks(group)
            for name in group_nodes
            if name not in self._taking_checks and name not in self._trials
        )
        self._taking_checks.update(list(islice(due, max(0, free - len(self._taking_checks)))))

    def _count_waiting(self) -> Counter[object]:
        """Count the nodes that wait for each trial, and for each halt's id, without canaries."""
        tried = {*self._trials, *(halt.node for halt in self._halts.values())}
        waiting = Counter[object]()
        for group, group_nodes in self._groups.items():
            decision = self._decide(group)
            waiting[decision.halt or decision.trial] += len(group_nodes) - len(
                tried & group_nodes.keys()
            )
        return waiting

    def _awaited(self, node: RolloutNode, decision: GroupDecision, halt: Halt | None) -> str:
        """Say what a node waits for before it gets all the settings that it is asked for."""
        if halt:
            return describe_halt(halt)
        if decision.trial:
            return f"the canary node {decision.trial.node} to prove {decision.trial.what}"
        group = node.group
        what = group.wanted.describe(group.wanted.changes_from(decision.settings))
        what = what or group.wanted.describe(changes_of(group.wanted, group))
        if node.paused:
            return f"the label {PAUSED_LABEL} to be removed, or another node to prove {what}"
        if node.trial:
            return f"its own trial to end, to take up {what}"
        return f"a canary to try {what}: a node that is not paused, with a ready agent"
