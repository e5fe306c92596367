"""Shell completion. One answer serves the three shells and kubectl, in the form that kubectl reads:

a line for each candidate, with any description after a tab, and then `:4`, or `:0` for file names.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from importlib import resources
from typing import Annotated, Any

import typer

from gpusteward.cli.help import command_first
from gpusteward.text import printable

Candidates = Iterable[tuple[str, str]]

_FILES, _NO_FILES = ":0", ":4"
_PATHS = ("file", "files", "root", "snapshot", "state_dir", "image")


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


def completion(
    shell: Annotated[Shell, typer.Argument(help="The shell that will read it.")],
) -> None:
    """Print the script that completes commands, options and names.

    Load it with `source <(gpusteward completion bash)`, likewise in zsh after compinit, or with
    `gpusteward completion fish | source`. `kubectl gpu` needs only kubectl's own completion.
    """
    print((resources.files("gpusteward.cli") / "shells" / f"complete.{shell}").read_text(), end="")


def answer(program: Any, words: Sequence[str]) -> list[str]:
    """Complete the last word, which may be empty."""
    *before, begun = words or [""]
    if begun.startswith("--") and "=" in begun:
        flag, _, begun = begun.partition("=")
        before.append(flag)
    command, given, awaited = _parsed(program, command_first(before, program.commands))
    found: Candidates | None = ()
    if awaited:
        found = _values(command, awaited, given)
    elif begun.startswith("-"):
        found = [(k, v.help or "") for k, v in _options(command).items() if k.startswith("--")]
        found.append(("--help", "Show the help."))
    elif commands := getattr(command, "commands", None):
        found = [(k, v.get_short_help_str(80)) for k, v in commands.items() if not v.hidden]
    elif argument := _next_argument(command, given):
        found, awaited = _values(command, argument, given), argument
    taken = given.get(awaited.name, ()) if awaited else ()
    return [
        *(
            f"{word}\t{printable(meaning)}".rstrip()
            for word, meaning in found or ()
            if word.startswith(begun) and word.isprintable() and word not in taken
        ),
        _FILES if found is None else _NO_FILES,
    ]


def _parsed(command: Any, words: Sequence[str]) -> tuple[Any, dict[str, list[str]], Any]:
    """Return the command, each parameter's words, and the option that still awaits its value."""
    given: dict[str, list[str]] = {}
    awaited = None
    for word in words:
        flag, equals, value = word.partition("=")
        if awaited:
            given.setdefault(awaited.name, []).append(word)
            awaited = None
        elif word.startswith("-") and word != "-":
            if (option := _options(command).get(flag)) and equals:
                given.setdefault(option.name, []).append(value)
            elif option and not option.is_flag:
                awaited = option
        elif word in getattr(command, "commands", ()):
            command = command.commands[word]
        elif argument := _next_argument(command, given):
            given.setdefault(argument.name, []).append(word)
    return command, given, awaited


def _options(command: Any) -> dict[str, Any]:
    options = (each for each in command.params if each.param_type_name == "option")
    return {f: each for each in options if not each.hidden for f in each.opts + each.secondary_opts}


def _next_argument(command: Any, given: Mapping[str, list[str]]) -> Any:
    arguments = (each for each in command.params if each.param_type_name == "argument")
    return next((each for each in arguments if each.nargs == -1 or each.name not in given), None)


def _values(command: Any, parameter: Any, given: Mapping[str, list[str]]) -> Candidates | None:
    """Return None where a file's name is wanted."""
    context = typer.Context(command)
    if parameter.name in _PATHS or parameter.metavar == "FILE":
        return None
    if own := parameter.shell_complete(context, ""):
        return [(each.value, each.help or "") for each in own]
    if "--context" in _options(command):
        from gpusteward.cli import candidates  # which loads the HTTP client

        # Whatever is wrong, the command itself will say so. Here it would only spoil the line.
        with contextlib.suppress(Exception):
            return candidates.look_up(parameter.name, given)
    return ()
