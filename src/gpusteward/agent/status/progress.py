"""How far a node has come towards its spec: its state, and its `Settled` condition. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpusteward.agent.checkpoint import Records
from gpusteward.agent.devices.allocatable import PluginDecision
from gpusteward.agent.dra.decision import DraDecision
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.state import ChangeProgress, Reason
from gpusteward.api.conditions import (
    AWAITING_ROLLOUT,
    HELD,
    HOST_UNREADABLE,
    KUBELET_UNREACHABLE,
    NO_GPU,
    NO_MANAGED_GPU,
    OBSERVING,
    ROLLED_BACK,
    ROLLOUT_HALTED,
)
from gpusteward.api.meta import clip
from gpusteward.api.node import STEPLESS_SETTINGS, GPUStatus, NodeSpec, State
from gpusteward.vendors import reasons

SHORTFALL = "PartitionsMissing"


class Progress(NamedTuple):
    """The node's `status.state`, with the reason and the message of its `Settled` condition."""

    state: State
    reason: str
    message: str


@dataclass(frozen=True)
class PassResult:
    """What a pass has decided, as far as the status reports it."""

    spec: NodeSpec
    observed: Observed
    node: NodeState
    records: Records
    gpus: Sequence[GPUStatus]
    plan: Plan
    change: ChangeProgress
    plugin: PluginDecision
    dra: DraDecision
    left_to_vendor: Mapping[str, str]  # by address: why a GPU is its vendor's DRA driver's

    @cached_property
    def managed(self) -> list[GPUStatus]:
        return [gpu for gpu in self.gpus if gpu.mode]

    @property
    def usable_summary(self) -> str:
        return f"{sum(gpu.usable for gpu in self.managed)} of {len(self.managed)} GPUs usable"


_DISCOVERING = Progress("pending", "Discovering", "waiting for the drivers to describe the GPUs")


def progress_of(result: PassResult, flaws: Sequence[Reason]) -> Progress:
    """Return the first thing that keeps the node from success, or else its success."""
    node = result.node
    if not node.boot_id:
        message = "the host's /proc cannot be read; check hostPaths.rootFS in the GPUPolicy"
        return Progress("pending", HOST_UNREADABLE, message)
    if not node.gpus:
        return Progress("success", NO_GPU, node.unsupported or "the node has no GPU")
    if result.spec.observe_only:
        progress = _observing(result)
    else:
        progress = _changing(result) or _offering(result, flaws)
    return (progress.state == "success" and awaiting_rollout(result.spec)) or progress


def awaiting_rollout(spec: NodeSpec) -> Progress | None:
    """Say why the node has not been given its newest spec, if it has not."""
    rollout = spec.rollout
    if rollout.rollback:
        return Progress("failed", ROLLED_BACK, rollout.awaits)
    if rollout.halted:
        return Progress("pending", ROLLOUT_HALTED, rollout.awaits)
    if awaits := rollout.awaits or next((b.awaits for b in spec.builds if b.awaits), ""):
        return Progress("pending", AWAITING_ROLLOUT, clip(f"waiting for {awaits}"))
    return None


def _observing(result: PassResult) -> Progress:
    """Return the progress under observeOnly, which is success once the GPUs have verdicts."""
    plan = result.plan
    if result.node.labels is None or result.node.unsure:
        return _DISCOVERING
    if proving := _proving(result.managed):
        return Progress("pending", *proving)
    if refusal := plan.refusal or plan.unmet:
        would = f"refuse the request: {refusal.message}"
    else:
        would = "; ".join(step.text for step in plan.steps) or "change nothing"
    message = f"{result.usable_summary}; without observeOnly it would {would}"
    return Progress("success", OBSERVING, clip(message))


def _changing(result: PassResult) -> Progress | None:
    """Say how the plan is doing. None if nothing is left of it."""
    refusal, change = result.plan.refusal, result.change
    if result.node.labels is None:
        return _DISCOVERING
    if refusal:
        return Progress("failed", refusal.reason, refusal.message)
    if change.failure:
        when = f" at {change.next_try}" if change.next_try else ""
        message = f"{clip(change.failure, 960)}; it is tried again{when}"
        return Progress("failed", "StepFailed", message)
    if change.wait:
        stalled = change.wait.reason == reasons.STALLED
        return Progress("failed" if stalled else "pending", *change.wait)
    return _DISCOVERING if result.node.unsure or result.plan.steps else None


def _offering(result: PassResult, flaws: Sequence[Reason]) -> Progress:
    """Say how far the GPUs, which are set up as asked, have come in being offered."""
    plugin = result.plugin
    offerable = [gpu for gpu in result.managed if gpu.address not in result.left_to_vendor]
    stands_back = len(offerable) < len(result.managed) or bool(result.plan.postponed)
    wait = _proving(offerable) or _publishing(result)
    if wait and not (stands_back and wait.reason == HELD):
        return Progress("pending", *wait)
    if stands_back:
        causes = "; ".join(sorted(set(result.left_to_vendor.values())))
        return Progress("failed", "AnotherPlugin", f"standing back: {causes}")
    for status in plugin.statuses:
        if status.other_plugin:
            cause = f"another plugin ({status.other_plugin}) serves the GPUs of {status.resource}"
            return Progress(
                "failed", "AnotherPlugin", f"standing back: {cause}; stop it to hand over"
            )
    if plugin.injection and plugin.injection.refused:
        cause = f"{STEPLESS_SETTINGS['injection']} is cdi, but {plugin.injection.why}"
        message = f"{cause}; using native meanwhile, which auto would choose too"
        return Progress("failed", "InjectionUnavailable", message)
    if result.plan.unmet:
        return Progress("failed", *result.plan.unmet)
    if not result.managed:
        return Progress("success", NO_MANAGED_GPU, "every GPU is left alone")
    offers_any = result.dra.listed or any(device.healthy for device in plugin.devices.values())
    for flaw in flaws:
        if flaw.reason == SHORTFALL or not (offers_any or flaw.reason == reasons.DRAINED):
            return Progress("failed", *flaw)
    return Progress("success", "Offered", result.usable_summary)


def _proving(gpus: Sequence[GPUStatus]) -> Reason | None:
    unproven = ", ".join(gpu.title for gpu in gpus if gpu.verdict is None)
    return Reason("Proving", f"waiting for the checks of {unproven}") if unproven else None


def _publishing(result: PassResult) -> Reason | None:
    """Say what keeps proven devices from being offered as they should be."""
    plugin, allocations = result.plugin, result.observed.allocations
    for status in plugin.statuses:
        if status.error:
            hint = "it must run, and hostPaths in the GPUPolicy must match it"
            return Reason(KUBELET_UNREACHABLE, f"waiting for the kubelet ({hint}): {status.error}")
        if not (status.confirmed or status.other_plugin):
            return Reason("Offering", f"waiting for the kubelet to list {status.resource}")
    if result.dra.wait and not result.plan.unmet:
        return result.dra.wait
    for id, claim in allocations.claims.items():
        if id in plugin.devices:
            return Reason(HELD, f"waiting for ResourceClaim {claim} to give {id} back")
    if any(status.other_plugin for status in plugin.statuses):  # which is the first thing to mend
        return None
    for id, device in plugin.devices.items():
        if device.resource != device.wanted_resource:
            pod = next((f"pod {pod}" for pod in allocations.pods_of([id])), "a new pod")
            how = (
                f"as {device.wanted_resource}" if device.wanted_resource else "as it is shared now"
            )
            return Reason(HELD, f"waiting for {pod} to end, to offer {id} {how}")
    return None
