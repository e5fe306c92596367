"""The `lab` and `demo` commands. Every `gpusteward` call imports this, so it imports little."""

import contextlib
import importlib.util
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from gpusteward.cli.app import Command
from gpusteward.cli.output import Format, FormatOption, console, emit, table, warn
from gpusteward_lab.errors import LabError, UsageError

if TYPE_CHECKING:
    from gpusteward_lab.hardware.control import Control
    from gpusteward_lab.hardware.spec import MachineSpec
    from gpusteward_lab.lab import Lab

DEFAULT_NODES = ("nvidia=h100:2", "amd=mi300x:2", "intel=flex-170:1")

_EXTRA_MODULES = ("cryptography", "mfusepy", "rattler")
_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}

Node = Annotated[str, typer.Argument(metavar="NODE", help="The node's name.")]
Light = Annotated[bool, typer.Option("--light", help="Use stand-in kubelets, which need no root.")]

lab = typer.Typer(
    help="Run real Kubernetes over simulated GPUs. State lives in $GPUSTEWARD_LAB.",
    no_args_is_help=True,
)


def register(app: typer.Typer) -> None:
    """Add the commands to gpusteward's own, which finds this function by an entry point."""
    app.add_typer(lab, name="lab")
    app.command(cls=Command)(demo)


def demo(light: Light = False) -> None:
    """Run GPU pods on a real cluster with simulated GPUs, then remove it."""
    with _reporting_errors():
        from gpusteward_lab.demo import run

        raise typer.Exit(run(light))


@lab.command()
def up(
    node: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=MODEL[:COUNT][,OPTION=VALUE]...",
            help=f"A node, or NAME=@FILE to copy a snapshot. Default: {' '.join(DEFAULT_NODES)}",
        ),
    ] = None,
    light: Light = False,
    values: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A value for the chart.")
    ] = None,
    feature_gate: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=BOOL", help="A gate of the control plane and the kubelets."),
    ] = None,
    image: Annotated[
        Path | None, typer.Option(help="An archive of gpusteward's image, to run on full nodes.")
    ] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="The format.")] = Format.table,
) -> None:
    """Start a cluster, install gpusteward and wait until every node has settled."""
    with _reporting_errors():
        from gpusteward_lab import summary
        from gpusteward_lab.lab import Lab, default_home

        nodes = [_parse_node(text) for text in node or DEFAULT_NODES]
        started = Lab.up(
            default_home(),
            nodes,
            light=light,
            helm_values=values or (),
            feature_gates=feature_gate or (),
            image=image,
            report=_report,
        )
        if output == Format.table:
            typer.echo(summary.render(summary.gather(started)))
        else:
            emit(summary.gather(started), output)


@lab.command(context_settings=_PASS_THROUGH, add_help_option=False)
def kubectl(args: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run kubectl against the lab."""
    with _reporting_errors():
        _exec(*_attach().client("kubectl", args or []))


@lab.command("exec", context_settings=_PASS_THROUGH)
def exec_(
    node: Node,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="Write it after --.")],
) -> None:
    """Run a command on a full node, where $HOST_ROOT is the simulated host."""
    with _reporting_errors():
        argv = command[1:] if command[0] == "--" else command
        if not argv:
            raise UsageError("name a command to run: gpusteward lab exec NODE -- COMMAND...")
        _exec(*_attach().command(node, argv))


@lab.command()
def fault(
    node: Node,
    name: Annotated[str, typer.Argument(metavar="FAULT", help="Such as compute-broken.")],
    gpu: Annotated[
        int | None, typer.Option(metavar="INDEX", help="The GPU. Default: all that can have it.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="End the fault instead.")] = False,
) -> None:
    """Break a node's simulated hardware, or mend it."""
    with _reporting_errors(), _hardware(node) as hardware:
        hardware.fault(name, gpu, clear)
        where = node if gpu is None else f"GPU {gpu} of {node}"
        _report(f"{'Cleared' if clear else 'Set'} {name} on {where}")


@lab.command()
def journal(node: Node, output: FormatOption = Format.table) -> None:
    """List every attempt to change a node's simulated hardware, in all its boots."""
    with _reporting_errors(), _hardware(node) as hardware:
        writes = hardware.journal()
    if output == Format.table:
        console().print(
            table(("TARGET", "DATA"), ((write.path, repr(write.data)) for write in writes))
        )
    else:
        emit(writes, output)


@lab.command()
def reboot(node: Node) -> None:
    """Cut a node's power, switch it on again and wait for its kubelet."""
    with _reporting_errors():
        _attach().reboot(node)
        _report(f"Rebooted {node}")


@lab.command()
def down() -> None:
    """End the lab and remove all that it made. Downloads stay in $GPUSTEWARD_CACHE."""
    with _reporting_errors():
        from gpusteward_lab.lab import Lab, default_home

        home = default_home()
        _report(f"Removed the lab in {home}" if Lab.down_at(home) else f"There is no lab in {home}")


def _parse_node(text: str) -> "MachineSpec":
    """Parse a --node value, and warn where a node differs from the snapshot that it copies."""
    from gpusteward_lab.hardware.spec import parse_node
    from gpusteward_lab.snapshot_node import node_from_snapshot

    name, from_snapshot, file = text.partition("=@")
    if not from_snapshot:
        return parse_node(text)
    spec, differences = node_from_snapshot(name, Path(file).expanduser())
    for difference in differences:
        warn(f"{name}: {difference}")
    return spec


def _attach() -> "Lab":
    from gpusteward_lab.lab import Lab, default_home

    return Lab.attach(default_home())


@contextlib.contextmanager
def _hardware(node: str) -> Iterator["Control"]:
    control = _attach().hardware(node)
    try:
        yield control
    except OSError as error:
        raise LabError(f"node {node} is not up: {error.strerror or error}") from error


def _exec(argv: list[str], env: dict[str, str]) -> NoReturn:
    """Replace this process with a program."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    os.execve(argv[0], argv, env)


def _report(message: str) -> None:
    typer.echo(message, err=True)


def _fail(message: object, status: int) -> NoReturn:
    _report(f"error: {message}")
    raise typer.Exit(status)


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Turn the lab's exceptions into a message and an exit status."""
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        _fail("the lab needs its extra: run `pip install 'gpusteward[lab]'`, or `make setup`", 1)
    from gpusteward_lab.hardware.faults import FaultError
    from gpusteward_lab.hardware.spec import SpecError

    try:
        yield
    except (UsageError, SpecError, FaultError) as error:
        _fail(error, 2)
    except (LabError, OSError) as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
