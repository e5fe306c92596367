"""Prints results, warnings and errors, for people and for programs."""

import contextlib
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn, TextIO, TypeVar

import msgspec
import typer
import yaml
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gpusteward.cli.exits import EXIT_BAD_INPUT
from gpusteward.text import printable

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

GOOD, BAD, CAUTION = "green", "red", "yellow"
STATE_STYLES = {"success": GOOD, "failed": BAD, "refused": BAD}


class Format(StrEnum):
    """The values of --output."""

    table = "table"
    json = "json"
    yaml = "yaml"


FormatOption = Annotated[Format, typer.Option("--output", "-o", help="How to print the answer.")]


def show(value: object, for_people: RenderableType, format: Format) -> None:
    """Print a command's result: `for_people` if the format is table, and otherwise `value`."""
    if format is Format.table:
        console().print(for_people)
    else:
        emit(value, format)


def emit(value: object, format: Format) -> None:
    """Print a value for programs, as YAML or else as JSON."""
    encoded = msgspec.json.encode(value)
    if format is Format.yaml:
        plain = msgspec.json.decode(encoded)
        sys.stdout.write(yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True))
    else:
        print(msgspec.json.format(encoded).decode())
    sys.stdout.flush()


class _Dumper(yaml.SafeDumper):
    def represent_text(self, value: str) -> yaml.ScalarNode:
        """Quote a string that kubectl would read as a number or a boolean.

        Go's parser takes more for those than Python's does, and 1e30 is a device id.
        """
        needs_quotes = re.fullmatch(r"[yYnN]|0[oO][0-7]+|[-+]?[0-9._]+([eE][-+]?[0-9]+)?", value)
        style = "|" if "\n" in value else "'" if needs_quotes else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def warn(message: str) -> None:
    print(f"warning: {text(message)}", file=sys.stderr)


def print_error(message: str) -> None:
    print(f"error: {text(message)}", file=sys.stderr)


def abort(message: str) -> NoReturn:
    """Print an error, and end the command with the exit code for bad input."""
    print_error(message)
    raise typer.Exit(EXIT_BAD_INPUT)


@contextlib.contextmanager
def new_file(file: Path, advice: str = "") -> Iterator[TextIO]:
    """Create a file that does not exist yet, and remove it again if the block fails.

    Do the work inside the block, so that a wrong name is not found after minutes on a hung driver.
    """
    try:
        opened = file.open("x")
    except FileExistsError:
        abort(f"{file} exists already; name another file, or remove it")
    except OSError as error:
        abort(f"cannot write {file}: {error.strerror}{advice}")
    try:
        with opened:
            yield opened
    except BaseException as error:
        file.unlink()
        if isinstance(error, OSError):
            abort(f"cannot write {file}: {error.strerror}")
        raise


def console(*, stderr: bool = False) -> Console:
    """Return a console that never folds a row in a pipe, so that grep finds the row whole."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=2000 if piped else None, highlight=False)


def text(value: object, style: str = "") -> Text:
    """Return literal text: what a host or a cluster says is neither markup nor terminal codes."""
    return Text(printable(str(value)), style)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Return a table without borders, as kubectl prints."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def section(heading: str, lines: Sequence[str], style: str = "") -> list[Text]:
    """Return the lines indented. If there are any, a heading goes above, after a blank line."""
    top = [text(""), text(f"{heading}:", "bold")] if heading and lines else []
    return [*top, *(text(f"  {line}", style) for line in lines)]


def numbered(lines: Iterable[str]) -> list[str]:
    return [f"{number}. {line}" for number, line in enumerate(lines, 1)]


def short_list(names: Sequence[str], limit: int | None = 4) -> str:
    """Join the first names and count the rest, as in `a, b, c, d and 7 more`."""
    rest = len(names[limit:]) if limit else 0
    return ", ".join(names[:limit]) + (f" and {rest} more" if rest else "")


def count_nodes(count: int) -> str:
    """Return `1 node`, `2 nodes` and so on."""
    return f"{count:,} node{'s' * (count != 1)}"


def grouped(pairs: Iterable[tuple[Key, T]]) -> dict[Key, list[T]]:
    """Collect the values of each key, in the order in which they come."""
    groups: dict[Key, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
