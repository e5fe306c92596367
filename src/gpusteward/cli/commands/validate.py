"""`validate`: probes one host's GPUs as the agent would, with no cluster."""

import asyncio
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gpusteward.agent.standalone import examine
from gpusteward.cli import host, output
from gpusteward.cli.commands.inspect import print_host
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.render import crosscheck
from gpusteward.crosscheck.run import run_cross_check
from gpusteward.snapshot.format import dumps
from gpusteward.snapshot.take import take_snapshot


def validate(
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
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
    context, report = host.open_host(root, driver_root), None
    if save:
        with output.new_file(save) as file:
            decision, report = asyncio.run(run_cross_check(context))
            file.write(
                dumps(asyncio.run(take_snapshot(context, None, msgspec.to_builtins(report))))
            )
    elif cross_check:
        decision, report = asyncio.run(run_cross_check(context))
    else:
        decision = asyncio.run(examine(context, probe=True))

    gpus = print_host(decision, format, with_labels=False, report=report)
    managed = [gpu for gpu in gpus if gpu.mode]
    passed = sum(gpu.usable for gpu in managed)
    if format is Format.table:
        lines = [f"{passed} of {len(managed)} GPUs passed."] if managed else []
        lines += [crosscheck.summary(report)] if report else []
        lines += [f"Saved with a masked snapshot in {save}."] if save else []
        if lines:
            print("", *lines, sep="\n")
    if not managed or passed < len(managed) or (report and not report.confirms):
        raise typer.Exit(EXIT_FAILURE)
