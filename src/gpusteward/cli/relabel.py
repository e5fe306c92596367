"""`set`: label nodes with a mode or a profile, and follow them until they get there."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from gpusteward.api.meta import Model
from gpusteward.api.names import NO_REPORT, ROLLED_BACK, ROLLOUT_HALTED
from gpusteward.cli import options, output
from gpusteward.cli.connection import choose, connected, read_view
from gpusteward.cli.follow import follow
from gpusteward.cli.forecast import forecast, render
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.progress import Progress
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_POLICY, Standing, View
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.config import Target
from gpusteward.kube.kinds import NODE

Changes = Mapping[str, str | None]


class Outcome(Model, frozen=True, omit_defaults=False):
    name: str
    state: str  # as the state label, or else: refused, unchanged, labelled
    message: str


@connects
def set_labels(
    cluster: Target,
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
        output.refuse("give --mode, --profile or --unset")
    if not nodes and selector is None:
        output.refuse("give node names or --selector")

    async def work(api: Api) -> list[Outcome]:
        view = await read_view(api)
        chosen = await choose(api, view, nodes or (), selector)
        options.check_profile(profile, view.catalog.profiles)
        if view.catalog.policy is None:
            output.refuse(NO_POLICY)
        if refused := _vet(view, chosen, changes, format):
            return refused
        await _label(api, chosen, changes)
        with Progress(format) as progress:
            if wait:
                return await _follow(api, view, chosen, changes, progress, patience)
            said = ", ".join(f"{k}={v}" if v else f"{k} removed" for k, v in changes.items())
            progress.show(dict.fromkeys(chosen, ("labelled", said)))
            return [Outcome(name, "labelled", said) for name in chosen]

    outcomes = connected(cluster, work)
    if format is not Format.table:
        output.emit({"nodes": outcomes}, format)
    for each in outcomes:
        if each.state == "pending":
            output.complain(f"{each.name} is still pending after {timeout}: {each.message}")
    if any(each.state not in ("success", "labelled") for each in outcomes):
        raise typer.Exit(output.NEGATIVE)


def _vet(view: View, chosen: Sequence[str], changes: Changes, format: Format) -> list[Outcome]:
    """Return an outcome for every node if any refuses the request, and otherwise none."""
    after = view.relabelled(changes, chosen)
    forecasts = [forecast(after, name) for name in chosen]
    if refused := [each for each in forecasts if each.refusal]:
        if format is Format.table:
            output.console().print(*map(render, refused), sep="\n")
        output.complain("the request is refused, and no node was labelled")
        return [
            Outcome(each.name, "refused" if each.refusal else "unchanged", each.refusal)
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
            output.refuse(f"cannot label {name}: {error}; nodes labelled so far: {done}")


async def _follow(
    api: Api,
    view: View,
    chosen: Sequence[str],
    changes: Changes,
    progress: Progress,
    patience: float,
) -> list[Outcome]:
    standings = dict.fromkeys(chosen, Standing("pending", "", "waiting for the API server"))

    def is_over(present: View) -> bool:
        nonlocal standings
        standings = advanced(standings, present, changes)
        progress.show({k: (v.state, v.message) for k, v in standings.items()})
        return all(each.state != "pending" for each in standings.values())

    await follow(api, view, chosen, patience, is_over)
    return [Outcome(name, each.state, each.message) for name, each in standings.items()]


def advanced(before: Mapping[str, Standing], view: View, changes: Changes) -> dict[str, Standing]:
    """Return how far each node is with these labels. One that has got there is not asked again."""

    def now(name: str, last: Standing) -> Standing:
        if name not in view.nodes:
            return Standing("failed", "Deleted", "the node has been deleted")
        if any(view.nodes[name].labels.get(key) != value for key, value in changes.items()):
            return Standing("failed", "Relabelled", "someone else has relabelled the node since")
        if view.catalog.policy is None or name not in view.gpu_nodes:
            return Standing("pending", "", "waiting for a GPUPolicy and the node's GPUNode")
        standing = view.standing(name)
        if standing.reason in (ROLLOUT_HALTED, ROLLED_BACK):  # only a person ends either
            return standing._replace(state="failed")
        # Each word from the controller leaves the agent a moment behind, which is no news.
        return last if standing.reason == NO_REPORT and last.since else standing

    return {name: now(name, it) if it.state == "pending" else it for name, it in before.items()}
