"""The controller's /metrics. Only a leader with full caches speaks for the fleet."""

import heapq
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from gpusteward.api import names
from gpusteward.api.change import DisruptionGrant
from gpusteward.api.meta import clip, find_condition
from gpusteward.api.rollout import Halt
from gpusteward.controller import disruption, eviction
from gpusteward.controller.budget import Budget
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.policy_status import FleetCounts
from gpusteward.controller.rollout.halts import is_blocking
from gpusteward.kube import queue
from gpusteward.kube.queue import KeyedQueue

# So many nodes are named for each kind of trouble. A bad day must not make a scrape dear.
MAX_NAMED_NODES = 100
_LONGEST_LABEL = 250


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
    def __init__(self, leading: Callable[[], bool], view: Callable[[], LeaderState | None]) -> None:
        self._leading = leading
        self._view = view
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "gpusteward_api_requests",
            "Requests to the API server. The code is 0 if no answer came.",
            ("method", "code"),
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        for each in (queue.RECONCILES, queue.DURATIONS, disruption.CHANGES, eviction.EVICTIONS):
            self._registry.register(each)
        self._registry.register(self)

    def count_request(self, method: str, code: int) -> None:
        self._requests.labels(method, code).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        leading = self._leading()
        yield GaugeMetricFamily("gpusteward_leader", "Whether this pod holds the Lease.", leading)
        if leading and (view := self._view()):
            yield from _nodes(view)
            yield from _budget(view)
            yield _awaiting_work(view)
            yield _halts(view.halts)
            yield from _queues(view.queues)


def _gauge(
    name: str, help: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = GaugeMetricFamily(name, help, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def _nodes(view: LeaderState) -> Iterator[Metric]:
    in_state, ready = view.fleet.in_state, view.fleet.ready
    yield _gauge(
        "gpusteward_nodes",
        "Managed nodes, by their state and by whether they offer a proven GPU.",
        ("state", "ready"),
        (
            row
            for state, members in in_state.items()
            for row in (
                ((state, "true"), len(members & ready)),
                ((state, "false"), len(members - ready)),
            )
        ),
    )
    yield _gauge(
        "gpusteward_node_unsettled",
        f"A node that has not reached its request. At most {MAX_NAMED_NODES} for each state.",
        ("node", "state", "reason"),
        (
            ((name, state, _why_unsettled(view.nodes[name], view.gpu_nodes.get(name))), 1)
            for state, members in in_state.items()
            if state != "success"
            for name in heapq.nsmallest(MAX_NAMED_NODES, members)
        ),
    )
    unready = (
        name
        for members in in_state.values()
        for name in members - ready
        if _why_unready(view.nodes[name]) not in _AS_INTENDED
        if not (_why_unready(view.nodes[name]) == "Emptying" and _work_grant(view, name))
    )
    yield _gauge(
        "gpusteward_node_unready",
        f"A node that should offer a GPU, and offers none. At most {MAX_NAMED_NODES}.",
        ("node", "reason"),
        (
            ((name, _why_unready(view.nodes[name])), 1)
            for name in heapq.nsmallest(MAX_NAMED_NODES, unready)
        ),
    )


# Without the condition, a node is not yet known to have a GPU.
_AS_INTENDED = ("", names.NO_MANAGED_GPU, "Drained")
_UNANSWERED = (names.NO_AGENT, names.NO_REPORT)


def _why_unready(node: NodeRecord) -> str:
    found = find_condition(node.conditions, names.GPU_READY)
    return found.reason if found else ""


def _why_unsettled(node: NodeRecord, gpu_node: GPUNodeRecord | None) -> str:
    if (reason := _why_unready(node)) in _UNANSWERED:
        return reason
    report = gpu_node.status if gpu_node and gpu_node.is_answered(node) else None
    settled = find_condition(report.conditions, names.SETTLED) if report else None
    return settled.reason if settled and not settled.holds else names.NO_REPORT


def _halts(halts: Sequence[Halt]) -> Metric:
    waiting = {_halt_labels(halt): halt.waiting for halt in halts if is_blocking(halt)}
    return _gauge(
        "gpusteward_rollout_halted",
        "A revision or a remedy that is halted. The value is how many more nodes wait for it.",
        ("kind", "node", "what", "cause", "reason"),
        heapq.nsmallest(MAX_NAMED_NODES, waiting.items()),
    )


def _halt_labels(halt: Halt) -> tuple[str, ...]:
    """A remedy's `reason` is that of the verdicts which wait for it, so alerts can match them."""
    reason = halt.what.rpartition(" ")[2] if halt.kind == "Remedy" else ""
    what, cause = (clip(text, _LONGEST_LABEL) for text in (halt.what, halt.cause))
    return halt.kind, halt.node, what, cause, reason


def _awaiting_work(view: LeaderState) -> Metric:
    grants = ((name, _work_grant(view, name)) for name in view.budget.placed)
    since = ((grant.since, name) for name, grant in grants if grant)
    return _gauge(
        "gpusteward_node_awaiting_work_seconds",
        f"How long a change has waited for jobs or local data. At most {MAX_NAMED_NODES} nodes.",
        ("node",),
        (((name,), _age(moment)) for moment, name in heapq.nsmallest(MAX_NAMED_NODES, since)),
    )


def _work_grant(view: LeaderState, name: str) -> DisruptionGrant | None:
    """Return the node's grant if it waits for jobs or local data, which may rightly take days."""
    gpu_node = view.gpu_nodes.get(name)
    grant = gpu_node.spec.grant if gpu_node else None
    return grant if grant and grant.blocked_by == "Work" else None


def _age(moment: str) -> float:
    return max(0, time.time() - datetime.fromisoformat(moment).timestamp())


def _budget(view: LeaderState) -> Iterator[Metric]:
    budget = view.budget
    for name, help, value in (
        ("places", "How many nodes may be disrupted at once.", budget.size),
        ("used_places", "Nodes that hold a place.", len(budget.placed)),
        ("queued_nodes", "Nodes that wait for a place.", len(budget.queued)),
        ("blocked_seconds", "How long the queue has stood still.", _blocked_for(view)),
    ):
        yield GaugeMetricFamily(f"gpusteward_budget_{name}", help, value)


def _blocked_for(view: LeaderState) -> float:
    """Go by the grants' own times, so that a new leader does not start from zero."""

    def times(nodes: Collection[str], *stages: str) -> list[str]:
        grants = (each.spec.grant for each in map(view.gpu_nodes.get, nodes) if each)
        return [grant.since for grant in grants if grant and grant.stage in stages]

    budget = view.budget
    given, waiting = times(budget.placed, "Granted", "Cleared"), times(budget.queued, "Queued")
    if not waiting or len(given) < budget.size:
        return 0
    if all(_work_grant(view, name) for name in budget.placed):
        return 0
    return _age(max([*given, min(waiting)]))


def _queues(queues: Sequence[KeyedQueue]) -> Iterator[Metric]:
    yield _gauge(
        "gpusteward_queue_depth",
        "Keys that are due to be reconciled.",
        ("queue",),
        (((each.name,), each.depth) for each in queues),
    )
    yield _gauge(
        "gpusteward_queue_failing",
        "Keys whose last five runs have all failed.",
        ("queue",),
        (((each.name,), each.failing) for each in queues),
    )
