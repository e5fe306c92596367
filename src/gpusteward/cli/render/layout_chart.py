"""Draws divided GPUs as bars, in plain ASCII. Colour adds nothing that the marks do not say."""

import itertools
import math
import string
import textwrap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from gpusteward.cli.layouts import WHOLE, GpuLayout, Segment
from gpusteward.cli.output import BAD, CAUTION, GOOD, text

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

_COLUMNS = 32  # four for each eighth, which is the finest that MIG and AMD divide
_HELD, _FREE = "#", "."
_MARKS = {"offered": "-", "withheld": "~", "failing": "!", "kept": "=", "new": "+"}
_MEANINGS = {
    _HELD: "allocated",
    "-": "free",
    _FREE: "undivided",
    "~": "not offered",
    "!": "not usable",
    "=": "kept",
    "+": "new",
}
_STYLES = {"#+": GOOD, "!+": BAD, r"\++": CAUTION}
_MOST_ROWS = 16  # of a fleet, before its GPUs are summed up by layout
_MOST_PODS = 4  # of one part, where a fleet is shown


@dataclass(frozen=True)
class _Line:
    """Words that fold under their own beginning, and only at spaces."""

    head: Text
    words: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room = max(options.max_width - len(self.head), 16)
        lines = textwrap.wrap(text(self.words).plain, room, break_on_hyphens=False)
        for place, line in enumerate(lines):
            yield (Text(" " * len(self.head)) if place else self.head) + line


def bar(division: GpuLayout) -> str:
    # With little room the dividers go, and with less the bar grows: no part is ever left out.
    spans = list(_spans(division))
    least = min(end - start for start, end, _ in spans)
    columns = max(_COLUMNS, math.ceil(1 / least - 1e-9))
    divider = "|" if least * columns >= 2 - 1e-9 else ""
    letters = iter(_letters(division))
    drawn = "|"
    for start, end, part in spans:
        room = _round(end * columns) - _round(start * columns) - len(divider)
        drawn += (_fill(part, room, next(letters)) if part else _FREE * room) + divider
    return drawn if divider else f"{drawn}|"


def caption(division: GpuLayout) -> str:
    """Name the parts from left to right."""
    runs = itertools.groupby(division.parts, lambda each: (each.profile, each.replicas, each.mps))
    names = []
    for (profile, replicas, mps), run in runs:
        count = len(list(run))
        shares = f"{replicas} {'MPS ' * mps}replicas"
        name = f"{count}x {profile}" if count > 1 else profile
        if replicas > 1:
            name = shares if profile == WHOLE else f"{name} ({shares}{' each' * (count > 1)})"
        names.append(name)
    return ", ".join(names) or "no slices"


def draw(found: Iterable[GpuLayout]) -> list[RenderableType]:
    """Draw one node's divided GPUs, with every pod."""
    drawn = [each for each in found if not each.plain]
    return [*_rows(_folded(drawn)), *legend(drawn)]


def draw_fleet(nodes: Mapping[str, Iterable[GpuLayout]]) -> list[RenderableType]:
    """Draw the divided GPUs of many nodes, in a length that does not grow with their number."""
    divided = {name: [each for each in found if not each.plain] for name, found in nodes.items()}
    alike = grouped((tuple(found), name) for name, found in divided.items() if found)
    if sum(len(_folded(found)) for found in alike) > _MOST_ROWS:
        return _by_layout(divided)
    indent = max((len(label) for found in alike for label, _ in _folded(found)), default=0)
    lines: list[RenderableType] = []
    for found, names in alike.items():
        lines += [text(some(names), "bold"), *_rows(_folded(found), indent, _MOST_PODS)]
    return [*lines, *legend(each for found in alike for each in found)]


def draw_changes(changes: Iterable[tuple[GpuLayout, GpuLayout]]) -> list[RenderableType]:
    """Draw GPUs as they are, and as they would be."""
    alike = grouped(((_nameless(now), _nameless(then)), now) for now, then in changes)
    indent = max((len(_label(gpus)) for gpus in alike.values()), default=0)
    rows = []
    for (now, then), gpus in alike.items():
        rows += [(f"{_label(gpus):{indent}}  now", now), (f"{'':{indent}}  then", then)]
    return list(_rows(rows, most_pods=_MOST_PODS))


def legend(drawn: Iterable[GpuLayout]) -> list[RenderableType]:
    drawn = list(drawn)
    marks = set("".join(map(bar, drawn)))
    marks |= {_HELD for each in drawn if any(part.used for part in each.parts)}
    meanings = [f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in marks]
    return [text(f"  ({', '.join(meanings)})", "dim")] if meanings else []


