"""The controller's /metrics. Only a leader with a full cache reports on the fleet."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from gpusteward.api.conditions import (
    AGENT_NOT_READY,
    AWAITING_REPORT,
    GPU_READY,
    NO_MANAGED_GPU,
    SETTLED,
    find_condition,
)
from gpusteward.api.meta import clip, parse_timestamp
from gpusteward.api.rollout import Halt
from gpusteward.api.steps import DisruptionGrant
from gpusteward.clock import Clock
from gpusteward.controller.budget import CHANGES, Budget
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.eviction import EVICTIONS
from gpusteward.controller.policy_status import FleetCounts
from gpusteward.controller.rollout.halts import is_blocking
from gpusteward.kube import queue
from gpusteward.kube.queue import KeyedQueue

# At most this many nodes are named in each metric, so that an outage makes no scrape expensive.
MAX_NAMED_NODES = 100
_MAX_LABEL_LENGTH = 250
# The reasons of GPUReady that need no alert. With none, the node is not yet known to have a GPU.
_AS_INTENDED = ("", NO_MANAGED_GPU, "Drained")
_UNANSWERED = (AGENT_NOT_READY, AWAITING_REPORT)


@dataclass(frozen=True)
class LeaderState:
    """What a leader knows. These are its own caches, not copies."""

    fleet: FleetCounts
    budget: Budget
    nodes: Mapping[str, NodeRecord]
    gpu_nodes: Mapping[str, GPUNodeRecord]
    queues: Sequence[KeyedQueue]
    halts: Sequence[Halt] = ()


class Metrics:
    """The Prometheus registry, with a collector that reads the leader's state at each scrape."""

    def __init__(
        self,
        leading: Callable[[], bool],
        leader_state: Callable[[], LeaderState | None],
        clock: Clock,
    ) -> None:
        self._leading = leading
        self._leader_state = leader_state
        self._clock = clock
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "gpusteward_api_requests",
            "Requests to the API server. The code is 0 if no answer came.",
            ("method", "code"),
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        for metric in (queue.RECONCILES, queue.DURATIONS, CHANGES, EVICTIONS):
            self._registry.register(metric)
        self._registry.register(self)

    def count_request(self, method: str, code: int) -> None:
        self._requests.labels(method, code).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        leading = self._leading()
        yield GaugeMetricFamily("gpusteward_leader", "Whether this pod holds the Lease.", leading)
        if leading and (leader := self._leader_state()):
            yield from _nodes(leader)
            yield from _budget(leader, self._clock.wall())
            yield _awaiting_work(leader, self._clock.wall())
            yield _halts(leader.halts)
            yield from _queues(leader.queues)


