"""What amdgpu writes to the kernel's log. The first row that fits counts."""

from gpusteward.vendors.common.log_patterns import APPLICATION_FAULT, LogPattern
from gpusteward.vendors.reasons import (
    BAD_PAGE_LIMIT,
    DRIVER_RESET,
    OFF_BUS,
    UNCORRECTABLE_ECC,
    WEDGED,
)

COMPLAINTS = (
    LogPattern(r"device lost from bus", "fatal", OFF_BUS, "{0} has lost it from the bus"),
    LogPattern(
        r"GPU jobs stop begin",
        "fatal",
        UNCORRECTABLE_ECC,
        "{0} has stopped it after an uncorrectable error, and cannot reset it",
    ),
    # By default the driver carries on. At later starts, Linux 7.2 only gives its warning for 90
    # percent, with the true numbers. A limit of 0 means that the chip has none.
    LogPattern(
        r"(?:Saved bad pages |RAS records:)(\d{1,10}) (?:reaches|exceed|exceeds 90% of) "
        r"threshold(?: value |:)(\d{1,10})",
        "fatal",
        BAD_PAGE_LIMIT,
        "{0} has retired {1} bad pages of its memory, and its limit is {2}",
        applies=lambda match: 0 < int(match[2]) <= int(match[1]),
    ),
    # A running total follows a new error, once for each die, and is not one itself.
    LogPattern(
        r"\b([1-9]\d*) (?:new )?uncorrectable hardware errors detected in (\w+) block",
        "recoverable",
        UNCORRECTABLE_ECC,
        "{0} reports uncorrectable errors in the {2} block: {1}",
    ),
    LogPattern(
        r"[Uu]ncorrectable hardware error ?\((\w+)\) detected",
        "recoverable",
        UNCORRECTABLE_ECC,
        "{0} reports an uncorrectable error ({1})",
    ),
    # Nothing has read the bad data yet. The driver retires the page, which a survey shows.
    LogPattern(
        r"\b([1-9]\d*) (?:new )?deferred hardware errors detected in (\w+) block",
        "passing",
        "DeferredError",
        "{0} reports deferred errors in the {2} block: {1}",
    ),
    LogPattern(
        r"GPU reset ?\(\d+\) failed|GPU reset end with ret = -|GPU Recovery Failed",
        "recoverable",
        WEDGED,
        "{0} has failed to reset it",
    ),
    # The end of a reset and not its beginning, since a probe would fail in between.
    LogPattern(r"GPU reset ?\(\d+\) succe", "passing", DRIVER_RESET, "{0} has reset it"),
    LogPattern(
        r"\bring (\S+) timeout, ",
        "application",
        APPLICATION_FAULT,
        "a process's job timed out on ring {1}",
    ),
    LogPattern(
        r"(?:\bpage fault \(src_id|GPU fault detected)(?:.*( for process \S+ pid [1-9]\d*))?",
        "application",
        APPLICATION_FAULT,
        "{0} reports a page fault{1}",
    ),
)
