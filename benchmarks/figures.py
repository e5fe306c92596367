"""A measurement beside its target, and the ways to print it."""

from collections.abc import Sequence

import msgspec
from rich.console import Console
from rich.table import Table


class Figure(msgspec.Struct, frozen=True):
    """One measurement, with its target and its baseline if it has them."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    baseline: float | None = None  # in the same unit

    @property
    def met(self) -> bool | None:
        return None if self.at_most is None else self.value <= self.at_most


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def print_json(figures: Sequence[Figure]) -> None:
    rows = [msgspec.structs.asdict(figure) | {"met": figure.met} for figure in figures]
    print(msgspec.json.format(msgspec.json.encode(rows).decode()))


def print_table(figures: Sequence[Figure]) -> None:
    table = Table("Figure", "Measured", "At most", "Baseline", "", box=None)
    for figure in figures:
        numbers = (figure.value, figure.at_most, figure.baseline)
        cells = ("" if n is None else f"{float(f'{n:.3g}'):g} {figure.unit}" for n in numbers)
        table.add_row(figure.name, *cells, "missed" if figure.met is False else "")
    Console(markup=False, highlight=False).print(table)
