"""`inspect`: shows one host's GPUs as the agent would discover them, with no cluster."""

import asyncio
from pathlib import Path

import msgspec
from rich.text import Text

from gpusteward.agent.reconcile import Decision
from gpusteward.agent.standalone import examine
from gpusteward.api.node import GPUStatus
from gpusteward.cli import host, output
from gpusteward.cli.output import CAUTION, Format, FormatOption, section, text
from gpusteward.cli.render import crosscheck, health
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.crosscheck.report import Report
from gpusteward.snapshot.format import Snapshot
from gpusteward.snapshot.history import History, read_history
from gpusteward.snapshot.replay import replay_context


def inspect(
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
    snapshot: host.SnapshotFile = None,
    format: FormatOption = Format.table,
) -> None:
    """Show this host's GPUs and the labels that they would give it. Runs nothing on them."""
    if snapshot is None:
        decision = asyncio.run(examine(host.open_host(root, driver_root), probe=False))
        print_host(decision, format, with_labels=True)
        return
    saved = host.open_snapshot(snapshot, root, driver_root)
    decision = asyncio.run(examine(replay_context(saved), probe=False))
    print_host(
        decision, format, with_labels=True, report=_saved_report(saved), past=read_history(saved)
    )


def print_host(
    decision: Decision,
    format: Format,
    *,
    with_labels: bool,
    report: Report | None = None,
    past: History | None = None,
) -> tuple[GPUStatus, ...]:
    """Print a host's GPUs, any cross-check, and any history from a snapshot. Returns the GPUs.

    Programs always get the labels. People get them only `with_labels`.
    """
    gpus, node = decision.status.gpus, decision.health.node
    shortfalls = (
        f"the GPU at {gpu.function.address}: {gpu.shortfall}" for gpu in node.gpus if gpu.shortfall
    )
    labels = node.labels or {}
    warnings = [*node.warnings, *shortfalls, *filter(None, [node.unsupported])]
    if format is not Format.table:
        result = {"gpus": gpus, "labels": labels, "warnings": warnings}
        extras = {"crossCheck": report, "snapshot": past}
        output.emit(result | {key: extra for key, extra in extras.items() if extra}, format)
        return gpus

    console = output.console()
    if not gpus and warnings:
        console.print("No GPU can be used here:", *section("", warnings, CAUTION), sep="\n")
    elif not gpus:
        print(f"This host has no {host.any_vendor()} GPU.")
    else:
        console.print(gpu_table(gpus, no_verdict="not probed"))
        notes = [*gpu_details(gpus), *(text(f"warning: {line}", CAUTION) for line in warnings)]
        if notes:
            console.print("", *notes, sep="\n")
        if with_labels and labels:
            console.print("", *(text(f"{key}={value}") for key, value in labels.items()), sep="\n")
    for part in crosscheck.sections(report) if report else ():
        console.print(part)
    if past:
        console.print(*_history_lines(past), sep="\n")
    return gpus


def _saved_report(saved: Snapshot) -> Report | None:
    """Return the cross-check that a snapshot holds, if it has one that can be read."""
    try:
        return msgspec.convert(saved.cross_check, Report | None)
    except msgspec.ValidationError as error:  # the hardware is worth seeing without it
        output.warn(f"the snapshot's cross-check cannot be read: {error}")
        return None


def _history_lines(past: History) -> list[Text]:
    verdicts = [f"{v.device}: {v.reason}: {v.message} (since {v.since})" for v in past.verdicts]
    return [
        *section("The agent's verdicts", verdicts),
        *section("Its latest news", health.event_lines(past.news, len(past.news))),
        *section("Not in the snapshot", past.gaps, CAUTION),
        text(""),
        text(f"This snapshot was taken at {past.taken_at}."),
    ]
