"""The table of the commands that people type, and the layout of their help."""

from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpusteward.cli import exits
from gpusteward.cli.commands import (
    apply,
    burn_in,
    completion,
    convert,
    explain,
    images,
    inspect,
    kubevirt,
    maintenance,
    plan,
    rollout,
    set_labels,
    snapshot,
    status,
    validate,
)
from gpusteward.cli.output import grouped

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
        "inspect": inspect.inspect,
        "validate": validate.validate,
        "burn-in": burn_in.burn_in,
        "apply": apply.apply,
        "snapshot": snapshot.snapshot,
    },
    "Anywhere": {
        "convert": convert.convert,
        "images": images.images,
        "completion": completion.completion,
    },
}


class Command(TyperCommand):
    """A command whose help is plain text, with its parameters under headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        def heading(parameter: Any) -> str:
            return parameter.rich_help_panel or f"{parameter.param_type_name.capitalize()}s"

        # Arguments, then Options, then the headings of several words.
        parameters = sorted(self.get_params(ctx), key=lambda p: (" " in heading(p), heading(p)))
        rows = ((heading(parameter), parameter.get_help_record(ctx)) for parameter in parameters)
        _write_sections(formatter, ((name, row) for name, row in rows if row))


class CommandGroup(TyperGroup):
    """A group that lists its commands under headings, and takes options before the command."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        def row(name: str, command: Any) -> tuple[str, tuple[str, str]]:
            summary = command.get_short_help_str(80)
            return command.rich_help_panel or "The lab", (name.ljust(width), summary)

        width = max(map(len, self.commands))
        rows = (row(name, command) for name, command in self.commands.items() if not command.hidden)
        _write_sections(formatter, rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, command_first(args, self.commands))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # typer would exit with 1, which means a bad result here
            exits.discard_output()
            raise typer.Exit(exits.EXIT_CLOSED_PIPE) from None


def build() -> typer.Typer:
    """Return the program, with the commands that other packages add, such as the lab's."""
    app = typer.Typer(
        cls=CommandGroup,
        callback=_global_options,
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
    app.add_typer(_rollout_group(), name="rollout", rich_help_panel=_AGAINST_A_CLUSTER)
    for extension in metadata.entry_points(group="gpusteward.commands"):
        extension.load()(app)
    return app


def command_first(words: list[str], commands: Mapping[str, Any]) -> list[str]:
    """Move the command's name in front of any options.

    kubectl takes options before the command too, as in `kubectl --context prod get`.
    """
    if words and words[0].startswith("-") and words[0] != "--version":
        for index, word in enumerate(words):
            if word in commands and words[index - 1] not in _flags_with_values(commands[word]):
                return [word, *words[:index], *words[index + 1 :]]
    return words


def _flags_with_values(command: Any) -> set[str]:
    options = (parameter for parameter in command.params if parameter.param_type_name == "option")
    return {flag for option in options if not option.is_flag for flag in option.opts}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("gpusteward"))
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """One Kubernetes operator for NVIDIA, AMD and Intel GPUs."""


def _rollout_group() -> typer.Typer:
    help = "Show what is on trial or halted, and let it go on."
    group = typer.Typer(cls=CommandGroup, help=help, rich_markup_mode=None, no_args_is_help=True)
    for command in (rollout.status, rollout.resume):
        group.command(cls=Command, rich_help_panel="Commands")(command)
    return group


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    for heading, section in grouped(rows).items():
        with formatter.section(heading):
            formatter.write_dl(section)
