"""Dry-runs the agent's planner for one node, from the node's last report. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from gpusteward.agent.plan.allocation_method import asks_for_dra
from gpusteward.agent.plan.inputs import PlanInput
from gpusteward.agent.plan.planner import Plan, plan_change
from gpusteward.api.actions import Trait
from gpusteward.api.conditions import AGENT_NOT_READY, GPU_READY, find_condition
from gpusteward.api.labels import PAUSED_LABEL
from gpusteward.api.meta import Model
from gpusteward.api.node import DraSupport, GPUStatus, NodeSpec, NodeStatus
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.api.steps import Step
from gpusteward.cli.maintenance import is_on_probation, out_of_service
from gpusteward.cli.plan.layouts import LayoutChange, layout_changes, offers_nothing
from gpusteward.cli.plan.rollout import NodeStage, Stage
from gpusteward.cli.view import ClusterView
from gpusteward.controller.operands.driver_spec import build_for
from gpusteward.controller.operands.operating_systems import system_of

_NO_DEVICE = "it would offer no device"


class AffectedPod(Model, frozen=True, omit_defaults=False):
    """A pod that stands in the way of a change, and what would become of it."""

    pod: str
    action: Literal["evict", "await"]
    why: str


class NodePreview(Model, frozen=True, omit_defaults=False):
    """What a change would do to one node."""

    name: str
    known: bool = True  # False until the agent has described the node's GPUs
    refusal: str = ""
    steps: tuple[Step, ...] = ()
    disrupted: tuple[str, ...] = ()  # PCI addresses
    scope: tuple[str, ...] = ()  # why a step reaches beyond one GPU
    pods: tuple[AffectedPod, ...] = ()
    warnings: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # the disrupted GPUs whose hardware changes
    keeps: dict[str, int] = field(default_factory=dict)  # replicas that stay in use, by device
    layouts: tuple[LayoutChange, ...] = ()
    offers_nothing: bool = False  # and it offers something now
    changes: str = ""  # the settings that are new to the node, in words
    stage: Stage = ""
    awaits: str = ""

    @property
    def is_change(self) -> bool:
        return bool(self.steps or self.layouts or self.changes) and not self.refusal


def preview_node(view: ClusterView, name: str) -> NodePreview:
    """Dry-run the planner for one node. `evictions` fills in `pods`."""
    spec, status = view.desired_spec(name), view.gpu_nodes[name].status
    if spec.refusal:
        return NodePreview(name, refusal=spec.refusal)
    if status is None or status.labels is None:
        return NodePreview(name, known=False, warnings=("its agent has yet to describe its GPUs",))
    node = PlanInput(
        status.gpus,
        status.drivers,
        spec.operands,
        spec.deployed,
        status.operands,
        status.stopped_services,
        builds=spec.builds,
        dra=status.dra or DraSupport(),
    )
    try:
        plan = plan_change(node, spec.purpose, spec.resource_names)
        layouts = tuple(layout_changes(node, plan))
    except RefusalError as refusal:
        return NodePreview(name, refusal=refusal.message)

    warnings = [
        *plan_warnings(plan, node.gpus, spec),
        *_cluster_warnings(view, name, spec, status, plan.steps),
    ]
    loses_all = _offers_devices(status) and (spec.observe_only or offers_nothing(node, plan))
    if loses_all:
        warnings.append(_NO_DEVICE)
    if spec.observe_only:
        if steps := "; ".join(step.text for step in plan.steps):
            warnings.append(f"observeOnly is set; without it the node would {steps}")
        return NodePreview(name, warnings=tuple(warnings), offers_nothing=loses_all)
    return NodePreview(
        name,
        steps=plan.steps,
        disrupted=tuple(sorted(plan.disrupted)),
        scope=tuple(scope_notes(plan.steps, node.gpus)),
        warnings=tuple(warnings),
        written=tuple(sorted(plan.written)),
        keeps=plan.keeps,
        layouts=layouts,
        offers_nothing=loses_all,
    )


def preview_in_rollout(view: ClusterView, name: str, stage: NodeStage) -> NodePreview:
    """Preview one node, and add its part in the rollout."""
    if stage.leaves:
        warning = "it would be outside the policy's nodeSelector, and lose its agent"
        loses_all = _offers_devices(view.gpu_nodes[name].status)
        warnings = (warning, *[_NO_DEVICE] * loses_all)
        preview = NodePreview(name, warnings=warnings, offers_nothing=loses_all)
    else:
        preview = preview_node(view, name)
    if stage.halted and stage.stage != "halted":
        warning = "some of its new settings are halted, and only the others go on"
        preview = replace(preview, warnings=(*preview.warnings, warning))
    return replace(preview, changes=stage.changes, stage=stage.stage, awaits=stage.awaits)


def plan_warnings(plan: Plan, gpus: Sequence[GPUStatus], spec: NodeSpec) -> Iterator[str]:
    """Yield each way in which a plan may fall short of the spec."""
    desired = spec.purpose
    yield from spec.notes
    yield from plan.warnings
    yield from dict.fromkeys(t.unmet.message for t in plan.targets.values() if t.unmet)
    if desired.rules and not any(first_rule(desired.rules, gpu) for gpu in gpus):
        yield f"profile {desired.profile} selects none of its GPUs"
    if any(plan.targets[gpu.address].manages_vgpus and gpu.vgpu_types is None for gpu in gpus):
        yield "vGPU types and counts can only be checked once the vGPU host driver has the GPUs"
    for gpu in gpus:
        if is_on_probation(gpu, spec.healing):
            yield f"{gpu.title} is quarantined, so it is not offered until it passes steadily"
        elif why := out_of_service(gpu):
            yield f"{gpu.title} is {why}, so it is not offered until it is released"
    offers_others = any(bool(gpu.mode) != bool(plan.targets[gpu.address].mode) for gpu in gpus)
    if spec.paused and (plan.steps or offers_others):
        yield f"it is paused, so nothing is done until the label {PAUSED_LABEL} is removed"


def scope_notes(steps: Iterable[Step], gpus: Sequence[GPUStatus]) -> Iterator[str]:
    """Yield a note for each step that disrupts more than the GPU that it changes."""
    titles = {gpu.address: gpu.title for gpu in gpus}
    removed_drivers: dict[str, str] = {}  # the GPUs that each serves, by vendor
    for step in steps:
        if step.action == "Reboot":
            yield "the node reboots, which ends every pod on it, with or without a GPU"
            continue
        if step.action == "Drain" or not (step.disruptive and step.gpus):
            continue
        first, *others = (titles[address] for address in step.gpus)
        if step.has(Trait.REMOVES_DRIVER):
            removed_drivers[step.vendor] = ", ".join([first, *others])
        elif step.action == "ReloadDriver":
            yield (
                f"the {step.vendor} driver is reloaded, so every GPU that it serves must be "
                f"emptied, {len(step.gpus)} in all"
            )
        elif others and step.has(Trait.CHANGES_VFS):
            yield f"{first} and every virtual function that it has now must be emptied"
        elif others:
            yield f"to {step.text}, {', '.join(others)} must be emptied too"
    for vendor, served in removed_drivers.items():
        yield f"the {vendor} driver goes, so every GPU that it serves must be emptied: {served}"


def _cluster_warnings(
    view: ClusterView, name: str, spec: NodeSpec, status: NodeStatus, steps: Iterable[Step]
) -> Iterator[str]:
    """Yield what the planner cannot know from the node's last report."""
    node = view.nodes[name]
    if status.dra is None and asks_for_dra(spec.purpose):
        yield "its agent has yet to check that the cluster and the runtime can do DRA"
    # The agent chooses a repair by more than its status tells.
    planned = {step.action for step in steps}
    for step in status.steps:
        if step.has(Trait.MAINTENANCE) and step.action not in planned:
            yield f"its agent also means to {step.text}"
    ready = find_condition(node.conditions, GPU_READY)
    if status.boot_id != node.boot_id or (ready and ready.reason == AGENT_NOT_READY):
        yield "its agent is not reporting, so this goes by an old report"
    for build in spec.builds:
        driver = view.drivers.specs.get(build.operand)
        if driver and not build_for(driver, system_of(node, build.os)):
            yield f"operand {build.operand} has no image for it until its operating system is known"


def _offers_devices(status: NodeStatus | None) -> bool:
    if status is None:
        return False
    return bool(status.claimable) or any(resource.allocatable for resource in status.resources)
