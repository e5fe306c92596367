"""`status`: shows the GPU nodes of a cluster, once or as they change."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live

from gpusteward.api.policy import POLICY_NAME
from gpusteward.cli import cluster, options, output
from gpusteward.cli.cluster import decode_gpu_node, decode_policy, list_objects
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import BAD, Format, FormatOption, text
from gpusteward.cli.render import overview
from gpusteward.cli.render.nodes import NodeSummary, summarise, urgency
from gpusteward.cli.render.overview import NodeFilter, PolicySummary, summarise_policy
from gpusteward.cli.view import NO_POLICY
from gpusteward.controller.cache.nodes import node_record
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE

_REDRAW_INTERVAL = 0.25


class _Frame(NamedTuple):
    """What a watch shows at one moment."""

    nodes: list[NodeSummary]
    policy: PolicySummary
    outage: str  # why the rest may be out of date


@options.with_connection_flags
def status(
    target: ConnectionFlags,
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
    node_filter = NodeFilter(tuple(nodes or ()), selector or "", problems)

    async def work(api: Api) -> tuple[list[NodeSummary], PolicySummary]:
        # Also before a watch, which would wait for ever where this can say what is wrong.
        summaries = await read_summaries(api, node_filter.names, node_filter.selector)
        policy = await _read_policy(api)
        if watch:
            await _watch(api, node_filter, format, with_policy=policy is not None)
        return summaries, policy or PolicySummary()

    try:
        summaries, policy = cluster.run(target, work)
    except KeyboardInterrupt:
        if watch:  # that is how a watch ends
            return
        raise
    output.show(
        overview.for_programs(summaries, node_filter, policy),
        overview.render_cluster(summaries, node_filter, policy),
        format,
    )
    if any(node.problems for node in summaries):
        raise typer.Exit(EXIT_FAILURE)


async def read_summaries(
    api: Api, named: Sequence[str] = (), selector: str = ""
) -> list[NodeSummary]:
    """Read and summarise the named or selected GPU nodes, or else all, the most urgent first."""
    gpu_nodes = {n.metadata.name: n for n in await list_objects(api, GPU_NODE, decode_gpu_node)}
    nodes = {n.name: n for n in await list_objects(api, NODE, node_record, labelSelector=selector)}
    cluster.check_gpu_nodes(named, nodes, gpu_nodes)
    if not gpu_nodes and not await list_objects(api, GPU_POLICY, bytes):
        output.abort(NO_POLICY)
    shown = nodes.keys() & gpu_nodes.keys() & set(named or nodes)
    return sorted((summarise(nodes[name], gpu_nodes[name]) for name in shown), key=urgency)


async def _read_policy(api: Api) -> PolicySummary | None:
    """Summarise the policy. None for a user who may read the nodes, but not the policy."""
    try:
        return summarise_policy(await cluster.read_policy(api))
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        return None


async def _watch(api: Api, node_filter: NodeFilter, format: Format, *, with_policy: bool) -> None:
    """Redraw a terminal in place, or elsewhere print what changes, until interrupted."""
    console = output.console()
    logging.getLogger("gpusteward.kube").setLevel(logging.ERROR)  # an outage is shown once, here
    async with contextlib.aclosing(_frames(api, node_filter, with_policy)) as frames:
        if format is Format.table and console.is_terminal and not console.is_dumb_terminal:
            await _redraw(frames, node_filter, console)
        else:
            await _print_changes(frames, node_filter, format, console)


async def _frames(
    api: Api, node_filter: NodeFilter, with_policy: bool
) -> AsyncGenerator[_Frame, None]:
    """Yield the cluster at each tick. Only the nodes that have changed are summarised again."""
    changed: set[str] = set()

    def on_change(name: str, *_: object) -> None:
        changed.add(name)

    selectors = {"labelSelector": node_filter.selector}
    nodes = Informer(api, NODE.path(), node_record, on_change, selectors)
    gpu_nodes = Informer(api, GPU_NODE.path(), decode_gpu_node, on_change)
    policies = Informer(api, GPU_POLICY.path(), decode_policy, lambda *_: None)
    informers: list[Informer[Any]] = [nodes, gpu_nodes, *[policies] * with_policy]
    tasks = [asyncio.create_task(informer.run()) for informer in informers]
    summaries: dict[str, NodeSummary] = {}
    ordered: list[NodeSummary] = []
    try:
        await asyncio.gather(*(informer.synced.wait() for informer in informers))
        while not (ended := [task for task in tasks if task.done()]):
            for name in changed.intersection(node_filter.names or changed):
                summaries.pop(name, None)
                if name in nodes.items and name in gpu_nodes.items:
                    summaries[name] = summarise(nodes.items[name], gpu_nodes.items[name])
            ordered = sorted(summaries.values(), key=urgency) if changed else ordered
            changed.clear()
            error = nodes.outage or gpu_nodes.outage
            outage = f"out of date: {cluster.describe_error(error)}" if error else ""
            yield _Frame(ordered, summarise_policy(policies.items.get(POLICY_NAME)), outage)
            await asyncio.sleep(_REDRAW_INTERVAL)
        ended[0].result()
    finally:
        for task in tasks:
            task.cancel()


async def _redraw(frames: AsyncIterator[_Frame], node_filter: NodeFilter, console: Console) -> None:
    drawn = None
    with Live(console=console, auto_refresh=False) as live:
        async for frame in frames:
            if drawn != (frame, console.size):
                drawn = frame, console.size
                live.update(_fit_to_screen(frame, node_filter, console), refresh=True)


def _fit_to_screen(frame: _Frame, node_filter: NodeFilter, console: Console) -> RenderableType:
    """Lay out the whole result if it fits the screen, and otherwise a line for each node."""
    top = [text(frame.outage, BAD)] if frame.outage else []
    height = console.height - 1 - len(console.render_lines(Group(*top)))
    if len(node_filter.shown(frame.nodes)) < height:
        whole = overview.render_cluster(frame.nodes, node_filter, frame.policy)
        if len(console.render_lines(whole)) <= height:
            return Group(*top, whole)
    lines = frame.policy.banner()[: max(height - 2, 0)]
    lines += overview.screenful(frame.nodes, node_filter, height - len(lines))
    for line in lines:
        line.truncate(console.width, overflow="ellipsis")
    return Group(*top, *lines)


async def _print_changes(
    frames: AsyncIterator[_Frame], node_filter: NodeFilter, format: Format, console: Console
) -> None:
    """Print the whole result at each change for a program. For a log, print it once, then lines."""
    last_nodes, last_policy, last_outage = None, PolicySummary(), ""
    async for nodes, policy, outage in frames:
        if outage and not last_outage:
            output.warn(outage)
        last_outage = outage
        if (nodes, policy) == (last_nodes, last_policy):
            continue
        if format is not Format.table:
            print("---\n" * (format is Format.yaml), end="")
            output.emit(overview.for_programs(nodes, node_filter, policy), format)
        elif last_nodes is None:
            console.print(overview.render_cluster(nodes, node_filter, policy), "")
        else:
            banner = (line for line in policy.banner() if line not in last_policy.banner())
            for line in (*banner, *overview.changed_lines(last_nodes, nodes, node_filter)):
                console.print(line)
        last_nodes, last_policy = nodes, policy
