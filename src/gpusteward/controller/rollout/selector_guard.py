"""Keeps nodes managed when several leave the policy's selector at once. No I/O.

A node that leaves loses its agent and all its capacity, so no trial is needed to know the harm.
One node may leave. Further ones stay until an administrator resumes the rollout.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from gpusteward.api.meta import timestamp_at
from gpusteward.api.rollout import Halt
from gpusteward.controller.rollout.halts import ResumedHalts
from gpusteward.controller.rollout.revisions import GATHER_PERIOD
from gpusteward.controller.rollout.settings import digest

_DEPARTURE_PERIOD = 600  # a second node that leaves within this many seconds is held


class SelectorGuard:
    """Holds the nodes that offer GPUs and no longer match the policy's selector."""

    def __init__(self, halts: Iterable[Halt] = ()) -> None:
        self.next_due: float | None = None  # when to advance even if nothing has happened
        self._halt = next(iter(halts), None)
        self._selected_by: dict[str, str] = {}  # the selector that each node in use last matched
        self._held: dict[str, bool] = {}  # whether the node's own labels have changed
        self._released: set[str] = set()
        self._last_arrival = 0.0
        self._last_departure: float | None = None

    def set_node(
        self, name: str, selector: str, now: float, *, selected: bool, in_use: bool
    ) -> bool:
        """Record a node's state, and return whether `advance` is needed. `selector` is a digest."""
        matched = self._selected_by.pop(name, None)
        if selected and in_use:
            self._selected_by[name] = selector
        if selected or not in_use:
            self._released.discard(name)
            return self._held.pop(name, None) is not None
        if name in self._held or name in self._released:
            return False
        self._held[name], self._last_arrival = matched == selector, now
        return True

    def advance(self, resumed: ResumedHalts, now: float) -> set[str]:
        """Release the held nodes, or halt. Return the nodes that must be reconciled."""
        held, self.next_due = set(self._held), None
        if not held:
            self._halt = None
        elif self._halt and self._halt.id in resumed:
            self._release(None)
        elif self._halt:
            return set()
        elif now < self._last_arrival + GATHER_PERIOD:
            self.next_due = self._last_arrival + GATHER_PERIOD
            return set()
        elif self._may_leave(now):
            self._release(now)
        else:
            cause = "nodes that offer GPUs no longer match it, and would lose them"
            what = "the change of nodeSelector, or of the labels that it matches,"
            id = digest(sorted(held), now)[:8]
            self._halt = Halt(id, "Selector", what, cause, timestamp_at(now), as_asked=True)
        return held

    def holds(self, name: str) -> bool:
        return name in self._held

    def halts(self) -> list[Halt]:
        return [replace(self._halt, waiting=len(self._held))] if self._halt and self._held else []

    def _may_leave(self, now: float) -> bool:
        recent = self._last_departure is not None and now - self._last_departure < _DEPARTURE_PERIOD
        # An edit of the policy that leaves no node at all is a mistake on a cluster of one, too.
        deliberate = any(self._held.values()) or bool(self._selected_by)
        return len(self._held) == 1 and deliberate and not recent

    def _release(self, departure: float | None) -> None:
        self._released |= self._held.keys()
        self._held, self._halt, self._last_departure = {}, None, departure
