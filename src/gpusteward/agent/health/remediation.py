"""Updates each GPU's remediation record from its verdict, and chooses the due repairs. No I/O.

`escalation` knows which repairs suit a failure, and `attempts` when the next one is due.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Records, current_record
from gpusteward.agent.health import attempts, reboots
from gpusteward.agent.health.escalation import (
    NEEDING_RESET,
    PROBE_FAULTS,
    REPORTED,
    Escalation,
    allows,
    possible_repairs,
    repair_begun_by,
    suitable_repairs,
)
from gpusteward.agent.health.events import RemediationEditor
from gpusteward.agent.health.overrides import HealthOverrides
from gpusteward.agent.health.state import GpuRemediation, RemediationState, record_key
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.repairs import DueRepairs
from gpusteward.agent.state import RemediationTimers
from gpusteward.api.actions import Trait
from gpusteward.api.health import RepairStatus
from gpusteward.api.meta import clip, parse_duration, timestamp_at
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing
from gpusteward.api.steps import Step
from gpusteward.vendors.check_result import CheckResult


def follow_gpus(state: RemediationState, node: NodeState) -> RemediationState:
    """Keep each record with its GPU. Of a GPU that has left, only a quarantine is kept.

    No GPU counts as gone while some GPU's UUID is unknown, as before its driver has started.
    """
    if node.boot_id != state.boot_id:
        state = reboots.after_boot(state, node.boot_id)
    is_unsure = any(not (gpu.uuid or gpu.function.virtual) for gpu in node.gpus)
    kept = {
        key: record
        for key, record in state.gpus.items()
        if record.quarantine or (is_unsure and ":" not in key)  # only a PCI address has colons
    }
    for gpu in node.gpus:  # its UUID may have become known, or have replaced a partition's
        keys = [k for k in (gpu.former_uuid, record_key(gpu), gpu.address) if k and k in state.gpus]
        kept = {key: record for key, record in kept.items() if key not in keys}
        if records := [state.gpus[key] for key in keys]:
            kept[record_key(gpu)] = max(records, key=lambda record: bool(record.quarantine))
    return replace(state, gpus=kept)


def update(
    state: RemediationState,
    timers: RemediationTimers,
    node: NodeState,
    plan: Plan,
    spec: NodeSpec,
    observed: Observed,
    verdicts: Mapping[str, CheckResult | None],
    overrides: Mapping[str, HealthOverrides],
    blocker: str,
) -> tuple[RemediationState, RemediationTimers]:
    """Move every GPU's record on. `blocker` is what keeps a repair from going ahead."""
    editor, rules, now = RemediationEditor(state, observed), spec.healing, observed.now.wall
    if rules is None:
        return state, timers
    if state.reboot_asked_at is not None:
        if not reboots.is_overdue(state.reboot_asked_at, rules, now):
            return state, timers
        editor.reboot_failed(node.gpus, "the node has not gone down")
    editor.update(pending_reboots=reboots.still_needed(state.pending_reboots, node, plan))

    blocked = (blocker or any(build.stalled for build in spec.builds)) and not spec.paused
    blocked_since = (timers.blocked_since or now) if blocked else None
    stuck = now - (blocked_since or now) >= parse_duration(rules.stall_after)
    verdicts, escalations, holds = dict(verdicts), dict(timers.escalations), _holds(spec, now)
    for gpu in node.gpus:
        record, managed = editor.get(gpu), node.managed_on(gpu)
        if not (gpu.config.mode or verdicts[gpu.address]):  # only its VFs can show that it works
            of_vfs = (verdicts[vf.address] for vf in managed)
            verdicts[gpu.address] = next((v for v in of_vfs if v and v.passed), None)
        action, parent = record.pending_action, overrides.get(gpu.pci.parent)
        if (
            not managed
            or gpu.address in state.drained
            or (parent and parent.for_vfs)  # the failure is its physical function's
            or (action and not allows(rules, action))
            or (attempts.disrupts(action) and record.reason in holds)
        ):
            editor.put(gpu, replace(record, pending_action=None))
        elif attempts.starts_over(record, escalations.get(gpu.address), rules, now):
            editor.clear(gpu, "starts over, after healing.retryAfter")
        elif stuck and blocker and action:
            blocked_since = None
            editor.put(gpu, attempts.attempted(record, now, blocker))
        elif diagnosis := _diagnose(gpu, record, node, plan, spec, verdicts, stuck=stuck):
            verdict, escalation = diagnosis
            escalations[gpu.address], held = escalation, verdict.reason in holds
            editor.put(
                gpu, attempts.after_verdict(record, verdict, escalation, rules, now, held=held)
            )
    return editor.state, dataclasses.replace(
        timers, escalations=escalations, blocked_since=blocked_since
    )


