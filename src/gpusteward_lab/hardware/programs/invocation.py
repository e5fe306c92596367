"""One run of a program: its arguments, and how it ends."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import BootState


class ProgramExit(NamedTuple):
    status: int
    output: str


class ExitError(Exception):
    def __init__(self, message: str, status: int = 1) -> None:
        self.outcome = ProgramExit(status, f"{message}\n")


@dataclass(frozen=True)
class Invocation:
    machine: Machine
    boot: BootState
    name: str
    arguments: Sequence[str]
    root: str  # "" for the host's
    alive: Callable[[], bool]

    def record(self) -> None:
        self.machine.record(self.name, " ".join(self.arguments))

    def values(self, *spellings: str) -> list[str]:
        """Return every value of an option that may be repeated."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return [value for option, value in pairwise(words) if option in spellings]

    def parse(self, switches: str, valued: str = "") -> tuple[dict[str, str], list[str]]:
        """Return options and operands. Each option is listed with its spellings: `-r|--remove`."""
        names = {
            s: each.split("|")[0]
            for each in f"{switches} {valued}".split()
            for s in each.split("|")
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
