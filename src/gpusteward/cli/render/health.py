"""Words a node's repairs, news and driver builds, for `status` and `explain`. No I/O."""

import shlex
from collections.abc import Iterator, Sequence

from gpusteward.api import names
from gpusteward.api.change import Build
from gpusteward.api.gpu_ids import named_gpu
from gpusteward.api.health import GpuEvent, MaintenanceRequest
from gpusteward.api.node import GPUStatus, NodeStatus
from gpusteward.api.policy import Healing
from gpusteward.cli.render.layout_chart import some

_LATEST = 5


def kept_out(gpu: GPUStatus) -> str:
    """Return drained, quarantined, both or nothing."""
    if gpu.repairs is None:
        return ""
    words = ["drained"] * gpu.repairs.drained + ["quarantined"] * gpu.repairs.quarantined
    return " and ".join(words)


def is_on_probation(gpu: GPUStatus, healing: Healing | None) -> bool:
    """Whether it is quarantined on a probe's word alone, and so returns by itself."""
    repairs = gpu.repairs
    if not (repairs and repairs.quarantined and repairs.reason):
        return False
    return (healing or Healing()).probation and not (repairs.reported or repairs.drained)


def record(gpu: GPUStatus) -> str:
    """Say what has been done about a GPU, and what comes next. Empty if there is nothing to say."""
    if (repairs := gpu.repairs) is None:
        return ""
    tried = ", ".join(
        f"{name} {_times(count)}" for name, count in repairs.attempts.items() if count
    )
    failures = ""
    if repairs.flaps and (repairs.recovered or gpu.usable):
        failures = f"failed and recovered {_times(repairs.flaps)}"
    elif repairs.flaps > 1:  # the present failure may not have been counted
        failures = f"failed at least {_times(repairs.flaps)}"
    parts = (kept_out(gpu), tried and f"tried {tried}", failures, repairs.outlook)
    return f"{gpu.title}: {'; '.join(filter(None, parts))}" if any(parts) else ""


def way_back(node: str, gpu: GPUStatus, healing: Healing | None) -> str:
    """Say how a GPU that is kept out returns. Empty for any other."""
    if not (gpu.repairs and kept_out(gpu)):
        return ""
    command = release_command(node, gpu)
    if is_on_probation(gpu, healing):
        return f"it returns by itself once it passes steadily, or sooner by {command}"
    when = "once the cause is removed" if gpu.repairs.quarantined else "when the work on it is done"
    return f"{when}, {command}"


def release_command(node: str, gpu: GPUStatus) -> str:
    """Spell it as the agent does in the GPU's verdict."""
    return _release(node, gpu.uuid or gpu.address)


def strays(node: str, orders: MaintenanceRequest, status: NodeStatus) -> Iterator[str]:
    for entry in orders.drain if status.labels is not None else ():
        if not named_gpu(entry, status.gpus):
            yield (
                f"{entry} in the annotation {names.DRAIN} drains none of its GPUs; "
                f"{_release(node, entry)} removes it"
            )


def latest(news: Sequence[GpuEvent], most: int = _LATEST) -> list[str]:
    """Return the last few, oldest first."""
    return [
        f"{item.time} {item.reason}: {item.message}"
        + (f" (pods: {some(item.pods)})" if item.pods and "(held by " not in item.message else "")
        for item in sorted(news, key=lambda item: item.time)[-most:]
    ]


def is_steady(build: Build) -> bool:
    return not (build.successor or build.awaits or build.stalled)


def build_line(build: Build) -> str:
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


def _release(node: str, gpu: str) -> str:
    """It is there to be pasted into a shell, and the words are somebody else's."""
    return f"`{shlex.join(['gpusteward', 'release', node, '--gpu', gpu])}`"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
