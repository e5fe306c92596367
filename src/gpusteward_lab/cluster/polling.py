"""Polls with a timeout, and says what was awaited if it expires."""

import time
from collections.abc import Callable
from pathlib import Path

from gpusteward_lab.errors import LabError


class DeadlineError(LabError):
    """Something awaited did not happen in time."""


def wait(awaited: Callable[[], str | None], timeout: float, interval: float = 0.1) -> None:
    """Call `awaited` until it returns None. After the timeout, raise what it returns."""
    deadline = time.monotonic() + timeout
    while missing := awaited():
        if time.monotonic() > deadline:
            raise DeadlineError(f"after {timeout:.0f} s, {missing}")
        time.sleep(interval)


def tail(log: Path, lines: int = 8) -> str:
    """Return the end of a log, indented to sit below an error message."""
    try:
        last = log.read_text(errors="replace").splitlines()[-lines:]
    except OSError:
        return ""
    return "".join(f"\n  {line[:400]}" for line in last)
