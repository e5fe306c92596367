"""Plan: the files to write and the probes to run now. No I/O.

An empty plan means settled. Nothing records progress, so a restart just plans again.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.api.node import Depth
from gpusteward.api.profile import CONTAINER
from gpusteward.host.devices import Numbers
from gpusteward.retry import RetryPolicy


@dataclass(frozen=True)
class Link:
    """Point a symbolic link at a target."""

    path: Path
    target: str


@dataclass(frozen=True)
class Write:
    """Give a file this content. With none, remove it."""

    path: Path
    content: bytes


@dataclass(frozen=True)
class OpenNode:
    """Make a device node that any user may open, in a folder that only root may enter."""

    path: Path
    numbers: Numbers


@dataclass(frozen=True)
class Probe:
    """Check a device in a child process."""

    card: Gpu
    subject: ProbeTarget
    depth: Depth
    idle: bool = True  # or it has a fault that only a full probe can clear


File = Link | Write | OpenNode
Chore = File | Probe


@dataclass(frozen=True)
class Situation:
    picture: NodeState
    proofs: Mapping[str, HealthRecord]
    held: Collection[str] = ()  # the ids of devices that pods have to themselves, or are about to
    on_disk: Collection[File] = ()
    now: float = 0.0
    withheld: Collection[str] = ()  # the addresses of GPUs that are being emptied
    kept: Collection[str] = ()  # the ids of their devices that serve on
    awaited: Collection[str] = ()  # the ids of devices that a new pod needs a kernel on
    spares_held: bool = False  # not even a fault gets a held device a kernel
    beside_tenants: Collection[str] = ()  # those of the awaited ones that other pods run on


def plan(situation: Situation, files: Collection[File], interval: float) -> list[Chore]:
    chores: list[Chore] = [file for file in files if file not in situation.on_disk]
    probes = [
        Probe(card, subject, depth, _is_fair_game(subject, situation))
        for card, subject in situation.picture.subjects()
        if card.address not in situation.withheld
        or subject.key in situation.kept
        or subject.key in situation.awaited
        if (depth := _due(card, subject, situation, interval))
    ]
    return chores + sorted(probes, key=lambda probe: _urgency(probe.subject, situation))


def _urgency(subject: ProbeTarget, situation: Situation) -> tuple[int, float]:
    """First capacity that is going to waste, then what is on offer, and last what has failed."""
    proof = proof_of(subject, situation.proofs)
    if proof is None or (proof.verdict.passed and subject.key in situation.awaited):
        return 0, 0
    return 1 if proof.verdict.passed else 2, proof.checked_at


def proof_of(subject: ProbeTarget, proofs: Mapping[str, HealthRecord]) -> HealthRecord | None:
    proof = proofs.get(subject.key)
    return proof if proof and proof.fingerprint == subject.fingerprint else None


def is_fresh(
    proof: HealthRecord | None, asked_at: float, interval: float, *, beside_tenants: bool = False
) -> bool:
    """Whether a pod that has waited since `asked_at` may start on this proof.

    If the GPU itself is too busy for a kernel, one try for that pod is all that can be done.
    """
    if proof is None or not proof.verdict.passed:
        return False
    if beside_tenants and proof.lacks_only_checks:
        return proof.checked_at > asked_at - interval
    most_age = 0 if proof.verdict.deferred else interval
    return not proof.shallow and proof.checked_at > asked_at - most_age


def _is_fair_game(subject: ProbeTarget, situation: Situation) -> bool:
    proof = proof_of(subject, situation.proofs)
    if proof and proof.verdict.passed and subject.key in situation.beside_tenants:
        return False  # a check may be a burn-in
    is_faulty = proof is not None and proof.verdict.result == "Fault"
    return subject.key not in situation.held or (is_faulty and not situation.spares_held)


def _due(card: Gpu, subject: ProbeTarget, situation: Situation, interval: float) -> Depth | None:
    if subject.problem or subject.overall or not subject.fingerprint:
        return None
    proof, depth = proof_of(subject, situation.proofs), card.deepest
    if subject.key in situation.held and subject.key not in situation.awaited:
        # A kernel takes memory and time from whoever has the GPU; only a fault is worth that.
        # And a VM cannot start while a probe has its group open.
        if (
            proof
            and proof.verdict.passed
            and (depth == "compute" or card.gpu.driver_mode != CONTAINER)
        ):
            return None
        if not _is_fair_game(subject, situation):
            depth = "driver"
    if proof is None or (proof.verdict.passed and subject.key in situation.awaited):
        return depth
    wait = (
        RetryPolicy(min(interval, 2), interval).delay(proof.setbacks)
        if proof.setbacks
        else interval
    )
    return None if 0 <= situation.now - proof.checked_at < wait else depth
