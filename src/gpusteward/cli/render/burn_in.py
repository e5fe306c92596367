"""Lays out a burn-in: a table of the devices, a matrix of the copies between them, and findings."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpusteward.burn_in.results import Outcome, Result
from gpusteward.cli.output import BAD, CAUTION, grouped, section, table, text
from gpusteward.vendors.common.load_tests import LoadTest

_TITLES: dict[LoadTest, str] = {
    "HostCopy": "copies to and from the host",
    "PeerCopy": "copies between them",
    "MemoryBandwidth": "memory bandwidth",
    "MemoryPatterns": "memory patterns",
    "Compute": "computation",
}
# The heading, the test, and which of its rates to show.
_COLUMNS: tuple[tuple[str, LoadTest, int], ...] = (
    ("TO GPU", "HostCopy", 0),
    ("FROM GPU", "HostCopy", 1),
    ("MEMORY", "MemoryBandwidth", 0),
    ("PATTERNS", "MemoryPatterns", 0),
    ("COMPUTATION", "Compute", 0),
)
_STYLES: dict[Outcome, str] = {"Pass": "", "Slow": CAUTION, "Fault": BAD, "NotRun": CAUTION}


def title(test: LoadTest, devices: Sequence[str]) -> str:
    return f"{' and '.join(devices)}: {_TITLES[test]}"


def report(results: Sequence[Result], skipped: Sequence[str]) -> RenderableType:
    singles = grouped((r.devices[0], r) for r in results if r.test != "PeerCopy")
    parts: list[RenderableType] = []
    if singles:
        headings = ("DEVICE", *(heading for heading, _, _ in _COLUMNS))
        parts.append(table(headings, (_row(*device) for device in singles.items())))
    if pairs := [result for result in results if result.test == "PeerCopy"]:
        parts += ("", _matrix(pairs))

    def lines(outcome: Outcome) -> list[str]:
        matching = (result for result in results if result.outcome == outcome)
        return [f"{title(result.test, result.devices)}: {result.message}" for result in matching]

    parts += section("Faults", lines("Fault"), BAD)
    parts += section("Slow", lines("Slow"), CAUTION)
    parts += section("Not run", [*skipped, *lines("NotRun")], CAUTION)
    return Group(*parts, *([""] if parts else []), text(_summary(results)))


def _row(device: str, results: Sequence[Result]) -> tuple[object, ...]:
    by_test = {result.test: result for result in results}
    return device, *(_cell(by_test[test], index) for _, test, index in _COLUMNS)


def _matrix(pairs: Sequence[Result]) -> Table:
    cells = {pair.devices: _cell(pair, 0) for pair in pairs}
    cells |= {pair.devices[::-1]: _cell(pair, 1) for pair in pairs}
    names = list(dict.fromkeys(name for pair in pairs for name in pair.devices))
    rows = ((source, *(cells.get((source, to), "-") for to in names)) for source in names)
    return table(("FROM", *(f"TO {name}" for name in names)), rows)


def _cell(result: Result, index: int) -> Text:
    words = {"Fault": "fault", "NotRun": "not run"}.get(result.outcome, "")
    value = f"{result.rates[index]:,.1f} GB/s" if result.rates else result.message
    return text(words or value, _STYLES[result.outcome])


def _summary(results: Sequence[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    if counts.total() == counts["NotRun"]:
        return "No GPU was tested."
    line = (
        f"Tests: {counts['Pass']} passed, {counts['Slow']} slow, {counts['Fault']} failed, "
        f"{counts['NotRun']} not run."
    )
    if any(result.outcome == "Pass" and result.rates and not result.expected for result in results):
        line += " A rate is judged only where the host has a like GPU."
    return line
