"""Waits that have a name and a deadline."""

import time
from collections.abc import Callable
from pathlib import Path

from gpusteward_lab.errors import LabError


class DeadlineError(LabError):
    """Something awaited did not happen in time."""


def wait(awaited: Callable[[], str | None], seconds: float, every: float = 0.1) -> None:
    """Ask `awaited` what is still missing until it says nothing, or raise with its last answer."""
    deadline = time.monotonic() + seconds
    while missing := awaited():
        if time.monotonic() > deadline:
            raise DeadlineError(f"after {seconds:.0f} s, {missing}")
        time.sleep(every)


def tail(log: Path, lines: int = 8) -> str:
    """The end of a log, indented to sit below an error message."""
    try:
        last = log.read_text(errors="replace").splitlines()[-lines:]
    except OSError:
        return ""
    return "".join(f"\n  {line[:400]}" for line in last)
