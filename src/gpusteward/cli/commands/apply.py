"""`apply`: the agent's way of changing GPUs, on one machine with no cluster."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Group, RenderableType

from gpusteward.agent import standalone
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.status.gpus import gpu_statuses
from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.rules import first_rule
from gpusteward.cli import host, inputs, options, output
from gpusteward.cli.errand import errand
from gpusteward.cli.output import CAUTION, STATE_STYLES, Format, FormatOption, section, text
from gpusteward.cli.plan.preview import plan_warnings, scope_notes
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.config.errors import ConfigError
from gpusteward.snapshot.replay import replay_context
from gpusteward.vendors.types import HostContext


class _Answer(Model, frozen=True, omit_defaults=False):
    state: str  # success, failed, refused, or planned for a dry run
    message: str
    steps: tuple[Step, ...] = ()  # as first planned
    awaited: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    gpus: tuple[GPUStatus, ...] = ()


def apply(
    files: options.Files = None,
    mode: options.ModeOption = None,
    profile: Annotated[str | None, typer.Option(help="Which of the file's profiles.")] = None,
    config: options.Configs = None,
    label: options.VendorLabels = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the steps.")] = False,
    timeout: options.Timeout = "5m",
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
    snapshot: host.SnapshotFile = None,
    format: FormatOption = Format.table,
) -> None:
    """Change this host's GPUs, with no cluster. Exits with 1 if that is refused or fails."""
    if not (files or label) and mode is None:
        output.abort("give a profile or a vendor's file with -f, a --mode, or a --label")
    if snapshot and not dry_run:
        output.abort("a snapshot cannot be changed: add --dry-run, or try it with `lab up`")
    patience = options.timeout_seconds(timeout)
    file = inputs.read(files or ())
    options.check_profile(profile, file.profiles)
    labels = options.vendor_labels(label, config, file)
    try:
        purpose, warnings = errand(file, options.mode_named(mode), profile, labels)
    except ConfigError as error:
        output.abort(str(error))
    if snapshot:
        context = replay_context(host.open_snapshot(snapshot, root, driver_root))
    else:
        context = host.open_host(root, driver_root)

    found, awaited = asyncio.run(standalone.preview(context, purpose))
    answer = _planned(found, purpose, awaited, warnings)
    if format is Format.table:
        output.console().print(_render_plan(answer), end="")
    if answer.state == "planned" and not dry_run:
        answer = asyncio.run(_carry_out(context, purpose, answer, patience, format))
    output.show(answer, _render_result(answer), format)
    if answer.state in ("failed", "refused"):
        raise typer.Exit(output.NEGATIVE)


def _planned(
    found: Assignment, purpose: DesiredConfig, awaited: Sequence[str], earlier: Sequence[str]
) -> _Answer:
    plan, gpus = found.plan, found.inventory.gpus
    warnings = list(earlier)
    if plan.refusal or not gpus:
        why = plan.refusal.message if plan.refusal else "this host has no NVIDIA, AMD or Intel GPU"
        return _Answer("refused", why, warnings=tuple(warnings))
    warnings += scope_notes(plan.steps, gpus)
    warnings += plan_warnings(plan, gpus, NodeSpec())
    warnings += _idle_rules(purpose, gpus)
    message = "nothing was changed" if plan.steps else "nothing to do"
    return _Answer("planned", message, plan.steps, tuple(awaited), tuple(warnings))


def _idle_rules(purpose: DesiredConfig, gpus: Sequence[GPUStatus]) -> Iterator[str]:
    matches = [first_rule(purpose.rules, gpu) for gpu in gpus]
    for place, rule in enumerate(purpose.rules):
        if not any(matched is rule for matched in matches):
            yield f"spec.gpus[{place}] of profile {purpose.profile} applies to no GPU here"
    for vendor, request in (("nvidia", purpose.mig), ("amd", purpose.partitions)):
        if request.config and all(gpu.vendor != vendor for gpu in gpus):
            yield f"config {request.config} is for {vendor} GPUs, and there is none here"


async def _carry_out(
    context: HostContext, purpose: DesiredConfig, planned: _Answer, patience: float, format: Format
) -> _Answer:
    with ProgressDisplay(format) as progress:

        def tell(message: str) -> None:
            progress.show({socket.gethostname(): ("pending", message)})

        picture, failure = await standalone.change(context, purpose, patience, tell)
        if failure:
            progress.clear()
            message = f"{failure}. Steps already taken stay; apply again to go on or to go back"
            return replace(planned, state="failed", message=message, awaited=())
        tell("proving the GPUs")
        gpus = gpu_statuses(await standalone.prove(context, picture))
        progress.clear()
    managed = [gpu for gpu in gpus if gpu.mode]
    passed = sum(gpu.usable for gpu in managed)
    return replace(
        planned,
        state="success" if passed == len(managed) else "failed",
        message=f"{passed} of {len(managed)} GPUs passed" if managed else "every GPU is left alone",
        awaited=(),
        gpus=gpus,
    )


def _render_plan(answer: _Answer) -> RenderableType:
    parts = [
        *section("Steps", output.numbered([step.text for step in answer.steps])),
        *section("To be awaited", answer.awaited),
        *section("Warnings", answer.warnings, CAUTION),
    ]
    return Group(*parts[1:], *parts[:1])  # the blank line goes below


def _render_result(answer: _Answer) -> RenderableType:
    gpus: list[RenderableType] = []
    if answer.gpus:
        gpus = [gpu_table(answer.gpus, "not probed"), *gpu_details(answer.gpus), ""]
    return Group(
        *gpus, text(f"{answer.state}: {answer.message}", STATE_STYLES.get(answer.state, ""))
    )
