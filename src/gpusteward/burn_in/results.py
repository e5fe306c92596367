"""The results of a burn-in, and their comparison between like GPUs. No I/O."""

import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from gpusteward.vendors.common.load_tests import LoadTest

Outcome = Literal["Pass", "Slow", "Fault", "NotRun"]
SLOW_BELOW = 0.9  # of the rate of like GPUs


class Result(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """One load test on one device, or on a pair."""

    test: LoadTest
    devices: tuple[str, ...]  # as people see them
    ids: tuple[str, ...]
    outcome: Outcome
    message: str = ""
    rates: tuple[float, ...] = ()  # these two are as in LoadResult
    checksum: int | None = None
    expected: tuple[float, ...] = ()  # the median rates of like devices, if there are any


def compare(results: Sequence[tuple[Hashable, Result]]) -> list[Result]:
    """Judge each passed result against the others of its test that have the same key."""
    passed = [(key, result) for key, result in results if result.outcome == "Pass"]

    def others(key: Hashable, result: Result) -> list[Result]:
        like = (other for other_key, other in passed if other_key == key)
        return [other for other in like if other.test == result.test and other is not result]

    return [_judge(result, others(key, result)) for key, result in results]


def _judge(result: Result, others: Sequence[Result]) -> Result:
    if result.outcome != "Pass" or not others:
        return result
    checksums = Counter(other.checksum for other in (result, *others))
    other_counts = (count for checksum, count in checksums.items() if checksum != result.checksum)
    if max(other_counts, default=0) >= checksums[result.checksum]:  # in a tie, either may be wrong
        message = "its SMs agree with each other, but not with those of like GPUs"
        return replace(result, outcome="Fault", message=message)
    columns = zip(*(other.rates for other in others), strict=True)
    result = replace(result, expected=tuple(round(statistics.median(c), 1) for c in columns))
    for rate, expected in zip(result.rates, result.expected, strict=True):
        if rate < SLOW_BELOW * expected:
            message = f"{rate:g} GB/s, where like GPUs reach {expected:g}"
            return replace(result, outcome="Slow", message=message)
    return result
