"""Reads from a snapshot what the agent had concluded: its verdicts and its latest events."""

import contextlib

import msgspec

from gpusteward.api.health import GpuEvent
from gpusteward.api.meta import Model
from gpusteward.snapshot.format import Snapshot


class Verdict(Model, frozen=True):
    """The result of the agent's last check of one device."""

    device: str
    result: str
    reason: str
    message: str
    since: str


class History(Model, frozen=True, omit_defaults=False):
    """What `inspect --snapshot` shows besides the hardware. The field names are its JSON's."""

    taken_at: str
    verdicts: tuple[Verdict, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    gaps: tuple[str, ...] = ()


# The parts of the agent's state file that are shown. Redaction has removed others, so the
# agent's own types could not read it.
class _CheckResult(Model, frozen=True):
    result: str
    reason: str
    message: str


class _HealthRecord(Model, frozen=True):
    check: _CheckResult = msgspec.field(name="finding")
    since: str


class _RemediationState(Model, frozen=True):
    events: tuple[GpuEvent, ...] = msgspec.field(default=(), name="news")


class _Checkpoint(Model, frozen=True):
    health: dict[str, _HealthRecord] = msgspec.field(default_factory=dict, name="proofs")
    remediation: _RemediationState = msgspec.field(default=_RemediationState(), name="book")


class _StateFile(Model, frozen=True):
    checkpoint: _Checkpoint = msgspec.field(default=_Checkpoint(), name="memory")


def read_history(snapshot: Snapshot) -> History:
    """Return the history, which is empty if the agent's state is absent or unreadable."""
    checkpoint = _Checkpoint()
    with contextlib.suppress(msgspec.ValidationError):  # the hardware is worth seeing without it
        checkpoint = msgspec.convert(snapshot.agent or {}, _StateFile).checkpoint
    verdicts = tuple(
        Verdict(
            device, record.check.result, record.check.reason, record.check.message, record.since
        )
        for device, record in checkpoint.health.items()
    )
    return History(snapshot.taken_at, verdicts, checkpoint.remediation.events, tuple(snapshot.gaps))
