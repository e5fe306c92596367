"""Lays out a cross-check: what agrees, what differs, and what could not be checked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.padding import Padding

from gpusteward.cli.output import BAD, CAUTION, GOOD, section, table, text
from gpusteward.crosscheck.report import Comparison, Report


def sections(report: Report) -> Iterator[RenderableType]:
    """Yield the parts of the report that have something in them."""
    if agreeing := report.with_outcome("Agrees"):
        groups = groupby(agreeing, lambda row: (row.gpu, row.tool, row.area))
        rows = ((*group, _agreement(list(members))) for group, members in groups)
        yield from _titled("Agrees", GOOD, table(("GPU", "TOOL", "AREA", "ON"), rows))
    if differing := report.with_outcome("Differs"):
        headings = ("GPU", "ADDRESS", "CHECK", "GPUSTEWARD", "TOOL")
        yield from _titled("Differs", BAD, table(headings, map(_difference_row, differing)))
    yield from section(
        "Not checked", _not_checked_lines(report.with_outcome("NotChecked")), CAUTION
    )
    yield from section("Errors in the kernel's log", report.logged_errors, CAUTION)


def summary(report: Report) -> str:
    """Return the closing line, with the count of each outcome."""
    counts = Counter(row.outcome for row in report.comparisons)
    agree, differ, unchecked = counts["Agrees"], counts["Differs"], counts["NotChecked"]
    failures = "".join(f" {tool} gave no answer." for tool in report.failed_tools)
    if not (agree or differ):
        return f"Nothing could be held against a vendor's tool.{failures}"
    return f"Comparisons: {agree} agree, {differ} differ, {unchecked} not checked.{failures}"


def _titled(heading: str, style: str, body: RenderableType) -> Iterator[RenderableType]:
    yield from ("", text(f"{heading}:", f"bold {style}"), Padding.indent(body, 2))


def _difference_row(row: Comparison) -> tuple[str, ...]:
    return row.gpu, row.address, f"{row.area}: {row.check}", row.ours, f"{row.tool}: {row.theirs}"


def _agreement(rows: Sequence[Comparison]) -> str:
    """Say what gpusteward and a tool agree on, in one area of one GPU."""
    match rows[0].area:
        case "sensors":
            return ", ".join(f"{row.check} {row.theirs}" for row in rows)
        case "probe":
            return f"{rows[0].ours}; the tool sees {rows[0].theirs}"
        case "pod view":
            return rows[0].theirs if len(rows) == 1 else f"each of {len(rows)} partitions"
    return ", ".join(row.check for row in rows)


def _not_checked_lines(rows: Sequence[Comparison]) -> list[str]:
    """Return a line for each reason, with the GPUs that have the same gap together."""
    checks: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        name = row.area if row.area in ("pod view", "probe") else row.check
        if row.area == "sensors" and row.ours:
            name += f" ({row.ours})"
        checks.setdefault((row.gpu, row.reason), []).append(name)
    gpus: dict[str, list[str]] = {}
    for (gpu, reason), names in checks.items():
        gpus.setdefault(f"{', '.join(dict.fromkeys(names))}: {reason}", []).append(gpu or "host")
    return [f"{', '.join(names)}: {gap}" for gap, names in gpus.items()]
