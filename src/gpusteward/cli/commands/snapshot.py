"""`snapshot`: saves a host's GPU state, to rehearse on or to attach to a bug report."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, TextIO

import typer

from gpusteward.api.policy import HostPaths
from gpusteward.cli import host, output
from gpusteward.snapshot.format import dumps
from gpusteward.snapshot.take import take_snapshot

_STATE_DIR = Path(HostPaths().state)
_HOST_ROOT_IN_POD = Path("/host")


def snapshot(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A new file. Default: standard output."),
    ] = None,
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
    state_dir: Annotated[
        Path, typer.Option(help="The agent's folder, as this command sees it.")
    ] = _STATE_DIR,
) -> None:
    """Save this host's GPU state, with serial numbers and UUIDs masked. It only reads."""
    if root == Path("/") and "NODE_NAME" in os.environ and (_HOST_ROOT_IN_POD / "sys").is_dir():
        output.warn(f"this saves the container; in the agent's pod, add --root {_HOST_ROOT_IN_POD}")
    context = host.open_host(root, driver_root)
    with _open_output(file) as destination:
        taken = asyncio.run(take_snapshot(context, state_dir / "state.json"))
        destination.write(dumps(taken))
        destination.flush()
    for gap in taken.gaps:
        output.warn(gap)
    if taken.agent is None and state_dir != _STATE_DIR:
        output.warn(f"no verdicts were saved: {state_dir} holds no state of an agent")


def _open_output(file: Path | None) -> contextlib.AbstractContextManager[TextIO]:
    if file is not None and str(file) != "-":
        return output.new_file(file, advice="; without FILE it goes to the output")
    if sys.stdout.isatty():
        output.abort("name a FILE, or redirect the output; give `kubectl exec` no -t")
    return contextlib.nullcontext(sys.stdout)
