"""Lays out the result of `plan`."""

from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace
from rich.console import Group, RenderableType

from gpusteward.cli.output import BAD, CAUTION, grouped, numbered, section, short_list, text
from gpusteward.cli.plan.preview import NodePreview
from gpusteward.cli.plan.report import PlanReport
from gpusteward.cli.plan.rollout import Canary, Stage
from gpusteward.cli.render.layout_chart import draw_changes, legend

_STAGE_PHRASES: dict[Stage, str] = {
    "canary": "it is the canary",
    "follower": "it follows {awaits}",
    "direct": "it needs no canary",
    "waiting": "it waits for {awaits}",
    "halted": "that is halted, so nothing is done until `gpusteward rollout resume`",
}


def render_plan(report: PlanReport, *, every_node: bool) -> RenderableType:
    """Lay out a report. Without `every_node`, nodes with nothing to say are left out."""
    shown = [n for n in report.nodes if every_node or n.is_change or n.refusal or n.warnings]
    canaries = [_canary_line(canary) for canary in report.canaries]
    return Group(
        *(part for node in render_previews(shown) for part in (node, "")),
        text(". ".join(_totals(report)) + "."),
        *section("Rollout", numbered(canaries) if len(canaries) > 1 else canaries),
        *section("Halts", report.halts, BAD),
        *section("Errors", report.errors, BAD),
        *section("Not taken into account", report.not_considered, CAUTION),
    )


def render_previews(nodes: Iterable[NodePreview]) -> Iterator[RenderableType]:
    """Lay out the previews, once for each group of nodes whose previews read the same."""

    def content(node: NodePreview) -> Hashable:
        steps = tuple(step.text for step in node.steps)
        stage = node.changes, node.stage, node.awaits
        effects = steps, node.scope, node.layouts, node.pods, node.warnings
        return node.known, node.refusal, stage, effects

    for alike in grouped((content(node), node) for node in nodes).values():
        yield render_preview(replace(alike[0], name=short_list([node.name for node in alike])))


def render_preview(node: NodePreview) -> RenderableType:
    if node.refusal:
        return text(f"{node.name}: refused: {node.refusal}", BAD)
    count = len(node.steps)
    headline = f"{count} step{'s' * (count != 1)}" if count else "nothing to do"
    if node.layouts and not count:
        headline = "more is offered, which takes no step"
    elif node.changes and not count:
        headline = "new settings, which take no step"
    stage = _STAGE_PHRASES.get(node.stage, "").format(awaits=node.awaits)
    rollout = "; ".join(filter(None, (node.changes and f"new: {node.changes}", stage)))
    changes = [(change.before, change.after) for change in node.layouts]
    return Group(
        text(f"{node.name}: {headline if node.known else 'cannot be planned yet'}", "bold"),
        *section("", [rollout] if rollout else []),
        *section("", node.scope, CAUTION),
        *section("", numbered([step.text for step in node.steps])),
        *draw_changes(changes),
        *legend(layout for change in changes for layout in change),
        *section("", [f"{pod.action} pod {pod.pod}: {pod.why}" for pod in node.pods]),
        *section("", [f"warning: {warning}" for warning in node.warnings], CAUTION),
    )


def _canary_line(canary: Canary) -> str:
    followers = f"; if that works, then {short_list(canary.followers)}" if canary.followers else ""
    return f"the canary node {canary.node} tries {canary.what}{followers}"


def _totals(report: PlanReport) -> Iterator[str]:
    nodes = report.nodes
    changing = sum(node.is_change for node in nodes)
    count = f"{changing} of {len(nodes)}"
    if not report.complete and changing < len(nodes):
        count = f"at least {count}" if changing else "cannot tell"
    if sum(bool(node.disrupted) for node in nodes) > report.nodes_at_once:
        count += f", {report.nodes_at_once} at a time"
    yield f"Nodes to change: {count}"
    if refused := sum(bool(node.refusal) for node in nodes):
        yield f"Refused: {refused}"
    if halted := sum(node.stage == "halted" for node in nodes):
        yield f"Halted: {halted}"
    if changing:
        actions = [pod.action for node in nodes for pod in node.pods]
        yield f"Pods to evict: {actions.count('evict')}, to await: {actions.count('await')}"
