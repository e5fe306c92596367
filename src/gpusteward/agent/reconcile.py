"""Decides one pass of the agent, from the spec and the observed node. No I/O.

Nothing here records progress. Each pass plans afresh from what it observes, so recovery from a
crash is the ordinary path, and a dry run is only a Decision that nobody carries out.
"""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from gpusteward.agent import disruption, inventory, steps
from gpusteward.agent.checkpoint import Checkpoint, DisruptionState, Request
from gpusteward.agent.devices import allocatable
from gpusteward.agent.devices.allocatable import PluginDecision
from gpusteward.agent.devices.files import File
from gpusteward.agent.dra import decision as dra_decision
from gpusteward.agent.dra.decision import DraDecision
from gpusteward.agent.health import probes, remediation
from gpusteward.agent.health.decision import Health, update_health
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import Observed, Probe, ProcessScan
from gpusteward.agent.plan import observe_only, pause, postpone
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.repairs import with_repairs
from gpusteward.agent.plan.rollback import plan_with_rollback
from gpusteward.agent.state import AgentState
from gpusteward.agent.status.gpus import gpu_statuses
from gpusteward.agent.status.node import node_status, pass_warnings
from gpusteward.agent.status.progress import PassResult
from gpusteward.api.conditions import REBOOTING
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import NodeSpec, NodeStatus
from gpusteward.api.steps import Step
from gpusteward.retry import Retry, RetryPolicy

POLL_INTERVAL = 2.0
_CHANGING_POLL_INTERVAL = 0.5  # a pod that ends, or a driver that loads, sends no event
_FIRST_CONFIRMATION_POLL = 0.02  # nor does a kubelet that has taken a list
RESYNC_PERIOD = 30.0  # the longest time between two passes
_LONG_WAITS = ("Paused", "Queued", "HeldByProcess", REBOOTING)


@dataclass(frozen=True)
class Decision:
    """All that one pass does. The loop carries it out in this order."""

    spec: NodeSpec  # the one in force, which on a paused node lacks some edits
    health: Health  # the node's GPUs and their verdicts
    plan: Plan
    vendor_dra: Collection[str]  # the vendors whose GPUs are left to their own DRA driver
    probes: Sequence[Probe]  # all that should be running
    awaited: Set[str]  # the devices whose probes a new pod waits for
    halt: bool  # the steps under way are to stop
    files: Sequence[File]  # the CDI specs and links that differ from those on disk
    scan: ProcessScan | None  # a search for processes that the next steps depend on
    plugin: PluginDecision  # these two are published once the files are written
    dra: DraDecision  # its replies wait for the checkpoint too
    state: AgentState
    steps: Sequence[Step]  # they start only once the checkpoint is saved
    status: NodeStatus
    requeue_after: float
    idle_for: float  # for so long, a poll that shows no change may stand in for a pass


