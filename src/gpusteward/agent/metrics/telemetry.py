"""Reads the GPUs' sensors when somebody scrapes, and keeps out of the way of every change."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.clock import Clock
from gpusteward.host.native import TaskError
from gpusteward.vendors.abilities import Telemetry
from gpusteward.vendors.common import telemetry
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.driver import working
from gpusteward.vendors.types import DiscoveredGpu, HostContext

log = logging.getLogger(__name__)

SAMPLE_INTERVAL = 5.0  # so that several scrapers share one sample
SCRAPE_TIMEOUT = 3.0  # of a scrape, which then takes the sample before
_TOO_OLD = 90.0  # once the next sample is due
# Without persistence mode, a sample starts every idle NVIDIA GPU, and can take half a minute. The
# pause after a sample is this many times as long as it took, up to a limit.
PAUSE_FACTOR, _LONGEST_PAUSE = 10, 300.0


@dataclass
class _Dial:
    """One vendor's sampling."""

    meter: Telemetry
    gpus: Mapping[str, DiscoveredGpu] = field(
        default_factory=dict
    )  # those that may be read, by address
    readings: Mapping[str, Reading] = field(default_factory=dict)
    read_at: float = 0.0
    due_at: float = 0.0
    task: asyncio.Task[None] | None = None
    failure: str = ""


class Sampler:
    def __init__(
        self, context: HostContext, clock: Clock, changing: Callable[[], Collection[str]]
    ) -> None:
        """`changing` returns the vendors whose hardware is being written to."""
        self._context = context
        self._clock = clock
        self._changing = changing
        self._vendors: dict[str, _Dial] = {}

    def follow(
        self, node_state: NodeState, records: Mapping[str, HealthRecord], withheld: Collection[str]
    ) -> None:
        """Leave out each GPU that is being emptied, and any that would hang a sample."""
        chosen: dict[str, dict[str, DiscoveredGpu]] = {name: {} for name in self._vendors}
        for gpu in node_state.gpus:
            name, driver = gpu.vendor.name, node_state.installations.get(gpu.vendor.name)
            free = gpu.address not in withheld and name not in node_state.stale
            if gpu.vendor.telemetry is not None and driver and driver.ready and free:
                self._vendors.setdefault(name, _Dial(gpu.vendor.telemetry))
                if _answers(gpu, records):
                    chosen.setdefault(name, {})[gpu.address] = gpu
        for name, gpus in chosen.items():
            dial = self._vendors[name]
            if dial.task and dial.gpus.keys() - gpus.keys():
                dial.task.cancel()
            dial.gpus = gpus

    async def readings(self) -> dict[str, Reading]:
        """Return the newest of each GPU, by address."""
        now, changing = self._clock.monotonic(), self._changing()
        for name, dial in self._vendors.items():
            due = dial.gpus and now >= dial.due_at and name not in changing
            if due and (dial.task is None or dial.task.done()):
                dial.task = asyncio.create_task(self._sample(name, dial, list(dial.gpus.values())))
        if tasks := [dial.task for dial in self._vendors.values() if dial.task]:
            await asyncio.wait(tasks, timeout=SCRAPE_TIMEOUT)
        return {
            address: reading
            for dial in self._vendors.values()
            if self._clock.monotonic() - dial.due_at < _TOO_OLD
            for address, reading in dial.readings.items()
            if address in dial.gpus
        }

    async def finished(self, vendor: str) -> None:
        """Return once no sample has this vendor's driver open."""
        if (dial := self._vendors.get(vendor)) and dial.task:
            await asyncio.wait([dial.task])

    def close(self) -> None:
        for dial in self._vendors.values():
            if dial.task:
                dial.task.cancel()

    async def _sample(self, name: str, dial: _Dial, gpus: Sequence[DiscoveredGpu]) -> None:
        began = self._clock.monotonic()
        try:
            found, dial.failure = await dial.meter.sample(self._context, gpus), ""
        except TaskError as error:  # It is for the probes to judge the GPUs.
            if str(error) != dial.failure:
                log.warning("cannot read the sensors: %s", error, extra={"vendor": name})
            found, dial.failure = {}, str(error)
        now = self._clock.monotonic()
        dial.readings = {
            address: telemetry.with_rates(
                each, dial.readings.get(address, Reading()), now - dial.read_at
            )
            for address, each in found.items()
        }
        dial.read_at = now
        dial.due_at = now + min(max(SAMPLE_INTERVAL, PAUSE_FACTOR * (now - began)), _LONGEST_PAUSE)


def _answers(gpu: Gpu, records: Mapping[str, HealthRecord]) -> bool:
    verdicts = [
        gpu.problem,
        *(records[e.key].verdict for e in gpu.probe_targets if e.key in records),
    ]
    hangs = any(each and each.reason == "DriverUnresponsive" for each in verdicts)
    return bool(working(gpu.vendor, [gpu.function])) and not hangs
