"""What the agent had concluded when a snapshot was taken."""

import contextlib

import msgspec

from gpusteward.api.health import GpuEvent
from gpusteward.api.meta import Model
from gpusteward.snapshot.format import Snapshot


class _Finding(Model, frozen=True):
    result: str
    reason: str
    message: str


class _Proof(Model, frozen=True):
    finding: _Finding
    since: str


class _Book(Model, frozen=True):
    news: tuple[GpuEvent, ...] = ()


class _Memory(Model, frozen=True):
    proofs: dict[str, _Proof] = msgspec.field(default_factory=dict)
    book: _Book = _Book()


class _State(Model, frozen=True):
    memory: _Memory = _Memory()


class Verdict(Model, frozen=True):
    device: str
    result: str
    reason: str
    message: str
    since: str


class History(Model, frozen=True, omit_defaults=False):
    taken_at: str
    verdicts: tuple[Verdict, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    gaps: tuple[str, ...] = ()


def read_history(snapshot: Snapshot) -> History:
    memory = _Memory()
    with contextlib.suppress(msgspec.ValidationError):  # the hardware is worth seeing without it
        memory = msgspec.convert(snapshot.agent or {}, _State).memory
    verdicts = (
        Verdict(device, each.finding.result, each.finding.reason, each.finding.message, each.since)
        for device, each in memory.proofs.items()
    )
    return History(snapshot.taken_at, tuple(verdicts), memory.book.news, tuple(snapshot.gaps))
