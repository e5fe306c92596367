"""`set`: label nodes with a mode or a profile, and follow them until they get there."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from gpusteward.api.meta import Model
from gpusteward.api.names import NO_REPORT, ROLLED_BACK, ROLLOUT_HALTED
from gpusteward.cli import options, output
from gpusteward.cli.cluster import choose, connected, read_view
from gpusteward.cli.follow import follow
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.plan.preview import preview_node, render_preview
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_POLICY, ClusterView, Progress
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import NODE

Changes = Mapping[str, str | None]


class NodeResult(Model, frozen=True, omit_defaults=False):
    name: str
    state: str  # as the state label, or else: refused, unchanged, labelled
    message: str


@connects
def set_labels(
    cluster: ConnectionFlags,
    nodes: Annotated[list[str] | None, typer.Argument(help="The nodes' names.")] = None,
    selector: options.Selector = None,
    mode: options.ModeOption = None,
    profile: options.Profile = None,
    unset: options.Unset = None,
    wait: Annotated[bool, typer.Option(help="Follow the nodes until they get there.")] = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Give nodes a mode or a profile. Exits with 1 if one is refused, fails or takes too long."""
    changes = options.label_changes(mode, profile, unset)
    patience = options.timeout_seconds(timeout)
    if not changes:
        output.abort("give --mode, --profile or --unset")
    if not nodes and selector is None:
        output.abort("give node names or --selector")

    async def work(api: Api) -> list[NodeResult]:
        view = await read_view(api)
        chosen = await choose(api, view, nodes or (), selector)
        options.check_profile(profile, view.catalog.profiles)
        if view.catalog.policy is None:
            output.abort(NO_POLICY)
        if refused := _vet(view, chosen, changes, format):
            return refused
        await _label(api, chosen, changes)
        with ProgressDisplay(format) as progress:
            if wait:
                return await _follow(api, view, chosen, changes, progress, patience)
            said = ", ".join(f"{k}={v}" if v else f"{k} removed" for k, v in changes.items())
            progress.show(dict.fromkeys(chosen, ("labelled", said)))
            return [NodeResult(name, "labelled", said) for name in chosen]

    outcomes = connected(cluster, work)
    if format is not Format.table:
        output.emit({"nodes": outcomes}, format)
    for each in outcomes:
        if each.state == "pending":
            output.print_error(f"{each.name} is still pending after {timeout}: {each.message}")
    if any(each.state not in ("success", "labelled") for each in outcomes):
        raise typer.Exit(output.NEGATIVE)


def _vet(
    view: ClusterView, chosen: Sequence[str], changes: Changes, format: Format
) -> list[NodeResult]:
    """Return an outcome for every node if any refuses the request, and otherwise none."""
    after = view.relabelled(changes, chosen)
    forecasts = [preview_node(after, name) for name in chosen]
    if refused := [each for each in forecasts if each.refusal]:
        if format is Format.table:
            output.console().print(*map(render_preview, refused), sep="\n")
        output.print_error("the request is refused, and no node was labelled")
        return [
            NodeResult(each.name, "refused" if each.refusal else "unchanged", each.refusal)
            for each in forecasts
        ]
    if view.controller_absence:
        output.warn(view.controller_absence)
    for each in forecasts:
        for warning in (*each.scope, *each.warnings):
            output.warn(f"{each.name}: {warning}")
    return []


async def _label(api: Api, chosen: Sequence[str], changes: Changes) -> None:
    for place, name in enumerate(chosen):
        try:
            # Not an apply: the controller would take the labels for its own, and remove them.
            await api.send("PATCH", NODE.path(name), {"metadata": {"labels": changes}}, MERGE)
        except ApiError as error:
            done = ", ".join(chosen[:place]) or "none"
            output.abort(f"cannot label {name}: {error}; nodes labelled so far: {done}")


async def _follow(
    api: Api,
    view: ClusterView,
    chosen: Sequence[str],
    changes: Changes,
    progress: ProgressDisplay,
    patience: float,
) -> list[NodeResult]:
    standings = dict.fromkeys(chosen, Progress("pending", "", "waiting for the API server"))

    def is_over(present: ClusterView) -> bool:
        nonlocal standings
        standings = next_progress(standings, present, changes)
        progress.show({k: (v.state, v.message) for k, v in standings.items()})
        return all(each.state != "pending" for each in standings.values())

    await follow(api, view, chosen, patience, is_over)
    return [NodeResult(name, each.state, each.message) for name, each in standings.items()]


def next_progress(
    before: Mapping[str, Progress], view: ClusterView, changes: Changes
) -> dict[str, Progress]:
    """Return how far each node is with these labels. One that has got there is not asked again."""

    def now(name: str, last: Progress) -> Progress:
        if name not in view.nodes:
            return Progress("failed", "Deleted", "the node has been deleted")
        if any(view.nodes[name].labels.get(key) != value for key, value in changes.items()):
            return Progress("failed", "Relabelled", "someone else has relabelled the node since")
        if view.catalog.policy is None or name not in view.gpu_nodes:
            return Progress("pending", "", "waiting for a GPUPolicy and the node's GPUNode")
        standing = view.standing(name)
        if standing.reason in (ROLLOUT_HALTED, ROLLED_BACK):  # only a person ends either
            return standing._replace(state="failed")
        # Each word from the controller leaves the agent a moment behind, which is no news.
        return last if standing.reason == NO_REPORT and last.since else standing

    return {name: now(name, it) if it.state == "pending" else it for name, it in before.items()}