def _gauge(
    name: str, help: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = GaugeMetricFamily(name, help, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def _nodes(leader: LeaderState) -> Iterator[Metric]:
    by_state, ready = leader.fleet.by_state, leader.fleet.ready
    yield _gauge(
        "gpusteward_nodes",
        "Managed nodes, by their state and by whether they offer a proven GPU.",
        ("state", "ready"),
        (
            row
            for state, nodes in by_state.items()
            for row in (
                ((state, "true"), len(nodes & ready)),
                ((state, "false"), len(nodes - ready)),
            )
        ),
    )
    yield _gauge(
        "gpusteward_node_unsettled",
        f"A node that has not reached its request. At most {MAX_NAMED_NODES} for each state.",
        ("node", "state", "reason"),
        (
            ((name, state, _why_unsettled(leader.nodes[name], leader.gpu_nodes.get(name))), 1)
            for state, nodes in by_state.items()
            if state != "success"
            for name in heapq.nsmallest(MAX_NAMED_NODES, nodes)
        ),
    )
    unready = (
        name
        for nodes in by_state.values()
        for name in nodes - ready
        if _why_unready(leader.nodes[name]) not in _AS_INTENDED
        if not (_why_unready(leader.nodes[name]) == "Emptying" and _work_grant(leader, name))
    )
    yield _gauge(
        "gpusteward_node_unready",
        f"A node that should offer a GPU, and offers none. At most {MAX_NAMED_NODES}.",
        ("node", "reason"),
        (
            ((name, _why_unready(leader.nodes[name])), 1)
            for name in heapq.nsmallest(MAX_NAMED_NODES, unready)
        ),
    )


def _why_unready(node: NodeRecord) -> str:
    ready = find_condition(node.conditions, GPU_READY)
    return ready.reason if ready else ""


def _why_unsettled(node: NodeRecord, gpu_node: GPUNodeRecord | None) -> str:
    if (reason := _why_unready(node)) in _UNANSWERED:
        return reason
    report = gpu_node.status if gpu_node and gpu_node.is_answered(node) else None
    settled = find_condition(report.conditions, SETTLED) if report else None
    return settled.reason if settled and not settled.holds else AWAITING_REPORT


def _halts(halts: Sequence[Halt]) -> Metric:
    waiting = {_halt_labels(halt): halt.waiting for halt in halts if is_blocking(halt)}
    return _gauge(
        "gpusteward_rollout_halted",
        "A revision or a remedy that is halted. The value is how many more nodes wait for it.",
        ("kind", "node", "what", "cause", "reason"),
        heapq.nsmallest(MAX_NAMED_NODES, waiting.items()),
    )


def _halt_labels(halt: Halt) -> tuple[str, ...]:
    """Return a halt's labels. A repair's `reason` is the verdicts', so alerts can join them."""
    reason = halt.what.rpartition(" ")[2] if halt.kind == "Remedy" else ""
    what, cause = (clip(text, _MAX_LABEL_LENGTH) for text in (halt.what, halt.cause))
    return halt.kind, halt.node, what, cause, reason


def _awaiting_work(leader: LeaderState, now: float) -> Metric:
    grants = ((name, _work_grant(leader, name)) for name in leader.budget.holders)
    since = ((grant.since, name) for name, grant in grants if grant)
    return _gauge(
        "gpusteward_node_awaiting_work_seconds",
        f"How long a change has waited for jobs or local data. At most {MAX_NAMED_NODES} nodes.",
        ("node",),
        (((name,), _age(moment, now)) for moment, name in heapq.nsmallest(MAX_NAMED_NODES, since)),
    )


def _work_grant(leader: LeaderState, name: str) -> DisruptionGrant | None:
    """Return the node's grant if it waits for jobs or local data, which may rightly take days."""
    gpu_node = leader.gpu_nodes.get(name)
    grant = gpu_node.spec.grant if gpu_node else None
    return grant if grant and grant.blocked_by == "Work" else None


def _age(moment: str, now: float) -> float:
    return max(0, now - parse_timestamp(moment))


def _budget(leader: LeaderState, now: float) -> Iterator[Metric]:
    budget = leader.budget
    for name, help, value in (
        ("places", "How many nodes may be disrupted at once.", budget.size),
        ("used_places", "Nodes that hold a place.", len(budget.holders)),
        ("queued_nodes", "Nodes that wait for a place.", len(budget.queued)),
        ("blocked_seconds", "How long the queue has stood still.", _blocked_for(leader, now)),
    ):
        yield GaugeMetricFamily(f"gpusteward_budget_{name}", help, value)


def _blocked_for(leader: LeaderState, now: float) -> float:
    """Return how long the queue has stood still, by the grants' times, which outlast a leader."""

    def times(nodes: Collection[str], *stages: str) -> list[str]:
        grants = (node.spec.grant for node in map(leader.gpu_nodes.get, nodes) if node)
        return [grant.since for grant in grants if grant and grant.stage in stages]

    budget = leader.budget
    granted, waiting = times(budget.holders, "Granted", "Cleared"), times(budget.queued, "Queued")
    if not waiting or len(granted) < budget.size:
        return 0
    if all(_work_grant(leader, name) for name in budget.holders):
        return 0
    return _age(max([*granted, min(waiting)]), now)


def _queues(queues: Sequence[KeyedQueue]) -> Iterator[Metric]:
    yield _gauge(
        "gpusteward_queue_depth",
        "Keys that are due to be reconciled.",
        ("queue",),
        (((work_queue.name,), work_queue.depth) for work_queue in queues),
    )
    yield _gauge(
        "gpusteward_queue_failing",
        "Keys whose last five runs have all failed.",
        ("queue",),
        (((work_queue.name,), work_queue.failing) for work_queue in queues),
    )
