"""`drain`, `release` and `revalidate`: annotate nodes, and follow their GPUs until that is done."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from gpusteward.cli import cluster, maintenance, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.maintenance import GpuResult, MaintenanceError, Operation
from gpusteward.cli.output import Format, FormatOption, short_list
from gpusteward.cli.render.health import unpause_command
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.cli.view import ClusterView
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import NODE

Results = dict[str, list[GpuResult]]  # by node
MakeOperation = Callable[[ClusterView, str], Operation | None]  # None skips the node

_Node = Annotated[str, typer.Argument(help="The node's name.")]
_WaitForVerdict = Annotated[bool, typer.Option(help="Follow the GPUs until they have a verdict.")]
_GPU_OPTION = typer.Option(
    "--gpu",
    metavar="ID",
    help="An index, vendor/index, PCI address, UUID or device id. It may be repeated.",
)


@options.with_connection_flags
def drain(
    target: ConnectionFlags,
    node: _Node,
    gpus: Annotated[list[str], _GPU_OPTION],
    wait: Annotated[bool, typer.Option(help="Follow the GPUs until no pod holds them.")] = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Take a GPU out of service until it is released. Exits with 1 if that takes too long."""
    runner = _Runner(target, wait, timeout, format)
    runner.run(lambda view, name: maintenance.drain(view, name, gpus), [node])


