"""The commands that people type."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from gpusteward.cli import completion, host
from gpusteward.cli.commands import (
    apply,
    convert,
    explain,
    images,
    kubevirt,
    maintenance,
    plan,
    rollout,
    set_labels,
    snapshot,
    status,
)
from gpusteward.cli.help import Command, Program

_AGAINST_A_CLUSTER = "Against a cluster"
_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    _AGAINST_A_CLUSTER: {
        "status": status.status,
        "explain": explain.explain,
        "plan": plan.plan,
        "set": set_labels.set_labels,
        "drain": maintenance.drain,
        "release": maintenance.release,
        "revalidate": maintenance.revalidate,
        "kubevirt-config": kubevirt.kubevirt_config,
    },
    "On a host, with no cluster": {
        "inspect": host.inspect,
        "validate": host.validate,
        "apply": apply.apply,
        "snapshot": snapshot.snapshot,
    },
    "Anywhere": {
        "convert": convert.convert,
        "images": images.images,
        "completion": completion.completion,
    },
}


def _version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("gpusteward"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One Kubernetes operator for NVIDIA, AMD and Intel GPUs."""


def _rollout() -> typer.Typer:
    help = "Show what is on trial or halted, and let it go on."
    group = typer.Typer(cls=Program, help=help, rich_markup_mode=None, no_args_is_help=True)
    for command in (rollout.status, rollout.resume):
        group.command(cls=Command, rich_help_panel="Commands")(command)
    return group


def build() -> typer.Typer:
    app = typer.Typer(
        cls=Program,
        callback=_options,
        rich_markup_mode=None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="More commands run in pods: agent, controller, gate, hook and supervise.",
    )
    for heading, commands in _COMMANDS.items():
        for name, command in commands.items():
            app.command(name, cls=Command, rich_help_panel=heading)(command)
    app.add_typer(_rollout(), name="rollout", rich_help_panel=_AGAINST_A_CLUSTER)
    for extension in metadata.entry_points(group="gpusteward.commands"):
        extension.load()(app)
    return app
