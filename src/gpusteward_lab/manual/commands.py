"""Generates the reference of the commands from their own help."""

import re
from collections.abc import Iterator
from typing import Any

import typer.main

from gpusteward.cli import app, options
from gpusteward_lab.manual.markdown import page, prose, table

_SHARED = "## Connection options"


def commands() -> str:
    """Return the page of all commands."""
    root = typer.main.get_command(app.build())
    intro = "`kubectl gpu` is the same program. [Commands](../commands.md) is the guide."
    status = root.commands["status"]  # type: ignore[attr-defined]
    shared = _table(
        status, [parameter for parameter in status.params if _is_connection_option(parameter)]
    )
    return page("Command reference", [intro, *_blocks(root, "gpusteward"), _SHARED, shared])


def _blocks(command: Any, path: str) -> Iterator[str]:
    """Yield the Markdown of a command, and then of its subcommands."""
    parameters = [
        parameter
        for parameter in command.params
        if not (parameter.hidden or _is_connection_option(parameter))
    ]
    arguments = [
        _argument(parameter) for parameter in parameters if parameter.param_type_name == "argument"
    ]
    yield f"## {path}"
    if arguments:
        yield f"`{' '.join([path, *arguments])}`"
    yield from map(prose, (command.help or "").split("\n\n"))
    if parameters:
        yield _table(command, parameters)
    if any(map(_is_connection_option, command.params)):
        yield "It also takes the [connection options](#connection-options)."
    for name, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from _blocks(subcommand, f"{path} {name}")


def _is_connection_option(parameter: Any) -> bool:
    return bool(parameter.rich_help_panel == options.CONNECTION_HEADING)


def _table(command: Any, parameters: list[Any]) -> str:
    context = typer.Context(command)
    return table(("Argument", "Meaning"), (_row(parameter, context) for parameter in parameters))


def _argument(parameter: Any) -> str:
    name: str = (parameter.metavar or parameter.name).upper().strip("[].")
    name += "..." * (parameter.nargs == -1)
    return name if parameter.required else f"[{name}]"


def _row(parameter: Any, context: typer.Context) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return f"`{_argument(parameter).strip('[]')}`", prose(parameter.help or "")
    flags, meaning = parameter.get_help_record(context)
    flags = re.sub(r"<list\[(.*)\]>", r"<\1>", flags)
    unsaid = parameter.multiple and "Repeatable" not in meaning
    return f"`{flags}`", prose(meaning + " Repeatable." * unsaid)
