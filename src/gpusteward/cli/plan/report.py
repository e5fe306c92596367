"""The answer of `plan`, put together from the cluster before and after a change. No I/O."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from gpusteward.api import names
from gpusteward.api.meta import Model
from gpusteward.api.policy import PolicySpec
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.output import BAD, CAUTION, numbered, section, text
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.preview import NodePreview, preview_node, render_previews, staged_forecast
from gpusteward.cli.plan.rollout import Canary, NodeStage, preview
from gpusteward.cli.render.layout_chart import some
from gpusteward.cli.view import ClusterView
from gpusteward.controller.budget import slot_count
from gpusteward.controller.rollout.halts import describe_halt


class PlanReport(Model, frozen=True, omit_defaults=False):
    nodes: list[NodePreview]
    nodes_at_once: int
    not_considered: list[str]
    complete: bool  # False if nodes may change in ways that are not shown
    canaries: list[Canary]
    halts: list[str]  # what is halted, or would be
    errors: list[str]  # drivers whose settings cannot work

    @property
    def is_negative(self) -> bool:
        return bool(self.errors) or any(node.refusal or not node.known for node in self.nodes)


def build_report(
    before: ClusterView, after: ClusterView, file: InputFiles, chosen: Sequence[str]
) -> PlanReport:
    """Return all but the pods. The rollout is that of the whole cluster, whichever are chosen."""
    policy, rollout = after.catalog.policy or PolicySpec(), preview(before, after)
    nodes = [staged_forecast(after, name, rollout.nodes.get(name, NodeStage())) for name in chosen]
    fleet = sum(node.labels.get(names.PRESENT) == "true" for node in after.nodes.values())
    canaries, halts = [], [describe_halt(halt) for halt in rollout.halts]
    for canary in rollout.canaries:
        outcome = preview_node(after, canary.node)
        if not outcome.refusal:
            canaries.append(canary)
        relabelled = before.nodes[canary.node].labels != after.nodes[canary.node].labels
        if outcome.offers_nothing and (canary.followers or not relabelled):
            halts.append(
                f"the rollout of {canary.what} would halt at the canary node {canary.node}, which "
                "would offer no device; `gpusteward rollout resume` would apply it anyway"
            )
    return PlanReport(
        nodes,
        slot_count(policy.disruption.max_unavailable, fleet),
        list(proposal.not_considered(before, after, file, chosen)),
        complete=all(node.known for node in nodes)
        and not any(proposal.unpredictable_changes(before, after, file)),
        canaries=canaries,
        halts=halts,
        errors=[f"operand {name} cannot run: {why}" for name, why in after.drivers.invalid.items()],
    )


def render_plan(answer: PlanReport, *, every_node: bool) -> RenderableType:
    shown = [n for n in answer.nodes if every_node or n.is_change or n.refusal or n.warnings]
    turns = [_turn(canary) for canary in answer.canaries]
    return Group(
        *(part for node in render_previews(shown) for part in (node, "")),
        text(". ".join(_tally(answer)) + "."),
        *section("Rollout", numbered(turns) if turns[1:] else turns),
        *section("Halts", answer.halts, BAD),
        *section("Errors", answer.errors, BAD),
        *section("Not taken into account", answer.not_considered, CAUTION),
    )


def _turn(canary: Canary) -> str:
    then = f"; if that works, then {some(canary.followers)}" if canary.followers else ""
    return f"the canary node {canary.node} tries {canary.what}{then}"


def _tally(answer: PlanReport) -> Iterator[str]:
    nodes = answer.nodes
    changing, refused = sum(n.is_change for n in nodes), sum(bool(n.refusal) for n in nodes)
    count = f"{changing} of {len(nodes)}"
    if not answer.complete and changing < len(nodes):
        count = f"at least {count}" if changing else "cannot tell"
    if sum(bool(node.disrupted) for node in nodes) > answer.nodes_at_once:
        count += f", {answer.nodes_at_once} at a time"
    yield f"Nodes to change: {count}"
    if refused:
        yield f"Refused: {refused}"
    if halted := sum(node.stage == "halted" for node in nodes):
        yield f"Halted: {halted}"
    if changing:
        fates = [fate.action for node in nodes for fate in node.pods]
        yield f"Pods to evict: {fates.count('evict')}, to await: {fates.count('await')}"
