"""`status`: the GPUs of a cluster."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Annotated

import typer

from gpusteward.cli import options, output
from gpusteward.cli.banner import Banner, banner_of
from gpusteward.cli.cluster import check_nodes, connected, decode_gpu_node, listed, read_policy
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.overview import Scope, answer, report
from gpusteward.cli.render.nodes import NodeSummary, summarise, urgency
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_POLICY
from gpusteward.cli.watch import watch_nodes
from gpusteward.controller.cache.nodes import node_record
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE


@connects
def status(
    cluster: ConnectionFlags,
    nodes: Annotated[
        list[str] | None, typer.Argument(help="Show only these nodes, and each of their GPUs.")
    ] = None,
    selector: options.Selector = None,
    problems: Annotated[
        bool, typer.Option("--problems", help="Leave out the nodes that are fine.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow changes.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Show a cluster's GPU nodes, problems first. Exits with 1 if any has a problem."""
    if nodes and selector:
        output.abort("give either node names or --selector, not both")
    scope = Scope(tuple(nodes or ()), selector or "", problems)

    async def work(api: Api) -> tuple[list[NodeSummary], Banner | None]:
        # Also before a watch, which would wait for ever where this can say what is wrong.
        summaries = await read_summaries(api, scope.names, scope.selector)
        banner = await _read_banner(api)
        if watch:
            await watch_nodes(api, scope, format, with_policy=banner is not None)
        return summaries, banner

    try:
        summaries, banner = connected(cluster, work)
    except KeyboardInterrupt:
        if watch:  # that is how a watch ends
            return
        raise
    banner = banner or Banner()
    output.show(answer(summaries, scope, banner), report(summaries, scope, banner), format)
    if any(each.problems for each in summaries):
        raise typer.Exit(output.NEGATIVE)


async def _read_banner(api: Api) -> Banner | None:
    """Return None for a user who may read the nodes, but not the policy."""
    try:
        return banner_of(await read_policy(api))
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        return None


async def read_summaries(
    api: Api, wanted: Sequence[str] = (), selector: str = ""
) -> list[NodeSummary]:
    gpu_nodes = {each.metadata.name: each for each in await listed(api, GPU_NODE, decode_gpu_node)}
    nodes = {n.name: n for n in await listed(api, NODE, node_record, labelSelector=selector)}
    check_nodes(wanted, nodes, gpu_nodes)
    if not gpu_nodes and not await listed(api, GPU_POLICY, bytes):
        output.abort(NO_POLICY)
    shown = nodes.keys() & gpu_nodes.keys() & set(wanted or nodes)
    return sorted((summarise(nodes[name], gpu_nodes[name]) for name in shown), key=urgency)
