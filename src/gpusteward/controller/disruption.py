"""Answers agents' asks: a place in the budget, a brief taint, evictions, and the word to go on.

    Queued -> (a driver's image is pulled; taint; pods already bound are admitted) -> Granted
           -> (the agent withdraws; counts are published; untaint; evict) -> Cleared

Places are stored as grants in the GPUNodes, from which a new leader takes them over.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace
from prometheus_client import Counter

from gpusteward.api import names
from gpusteward.api.change import MAX_WAITS, DisruptionGrant, DisruptionRequest, Stage
from gpusteward.api.health import StrandedPod
from gpusteward.api.meta import clip, timestamp
from gpusteward.api.policy import Disruption, seconds
from gpusteward.controller import gpu_pods
from gpusteward.controller.budget import Budget
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.events import Event, tell
from gpusteward.controller.eviction import TERMINATING, evict_pod, force_pod, gpu_pods_on
from gpusteward.controller.gpu_pods import GpuPod
from gpusteward.controller.node_status import counts_differ
from gpusteward.kube.api import Api

# A kubelet admits a pod within moments. One that takes longer must not keep its node tainted.
_ADMISSION_PATIENCE = 10.0
ADMISSION_POLL, POD_POLL = 0.2, 2.0
_WORK_POLL = 15.0  # a job may run for days, and the agent reports its end
# A node that has lost its place serves for this long before it queues again.
_LONGEST_REST = 300

CHANGES = Counter(
    "gpusteward_changes",
    "Places in the budget that were granted, that ended, or that a blocked node has given up.",
    ("event",),
    registry=None,
)
# Made at zero, or else `increase` would miss the first of each.
_GRANTED, _ENDED, _GIVEN_UP = map(CHANGES.labels, ("granted", "ended", "given_up"))


@dataclass(frozen=True)
class Answer:
    grant: DisruptionGrant | None = None
    taint: bool = False
    look_again_in: float | None = None


@dataclass(frozen=True)
class Hold:
    """Why an ask that has not begun is not granted yet."""

    awaits: str
    keeps_place: bool = False  # it takes its place first, and waits there


@dataclass
class _Visit:
    """What is known about one ask, beyond its grant."""

    id: str
    tainted_at: float | None = None
    # The kubelet names holders without their UIDs, and a successor can have the same name.
    uids: dict[str, str] = field(default_factory=dict)
    keeps_taint: bool = False  # or the successors of its pods would come back


class DisruptionCoordinator:
    def __init__(self, api: Api, wake: Callable[[str], None]) -> None:
        self.budget = Budget(wake)
        self._api = api
        self._visits: dict[str, _Visit] = {}
        self._granted: set[str] = set()  # as written, which the cache may not show yet

    def inherit(self, gpu_nodes: Mapping[str, GPUNodeRecord]) -> None:
        grants = {name: each.spec.grant for name, each in gpu_nodes.items() if each.spec.grant}
        for name, grant in sorted(grants.items(), key=lambda item: item[1].since):
            if grant.stage == "Queued":
                report = gpu_nodes[name].status
                self.budget.enqueue(name, repair=bool(report and report.ask and report.ask.repair))
            else:
                self.budget.seat(name)
                self._granted.add(name)

    def stored(self, name: str, grant: DisruptionGrant | None) -> None:
        """Note what a node's GPUNode now holds. A place is free only once no grant claims it."""
        if grant and grant.stage != "Queued":
            if name not in self._granted:
                _GRANTED.inc()
            self._granted.add(name)
        elif name in self._granted:
            self.forget(name, given_up=grant is not None)

    def forget(self, name: str, *, given_up: bool = False) -> None:
        if name in self._granted:
            (_GIVEN_UP if given_up else _ENDED).inc()
        self._granted.discard(name)
        self._leave(name)

    def _leave(self, name: str) -> None:
        if name not in self._granted:
            self._visits.pop(name, None)
            self.budget.release(name)

    async def answer(
        self,
        node: NodeRecord,
        gpu_node: GPUNodeRecord | None,
        rules: Disruption | None,
        *,
        agent_ready: bool,
        superseded: bool = False,
        hold: Hold | None = None,
    ) -> Answer:
        """`superseded` says that the request is about to change, and the ask may with it."""
        report, grant = (gpu_node.status, gpu_node.spec.grant) if gpu_node else (None, None)
        if gpu_node is None or report is None or report.ask is None:
            if grant is None or grant.stage == "Queued":
                self._leave(node.name)
            return Answer()
        ask = report.ask
        live = agent_ready and report.boot_id == node.boot_id
        hold = None if ask.begun else hold
        if grant and grant.stage != "Queued":
            self.budget.seat(node.name)
            waiting = grant.blocked_by == "Work" or (grant.blocked_by and not ask.repair)
            self.budget.lend(node.name, waiting=bool(waiting))
            if (grant.id, grant.stage) == (ask.id, "Cleared"):
                return Answer(grant)
            if not ask.begun and (lapsed := await self._lapse(node, ask, grant, rules)):
                return lapsed
            keeps_taint = self._visit(node.name, ask).keeps_taint
            if rules is None or not live:
                return Answer(grant, keeps_taint, POD_POLL)
            if grant.id == ask.id:
                # An evicted pod's successor must find the smaller counts on the Node.
                shrinking = (each for each in report.resources if each.name in ask.resources)
                shown = ask.withdrawn and not any(counts_differ(node, each) for each in shrinking)
                if superseded or not (shown and gpu_node.is_answered(node)):
                    return Answer(grant, keeps_taint or not shown, POD_POLL)
                healing = gpu_node.spec.healing
                may_force = ask.repair and healing is not None and healing.force_after is not None
                stranded = {pod.pod: pod for pod in report.stranded}
                return await self._empty(
                    node, ask, grant, rules, stranded, hold, may_force=may_force
                )
        return await self._admit(node, ask, grant, rules if live else None, hold)

    async def _lapse(
        self,
        node: NodeRecord,
        ask: DisruptionRequest,
        grant: DisruptionGrant,
        rules: Disruption | None,
    ) -> Answer | None:
        if rules is None:
            return Answer(_grant(ask, "Queued", timestamp()))
        # Were the GPUs offered again, the next job would take them, and so on for ever.
        awaits_work = grant.blocked_by == "Work" and node.ready == "True"
        if awaits_work or _age(grant.since) < seconds(rules.timeout):
            return None
        rest = min(seconds(rules.timeout), _LONGEST_REST)
        blocked_by = "; and for ".join(grant.waiting_for) or "the agent to see the GPUs free"
        message = (
            f"its next turn; it gave up its place after {rules.timeout}, waiting for {blocked_by}"
        )
        event = Event(True, "GPUChangeTimedOut", f"to {ask.cause}, the node waits for {message}")
        await tell(self._api, node, [event])
        return Answer(_grant(ask, "Queued", timestamp(later_by=rest), [message]))

    async def _admit(
        self,
        node: NodeRecord,
        ask: DisruptionRequest,
        grant: DisruptionGrant | None,
        rules: Disruption | None,
        hold: Hold | None,
    ) -> Answer:
        since = grant.since if grant else timestamp()
        if grant and grant.stage == "Queued" and (rest := -_age(since)) > 0:
            self._leave(node.name)
            return Answer(_grant(ask, "Queued", since, grant.waiting_for), look_again_in=rest)
        if rules is None:
            self._leave(node.name)
            return Answer(_grant(ask, "Queued", since, ["a GPUPolicy, and a ready agent"]))
        if hold and not hold.keeps_place:
            self._leave(node.name)
            return Answer(_grant(ask, "Queued", since, [hold.awaits]))
        if not self.budget.admit(node.name, repair=ask.repair):
            wait = f"a place in the budget (disruption.maxUnavailable is {rules.max_unavailable})"
            return Answer(_grant(ask, "Queued", since, [wait]))
        self.budget.lend(node.name, waiting=hold is not None)
        if hold:
            return Answer(_grant(ask, "Queued", since, [hold.awaits]))

        if not node.has_taint(names.CHANGING_TAINT):
            return Answer(grant, taint=True)
        visit = self._visit(node.name, ask)
        visit.tainted_at = visit.tainted_at or time.monotonic()
        arriving = any(not pod.admitted for pod in await gpu_pods_on(self._api, node.name))
        if arriving and time.monotonic() - visit.tainted_at < _ADMISSION_PATIENCE:
            return Answer(grant, taint=True, look_again_in=ADMISSION_POLL)
        return Answer(_grant(ask, "Granted", timestamp()), taint=True)

    async def _empty(
        self,
        node: NodeRecord,
        ask: DisruptionRequest,
        grant: DisruptionGrant,
        rules: Disruption,
        stranded: Mapping[str, StrandedPod],
        hold: Hold | None,
        *,
        may_force: bool,
    ) -> Answer:
        """Evict or await the ask's pods. `stranded` has those whose GPU has failed, by name."""

        def can_work(pod: GpuPod) -> bool:
            failed = stranded.get(pod.key)
            return not (failed and (pod.refused or (failed.dead and rules.dead_gpus == "Evict")))

        visit, waits = self._visit(node.name, ask), [hold.awaits] if hold else []
        here = await gpu_pods_on(self._api, node.name)
        visit.uids = {pod.key: pod.uid for pod in here if pod.key in ask.pods} | visit.uids
        # The scheduler has a claim for a moment longer than the agent does.
        going = [
            pod
            for pod in here
            if visit.uids.get(pod.key) == pod.uid
            if pod.key in ask.pods or (pod.shares_claims and pod.ending)
        ]
        taint = visit.keeps_taint = _would_return(going, rules) or (visit.keeps_taint and not going)
        if taint and not node.has_taint(names.CHANGING_TAINT):
            return Answer(grant, taint=True, look_again_in=ADMISSION_POLL)
        staying = []
        for pod in here:
            if pod in going:
                if may_force and pod.key in ask.stranded and not pod.static:
                    why = await force_pod(self._api, node, pod, f"to {ask.cause}")
                elif not (why := gpu_pods.protection(pod, rules, can_work=can_work(pod))):
                    why = await evict_pod(self._api, node, pod, f"to {ask.cause}")
                waits.append(f"pod {pod.key} to end ({why})")
                staying += [pod] * (why != TERMINATING)
            elif pod.admitted and pod.initialising_on & set(ask.resources):
                waits.append(f"pod {pod.key} to start (its init containers may have the GPUs)")
        work = [pod for pod in staying if can_work(pod) and gpu_pods.is_work(pod, rules)]
        # The timeout starts anew once the work is done.
        since = timestamp() if grant.blocked_by == "Work" and not work else grant.since
        if not waits and ask.idle:
            return Answer(_grant(ask, "Cleared", since))
        waiting = _grant(ask, "Granted", since, waits)
        waiting = replace(waiting, blocked_by="Work" if work else "Pods" if staying else None)
        only_work = len(work) == len(waits) > 0 and all(gpu_pods.protection(p, rules) for p in work)
        return Answer(waiting, taint, _WORK_POLL if only_work else POD_POLL)

    def _visit(self, name: str, ask: DisruptionRequest) -> _Visit:
        if name not in self._visits or self._visits[name].id != ask.id:
            self._visits[name] = _Visit(ask.id)
        return self._visits[name]


def _would_return(going: Iterable[GpuPod], rules: Disruption) -> bool:
    """A shared claim draws new pods to its devices, listed or not, until its last pod is gone."""
    return any(
        pod.shares_claims and (pod.ending or not gpu_pods.protection(pod, rules)) for pod in going
    )


def _grant(
    ask: DisruptionRequest, stage: Stage, since: str, waits: Iterable[str] = ()
) -> DisruptionGrant:
    return DisruptionGrant(ask.id, stage, since, tuple(map(clip, waits))[:MAX_WAITS])


def _age(since: str) -> float:
    return time.time() - datetime.fromisoformat(since).timestamp()
