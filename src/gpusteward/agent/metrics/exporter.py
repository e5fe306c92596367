"""Answers a scrape from the last pass and a sample of the sensors. The loop never waits for it."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, ProcessCollector, generate_latest

from gpusteward.agent.metrics.page import Scene, Tallies, page
from gpusteward.agent.metrics.telemetry import Sampler


@dataclass(frozen=True)
class _Gathered:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Exporter:
    def __init__(self, sampler: Sampler, tallies: Tallies) -> None:
        self.scene = Scene()
        self._sampler = sampler
        self._tallies = tallies
        self._process = ProcessCollector(registry=None)

    async def render(self) -> bytes:
        readings = await self._sampler.readings()
        families = (*self._process.collect(), *page(self.scene, readings, self._tallies))
        return generate_latest(_Gathered(families))
