"""Draws divided and shared GPUs as bars, in plain ASCII. Colour only repeats what the marks say.

gpu 0  |---|a##|.......|b##############|  2x 1g.10gb, 3g.40gb
       a=team/serve  b=team/train
"""

import itertools
import math
import string
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from gpusteward.cli.layouts import WHOLE, GpuLayout, Segment
from gpusteward.cli.output import BAD, CAUTION, GOOD, grouped, short_list, text

_COLUMNS = 32  # four for each eighth, which is the finest that GPUs are partitioned
_ALLOCATED, _UNDIVIDED = "#", "."
_MARKS = {"offered": "-", "withheld": "~", "failing": "!", "kept": "=", "new": "+"}
_LEGEND = {
    _ALLOCATED: "allocated",
    "-": "free",
    _UNDIVIDED: "undivided",
    "~": "not offered",
    "!": "not usable",
    "=": "kept",
    "+": "new",
}
_STYLES = {"#+": GOOD, "!+": BAD, r"\++": CAUTION}
_MAX_ROWS = 16  # of a fleet, before its GPUs are summed up by layout
_MAX_PODS = 4  # of one segment, where a fleet is shown
_EPSILON = 1e-9  # makes up for rounding errors in fractions of a GPU


@dataclass(frozen=True)
class _HangingLine:
    """A line whose body folds under its own beginning, and only at spaces."""

    head: Text
    body: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(options.max_width - len(self.head), 16)
        lines = textwrap.wrap(text(self.body).plain, width, break_on_hyphens=False)
        for index, line in enumerate(lines):
            yield (Text(" " * len(self.head)) if index else self.head) + line


def draw_node(layouts: Iterable[GpuLayout]) -> list[RenderableType]:
    """Draw one node's divided GPUs, with every pod."""
    divided = [layout for layout in layouts if not layout.is_whole]
    return [*_draw_rows(_merge_alike(divided)), *legend(divided)]


def draw_fleet(nodes: Mapping[str, Iterable[GpuLayout]]) -> list[RenderableType]:
    """Draw the divided GPUs of many nodes, in a length that does not grow with their number."""
    divided = {
        name: tuple(layout for layout in layouts if not layout.is_whole)
        for name, layouts in nodes.items()
    }
    alike = grouped((layouts, name) for name, layouts in divided.items() if layouts)
    rows = {layouts: _merge_alike(layouts) for layouts in alike}
    labels = [label for node_rows in rows.values() for label, _ in node_rows]
    if len(labels) > _MAX_ROWS:
        return _draw_totals(divided)
    indent = max(map(len, labels), default=0)
    lines: list[RenderableType] = []
    for layouts, names in alike.items():
        lines += [text(short_list(names), "bold"), *_draw_rows(rows[layouts], indent, _MAX_PODS)]
    return [*lines, *legend(layout for layouts in alike for layout in layouts)]


def draw_changes(changes: Iterable[tuple[GpuLayout, GpuLayout]]) -> list[RenderableType]:
    """Draw GPUs as they are, and below that as they would be."""
    alike = grouped(
        ((_without_index(before), _without_index(after)), before) for before, after in changes
    )
    indent = max((len(_label(gpus)) for gpus in alike.values()), default=0)
    rows = []
    for (before, after), gpus in alike.items():
        rows += [(f"{_label(gpus):{indent}}  now", before), (f"{'':{indent}}  then", after)]
    return list(_draw_rows(rows, max_pods=_MAX_PODS))


def legend(layouts: Iterable[GpuLayout]) -> list[RenderableType]:
    """Return the line that explains the marks in these layouts' bars, if they have any."""
    marks: set[str] = set()
    for layout in layouts:
        marks.update(bar(layout))
        if any(segment.used for segment in layout.parts):
            marks.add(_ALLOCATED)
    meanings = [f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in marks]
    return [text(f"  ({', '.join(meanings)})", "dim")] if meanings else []


def bar(layout: GpuLayout) -> str:
    """Return a layout's bar.

    For narrow segments the dividers go, and for narrower ones the bar grows: none is left out.
    """
    spans = list(_spans(layout))
    narrowest = min(end - start for start, end, _ in spans)
    columns = max(_COLUMNS, math.ceil(1 / narrowest - _EPSILON))
    divider = "|" if narrowest * columns >= 2 - _EPSILON else ""
    letters = iter(_pod_letters(layout))
    drawn = "|"
    for start, end, segment in spans:
        width = _round(end * columns) - _round(start * columns) - len(divider)
        drawn += (_fill(segment, width, next(letters)) if segment else _UNDIVIDED * width) + divider
    return drawn if divider else f"{drawn}|"


def caption(layout: GpuLayout) -> str:
    """Name the segments from left to right."""
    runs = itertools.groupby(layout.parts, lambda part: (part.profile, part.replicas, part.mps))
    names = []
    for (profile, replicas, mps), run in runs:
        count = len(list(run))
        shares = f"{replicas} {'MPS ' * mps}replicas"
        name = f"{count}x {profile}" if count > 1 else profile
        if replicas > 1:
            name = shares if profile == WHOLE else f"{name} ({shares}{' each' * (count > 1)})"
        names.append(name)
    return ", ".join(names) or "no slices"


def _round(value: float) -> int:
    return math.floor(value + 0.5 + _EPSILON)


