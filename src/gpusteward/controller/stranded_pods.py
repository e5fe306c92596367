"""Decides which pods leave a device that has failed or is gone. No I/O.

A pod leaves a dead GPU, running or not. It leaves a GPU that has only failed a probe if the agent
refuses to let its container start there. A pod also leaves if its claim's device is gone, since a
claim keeps its devices for as long as any of its pods exists. None of this takes a slot in the
disruption budget.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.health import StrandedPod
from gpusteward.api.labels import CHANGING_TAINT
from gpusteward.api.meta import parse_duration
from gpusteward.api.policy import Disruption
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.disruption import ADMISSION_POLL_INTERVAL, POD_POLL_INTERVAL
from gpusteward.controller.gpu_pods import Eviction, GpuPod, protection
from gpusteward.controller.node_status import counts_differ

# For a pod that runs on, or is protected. The controller watches no user's pod.
_SLOW_POLL_INTERVAL = 30.0


@dataclass(frozen=True)
class StrandedState:
    """What the controller remembers of one node's stranded pods from pass to pass."""

    # The agent names pods without their UIDs, and a successor can have the same name.
    uids: Mapping[str, str] = field(default_factory=dict)
    # The UIDs of pods that share a claim and are on their way out. The agent forgets them first.
    leaving: frozenset[str] = frozenset()
    refused_at: Mapping[str, float] = field(default_factory=dict)  # by UID, when first seen so

    @property
    def needs_taint(self) -> bool:
        """Whether the node must stay tainted.

        A shared claim draws new pods to its devices, listed or not, until its last pod is gone.
        """
        return bool(self.leaving)


class StrandedDecision(NamedTuple):
    """The pods to evict now, and the state for the next pass."""

    state: StrandedState
    evictions: tuple[Eviction, ...]
    requeue_after: float


class _Candidate(NamedTuple):
    pod: GpuPod
    why: str
    protection: str


def has_stranded_pods(report: AgentReport, state: StrandedState) -> bool:
    return bool(report.stranded or report.orphans or state.leaving)


def stranded_evictions(
    node: NodeRecord,
    report: AgentReport,
    pods: Sequence[GpuPod],
    rules: Disruption,
    state: StrandedState,
    now: float,
) -> StrandedDecision:
    """Decide on the pods that the report names. `now` is on the monotonic clock."""
    named = {stranded.pod for stranded in report.stranded}
    uids = {pod.key: pod.uid for pod in pods} | dict(state.uids)
    refused = (pod.uid for pod in pods if pod.refused and pod.key in named)
    state = replace(
        state,
        uids={key: uid for key, uid in uids.items() if key in named},
        refused_at={uid: state.refused_at.get(uid, now) for uid in refused},
    )
    candidates = list(_candidates(node, report, pods, rules, state, now))
    going = [pod for pod, _, protected in candidates if pod.ending or not protected]
    state = replace(state, leaving=frozenset(pod.uid for pod in going if pod.shares_claims))
    if state.needs_taint and not node.has_taint(CHANGING_TAINT):
        return StrandedDecision(state, (), ADMISSION_POLL_INTERVAL)
    evictions = tuple(Eviction(pod, why) for pod, why, protected in candidates if not protected)
    starting = any(pod.key in named and not pod.running for pod in pods)
    interval = POD_POLL_INTERVAL if going or (starting and not candidates) else _SLOW_POLL_INTERVAL
    return StrandedDecision(state, evictions, interval)


def _candidates(
    node: NodeRecord,
    report: AgentReport,
    pods: Sequence[GpuPod],
    rules: Disruption,
    state: StrandedState,
    now: float,
) -> Iterator[_Candidate]:
    """Yield each pod that should leave, with the cause and with whatever protects it."""
    named = {pod.pod: pod for pod in report.stranded if _is_withdrawn(pod, node, report)}
    for pod in pods:
        stranded = named.get(pod.key) if state.uids.get(pod.key) == pod.uid else None
        protected = protection(pod, rules, can_work=False)
        if pod.ending and pod.uid in state.leaving:
            yield _Candidate(pod, "", protected)
        elif pod.uid in report.orphans and pod.awaits_claims:
            yield _Candidate(pod, "as its claim's device is gone or broken", protected)
        elif stranded and stranded.dead and rules.dead_gpus == "Evict":
            yield _Candidate(pod, f"as {stranded.cause}", protected)
        elif stranded and pod.refused and not (pod.has_run and rules.dead_gpus == "Wait"):
            # A false alarm may end soon, so what a pod has done already is kept for a while.
            can_work = pod.has_run and now - state.refused_at[pod.uid] < parse_duration(
                rules.timeout
            )
            protected = protection(pod, rules, can_work=can_work)
            yield _Candidate(pod, f"as it cannot start: {stranded.cause}", protected)


def _is_withdrawn(pod: StrandedPod, node: NodeRecord, report: AgentReport) -> bool:
    """Whether the Node shows the smaller count, which an evicted pod's successor must find."""
    return all(
        resource.confirmed and not counts_differ(node, resource)
        for resource in report.resources
        if resource.name == pod.resource
    )