def gpu_verdict(
    gpu: Gpu, overrides: HealthOverrides, records: Records, *, at_once: bool
) -> CheckResult | None:
    """Return the worst verdict of a GPU's devices. None while that is not sure.

    One failed probe may only have met a driver that was going. So unless `at_once`, it takes two.
    """
    if not gpu.probe_targets:  # it is being reconfigured, and this may be why
        problem = gpu.problem
        return overrides.over(problem if problem and problem.reason in NEEDING_RESET else None)
    current = [(target, current_record(target, records)) for target in gpu.probe_targets]
    failed = [
        record.verdict
        for target, record in current
        if record and not record.verdict.passed
        if at_once or target.problem or record.consecutive_failures > 1
    ]
    if failed:
        return min(failed, key=lambda verdict: verdict.result != "Fault")
    passes = [record.verdict for _, record in current if record and record.verdict.passed]
    return passes[0] if len(passes) == len(current) else None


def due_repairs(
    state: RemediationState, node: NodeState, plan: Plan, rules: Healing | None, now: float
) -> DueRepairs:
    """Return what the planner is to add to the plan."""
    if rules is None:
        return DueRepairs({}, state.drained, "")

    def needs_reboot(gpu: Gpu) -> bool:
        pending, record = state.pending_reboots.get(gpu.address), state.of(gpu)
        if state.is_rebooting:
            return pending is not None or bool(record.failure and "Reboot" in record.attempts)
        is_due = pending is not None and reboots.is_due(pending, rules, now)
        return is_due and gpu.address in plan.touched

    actions = {gpu.address: action for gpu in node.gpus if (action := state.of(gpu).pending_action)}
    titles = ", ".join(gpu.title for gpu in node.gpus if needs_reboot(gpu))
    return DueRepairs(actions, state.drained, titles or ("its GPUs" if state.is_rebooting else ""))


def count_attempts(
    state: RemediationState, node: NodeState, steps: Sequence[Step], observed: Observed
) -> RemediationState:
    """Count these steps as tried. The state must be saved before they start."""
    editor = RemediationEditor(state, observed)
    for gpu in node.gpus:
        record = editor.get(gpu)
        action = record.pending_action
        if action and any(repair_begun_by(step, gpu) == action for step in steps):
            unfinished = record.unfinished_resets + (action == "ResetGPU")
            record = replace(record, unfinished_resets=unfinished)
            editor.put(gpu, attempts.attempted(record, editor.now))
    if any(step.action == "Reboot" for step in steps):
        editor.state = reboots.requested(editor.state, editor.now)
        for gpu in node.at(state.pending_reboots):
            editor.emit(gpu, "GPURepair", "needs a reboot for its new layout; rebooting")
    return editor.state


