"""One canary's trial of a revision: judges whether the revision has harmed the node. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from gpusteward.api.meta import clip, parse_duration, timestamp_at
from gpusteward.api.policy import PolicySpec
from gpusteward.api.rollout import Halt, LastGood
from gpusteward.controller.rollout.node_state import RolloutNode
from gpusteward.controller.rollout.settings import (
    Changes,
    Settings,
    digest,
    removes_a_driver,
    touches_purpose,
)


@dataclass(frozen=True)
class Harm:
    """What speaks against a revision, and when that halts the rollout."""

    cause: str
    halts_at: float  # unless it has passed by then
    as_asked: bool = False  # nothing has failed: the request itself does this


@dataclass(eq=False)
class CanaryTrial:
    """A revision that is being tried on one node."""

    node: str
    key: str  # that a proof would be stored under
    settings: Settings
    changes: Changes  # from the last good revision
    replaces: Collection[str]  # those settings, and any of an untested revision in between
    last_good: LastGood | None  # None: the node had these settings from the start
    begun: bool = False  # the node's GPUs have been drained for it
    harmed_since: float | None = None
    stalled_since: float | None = None
    halt: Halt | None = None  # until it is stored; a new leader would otherwise try again

    @property
    def what(self) -> str:
        return self.settings.describe(self.changes)

    def is_wanted(self, wanted: Settings) -> bool:
        """Whether the node is still asked for the settings that it tries."""
        return wanted.with_values_of(self.settings, self.changes).id == wanted.id

    def observe(self, node: RolloutNode, policy: PolicySpec, now: float) -> Harm | None:
        """Record the canary's state, and return what speaks against the revision."""
        outcome, stall_after = node.outcome, parse_duration(policy.healing.stall_after)
        if outcome.begun > self.begun or (outcome.waiting and not outcome.harm):
            self.harmed_since = None  # as by a registry that was away for a moment
        self.begun |= outcome.begun
        if outcome.refusal and self.begun:  # some flaws show only to another driver
            return Harm(f"it was refused after the GPUs were emptied: {outcome.refusal}", now)
        if outcome.harm:
            self.harmed_since = self.harmed_since or now
            as_asked = outcome.as_asked or removes_a_driver(self.changes)
            # A repair may yet help.
            return Harm(outcome.harm, self.harmed_since + stall_after * (not as_asked), as_asked)
        if outcome.done or node.paused or (outcome.waiting and node.group.eligible):
            self.stalled_since = None
            return None
        self.stalled_since = self.stalled_since or now
        # However short the timeout for pods is, a driver may have to be compiled.
        limit = max(parse_duration(policy.disruption.timeout), 10 * stall_after)
        return Harm(f"the node has not finished it within {limit}s", self.stalled_since + limit)

    def to_halt(self, harm: Harm, now: float, *, others_wait: bool) -> Halt:
        """Return the halt that ends this trial, with the revision to roll the canary back to.

        A node's own label is obeyed and not rolled back, unless it has broken the node and other
        nodes wait for the same change.
        """
        last_good, labels = self.last_good, self.settings.revision.labels
        relabelled = last_good is not None and last_good.revision.labels != labels
        by_label = relabelled and (touches_purpose(self.changes) or removes_a_driver(self.changes))
        obeyed = by_label and (harm.as_asked or not others_wait)
        return Halt(
            id=digest(self.key, self.node, now)[:8],
            kind="Revision",
            what=clip(self.what),
            cause=clip(harm.cause),
            since=timestamp_at(now),
            node=self.node,
            as_asked=harm.as_asked,
            key=self.key,
            changes=dict(self.changes),
            returned_to=None if obeyed else last_good,
        )
