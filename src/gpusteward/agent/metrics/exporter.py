"""Answers a scrape from the last pass and a sample of the sensors. The loop never waits for it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, ProcessCollector, generate_latest

from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.health.state import RemediationState
from gpusteward.agent.metrics.series import Counters, Counts, NodeSnapshot, metric_families
from gpusteward.agent.metrics.telemetry import Sampler
from gpusteward.agent.reconcile import Decision


@dataclass(frozen=True)
class _Collector:
    """Hands ready-made metrics to prometheus_client."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Exporter:
    """Serves the agent's /metrics."""

    def __init__(self, node_name: str, sampler: Sampler, probes: Counts, steps: Counts) -> None:
        self.snapshot = NodeSnapshot(node_name)
        self._sampler = sampler
        self._counters = Counters(probes, steps)
        self._process = ProcessCollector(registry=None)

    def follow(
        self, decision: Decision, allocations: Allocations, before: RemediationState
    ) -> None:
        """Take the node as a pass has left it, and count that pass's errors and repairs."""
        health, spec, counters = decision.health, decision.spec, self._counters
        self.snapshot = NodeSnapshot(
            self.snapshot.name,
            health.node.gpus,
            decision.status.gpus,
            allocations,
            spec.deployed,
            spec.observe_only,
        )
        for error in health.logged_errors:
            counters.errors[error.address, error.severity] += 1
            if error.code:
                counters.last_errors[error.address] = error.code
        for gpu in health.node.gpus:
            record, earlier = health.remediation.of(gpu), before.of(gpu)
            if record.tried_at != earlier.tried_at:
                for action, count in (Counter(record.attempts) - Counter(earlier.attempts)).items():
                    counters.repairs[gpu.address, action] += count

    async def render(self) -> bytes:
        """Return the body of a scrape, in Prometheus's text format."""
        readings = await self._sampler.readings()
        families = (
            *self._process.collect(),
            *metric_families(self.snapshot, readings, self._counters),
        )
        return generate_latest(_Collector(families))