def long_dead_pods(
    state: RemediationState, node: NodeState, rules: Healing | None, observed: Observed
) -> set[str]:
    """Return the pods of the GPUs that have been dead for healing.forceAfter."""
    force_after = (rules or Healing()).force_after
    if force_after is None:
        return set()
    latest = observed.now.wall - parse_duration(force_after)
    return {
        pod
        for gpu in node.gpus
        if (record := state.of(gpu)).failure
        if record.failure.result == "Fault" and record.since <= latest
        for pod in observed.allocations.all_pods_on(gpu)
    }


def repair_status(
    gpu: Gpu, state: RemediationState, timers: RemediationTimers, spec: NodeSpec, now: float
) -> RepairStatus | None:
    """Return what has been done about a GPU, and what happens next. None if it has no record."""
    record, drained, rules = state.of(gpu), gpu.address in state.drained, spec.healing or Healing()
    if record == GpuRemediation() and not drained:
        return None
    escalation = timers.escalations.get(gpu.address, ())
    hold = _holds(spec, now).get(record.reason, "")
    outlook = attempts.outlook(record, escalation, rules, now, hold)
    if record.failure and "ResetGPU" in suitable_repairs(record.failure) and gpu.cannot_reset:
        outlook += f"; {gpu.cannot_reset}"
    if spec.is_read_only and record.pending_action:
        why = "the policy has observeOnly" if spec.observe_only else "the node is paused"
        repair = attempts.REPAIR_TEXTS[record.pending_action]
        outlook = f"nothing is done, as {why}; the remedy would be to {repair}"
    # Other nodes wait for a repair that is under way, and none is on a GPU that is left alone.
    managed = record.quarantine or not (drained or (gpu.config.left_alone and not gpu.pci.vfs))
    return RepairStatus(
        attempts=record.attempts,
        outlook="it stays out until it is released" if drained else clip(outlook),
        flaps=record.flaps,
        quarantined=bool(record.quarantine),
        drained=drained,
        reason=record.reason,
        since=timestamp_at(record.since) if record.since else "",
        recovered=record.failure is None and bool(record.last_reason or record.flaps),
        reported=record.reason in REPORTED,
        stage=attempts.stage(record, escalation, rules, now) if managed else None,
    )


def _holds(spec: NodeSpec, now: float) -> dict[str, str]:
    """Return, by reason, what each held repair waits for. A hold ends unless it is renewed."""
    timestamp = timestamp_at(now)
    return {hold.reason: hold.awaits for hold in spec.held_remedies if hold.until > timestamp}


def _diagnose(
    gpu: Gpu,
    record: GpuRemediation,
    node: NodeState,
    plan: Plan,
    spec: NodeSpec,
    verdicts: Mapping[str, CheckResult | None],
    *,
    stuck: bool,
) -> tuple[CheckResult, Escalation] | None:
    """Return the verdict to go by, and the repairs for it. None if it is too soon to say."""
    verdict, vendor, failure = verdicts[gpu.address], gpu.vendor.name, record.failure
    if vendor in node.stale:
        return None
    swapping = not (gpu.probe_targets or record.quarantine) and any(
        step.vendor == vendor and step.has(Trait.REPLACES_DRIVER) for step in plan.steps
    )
    if swapping and failure and failure.result == "Fault" and "RestartDriver" in record.attempts:
        # If the driver does not come back, there will never be a verdict.
        may_reboot = spec.healing and spec.healing.reboot and "Reboot" in suitable_repairs(failure)
        return (failure, ("Reboot",) if may_reboot else ()) if stuck else None
    if verdict is None:
        return None
    if record.quarantine:
        return verdict, ()
    siblings = [
        verdicts[g.address] for g in node.gpus if g.vendor is gpu.vendor and g.probe_targets
    ]
    fails_alone = any(sibling and sibling.passed for sibling in siblings)
    if verdict.reason in PROBE_FAULTS and not (fails_alone or all(siblings)):
        return None  # whether it is the driver's fault or the GPU's shows in the others
    failing = {address for address, other in verdicts.items() if other and not other.passed}
    return verdict, possible_repairs(verdict, gpu, node, plan, spec, failing)
