"""Reads the lines that a driver logs about a PCI device, by a table. No I/O."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gpusteward.vendors.abilities import HealthEvent, Severity

APPLICATION_FAULT = "ApplicationFault"

_LINE = re.compile(r"(\w+) ([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]): (.*)", re.DOTALL)


class LogPattern(NamedTuple):
    pattern: str
    severity: Severity
    reason: str
    message: str  # {0} is the driver, and the pattern's groups follow
    applies: Callable[[re.Match[str]], bool] = bool  # for what a pattern cannot check


def read(line: str, drivers: Collection[str], table: Sequence[LogPattern]) -> HealthEvent | None:
    """Kernels differ in what stands between the address and the text, so search the rest."""
    if not (parts := _LINE.match(line)) or parts[1] not in drivers:
        return None
    for each in table:
        if (match := re.search(each.pattern, parts[3])) and each.applies(match):
            message = each.message.format(parts[1], *match.groups(""))
            return HealthEvent(parts[2], each.severity, each.reason, message)
    return None
