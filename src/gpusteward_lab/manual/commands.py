"""Generates the reference of the commands from their own help."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import typer.main

from gpusteward.cli import app, options
from gpusteward_lab.manual.markdown import page, prose, table

_INTRO = """\
`kubectl gpu` is the same program. It finds its cluster as kubectl does, and runs credential
plugins, but supports no SOCKS proxy. `NO_COLOR` turns colours off.

The exit code is 0 for success, 1 for a negative answer, and 2 for bad input or an unreachable
cluster. 70 means a bug, whose trace `GPUSTEWARD_DEBUG=1` prints.

`controller`, `agent`, `hook`, `gate` and `supervise` run in pods, and have only their `--help`."""
_HEADINGS = ("Argument", "Meaning")
_COMMON_THRESHOLD = 3  # An option that so many commands describe alike is listed only once.

Row = tuple[str, str]


def commands() -> str:
    """Return the page of all commands."""
    by_path = dict(_walk(typer.main.get_command(app.build()), "gpusteward"))
    counts = Counter(row for command in by_path.values() for row in _rows(command))
    common = [row for row, n in counts.items() if n >= _COMMON_THRESHOLD and row[0][1] == "-"]
    blocks = [_INTRO]
    for path, command in by_path.items():
        blocks += _blocks(command, path, common)
    blocks += ["## Common options", table(_HEADINGS, common)]
    connection = _rows(by_path["gpusteward status"], connection=True)
    return page(
        "Command reference", [*blocks, "## Connection options", table(_HEADINGS, connection)]
    )


def _walk(command: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield a command and its visible subcommands, each with the words that call it."""
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from _walk(subcommand, f"{path} {name}")


def _blocks(command: Any, path: str, common: Collection[Row]) -> Iterator[str]:
    """Yield the Markdown of one command. Its `common` options are only named."""
    yield f"## {path}"
    if arguments := [_argument(p) for p in command.params if p.param_type_name == "argument"]:
        yield f"`{' '.join([path, *arguments])}`"
    yield from map(prose, (command.help or "").split("\n\n"))
    rows = _rows(command)
    if specific := [row for row in rows if row not in common and row[1]]:
        yield table(_HEADINGS, specific)
    links = [
        f"[`{row[0].strip('`').split()[0].rstrip(',')}`](#common-options)"
        for row in rows
        if row in common
    ]
    if _rows(command, connection=True):
        links.append("[connection options](#connection-options)")
    if links:
        yield f"Also: {', '.join(links)}."


def _rows(command: Any, *, connection: bool = False) -> list[Row]:
    """Return the rows of a command's connection options, or else of its other parameters."""
    context = typer.Context(command)
    return [
        _row(parameter, context)
        for parameter in command.params
        if not parameter.hidden
        and (parameter.rich_help_panel == options.CONNECTION_HEADING) == connection
    ]


def _argument(parameter: Any) -> str:
    name: str = (parameter.metavar or parameter.name).upper().strip("[].")
    name += "..." * (parameter.nargs == -1)
    return name if parameter.required else f"[{name}]"


def _row(parameter: Any, context: typer.Context) -> Row:
    if parameter.param_type_name == "argument":
        return f"`{_argument(parameter).strip('[]')}`", prose(parameter.help or "")
    flags, meaning = parameter.get_help_record(context)
    flags = re.sub(r"<list\[(.*)\]>", r"<\1>", flags)
    unsaid = parameter.multiple and not re.search("Repeatable|repeated", meaning)
    return f"`{flags}`", prose(meaning + " Repeatable." * unsaid)
