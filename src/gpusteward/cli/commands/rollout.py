"""`rollout status` and `rollout resume`."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer
from msgspec.structs import replace

from gpusteward.api.policy import POLICY_NAME
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.cli import halts, options, output
from gpusteward.cli.annotations import edit_annotations
from gpusteward.cli.cluster import connected, read_view
from gpusteward.cli.failures import explained
from gpusteward.cli.follow import follow_policy
from gpusteward.cli.halts import Resumption, UnknownHaltError
from gpusteward.cli.output import GOOD, Format, FormatOption, text
from gpusteward.cli.render.rollout import render, rollout_status
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import GPU_POLICY


@connects
def status(cluster: ConnectionFlags, format: FormatOption = Format.table) -> None:
    """Show what is on trial, waiting or halted. Exits with 1 if something is halted."""
    answer = rollout_status(connected(cluster, _read_view))
    output.show(answer, render(answer), format)
    if answer.halts:
        raise typer.Exit(output.NEGATIVE)


@connects
def resume(
    cluster: ConnectionFlags,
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
    patience = options.timeout_seconds(timeout)
    console = output.console(stderr=format is not Format.table)

    async def work(api: Api) -> list[Resumption]:
        view = await _read_view(api)
        try:
            chosen = halts.resumptions(view.status.halts, ids or (), force=force)
        except UnknownHaltError as error:
            output.abort(str(error))
        for resumption in chosen:
            console.print(text(f"{resumption.action} {resumption.id}: {resumption.effect}"))
        if dry_run or not chosen:
            console.print(text("Nothing was written." if chosen else "Nothing is halted."))
            return chosen
        if view.controller_absence:
            output.warn(view.controller_absence)
        await _annotate(api, view, chosen)
        if not wait:
            return [replace(resumption, state="annotated") for resumption in chosen]
        left = await _await_controller(api, {resumption.id for resumption in chosen}, patience)
        if not left:
            console.print(text("Resumed. `gpusteward rollout status` shows how it goes.", GOOD))
        return [replace(it, state="pending" if it.id in left else "resumed") for it in chosen]

    outcomes = connected(cluster, work)
    if format is not Format.table:
        output.emit({"halts": outcomes}, format)
    if pending := [outcome.id for outcome in outcomes if outcome.state == "pending"]:
        output.print_error(
            f"the controller has not taken up {', '.join(pending)} after {timeout}; "
            "the annotation stays, so see whether the controller is running"
        )
        raise typer.Exit(output.NEGATIVE)


async def _read_view(api: Api) -> ClusterView:
    view = await read_view(api)
    if view.catalog.policy is None:
        output.abort(NO_POLICY)
    return view


async def _annotate(api: Api, view: ClusterView, chosen: Sequence[Resumption]) -> None:
    in_use = halts.ids_in_use(view.status.halts, view.gpu_nodes)

    def edit(before: Mapping[str, str]) -> Mapping[str, str]:
        return halts.annotations(before, chosen, in_use)

    try:
        await edit_annotations(api, GPU_POLICY.path(POLICY_NAME), edit)
    except ApiError as error:
        output.abort(f"cannot annotate the GPUPolicy: {explained(error)}")


async def _await_controller(api: Api, ids: set[str], patience: float) -> set[str]:
    """Return the halts that the policy's status still shows when the time has run out."""
    left = set(ids)

    def is_over(policy: GPUPolicy | None) -> bool:
        left.intersection_update(halt.id for halt in (policy.status.halts if policy else ()))
        return not left

    await follow_policy(api, patience, is_over)
    return left
