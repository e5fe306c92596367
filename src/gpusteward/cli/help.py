"""Help in plain text and under headings, and how a command line is taken apart."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpusteward.cli.exits import closed_pipe


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        def heading(parameter: Any) -> str:
            return parameter.rich_help_panel or f"{parameter.param_type_name.capitalize()}s"

        parameters = sorted(
            self.get_params(ctx), key=lambda each: (" " in heading(each), heading(each))
        )
        records = ((heading(each), each.get_help_record(ctx)) for each in parameters)
        _sections(formatter, ((name, record) for name, record in records if record))


class Program(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        def row(name: str, command: Any) -> tuple[str, tuple[str, str]]:
            summary = command.get_short_help_str(80)
            return command.rich_help_panel or "The lab", (name.ljust(width), summary)

        width = max(map(len, self.commands))
        _sections(formatter, (row(*each) for each in self.commands.items() if not each[1].hidden))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, command_first(args, self.commands))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # typer would exit with 1, which is an answer here
            raise typer.Exit(closed_pipe()) from None


def command_first(words: list[str], commands: Mapping[str, Any]) -> list[str]:
    """kubectl takes options before the command too, as in `kubectl --context prod get`."""
    if words and words[0].startswith("-") and words[0] != "--version":
        for place, word in enumerate(words):
            if word in commands and words[place - 1] not in _valued(commands[word]):
                return [word, *words[:place], *words[place + 1 :]]
    return words


def _valued(command: Any) -> Container[str]:
    options = (each for each in command.params if each.param_type_name == "option")
    return {flag for each in options if not each.is_flag for flag in each.opts}


def _sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections: dict[str, list[tuple[str, str]]] = {}
    for heading, row in rows:
        sections.setdefault(heading, []).append(row)
    for heading, own in sections.items():
        with formatter.section(heading):
            formatter.write_dl(own)
