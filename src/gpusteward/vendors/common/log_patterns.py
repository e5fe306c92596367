"""Matches the lines that a driver logs about a PCI device against a table. No I/O."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpusteward.vendors.abilities import HealthEvent, Severity

APPLICATION_FAULT = "ApplicationFault"

_LINE = re.compile(r"(\w+) ([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]): (.*)", re.DOTALL)


class LogPattern(NamedTuple):
    """A regular expression, and the event that a line which contains it stands for."""

    pattern: str
    severity: Severity
    reason: str
    message: str  # {0} is the driver, and the pattern's groups follow
    applies: Callable[[re.Match[str]], bool] = bool  # for what a pattern cannot check


def read(line: str, drivers: Collection[str], table: Sequence[LogPattern]) -> HealthEvent | None:
    """Return the event of the first pattern that matches a line of one of these drivers.

    Kernels differ in what stands between the address and the text, so a pattern may match anywhere.
    """
    if not (parts := _LINE.match(line)) or parts[1] not in drivers:
        return None
    for row in table:
        if (match := re.search(row.pattern, parts[3])) and row.applies(match):
            message = row.message.format(parts[1], *match.groups(""))
            return HealthEvent(parts[2], row.severity, row.reason, message)
    return None
