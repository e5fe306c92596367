"""The arguments and the exit of one run of a program."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import BootState


class ProgramExit(NamedTuple):
    """A program's exit status and output."""

    status: int
    output: str


class ExitError(Exception):
    """Ends a program with a message and a status other than 0."""

    def __init__(self, message: str, status: int = 1) -> None:
        self.exit = ProgramExit(status, f"{message}\n")


@dataclass(frozen=True)
class Invocation:
    """One run of a program, during which the machine's lock is held."""

    machine: Machine
    boot: BootState
    name: str
    arguments: Sequence[str]
    root: str  # "" for the host's
    alive: Callable[[], bool]

    def record(self) -> None:
        """Add this run to the machine's journal."""
        self.machine.record(self.name, " ".join(self.arguments))

    def values(self, *spellings: str) -> list[str]:
        """Return every value of an option that may be repeated."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return [value for option, value in pairwise(words) if option in spellings]

    def parse(self, switches: str, valued: str = "") -> tuple[dict[str, str], list[str]]:
        """Return options and operands. Each option is listed with its spellings: `-r|--remove`."""
        names = {
            spelling: option.split("|")[0]
            for option in f"{switches} {valued}".split()
            for spelling in option.split("|")
        }
        options: dict[str, str] = {}
        operands: list[str] = []
        rest = list(self.arguments)
        while rest:
            word = rest.pop(0)
            spelling, equals, value = word.partition("=")
            if word == "--":
                return options, operands + rest
            if not word.startswith("-"):
                operands.append(word)
            elif spelling not in names:
                raise ExitError(f"{self.name}: the lab does not simulate {spelling}", 2)
            elif equals or spelling not in re.split("[ |]", valued):
                options[names[spelling]] = value
            elif rest:
                options[names[spelling]] = rest.pop(0)
            else:
                raise ExitError(f"{self.name}: {spelling} needs a value", 2)
        return options, operands