def reconcile(spec: NodeSpec, observed: Observed, state: AgentState) -> Decision:
    """Decide what the node does now."""
    spec, paused_edit = pause.in_force(spec, state.checkpoint.request)
    state = steps.record_results(state, observed.step_results)
    last = state.checkpoint

    # What each GPU serves as now, and the steps from there to the spec (plan/planner.py).
    node, plan, applied = plan_with_rollback(spec, observed, last.applied)
    if spec.observe_only:
        node, applied = observe_only.as_found(observed.node, plan, last.applied), last.applied

    # Each device's verdict, and the repairs that are due.
    health = update_health(node, plan, spec, observed, state)
    node, records = health.node, health.effective
    vendor_dra = {} if spec.observe_only else observed.vendor_dra
    plan = _with_repairs(plan, health, spec, observed, last.disruption, vendor_dra)

    # The GPUs that the plan takes out of service, and what is offered of the others.
    change = disruption.withdraw(
        last.disruption, node, plan, spec, observed, records, applied.monitor_devices
    )
    plugin = allocatable.decide(node, records, spec, observed, change, last.listed)
    dra = dra_decision.decide(node, records, plan, spec, observed, change, state.claims)
    due_probes, awaited = probes.schedule(
        node, records, spec, observed, change, repairing=plan.repair, claims_await=dra.to_prove
    )

    # The steps that may start. An attempt counts only if it can be saved first.
    confirmed = plugin.confirmed and dra.confirmed
    before = steps.Advance(applied, change, state.retries, state.progress)
    advance = steps.advance(before, health, plan, spec, observed, dra.steps, confirmed=confirmed)
    progress = replace(advance.progress, wait=advance.progress.wait or paused_edit)
    if observed.save_error and advance.on_host:
        progress = replace(progress, failure=f"no change is made unrecorded: {observed.save_error}")
    else:
        counted = remediation.count_attempts(health.remediation, node, advance.started, observed)
        health = replace(health, remediation=counted)

    # The change is over once its GPUs work, and are on offer.
    gpus = gpu_statuses(health, plugin, spec, observed)
    left_to_vendor = postpone.left_to_vendor(node, vendor_dra)
    change, to_verify = disruption.to_verify(advance.disruption, node, health.remediation)
    changed = [gpu for gpu in gpus if gpu.address in to_verify - left_to_vendor.keys()]
    is_waiting = progress.wait and not plan.steps
    if confirmed and not is_waiting and disruption.is_verified(change, node, plan, changed):
        change = disruption.finish(change)

    checkpoint = Checkpoint(
        request=Request(observed.uid, observed.generation, spec),
        identities=inventory.identities_of(node),
        records=health.records,
        faults=health.faults,
        applied=advance.applied,
        disruption=change,
        listed=frozenset() if spec.observe_only else plugin.listed,
        remediation=health.remediation,
        dra=observed.dra.support,
        claims=dra.prepared,
        unstarted=frozenset() if spec.observe_only else observed.allocations.unstarted,
    )
    result = PassResult(
        spec, observed, node, records, gpus, plan, progress, plugin, dra, left_to_vendor
    )
    warnings = pass_warnings(result, health, to_verify & change.changed)
    status = node_status(result, checkpoint, warnings)
    unconfirmed = Retry() if plugin.confirmed else state.unconfirmed.failed(observed.now.monotonic)
    state = AgentState(
        checkpoint, advance.retries, advance.progress, health.timers, dra.progress, unconfirmed
    )
    return Decision(
        spec=spec,
        health=health,
        plan=plan,
        vendor_dra=vendor_dra,
        probes=due_probes,
        awaited=awaited,
        halt=spec.is_read_only
        or any(s.vendor in observed.vendor_dra for s in observed.running_steps),
        files=_files_to_write(node, dra, spec, observed),
        scan=advance.scan,
        plugin=plugin,
        dra=dra,
        state=state,
        steps=() if observed.save_error else advance.on_host,
        status=status,
        requeue_after=_requeue_after(state),
        idle_for=0.0 if warnings else _idle_for(status, state, spec),
    )


def _with_repairs(
    plan: Plan,
    health: Health,
    spec: NodeSpec,
    observed: Observed,
    change: DisruptionState,
    vendor_dra: Mapping[str, str],
) -> Plan:
    """Add the repairs that are due, and postpone what must wait for a vendor's DRA driver to go."""
    if health.remediation.is_rebooting:  # it cannot be called off
        vendor_dra = {}
    node, request = health.node.without_vendors(vendor_dra), change.request
    due = remediation.due_repairs(health.remediation, node, plan, spec.healing, observed.now.wall)
    change_begun = request is not None and request.begun and not request.repair
    repairing = with_repairs(plan, node, due, change_begun=change_begun)
    return postpone.postpone_steps(repairing, plan, vendor_dra)


def _files_to_write(
    node: NodeState, dra: DraDecision, spec: NodeSpec, observed: Observed
) -> list[File]:
    injector, on_disk = observed.injector, observed.files
    if injector is None or spec.observe_only:
        return []
    wanted = injector.files(node, on_disk, observed.runtime)
    if node.labels is not None:  # or the agent has only just started
        wanted += injector.claim_files(dra.devices.values(), on_disk, observed.runtime)
    return [file for file in wanted if file not in on_disk]


def _requeue_after(state: AgentState) -> float:
    wait, interval = state.progress.wait, POLL_INTERVAL
    if wait and wait.reason not in _LONG_WAITS:
        interval = min(interval, _CHANGING_POLL_INTERVAL)
    return (
        RetryPolicy(_FIRST_CONFIRMATION_POLL, interval).delay(state.unconfirmed.failures)
        or interval
    )


def _idle_for(status: NodeStatus, state: AgentState, spec: NodeSpec) -> float:
    """Return how long the node may go without a pass: 0 if anything is awaited or counted down."""
    unwell = any(gpu.repairs or (gpu.mode and not gpu.usable) for gpu in status.gpus)
    retrying = any(record.consecutive_failures for record in state.checkpoint.records.values())
    removing = state.claims.released and not spec.observe_only
    if (
        status.state != "success"
        or status.ask
        or unwell
        or retrying
        or removing
        or state.unconfirmed.failures
    ):
        return 0.0
    return min(RESYNC_PERIOD, parse_duration(spec.probe_interval) / 4)
