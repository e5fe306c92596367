"""Counts the nodes by state, for the status of the policy and of the profiles. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import islice

from gpusteward.api.conditions import (
    ROLLOUT_HALTED,
    SETTLED,
    Condition,
    condition,
    stamp_conditions,
)
from gpusteward.api.labels import PRESENT_LABEL, READY_LABEL, STATE_LABEL
from gpusteward.api.meta import parse_timestamp, timestamp_at
from gpusteward.api.node import State
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile, ProfileStatus
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, Role, profile_of, requested_spec, role
from gpusteward.controller.rollout.coordinator import RolloutSummary
from gpusteward.controller.rollout.halts import halted_condition, is_blocking

FIRST_REPORT_TIMEOUT = 300  # seconds; enough to pull the agent's image


def first_report_due_in(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, now: float
) -> float | None:
    """Return the seconds left for a node to show a GPU, or None if none is awaited."""
    if node.labels.get(PRESENT_LABEL) == "true" or gpu_node is None:
        return None
    if node.ready == "Unknown":
        return 0
    created = gpu_node.metadata.creation_timestamp
    waited = now - parse_timestamp(created) if created else 0
    return max(0, FIRST_REPORT_TIMEOUT - waited)


class FleetCounts:
    """The managed nodes by state and by profile. The cost of an update does not grow with them."""

    def __init__(self) -> None:
        self._by_state: dict[State, set[str]] = {
            "failed": set(),
            "pending": set(),
            "success": set(),
        }
        self._ready: set[str] = set()
        self._with_gpus: set[str] = set()
        self._overdue: set[str] = set()
        self._wanting_agent: set[str] = set()
        self._without_agent: set[str] = set()
        self._profiles: dict[str, tuple[str, State]] = {}  # by node
        self._profile_counts = Counter[tuple[str, State]]()
        self._an_agent_has_reported = False

    @property
    def by_state(self) -> Mapping[State, Set[str]]:
        return self._by_state

    @property
    def ready(self) -> Set[str]:
        """The nodes that offer a proven GPU."""
        return self._ready

    @property
    def ignored_nodes(self) -> Set[str]:
        """The nodes that have never shown a GPU, and whose agent has not reported in time.

        There are none until some agent has reported, since the fault may then be in the settings.
        """
        return self._overdue if self._an_agent_has_reported else frozenset()

    @property
    def gpu_nodes(self) -> int:
        """The number of nodes that are known to have GPUs."""
        return len(self._with_gpus)

    @property
    def agent_nodes(self) -> int:
        """The number of nodes on which the agent's DaemonSet wants a pod."""
        return len(self._wanting_agent)

    @property
    def nodes_without_agent(self) -> int:
        """The number of those nodes that cannot run the agent, whatever its settings are."""
        return len(self._without_agent)

    def update(
        self,
        name: str,
        node: NodeRecord | None,
        gpu_node: GPUNodeRecord | None,
        catalog: Catalog,
        now: float,
        *,
        agent_ready: bool = True,
    ) -> set[str]:
        """Count a node anew, and return the profiles whose counts have changed."""
        for nodes in (
            *self._by_state.values(),
            *(self._ready, self._with_gpus, self._overdue),
            *(self._wanting_agent, self._without_agent),
        ):
            nodes.discard(name)
        before, policy = self._profiles.pop(name, None), catalog.policy
        node_role = role(node, gpu_node, policy) if node else None
        if node_role is Role.WITHOUT_GPU or (gpu_node and gpu_node.status and gpu_node.status.gpus):
            self._an_agent_has_reported = True
        if node and node_role is Role.MANAGED:
            state = _state(node, gpu_node, catalog)
            self._by_state[state].add(name)
            if node.labels.get(READY_LABEL) == "true":
                self._ready.add(name)
            if node.labels.get(PRESENT_LABEL) == "true":
                self._with_gpus.add(name)
            if overdue := first_report_due_in(node, gpu_node, now) == 0:
                self._overdue.add(name)
            if node.wants_agent:
                self._wanting_agent.add(name)
                if not agent_ready and (overdue or node.ready != "True"):
                    self._without_agent.add(name)
            if policy and not overdue and (profile := profile_of(node.labels, policy)):
                self._profiles[name] = profile, state
        after = self._profiles.get(name)
        self._profile_counts.subtract(filter(None, [before]))
        self._profile_counts.update(filter(None, [after]))
        return set() if before == after else {entry[0] for entry in (before, after) if entry}

    def policy_status(
        self,
        policy: GPUPolicy,
        ready: Condition,
        operands_valid: Condition,
        driver_progress: str,
        rollouts: RolloutSummary,
        now: float,
    ) -> PolicyStatus:
        """Return the policy's status. `driver_progress` says how many nodes run an older build."""
        generation, halted = policy.metadata.generation, halted_condition(rollouts.halts)
        settled = self._settled_condition([ready, operands_valid], driver_progress)
        if any(halt.kind != "Remedy" and is_blocking(halt) for halt in rollouts.halts):
            settled = condition(SETTLED, False, ROLLOUT_HALTED, halted.message)
        conditions, before = [ready, settled, operands_valid, halted], policy.status.conditions
        return PolicyStatus(
            observed_generation=generation,
            nodes=sum(map(len, self._by_state.values())),
            ready_nodes=len(self._ready),
            trials=rollouts.trials,
            halts=rollouts.halts,
            proven_revisions=rollouts.proven,
            conditions=stamp_conditions(conditions, before, timestamp_at(now), generation),
        )

    def profile_status(self, profile: GPUProfile, now: float) -> ProfileStatus:
        name, generation = profile.metadata.name, profile.metadata.generation
        counts = {state: self._profile_counts[name, state] for state in self._by_state}
        total, applied = sum(counts.values()), counts["success"]
        reason = "NodesFailed" if counts["failed"] else "NodesPending"
        ready = condition(
            "Ready",
            applied == total,
            "Applied" if applied == total else reason,
            f"{applied} of {total} nodes have reached it, and {counts['failed']} have failed",
        )
        before = profile.status.conditions
        conditions = stamp_conditions([ready], before, timestamp_at(now), generation)
        return ProfileStatus(generation, total, applied, conditions)

    def _settled_condition(self, required: Sequence[Condition], driver_progress: str) -> Condition:
        if unmet := next((entry for entry in required if not entry.holds), None):
            return condition(SETTLED, False, unmet.reason, unmet.message)
        if driver_progress and not self._by_state["failed"]:
            return condition(SETTLED, False, "DriverRollout", driver_progress)
        for state in ("failed", "pending"):
            if nodes := self._by_state[state] - self.ignored_nodes:
                message = f"{len(nodes)} {state} ({_sample(nodes)}); `gpusteward status` says why"
                return condition(SETTLED, False, f"Nodes{state.title()}", message)
        message = "every node has reached its request"
        if ignored := self.ignored_nodes:
            message += f", but for {len(ignored)} with no agent and no known GPU"
            message += f" ({_sample(ignored)})"
        return condition(SETTLED, True, "Settled", message)


def _sample(nodes: Set[str]) -> str:
    return ", ".join(sorted(islice(nodes, 5))) + ", ..." * (len(nodes) > 5)


def _state(node: NodeRecord, gpu_node: GPUNodeRecord | None, catalog: Catalog) -> State:
    """Return a node's state for the newest request. Its label may still answer an older one."""
    if gpu_node and gpu_node.spec.rollout.rollback:
        return "failed"
    if not (
        gpu_node and gpu_node.status and gpu_node.spec == requested_spec(node, gpu_node, catalog)
    ):
        return "pending"
    state = gpu_node.status.state
    shown = gpu_node.is_answered(node) and node.labels.get(STATE_LABEL) == state
    return state if state and shown else "pending"
