"""Runs probes beside the loop, a few at a time, and collects their results."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from gpusteward.agent.checkpoint import Records, current_record
from gpusteward.agent.health import checks
from gpusteward.agent.observed import Probe, ProbeResult
from gpusteward.clock import Clock
from gpusteward.host.base import Host
from gpusteward.host.tasks import TaskError, TaskTimeoutError
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.types import task_failure

_MAX_CONCURRENT = 2
# A probe this slow may be stuck, and must not hold up other GPUs until its deadline.
_OVERDUE_AFTER = 5.0
# The agent's memory limit in the chart leaves room for this many CUDA contexts, stuck or not.
_MAX_CUDA_CONTEXTS = 4


class _Running(NamedTuple):
    probe: Probe
    started_at: float
    task: asyncio.Task[None]


class ProbeRunner:
    """Keeps the probes that a decision lists running. Everything is by the key of the target."""

    def __init__(self, host: Host, clock: Clock, wake: Callable[[], None]) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by address and result
        self._host = host
        self._clock = clock
        self._wake = wake
        self._running: dict[str, _Running] = {}
        # First probes follow each other without a pass in between, which can take a second.
        self._unproven: dict[str, Probe] = {}
        self._results: list[ProbeResult] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def take_results(self) -> list[ProbeResult]:
        results, self._results = self._results, []
        return results

    def run(self, probes: Sequence[Probe], records: Records) -> None:
        """Make these the probes under way, the first ones first. Any other is stopped."""
        wanted = {probe.target.key: _kind(probe) for probe in probes}
        self.stop(key for key, run in self._running.items() if wanted.get(key) != _kind(run.probe))
        ended = {result.target.key for result in self._results}  # which the decision did not know
        probes = [probe for probe in probes if probe.target.key not in ended]
        self._unproven = {p.target.key: p for p in probes if not current_record(p.target, records)}
        self._start(probes)

    def void(self, keys: Collection[str]) -> None:
        """Stop these targets' probes, and drop what they have passed. It may no longer be true."""
        self.stop(keys)
        self._results = [
            result
            for result in self._results
            if result.target.key not in keys or result.verdict.result == "Fault"
        ]

    def stop(self, keys: Iterable[str]) -> None:
        for key in list(keys):
            self._unproven.pop(key, None)
            if running := self._running.pop(key, None):
                running.task.cancel()

    def close(self) -> None:
        self.stop(self._running)

    def _start(self, probes: Iterable[Probe]) -> None:
        now = self._clock.monotonic()
        for probe in probes:
            if probe.target.key not in self._running and self._has_room(probe, now):
                task = asyncio.create_task(self._run(probe))
                self._running[probe.target.key] = _Running(probe, now, task)

    def _has_room(self, probe: Probe, now: float) -> bool:
        running = self._running.values()
        same_gpu = any(run.probe.gpu.function == probe.gpu.function for run in running)
        on_time = sum(now - run.started_at < _OVERDUE_AFTER for run in running)
        kernels = sum(run.probe.depth == "compute" for run in running)
        has_memory = probe.depth != "compute" or kernels < _MAX_CUDA_CONTEXTS
        return not same_gpu and on_time < _MAX_CONCURRENT and has_memory

    async def _run(self, probe: Probe) -> None:
        targets, shallow, lacks_only_checks = [probe.target], False, False
        try:
            verdict, shallow, lacks_only_checks = await self._probe(probe)
        except TaskError as error:
            verdict = task_failure("the probe", error)
            if isinstance(error, TaskTimeoutError):  # it is the GPU that hangs, not one partition
                targets = [target for target in probe.gpu.probe_targets if not target.problem]
        self.counts[probe.gpu.address, verdict.result] += 1
        now = self._clock.now()
        for target in targets:
            self._results.append(ProbeResult(target, verdict, now, shallow, lacks_only_checks))
            self._unproven.pop(target.key, None)
        del self._running[probe.target.key]
        self._start(self._unproven.values())
        self._wake()

    async def _probe(self, probe: Probe) -> tuple[CheckResult, bool, bool]:
        """Run the built-in probe, and the administrator's checks if the device is idle.

        Return the verdict, and HealthRecord's `shallow` and `lacks_only_checks`.
        """
        gpu, device, host = probe.gpu, probe.target.device, self._host
        assert device is not None
        if device.vfio:
            verdict = await vm_devices.probe(host, device)
        else:
            verdict = await gpu.vendor.probe(host, gpu, device, gpu.edits(device), probe.depth)
        is_deepest = probe.depth == gpu.deepest
        held_back = not (probe.idle or is_deepest)
        if not (gpu.config.checks and verdict.passed):
            return verdict, bool(verdict.deferred) and held_back, False
        if probe.idle and not verdict.deferred:
            return await checks.run(host, gpu, device, verdict), False, False
        lacks_only_checks = is_deepest and not verdict.deferred
        return checks.deferred(gpu, verdict), lacks_only_checks or held_back, lacks_only_checks


def _kind(probe: Probe) -> tuple[str, str, bool]:
    return probe.target.fingerprint, probe.depth, probe.idle
