"""`inspect` and `validate`: the agent's view of one machine, with no cluster."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.text import Text

from gpusteward.agent.standalone import examine
from gpusteward.agent.status.gpus import Facts, gpu_statuses
from gpusteward.api.node import GPUStatus
from gpusteward.api.policy import HostPaths
from gpusteward.cli import output
from gpusteward.cli.output import Format, FormatOption, section, text
from gpusteward.cli.render import crosscheck, health
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.crosscheck.report import Report
from gpusteward.crosscheck.run import run_cross_check
from gpusteward.host.local import LocalHost
from gpusteward.snapshot.format import Snapshot, SnapshotError, dumps, load
from gpusteward.snapshot.history import History, read_history
from gpusteward.snapshot.replay import replay_context
from gpusteward.snapshot.take import take_snapshot
from gpusteward.vendors.types import HostContext

Root = Annotated[Path, typer.Option(help="Where the host's /sys, /proc and /dev are.")]
DriverRoot = Annotated[str, typer.Option(help="A driver container's root, under --root.")]
SnapshotFile = Annotated[
    Path | None, typer.Option("--snapshot", help="Look at the host in this file instead.")
]

DRIVER_ROOT = HostPaths().driver_root


def inspect(
    root: Root = Path("/"),
    driver_root: DriverRoot = DRIVER_ROOT,
    snapshot: SnapshotFile = None,
    format: FormatOption = Format.table,
) -> None:
    """Show this host's GPUs and the labels that they would give it. Runs nothing on them."""
    if snapshot is None:
        _show(asyncio.run(examine(open_host(root, driver_root), probe=False)), format, probe=False)
        return
    saved = open_snapshot(snapshot, root, driver_root)
    facts = asyncio.run(examine(replay_context(saved), probe=False))
    _show(facts, format, probe=False, report=_saved_report(saved), past=read_history(saved))


def validate(
    root: Root = Path("/"),
    driver_root: DriverRoot = DRIVER_ROOT,
    cross_check: Annotated[
        bool,
        typer.Option(
            "--cross-check",
            help="Also compare with nvidia-smi, amd-smi and xpu-smi. Exits with 1 on a difference.",
        ),
    ] = False,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the cross-check in a new, masked snapshot."),
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """Prove this host's GPUs as the agent would. Exits with 1 if one fails, or there are none."""
    if save and not cross_check:
        output.abort("--save needs --cross-check; `gpusteward snapshot` saves a snapshot alone")
    context, report = open_host(root, driver_root), None
    if cross_check:
        facts, report = _cross_check(context, save)
    else:
        facts = asyncio.run(examine(context, probe=True))
    managed = [gpu for gpu in _show(facts, format, probe=True, report=report) if gpu.mode]
    passed = sum(gpu.usable for gpu in managed)
    if format is Format.table:
        lines = [f"{passed} of {len(managed)} GPUs passed."] if managed else []
        lines += [crosscheck.summary(report)] if report else []
        lines += [f"Saved with a masked snapshot in {save}."] if save else []
        if lines:
            print("", *lines, sep="\n")
    if not managed or passed < len(managed) or (report and not report.confirms):
        raise typer.Exit(output.NEGATIVE)


def _cross_check(context: HostContext, save: Path | None) -> tuple[Facts, Report]:
    if save is None:
        return asyncio.run(run_cross_check(context))
    with output.new_file(save) as destination:
        facts, report = asyncio.run(run_cross_check(context))
        destination.write(
            dumps(asyncio.run(take_snapshot(context, None, msgspec.to_builtins(report))))
        )
    return facts, report


def _saved_report(saved: Snapshot) -> Report | None:
    try:
        return msgspec.convert(saved.cross_check, Report | None)
    except msgspec.ValidationError as error:  # the hardware is worth seeing without it
        output.warn(f"the snapshot's cross-check cannot be read: {error}")
        return None


def open_host(root: Path, driver_root: str) -> HostContext:
    host = LocalHost(root)
    if root.is_file():
        output.abort(f"{root} is a file; `inspect` and `apply --dry-run` take one as --snapshot")
    if not (host.names("/sys") or host.find("/dev/nvidiactl")):  # a sandbox may have no /sys
        output.abort(
            f"{root} is not the root of a running Linux host: {root / 'sys'} holds nothing"
        )
    if not driver_root.startswith("/"):
        output.abort(f"--driver-root must be an absolute path, not {driver_root!r}")
    _hush()
    return HostContext(host, driver_root)


def open_snapshot(file: Path, root: Path, driver_root: str) -> Snapshot:
    if (root, driver_root) != (Path("/"), DRIVER_ROOT):
        output.abort("a snapshot has roots of its own: leave out --root and --driver-root")
    _hush()
    try:
        return load(file)
    except SnapshotError as error:
        output.abort(str(error))


def _hush() -> None:
    logging.getLogger("gpusteward").setLevel(logging.ERROR)  # the answer holds the warnings


def _show(
    facts: Facts,
    format: Format,
    *,
    probe: bool,
    report: Report | None = None,
    past: History | None = None,
) -> tuple[GPUStatus, ...]:
    gpus, picture = gpu_statuses(facts), facts.picture
    shortfalls = (
        f"the GPU at {card.gpu.function.address}: {card.gpu.shortfall}"
        for card in picture.cards
        if card.gpu.shortfall
    )
    labels, warnings = picture.labels or {}, [*picture.warnings, *shortfalls]
    warnings += filter(None, [picture.unsupported])

    if format is not Format.table:
        answer = {"gpus": gpus, "labels": labels, "warnings": warnings}
        extras = {"crossCheck": report, "snapshot": past}
        output.emit(answer | {key: extra for key, extra in extras.items() if extra}, format)
        return gpus
    console = output.console()
    if not gpus and warnings:
        console.print("No GPU can be used here:", *section("", warnings, output.CAUTION), sep="\n")
    elif not gpus:
        print("This host has no NVIDIA, AMD or Intel GPU.")
    else:
        console.print(gpu_table(gpus, no_verdict="not probed"))
        notes = [
            *gpu_details(gpus),
            *(text(f"warning: {each}", output.CAUTION) for each in warnings),
        ]
        pairs = [] if probe else [text(f"{key}={value}") for key, value in labels.items()]
        for lines in (notes, pairs):
            if lines:
                console.print("", *lines, sep="\n")
    for part in crosscheck.sections(report) if report else ():
        console.print(part)
    if past:
        console.print(*_recollections(past), sep="\n")
    return gpus


def _recollections(past: History) -> list[Text]:
    verdicts = [f"{e.device}: {e.reason}: {e.message} (since {e.since})" for e in past.verdicts]
    return [
        *section("The agent's verdicts", verdicts),
        *section("Its latest news", health.latest(past.news, len(past.news))),
        *section("Not in the snapshot", past.gaps, output.CAUTION),
        text(""),
        text(f"This snapshot was taken at {past.taken_at}."),
    ]
