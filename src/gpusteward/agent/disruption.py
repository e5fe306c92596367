"""The state machine that takes GPUs out of service for a change or a repair. No I/O.

The agent asks with a DisruptionRequest in its status, and the controller answers with a
DisruptionGrant in the spec. The phase is derived in every pass, and is never stored.

| Phase       | `Settled` reason        | The node waits for                      | Next        |
|-------------|-------------------------|-----------------------------------------|-------------|
| IDLE        |                         | a plan with steps                       | QUEUED      |
| QUEUED      | Queued                  | a slot in the disruption budget         | WITHDRAWING |
| WITHDRAWING | Withdrawing             | the kubelet to stop handing out the GPUs| DRAINING    |
| DRAINING    | Emptying, HeldByProcess | pods and processes to end, and Cleared  | APPLYING    |
| APPLYING    | Changing, Repairing,    | its steps, and the operands that they   | VERIFYING   |
|             | AwaitingOperands        | start or stop                           |             |
| VERIFYING   | Proving, Offering       | the changed GPUs to pass and be offered | IDLE        |

GPUs that no pod has or could get need no slot, and skip QUEUED. A plan that disrupts nothing is
APPLYING at once. A plan that comes to disrupt more than was granted goes back to QUEUED, and a
pause ends the request in any phase.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from gpusteward.agent.checkpoint import DisruptionState, Records, current_record
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.replicas import held_on, offered_replicas, replicas_among
from gpusteward.agent.health.state import RemediationState
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import Observed, ProcessScan
from gpusteward.agent.plan.planner import Plan, needing_idle_gpus
from gpusteward.agent.state import Reason
from gpusteward.agent.status.gpus import is_as_asked
from gpusteward.api.actions import Trait
from gpusteward.api.labels import PAUSED_LABEL
from gpusteward.api.meta import clip
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.steps import DisruptionGrant, DisruptionRequest, Step
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons

_AWAITED = {
    "StopOperands": "the pod of operand {} to end",
    "StopDriver": "the pod of operand {} to end",
    "StartDriver": "operand {} to load its driver (see its pod's events and log)",
    "AwaitDaemon": "operand {} (see its pod's events and log), to {}",
    "StartOperands": "the controller to deploy operand {}",
}


class Phase(Enum):
    """The states of the table above."""

    IDLE = auto()
    QUEUED = auto()
    WITHDRAWING = auto()
    DRAINING = auto()
    APPLYING = auto()
    VERIFYING = auto()


@dataclass(frozen=True)
class Occupancy:
    """Who has, or could get, the GPUs that a plan disrupts."""

    withdrawn: bool = True  # no further pod can get them
    pods: Sequence[str] = ()
    scan: ProcessScan | None = None  # how to find the processes, once no pod is left
    # The address of the GPU that each process has open. None if they have not been looked for.
    processes: Mapping[str, str] | None = field(default_factory=dict)


def phase_of(
    plan: Plan, state: DisruptionState, occupancy: Occupancy, grant: DisruptionGrant | None
) -> Phase:
    """Return the phase that the node is in."""
    due = plan.due
    if not due:
        return Phase.VERIFYING if state.request else Phase.IDLE
    if not plan.disrupted or due[0].action == "MendNodes":  # which harms no running workload
        return Phase.APPLYING
    if state.withdrawn != plan.disrupted:
        return Phase.QUEUED
    if not occupancy.withdrawn:
        return Phase.WITHDRAWING
    if occupancy.pods:
        return Phase.DRAINING
    if due[0].has(Trait.STOPS_CLIENTS):  # the processes that are left may be theirs
        return Phase.APPLYING
    uncleared = grant is not None and _is_granted(state.request, grant) and grant.stage != "Cleared"
    is_open = occupancy.processes is None or bool(occupancy.processes)
    return Phase.DRAINING if is_open or uncleared else Phase.APPLYING


# IDLE to QUEUED to WITHDRAWING


def withdraw(
    state: DisruptionState,
    node: NodeState,
    plan: Plan,
    spec: NodeSpec,
    observed: Observed,
    records: Records,
    monitor_devices: Mapping[str, str],
) -> DisruptionState:
    """Decide which GPUs are kept from new pods now, and whether that needs a request."""
    if spec.is_read_only and not observed.running_steps:
        return replace(state, request=None, withdrawn=frozenset())
    if spec.is_read_only or not observed.is_current:
        return state
    request, keeps = state.request, plan.keeps
    if plan.resets_first and request and not (request.repair or request.begun):
        state = replace(state, request=None)
    elif state.resets_first and plan.disrupted and not plan.resets_first:
        state = finish(state)  # the change that waited must not go on in a repair's slot
    # Of these, less is to be kept than has been so far, so they must be drained afresh.
    narrowed = {
        gpu.address
        for gpu in node.at(state.withdrawn)
        if any(keeps.get(device.id, 0) < state.keeps.get(device.id, 0) for device in gpu.devices)
    }
    ids_in_the_way = _ids_in_the_way(node, plan, observed.allocations, monitor_devices)
    held = {address for address, ids in ids_in_the_way.items() if ids}
    if any(step.action == "Reboot" for step in plan.steps):
        held = set(plan.disrupted)  # it disturbs far more than GPUs, so it always asks
    offered = {
        gpu.address for gpu in node.at(plan.disrupted) if _loses_capacity(gpu, records, keeps)
    }
    state = _with_request(state, plan, spec.grant, observed.random_id, held, offered, narrowed)
    return replace(state, keeps=keeps)


def _with_request(
    state: DisruptionState,
    plan: Plan,
    grant: DisruptionGrant | None,
    new_id: str,
    held: Set[str],
    offered: Set[str],
    narrowed: Set[str],
) -> DisruptionState:
    """Withdraw the plan's GPUs if a grant covers those in use, or else ask for one."""
    request, disrupted, gpus = state.request, plan.disrupted, tuple(sorted(plan.disrupted))
    begun, granted = request is not None and request.begun, _is_granted(request, grant)
    withdrawn = (state.withdrawn & disrupted) - narrowed
    if request and not begun and (grant is None or grant.stage == "Queued"):
        withdrawn = frozenset()
    in_use = disrupted & (held | (offered - withdrawn))
    # A grant covers the GPUs that were drained for it, and no others.
    covered = request is not None and granted and in_use <= set(request.gpus) - narrowed
    if covered or not in_use:  # the latter needs no grant, as nobody would notice
        stands = begun or (covered and disrupted)
        request = replace(request, gpus=gpus) if request and stands else None
        return replace(state, request=request, withdrawn=disrupted)
    # While the spec is refused, pods are evicted only for repairs and drains.
    for_upkeep = plan.repair or any(step.has(Trait.KEEPS_LAYOUT) for step in plan.steps)
    if plan.refusal and not (for_upkeep or begun):
        return replace(state, request=None, withdrawn=frozenset())
    id = request.id if request and not granted else new_id
    request = DisruptionRequest(id, "", gpus, begun=begun, repair=bool(request and request.repair))
    return replace(state, request=request, withdrawn=withdrawn)


