"""`status --watch`: redraws a terminal in place, and elsewhere prints what has changed."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live

from gpusteward.api.policy import POLICY_NAME
from gpusteward.cli import output, overview
from gpusteward.cli.banner import Banner, banner_of
from gpusteward.cli.cluster import decode_gpu_node, decode_policy
from gpusteward.cli.failures import explained
from gpusteward.cli.output import BAD, Format, text
from gpusteward.cli.overview import Scope
from gpusteward.cli.render.nodes import NodeSummary, summarise, urgency
from gpusteward.controller.cache.nodes import node_record
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE

_REDRAW = 0.25

Moment = tuple[list[NodeSummary], Banner, str]  # last, why the others may be out of date


async def watch_nodes(api: Api, scope: Scope, format: Format, *, with_policy: bool) -> None:
    console = output.console()
    logging.getLogger("gpusteward.kube").setLevel(logging.ERROR)  # an outage is told once, here
    async with contextlib.aclosing(_moments(api, scope, with_policy)) as moments:
        if format is Format.table and console.is_terminal and not console.is_dumb_terminal:
            await _redraw(moments, scope, console)
        else:
            await _append(moments, scope, format, console)


async def _moments(api: Api, scope: Scope, with_policy: bool) -> AsyncGenerator[Moment, None]:
    """Yield the cluster at each tick. Only the nodes that have changed are summed up again."""
    changed: set[str] = set()

    def note(name: str, *_: object) -> None:
        changed.add(name)

    nodes = Informer(api, NODE.path(), node_record, note, {"labelSelector": scope.selector})
    gpu_nodes = Informer(api, GPU_NODE.path(), decode_gpu_node, note)
    policies = Informer(api, GPU_POLICY.path(), decode_policy, lambda *_: None)
    informers: list[Informer[Any]] = [nodes, gpu_nodes, *[policies] * with_policy]
    tasks = [asyncio.create_task(informer.run()) for informer in informers]
    summaries: dict[str, NodeSummary] = {}
    ordered: list[NodeSummary] = []
    try:
        await asyncio.gather(*(informer.synced.wait() for informer in informers))
        while not (ended := [task for task in tasks if task.done()]):
            for name in changed.intersection(scope.names or changed):
                summaries.pop(name, None)
                if name in nodes.items and name in gpu_nodes.items:
                    summaries[name] = summarise(nodes.items[name], gpu_nodes.items[name])
            ordered = sorted(summaries.values(), key=urgency) if changed else ordered
            changed.clear()
            outage = nodes.outage or gpu_nodes.outage
            banner = banner_of(policies.items.get(POLICY_NAME))
            yield ordered, banner, f"out of date: {explained(outage)}" if outage else ""
            await asyncio.sleep(_REDRAW)
        ended[0].result()
    finally:
        for task in tasks:
            task.cancel()


async def _redraw(moments: AsyncIterator[Moment], scope: Scope, console: Console) -> None:
    drawn = None
    with Live(console=console, auto_refresh=False) as live:
        async for nodes, banner, outage in moments:
            if drawn != (drawn := (nodes, banner, outage, console.size)):
                live.update(_fitted(nodes, banner, outage, scope, console), refresh=True)


def _fitted(
    nodes: Sequence[NodeSummary], banner: Banner, outage: str, scope: Scope, console: Console
) -> RenderableType:
    top = [text(outage, BAD)] if outage else []
    height = console.height - 1 - len(console.render_lines(Group(*top)))
    if len(scope.shown(nodes)) < height:
        whole = overview.report(nodes, scope, banner)
        if len(console.render_lines(whole)) <= height:
            return Group(*top, whole)
    lines = banner.lines()[: max(height - 2, 0)]
    lines += overview.screenful(nodes, scope, height - len(lines))
    for line in lines:
        line.truncate(console.width, overflow="ellipsis")
    return Group(*top, *lines)


async def _append(
    moments: AsyncIterator[Moment], scope: Scope, format: Format, console: Console
) -> None:
    """A program gets the whole answer at each change. A log gets it once, and then single lines."""
    last, last_banner, told = None, Banner(), ""
    async for nodes, banner, outage in moments:
        if outage and not told:
            output.warn(outage)
        told = outage
        if (nodes, banner) == (last, last_banner):
            continue
        if format is not Format.table:
            print("---\n" * (format is Format.yaml), end="")
            output.emit(overview.answer(nodes, scope, banner), format)
        elif last is None:
            console.print(overview.report(nodes, scope, banner), "")
        else:
            new = (line for line in banner.lines() if line not in last_banner.lines())
            for line in (*new, *overview.changes(last, nodes, scope)):
                console.print(line)
        last, last_banner = nodes, banner