def _spans(layout: GpuLayout) -> Iterator[tuple[float, float, Segment | None]]:
    """Yield each segment and each gap, with its ends as fractions of the GPU."""
    width, reached = layout.width, 0
    for start, group in itertools.groupby(layout.parts, lambda segment: segment.start):
        segments = list(group)
        if start > reached:
            yield reached / width, start / width, None
        size = max(segments[0].size, 1) / len(segments)
        for index, segment in enumerate(segments):
            yield (start + index * size) / width, (start + (index + 1) * size) / width, segment
        reached = start + max(segments[0].size, 1)
    if reached < width:
        yield reached / width, 1, None


def _pod_letters(layout: GpuLayout) -> list[str]:
    """Return, for each segment, the letter that stands for its pods. A lone segment needs none."""
    holders = dict.fromkeys(segment.pods for segment in layout.parts if segment.pods)
    alphabet = string.ascii_letters if len(layout.parts) > 1 else ""
    letters = dict(zip(holders, alphabet, strict=False))
    return [letters.get(segment.pods, "") for segment in layout.parts]


def _fill(segment: Segment, width: int, letter: str) -> str:
    """Return a segment's marks: first its allocated share, and then its state."""
    allocated = min(math.ceil(width * segment.used / segment.replicas), width)
    if segment.used < segment.replicas and allocated == width > 1:
        allocated -= 1  # it looks full only when it is
    if segment.state == "failing":
        allocated = min(len(letter), width - 1)
    rest = _MARKS[segment.state] * (width - allocated)
    return (letter + _ALLOCATED * allocated)[:allocated] + rest


def _usage(layout: GpuLayout) -> str:
    used = sum(segment.used for segment in layout.parts)
    is_shared = any(segment.replicas > 1 for segment in layout.parts)
    return f", {used} allocated" if is_shared and used else ""


def _pod_names(layout: GpuLayout, max_pods: int | None) -> str:
    holders = (segment.pods for segment in layout.parts)
    letters = dict(zip(holders, _pod_letters(layout), strict=True))
    return "  ".join(
        f"{letter}={short_list(pods, max_pods)}" if letter else short_list(pods, max_pods)
        for pods, letter in letters.items()
        if pods
    )


def _draw_row(label: str, layout: GpuLayout, beside: str, below: str) -> list[RenderableType]:
    drawn = Text(bar(layout))
    for pattern, style in _STYLES.items():
        drawn.highlight_regex(pattern, style)
    return [
        _HangingLine(text(f"  {label}  ") + drawn + "  ", beside),
        _HangingLine(Text(" " * (len(label) + 4)), below),
    ]


def _draw_rows(
    rows: Sequence[tuple[str, GpuLayout]], indent: int = 0, max_pods: int | None = None
) -> Iterator[RenderableType]:
    indent = max([indent, *(len(label) for label, _ in rows)])
    for label, layout in rows:
        beside = caption(layout) + _usage(layout)
        yield from _draw_row(label.ljust(indent), layout, beside, _pod_names(layout, max_pods))


def _without_index(layout: GpuLayout) -> GpuLayout:
    return replace(layout, index=0)


def _merge_alike(layouts: Iterable[GpuLayout]) -> list[tuple[str, GpuLayout]]:
    """Return a labelled row for each group of GPUs that differ only in their index."""
    alike = grouped((_without_index(layout), layout) for layout in layouts)
    return [(_label(gpus), layout) for layout, gpus in alike.items()]


def _label(gpus: Sequence[GpuLayout]) -> str:
    """Name GPUs by their vendor and ranges of indices, such as `0,2-7`."""
    indices = enumerate(sorted(gpu.index for gpu in gpus))
    runs = ([n for _, n in run] for _, run in itertools.groupby(indices, lambda p: p[1] - p[0]))
    ranges = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{gpus[0].vendor} {','.join(ranges)}"


def _draw_totals(nodes: Mapping[str, Sequence[GpuLayout]]) -> list[RenderableType]:
    """Draw one bar for each layout, in which a segment is as full as it is over all those GPUs."""

    def unused(layout: GpuLayout) -> GpuLayout:
        parts = (replace(part, state="offered", used=0, pods=()) for part in layout.parts)
        return replace(layout, index=0, parts=tuple(parts))

    alike = grouped((unused(gpu), (name, gpu)) for name, gpus in nodes.items() for gpu in gpus)
    by_count = sorted(alike.items(), key=lambda item: -len(item[1]))
    labels = [f"{len(gpus)}x {layout.vendor}" for layout, gpus in by_count[:_MAX_ROWS]]
    indent = max(map(len, labels))
    lines: list[RenderableType] = []
    totals = []
    for label, (layout, gpus) in zip(labels, by_count, strict=False):
        parts = tuple(
            replace(part, replicas=part.replicas * len(real), used=sum(p.used for p in real))
            for part, *real in zip(layout.parts, *(gpu.parts for _, gpu in gpus), strict=True)
        )
        totals.append(replace(layout, parts=parts))
        usage = f"{sum(p.used for p in parts)} of {sum(p.replicas for p in parts)} allocated"
        where = short_list(list(dict.fromkeys(name for name, _ in gpus)), 2)
        lines += _draw_row(label.ljust(indent), totals[-1], caption(layout), f"{usage}, on {where}")
    if rest := len(by_count[_MAX_ROWS:]):
        lines.append(text(f"  and {rest} more layout{'s' * (rest > 1)}"))
    heading = text("Divided GPUs, by layout. Name a node to see its pods.", "bold")
    return [heading, *lines, *legend(totals)]