def _is_granted(request: DisruptionRequest | None, grant: DisruptionGrant | None) -> bool:
    return bool(request and grant and grant.id == request.id and grant.stage != "Queued")


def _loses_capacity(gpu: Gpu, records: Records, keeps: Mapping[str, int]) -> bool:
    """Whether the plan takes away a device or a replica that has passed, and so is on offer."""
    passed = {
        target.key
        for target in gpu.probe_targets
        if (record := current_record(target, records)) and record.verdict.passed
    }
    if gpu.config.on_demand and gpu.probe_targets:  # it is on offer even without a device
        return gpu.probe_targets[0].key in passed
    going = (replica for replica in offered_replicas(gpu) if not replica.is_kept(keeps))
    return any(device.id in passed for replica in going for device in replica.devices)


# WITHDRAWING to DRAINING to APPLYING


def occupancy_of(
    state: DisruptionState,
    node: NodeState,
    plan: Plan,
    observed: Observed,
    monitor_devices: Mapping[str, str],
    *,
    confirmed: bool,
) -> Occupancy:
    """Say who is on the plan's GPUs. `confirmed`: the kubelet and the API server are up to date."""
    if not plan.disrupted:
        return Occupancy()
    allocations, request, keeps = observed.allocations, state.request, plan.keeps
    held = set().union(*_ids_in_the_way(node, plan, allocations, monitor_devices).values())
    listed = allocations.kubelet.listed
    still_listed = any(
        _monitors_of(gpu, monitor_devices) & listed
        or not all(replica.is_kept(keeps) for replica in replicas_among(gpu, listed))
        for gpu in node.at(plan.disrupted)
    )
    being_admitted = held - allocations.holders.keys()
    # The controller publishes the smaller counts on this word, so they must be confirmed.
    published = confirmed or request is None or request.withdrawn
    withdrawn = state.withdrawn == plan.disrupted and published
    withdrawn = withdrawn and not (allocations.kubelet.error or still_listed or being_admitted)
    pods, steps = allocations.pods_of(held), needing_idle_gpus(plan.steps)
    if not withdrawn or pods or any(step.vendor in observed.discovering for step in steps):
        return Occupancy(withdrawn, pods, processes=None)
    if not plan.written:
        return Occupancy()
    leaving = frozenset(operand for step in steps for operand in step.operands)
    scan = ProcessScan(plan.written, leaving, frozenset(id for step in steps for id in step.keeps))
    return Occupancy(scan=scan, processes=observed.processes if observed.scan == scan else None)


