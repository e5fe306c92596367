"""How commands print, and how they end."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn, TextIO

import msgspec
import typer
import yaml
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gpusteward.text import printable

NEGATIVE, BAD_INPUT = 1, 2

GOOD, BAD, CAUTION = "green", "red", "yellow"
STATE_STYLES = {"success": GOOD, "failed": BAD, "refused": BAD}


class Format(StrEnum):
    table = "table"
    json = "json"
    yaml = "yaml"


FormatOption = Annotated[Format, typer.Option("--output", "-o", help="How to print the answer.")]


def emit(value: object, format: Format) -> None:
    """Print a value for programs, as YAML or else as JSON."""
    if format is Format.yaml:
        sys.stdout.write(_as_yaml(value))
    else:
        print(msgspec.json.format(msgspec.json.encode(value)).decode())
    sys.stdout.flush()


class _Dumper(yaml.SafeDumper):
    def represent_text(self, words: str) -> yaml.ScalarNode:
        """Go's parser takes more for numbers and booleans than Python's: 1e30 is a device id."""
        typed = re.fullmatch(r"[yYnN]|0[oO][0-7]+|[-+]?[0-9._]+([eE][-+]?[0-9]+)?", words)
        style = "|" if "\n" in words else "'" if typed else None
        return self.represent_scalar("tag:yaml.org,2002:str", words, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _as_yaml(value: object) -> str:
    plain = msgspec.json.decode(msgspec.json.encode(value))
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def show(value: object, for_people: RenderableType, format: Format) -> None:
    if format is Format.table:
        console().print(for_people)
    else:
        emit(value, format)


def console(*, stderr: bool = False) -> Console:
    # Into a pipe, never fold a row: grep should find it whole.
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=2000 if piped else None, highlight=False)


def text(words: object, style: str = "") -> Text:
    """Words from a host or a cluster are neither markup nor terminal codes."""
    return Text(printable(str(words)), style)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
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
    return [f"{place}. {line}" for place, line in enumerate(lines, 1)]


@contextlib.contextmanager
def new_file(file: Path, advice: str = "") -> Iterator[TextIO]:
    """Open it first, so that a wrong name is not found out after minutes on a hung driver."""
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


def warn(message: str) -> None:
    print(f"warning: {text(message)}", file=sys.stderr)


def print_error(message: str) -> None:
    print(f"error: {text(message)}", file=sys.stderr)


def abort(message: str) -> NoReturn:
    print_error(message)
    raise typer.Exit(BAD_INPUT)
