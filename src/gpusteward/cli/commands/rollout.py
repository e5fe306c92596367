"""`rollout status` and `rollout resume`: show the staged rollouts, and end their halts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal

import msgspec
import typer
from msgspec.structs import replace

from gpusteward.api.labels import ACCEPT_ANNOTATION, RETRY_ANNOTATION
from gpusteward.api.meta import Model, clip
from gpusteward.api.node import GPUNode
from gpusteward.api.policy import POLICY_NAME
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.api.rollout import Halt
from gpusteward.cli import cluster, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.maintenance import annotation_entries
from gpusteward.cli.output import GOOD, Format, FormatOption, count_nodes, text
from gpusteward.cli.render.rollout import render_rollout, rollout_status
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.controller.cache.nodes import GPUNodeRecord
from gpusteward.controller.rollout.halts import is_blocking
from gpusteward.controller.rollout.repairs import halt_id, node_faults
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import GPU_POLICY

ResumeAction = Literal["retry", "accept"]

MAX_IDS = 2048  # in each annotation: a failed repair on every node of a large fleet
_ANNOTATIONS: dict[ResumeAction, str] = {"retry": RETRY_ANNOTATION, "accept": ACCEPT_ANNOTATION}


class UnknownHaltError(Exception):
    """The user has named a halt that does not exist."""


class Resumption(Model, frozen=True, omit_defaults=False):
    """What `rollout resume` does about one halt."""

    id: str
    action: ResumeAction
    effect: str
    state: str = "planned"  # or: annotated, pending, resumed


@options.with_connection_flags
def status(target: ConnectionFlags, format: FormatOption = Format.table) -> None:
    """Show what is on trial, waiting or halted. Exits with 1 if something is halted."""
    result = rollout_status(cluster.run(target, _read_view_with_policy))
    output.show(result, render_rollout(result), format)
    if result.halts:
        raise typer.Exit(EXIT_FAILURE)


@options.with_connection_flags
def resume(
    target: ConnectionFlags,
    ids: Annotated[
        list[str] | None, typer.Argument(help="As `rollout status` shows. Default: every halt.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Go on without another canary, whatever has failed.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would happen, and write nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Wait until the controller has taken it up.")] = True,
    timeout: options.Timeout = "1m",
    format: FormatOption = Format.table,
) -> None:
    """Let a halted rollout or remedy go on. Exits with 1 if the controller does not take it up.

    What has failed is tried again on one node. What was halted only because the request itself
    leaves nodes with no device is applied as it is.
    """
    timeout_seconds = options.parse_timeout(timeout)
    console = output.console(stderr=format is not Format.table)

    async def work(api: Api) -> list[Resumption]:
        view = await _read_view_with_policy(api)
        try:
            chosen = resumptions(view.policy_status.halts, ids or (), force=force)
        except UnknownHaltError as error:
            output.abort(str(error))
        for halt in chosen:
            console.print(text(f"{halt.action} {halt.id}: {halt.effect}"))
        if dry_run or not chosen:
            console.print(text("Nothing was written." if chosen else "Nothing is halted."))
            return chosen
        if view.controller_absence:
            output.warn(view.controller_absence)
        await _annotate(api, view, chosen)
        if not wait:
            return [replace(halt, state="annotated") for halt in chosen]
        left = await _await_controller(api, {halt.id for halt in chosen}, timeout_seconds)
        if not left:
            console.print(text("Resumed. `gpusteward rollout status` shows how it goes.", GOOD))
        return [replace(halt, state="pending" if halt.id in left else "resumed") for halt in chosen]

    results = cluster.run(target, work)
    if format is not Format.table:
        output.emit({"halts": results}, format)
    if pending := [result.id for result in results if result.state == "pending"]:
        output.print_error(
            f"the controller has not taken up {', '.join(pending)} after {timeout}; "
            "the annotation stays, so see whether the controller is running"
        )
        raise typer.Exit(EXIT_FAILURE)


def resumptions(halts: Sequence[Halt], ids: Collection[str], *, force: bool) -> list[Resumption]:
    """Choose the named halts, or else all that hold anything up. Raises UnknownHaltError.

    Trying again is pointless where the request itself does the harm, so such a halt is accepted.
    """
    valid = [halt.id for halt in halts]
    if unknown := [id for id in ids if id not in valid]:
        listed = f"valid: {', '.join(valid)}" if valid else "nothing is halted"
        raise UnknownHaltError(f"there is no halt {unknown[0]!r}; {listed}")
    chosen = (halt for halt in halts if (halt.id in ids if ids else is_blocking(halt)))
    return [
        Resumption(halt.id, "accept", _effect_of_accepting(halt))
        if force or halt.as_asked
        else Resumption(halt.id, "retry", _effect_of_retrying(halt))
        for halt in chosen
    ]


def ids_in_use(halts: Iterable[Halt], gpu_nodes: Mapping[str, GPUNode]) -> set[str]:
    """Return the halt ids that must stay in the annotations.

    A failed repair whose id is dropped would halt the same repair on other nodes again.
    """
    ids = {halt.id for halt in halts}
    for name, gpu_node in gpu_nodes.items():
        if gpu_node.status and any(gpu.repairs for gpu in gpu_node.status.gpus):
            record = msgspec.json.decode(msgspec.json.encode(gpu_node), type=GPUNodeRecord)
            faults = node_faults(record, live=True).items()
            ids |= {halt_id(reason, name, fault) for reason, fault in faults}
    return ids


def resume_annotations(
    before: Mapping[str, str], chosen: Sequence[Resumption], in_use: Collection[str]
) -> dict[str, str]:
    """Return the GPUPolicy's annotations that change. An empty one is to be removed."""
    kept, values = set(in_use) - {halt.id for halt in chosen}, {}
    for action, key in _ANNOTATIONS.items():
        listed = annotation_entries(before, key)
        ids = [id for id in dict.fromkeys(listed) if id in kept]
        ids += (halt.id for halt in chosen if halt.action == action)
        if ids != listed:
            values[key] = ",".join(ids[-MAX_IDS:])
    return values