def describe_request(
    state: DisruptionState,
    node: NodeState,
    plan: Plan,
    grant: DisruptionGrant | None,
    occupancy: Occupancy,
    long_dead_pods: Collection[str],
) -> DisruptionState:
    """Tell the controller what the request is for, whom to evict, and how far the drain is."""
    if (request := state.request) is None:
        return state
    shrinking = {
        gpu.resource(device)
        for gpu in node.at(request.gpus)
        for device in gpu.devices
        if state.keeps.get(device.id, 0) < gpu.share(device).replicas
    }
    cause = "; ".join(step.text for step in plan.steps if step.disruptive)
    withdrawn = _is_granted(request, grant) and occupancy.withdrawn
    clients_run = any(step.has(Trait.STOPS_CLIENTS) for step in plan.steps)
    request = replace(
        request,
        cause=request.cause if request.begun and request.cause else clip(cause),
        resources=tuple(sorted(shrinking)),
        pods=tuple(occupancy.pods),
        withdrawn=withdrawn,
        idle=withdrawn and occupancy.processes == {} and not (occupancy.pods or clients_run),
        repair=request.repair if request.begun else plan.repair,
        stranded=tuple(pod for pod in occupancy.pods if pod in long_dead_pods),
    )
    return replace(state, request=request)


def runnable_steps(
    state: DisruptionState, plan: Plan, spec: NodeSpec, occupancy: Occupancy
) -> tuple[list[Step], Reason | None]:
    """Return the steps that the phase allows, and what the node waits for, if anything is left."""
    due, request, grant = plan.due, state.request, spec.grant
    if due and spec.paused:
        return [], _waiting("Paused", [f"the label {PAUSED_LABEL} to be removed"], due)
    goal = [step for step in plan.steps if step.disruptive]
    blockers = grant.waiting_for if grant and request and grant.id == request.id else ()
    match phase_of(plan, state, occupancy, grant):
        case Phase.IDLE | Phase.VERIFYING:
            return [], None
        case Phase.QUEUED:
            return [], _waiting("Queued", blockers or ["the controller to grant the change"], goal)
        case Phase.WITHDRAWING:
            return [], _waiting("Withdrawing", ["the kubelet to stop handing the GPUs out"], goal)
        case Phase.DRAINING if occupancy.pods:
            pods = [f"pod {pod} to end" for pod in occupancy.pods]
            return [], _waiting("Emptying", blockers or pods, goal)
        case Phase.DRAINING if occupancy.processes is None:
            return [], _waiting("Emptying", ["the agent's own checks to end"], goal)
        case Phase.DRAINING if occupancy.processes:
            # Where no grant is needed, as after a reboot, a process holds up only its own GPU.
            busy = set(occupancy.processes.values())
            free = [step for step in due if step.has(Trait.PER_GPU) and busy.isdisjoint(step.gpus)]
            return [] if request else free, _waiting("HeldByProcess", occupancy.processes, goal)
        case Phase.DRAINING:
            return [], _waiting(
                "Emptying", blockers or ["the controller to see the GPUs free"], goal
            )
        case Phase.APPLYING:
            return due, _applying(due, plan)


