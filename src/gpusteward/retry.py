"""How long to wait after repeated failures."""

from typing import NamedTuple


class Retry(NamedTuple):
    """The failures in a row of one thing that is tried again."""

    failures: int = 0
    last_at: float = 0.0
    error: str = ""

    def failed(self, at: float, error: str = "") -> "Retry":
        return Retry(self.failures + 1, at, error)


class RetryPolicy(NamedTuple):
    """Exponential back-off, in seconds."""

    first: float
    longest: float

    def delay(self, failures: int) -> float:
        """Return `first` after one failure, and double it for each further one up to `longest`."""
        return min(self.longest, self.first * 2.0 ** min(failures - 1, 32)) if failures else 0.0

    def next_at(self, retry: Retry) -> float:
        return retry.last_at + self.delay(retry.failures)

    def is_due(self, retry: Retry, now: float) -> bool:
        """Whether the delay is over. A failure in the future means that the clock was set back."""
        return not retry.last_at <= now < self.next_at(retry)
