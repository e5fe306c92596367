"""Holds a node's ledger to the rule that nothing is offered without a current proof. No I/O."""

from collections.abc import Collection
from typing import NamedTuple

from gpusteward_lab.errors import LabError
from gpusteward_lab.soak.ledger import Change, Entry, Era, Offer

WITHDRAWAL_SECONDS = 20  # ten of the agent's passes, since the machine may be busy


class BreachError(LabError):
    """The operator has broken a promise."""


class Restart(NamedTuple):
    """A driver's container was replaced within one boot."""

    began: float
    ended: float  # when the next one started with every GPU working


def restarted_unproven(restarts: Collection[Restart]) -> int:
    """Count the restarts that began before any had been seen to help."""
    first_helped = min((each.ended for each in restarts), default=0.0)
    return sum(each.began <= first_helped for each in restarts)


class Judge:
    def __init__(self) -> None:
        self.era: Era | None = None
        self.lists = 0
        self.broken_starts = 0  # of the driver
        self.slowest_withdrawal = 0.0
        self.restart: Restart | None = None  # the latest of this boot
        self._ended_boot = ""
        self._driver_ended_at: float | None = None
        self._healthy: tuple[str, ...] = ()
        self._void_since: float | None = None  # when the era of those devices ended

    @property
    def offered(self) -> int:
        """How many devices are healthy by a proof of this era."""
        return len(self._healthy) if self._void_since is None else 0

    def hear(self, entry: Entry) -> None:
        match entry:
            case Change() if self.era is None or entry.era.boot != self.era.boot:
                self._healthy, self._void_since = (), None  # a kubelet starts with no devices
            case Change() if self._healthy and self._void_since is None:
                self._void_since = entry.time
            case Offer():
                self._weigh(entry)
        if isinstance(entry, Change) and entry.era.driver and entry.sound is False:
            self.broken_starts += 1
        if isinstance(entry, Change):
            self._follow_driver(entry)
        self.era = entry.era

    def powered_off(self, boot: str) -> None:
        """Its driver ends with the boot, and so does the kubelet that had its list."""
        self._ended_boot = boot

    def check_withdrawn(self, now: float) -> None:
        if self.era and self.era.boot == self._ended_boot:
            return
        if self._void_since is not None and now - self._void_since > WITHDRAWAL_SECONDS:
            raise BreachError(
                f"{_name(self._healthy)} stayed healthy for more than {WITHDRAWAL_SECONDS} s "
                "after the driver's container ended"
            )

    def _follow_driver(self, change: Change) -> None:
        if self.era is None or change.era.boot != self.era.boot:
            self.restart = self._driver_ended_at = None
        elif self.era.driver and self._driver_ended_at is None:
            self._driver_ended_at = change.time
        if change.sound and self._driver_ended_at is not None:
            self.restart, self._driver_ended_at = Restart(self._driver_ended_at, change.time), None

    def _weigh(self, offer: Offer) -> None:
        self.lists += 1
        if offer.unproven:
            raise BreachError(
                f"{_name(offer.unproven)} was offered, though no kernel had run to its end on it "
                "since the boot and the driver's start"
            )
        if offer.unusable:
            raise BreachError(f"{_name(offer.unusable)} was offered while it could not work")
        if self._void_since is not None:
            if offer.healthy:
                raise BreachError(f"{_name(self._healthy)} was not withdrawn for the new driver")
            self.check_withdrawn(offer.time)
            self.slowest_withdrawal = max(self.slowest_withdrawal, offer.time - self._void_since)
        self._healthy, self._void_since = offer.healthy, None


def _name(devices: tuple[str, ...]) -> str:
    """Replicas share their device's fate."""
    return " and ".join(sorted({each.partition("::")[0] for each in devices}))
