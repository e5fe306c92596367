"""Edits the remediation state, and emits an event for each transition of a record. No I/O.

The events go into the GPUNode's status, and the controller makes Kubernetes events of them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpusteward.agent.health.attempts import REPAIR_TEXTS
from gpusteward.agent.health.state import GpuRemediation, RemediationState, record_key
from gpusteward.agent.model import Gpu
from gpusteward.agent.observed import Observed
from gpusteward.api.health import MAX_EVENT_PODS, MAX_EVENTS, EventReason, GpuEvent
from gpusteward.api.meta import clip, timestamp_at

# A crashing application can log the same error many times a second.
_REPEAT_AFTER = 60


class RemediationEditor:
    """Builds the next remediation state. It lives only within the function that makes it."""

    def __init__(self, state: RemediationState, observed: Observed) -> None:
        self.state = state
        self.now = observed.now.wall
        self._allocations = observed.allocations

    def update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)

    def get(self, gpu: Gpu) -> GpuRemediation:
        return self.state.of(gpu)

    def put(self, gpu: Gpu, record: GpuRemediation) -> None:
        if record != self.get(gpu):
            for reason, text in _transitions(self.get(gpu), record):
                self.emit(gpu, reason, text)
            self._store(gpu, record)

    def clear(self, gpu: Gpu, why: str) -> None:
        """Give a GPU a fresh start."""
        self.emit(gpu, "GPUReleased", why)
        reboots = self.state.pending_reboots
        self.update(pending_reboots={a: r for a, r in reboots.items() if a != gpu.address})
        self._store(gpu, GpuRemediation())

    def reboot_failed(self, gpus: Sequence[Gpu], error: str) -> None:
        self.update(reboot_asked_at=None)
        for gpu in gpus:
            if "Reboot" in (record := self.get(gpu)).attempts:
                self.put(gpu, replace(record, error=error))
            elif gpu.address in self.state.pending_reboots:
                self.emit(gpu, "GPURepairFailed", f"still needs a reboot: {error}")

    def emit(self, gpu: Gpu, reason: EventReason, text: str) -> None:
        events, pods = self.state.events, self._allocations.all_pods_on(gpu)
        message = clip(f"{gpu.title} {text}" + (f" (held by {', '.join(pods)})" if pods else ""))
        horizon = timestamp_at(self.now - _REPEAT_AFTER)
        if reason == "GPUError" and any(e.message == message and e.time > horizon for e in events):
            return
        # Like the names of the controller's own events, the ids sort by time.
        id = max(int(self.now * 1e9), int(events[-1].id, 16) + 1 if events else 0)
        held_by = tuple(pods[:MAX_EVENT_PODS])
        event = GpuEvent(f"{id:x}", timestamp_at(self.now), reason, message, held_by)
        self.update(events=(*events, event)[-MAX_EVENTS:])

    def _store(self, gpu: Gpu, record: GpuRemediation) -> None:
        records = self.state.gpus | {record_key(gpu): record}
        self.update(gpus={key: kept for key, kept in records.items() if kept != GpuRemediation()})


def _transitions(
    before: GpuRemediation, after: GpuRemediation
) -> Iterator[tuple[EventReason, str]]:
    """Yield the reason and the text of an event for each way in which a record has moved on."""
    old, new = before.failure, after.failure
    if new and new.result == "Fault" and not (old and old.reason == new.reason):
        yield "GPUFault", f"is withdrawn ({new.reason}): {new.message}"
    if after.quarantine and not before.quarantine:
        yield "GPUQuarantined", f"is kept out, as {after.quarantine}"
    if before.quarantine and not after.quarantine:
        yield "GPUReleased", "returns, as it has passed its checks steadily"
    for action, count in after.attempts.items():
        if new and count > before.attempts.get(action, 0):
            number = count - after.worked.get(action, 0)
            yield "GPURepair", f"has {new.reason}; attempt {number} to {REPAIR_TEXTS[action]}"
    if after.error and after.error != before.error:
        yield "GPURepairFailed", f"is not repaired: {after.error}"
    if old and not new and not before.quarantine and before.tried_at >= before.since:
        yield "GPURepaired", f"is proven again, after the repair of {old.reason}"
