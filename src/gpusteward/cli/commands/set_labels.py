"""`set`: labels nodes with a mode or a profile, and follows them until they get there."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from gpusteward.api.conditions import AWAITING_REPORT, ROLLED_BACK, ROLLOUT_HALTED
from gpusteward.api.meta import Model
from gpusteward.cli import cluster, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.plan.preview import preview_node
from gpusteward.cli.render.plan import render_preview
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.cli.view import NO_POLICY, ClusterView, Progress
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import NODE

LabelChanges = Mapping[str, str | None]  # None removes the label


class NodeResult(Model, frozen=True, omit_defaults=False):
    """How `set` has ended for one node."""

    name: str
    state: str  # as the state label, or else: refused, unchanged, labelled
    message: str


@options.with_connection_flags
def set_labels(
    target: ConnectionFlags,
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
    timeout_seconds = options.parse_timeout(timeout)
    if not changes:
        output.abort("give --mode, --profile or --unset")
    if not nodes and selector is None:
        output.abort("give node names or --selector")

    async def work(api: Api) -> list[NodeResult]:
        view = await cluster.read_view(api)
        chosen = await cluster.choose_nodes(api, view, nodes or (), selector)
        options.check_profile(profile, view.catalog.profiles)
        if view.catalog.policy is None:
            output.abort(NO_POLICY)
        if refused := _dry_run(view, chosen, changes, format):
            return refused
        await _label(api, chosen, changes)
        with ProgressDisplay(format) as display:
            if wait:
                return await _follow(api, view, chosen, changes, display, timeout_seconds)
            message = ", ".join(f"{k}={v}" if v else f"{k} removed" for k, v in changes.items())
            display.show(dict.fromkeys(chosen, ("labelled", message)))
            return [NodeResult(name, "labelled", message) for name in chosen]

    results = cluster.run(target, work)
    if format is not Format.table:
        output.emit({"nodes": results}, format)
    for result in results:
        if result.state == "pending":
            output.print_error(f"{result.name} is still pending after {timeout}: {result.message}")
    if any(result.state not in ("success", "labelled") for result in results):
        raise typer.Exit(EXIT_FAILURE)


def next_progress(
    before: Mapping[str, Progress], view: ClusterView, changes: LabelChanges
) -> dict[str, Progress]:
    """Return how far each node is with the new labels. A node that has finished stays finished."""

    def current(name: str, last: Progress) -> Progress:
        if last.state != "pending":
            return last
        if name not in view.nodes:
            return Progress("failed", "Deleted", "the node has been deleted")
        if any(view.nodes[name].labels.get(key) != value for key, value in changes.items()):
            return Progress("failed", "Relabelled", "someone else has relabelled the node since")
        if view.catalog.policy is None or name not in view.gpu_nodes:
            return Progress("pending", "", "waiting for a GPUPolicy and the node's GPUNode")
        progress = view.progress(name)
        if progress.reason in (ROLLOUT_HALTED, ROLLED_BACK):  # only a person ends either
            return progress._replace(state="failed")
        # Each write by the controller leaves the agent a moment behind, which is not worth showing.
        return last if progress.reason == AWAITING_REPORT and last.since else progress

    return {name: current(name, last) for name, last in before.items()}


def _dry_run(
    view: ClusterView, chosen: Sequence[str], changes: LabelChanges, format: Format
) -> list[NodeResult]:
    """Preview the change, and print its refusals or else its warnings.

    Returns a result for every node if any node would refuse, and otherwise none.
    """
    after = view.relabelled(changes, chosen)
    previews = [preview_node(after, name) for name in chosen]
    if refused := [node for node in previews if node.refusal]:
        if format is Format.table:
            output.console().print(*map(render_preview, refused), sep="\n")
        output.print_error("the request is refused, and no node was labelled")
        return [
            NodeResult(node.name, "refused" if node.refusal else "unchanged", node.refusal)
            for node in previews
        ]
    if view.controller_absence:
        output.warn(view.controller_absence)
    for node in previews:
        for warning in (*node.scope, *node.warnings):
            output.warn(f"{node.name}: {warning}")
    return []


async def _label(api: Api, chosen: Sequence[str], changes: LabelChanges) -> None:
    for index, name in enumerate(chosen):
        try:
            # Not an apply: the controller would take the labels for its own, and remove them.
            await api.send("PATCH", NODE.path(name), {"metadata": {"labels": changes}}, MERGE)
        except ApiError as error:
            done = ", ".join(chosen[:index]) or "none"
            output.abort(f"cannot label {name}: {error}; nodes labelled so far: {done}")


async def _follow(
    api: Api,
    view: ClusterView,
    chosen: Sequence[str],
    changes: LabelChanges,
    display: ProgressDisplay,
    timeout: float,
) -> list[NodeResult]:
    """Show the nodes' progress until none is pending, or the time runs out."""
    nodes = dict.fromkeys(chosen, Progress("pending", "", "waiting for the API server"))

    def is_done(current: ClusterView) -> bool:
        nodes.update(next_progress(nodes, current, changes))
        display.show({name: (node.state, node.message) for name, node in nodes.items()})
        return all(node.state != "pending" for node in nodes.values())

    await cluster.watch_nodes_until(api, view, chosen, timeout, is_done)
    return [NodeResult(name, node.state, node.message) for name, node in nodes.items()]