def grouped(pairs: Iterable[tuple[Key, T]]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for key, each in pairs:
        groups.setdefault(key, []).append(each)
    return groups


def some(names: Sequence[str], most: int | None = _MOST_PODS) -> str:
    rest = len(names[most:]) if most else 0
    return ", ".join(names[:most]) + (f" and {rest} more" if rest else "")


def _round(value: float) -> int:
    return math.floor(value + 0.5 + 1e-9)


def _spans(division: GpuLayout) -> Iterator[tuple[float, float, Segment | None]]:
    """Yield each part and each gap, with its ends as fractions of the GPU."""
    width, reached = division.width, 0
    for start, group in itertools.groupby(division.parts, lambda each: each.start):
        mates = list(group)
        if start > reached:
            yield reached / width, start / width, None
        size = max(mates[0].size, 1) / len(mates)
        for place, part in enumerate(mates):
            yield (start + place * size) / width, (start + (place + 1) * size) / width, part
        reached = start + max(mates[0].size, 1)
    if reached < width:
        yield reached / width, 1, None


def _letters(division: GpuLayout) -> list[str]:
    """Return, for each part, the letter that stands for its pods. A lone part needs none."""
    holders = dict.fromkeys(each.pods for each in division.parts if each.pods)
    alphabet = string.ascii_letters if len(division.parts) > 1 else ""
    letters = dict(zip(holders, alphabet, strict=False))
    return [letters.get(each.pods, "") for each in division.parts]


def _fill(part: Segment, room: int, letter: str) -> str:
    held = min(math.ceil(room * part.used / part.replicas), room)
    if part.used < part.replicas and held == room > 1:
        held -= 1  # it looks full only when it is
    if part.state == "failing":
        held = min(len(letter), room - 1)
    return (letter + _HELD * held)[:held] + _MARKS[part.state] * (room - held)


def _usage(division: GpuLayout) -> str:
    used = sum(each.used for each in division.parts)
    shared = any(each.replicas > 1 for each in division.parts)
    return f", {used} allocated" if shared and used else ""


def _holders(division: GpuLayout, most: int | None) -> str:
    letters = dict(zip((each.pods for each in division.parts), _letters(division), strict=True))
    named = (
        f"{letter}={some(pods, most)}" if letter else some(pods, most)
        for pods, letter in letters.items()
        if pods
    )
    return "  ".join(named)


def _line(label: str, division: GpuLayout, words: str) -> _Line:
    drawn = Text(bar(division))
    for pattern, style in _STYLES.items():
        drawn.highlight_regex(pattern, style)
    return _Line(text(f"  {label}  ") + drawn + "  ", words)


def _rows(
    rows: Sequence[tuple[str, GpuLayout]], indent: int = 0, most_pods: int | None = None
) -> Iterator[RenderableType]:
    indent = max([indent, *(len(label) for label, _ in rows)])
    for label, each in rows:
        yield _line(label.ljust(indent), each, caption(each) + _usage(each))
        yield _Line(Text(" " * (indent + 4)), _holders(each, most_pods))


def _nameless(division: GpuLayout) -> GpuLayout:
    return replace(division, index=0)


def _folded(found: Iterable[GpuLayout]) -> list[tuple[str, GpuLayout]]:
    alike = grouped((_nameless(each), each) for each in found)
    return [(_label(gpus), each) for each, gpus in alike.items()]


def _label(gpus: Sequence[GpuLayout]) -> str:
    """Such as `amd 0,2-7`."""
    indices = enumerate(sorted(each.index for each in gpus))
    runs = ([n for _, n in run] for _, run in itertools.groupby(indices, lambda p: p[1] - p[0]))
    spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{gpus[0].vendor} {','.join(spans)}"


def _by_layout(nodes: Mapping[str, Sequence[GpuLayout]]) -> list[RenderableType]:
    """Give each layout one bar, in which a part is as full as it is over all those GPUs."""

    def layout(each: GpuLayout) -> GpuLayout:
        parts = (replace(part, state="offered", used=0, pods=()) for part in each.parts)
        return replace(each, index=0, parts=tuple(parts))

    alike = grouped((layout(each), (name, each)) for name, found in nodes.items() for each in found)
    common = sorted(alike.items(), key=lambda item: -len(item[1]))
    labels = [f"{len(gpus)}x {each.vendor}" for each, gpus in common[:_MOST_ROWS]]
    indent = max(map(len, labels))
    lines: list[RenderableType] = []
    sums = []
    for label, (each, gpus) in zip(labels, common, strict=False):
        places = zip(each.parts, *(gpu.parts for _, gpu in gpus), strict=True)
        parts = tuple(
            replace(part, replicas=part.replicas * len(real), used=sum(one.used for one in real))
            for part, *real in places
        )
        sums.append(replace(each, parts=parts))
        usage = f"{sum(p.used for p in parts)} of {sum(p.replicas for p in parts)} allocated"
        where = some(list(dict.fromkeys(name for name, _ in gpus)), 2)
        lines.append(_line(label.ljust(indent), sums[-1], caption(each)))
        lines.append(_Line(Text(" " * (indent + 4)), f"{usage}, on {where}"))
    if rest := len(common[_MOST_ROWS:]):
        lines.append(text(f"  and {rest} more layout{'s' * (rest > 1)}"))
    heading = text("Divided GPUs, by layout. Name a node to see its pods.", "bold")
    return [heading, *lines, *legend(sums)]