def _applying(due: Sequence[Step], plan: Plan) -> Reason:
    if all(step.operands for step in due):
        starting = {name for step in due if step.action == "StartDriver" for name in step.operands}
        stalled = any(build.stalled for build in plan.inputs.builds if build.operand in starting)
        awaited = "; and for ".join(_awaited_operands(step, plan) for step in due)
        return Reason(reasons.STALLED if stalled else "AwaitingOperands", f"waiting for {awaited}")
    reason = "Repairing" if plan.repair or due[0].action == "MendNodes" else "Changing"
    return Reason(reason, f"working to {'; '.join(step.text for step in due)}")


def _awaited_operands(step: Step, plan: Plan) -> str:
    operands, needs = ", ".join(step.operands), plan.inputs.driver(step.vendor).awaits
    stalls = (build.stalled for build in plan.inputs.builds if build.operand in step.operands)
    if step.action == "StartDriver" and (
        cause := next(filter(None, stalls), needs and f"it needs {needs}")
    ):
        return f"operand {operands} to load its driver ({cause})"
    return _AWAITED[step.action].format(operands, step.text)


def _waiting(reason: str, things: Iterable[str], goal: Sequence[Step]) -> Reason:
    more = " and more" if len(goal) > 1 else ""
    return Reason(reason, f"waiting for {'; and for '.join(things)}, to {goal[0].text}{more}")


def _ids_in_the_way(
    node: NodeState, plan: Plan, allocations: Allocations, monitor_devices: Mapping[str, str]
) -> dict[str, set[str]]:
    """Return, for each GPU that the plan disrupts, the held ids that it must be drained of."""
    keeps, written, held = plan.keeps, plan.written, allocations.held
    return {
        gpu.address: held_on(node, gpu, held, keeps)
        | (_monitors_of(gpu, monitor_devices) & held.keys() if gpu.address in written else set())
        for gpu in node.at(plan.disrupted)
    }


def _monitors_of(gpu: Gpu, monitor_devices: Mapping[str, str]) -> set[str]:
    return {id for id, vendor in monitor_devices.items() if vendor == gpu.vendor.name}


# APPLYING to VERIFYING to IDLE


def having_started(state: DisruptionState, plan: Plan, steps: Sequence[Step]) -> DisruptionState:
    """Note which GPUs these steps change. From the first one on, the request has begun."""
    if (request := state.request) is None:
        return replace(state, changed=frozenset(), resets_first=False)
    changing = {address for step in steps if step.disruptive for address in step.gpus}
    if not changing:
        return state
    return replace(
        state,
        request=replace(request, begun=True),
        changed=state.changed | changing,
        resets_first=state.resets_first if request.begun else plan.resets_first,
    )


def to_verify(
    state: DisruptionState, node: NodeState, remediation: RemediationState
) -> tuple[DisruptionState, frozenset[str]]:
    """Return the changed GPUs that must work. One that was out before the change need not."""
    quarantined = frozenset(gpu.address for gpu in node.gpus if remediation.of(gpu).quarantine)
    if not (state.request and state.request.begun):
        state = replace(state, quarantined_before=quarantined if state.request else frozenset())
    return state, state.changed - (state.quarantined_before & quarantined) - remediation.drained


def is_verified(
    state: DisruptionState, node: NodeState, plan: Plan, gpus: Sequence[GPUStatus]
) -> bool:
    """Whether the change is complete, and has left one of these GPUs usable.

    One that has left none keeps its slot, so that it spreads no further. A failed repair does not:
    its GPUs were dead before, and other nodes need the slot.
    """
    if state.request is None or node.stale:
        return False
    if any(s.disruptive or not s.gpus or state.changed.intersection(s.gpus) for s in plan.steps):
        return False
    driverless = {driver.vendor for driver in node.drivers if not driver.ready}
    serving = [
        gpu
        for gpu in gpus
        if gpu.mode and not gpu.pci.lost
        if is_vfio(gpu.driver) or gpu.vendor not in driverless  # which is what was asked for
    ]
    works = state.request.repair or any(is_as_asked(gpu, plan) for gpu in serving)
    return not serving or (works and all(gpu.verdict for gpu in serving))


def finish(state: DisruptionState) -> DisruptionState:
    """End the request, which releases the node's slot in the disruption budget."""
    return replace(state, request=None, changed=frozenset(), resets_first=False)
