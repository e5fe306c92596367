"""The disruption budget: which nodes hold a slot, and which are next.

`Budget` is the queue. `DisruptionCoordinator` joins it with the decisions of `disruption.grant`.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from itertools import islice

from prometheus_client import Counter

from gpusteward.api.labels import CHANGING_TAINT
from gpusteward.api.policy import Disruption
from gpusteward.api.steps import DisruptionGrant
from gpusteward.clock import Instant
from gpusteward.controller import disruption
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.disruption import DrainState, GrantDecision, Hold, NodeFacts, Phase
from gpusteward.controller.events import EventRecorder
from gpusteward.controller.eviction import Evictor
from gpusteward.controller.node_status import counts_differ

CHANGES = Counter(
    "gpusteward_changes",
    "Places in the budget that were granted, that ended, or that a blocked node has given up.",
    ("event",),
    registry=None,
)
# Made at zero, or else `increase` would miss the first of each.
_GRANTED, _ENDED, _GIVEN_UP = map(CHANGES.labels, ("granted", "ended", "given_up"))


def slot_count(max_unavailable: int | str, nodes: int) -> int:
    """Return the size of the budget. A percentage is rounded down, but to no less than one."""
    if isinstance(max_unavailable, int):
        return max_unavailable
    return max(1, nodes * int(max_unavailable.removesuffix("%")) // 100)


class Budget:
    """Gives out slots: to repairs first, and otherwise first come, first served.

    A node that holds a slot and is only waiting lends it to a repair, so at most twice as many
    nodes hold one. `enqueue_node` is called with each node for which a slot may have become free.
    """

    def __init__(self, enqueue_node: Callable[[str], None]) -> None:
        self._enqueue_node = enqueue_node
        self._size = 1
        self._holders: set[str] = set()
        self._lenders: set[str] = set()
        self._queue: dict[str, None] = {}
        self._repairs: dict[str, None] = {}  # those in the queue that go first

    @property
    def size(self) -> int:
        return self._size

    @property
    def holders(self) -> Collection[str]:
        return self._holders

    @property
    def queued(self) -> Collection[str]:
        return self._queue.keys()

    def resize(self, size: int) -> None:
        if size != self._size:
            self._size = size
            self._notify_next()

    def occupy(self, node: str) -> None:
        """Record a slot that has been granted already, even if that exceeds the budget."""
        self._dequeue(node)
        self._holders.add(node)

    def lend(self, node: str, *, waiting: bool) -> None:
        """Record whether a holder is only waiting, so that no repair has to wait for its slot."""
        if not (waiting and node in self._holders):
            self._lenders.discard(node)
        elif node not in self._lenders:
            self._lenders.add(node)
            self._notify_next()

    def enqueue(self, node: str, *, repair: bool = False) -> None:
        """Put a node in the queue. A node that is in it already keeps its position."""
        if node in self._holders:
            return
        self._queue.setdefault(node)
        if repair:
            self._repairs.setdefault(node)
        elif node in self._repairs:
            del self._repairs[node]
            self._notify_next()

    def acquire(self, node: str, *, repair: bool = False) -> bool:
        """Give the node a slot if it is next, or else queue it. Return whether it holds one."""
        self.enqueue(node, repair=repair)
        if node in self._next():
            self.occupy(node)
        return node in self._holders

    def release(self, node: str) -> None:
        """Free the node's slot, or take it out of the queue."""
        if node in self._holders or node in self._queue:
            self._holders.discard(node)
            self._lenders.discard(node)
            self._dequeue(node)
            self._notify_next()

    def _dequeue(self, node: str) -> None:
        self._queue.pop(node, None)
        self._repairs.pop(node, None)

    def _next(self) -> list[str]:
        """Return the queued nodes for which there is a slot."""
        free = self._size - len(self._holders)
        changes = (node for node in self._queue if node not in self._repairs)
        return [
            *islice(self._repairs, max(0, free + min(len(self._lenders), self._size))),
            *islice(changes, max(0, free - len(self._repairs))),
        ]

    def _notify_next(self) -> None:
        for node in self._next():
            self._enqueue_node(node)


