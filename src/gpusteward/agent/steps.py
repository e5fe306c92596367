"""Chooses the steps that start now, retries failed ones, and records what they apply. No I/O."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpusteward.agent import disruption
from gpusteward.agent.checkpoint import AppliedConfig, AppliedState, DisruptionState
from gpusteward.agent.health.decision import Health
from gpusteward.agent.health.remediation import long_dead_pods
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import Observed, ProcessScan, StepResult
from gpusteward.agent.plan.drivers import operands_for
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.state import AgentState, ChangeProgress, Reason, StepRetries
from gpusteward.api.actions import Trait
from gpusteward.api.conditions import REBOOTING
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import NodeSpec
from gpusteward.api.steps import Step
from gpusteward.retry import Retry, RetryPolicy

RETRY = RetryPolicy(first=1.0, longest=300.0)


@dataclass(frozen=True)
class Advance:
    """What one pass does about the plan."""

    applied: AppliedState
    disruption: DisruptionState
    retries: StepRetries
    progress: ChangeProgress
    started: Sequence[Step] = ()  # the plan's steps that this pass takes, by whatever means
    on_host: Sequence[Step] = ()  # the steps for the executor
    scan: ProcessScan | None = None  # the processes that must be known before any step


def record_results(state: AgentState, results: Sequence[StepResult]) -> AgentState:
    """Count the steps that have ended. One that is listed again is retried after a delay."""
    applied = state.checkpoint.applied
    by_step, partitions = dict(state.retries.by_step), dict(state.retries.partitions)
    for step, at, error, _ in results:
        by_step[_key(step)] = by_step.get(_key(step), Retry()).failed(at.wall, error)
        if step.action == "Restore" and not error:
            applied = replace(applied, rebound=applied.rebound - {step.gpus[0]})
        if step.action == "Carve":
            before = partitions.pop(step.gpus[0], Retry())
            partitions |= {step.gpus[0]: before.failed(at.wall, error)} if error else {}
    checkpoint = replace(state.checkpoint, applied=applied)
    return dataclasses.replace(
        state, checkpoint=checkpoint, retries=StepRetries(by_step, partitions)
    )


def advance(
    before: Advance,
    health: Health,
    plan: Plan,
    spec: NodeSpec,
    observed: Observed,
    claim_steps: Sequence[Step],
    *,
    confirmed: bool,
) -> Advance:
    """Move the plan on as far as the disruption's phase and the retries allow.

    `claim_steps` make and remove the partitions of claims. They wait for no grant and no pause.
    """
    node = health.node
    if spec.observe_only:
        return _restore_services(before, node, plan, observed)
    if health.remediation.is_rebooting:
        goal = next((step.text for step in plan.steps if step.action == "Reboot"), "reboot")
        rebooting = Reason(REBOOTING, f"waiting for the host to {goal}")
        progress = dataclasses.replace(before.progress, wait=rebooting, failure="")
        return dataclasses.replace(before, progress=progress)
    if not observed.is_current:
        return before

    state, monitors = before.disruption, before.applied.monitor_devices
    occupancy = disruption.occupancy_of(state, node, plan, observed, monitors, confirmed=confirmed)
    dead_pods = long_dead_pods(health.remediation, node, spec.healing, observed)
    state = disruption.describe_request(state, node, plan, spec.grant, occupancy, dead_pods)
    runnable, wait = disruption.runnable_steps(state, plan, spec, occupancy)
    if node.stopped_services and not (runnable or state.withdrawn):
        # While it waits, a node runs as it did.
        runnable = [step for step in plan.steps if step.action == "StartServices"]
    retries = _still_needed(before.retries, plan.steps, claim_steps)
    progress = _progress(plan, wait, retries)

    started = []
    for step in runnable:
        if step.action == "SetVGPUs" and plan.targets[step.gpus[0]].vgpus is None:
            progress = dataclasses.replace(progress, wait=_awaiting_vgpu_types(node, step))
        elif _may_start(step, claim_steps, retries, observed):
            started.append(step)
    on_host = [step for step in started if step.has(Trait.ON_HOST)] or [
        step for step in claim_steps if _may_start(step, (), retries, observed)
    ]
    return Advance(
        _having_started(before.applied, node, plan, started, withdrawn=bool(state.withdrawn)),
        disruption.having_started(state, plan, started),
        retries,
        progress,
        started,
        on_host,
        occupancy.scan,
    )


def operands_to_run(applied: AppliedState, spec: NodeSpec) -> tuple[str, ...] | None:
    """Return the operands to ask for. An observing agent keeps those that run, and adds none."""
    if not spec.observe_only:
        return applied.operands
    return tuple(o for o in spec.deployed if applied.operands is None or o in applied.operands)


def _restore_services(before: Advance, node: NodeState, plan: Plan, observed: Observed) -> Advance:
    """Under observeOnly, take no step but to start the services that a change has stopped."""
    if not observed.is_current:
        return dataclasses.replace(before, progress=ChangeProgress())
    undoing = [step for step in plan.steps if step.action == "StartServices"]
    retries = _still_needed(before.retries, undoing, ())
    due = [s for s in undoing if node.stopped_services and _may_start(s, (), retries, observed)]
    finished = disruption.finish(before.disruption)
    return Advance(before.applied, finished, retries, ChangeProgress(), on_host=due)


def _may_start(
    step: Step, claim_steps: Sequence[Step], retries: StepRetries, observed: Observed
) -> bool:
    if step.action == "Retire":  # too soon, and a claim's partition would be adopted as found
        return not any(s.gpus == step.gpus and not _failure(s, retries) for s in claim_steps)
    if not step.has(Trait.ON_HOST):
        return True
    is_open = step.vendor in observed.discovering and step.action != "MendNodes"
    return not is_open and RETRY.is_due(retries.by_step.get(_key(step), Retry()), observed.now.wall)


def _key(step: Step) -> bytes:
    """Identify a step by its action, its GPUs and its parameters."""
    return msgspec.json.encode(replace(step, text="", keeps={}), order="deterministic")


def _still_needed(
    retries: StepRetries, steps: Sequence[Step], claim_steps: Sequence[Step]
) -> StepRetries:
    keys = {_key(step) for step in (*steps, *claim_steps)}
    partitioned = {step.gpus[0] for step in claim_steps}
    return StepRetries(
        {key: retry for key, retry in retries.by_step.items() if key in keys},
        {address: retry for address, retry in retries.partitions.items() if address in partitioned},
    )


def _failure(step: Step, retries: StepRetries) -> str:
    """Say why a step is still needed although it has run. Empty if it has not, or only just."""
    retry = retries.by_step.get(_key(step))
    if retry is None or (retry.failures == 1 and not retry.error):
        return ""
    return f"cannot {step.text}: {retry.error or 'the host accepts it, but nothing changes'}"


def _progress(plan: Plan, wait: Reason | None, retries: StepRetries) -> ChangeProgress:
    failing = [(step, why) for step in plan.steps if (why := _failure(step, retries))]
    next_tries = [RETRY.next_at(retries.by_step[_key(step)]) for step, _ in failing]
    held_by_process = wait.message if wait and wait.reason == "HeldByProcess" else ""
    return ChangeProgress(
        wait,
        "; ".join(why for _, why in failing),
        timestamp_at(min(next_tries)) if next_tries else "",
        next((why for step, why in failing if step.has(Trait.BLOCKS_REPAIR)), held_by_process),
    )


def _awaiting_vgpu_types(node: NodeState, step: Step) -> Reason:
    problems = (gpu.problem.message for gpu in node.at(step.gpus) if gpu.problem)
    why = next(problems, "it has not started")
    return Reason("AwaitingDriver", f"waiting for the vGPU driver's types: {why}")


def _having_started(
    applied: AppliedState, node: NodeState, plan: Plan, steps: Sequence[Step], *, withdrawn: bool
) -> AppliedState:
    """Return what is applied once these steps have started. It is saved before they do."""
    operands = {operand.name for operand in plan.inputs.operands if plan.inputs.is_running(operand)}
    if not (steps or withdrawn):  # while it waits, a node runs as it did
        modes = {gpu.address: gpu.config.mode for gpu in node.gpus if gpu.config.in_service}
        fitting = operands_for(plan.inputs, modes)
        operands |= {o.name for o in fitting if o.role != "Driver" and not o.creates_vgpus}
    for step in steps:
        stops = step.action in ("StopOperands", "StopDriver")
        operands = operands - set(step.operands) if stops else operands | set(step.operands)
    stopped = {name for step in steps if step.action == "StopDriver" for name in step.operands}
    started = {name for step in steps if step.action == "StartDriver" for name in step.operands}
    set_up_anew = any(step.disruptive and not step.has(Trait.KEEPS_LAYOUT) for step in steps)
    return replace(
        applied,
        gpus=_configs_after(applied.gpus, node, plan, steps),
        begun=plan.desired if set_up_anew else applied.begun,
        rebound=applied.rebound | {s.gpus[0] for s in steps if s.action in ("Bind", "Restore")},
        operands=tuple(sorted(operands)),
        needs_unload=(applied.needs_unload | (stopped if plan.repair else set())) - started,
    )


def _configs_after(
    configs: Mapping[str, AppliedConfig], node: NodeState, plan: Plan, steps: Sequence[Step]
) -> dict[str, AppliedConfig]:
    """Apply the steps that only change sharing, and forget each GPU that is set up anew."""
    after = dict(configs)
    for step in steps:
        if step.action == "Share":
            [gpu] = node.at(step.gpus)
            sharing = plan.targets[gpu.address].sharing
            after[gpu.address] = replace(
                after[gpu.address],
                shares={device.id: sharing.share(device.names) for device in gpu.devices},
                naming=sharing.naming,
                merged=sharing.merges(gpu.slices),
            )
        elif step.disruptive and not (step.keeps or step.has(Trait.KEEPS_LAYOUT)):
            after = {address: c for address, c in after.items() if address not in step.gpus}
    return after
