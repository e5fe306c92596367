"""What a request would do to a node, by the agent's own planner. No I/O."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import field
from msgspec.structs import replace
from rich.console import Group, RenderableType

from gpusteward.agent.plan.allocation import asks_for_dra
from gpusteward.agent.plan.inputs import PlanInput
from gpusteward.agent.plan.planner import Plan, plan_change
from gpusteward.api import names
from gpusteward.api.change import Step
from gpusteward.api.meta import Model, find_condition
from gpusteward.api.names import NO_AGENT
from gpusteward.api.node import DraSupport, GPUStatus, NodeSpec, NodeStatus
from gpusteward.api.refusal import RefusalError
from gpusteward.api.rules import first_rule
from gpusteward.cli.output import BAD, CAUTION, numbered, section, text
from gpusteward.cli.plan.layouts import UPKEEP, LayoutChange, layout_changes, offers_nothing
from gpusteward.cli.plan.rollout import NodeStage, Stage
from gpusteward.cli.render.health import is_on_probation, kept_out
from gpusteward.cli.render.layout_chart import draw_changes, grouped, legend, some
from gpusteward.cli.view import ClusterView
from gpusteward.controller.operands.driver_spec import build_for
from gpusteward.controller.operands.operating_systems import system_of

_NOTHING = "it would offer no device"
_STAGES: dict[Stage, str] = {
    "canary": "it is the canary",
    "follower": "it follows {awaits}",
    "direct": "it needs no canary",
    "waiting": "it waits for {awaits}",
    "halted": "that is halted, so nothing is done until `gpusteward rollout resume`",
}


class AffectedPod(Model, frozen=True, omit_defaults=False):
    """What would become of a pod that stands in the way."""

    pod: str
    action: Literal["evict", "await"]
    why: str


class NodePreview(Model, frozen=True, omit_defaults=False):
    name: str
    known: bool = True  # False until the agent has described the node's GPUs
    refusal: str = ""
    steps: tuple[Step, ...] = ()
    disrupted: tuple[str, ...] = ()  # PCI addresses
    scope: tuple[str, ...] = ()  # why a step reaches beyond one GPU
    pods: tuple[AffectedPod, ...] = ()
    warnings: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # of those disrupted, the ones whose hardware changes
    keeps: dict[str, int] = field(default_factory=dict)  # their devices' replicas that serve on
    layouts: tuple[LayoutChange, ...] = ()
    offers_nothing: bool = False  # and it offers something now
    changes: str = ""  # the settings that are new to the node, in words
    stage: Stage = ""
    awaits: str = ""

    @property
    def is_change(self) -> bool:
        return bool(self.steps or self.layouts or self.changes) and not self.refusal


def staged_forecast(view: ClusterView, name: str, stage: NodeStage) -> NodePreview:
    """Do as `preview_node`, and add the node's part in the rollout."""
    if stage.leaves:
        warning = "it would be outside the policy's nodeSelector, and lose its agent"
        offers = _offers(view.gpu_nodes[name].status)
        warnings = (warning, *[_NOTHING] * offers)
        result = NodePreview(name, warnings=warnings, offers_nothing=offers)
    else:
        result = preview_node(view, name)
    if stage.halted and stage.stage != "halted":
        warning = "some of its new settings are halted, and only the others go on"
        result = replace(result, warnings=(*result.warnings, warning))
    return replace(result, changes=stage.changes, stage=stage.stage, awaits=stage.awaits)


def preview_node(view: ClusterView, name: str) -> NodePreview:
    """Dry-run the planner for one node. `evictions` fills in `pods`."""
    request, status = view.request(name), view.gpu_nodes[name].status
    if request.refusal:
        return NodePreview(name, refusal=request.refusal)
    if status is None or status.labels is None:
        return NodePreview(name, known=False, warnings=("its agent has yet to describe its GPUs",))
    node = PlanInput(
        status.gpus,
        status.drivers,
        request.operands,
        request.deployed,
        status.operands,
        status.stopped_services,
        builds=request.builds,
        dra=status.dra or DraSupport(),
    )
    try:
        plan = plan_change(node, request.purpose, request.resource_names)
        layouts = tuple(layout_changes(node, plan))
    except RefusalError as refusal:
        return NodePreview(name, refusal=refusal.message)

    ready = find_condition(view.nodes[name].conditions, names.GPU_READY)
    warnings = list(plan_warnings(plan, node.gpus, request))
    if status.dra is None and asks_for_dra(request.purpose):
        warnings.append("its agent has yet to check that the cluster and the runtime can do DRA")
    # The agent chooses a repair by more than its status tells.
    planned = {step.action for step in plan.steps}
    for step in status.steps:
        if step.action in UPKEEP and step.action not in planned:
            warnings.append(f"its agent also means to {step.text}")
    if status.boot_id != view.nodes[name].boot_id or (ready and ready.reason == NO_AGENT):
        warnings.append("its agent is not reporting, so this goes by an old report")
    warnings += _unbuildable(view, name, request)
    emptied = _offers(status) and (request.observe_only or offers_nothing(node, plan))
    warnings += [_NOTHING] * emptied
    if request.observe_only:
        would = "; ".join(step.text for step in plan.steps)
        warnings += [f"observeOnly is set; without it the node would {would}"] * bool(would)
        return NodePreview(name, warnings=tuple(warnings), offers_nothing=emptied)
    return NodePreview(
        name,
        steps=plan.steps,
        disrupted=tuple(sorted(plan.disrupted)),
        scope=tuple(scope_notes(plan.steps, node.gpus)),
        warnings=tuple(warnings),
        written=tuple(sorted(plan.written)),
        keeps=plan.keeps,
        layouts=layouts,
        offers_nothing=emptied,
    )


