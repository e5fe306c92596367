"""Describes a node's repairs, events and driver builds, for `status` and `explain`."""

import shlex
from collections.abc import Iterator, Sequence

from gpusteward.api.gpu_ids import named_gpu
from gpusteward.api.health import GpuEvent, MaintenanceRequest, RepairHold
from gpusteward.api.labels import DRAIN_ANNOTATION, PAUSED_LABEL
from gpusteward.api.meta import timestamp
from gpusteward.api.node import GPUStatus, NodeSpec, NodeStatus
from gpusteward.api.node_operands import Build
from gpusteward.api.policy import Healing
from gpusteward.cli.maintenance import is_on_probation, out_of_service
from gpusteward.cli.output import short_list


def repair_line(gpu: GPUStatus) -> str:
    """Say what has been done about a GPU, and what comes next. Empty if there is nothing to say."""
    if (repairs := gpu.repairs) is None:
        return ""
    tried = ", ".join(
        f"{action} {_times(count)}" for action, count in repairs.attempts.items() if count
    )
    failures = ""
    if repairs.flaps and (repairs.recovered or gpu.usable):
        failures = f"failed and recovered {_times(repairs.flaps)}"
    elif repairs.flaps > 1:  # the present failure may not have been counted
        failures = f"failed at least {_times(repairs.flaps)}"
    parts = (out_of_service(gpu), tried and f"tried {tried}", failures, repairs.outlook)
    return f"{gpu.title}: {'; '.join(filter(None, parts))}" if any(parts) else ""


def release_advice(node: str, gpu: GPUStatus, healing: Healing | None) -> str:
    """Say how a drained or quarantined GPU returns to service. Empty for any other GPU."""
    if not (gpu.repairs and out_of_service(gpu)):
        return ""
    command = release_command(node, gpu)
    if is_on_probation(gpu, healing):
        return f"it returns by itself once it passes steadily, or sooner by {command}"
    when = "once the cause is removed" if gpu.repairs.quarantined else "when the work on it is done"
    return f"{when}, {command}"


def release_command(node: str, gpu: GPUStatus) -> str:
    """Return the command that releases a GPU, spelt as the agent spells it in the GPU's verdict."""
    return _release_command(node, gpu.uuid or gpu.address)


def unpause_command(node: str) -> str:
    return f"`kubectl label node {node} {PAUSED_LABEL}-`"


def unmatched_drains(node: str, request: MaintenanceRequest, status: NodeStatus) -> Iterator[str]:
    """Yield a warning for each entry of the drain annotation that names none of the node's GPUs."""
    if status.labels is None:  # the GPUs have yet to be discovered
        return
    for entry in request.drain:
        if not named_gpu(entry, status.gpus):
            yield (
                f"{entry} in the annotation {DRAIN_ANNOTATION} drains none of its GPUs; "
                f"{_release_command(node, entry)} removes it"
            )


def held_remedies(spec: NodeSpec) -> list[RepairHold]:
    """Return the holds on repairs that are in force. With no controller to renew it, one ends."""
    return [hold for hold in spec.held_remedies if hold.until > timestamp()]


def hold_line(hold: RepairHold) -> str:
    return f"the remedy for {hold.reason} is held: it waits for {hold.awaits}"


def stranded_lines(status: NodeStatus) -> Iterator[str]:
    for dead, what in ((True, "a dead GPU"), (False, "a GPU where no container can start")):
        if pods := [pod.pod for pod in status.stranded if pod.dead == dead]:
            yield f"stranded on {what}: {short_list(pods)}"


def event_lines(events: Sequence[GpuEvent], limit: int = 5) -> list[str]:
    """Return a line for each of the latest events, oldest first."""
    lines = []
    for event in sorted(events, key=lambda event: event.time)[-limit:]:
        adds_pods = event.pods and "(held by " not in event.message
        pods = f" (pods: {short_list(event.pods)})" if adds_pods else ""
        lines.append(f"{event.time} {event.reason}: {event.message}{pods}")
    return lines


def build_line(build: Build) -> str:
    """Say which version of a driver a node runs, and what is happening to the driver's pod."""
    parts = [f"version {build.version}" if build.version else "its image does not tell its version"]
    if build.successor:
        parts.append(f"it is to be replaced now, by {build.successor}")
    if build.awaits:
        parts.append(f"a newer build waits for {build.awaits}")
    if build.pull_error:
        parts.append(build.pull_error)
    if build.stalled:
        parts.append(f"its pod is stalled: {build.stalled}")
    if build.recreations:
        last = f", last at {build.recreated_at}" if build.recreated_at else ""
        parts.append(f"the pod has been recreated {_times(build.recreations)}{last}")
    return f"operand {build.operand}: {'; '.join(parts)}"


def _release_command(node: str, id: str) -> str:
    # It will be pasted into a shell, and the names come from the cluster.
    return f"`{shlex.join(['gpusteward', 'release', node, '--gpu', id])}`"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
