"""Decides whether gpusteward and a tool agree about one GPU. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusteward.api.node import Verdict
from gpusteward.crosscheck.report import Area, Comparison
from gpusteward.vendors.common import tools
from gpusteward.vendors.common.telemetry import MIB, Reading
from gpusteward.vendors.common.tools import ToolGpu

_NOTHING = "none"
_NO_VALUE = "the tool gives no value"


class _Sensor(NamedTuple):
    """How to compare one field of two readings."""

    field: str  # of a Reading
    unit: str
    scale: float  # from the field's unit to that one
    margin: float  # in that unit
    relative_margin: float = 0.0  # a fraction of the value; the wider margin counts


# The margins allow for what moves between two readings, and for the tools' rounding and averaging.
_SENSORS = {
    "temperature": _Sensor("temperature", " C", 1, 5),
    "power": _Sensor("power", " W", 1, 10, 0.2),
    tools.UTILIZATION: _Sensor("utilization", "%", 100, 20),
    tools.MEMORY_USED: _Sensor("memory_used", " MiB", 1 / MIB, 128, 0.05),
    "corrected errors": _Sensor("corrected", "", 1, 0),
    "uncorrected errors": _Sensor("uncorrected", "", 1, 0),
}


def compared(area: Area, check: str, ours: str, theirs: str, *, agrees: bool) -> Comparison:
    """Return a comparison that was made, of gpusteward's value and the tool's."""
    return Comparison(area, check, "Agrees" if agrees else "Differs", ours=ours, theirs=theirs)


def not_checked(area: Area, check: str, reason: str, ours: str = "") -> Comparison:
    return Comparison(area, check, "NotChecked", ours=ours, reason=reason)


def properties(expected: Mapping[str, str], listed: ToolGpu) -> Iterator[Comparison]:
    """Compare a GPU's discovered properties with those that the tool lists.

    A property that neither side has, such as the MIG mode of a T4, is left out.
    """
    for check, ours in expected.items():
        if check in listed.skipped:
            yield not_checked("discovery", check, listed.skipped[check], ours)
        elif theirs := listed.properties.get(check):
            yield compared("discovery", check, ours or _NOTHING, theirs, agrees=ours == theirs)
        elif ours:
            yield not_checked("discovery", check, _NO_VALUE, ours)


def memory_size(ours_mib: int, listed: ToolGpu, tolerance: float) -> Iterator[Comparison]:
    """Compare the memory sizes, which may differ by `tolerance`, a fraction of the size."""
    check, ours = tools.MEMORY_SIZE, f"{ours_mib} MiB" if ours_mib else _NOTHING
    if check in listed.skipped or (ours_mib and not listed.memory_mib):
        yield not_checked("discovery", check, listed.skipped.get(check, _NO_VALUE), ours)
    elif size := listed.memory_mib:
        agrees = abs(ours_mib - size) <= max(1, size * tolerance)  # one side rounds up
        yield compared("discovery", check, ours, f"{size:.0f} MiB", agrees=agrees)


def probe(verdict: Verdict | None, listed: ToolGpu, reading: Reading) -> Comparison:
    """Compare the probe's verdict with the faults that the tool reports. No tool runs a probe."""
    if verdict is None:
        return not_checked("probe", "verdict", "the GPU is left alone")
    if verdict.result == "CouldNotCheck":
        return not_checked("probe", "verdict", f"{verdict.reason}: {verdict.message}")
    # Some GPUs contain a memory error and work on, so with one either verdict can be right.
    errors = f"{reading.uncorrected} uncorrected errors" if reading.uncorrected else ""
    theirs = listed.problem or errors or "nothing wrong"
    if verdict.result == "Pass":
        ours, agrees = f"pass ({verdict.depth})", not listed.problem
    else:
        ours, agrees = f"fault: {verdict.message}", bool(listed.problem or errors)
    return compared("probe", "verdict", ours, theirs, agrees=agrees)


def sensors(
    readings: Sequence[Reading], theirs: Reading, skipped: Mapping[str, str]
) -> Iterator[Comparison]:
    """Compare each sensor's value.

    `readings` are gpusteward's, from before and after the tool's, which may lie anywhere between.
    """
    for check, sensor in _SENSORS.items():
        values = [v for reading in readings if (v := _value(reading, sensor)) is not None]
        value, ours = _value(theirs, sensor), _format_range(values, sensor)
        if not values and not value:  # amd-smi counts 0 errors on a GPU that has no counters
            continue
        if check in skipped or value is None:
            yield not_checked("sensors", check, skipped.get(check, _NO_VALUE), ours)
            continue
        margin = max(sensor.margin, value * sensor.relative_margin)
        agrees = bool(values) and min(values) - margin <= value <= max(values) + margin
        yield compared("sensors", check, ours, _format_range([value], sensor), agrees=agrees)


def _value(reading: Reading, sensor: _Sensor) -> float | None:
    value = getattr(reading, sensor.field)
    return None if value is None else float(value * sensor.scale)


def _format_range(values: Sequence[float], sensor: _Sensor) -> str:
    ends = dict.fromkeys(f"{value:.0f}" for value in sorted(values))
    return " to ".join(ends) + sensor.unit if values else _NOTHING
