"""Acts on drain, release and revalidate, and on edits that void the GPUs' records. No I/O."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpusteward.agent.health.errors import Recheck, without_logged_error
from gpusteward.agent.health.escalation import NODE_FAULTS, PROBE_FAULTS, REPORTED
from gpusteward.agent.health.events import RemediationEditor
from gpusteward.agent.health.state import GpuRemediation, RemediationState
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.api.gpu_ids import named_gpu
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.labels import DRAIN_ANNOTATION
from gpusteward.api.node import NodeSpec
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult


class Maintenance(NamedTuple):
    """What the administrator's annotations have brought in one pass."""

    state: RemediationState
    recheck: Recheck
    released: Sequence[Gpu]
    warnings: Sequence[str]


def apply_requests(
    state: RemediationState, node: NodeState, requests: MaintenanceRequest, observed: Observed
) -> Maintenance:
    """Drain, release and revalidate as the Node's annotations ask. Each entry acts once."""
    editor, recheck, warnings = RemediationEditor(state, observed), Recheck(), []
    drained, release_entries = _addresses(requests.drain, node), state.released
    if node.labels is None:  # UUIDs may be missing still
        drained |= state.drained
    else:
        release_entries = requests.release
        warnings = [
            f"{DRAIN_ANNOTATION} names {id}, which is not one GPU of this node"
            for id in requests.drain
            if not _addresses([id], node)
        ]
    new_ids = (entry.partition("@")[0] for entry in release_entries if entry not in state.released)
    released = _addresses(new_ids, node)
    for gpu in node.gpus:
        if gpu.address in released:
            editor.clear(gpu, "is released")
        elif gpu.address in state.drained - drained:
            editor.emit(gpu, "GPUReleased", "is no longer drained")
        if gpu.address in drained - state.drained:
            editor.emit(gpu, "GPUDrained", "is taken out for maintenance")
        if gpu.address in released or requests.revalidate not in ("", state.revalidate):
            recheck |= Recheck.of(gpu)
    editor.update(drained=drained, released=release_entries, revalidate=requests.revalidate)
    return Maintenance(editor.state, recheck, node.at(released), warnings)


def forget_undone_causes(
    state: RemediationState, node: NodeState, plan: Plan, spec: NodeSpec, observed: Observed
) -> tuple[RemediationState, Recheck]:
    """Clear the records whose cause may have been a driver, a check or a revision that is gone."""
    editor = RemediationEditor(state, observed)
    _follow_drivers(editor, node, spec)
    _follow_checks(editor, node, spec)
    cleared = _follow_rollback(editor, node, plan, spec)
    return editor.state, Recheck(gpus=cleared)


def _addresses(ids: Iterable[str], node: NodeState) -> frozenset[str]:
    """Return the GPUs that an administrator means. An id that fits several names none."""
    named = (named_gpu(id, [gpu.to_status() for gpu in node.gpus]) for id in ids)
    return frozenset(gpu.address for gpu in named if gpu)


def _follow_drivers(editor: RemediationEditor, node: NodeState, spec: NodeSpec) -> None:
    """Clear the records that a driver may have caused, once another build of it runs."""
    builds = {build.operand: build.id for build in spec.builds if build.operand in spec.deployed}
    rebuilt = any(editor.state.builds.get(operand, id) != id for operand, id in builds.items())
    editor.update(builds=editor.state.builds | builds)
    for gpu in node.gpus:
        record = editor.get(gpu)
        if rebuilt and _may_be_from_driver(record.failure):
            editor.clear(gpu, "starts over with another build of the driver")
        elif record.logged_error and not (gpu.function.driver or gpu.pci.lost):
            editor.put(gpu, without_logged_error(record))  # the next driver starts it from cold


def _follow_checks(editor: RemediationEditor, node: NodeState, spec: NodeSpec) -> None:
    """Clear the records that a check has caused, once the checks have been edited."""
    edited = editor.state.checks not in (None, spec.checks)
    editor.update(checks=spec.checks)
    for gpu in node.gpus if edited else ():
        record = editor.get(gpu)
        if record.reason == reasons.CHECK_FAILED and not record.logged_error:
            editor.clear(gpu, "starts over, as the checks have been edited")


def _follow_rollback(
    editor: RemediationEditor, node: NodeState, plan: Plan, spec: NodeSpec
) -> frozenset[str]:
    """Clear the records that a harmful revision has caused, as its undoing begins and ends."""
    rollback = spec.rollout.rollback
    if rollback is None or node.stale:
        return frozenset()
    stage = f"{rollback.id} under way" if plan.steps else rollback.id
    if editor.state.rollback in (rollback.id, stage):
        return frozenset()
    editor.update(rollback=stage)
    cleared = set()
    for gpu in node.gpus:
        record = editor.get(gpu)
        blameless = record.reason not in REPORTED and not record.logged_error
        concerned = (gpu.pci.parent or gpu.address) in rollback.gpus
        if concerned and blameless and record != GpuRemediation():
            editor.clear(gpu, "starts over, as the revision that it failed on is undone")
            cleared.add(gpu.address)
    return frozenset(cleared)


def _may_be_from_driver(failure: CheckResult | None) -> bool:
    return failure is not None and (
        failure.result != "Fault" or failure.reason in (*NODE_FAULTS, *PROBE_FAULTS)
    )
