"""A node's timeline of driver starts and device lists, and the invariant that is checked on it.

The invariant: a device is healthy in a list only while its GPU works, and only once a CUDA kernel
has run on that GPU since the boot and since the driver container's start.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpusteward_lab.errors import InvariantError

FILE = "ledger.jsonl"  # in a light node's state folder
WITHDRAWAL_TIMEOUT = 20  # ten of the agent's passes, since the machine may be busy


class Epoch(msgspec.Struct, frozen=True):
    """One run of the driver container within one boot. No proof outlasts its epoch."""

    boot: str
    driver: int | None  # the pid of the driver container, while one runs


class EpochStart(msgspec.Struct, frozen=True, tag="Change"):
    """The node has booted, or its driver container has started or ended."""

    time: float  # by the monotonic clock, which all processes share
    epoch: Epoch = msgspec.field(name="era")
    usable: bool | None = msgspec.field(default=None, name="sound")  # every GPU, if that was seen


class DeviceList(msgspec.Struct, frozen=True, tag="Offer"):
    """One list of NVIDIA devices that the kubelet got."""

    time: float
    epoch: Epoch = msgspec.field(name="era")
    healthy: tuple[str, ...]
    unproven: tuple[str, ...] = ()  # those whose GPU has run no CUDA kernel in this epoch
    unusable: tuple[str, ...] = ()  # those on which a workload would fail


Entry = EpochStart | DeviceList
decode = msgspec.json.Decoder(Entry).decode


def append(path: Path, entry: Entry) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")


class DriverRestart(NamedTuple):
    """A driver container was replaced within one boot."""

    began: float
    ended: float  # when the next container started with every GPU working


def restarted_unproven(restarts: Collection[DriverRestart]) -> int:
    """Count the restarts that began before any restart had been seen to help."""
    first_helped = min((restart.ended for restart in restarts), default=0.0)
    return sum(restart.began <= first_helped for restart in restarts)


class TimelineChecker:
    """Checks one node's entries in order, and keeps the figures for the result. No I/O."""

    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.ended_boot = ""  # The power was cut in this boot, so it has no list to withdraw.
        self.lists = 0
        self.broken_starts = 0  # of the driver
        self.slowest_withdrawal = 0.0
        self.restart: DriverRestart | None = None  # the latest of this boot
        self._driver_ended_at: float | None = None
        self._healthy: tuple[str, ...] = ()
        self._stale_since: float | None = None  # when the epoch of those devices ended

    @property
    def offered(self) -> int:
        """How many devices are healthy by a proof of this epoch."""
        return len(self._healthy) if self._stale_since is None else 0

    def check(self, entry: Entry) -> None:
        """Take the next entry. Raises InvariantError."""
        if isinstance(entry, EpochStart):
            self._start_epoch(entry)
        else:
            self._check_list(entry)
        self.epoch = entry.epoch

    def check_withdrawn(self, now: float) -> None:
        """Raise InvariantError if devices of an earlier epoch have been healthy for too long."""
        if self.epoch and self.epoch.boot == self.ended_boot:
            return
        if self._stale_since is not None and now - self._stale_since > WITHDRAWAL_TIMEOUT:
            raise InvariantError(
                f"{_gpus(self._healthy)} stayed healthy for more than {WITHDRAWAL_TIMEOUT} s "
                "after the driver's container ended"
            )

    def _start_epoch(self, start: EpochStart) -> None:
        if self.epoch is None or start.epoch.boot != self.epoch.boot:
            self._healthy = ()  # A kubelet starts with no devices.
            self.restart = self._driver_ended_at = self._stale_since = None
        else:
            if self._healthy and self._stale_since is None:
                self._stale_since = start.time
            if self.epoch.driver and self._driver_ended_at is None:
                self._driver_ended_at = start.time
        if start.epoch.driver and start.usable is False:
            self.broken_starts += 1
        if start.usable and self._driver_ended_at is not None:
            self.restart = DriverRestart(self._driver_ended_at, start.time)
            self._driver_ended_at = None

    def _check_list(self, devices: DeviceList) -> None:
        self.lists += 1
        if devices.unproven:
            raise InvariantError(
                f"{_gpus(devices.unproven)} was offered, though no kernel had run to its end on it "
                "since the boot and the driver's start"
            )
        if devices.unusable:
            raise InvariantError(f"{_gpus(devices.unusable)} was offered while it could not work")
        if self._stale_since is not None:
            if devices.healthy:
                raise InvariantError(f"{_gpus(self._healthy)} was not withdrawn for the new driver")
            self.check_withdrawn(devices.time)
            self.slowest_withdrawal = max(self.slowest_withdrawal, devices.time - self._stale_since)
        self._healthy, self._stale_since = devices.healthy, None


def _gpus(devices: tuple[str, ...]) -> str:
    """Name the GPUs of these replicas."""
    return " and ".join(sorted({device.partition("::")[0] for device in devices}))