def _effect_of_accepting(halt: Halt) -> str:
    waiting = count_nodes(halt.waiting)
    if halt.kind == "Selector":
        return f"{waiting} outside the selector will lose the agent, and offer no GPU"
    if halt.kind == "Remedy":
        return (
            f"{halt.what} will be made on the {waiting} waiting for it, evicting pods, "
            f"although it has not helped on node {halt.node}"
        )
    return (
        f"{halt.what} will be applied to node {halt.node} and, with no further canary, to the "
        f"nodes like it ({waiting} waiting), although on that node: {clip(halt.cause, 300)}"
    )


def _effect_of_retrying(halt: Halt) -> str:
    where = "another node" if halt.kind == "Remedy" else "a canary"
    return (
        f"{halt.what} will be tried again on {where}, whose pods may be evicted; "
        f"it goes further only if it works there ({count_nodes(halt.waiting)} waiting)"
    )


async def _read_view_with_policy(api: Api) -> ClusterView:
    view = await cluster.read_view(api)
    if view.catalog.policy is None:
        output.abort(NO_POLICY)
    return view


async def _annotate(api: Api, view: ClusterView, chosen: Sequence[Resumption]) -> None:
    in_use = ids_in_use(view.policy_status.halts, view.gpu_nodes)
    try:
        await cluster.edit_annotations(
            api,
            GPU_POLICY.path(POLICY_NAME),
            lambda before: resume_annotations(before, chosen, in_use),
        )
    except ApiError as error:
        output.abort(f"cannot annotate the GPUPolicy: {cluster.describe_error(error)}")


async def _await_controller(api: Api, ids: set[str], timeout: float) -> set[str]:
    """Wait for these halts to leave the policy's status, and return those that have not in time."""
    left = set(ids)

    def is_done(policy: GPUPolicy | None) -> bool:
        left.intersection_update(halt.id for halt in (policy.status.halts if policy else ()))
        return not left

    await cluster.watch_policy_until(api, timeout, is_done)
    return left
