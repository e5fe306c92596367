"""Puts the result of `plan` together, from the cluster before and after a change. No I/O."""

from collections.abc import Sequence

from gpusteward.api.labels import PRESENT_LABEL
from gpusteward.api.meta import Model
from gpusteward.api.policy import PolicySpec
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.preview import NodePreview, preview_in_rollout, preview_node
from gpusteward.cli.plan.rollout import Canary, NodeStage, preview_rollout
from gpusteward.cli.view import ClusterView
from gpusteward.controller.budget import slot_count
from gpusteward.controller.rollout.halts import describe_halt


class PlanReport(Model, frozen=True, omit_defaults=False):
    """The result of `plan`."""

    nodes: list[NodePreview]
    nodes_at_once: int
    not_considered: list[str]
    complete: bool  # False if nodes may change in ways that are not shown
    canaries: list[Canary]
    halts: list[str]  # what is halted, or would be
    errors: list[str]  # drivers whose settings cannot work

    @property
    def is_failure(self) -> bool:
        return bool(self.errors) or any(node.refusal or not node.known for node in self.nodes)


def build_report(
    before: ClusterView, after: ClusterView, files: InputFiles, chosen: Sequence[str], now: float
) -> PlanReport:
    """Return the report for the chosen nodes, without pods. Its rollout is the whole cluster's."""
    policy, rollout = after.catalog.policy or PolicySpec(), preview_rollout(before, after, now)
    nodes = [
        preview_in_rollout(after, name, rollout.nodes.get(name, NodeStage())) for name in chosen
    ]
    fleet_size = sum(node.labels.get(PRESENT_LABEL) == "true" for node in after.nodes.values())
    canaries, halts = [], [describe_halt(halt) for halt in rollout.halts]
    for canary in rollout.canaries:
        preview = preview_node(after, canary.node)
        if not preview.refusal:
            canaries.append(canary)
        relabelled = before.nodes[canary.node].labels != after.nodes[canary.node].labels
        if preview.offers_nothing and (canary.followers or not relabelled):
            halts.append(
                f"the rollout of {canary.what} would halt at the canary node {canary.node}, which "
                "would offer no device; `gpusteward rollout resume` would apply it anyway"
            )
    return PlanReport(
        nodes,
        slot_count(policy.disruption.max_unavailable, fleet_size),
        list(proposal.not_considered(before, after, files, chosen)),
        complete=all(node.known for node in nodes)
        and not any(proposal.unpredictable_changes(before, after, files)),
        canaries=canaries,
        halts=halts,
        errors=[f"operand {name} cannot run: {why}" for name, why in after.drivers.invalid.items()],
    )
