"""Sensor readings in terms that fit every vendor, and helpers that read them from sysfs."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gpusteward.api.node import GPUStatus
from gpusteward.host.base import Host
from gpusteward.host.pci import Function, is_asleep
from gpusteward.host.threads import detached
from gpusteward.vendors.types import DiscoveredGpu

READ_TIMEOUT = 20.0
MIB = 1 << 20


class Reading(msgspec.Struct):
    """One sample of a GPU's sensors. A value that the GPU or its driver does not give is None."""

    utilization: float | None = None  # from 0 to 1
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    temperature: float | None = None  # degrees Celsius
    power: float | None = None  # watts
    corrected: int | None = None  # memory errors since the driver started
    uncorrected: int | None = None
    deferred: int | None = None  # uncorrectable, and found before anything used the data
    bad_pages: int | None = None
    # Running totals. Two readings of them give the power and the utilization.
    joules: float | None = None
    idle_seconds: dict[str, float] = {}  # by group of engines; the busiest counts
    exporter_values: dict[str, float] = {}  # by their names in the vendor's own exporter
    parts: dict[str, "Reading"] = {}  # of partitions, by device id


class Series(NamedTuple):
    """One Prometheus series, and its value."""

    name: str
    help: str
    labels: Mapping[str, str]
    value: float | None  # None: there is no such series


@dataclass(frozen=True)
class Measured:
    """A GPU, with all that a vendor's own exporter would know of it."""

    node: str
    gpu: DiscoveredGpu
    status: GPUStatus
    reading: Reading
    # By device id, the metric labels of each container that holds the device.
    holders: Mapping[str, Sequence[Mapping[str, str]]]
    last_error: int  # the code that its driver last logged

    def sole_holder(self, *ids: str) -> Mapping[str, str]:
        """Return the labels of the one container that holds these devices, by default all.

        With several holders there are no labels: a series for each would count twice in a sum.
        """
        holders = [holder for id in ids or self.holders for holder in self.holders.get(id, ())]
        return holders[0] if holders and all(holder == holders[0] for holder in holders) else {}


def with_rates(reading: Reading, earlier: Reading, seconds: float) -> Reading:
    """Fill in the mean power and utilization since an earlier reading, from the running totals.

    A total that has fallen has started afresh, and gives no rate.
    """

    def rate(new: float | None, old: float | None) -> float | None:
        return None if new is None or old is None or new < old else (new - old) / seconds

    rates = (
        rate(total, earlier.idle_seconds.get(key)) for key, total in reading.idle_seconds.items()
    )
    idle = min((share for share in rates if share is not None), default=None)
    return msgspec.structs.replace(
        reading,
        power=rate(reading.joules, earlier.joules) if reading.power is None else reading.power,
        utilization=reading.utilization if idle is None else max(0.0, 1 - idle),
    )


async def from_sysfs(
    host: Host, gpus: Sequence[DiscoveredGpu], read: Callable[[Host, Function], Reading]
) -> dict[str, Reading]:
    """Call `read` for each GPU that is awake, and return the readings that come in time.

    A read may block in a driver that hangs, so each GPU has a thread that nothing joins.
    """
    reads = {
        gpu.function.address: asyncio.wrap_future(detached(_if_awake, host, gpu.function, read))
        for gpu in gpus
    }
    await asyncio.wait(reads.values(), timeout=READ_TIMEOUT)
    return {address: future.result() for address, future in reads.items() if future.done()}


def _if_awake(host: Host, function: Function, read: Callable[[Host, Function], Reading]) -> Reading:
    # Reading a sensor would wake a GPU that sleeps, and keep it from ever sleeping again.
    return Reading(utilization=0) if is_asleep(host, function.path) else read(host, function)


def hwmon(host: Host, function: Function) -> str:
    """Return the folder of the whole card's sensors. i915 has another for each tile."""
    folders = [f"{function.path}/hwmon/{name}" for name in host.names(f"{function.path}/hwmon")]
    whole = (folder for folder in folders if host.text(f"{folder}/name") == function.driver)
    return next(whole, f"{function.path}/hwmon")


def scaled(host: Host, path: str, units: float) -> float | None:
    """Return the number in a file divided by `units`, or None if there is no number."""
    number = host.number(path)
    return None if number is None else number / units


def temperatures(host: Host, folder: str) -> Iterator[tuple[str, float]]:
    """Yield each channel's label, which may be empty, and its degrees."""
    for name in host.names(folder):
        channel = re.fullmatch(r"(temp\d+)_input", name)
        if channel and (degrees := scaled(host, f"{folder}/{name}", 1e3)) is not None:
            yield host.text(f"{folder}/{channel[1]}_label") or "", degrees
