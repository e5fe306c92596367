"""What the controller needs in order to judge a rollout and to move pods. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.health.escalation import DEAD, NODE_FAULTS, REPORTED, STUCK
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu
from gpusteward.agent.status.gpus import Facts, is_as_asked
from gpusteward.api.health import StrandedPod
from gpusteward.api.meta import clip
from gpusteward.api.node import GPUStatus
from gpusteward.api.rollout import Offering
from gpusteward.vendors import reasons


def offering(facts: Facts, gpus: Sequence[GPUStatus]) -> Offering:
    """Sum up what the node offers. A virtual function counts for its physical one."""
    models = Counter(f"{gpu.vendor}:{gpu.device_id}" for gpu in gpus if not gpu.pci.parent)
    serving = [gpu for gpu in gpus if _offers(gpu)]
    passes = [
        proof.verdict
        for _, subject in facts.picture.subjects()
        if (proof := proof_of(subject, facts.proofs)) and proof.verdict.passed
    ]
    return Offering(
        hardware=", ".join(f"{count} x {model}" for model, count in sorted(models.items())),
        gpus=tuple(sorted({gpu.pci.parent or gpu.address for gpu in serving})),
        failing={
            gpu.pci.parent or gpu.address: clip(f"{gpu.title}: {gpu.verdict.message}")
            for gpu in gpus
            if gpu.verdict and not is_as_asked(facts, gpu)
            if _cause(gpu, gpu.verdict.reason) not in (*REPORTED, *_NOT_THE_REQUESTS)
        },
        pods=len(set(facts.pods.values())),
        unchecked=bool(passes) and all(verdict.deferred for verdict in passes),
        refused=facts.plan.refusal is not None,
    )


_NOT_THE_REQUESTS = (reasons.DRAINED, reasons.PROCESSES_LEFT_BEHIND)
_PROBE_TRIES = 3  # that could not run, over a quarter of a minute


def stranded(facts: Facts, gpus: Sequence[GPUStatus]) -> list[StrandedPod]:
    """Return the pods that hold a device which is dead, or which they cannot start on."""
    pods: dict[str, StrandedPod] = {}
    for card, gpu in zip(facts.picture.cards, gpus, strict=True):
        for pod in _stranded_on(card, gpu, facts):
            if pod.dead or pod.pod not in pods:
                pods[pod.pod] = pod
    return [pods[key] for key in sorted(pods)]


def _stranded_on(card: Gpu, gpu: GPUStatus, facts: Facts) -> Iterator[StrandedPod]:
    proofs = {subject.key: proof_of(subject, facts.proofs) for subject in card.subjects}
    for device in gpu.devices:
        proof = proofs.get(device.id)
        if proof and proof.verdict.reason == reasons.DRAINED:
            # The drain would wait for ever for a Job that it keeps from starting.
            waiting = {facts.pods[id] for id in facts.waiting_ids if id in facts.pods}
            cause = f"{gpu.title} is drained for maintenance"
            pods = waiting.intersection(device.holders)
            yield from (StrandedPod(pod, cause, device.resource) for pod in pods)
        elif proof and _blocks_for_long(proof):
            cause = clip(f"{gpu.title} has failed: {proof.verdict.message}")
            dead = _cause(gpu, proof.verdict.reason) in DEAD
            yield from (StrandedPod(pod, cause, device.resource, dead) for pod in device.holders)


def _blocks_for_long(proof: HealthRecord) -> bool:
    """Device nodes are mended in a moment, and a driver that is starting ends by itself."""
    verdict = proof.verdict
    if verdict.result == "Fault":
        return verdict.reason not in NODE_FAULTS
    return verdict.reason in STUCK or (not verdict.passed and proof.setbacks > _PROBE_TRIES)


def _offers(gpu: GPUStatus) -> bool:
    return any(device.healthy for device in gpu.devices) or (gpu.on_demand and gpu.usable)


def _cause(gpu: GPUStatus, reason: str) -> str:
    """Return the reason behind a quarantine, and any other as it is."""
    return gpu.repairs.reason if reason == reasons.QUARANTINED and gpu.repairs else reason