def _offers(status: NodeStatus | None) -> bool:
    if status is None:
        return False
    return bool(status.claimable) or any(resource.allocatable for resource in status.resources)


def _unbuildable(view: ClusterView, name: str, request: NodeSpec) -> Iterator[str]:
    for build in request.builds:
        recipe = view.drivers.recipes.get(build.operand)
        if recipe and not build_for(recipe, system_of(view.nodes[name], build.os)):
            yield f"operand {build.operand} has no image for it until its operating system is known"


def plan_warnings(plan: Plan, gpus: Sequence[GPUStatus], request: NodeSpec) -> Iterator[str]:
    purpose = request.purpose
    yield from request.notes
    yield from plan.warnings
    yield from dict.fromkeys(each.unmet.message for each in plan.targets.values() if each.unmet)
    if purpose.rules and not any(first_rule(purpose.rules, gpu) for gpu in gpus):
        yield f"profile {purpose.profile} selects none of its GPUs"
    if any(plan.targets[gpu.address].own_vgpus and gpu.vgpu_types is None for gpu in gpus):
        yield "vGPU types and counts can only be checked once the vGPU host driver has the GPUs"
    for gpu in gpus:
        if is_on_probation(gpu, request.healing):
            yield f"{gpu.title} is quarantined, so it is not offered until it passes steadily"
        elif why := kept_out(gpu):
            yield f"{gpu.title} is {why}, so it is not offered until it is released"
    offers_others = any(bool(gpu.mode) != bool(plan.targets[gpu.address].mode) for gpu in gpus)
    if request.paused and (plan.steps or offers_others):
        yield f"it is paused, so nothing is done until the label {names.PAUSED} is removed"


def scope_notes(steps: Iterable[Step], gpus: Sequence[GPUStatus]) -> Iterator[str]:
    titles = {gpu.address: gpu.title for gpu in gpus}
    drivers: dict[str, str] = {}
    for step in steps:
        if step.action == "Reboot":
            yield "the node reboots, which ends every pod on it, with or without a GPU"
            continue
        if step.action == "Drain" or not (step.disruptive and step.gpus):
            continue
        first, *others = (titles[address] for address in step.gpus)
        if step.action in ("StopDriver", "ClearDriver"):
            drivers[step.vendor] = ", ".join([first, *others])
        elif step.action == "ReloadDriver":
            yield (
                f"the {step.vendor} driver is reloaded, so every GPU that it serves must be "
                f"emptied, {len(step.gpus)} in all"
            )
        elif others and step.action in ("SetVFs", "RemoveVFs"):
            yield f"{first} and every virtual function that it has now must be emptied"
        elif others:
            yield f"to {step.text}, {', '.join(others)} must be emptied too"
    for vendor, served in drivers.items():
        yield f"the {vendor} driver goes, so every GPU that it serves must be emptied: {served}"


def render_previews(forecasts: Iterable[NodePreview]) -> Iterator[RenderableType]:
    """Say once what goes for several nodes alike."""

    def gist(each: NodePreview) -> Hashable:
        steps = tuple(step.text for step in each.steps)
        stage = each.changes, each.stage, each.awaits
        effects = steps, each.scope, each.layouts, each.pods, each.warnings
        return each.known, each.refusal, stage, effects

    for alike in grouped((gist(each), each) for each in forecasts).values():
        yield render_preview(replace(alike[0], name=some([each.name for each in alike])))


def render_preview(each: NodePreview) -> RenderableType:
    if each.refusal:
        return text(f"{each.name}: refused: {each.refusal}", BAD)
    count = len(each.steps)
    gist = f"{count} step{'s' * (count != 1)}" if count else "nothing to do"
    if each.layouts and not count:
        gist = "more is offered, which takes no step"
    elif each.changes and not count:
        gist = "new settings, which take no step"
    stage = _STAGES.get(each.stage, "").format(awaits=each.awaits)
    rollout = "; ".join(filter(None, (each.changes and f"new: {each.changes}", stage)))
    changes = [(layout.now, layout.then) for layout in each.layouts]
    return Group(
        text(f"{each.name}: {gist if each.known else 'cannot be planned yet'}", "bold"),
        *section("", [rollout] * bool(rollout)),
        *section("", each.scope, CAUTION),
        *section("", numbered([step.text for step in each.steps])),
        *draw_changes(changes),
        *legend(division for change in changes for division in change),
        *section("", [f"{fate.action} pod {fate.pod}: {fate.why}" for fate in each.pods]),
        *section("", [f"warning: {warning}" for warning in each.warnings], CAUTION),
    )
