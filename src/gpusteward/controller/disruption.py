"""Answers an agent's request to disrupt GPUs with a grant, and decides which pods go. No I/O.

The agent writes a DisruptionRequest to `status.ask`, and the controller a DisruptionGrant to
`spec.grant`. A grant is Queued, Granted or Cleared. Unless it is Queued it holds a slot in the
disruption budget, so a new leader finds the budget's state in the GPUNodes.

Each pass derives the phase anew. The first row that fits applies:

    Phase        When                                     The grant becomes
    IDLE         there is no request                      none
    CLEARED      the request has been Cleared             as it is: this is never taken back
    REVOKED      slot held, nothing begun, no policy      Queued
    TIMED_OUT    slot held, nothing begun, timeout over   Queued, from a time in the future
    FROZEN       slot held, no policy or no live agent    as it is
    WITHDRAWING  Granted, the Node shows the old counts   as it is, and the node is tainted
    DRAINING     Granted, the Node shows the new counts   Cleared, once the pods are gone
    BACKING_OFF  Queued, from a time in the future        Queued
    HELD         no policy, no live agent, or a hold      Queued, and outside the budget's queue
    QUEUED       otherwise                                Granted, once the node has a slot, its
                                                          next driver's image and the taint, and
                                                          the kubelet has admitted its bound pods

The taint is brief. It keeps the scheduler from binding a pod to a GPU that is being withdrawn.
`budget.DisruptionCoordinator` gathers the inputs of `grant`, and carries out its decision.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from msgspec import structs

from gpusteward.api.health import StrandedPod
from gpusteward.api.meta import clip, parse_duration, parse_timestamp, timestamp_at
from gpusteward.api.policy import Disruption
from gpusteward.api.steps import MAX_WAITS, DisruptionGrant, DisruptionRequest, GrantStage
from gpusteward.clock import Instant
from gpusteward.controller.events import Event
from gpusteward.controller.gpu_pods import TERMINATING, Eviction, GpuPod, is_work, protection

ADMISSION_POLL_INTERVAL = 0.2
POD_POLL_INTERVAL = 2.0
_WORK_POLL_INTERVAL = 15.0  # a job may run for days, and the agent reports its end
# A kubelet admits a pod within moments. A pod that takes longer must not keep its node tainted.
_ADMISSION_TIMEOUT = 10.0
# How long after its grace period a pod may take to go, before it is deleted at once.
_KILL_TIMEOUT = 10.0
# A node that has timed out serves for at most this long before it queues again.
_MAX_BACK_OFF_PERIOD = 300


class Phase(Enum):
    """The rows of the table above."""

    IDLE = auto()
    CLEARED = auto()
    REVOKED = auto()
    TIMED_OUT = auto()
    FROZEN = auto()
    WITHDRAWING = auto()
    DRAINING = auto()
    BACKING_OFF = auto()
    HELD = auto()
    QUEUED = auto()


class Hold(NamedTuple):
    """What a request that has not begun must wait for, besides a slot and its pods."""

    awaits: str
    takes_slot: bool = False  # it gets its slot first, and waits there


@dataclass(frozen=True)
class NodeFacts:
    """What `grant` must know of a node. With the defaults, nothing on the node is in the way."""

    ready: bool = True  # its Ready condition
    agent_live: bool = True  # its agent is ready, and has reported in this boot
    tainted: bool = True  # it has the taint gpusteward.io/changing
    counts_published: bool = True  # it shows the agent's counts of the request's resources
    # The request answers the present spec, and the spec is not about to change.
    request_is_current: bool = True
    hold: Hold | None = None
    may_force: bool = False  # healing.forceAfter is set
    stranded: Sequence[StrandedPod] = ()  # the pods whose GPU has failed


@dataclass(frozen=True)
class DrainState:
    """What the controller remembers of one request from pass to pass. It is not stored."""

    request_id: str = ""
    tainted_at: float | None = None  # on the monotonic clock
    # The kubelet names holders without their UIDs, and a successor can have the same name.
    pod_uids: Mapping[str, str] = field(default_factory=dict)
    keeps_taint: bool = False  # or the successors of its pods would come back


@dataclass(frozen=True)
class GrantDecision:
    """The grant to store, and what to do besides."""

    grant: DisruptionGrant | None = None
    state: DrainState = field(default_factory=DrainState)  # for the next call
    taint: bool = False
    evictions: tuple[Eviction, ...] = ()
    events: tuple[Event, ...] = ()
    requeue_after: float | None = None


def holds_slot(current: DisruptionGrant | None) -> bool:
    return current is not None and current.stage != "Queued"


def phase(
    request: DisruptionRequest | None,
    current: DisruptionGrant | None,
    rules: Disruption | None,
    node: NodeFacts,
    now: float,
) -> Phase:
    """Return the row of the table that applies. `rules` is None if there is no policy."""
    if request is None:
        return Phase.IDLE
    if current and holds_slot(current):
        if (current.id, current.stage) == (request.id, "Cleared"):
            return Phase.CLEARED
        if rules is None:
            return Phase.FROZEN if request.begun else Phase.REVOKED
        # Were the GPUs offered again, the next job would take them, and so on for ever.
        awaits_work = current.blocked_by == "Work" and node.ready
        overdue = now - parse_timestamp(current.since) >= parse_duration(rules.timeout)
        if overdue and not (request.begun or awaits_work):
            return Phase.TIMED_OUT
        if not node.agent_live:
            return Phase.FROZEN
        if current.id == request.id:
            # An evicted pod's successor must find the smaller counts on the Node.
            withdrawn = request.withdrawn and node.counts_published
            return Phase.DRAINING if withdrawn and node.request_is_current else Phase.WITHDRAWING
    elif current and parse_timestamp(current.since) > now:
        return Phase.BACKING_OFF
    hold = active_hold(request, node)
    if rules is None or not node.agent_live or (hold and not hold.takes_slot):
        return Phase.HELD
    return Phase.QUEUED


def active_hold(request: DisruptionRequest, node: NodeFacts) -> Hold | None:
    """Return the node's hold, unless the change has begun and so must be finished."""
    return None if request.begun else node.hold


