"""The parts of the status by which the controller judges a rollout and moves pods. No I/O."""

from collections import Counter
from collections.abc import Iterator

from gpusteward.agent.checkpoint import HealthRecord, current_record
from gpusteward.agent.health.escalation import DEAD, NODE_FAULTS, REPORTED, STUCK
from gpusteward.agent.model import Gpu
from gpusteward.agent.status.gpus import is_as_asked
from gpusteward.agent.status.progress import PassResult
from gpusteward.api.health import StrandedPod
from gpusteward.api.meta import clip
from gpusteward.api.node import GPUStatus
from gpusteward.api.rollout import Offering
from gpusteward.vendors import reasons

_NOT_FROM_THE_SPEC = (*REPORTED, reasons.DRAINED, reasons.PROCESSES_LEFT_BEHIND)
_PROBE_TRIES = 3  # that could not run, over a quarter of a minute


def offering(result: PassResult) -> Offering:
    """Sum up what the node offers. A virtual function counts for its physical one."""
    gpus, allocations = result.gpus, result.observed.allocations
    models = Counter(f"{gpu.vendor}:{gpu.device_id}" for gpu in gpus if not gpu.pci.parent)
    passes = [
        record.verdict
        for _, target in result.node.all_targets()
        if (record := current_record(target, result.records)) and record.verdict.passed
    ]
    return Offering(
        hardware=", ".join(f"{count} x {model}" for model, count in sorted(models.items())),
        gpus=tuple(sorted({gpu.pci.parent or gpu.address for gpu in gpus if _offers(gpu)})),
        failing={
            gpu.pci.parent or gpu.address: clip(f"{gpu.title}: {gpu.verdict.message}")
            for gpu in gpus
            if gpu.verdict and not is_as_asked(gpu, result.plan)
            if _cause(gpu, gpu.verdict.reason) not in _NOT_FROM_THE_SPEC
        },
        pods=len(allocations.pods_of(allocations.holders)),
        unchecked=bool(passes) and all(verdict.deferred for verdict in passes),
        refused=result.plan.refusal is not None,
    )


def stranded_pods(result: PassResult) -> list[StrandedPod]:
    """Return the pods that hold a device which is dead, or which they cannot start on."""
    pods: dict[str, StrandedPod] = {}
    for gpu, status in zip(result.node.gpus, result.gpus, strict=True):
        for pod in _stranded_on(gpu, status, result):
            if pod.dead or pod.pod not in pods:
                pods[pod.pod] = pod
    return [pods[key] for key in sorted(pods)]


def _stranded_on(gpu: Gpu, status: GPUStatus, result: PassResult) -> Iterator[StrandedPod]:
    allocations = result.observed.allocations
    records = {target.key: current_record(target, result.records) for target in gpu.probe_targets}
    for device in status.devices:
        record = records.get(device.id)
        if record and record.verdict.reason == reasons.DRAINED:
            # The drain would wait for ever for a Job that it keeps from starting.
            waiting = allocations.pods_of(allocations.unstarted | allocations.refused)
            cause = f"{gpu.title} is drained for maintenance"
            yield from (
                StrandedPod(p, cause, device.resource) for p in device.holders if p in waiting
            )
        elif record and _blocks_for_long(record):
            cause = clip(f"{gpu.title} has failed: {record.verdict.message}")
            dead = _cause(status, record.verdict.reason) in DEAD
            yield from (StrandedPod(pod, cause, device.resource, dead) for pod in device.holders)


def _blocks_for_long(record: HealthRecord) -> bool:
    """Whether a failure will last. Device nodes are soon mended, and a driver soon starts."""
    verdict = record.verdict
    if verdict.result == "Fault":
        return verdict.reason not in NODE_FAULTS
    keeps_failing = not verdict.passed and record.consecutive_failures > _PROBE_TRIES
    return verdict.reason in STUCK or keeps_failing


def _offers(gpu: GPUStatus) -> bool:
    return any(device.healthy for device in gpu.devices) or (gpu.on_demand and gpu.usable)


def _cause(gpu: GPUStatus, reason: str) -> str:
    """Return the reason behind a quarantine, and any other as it is."""
    return gpu.repairs.reason if reason == reasons.QUARANTINED and gpu.repairs else reason
