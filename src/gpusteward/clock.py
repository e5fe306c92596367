"""The time. Decisions never read it themselves: their loop passes it in."""

import time
from typing import NamedTuple


class Instant(NamedTuple):
    """One moment, on both of the machine's clocks."""

    wall: float  # seconds since the epoch, for whatever must outlast a reboot
    monotonic: float  # the same for every process of one boot


class Clock:
    """The machine's clocks. Tests pass in a subclass."""

    def wall(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def now(self) -> Instant:
        return Instant(self.wall(), self.monotonic())
