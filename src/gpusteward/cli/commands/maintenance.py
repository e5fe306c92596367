"""`drain`, `release` and `revalidate`: annotate a node, and follow its GPUs until it is done."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from gpusteward.cli import maintenance, options, output
from gpusteward.cli.annotations import edit_annotations
from gpusteward.cli.cluster import choose, connected, read_view
from gpusteward.cli.failures import explained
from gpusteward.cli.follow import follow
from gpusteward.cli.maintenance import GpuResult, MaintenanceError, Operation
from gpusteward.cli.node_rollout import unpause
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.render.layout_chart import some
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.cli.target import connects
from gpusteward.cli.view import ClusterView
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import NODE

Outcomes = dict[str, list[GpuResult]]  # by node

_Node = Annotated[str, typer.Argument(help="The node's name.")]
_GPU_OPTION = typer.Option(
    "--gpu",
    metavar="ID",
    help="An index, vendor/index, PCI address, UUID or device id. It may be repeated.",
)


@connects
def drain(
    cluster: ConnectionFlags,
    node: _Node,
    gpus: Annotated[list[str], _GPU_OPTION],
    wait: Annotated[bool, typer.Option(help="Follow the GPUs until no pod holds them.")] = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Take a GPU out of service until it is released. Exits with 1 if that takes too long."""
    _give_one(
        lambda view: maintenance.drain(view, node, gpus), node, wait, timeout, cluster, format
    )


