"""Counts nodes for the policy's and the profiles' status, at a constant cost a change. No I/O."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from datetime import datetime
from itertools import islice

from gpusteward.api import names
from gpusteward.api.meta import Condition, condition, stamp_conditions
from gpusteward.api.node import State
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile, ProfileStatus
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, Role, profile_of, requested_spec, role
from gpusteward.controller.rollout.coordinator import RolloutSummary
from gpusteward.controller.rollout.halts import halted_condition, is_blocking

FIRST_REPORT_TIMEOUT = 300  # seconds; enough to pull the agent's image


def first_report_due_in(node: NodeRecord, gpu_node: GPUNodeRecord | None) -> float | None:
    """Return the seconds left for a node to show a GPU, or None if it has shown one."""
    if node.labels.get(names.PRESENT) == "true" or gpu_node is None:
        return None
    if node.ready == "Unknown":
        return 0
    asked_at = gpu_node.metadata.creation_timestamp
    waited = time.time() - datetime.fromisoformat(asked_at).timestamp() if asked_at else 0
    return max(0, FIRST_REPORT_TIMEOUT - waited)


class FleetCounts:
    def __init__(self) -> None:
        self._in_state: dict[State, set[str]] = {
            "failed": set(),
            "pending": set(),
            "success": set(),
        }
        self._ready: set[str] = set()
        self._profiles: dict[str, tuple[str, State]] = {}  # by node
        self._profile_counts = Counter[tuple[str, State]]()
        self._with_gpus: set[str] = set()
        self._overdue: set[str] = set()
        self._agent_nodes: set[str] = set()
        self._without_agent: set[str] = set()
        self._an_agent_has_reported = False

    @property
    def passed_over(self) -> Set[str]:
        """The nodes that have never shown a GPU, and whose agent has not reported in time.

        There are none until some agent has reported, since the fault may then be in the settings.
        """
        return self._overdue if self._an_agent_has_reported else frozenset()

    @property
    def agent_nodes(self) -> int:
        """Count the nodes on which the agent's DaemonSet wants a pod."""
        return len(self._agent_nodes)

    @property
    def nodes_without_agent(self) -> int:
        """Count those of them that cannot run it, whatever its settings are."""
        return len(self._without_agent)

    @property
    def gpu_nodes(self) -> int:
        """Count the nodes that are known to have GPUs."""
        return len(self._with_gpus)

    @property
    def in_state(self) -> Mapping[State, Set[str]]:
        return self._in_state

    @property
    def ready(self) -> Set[str]:
        return self._ready

    def count(
        self,
        name: str,
        node: NodeRecord | None,
        gpu_node: GPUNodeRecord | None,
        catalog: Catalog,
        *,
        agent_ready: bool = True,
    ) -> set[str]:
        """Count a node anew, and return the profiles whose counts have changed."""
        for members in (*self._in_state.values(), self._ready, self._with_gpus):
            members.discard(name)
        for members in (self._overdue, self._agent_nodes, self._without_agent):
            members.discard(name)
        before = self._profiles.pop(name, None)
        node_role = role(node, gpu_node, catalog.policy) if node else None
        if node_role is Role.WITHOUT_GPU or (gpu_node and gpu_node.status and gpu_node.status.gpus):
            self._an_agent_has_reported = True
        if node and node_role is Role.MANAGED:
            state = _state(node, gpu_node, catalog)
            self._in_state[state].add(name)
            if node.labels.get(names.READY) == "true":
                self._ready.add(name)
            if node.labels.get(names.PRESENT) == "true":
                self._with_gpus.add(name)
            if overdue := first_report_due_in(node, gpu_node) == 0:
                self._overdue.add(name)
            if node.draws_agent:
                self._agent_nodes.add(name)
                if not agent_ready and (overdue or node.ready != "True"):
                    self._without_agent.add(name)
            if (
                catalog.policy
                and not overdue
                and (profile := profile_of(node.labels, catalog.policy))
            ):
                self._profiles[name] = profile, state
        after = self._profiles.get(name)
        self._profile_counts.subtract(filter(None, [before]))
        self._profile_counts.update(filter(None, [after]))
        return set() if before == after else {each[0] for each in (before, after) if each}

    def status(
        self,
        policy: GPUPolicy,
        ready: Condition,
        operands: Condition,
        now: str,
        rollouts: str,
        staging: RolloutSummary,
    ) -> PolicyStatus:
        """`rollouts` says how many nodes run an older build of each driver."""
        generation, halted = policy.metadata.generation, halted_condition(staging.halts)
        settled = self._settled([ready, operands], rollouts)
        if any(halt.kind != "Remedy" and is_blocking(halt) for halt in staging.halts):
            settled = condition(names.SETTLED, False, names.ROLLOUT_HALTED, halted.message)
        wanted = [ready, settled, operands, halted]
        return PolicyStatus(
            observed_generation=generation,
            nodes=sum(map(len, self._in_state.values())),
            ready_nodes=len(self._ready),
            trials=staging.trials,
            halts=staging.halts,
            proven_revisions=staging.proven,
            conditions=stamp_conditions(wanted, policy.status.conditions, now, generation),
        )

    def profile_status(self, profile: GPUProfile, now: str) -> ProfileStatus:
        name, generation = profile.metadata.name, profile.metadata.generation
        counts = {state: self._profile_counts[name, state] for state in self._in_state}
        total, applied = sum(counts.values()), counts["success"]
        reason = "NodesFailed" if counts["failed"] else "NodesPending"
        ready = condition(
            "Ready",
            applied == total,
            "Applied" if applied == total else reason,
            f"{applied} of {total} nodes have reached it, and {counts['failed']} have failed",
        )
        conditions = stamp_conditions([ready], profile.status.conditions, now, generation)
        return ProfileStatus(generation, total, applied, conditions)

    def _settled(self, others: Sequence[Condition], rollouts: str) -> Condition:
        if broken := next((each for each in others if not each.holds), None):
            return condition(names.SETTLED, False, broken.reason, broken.message)
        if rollouts and not self._in_state["failed"]:
            return condition(names.SETTLED, False, "DriverRollout", rollouts)
        for state in ("failed", "pending"):
            if members := self._in_state[state] - self.passed_over:
                message = f"{len(members)} {state} ({_some(members)}); `gpusteward status` says why"
                return condition(names.SETTLED, False, f"Nodes{state.title()}", message)
        message = "every node has reached its request"
        if passed_over := self.passed_over:
            message += f", but for {len(passed_over)} with no agent and no known GPU"
            message += f" ({_some(passed_over)})"
        return condition(names.SETTLED, True, "Settled", message)


def _some(nodes: Set[str]) -> str:
    return ", ".join(sorted(islice(nodes, 5))) + ", ..." * (len(nodes) > 5)


def _state(node: NodeRecord, gpu_node: GPUNodeRecord | None, catalog: Catalog) -> State:
    """The label may still answer an older request, so check that the newest has been answered."""
    if gpu_node and gpu_node.spec.rollout.rollback:
        return "failed"
    if not (
        gpu_node and gpu_node.status and gpu_node.spec == requested_spec(node, gpu_node, catalog)
    ):
        return "pending"
    state = gpu_node.status.state
    shown = gpu_node.is_answered(node) and node.labels.get(names.STATE) == state
    return state if state and shown else "pending"