class DisruptionCoordinator:
    """Runs `disruption.grant` for each node: takes its slot, lists its pods and evicts them."""

    def __init__(
        self, evictor: Evictor, recorder: EventRecorder, enqueue_node: Callable[[str], None]
    ) -> None:
        self.budget = Budget(enqueue_node)
        self._evictor = evictor
        self._recorder = recorder
        self._states: dict[str, DrainState] = {}
        # The nodes whose grant holds a slot, as written. The cache may not show that yet.
        self._granted: set[str] = set()

    def restore(self, gpu_nodes: Mapping[str, GPUNodeRecord]) -> None:
        """Take over the last leader's slots and queue from the stored grants."""
        grants = {name: node.spec.grant for name, node in gpu_nodes.items() if node.spec.grant}
        for name, grant in sorted(grants.items(), key=lambda item: item[1].since):
            if disruption.holds_slot(grant):
                self.budget.occupy(name)
                self._granted.add(name)
            else:
                report = gpu_nodes[name].status
                self.budget.enqueue(name, repair=bool(report and report.ask and report.ask.repair))

    def grant_written(self, name: str, grant: DisruptionGrant | None) -> None:
        """Record the grant that a GPUNode now has. A slot is free only once no grant holds it."""
        if disruption.holds_slot(grant):
            if name not in self._granted:
                _GRANTED.inc()
            self._granted.add(name)
        elif name in self._granted:
            self.forget(name, given_up=grant is not None)

    def forget(self, name: str, *, given_up: bool = False) -> None:
        """Release the slot of a node that no longer has a grant which holds one."""
        if name in self._granted:
            (_GIVEN_UP if given_up else _ENDED).inc()
        self._granted.discard(name)
        self._leave_queue(name)

    async def reconcile(
        self,
        node: NodeRecord,
        gpu_node: GPUNodeRecord | None,
        rules: Disruption | None,
        now: Instant,
        *,
        agent_ready: bool,
        superseded: bool = False,
        hold: Hold | None = None,
    ) -> GrantDecision:
        """Decide a node's grant, and make its evictions. The caller writes the grant and taint.

        `superseded` says that the spec is about to change, and the agent's request may with it.
        """
        name, current = node.name, gpu_node.spec.grant if gpu_node else None
        report = gpu_node.status if gpu_node else None
        if gpu_node is None or report is None or (request := report.ask) is None:
            if not disruption.holds_slot(current):
                self._leave_queue(name)
            return GrantDecision()
        shrinking = (
            resource for resource in report.resources if resource.name in request.resources
        )
        healing = gpu_node.spec.healing
        facts = NodeFacts(
            ready=node.ready == "True",
            agent_live=agent_ready and report.boot_id == node.boot_id,
            tainted=node.has_taint(CHANGING_TAINT),
            counts_published=not any(counts_differ(node, resource) for resource in shrinking),
            request_is_current=gpu_node.is_answered(node) and not superseded,
            hold=hold,
            may_force=healing is not None and healing.force_after is not None,
            stranded=report.stranded,
        )

        if current and disruption.holds_slot(current):
            self.budget.occupy(name)
            waiting = current.blocked_by == "Work" or (current.blocked_by and not request.repair)
            self.budget.lend(name, waiting=bool(waiting))
        phase = disruption.phase(request, current, rules, facts, now.wall)
        held = disruption.active_hold(request, facts) is not None
        has_slot = phase is Phase.QUEUED and self.budget.acquire(name, repair=request.repair)
        if has_slot:
            self.budget.lend(name, waiting=held)
        elif phase in (Phase.BACKING_OFF, Phase.HELD):
            self._leave_queue(name)

        needs_pods = phase is Phase.DRAINING or (has_slot and facts.tainted and not held)
        pods = await self._evictor.gpu_pods_on(name, now.wall) if needs_pods else []
        decide = functools.partial(
            disruption.grant,
            request,
            current,
            rules,
            has_slot=has_slot,
            pods=pods,
            now=now,
            node=facts,
            state=self._states.get(name),
        )
        decision = decide()
        self._states[name] = decision.state
        await self._recorder.emit(name, *decision.events)
        refusals = await self._evictor.evict(name, decision.evictions)
        return decide(refusals=refusals) if refusals else decision

    def _leave_queue(self, name: str) -> None:
        """Take a node out of the budget, unless a grant has been written that holds a slot."""
        if name not in self._granted:
            self._states.pop(name, None)
            self.budget.release(name)
