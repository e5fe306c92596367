"""Runs the three staged rollouts together: of revisions, the selector and repairs. No I/O."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpusteward.api.health import RepairHold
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
    """What the rollouts let one node have, and do."""

    assignment: Assignment | None = None  # None: the node is frozen, as there is no policy
    held_repairs: tuple[RepairHold, ...] = ()
    repair_awaits: str = ""

    def applied_to(self, spec: NodeSpec) -> NodeSpec:
        """Return a requested spec with the assigned revision, and the node's rollout state."""
        spec = replace(spec, held_remedies=self.held_repairs)
        if self.assignment is None:
            return spec
        spec, rollout = with_revision(spec, self.assignment.revision), self.assignment.rollout
        if not rollout.trial:
            spec = replace(spec, builds=tuple(replace(build, trial="") for build in spec.builds))
        return replace(spec, rollout=rollout)

    def grant_awaits(self, *, repair: bool) -> str:
        """Say why the node's disruption request gets no slot; nothing if it may have one."""
        if repair or self.assignment is None:
            return self.repair_awaits
        return self.assignment.grant_awaits


@dataclass(frozen=True)
class RolloutSummary:
    """What the policy's status says of the rollouts."""

    trials: tuple[Trial, ...] = ()
    halts: tuple[Halt, ...] = ()
    proven: tuple[str, ...] = ()


class RolloutCoordinator:
    """The state of all rollouts. Set the policy and the nodes, advance, and read the directives."""

    def __init__(self, stored: PolicyStatus) -> None:
        halts = stored.halts
        self._revisions = RevisionRollout(
            stored.proven_revisions, (halt for halt in halts if halt.kind == "Revision")
        )
        self._selector = SelectorGuard(halt for halt in halts if halt.kind == "Selector")
        self._repairs = RepairRollout(halt for halt in halts if halt.kind == "Remedy")
        self._policy: GPUPolicy | None = None
        self._selector_digest = ""
        self._changed = True

    @property
    def next_due(self) -> float | None:
        """When to advance again even if nothing has happened, on the wall clock."""
        rollouts = self._revisions, self._selector, self._repairs
        return min(filter(None, (rollout.next_due for rollout in rollouts)), default=None)

    def set_policy(self, policy: GPUPolicy | None) -> None:
        self._policy, self._changed = policy, True
        spec = policy.spec if policy else PolicySpec()
        self._selector_digest = digest(spec.node_selector, spec.node_selector_expressions)

    def guard_selector(
        self, name: str, node: NodeRecord | None, gpu_node: GPUNodeRecord | None, now: float
    ) -> NodeRecord | None:
        """Record whether a node matches the selector. Return it as selected if it is held."""
        spec = self._policy.spec if self._policy else None
        report = gpu_node.status if gpu_node else None
        guarded = spec is not None and spec.disruption.canary == "All"
        managed = node is not None and role(node, gpu_node) is Role.MANAGED
        offers = bool(report and (report.offers or self._selector.holds(name)))
        self._changed |= self._selector.set_node(
            name,
            self._selector_digest,
            now,
            selected=not (node and spec) or node.is_selected_by(spec),
            in_use=guarded and managed and offers,
        )
        if node and self._selector.holds(name):
            return dataclasses.replace(node, stays_selected=True)
        return node

    def set_node(
        self,
        name: str,
        node: NodeRecord | None,
        gpu_node: GPUNodeRecord | None,
        catalog: Catalog,
        drivers: Mapping[str, str],
        now: float,
        *,
        agent_ready: bool,
    ) -> None:
        """Record a node as `guard_selector` has returned it, with its drivers' revisions."""
        state, faults, policy = None, None, catalog.policy
        if node and policy and role(node, gpu_node, policy) is Role.MANAGED:
            state = rollout_node(node, gpu_node, catalog, drivers, now, agent_ready=agent_ready)
            faults = node_faults(gpu_node, live=agent_ready) if policy.healing.canary else {}
        self._changed |= self._revisions.set_node(name, state, now)
        self._changed |= self._repairs.set_node(name, faults, now)

    def advance(self, now: float) -> set[str] | None:
        """Decide anew. Return the nodes that must be reconciled; None if nothing has happened."""
        due = self.next_due
        if not (self._changed or (due and now >= due)):
            return None
        self._changed = False
        policy = self._policy
        resumed = ResumedHalts.read(policy.metadata.annotations if policy else {})
        stored = {halt.id for halt in policy.status.halts} if policy else set()
        return (
            self._revisions.advance(policy.spec if policy else PolicySpec(), resumed, stored, now)
            | self._selector.advance(resumed, now)
            | self._repairs.advance(resumed, now)
        )

    def directive(self, name: str) -> RolloutDirective:
        assignment = self._revisions.assignment(name)
        if assignment and self._selector.holds(name) and (halts := self._selector.halts()):
            rollout = replace(assignment.rollout, awaits=clip(describe_halt(halts[0])), halted=True)
            assignment = dataclasses.replace(assignment, rollout=rollout)
        repairs = self._repairs
        return RolloutDirective(assignment, repairs.holds(name), repairs.grant_awaits(name))

    def summary(self) -> RolloutSummary:
        revisions, repairs = self._revisions, self._repairs
        return RolloutSummary(
            (*revisions.trials(), *repairs.trials()),
            (*revisions.halts(), *self._selector.halts(), *repairs.halts()),
            tuple(revisions.proven),
        )