@connects
def release(
    cluster: ConnectionFlags,
    node: Annotated[str | None, typer.Argument(help="The node's name.")] = None,
    gpus: Annotated[list[str] | None, _GPU_OPTION] = None,
    every: Annotated[
        bool,
        typer.Option(
            "--all", help="Every quarantined or troubled GPU, of the node or else of all nodes."
        ),
    ] = False,
    selector: Annotated[
        str | None, typer.Option("--selector", "-l", help="As --all, on the nodes with this label.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the GPUs until they have a verdict.")] = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Give a drained or quarantined GPU a fresh start. Exits with 1 unless it then passes.

    With --all or --selector, a drained GPU stays drained and keeps its record, since somebody has
    taken it out on purpose. Only --gpu ends a drain.
    """
    token, many = _token(), every or selector is not None
    if node and gpus and not many:

        def order(view: ClusterView) -> Operation:
            return maintenance.release(view, node, gpus, token)

        return _give_one(order, node, wait, timeout, cluster, format)
    if gpus or not many:
        output.abort("give either a node and --gpu, or --all, or --selector")

    def order_for(view: ClusterView, name: str) -> Operation | None:
        if drained := [gpu.title for gpu in maintenance.drained_gpus(view, name)]:
            output.warn(f"{name}: left drained: {some(drained)}; only --gpu ends a drain")
        return maintenance.release_all(view, name, token)

    named = [node] if node else []
    outcomes = _give(order_for, named, selector, wait, timeout, cluster, format, many=True)
    if format is not Format.table:
        output.emit({"nodes": [{"node": k, "gpus": v} for k, v in outcomes.items()]}, format)
    elif not outcomes:
        print("No GPU is quarantined or in trouble.")
    return _conclude(_rows(outcomes, many=True), outcomes, timeout)


@connects
def revalidate(
    cluster: ConnectionFlags,
    node: _Node,
    wait: Annotated[bool, typer.Option(help="Follow the GPUs until they have a verdict.")] = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Have a node prove its GPUs anew. Exits with 1 unless they all pass."""
    _give_one(
        lambda view: maintenance.revalidate(view, node, _token()),
        node,
        wait,
        timeout,
        cluster,
        format,
    )


def _token() -> str:
    return secrets.token_hex(6)


def _give_one(
    make: Callable[[ClusterView], Operation],
    node: str,
    wait: bool,
    timeout: str,
    cluster: ConnectionFlags,
    format: Format,
) -> None:
    outcomes = _give(lambda view, _: make(view), [node], None, wait, timeout, cluster, format)
    if format is not Format.table:
        output.emit({"node": node, "gpus": outcomes[node]}, format)
    _conclude(_rows(outcomes, many=False), outcomes, timeout)


def _give(
    make: Callable[[ClusterView, str], Operation | None],
    nodes: Sequence[str],
    selector: str | None,
    wait: bool,
    timeout: str,
    cluster: ConnectionFlags,
    format: Format,
    *,
    many: bool = False,
) -> Outcomes:
    """Annotate each chosen node that `make` has an order for, and follow them all."""
    patience = options.timeout_seconds(timeout)

    async def work(api: Api) -> Outcomes:
        view, given = await read_view(api), dict[str, Operation]()
        for node in await choose(api, view, nodes, selector):
            so_far = f"; nodes annotated so far: {some(list(given))}" if given else ""
            try:
                if order := make(view, node):
                    await annotate(api, node, order)
                    given[node] = order
            except MaintenanceError as error:
                output.abort(f"{node}: " * many + f"{error}{so_far}")
            except ApiError as error:
                output.abort(f"cannot annotate {node}: {explained(error)}{so_far}")
        for warning in dict.fromkeys(w for each in given.items() for w in _warnings(view, *each)):
            output.warn(warning)
        with ProgressDisplay(format, "GPU") as progress:

            def show(outcomes: Outcomes) -> None:
                rows = _rows(outcomes, many=many).items()
                progress.show({name: (row.state, row.message) for name, row in rows})

            if wait and given:
                return await _follow(api, view, given, show, patience)
            outcomes = {
                node: order.everywhere(
                    "annotated", "", f"`gpusteward status {node}` shows how it goes"
                )
                for node, order in given.items()
            }
            show(outcomes)
            return outcomes

    return connected(cluster, work)


def _rows(outcomes: Outcomes, *, many: bool) -> dict[str, GpuResult]:
    return {
        f"{node}: " * many + outcome.name: outcome
        for node, own in outcomes.items()
        for outcome in own
    }


def _conclude(rows: Mapping[str, GpuResult], outcomes: Outcomes, timeout: str) -> None:
    for name, row in rows.items():
        if row.state == "pending":
            output.print_error(f"{name} is still pending after {timeout}: {row.message}")
    unfinished = [
        node
        for node, own in outcomes.items()
        if any(outcome.state not in ("success", "annotated") for outcome in own)
    ]
    if unfinished:
        others = f", and likewise for {some(unfinished[1:])}" if unfinished[1:] else ""
        output.print_error(f"see `gpusteward explain {unfinished[0]}` for what to do next{others}")
        raise typer.Exit(output.NEGATIVE)


async def annotate(api: Api, node: str, order: Operation) -> None:
    """Raises ApiError and OrderError."""
    await edit_annotations(api, NODE.path(node), order.annotations)


def _warnings(view: ClusterView, node: str, order: Operation) -> Iterator[str]:
    if view.controller_absence:
        yield view.controller_absence
    request, drains = view.request(node), isinstance(order, maintenance.Drain)
    if request.paused:
        yield f"{node} is paused: {order.pause_means()} until {unpause(node)}"
    if request.observe_only and drains:
        yield "the policy has observeOnly, so the other operator goes on offering the GPU"
    if view.catalog.policy is None and drains:
        yield "there is no GPUPolicy, so no pod is evicted; create one named default"


async def _follow(
    api: Api,
    view: ClusterView,
    given: Mapping[str, Operation],
    show: Callable[[Outcomes], None],
    patience: float,
) -> Outcomes:
    waiting = "pending", "", "waiting for the API server"
    outcomes = {node: order.everywhere(*waiting) for node, order in given.items()}

    def is_pending(node: str) -> bool:
        return any(outcome.state == "pending" for outcome in outcomes[node])

    def is_over(present: ClusterView) -> bool:
        for node in filter(is_pending, given):
            outcomes[node] = maintenance.next_results(outcomes[node], present, node, given[node])
        show(outcomes)
        return not any(map(is_pending, given))

    await follow(api, view, list(given), patience, is_over)
    return outcomes
