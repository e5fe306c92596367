"""Joins the three things that are staged: revisions, the selector and remedies. No I/O."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpusteward.api.health import RemedyHold
from gpusteward.api.meta import clip
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.rollout import Halt, Trial
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, Role, role
from gpusteward.controller.rollout.halts import ResumedHalts, describe_halt
from gpusteward.controller.rollout.node_state import rollout_node
from gpusteward.controller.rollout.repairs import RepairRollout, node_faults
from gpusteward.controller.rollout.revisions import Assignment, RevisionRollout
from gpusteward.controller.rollout.selector_guard import SelectorGuard
from gpusteward.controller.rollout.settings import digest, with_revision


@dataclass(frozen=True)
class RolloutDirective:
    """What staging makes of one node's request."""

    assignment: Assignment | None = None  # None: the node is frozen, as there is no policy
    held_remedies: tuple[RemedyHold, ...] = ()
    repair_awaits: str = ""

    def applied_to(self, spec: NodeSpec) -> NodeSpec:
        spec = replace(spec, held_remedies=self.held_remedies)
        if self.assignment is None:
            return spec
        spec = with_revision(spec, self.assignment.revision)
        rollout = self.assignment.rollout
        builds = spec.builds if rollout.trial else tuple(replace(b, trial="") for b in spec.builds)
        return replace(spec, rollout=rollout, builds=builds)

    def grant_awaits(self, *, repair: bool) -> str:
        """Say why the node's ask gets no place in the budget; nothing if it may have one."""
        if repair or self.assignment is None:
            return self.repair_awaits
        return self.assignment.grant_awaits


@dataclass(frozen=True)
class RolloutSummary:
    """What the policy's status says of staging."""

    trials: tuple[Trial, ...] = ()
    halts: tuple[Halt, ...] = ()
    proven: tuple[str, ...] = ()


class RolloutCoordinator:
    def __init__(self, stored: PolicyStatus) -> None:
        halts = stored.halts
        self._revisions = RevisionRollout(
            stored.proven_revisions, (halt for halt in halts if halt.kind == "Revision")
        )
        self._selector = SelectorGuard(halt for halt in halts if halt.kind == "Selector")
        self._remedies = RepairRollout(halt for halt in halts if halt.kind == "Remedy")
        self._policy: GPUPolicy | None = None
        self._selector_digest = ""
        self._has_news = True

    @property
    def next_due(self) -> float | None:
        """Return when to advance again even if nothing has happened, on the wall clock."""
        parts = self._revisions, self._selector, self._remedies
        return min(filter(None, (part.next_due for part in parts)), default=None)

    def follow(self, policy: GPUPolicy | None) -> None:
        self._policy, self._has_news = policy, True
        spec = policy.spec if policy else PolicySpec()
        self._selector_digest = digest(spec.node_selector, spec.node_selector_expressions)

    def as_selected(
        self, name: str, node: NodeRecord | None, gpu_node: GPUNodeRecord | None
    ) -> NodeRecord | None:
        """Take in whether a node matches the selector, and return it as it is to be treated."""
        spec = self._policy.spec if self._policy else None
        report = gpu_node.status if gpu_node else None
        guarded = spec is not None and spec.disruption.canary == "All"
        managed = node is not None and role(node, gpu_node) is Role.MANAGED
        self._has_news |= self._selector.note(
            name,
            self._selector_digest,
            time.time(),
            selected=not (node and spec) or node.is_selected_by(spec),
            in_use=guarded
            and managed
            and bool(report and (report.offers or self._selector.holds(name))),
        )
        held = node is not None and self._selector.holds(name)
        return dataclasses.replace(node, stays_selected=True) if node and held else node

    def note(
        self,
        name: str,
        node: NodeRecord | None,
        gpu_node: GPUNodeRecord | None,
        catalog: Catalog,
        drivers: Mapping[str, str],
        *,
        agent_ready: bool,
    ) -> None:
        """Take in a node as `as_selected` has returned it, with its drivers' revisions."""
        member, troubles, policy, now = None, None, catalog.policy, time.time()
        if node and policy and role(node, gpu_node, policy) is Role.MANAGED:
            member = rollout_node(node, gpu_node, catalog, drivers, agent_ready=agent_ready)
            troubles = node_faults(gpu_node, live=agent_ready) if policy.healing.canary else {}
        self._has_news |= self._revisions.note(name, member, now)
        self._has_news |= self._remedies.note(name, troubles, now)

    def advance(self) -> set[str] | None:
        """Return the nodes that there is news for; None if nothing has happened at all."""
        now, due = time.time(), self.next_due
        if not (self._has_news or (due and now >= due)):
            return None
        self._has_news = False
        policy = self._policy
        resumed = ResumedHalts.read(policy.metadata.annotations if policy else {})
        stored = {halt.id for halt in policy.status.halts} if policy else set()
        return (
            self._revisions.advance(policy.spec if policy else PolicySpec(), resumed, stored, now)
            | self._selector.advance(resumed, now)
            | self._remedies.advance(resumed, now)
        )

    def directive(self, name: str) -> RolloutDirective:
        assignment = self._revisions.assignment(name)
        for halt in self._selector.halts() if self._selector.holds(name) else ():
            if assignment:
                rollout = replace(assignment.rollout, awaits=clip(describe_halt(halt)), halted=True)
                assignment = dataclasses.replace(assignment, rollout=rollout)
        return RolloutDirective(
            assignment, self._remedies.holds(name), self._remedies.grant_awaits(name)
        )

    def progress(self) -> RolloutSummary:
        revisions, remedies = self._revisions, self._remedies
        return RolloutSummary(
            (*revisions.trials(), *remedies.trials()),
            (*revisions.halts(), *self._selector.halts(), *remedies.halts()),
            tuple(revisions.proven),
        )
