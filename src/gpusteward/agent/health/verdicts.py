"""Verify: runs probes beside the loop, and keeps the book of proofs."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Checkpoint, HealthRecord
from gpusteward.agent.health import checks
from gpusteward.agent.health.probes import Probe, proof_of
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.api.meta import timestamp
from gpusteward.host.base import Host
from gpusteward.host.native import TaskError, TaskTimeoutError
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.types import task_failure

log = logging.getLogger(__name__)

_AT_ONCE = 2
# A probe this slow may be stuck, and must not hold up other GPUs until its deadline.
_OVERDUE = 5.0
# The agent's memory limit in the chart leaves room for this many CUDA contexts, stuck or not.
_MOST_KERNELS = 4


class Running(NamedTuple):
    probe: Probe
    started_at: float
    task: asyncio.Task[None]


def may_start(probe: Probe, running: Collection[Running], now: float) -> bool:
    same_gpu = any(each.probe.card.gpu.function == probe.card.gpu.function for each in running)
    lively = sum(now - each.started_at < _OVERDUE for each in running)
    kernels = sum(each.probe.depth == "compute" for each in running)
    has_memory = probe.depth != "compute" or kernels < _MOST_KERNELS
    return not same_gpu and lively < _AT_ONCE and has_memory


def weigh(
    verdict: CheckResult, open_fault: CheckResult | None
) -> tuple[CheckResult, CheckResult | None]:
    """Return the finding that counts, and the fault that stays open.

    Only a pass as deep as the probe that found a fault clears it, whatever happened in between.
    """
    if verdict.result == "Fault":
        return verdict, verdict
    if open_fault and verdict.passed:
        return (open_fault, open_fault) if open_fault.depth in verdict.deferred else (verdict, None)
    return verdict, open_fault


def judge(
    before: HealthRecord | None, fingerprint: str, verdict: CheckResult, now: float, today: str
) -> HealthRecord:
    """Return the proof that stands after a new finding."""
    if before is None or before.fingerprint != fingerprint:
        before = HealthRecord(fingerprint, verdict, today)
    same = (verdict.result, verdict.reason) == (before.verdict.result, before.verdict.reason)
    setbacks = 0 if verdict.passed and not verdict.deferred else before.setbacks + 1
    return HealthRecord(fingerprint, verdict, before.since if same else today, now, setbacks)


def overall(
    before: HealthRecord | None,
    parts: Sequence[HealthRecord | None],
    open_fault: CheckResult | None,
) -> HealthRecord | None:
    """Return the proof of a partition that is to stand for its GPU, if one is news."""
    proofs = [each for each in parts if each]
    if failed := [each for each in proofs if not each.verdict.passed]:
        return min(failed, key=lambda each: each.verdict.result != "Fault")
    if len(proofs) < len(parts) or (before and before.verdict.passed and not before.setbacks):
        return None
    newer = (each for each in proofs if not before or each.checked_at > before.checked_at)
    passes = (each for each in newer if weigh(each.verdict, open_fault)[0].passed)
    return min(passes, key=lambda each: each.setbacks, default=None)


class Verifier:
    def __init__(self, host: Host, memory: Checkpoint, wake: Callable[[], None]) -> None:
        self.proofs = dict(memory.proofs)
        self.faults = dict(memory.faults)
        self.tally: Counter[tuple[str, str]] = Counter()  # by address and result
        self._host = host
        self._wake = wake
        self._running: dict[str, Running] = {}
        # First proofs follow each other without a pass in between, which can take a second.
        self._unproven: dict[str, Probe] = {}
        self._recorded: set[str] = set()  # since the last review, so the pass does not know yet

    @property
    def is_quiet(self) -> bool:
        """Whether no probe runs, and none is due before its usual time."""
        return not (self._running or any(each.setbacks for each in self.proofs.values()))

    def review(self, picture: NodeState, uncarved: Mapping[str, CheckResult] | None = None) -> None:
        """Void the proofs that no longer fit, and record what the cheap checks found."""
        self._recorded.clear()
        kept = {}
        for card, subject in picture.subjects():
            proof = proof_of(subject, self.proofs)
            if subject.problem and not proof:
                _log(card, subject, subject.problem)
                proof = HealthRecord(subject.fingerprint, subject.problem, timestamp())
            if proof:
                kept[subject.key] = proof
        # The survey may yet show that nothing has changed. A GPU that is divided on demand has a
        # proof of its own, by its address, beside those of its partitions.
        awaited = {
            key
            for card, subject in picture.subjects()
            if not subject.fingerprint
            for key in (subject.key, card.address)
        }
        self.proofs = kept | {key: self.proofs[key] for key in awaited & self.proofs.keys()}
        keys = awaited | {subject.key for _, subject in picture.subjects()}
        self.faults = {key: each for key, each in self.faults.items() if key in keys}
        for card in picture.cards:
            if card.subjects and (whole := card.subjects[0]).overall and not whole.problem:
                verdict, before = (uncarved or {}).get(card.address), proof_of(whole, self.proofs)
                if verdict is None:
                    self._sum_up(*card.subjects)
                elif before is None or before.verdict != verdict:
                    self._record(card, whole, verdict)

    def _sum_up(self, whole: ProbeTarget, *parts: ProbeTarget) -> None:
        """Give a GPU the verdict of its partitions, which it keeps when they are gone."""
        found = [proof_of(each, self.proofs) for each in parts]
        before, open_fault = proof_of(whole, self.proofs), self.faults.get(whole.key)
        if proof := overall(before, found, open_fault):
            self.proofs[whole.key] = replace(proof, fingerprint=whole.fingerprint)
            self.faults.pop(whole.key, None)
            if open_fault := weigh(proof.verdict, open_fault)[1]:
                self.faults[whole.key] = open_fault

    def run(self, probes: Sequence[Probe]) -> None:
        """Make these the probes under way, the first ones first."""
        wanted = {each.subject.key: _kind(each) for each in probes}
        self.stop(
            key for key, (probe, _, _) in self._running.items() if wanted.get(key) != _kind(probe)
        )
        probes = [probe for probe in probes if probe.subject.key not in self._recorded]
        self._unproven = {
            probe.subject.key: probe for probe in probes if not proof_of(probe.subject, self.proofs)
        }
        self._start(probes)

    def _start(self, probes: Iterable[Probe]) -> None:
        now = time.monotonic()
        for probe in probes:
            if probe.subject.key not in self._running and may_start(
                probe, self._running.values(), now
            ):
                task = asyncio.create_task(self._probe(probe))
                self._running[probe.subject.key] = Running(probe, now, task)

    def void(self, keys: Collection[str]) -> None:
        """Have these proven anew. An open fault stays until a probe has cleared it."""
        self.stop(keys)
        self.proofs = {key: each for key, each in self.proofs.items() if key not in keys}

    def stop(self, keys: Iterable[str]) -> None:
        for key in list(keys):
            self._unproven.pop(key, None)
            if running := self._running.pop(key, None):
                running.task.cancel()

    def close(self) -> None:
        self.stop(self._running)

    async def _probe(self, probe: Probe) -> None:
        card, subject = probe.card, probe.subject
        assert subject.device is not None
        concerned, shallow, lacks_only_checks = [subject], False, False
        try:
            if subject.device.vfio:
                verdict = await vm_devices.probe(self._host, subject.device)
            else:
                access = card.access(subject.device)
                verdict = await card.vendor.probe(
                    self._host, card.gpu, subject.device, access, probe.depth
                )
            is_deepest = probe.depth == card.deepest
            shallow = bool(verdict.deferred) and not (probe.idle or is_deepest)
            if card.checks and verdict.passed and probe.idle and not verdict.deferred:
                verdict = await checks.run(self._host, card, subject.device, verdict)
            elif card.checks and verdict.passed:
                lacks_only_checks = is_deepest and not verdict.deferred
                shallow = lacks_only_checks or not (probe.idle or is_deepest)
                verdict = checks.put_off(card, verdict)
        except TaskError as error:
            verdict = task_failure("the probe", error)
            if isinstance(error, TaskTimeoutError):  # it is the GPU that hangs, not one partition
                concerned = [each for each in card.subjects if not each.problem]
        self.tally[card.address, verdict.result] += 1
        for each in concerned:
            self._record(card, each, verdict, shallow=shallow, lacks_only_checks=lacks_only_checks)
            self._recorded.add(each.key)
            self._unproven.pop(each.key, None)
        del self._running[subject.key]
        self._start(self._unproven.values())
        self._wake()

    def _record(
        self,
        card: Gpu,
        subject: ProbeTarget,
        verdict: CheckResult,
        *,
        shallow: bool = False,
        lacks_only_checks: bool = False,
    ) -> None:
        verdict, open_fault = weigh(verdict, self.faults.pop(subject.key, None))
        if open_fault:
            self.faults[subject.key] = open_fault
        before = proof_of(subject, self.proofs)
        if before is None or before.verdict.reason != verdict.reason:
            _log(card, subject, verdict)
        proof = judge(before, subject.fingerprint, verdict, time.monotonic(), timestamp())
        self.proofs[subject.key] = replace(
            proof, shallow=shallow, lacks_only_checks=lacks_only_checks
        )


def _kind(probe: Probe) -> tuple[str, str, bool]:
    return probe.subject.fingerprint, probe.depth, probe.idle


def _log(card: Gpu, subject: ProbeTarget, verdict: CheckResult) -> None:
    level = logging.INFO if verdict.passed else logging.WARNING
    fields = card.log_fields | {"result": verdict.result, "reason": verdict.reason}
    log.log(level, "%s: %s: %s", subject.key, verdict.result, verdict.message, extra=fields)
