"""Samples the GPUs' sensors when somebody scrapes, and never while a step changes the GPUs."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.agent.checkpoint import Records
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.clock import Clock
from gpusteward.host.tasks import TaskError
from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import Telemetry
from gpusteward.vendors.common import telemetry
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.driver import working
from gpusteward.vendors.types import DiscoveredGpu, HostContext

log = logging.getLogger(__name__)

SAMPLE_INTERVAL = 5.0  # so that several scrapers share one sample
SCRAPE_TIMEOUT = 3.0  # after which a scrape takes the previous sample
_STALE_AFTER = 90.0  # counted from when the next sample is due
# Without persistence mode, a sample starts every idle NVIDIA GPU, and can take half a minute. The
# pause after a sample is this many times as long as it took, up to a limit.
PAUSE_FACTOR, _MAX_SAMPLE_INTERVAL = 10, 300.0


@dataclass
class _VendorSampling:
    """One vendor's latest sample, and any that is running. The mappings are by address."""

    telemetry: Telemetry
    gpus: Mapping[str, DiscoveredGpu] = field(default_factory=dict)  # those that may be read
    readings: Mapping[str, Reading] = field(default_factory=dict)
    read_at: float = 0.0
    due_at: float = 0.0
    task: asyncio.Task[None] | None = None
    error: str = ""


class Sampler:
    """Takes each vendor's samples in the background, and keeps the latest."""

    def __init__(
        self, context: HostContext, clock: Clock, changing: Callable[[], Collection[str]]
    ) -> None:
        """`changing` returns the vendors whose hardware is being written to."""
        self._context = context
        self._clock = clock
        self._changing = changing
        self._vendors: dict[str, _VendorSampling] = {}

    def follow(self, node: NodeState, records: Records, excluded: Collection[str]) -> None:
        """Choose the GPUs to sample, and cancel a running sample that has any other GPU open.

        The addresses in `excluded` are left out, and so is any GPU that would hang a sample.
        """
        chosen: dict[str, dict[str, DiscoveredGpu]] = {name: {} for name in self._vendors}
        for gpu in node.gpus:
            name, driver = gpu.vendor.name, node.installations.get(gpu.vendor.name)
            may_open = gpu.address not in excluded and name not in node.stale
            if gpu.vendor.telemetry is not None and driver and driver.ready and may_open:
                self._vendors.setdefault(name, _VendorSampling(gpu.vendor.telemetry))
                if _is_responsive(gpu, records):
                    chosen.setdefault(name, {})[gpu.address] = gpu
        for name, gpus in chosen.items():
            sampling = self._vendors[name]
            if sampling.task and sampling.gpus.keys() - gpus.keys():
                sampling.task.cancel()
            sampling.gpus = gpus

    async def readings(self) -> dict[str, Reading]:
        """Take the samples that are due, and return each GPU's newest reading, by address."""
        now, changing = self._clock.monotonic(), self._changing()
        for name, sampling in self._vendors.items():
            is_due = sampling.gpus and now >= sampling.due_at and name not in changing
            if is_due and (sampling.task is None or sampling.task.done()):
                gpus = list(sampling.gpus.values())
                sampling.task = asyncio.create_task(self._sample(name, sampling, gpus))
        if tasks := [sampling.task for sampling in self._vendors.values() if sampling.task]:
            await asyncio.wait(tasks, timeout=SCRAPE_TIMEOUT)
        return {
            address: reading
            for sampling in self._vendors.values()
            if self._clock.monotonic() - sampling.due_at < _STALE_AFTER
            for address, reading in sampling.readings.items()
            if address in sampling.gpus
        }

    async def finished(self, vendor: str) -> None:
        """Return once no sample has this vendor's driver open."""
        if (sampling := self._vendors.get(vendor)) and sampling.task:
            await asyncio.wait([sampling.task])

    def close(self) -> None:
        for sampling in self._vendors.values():
            if sampling.task:
                sampling.task.cancel()

    async def _sample(
        self, vendor: str, sampling: _VendorSampling, gpus: Sequence[DiscoveredGpu]
    ) -> None:
        began = self._clock.monotonic()
        try:
            readings, sampling.error = await sampling.telemetry.sample(self._context, gpus), ""
        except TaskError as error:  # It is for the probes to judge the GPUs.
            if str(error) != sampling.error:
                log.warning("cannot read the sensors: %s", error, extra={"vendor": vendor})
            readings, sampling.error = {}, str(error)
        now = self._clock.monotonic()
        previous, elapsed = sampling.readings, now - sampling.read_at
        sampling.readings = {
            address: telemetry.with_rates(reading, previous.get(address, Reading()), elapsed)
            for address, reading in readings.items()
        }
        pause = max(SAMPLE_INTERVAL, PAUSE_FACTOR * (now - began))
        sampling.read_at, sampling.due_at = now, now + min(pause, _MAX_SAMPLE_INTERVAL)


def _is_responsive(gpu: Gpu, records: Records) -> bool:
    """Whether a GPU is on its vendor's driver, and no check has found that driver hanging."""
    verdicts = (
        records[target.key].verdict for target in gpu.probe_targets if target.key in records
    )
    hangs = any(v and v.reason == reasons.UNRESPONSIVE for v in (gpu.problem, *verdicts))
    return bool(working(gpu.vendor, [gpu.function])) and not hangs
