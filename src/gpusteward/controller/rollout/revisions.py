"""Decides which revision each node gets. No I/O.

    new -> on trial on one canary -> proven: like nodes take it, within the budget
                                  -> halted: the canary returns to its last good revision
                                  -> inconclusive: another node tries it

A revision is proven for one kind of hardware at a time, and trials that share a new setting take
turns, so one mistake costs one node. A setting that is on trial or halted is held back, and the
node's other edits go on. Trials are stored in the GPUNodes, and proofs and halts in the policy's
status, from which a new leader takes them over.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from gpusteward.api import names, rollout
from gpusteward.api.meta import clip, timestamp_at
from gpusteward.api.policy import PolicySpec, seconds
from gpusteward.api.rollout import Halt, NodeRollout, Revision, Rollback
from gpusteward.controller.rollout.halts import Resumed, explain
from gpusteward.controller.rollout.members import Group, Member
from gpusteward.controller.rollout.revision import (
    Changes,
    Settings,
    digest,
    removes_a_driver,
    settings_of,
    touches_drivers,
    touches_purpose,
)

# kubectl labels nodes one after another. The best canary may not be the first to be seen.
GATHER_TIME = 0.5
_MOST_PROVEN = 512
_NO_SETTINGS = settings_of(Revision())


@dataclass(eq=False)
class _Trial:
    node: str
    key: str
    settings: Settings
    changes: Changes  # from the last good revision
    replaces: Collection[str]  # those settings, and any of an untested revision in between
    last_good: rollout.LastGood | None  # None: the node had these settings from the start
    begun: bool = False  # the node's GPUs have been emptied for it
    harmed_since: float | None = None
    stalled_since: float | None = None
    halt: Halt | None = None  # until it is stored; a new leader would otherwise try again

    @property
    def what(self) -> str:
        return self.settings.describe(self.changes)


@dataclass(frozen=True, slots=True)
class Decision:
    """What a node gets now."""

    settings: Settings
    candidate: Settings | None = None  # these need a canary, and the node could be it
    trial: _Trial | None = None  # that it waits for
    halt: str = ""  # the id of the one that holds it
    may_disrupt: bool = True


@dataclass(frozen=True, slots=True)
class Assignment:
    """The same, as it is written to the GPUNode."""

    revision: Revision
    rollout: NodeRollout
    grant_awaits: str = ""  # why a planned change gets no place in the budget


class Revisions:
    def __init__(self, proven: Iterable[str] = (), halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None  # when to advance even if nothing has happened
        self.proven = dict.fromkeys(proven)  # the oldest first
        self._halts = {halt.id: halt for halt in halts}
        self._policy = PolicySpec()
        self._trials: dict[str, _Trial] = {}  # by node
        self._members: dict[str, Member] = {}
        self._groups: dict[Group, dict[str, None]] = {}  # of the nodes that are not settled
        self._wanted = Counter[Settings]()
        self._labelled: set[str] = set()
        self._last_arrival = 0.0
        self._gave_way: dict[str, float] = {}  # when each was last replaced as a canary
        self._recalled: set[str] = set()  # of those, the ones that still have what they tried
        self._decided: dict[Group | str, object] = {}

    def note(self, name: str, member: Member | None, now: float) -> bool:
        """Take in a node's present state, and return whether it is news."""
        if (before := self._members.get(name)) == member:
            return False
        if before:
            self._remove(name, before.group)
        if member is None:
            self._trials.pop(name, None)
            self._gave_way.pop(name, None)
            self._recalled.discard(name)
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
        if before is None and member.trial and group.current:
            self._inherit(name, member, group.current)
        if name not in self._trials and member.outcome.works and member.outcome.flawless:
            self._witness(name, group)
        return True

    def advance(
        self, policy: PolicySpec, resumed: Resumed, stored: Collection[str], now: float
    ) -> set[str]:
        """Judge trials and choose canaries. Return the nodes that this has news for.

        `stored` has the ids of the halts that the policy's status shows.
        """
        self._policy, self.next_due = policy, None
        for halt in list(self._halts.values()):
            if halt.id in resumed.accepted:
                self._prove(halt.key)
            if halt.id in resumed or not any(each.has(halt.changes) for each in self._wanted):
                del self._halts[halt.id]
        for trial in list(self._trials.values()):
            if self._is_over(trial, stored, now):
                del self._trials[trial.node]
        self._choose_canaries(now)

        before = self._decided
        self._decided = {group: self._decide(group) for group in self._groups}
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
        decision = self._decide(group)
        if trial:
            decision = Decision(current.with_values_of(trial.settings, trial.replaces))
        elif name in self._recalled and group.last_good and not self._is_proven(current, group):
            decision = self._decide(replace(group, current=group.last_good, asks=False))
        own = next((h for h in self._halts.values() if h.node == name and not trial), None)
        obeyed = own is not None and own.returned_to is None and current.has(own.changes)
        if obeyed and group.last_good:
            decision = Decision(current)

        settings, halt = decision.settings, self._halts.get(decision.halt)
        is_new = settings != current and not self._is_proven(settings, group)
        keeps_fallback = bool(group.last_good or is_new) and not obeyed
        last_good = (
            member.fallback if keeps_fallback and not current.revision.observe_only else None
        )
        held = bool(group.current) and (settings.id != group.wanted.id or not decision.may_disrupt)
        awaits = self._awaited(member, decision, halt) if held else ""
        returned = own.returned_to if own and own is halt else None
        drivers = settings.revision.drivers
        state = NodeRollout(
            labels=settings.revision.labels,
            drivers={name: drivers[name] for name in member.drivers if name in drivers},
            trial=trial.key if trial else "",
            last_good=trial.last_good if trial else last_good if group.current else None,
            awaits=clip(awaits),
            halted=bool(held and halt),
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

    def _remove(self, name: str, group: Group) -> None:
        del self._members[name]
        self._labelled.discard(name)
        self._wanted[group.wanted] -= 1
        if not self._wanted[group.wanted]:
            del self._wanted[group.wanted]
        if group in self._groups:
            del self._groups[group][name]
            if not self._groups[group]:
                del self._groups[group]

    def _inherit(self, name: str, member: Member, current: Settings) -> None:
        halted = any((h.node, h.key) == (name, member.trial) for h in self._halts.values())
        if member.outcome.works:
            self._prove(member.trial)
        elif not halted:
            self._trials[name] = replace(self._new_trial(name, current), key=member.trial)

    def _witness(self, name: str, group: Group) -> None:
        """Take a node that works as proof of its revision, also one that was halted on it."""
        assert group.current
        key = group.current.key(group.hardware)
        for halt in list(self._halts.values()):
            if halt.node == name and not halt.returned_to and group.current.has(halt.changes):
                del self._halts[halt.id]
        if key not in self.proven and all(halt.key != key for halt in self._halts.values()):
            self._prove(key)

    def _prove(self, key: str) -> None:
        self.proven[key] = None
        if len(self.proven) > _MOST_PROVEN:
            in_use = {g.current.key(g.hardware) for g in self._all_groups() if g.current}
            self.proven.pop(next((old for old in self.proven if old not in in_use), ""), None)

    def _all_groups(self) -> set[Group]:
        return {member.group for member in self._members.values()}

    def _is_proven(self, settings: Settings, group: Group) -> bool:
        return settings.key(group.hardware) in self.proven

    def _is_staged(self, changes: Changes) -> bool:
        return bool(changes) and (
            self._policy.disruption.canary == "All" or touches_drivers(changes)
        )

    def _decide(self, group: Group) -> Decision:
        if group.current is None:
            return Decision(self._for_new_node(group.wanted))
        current, decision = group.current, Decision(group.wanted)
        blockers: list[Halt | _Trial] = [*self._halts.values(), *self._trials.values()]
        for blocker in blockers:
            if not self._is_proven(decision.settings, group):
                decision = _held_back(decision, group, blocker)
        settings = decision.settings
        changes = _changes(settings, group)
        if self._is_proven(settings, group) or not (group.at_stake and self._is_staged(changes)):
            return decision
        # Nobody has shown that these settings work here.
        if settings.id == current.id:
            returning = group.last_good is not None and settings.id == group.last_good.id
            if returning or not group.asks or (group.granted and not group.last_good):
                return decision
            blocked = decision.trial or decision.halt
            return replace(decision, candidate=None if blocked else settings, may_disrupt=False)
        if group.last_good and settings.id == group.last_good.id:
            return decision
        return replace(decision, settings=current, candidate=settings)

    def _for_new_node(self, wanted: Settings) -> Settings:
        """A node that joins gets the last good value of each setting that is in doubt."""
        doubts: list[tuple[Changes, rollout.LastGood | None]]
        doubts = [(halt.changes, halt.returned_to) for halt in self._halts.values()]
        doubts += [(trial.changes, trial.last_good) for trial in self._trials.values()]
        for changes, last_good in doubts:
            if last_good and wanted.has(changes):
                same_labels = last_good.revision.labels == wanted.revision.labels
                if same_labels or not touches_purpose(changes):
                    wanted = wanted.with_values_of(settings_of(last_good.revision), changes)
        return wanted

    def _is_over(self, trial: _Trial, stored: Collection[str], now: float) -> bool:
        member = self._members[trial.node]
        group, outcome = member.group, member.outcome
        if trial.halt:
            return trial.halt.id in stored or trial.halt.id not in self._halts
        if group.wanted.with_values_of(trial.settings, trial.changes).id != group.wanted.id:
            return True  # it is no longer asked for
        if member.trial != trial.key:
            return False  # its GPUNode has yet to be written
        trial.begun |= outcome.begun
        if outcome.refusal and trial.begun:  # some flaws show only to another driver
            self._halt(trial, f"it was refused after the GPUs were emptied: {outcome.refusal}", now)
            return False
        if outcome.works:
            assert group.current
            self._prove(trial.key)
            self._prove(group.current.key(group.hardware))  # its drivers may be others by now
        if outcome.works or outcome.inconclusive:
            return True

        if outcome.harm:
            trial.harmed_since = trial.harmed_since or now
            # A repair may yet help, and a registry may be back in a moment.
            as_asked = outcome.as_asked or removes_a_driver(trial.changes)
            grace = 0 if as_asked else seconds(self._policy.healing.stall_after)
            if self._has_come(trial.harmed_since + grace, now):
                self._halt(trial, outcome.harm, now, as_asked=as_asked)
        elif outcome.done or outcome.waiting or member.paused:
            trial.stalled_since = None
        else:
            trial.stalled_since = trial.stalled_since or now
            timeout = self._policy.disruption.timeout
            # However short the timeout for pods is, a driver may have to be compiled.
            limit = max(seconds(timeout), 10 * seconds(self._policy.healing.stall_after))
            if self._has_come(trial.stalled_since + limit, now):
                self._halt(trial, f"the node has not finished it within {limit}s", now)
        return False

    def _has_come(self, moment: float, now: float) -> bool:
        if now < moment:
            self.next_due = min(moment, self.next_due or moment)
        return now >= moment

    def _halt(self, trial: _Trial, cause: str, now: float, *, as_asked: bool = False) -> None:
        last_good, labels = trial.last_good, trial.settings.revision.labels
        relabelled = last_good is not None and last_good.revision.labels != labels
        by_label = relabelled and (
            touches_purpose(trial.changes) or removes_a_driver(trial.changes)
        )
        # A node's own label is obeyed, unless it is one of many and has broken the node.
        obeyed = by_label and (as_asked or not self._count_waiting()[trial])
        trial.halt = Halt(
            id=digest(trial.key, trial.node, now)[:8],
            kind="Revision",
            what=clip(trial.what),
            cause=clip(cause),
            since=timestamp_at(now),
            node=trial.node,
            as_asked=as_asked,
            key=trial.key,
            changes=dict(trial.changes),
            returned_to=None if obeyed else last_good,
        )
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
            if not (unbeatable or alone or self._has_come(self._last_arrival + GATHER_TIME, now)):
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
                    emptied = group.last_good and not member.outcome.offers
                    rank = (not emptied, self._gave_way.get(name, 0), not group.labelled)
                    yield (*rank, not member.healthy, member.pods, name), name, settings

    def _new_trial(self, name: str, settings: Settings) -> _Trial:
        member = self._members[name]
        group = member.group
        had_them = group.last_good is None and settings == group.current
        last_good = None if had_them else member.fallback
        changes = _changes(settings, group)
        replaces = {*changes, *settings.changes_from(group.current or settings)}
        return _Trial(name, settings.key(group.hardware), settings, changes, replaces, last_good)

    def _should_give_way(self, trial: _Trial, now: float) -> bool:
        """Whether a canary that has changed nothing holds up a node that could go at once."""
        member = self._members[trial.node]
        group, outcome = member.group, member.outcome
        if trial.halt or outcome.begun or outcome.harm or member.trial != trial.key:
            return False
        silent_at = (trial.stalled_since or now) + seconds(self._policy.healing.stall_after)
        silent = not group.eligible and (member.paused or self._has_come(silent_at, now))
        stuck = silent or outcome.timed_out
        slow = (outcome.blocked or (outcome.done and outcome.unchecked)) and not group.labelled
        return (stuck or slow) and any(
            other.eligible and (stuck or other.idle) and self._decide(other).trial is trial
            for other, nodes in self._groups.items()
            if other.at_stake and nodes.keys() - self._trials.keys()
        )

    def _count_waiting(self) -> Counter[object]:
        """Count the nodes that each trial, and each halt's id, holds up. A canary is not one."""
        tried = {*self._trials, *(halt.node for halt in self._halts.values())}
        waiting = Counter[object]()
        for group, nodes in self._groups.items():
            decision = self._decide(group)
            waiting[decision.halt or decision.trial] += len(nodes) - len(tried & nodes.keys())
        return waiting

    def _awaited(self, member: Member, decision: Decision, halt: Halt | None) -> str:
        if halt:
            return explain(halt)
        if decision.trial:
            return f"the canary node {decision.trial.node} to prove {decision.trial.what}"
        group = member.group
        what = group.wanted.describe(_changes(group.wanted, group))
        if member.paused:
            return f"the label {names.PAUSED} to be removed, or another node to prove {what}"
        return f"a canary to try {what}: a node that is not paused, with a ready agent"


def _changes(settings: Settings, group: Group) -> Changes:
    """Return what is new in these settings. For a node that has had no others, all of them."""
    assert group.current
    if group.last_good:
        return settings.changes_from(group.last_good)
    first = group.asks and settings.id == group.current.id
    return settings.changes_from(_NO_SETTINGS if first else group.current)


def _held_back(decision: Decision, group: Group, blocker: Halt | _Trial) -> Decision:
    """Return the decision less the settings that are halted, or on trial on another node."""
    assert group.current
    settings, current = decision.settings, group.current
    changes = _changes(settings, group)
    shared = dict(changes.items() & blocker.changes.items())
    if isinstance(blocker, Halt):
        if settings.key(group.hardware) == blocker.key:
            shared = dict(changes)
        elif shared != blocker.changes:
            return decision
    elif current.has(shared) and not group.asks:
        return decision  # it took them with nothing to lose, or they proved nothing here
    if not shared:
        return decision
    source = group.last_good if group.last_good and current.has(shared) else current
    settings = settings.with_values_of(source, shared)
    if isinstance(blocker, Halt):
        return replace(decision, settings=settings, halt=decision.halt or blocker.id)
    return replace(decision, settings=settings, trial=decision.trial or blocker)