def grant(
    request: DisruptionRequest | None,
    current: DisruptionGrant | None,
    rules: Disruption | None,
    *,
    has_slot: bool,
    pods: Sequence[GpuPod],
    now: Instant,
    node: NodeFacts | None = None,
    state: DrainState | None = None,
    refusals: Mapping[str, str] | None = None,
) -> GrantDecision:
    """Decide the next grant for one node's request.

    `has_slot` matters only in the phase QUEUED, and `pods`, the node's GPU pods, also in DRAINING.
    `state` is that of the last decision. The grant assumes that the decision's evictions succeed.
    If some are refused, call again with the same arguments and the `refusals`, by pod.
    """
    if request is None:
        return GrantDecision(state=state or DrainState())
    node = node or NodeFacts()
    if state is None or state.request_id != request.id:
        state = DrainState(request.id)
    since = current.since if current else timestamp_at(now.wall)
    hold = active_hold(request, node)

    match phase(request, current, rules, node, now.wall):
        case Phase.IDLE | Phase.CLEARED:
            return GrantDecision(current, state)
        case Phase.REVOKED:
            return GrantDecision(_grant(request, "Queued", timestamp_at(now.wall)), state)
        case Phase.TIMED_OUT:
            assert current
            assert rules
            return _time_out(request, current, rules, state, now.wall)
        case Phase.FROZEN:
            return GrantDecision(current, state, state.keeps_taint, requeue_after=POD_POLL_INTERVAL)
        case Phase.WITHDRAWING:
            taint = state.keeps_taint or not (request.withdrawn and node.counts_published)
            return GrantDecision(current, state, taint, requeue_after=POD_POLL_INTERVAL)
        case Phase.DRAINING:
            assert current
            assert rules
            return _drain(request, current, rules, node, pods, state, refusals or {}, now.wall)
        case Phase.BACKING_OFF:
            assert current
            queued = _grant(request, "Queued", since, current.waiting_for)
            return GrantDecision(queued, state, requeue_after=parse_timestamp(since) - now.wall)
        case Phase.HELD:
            can_work = rules is not None and node.agent_live
            awaits = hold.awaits if hold and can_work else "a GPUPolicy, and a ready agent"
            return GrantDecision(_grant(request, "Queued", since, [awaits]), state)
        case Phase.QUEUED:
            assert rules
            if not has_slot:
                limit = f"disruption.maxUnavailable is {rules.max_unavailable}"
                awaits = f"a place in the budget ({limit})"
                return GrantDecision(_grant(request, "Queued", since, [awaits]), state)
            if hold:
                return GrantDecision(_grant(request, "Queued", since, [hold.awaits]), state)
            return _taint_and_grant(request, current, node, pods, state, now)


def _taint_and_grant(
    request: DisruptionRequest,
    current: DisruptionGrant | None,
    node: NodeFacts,
    pods: Sequence[GpuPod],
    state: DrainState,
    now: Instant,
) -> GrantDecision:
    """Grant the request once the node is tainted, and no bound pod still awaits admission."""
    if not node.tainted:
        return GrantDecision(current, state, taint=True)
    tainted_at = now.monotonic if state.tainted_at is None else state.tainted_at
    state = replace(state, tainted_at=tainted_at)
    arriving = any(not pod.admitted for pod in pods)
    if arriving and now.monotonic - tainted_at < _ADMISSION_TIMEOUT:
        return GrantDecision(current, state, taint=True, requeue_after=ADMISSION_POLL_INTERVAL)
    return GrantDecision(_grant(request, "Granted", timestamp_at(now.wall)), state, taint=True)


