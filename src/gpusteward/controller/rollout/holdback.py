"""Decides which of its requested settings a group of nodes gets now. No I/O.

A setting that is halted, or on trial on another node, is held back, and the other edits go on.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from gpusteward.api.rollout import Halt, Revision
from gpusteward.controller.rollout.canary import CanaryTrial
from gpusteward.controller.rollout.node_state import NodeGroup
from gpusteward.controller.rollout.settings import (
    Changes,
    Settings,
    digest,
    settings_of,
    touches_drivers,
    touches_purpose,
)

NO_SETTINGS = settings_of(Revision())


@dataclass(frozen=True, slots=True)
class GroupDecision:
    """The settings that a group gets now, and what holds back any others."""

    settings: Settings
    candidate: Settings | None = None  # these need a canary, and the node could be it
    trial: CanaryTrial | None = None  # the trial that it waits for
    halt: str = ""  # the id of the halt that holds it
    may_disrupt: bool = True


@dataclass(frozen=True)
class Evidence:
    """What the cluster has learnt about revisions: the proven ones, and those in doubt."""

    proven: Container[str]  # keys, and the `acceptance` of changes
    blockers: Sequence[Halt | CanaryTrial]
    stages_all: bool  # or only drivers

    def is_proven(self, settings: Settings, group: NodeGroup) -> bool:
        return settings.key(group.hardware) in self.proven

    def is_staged(self, changes: Changes) -> bool:
        """Whether these changes need a canary."""
        staged = bool(changes) and (self.stages_all or touches_drivers(changes))
        return staged and acceptance(changes) not in self.proven


def acceptance(changes: Changes) -> str:
    """Return what is stored when an administrator lets these changes go on, on any hardware."""
    return digest(dict(changes))


def decide(group: NodeGroup, evidence: Evidence) -> GroupDecision:
    """Return what a group gets, unless one of its nodes is made a canary."""
    if group.current is None:
        return GroupDecision(_for_new_node(group.wanted, evidence.blockers))
    current, decision = group.current, GroupDecision(group.wanted)
    for blocker in evidence.blockers:
        if not evidence.is_proven(decision.settings, group):
            decision = _held_back(decision, group, blocker)
    settings = decision.settings
    if evidence.is_proven(settings, group) or not group.at_stake:
        return decision
    returning = group.last_good is not None and settings.id == group.last_good.id
    if returning or not evidence.is_staged(changes_of(settings, group)):
        return decision
    # Nobody has shown that these settings work here.
    if settings.id != current.id:
        return replace(decision, settings=current, candidate=settings)
    if not group.requests_disruption or (group.granted and not group.last_good):
        return decision
    blocked = decision.trial or decision.halt
    return replace(decision, candidate=None if blocked else settings, may_disrupt=False)


def changes_of(settings: Settings, group: NodeGroup) -> Changes:
    """Return what is new in these settings. For a node that has had no others, all of them."""
    assert group.current
    if group.last_good:
        return settings.changes_from(group.last_good)
    first = group.requests_disruption and settings.id == group.current.id
    return settings.changes_from(NO_SETTINGS if first else group.current)


def _held_back(
    decision: GroupDecision, group: NodeGroup, blocker: Halt | CanaryTrial
) -> GroupDecision:
    """Take the changes that a halt or a trial has put in doubt out of a decision."""
    assert group.current
    settings, current = decision.settings, group.current
    changes = changes_of(settings, group)
    shared = dict(changes.items() & blocker.changes.items())
    if isinstance(blocker, Halt):
        if settings.key(group.hardware) == blocker.key:
            shared = dict(changes)
        elif shared != blocker.changes and not blocker.returned_to:
            return decision  # a label that was obeyed holds only those that ask for the same
    elif current.has(shared) and not group.requests_disruption:
        return decision  # it took them with nothing to lose, or they proved nothing here
    if not shared:
        return decision
    source = group.last_good if group.last_good and current.has(shared) else current
    settings = settings.with_values_of(source, shared)
    if isinstance(blocker, Halt):
        return replace(decision, settings=settings, halt=decision.halt or blocker.id)
    return replace(decision, settings=settings, trial=decision.trial or blocker)


def _for_new_node(wanted: Settings, blockers: Sequence[Halt | CanaryTrial]) -> Settings:
    """Return a new node's settings, with the last good value of each that is in doubt."""
    for blocker in blockers:
        last_good = blocker.returned_to if isinstance(blocker, Halt) else blocker.last_good
        if last_good is None or not wanted.has(blocker.changes):
            continue
        good, changes = settings_of(last_good.revision), blocker.changes
        if good.revision.labels == wanted.revision.labels or not touches_purpose(changes):
            wanted = wanted.with_values_of(good, changes)
        else:
            wanted = wanted.with_unlabelled_values_of(good, changes)
    return wanted
