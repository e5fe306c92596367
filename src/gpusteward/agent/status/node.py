"""Builds the GPUNode's status, with its conditions, from what a pass has decided. No I/O."""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from gpusteward.agent import status_backup
from gpusteward.agent.checkpoint import Checkpoint
from gpusteward.agent.health.decision import Health
from gpusteward.agent.model import NodeState
from gpusteward.agent.state import Reason
from gpusteward.agent.status.gpus import is_as_asked
from gpusteward.agent.status.offering import offering, stranded_pods
from gpusteward.agent.status.progress import SHORTFALL, PassResult, Progress, progress_of
from gpusteward.agent.steps import operands_to_run
from gpusteward.api.conditions import (
    DRA_READY,
    DRIVER_READY,
    GPU_DEGRADED,
    GPU_READY,
    KUBELET_UNREACHABLE,
    SETTLED,
    Condition,
    condition,
)
from gpusteward.api.layouts import DRA
from gpusteward.api.meta import clip
from gpusteward.api.node import MAX_ORPHANS, MAX_WARNINGS, GPUStatus, NodeStatus, ResourceStatus
from gpusteward.api.profile import PASSTHROUGH


def node_status(result: PassResult, checkpoint: Checkpoint, warnings: Sequence[str]) -> NodeStatus:
    node, plan, spec, plugin = result.node, result.plan, result.spec, result.plugin
    flaws = _flaws(result)
    progress = progress_of(result, flaws)
    return NodeStatus(
        boot_id=node.boot_id,
        observed_generation=result.observed.generation,
        state=progress.state,
        mode=None if spec.observe_only else plan.mode,
        summary=f"{sum(gpu.usable for gpu in result.managed)}/{len(result.managed)}",
        injection=clip(str(plugin.injection)) if plugin.injection else "",
        gpus=tuple(result.gpus),
        drivers=node.drivers,
        steps=tuple(replace(step, text=clip(step.text)) for step in (*plan.steps, *plan.postponed)),
        ask=checkpoint.disruption.request,
        operands=operands_to_run(checkpoint.applied, spec),
        resources=tuple(
            ResourceStatus(
                name=status.resource,
                capacity=len(status.devices),
                allocatable=sum(device.healthy for device in status.devices),
                confirmed=status.confirmed,
            )
            for status in plugin.statuses
            if not status.other_plugin
        ),
        dra=plan.inputs.dra,
        claimable=result.dra.listed,
        orphans=tuple(result.dra.orphans)[:MAX_ORPHANS],
        stranded=() if spec.observe_only else tuple(stranded_pods(result))[:MAX_ORPHANS],
        offering=offering(result),
        labels=None if node.labels is None else dict(node.labels),
        annotations=dict(node.annotations),
        stopped_services=node.stopped_services,
        warnings=tuple(map(clip, (*warnings, *node.warnings)))[:MAX_WARNINGS],
        news=checkpoint.remediation.events,
        checkpoint=status_backup.encode(checkpoint),
        conditions=(
            _gpu_ready(result, progress, flaws),
            _degraded(flaws, result.usable_summary),
            condition(SETTLED, progress.state == "success", progress.reason, progress.message),
            _driver_ready(node),
            *_dra_ready(result),
        ),
    )


def pass_warnings(result: PassResult, health: Health, changed: Collection[str]) -> list[str]:
    """Return the flaws of the agent's own work, which each pass tries again.

    `changed` has the GPUs that must work before the node releases its slot.
    """
    observed, errors = result.observed, result.observed.write_errors
    warnings = [
        *result.spec.notes,
        _kept_slot([gpu for gpu in result.gpus if gpu.address in changed], result),
        observed.checkpoint_warning,
        observed.save_error,
        errors.ready_files,
        *result.dra.orphans.values(),
        *health.warnings,
        errors.links,
        errors.host_setup,
    ]
    warnings += (
        f"the device plugin of {vendor} has stopped, perhaps for a change by its operator, "
        "so its GPUs are not opened for now"
        for vendor in sorted(observed.stopped_plugins)
    )
    if result.spec.observe_only and (kubelet_error := observed.allocations.kubelet.error):
        warnings.append(f"no kernel is run, as {kubelet_error}")
    return [warning for warning in warnings if warning]


def _kept_slot(changed: Sequence[GPUStatus], result: PassResult) -> str:
    """Warn of a change that is not over although nothing is left to do."""
    if changed and all(gpu.verdict and not is_as_asked(gpu, result.plan) for gpu in changed):
        return (
            "the last change left none of its GPUs usable, so the node keeps its place in the "
            "disruption budget; repair one, relabel the node or pause it"
        )
    return ""


def _flaws(result: PassResult) -> list[Reason]:
    """Return what is wrong with the GPUs. Those with the same flaw share one entry."""
    titles: dict[tuple[str, str], list[str]] = {}
    for gpu, status in zip(result.node.gpus, result.gpus, strict=True):
        if status.verdict and not is_as_asked(status, result.plan):
            titles.setdefault((status.verdict.reason, status.verdict.message), []).append(gpu.title)
        elif status.mode and gpu.shortfall:
            titles.setdefault((SHORTFALL, gpu.shortfall), []).append(gpu.title)
    return [Reason(reason, f"{', '.join(gpus)}: {text}") for (reason, text), gpus in titles.items()]


def _gpu_ready(result: PassResult, progress: Progress, flaws: Sequence[Reason]) -> Condition:
    serving = result.dra.serving or any(status.serving for status in result.plugin.statuses)
    if serving or (result.spec.observe_only and any(gpu.usable for gpu in result.managed)):
        return condition(GPU_READY, True, "Proven", result.usable_summary)
    # If every GPU has failed, that is the reason, whatever is being done about it.
    all_failed = flaws and all(gpu.verdict and not gpu.usable for gpu in result.managed)
    if all_failed and progress.state != "failed" and progress.reason != KUBELET_UNREACHABLE:
        return condition(GPU_READY, False, *flaws[0])
    return condition(GPU_READY, False, progress.reason, progress.message)


def _degraded(flaws: Sequence[Reason], usable_summary: str) -> Condition:
    if not flaws:
        return condition(GPU_DEGRADED, False, "NoFlawFound", "no managed GPU has a flaw")
    message = "; ".join([usable_summary, *(flaw.message for flaw in flaws)])
    return condition(GPU_DEGRADED, True, flaws[0].reason, message)


def _driver_ready(node: NodeState) -> Condition:
    needed = {g.vendor.name for g in node.gpus if g.config.mode and g.driver_mode != PASSTHROUGH}
    if not needed:
        return condition(DRIVER_READY, False, "NotNeeded", "no GPU needs a vendor's driver")
    if missing := needed - {driver.vendor for driver in node.drivers if driver.ready}:
        message = f"waiting for the driver of {', '.join(sorted(missing))}"
        return condition(DRIVER_READY, False, "NotLoaded", message)
    return condition(DRIVER_READY, True, "Loaded", f"loaded: {', '.join(sorted(needed))}")


def _dra_ready(result: PassResult) -> Iterator[Condition]:
    unmet = result.plan.unmet
    if why_not := (unmet if unmet and unmet.reason != "NoMPSOperand" else result.dra.wait):
        yield condition(DRA_READY, False, *why_not)
    elif any(gpu.config.allocation == DRA for gpu in result.node.gpus):
        message = f"devices in the node's ResourceSlices: {result.dra.listed}"
        yield condition(DRA_READY, True, "Published", message)
