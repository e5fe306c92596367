"""What can become of a field in a conversion, as the report words it."""

from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    """What has become of a field, and why."""

    verdict: Literal["not supported", "not needed", "carried over"]
    reason: str = ""


Report = dict[Outcome, list[str]]  # the names of one document's fields, by their outcomes


def unsupported(reason: str) -> Outcome:
    """Return the outcome of a field whose effect is lost."""
    return Outcome("not supported", reason)


def unneeded(reason: str) -> Outcome:
    """Return the outcome of a field that is left out with no loss."""
    return Outcome("not needed", reason)


CARRIED = Outcome("carried over")
SWITCHED_OFF = unneeded("switched off")