def _time_out(
    request: DisruptionRequest,
    current: DisruptionGrant,
    rules: Disruption,
    state: DrainState,
    now: float,
) -> GrantDecision:
    """Release the slot, and let the node serve for a while before it queues again."""
    blockers = "; and for ".join(current.waiting_for) or "the agent to see the GPUs free"
    message = f"its next turn; it gave up its place after {rules.timeout}, waiting for {blockers}"
    event = Event(True, "GPUChangeTimedOut", f"to {request.cause}, the node waits for {message}")
    since = timestamp_at(now + min(parse_duration(rules.timeout), _MAX_BACK_OFF_PERIOD))
    return GrantDecision(_grant(request, "Queued", since, [message]), state, events=(event,))


def _drain(
    request: DisruptionRequest,
    current: DisruptionGrant,
    rules: Disruption,
    node: NodeFacts,
    pods: Sequence[GpuPod],
    state: DrainState,
    refusals: Mapping[str, str],
    now: float,
) -> GrantDecision:
    """Evict or await the request's pods, and clear the request once they are gone."""
    stranded = {pod.pod: pod for pod in node.stranded}

    def can_work(pod: GpuPod) -> bool:
        failed = stranded.get(pod.key)
        return not (failed and (pod.refused or (failed.dead and rules.dead_gpus == "Evict")))

    uids = {pod.key: pod.uid for pod in pods if pod.key in request.pods} | dict(state.pod_uids)
    # The scheduler has a claim for a moment longer than the agent does.
    leaving = [
        pod
        for pod in pods
        if uids.get(pod.key) == pod.uid
        if pod.key in request.pods or (pod.shares_claims and pod.ending)
    ]
    taint = _successors_would_return(leaving, rules) or (state.keeps_taint and not leaving)
    state = replace(state, pod_uids=uids, keeps_taint=taint)
    if taint and not node.tainted:
        return GrantDecision(current, state, taint=True, requeue_after=ADMISSION_POLL_INTERVAL)

    hold = active_hold(request, node)
    waits, evictions, blocking = [hold.awaits] if hold else [], [], []
    may_force = node.may_force and request.repair
    for pod in pods:
        if pod in leaving:
            force = may_force and pod.key in request.stranded and not pod.static
            protected = "" if force else protection(pod, rules, can_work=can_work(pod))
            if not (protected or _may_still_end(pod, now)):
                evictions.append(Eviction(pod, f"to {request.cause}", force))
            why = protected or refusals.get(pod.key, TERMINATING)
            waits.append(f"pod {pod.key} to end ({why})")
            if why != TERMINATING:
                blocking.append(pod)
        elif pod.admitted and pod.initialising_on & set(request.resources):
            waits.append(f"pod {pod.key} to start (its init containers may have the GPUs)")

    work = [pod for pod in blocking if can_work(pod) and is_work(pod, rules)]
    # The timeout starts anew once the work is done.
    since = timestamp_at(now) if current.blocked_by == "Work" and not work else current.since
    if not waits and request.idle:
        return GrantDecision(_grant(request, "Cleared", since), state)
    waiting = structs.replace(
        _grant(request, "Granted", since, waits),
        blocked_by="Work" if work else "Pods" if blocking else None,
    )
    only_work = len(work) == len(waits) > 0 and all(protection(pod, rules) for pod in work)
    interval = _WORK_POLL_INTERVAL if only_work else POD_POLL_INTERVAL
    return GrantDecision(waiting, state, taint, tuple(evictions), requeue_after=interval)


def _may_still_end(pod: GpuPod, now: float) -> bool:
    """Whether a pod is being deleted, and is not yet well past its grace period."""
    return bool(pod.ending) and now - parse_timestamp(pod.ending) < _KILL_TIMEOUT


def _successors_would_return(leaving: Iterable[GpuPod], rules: Disruption) -> bool:
    """Whether a pod with a shared claim is on its way out.

    Such a claim draws new pods to its devices, listed or not, until its last pod is gone.
    """
    return any(pod.shares_claims and (pod.ending or not protection(pod, rules)) for pod in leaving)


def _grant(
    request: DisruptionRequest, stage: GrantStage, since: str, waits: Iterable[str] = ()
) -> DisruptionGrant:
    return DisruptionGrant(request.id, stage, since, tuple(map(clip, waits))[:MAX_WAITS])