@options.with_connection_flags
def release(
    target: ConnectionFlags,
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
    wait: _WaitForVerdict = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Give a drained or quarantined GPU a fresh start. Exits with 1 unless it then passes.

    With --all or --selector, a drained GPU stays drained and keeps its record, since somebody has
    taken it out on purpose. Only --gpu ends a drain.
    """
    token, in_bulk = _new_token(), every or selector is not None
    runner = _Runner(target, wait, timeout, format, in_bulk)

    def release_all(view: ClusterView, name: str) -> Operation | None:
        if drained := [gpu.title for gpu in maintenance.drained_gpus(view, name)]:
            output.warn(f"{name}: left drained: {short_list(drained)}; only --gpu ends a drain")
        return maintenance.release_all(view, name, token)

    if node and gpus and not in_bulk:
        runner.run(lambda view, name: maintenance.release(view, name, gpus, token), [node])
    elif in_bulk and not gpus:
        runner.run(release_all, [node] if node else [], selector)
    else:
        output.abort("give either a node and --gpu, or --all, or --selector")


@options.with_connection_flags
def revalidate(
    target: ConnectionFlags,
    node: _Node,
    wait: _WaitForVerdict = True,
    timeout: options.Timeout = "15m",
    format: FormatOption = Format.table,
) -> None:
    """Have a node prove its GPUs anew. Exits with 1 unless they all pass."""
    runner = _Runner(target, wait, timeout, format)
    runner.run(lambda view, name: maintenance.revalidate(view, name, _new_token()), [node])


async def annotate(api: Api, node: str, operation: Operation) -> None:
    """Ask a node for an operation. Raises ApiError and MaintenanceError."""
    await cluster.edit_annotations(api, NODE.path(node), operation.annotations)


@dataclass(frozen=True)
class _Runner:
    """Carries out any of the three commands, with the flags that they share."""

    target: ConnectionFlags
    wait: bool
    timeout: str
    format: Format
    in_bulk: bool = False  # any number of nodes, so messages name the node

    def run(self, make: MakeOperation, nodes: Sequence[str], selector: str | None = None) -> None:
        """Annotate the chosen nodes, follow their GPUs, and print the results."""
        timeout = options.parse_timeout(self.timeout)

        async def work(api: Api) -> Results:
            view = await cluster.read_view(api)
            chosen = await cluster.choose_nodes(api, view, nodes, selector)
            operations = await self._annotate_all(api, view, chosen, make)
            for warning in dict.fromkeys(_warnings(view, operations)):
                output.warn(warning)
            with ProgressDisplay(self.format, "GPU") as display:
                if self.wait and operations:
                    return await self._follow(api, view, operations, display, timeout)
                results = {
                    node: operation.uniform_results(
                        "annotated", "", f"`gpusteward status {node}` shows how it goes"
                    )
                    for node, operation in operations.items()
                }
                self._show(display, results)
                return results

        self._finish(cluster.run(self.target, work))

    async def _annotate_all(
        self, api: Api, view: ClusterView, chosen: Sequence[str], make: MakeOperation
    ) -> dict[str, Operation]:
        operations: dict[str, Operation] = {}
        for node in chosen:
            done = f"; nodes annotated so far: {short_list([*operations])}" if operations else ""
            try:
                if operation := make(view, node):
                    await annotate(api, node, operation)
                    operations[node] = operation
            except MaintenanceError as error:
                output.abort(f"{self._prefix(node)}{error}{done}")
            except ApiError as error:
                output.abort(f"cannot annotate {node}: {cluster.describe_error(error)}{done}")
        return operations

    async def _follow(
        self,
        api: Api,
        view: ClusterView,
        operations: Mapping[str, Operation],
        display: ProgressDisplay,
        timeout: float,
    ) -> Results:
        """Show the GPUs' progress until none is pending, or the time runs out."""
        results = {
            node: operation.uniform_results("pending", "", "waiting for the API server")
            for node, operation in operations.items()
        }

        def is_pending(node: str) -> bool:
            return any(gpu.state == "pending" for gpu in results[node])

        def is_done(current: ClusterView) -> bool:
            for node, operation in operations.items():
                if is_pending(node):
                    results[node] = maintenance.next_results(
                        results[node], current, node, operation
                    )
            self._show(display, results)
            return not any(map(is_pending, operations))

        await cluster.watch_nodes_until(api, view, list(operations), timeout, is_done)
        return results

    def _finish(self, results: Results) -> None:
        """Print the final results, and exit with 1 if a GPU has failed or is still pending."""
        if self.format is not Format.table:
            nodes = [{"node": node, "gpus": gpus} for node, gpus in results.items()]
            output.emit({"nodes": nodes} if self.in_bulk else nodes[0], self.format)
        elif not results:
            print("No GPU is quarantined or in trouble.")
        for name, gpu in self._rows(results).items():
            if gpu.state == "pending":
                output.print_error(f"{name} is still pending after {self.timeout}: {gpu.message}")
        unfinished = [
            node
            for node, gpus in results.items()
            if any(gpu.state not in ("success", "annotated") for gpu in gpus)
        ]
        if unfinished:
            first, *rest = unfinished
            others = f", and likewise for {short_list(rest)}" if rest else ""
            output.print_error(f"see `gpusteward explain {first}` for what to do next{others}")
            raise typer.Exit(EXIT_FAILURE)

    def _show(self, display: ProgressDisplay, results: Results) -> None:
        display.show({name: (gpu.state, gpu.message) for name, gpu in self._rows(results).items()})

    def _rows(self, results: Results) -> dict[str, GpuResult]:
        return {self._prefix(node) + gpu.name: gpu for node in results for gpu in results[node]}

    def _prefix(self, node: str) -> str:
        return f"{node}: " if self.in_bulk else ""


def _new_token() -> str:
    return secrets.token_hex(6)


def _warnings(view: ClusterView, operations: Mapping[str, Operation]) -> Iterator[str]:
    """Yield each reason why an operation may have less effect than the user expects."""
    for node, operation in operations.items():
        if view.controller_absence:
            yield view.controller_absence
        spec, is_drain = view.desired_spec(node), isinstance(operation, maintenance.Drain)
        if spec.paused:
            yield f"{node} is paused: {operation.effect_while_paused} until {unpause_command(node)}"
        if spec.observe_only and is_drain:
            yield "the policy has observeOnly, so the other operator goes on offering the GPU"
        if view.catalog.policy is None and is_drain:
            yield "there is no GPUPolicy, so no pod is evicted; create one named default"
