"""Counts nodes for the policy's and the profiles' status, at a constant cost a change. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import islice

from gpusteward.api import names
from gpusteward.api.meta import Condition, condition, stamp_conditions
from gpusteward.api.node import State
from gpusteward.api.policy import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile, ProfileStatus
from gpusteward.controller.records import GPUNodeRecord, NodeRecord
from gpusteward.controller.resolve import Catalog, Role, profile_of, resolve, role


class Fleet:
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
        self, name: str, node: NodeRecord | None, gpu_node: GPUNodeRecord | None, catalog: Catalog
    ) -> set[str]:
        """Count a node anew, and return the profiles whose counts have changed."""
        for members in (*self._in_state.values(), self._ready, self._with_gpus):
            members.discard(name)
        before = self._profiles.pop(name, None)
        if node and role(node, gpu_node, catalog.policy) is Role.MANAGED:
            state = _state(node, gpu_node, catalog)
            self._in_state[state].add(name)
            if node.labels.get(names.READY) == "true":
                self._ready.add(name)
            if node.labels.get(names.PRESENT) == "true":
                self._with_gpus.add(name)
            if catalog.policy and (profile := profile_of(node.labels, catalog.policy)):
                self._profiles[name] = profile, state
        after = self._profiles.get(name)
        self._profile_counts.subtract(filter(None, [before]))
        self._profile_counts.update(filter(None, [after]))
        return set() if before == after else {each[0] for each in (before, after) if each}

    def status(
        self, policy: GPUPolicy, ready: Condition, operands: Condition, now: str, rollouts: str = ""
    ) -> PolicyStatus:
        generation = policy.metadata.generation
        wanted = [ready, self._settled([ready, operands], rollouts), operands]
        return PolicyStatus(
            observed_generation=generation,
            nodes=sum(map(len, self._in_state.values())),
            ready_nodes=len(self._ready),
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
        for state, members in self._in_state.items():
            if members and state != "success":
                some = ", ".join(sorted(islice(members, 5))) + ", ..." * (len(members) > 5)
                message = f"{len(members)} {state} ({some}); `gpusteward status` says why"
                return condition(names.SETTLED, False, f"Nodes{state.title()}", message)
        return condition(names.SETTLED, True, "Settled", "every node has reached its request")


def _state(node: NodeRecord, gpu_node: GPUNodeRecord | None, catalog: Catalog) -> State:
    """The label may still answer an older request, so check that the newest has been answered."""
    if not (gpu_node and gpu_node.status and gpu_node.spec == resolve(node, gpu_node, catalog)):
        return "pending"
    state = gpu_node.status.state
    shown = gpu_node.is_answered(node) and node.labels.get(names.STATE) == state
    return state if state and shown else "pending"
