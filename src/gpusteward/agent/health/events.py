"""Words what happens to a GPU, for the controller to make events of. No I/O."""

from collections.abc import Iterator, Sequence

from gpusteward.agent.health.attempts import DEEDS
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.api.health import MAX_EVENT_PODS, MAX_EVENTS, EventReason, GpuEvent
from gpusteward.api.meta import clip, timestamp_at

# A crashing application can log the same error many times a second.
_REPEAT_AFTER = 60


def added(
    news: tuple[GpuEvent, ...], reason: EventReason, message: str, pods: Sequence[str], now: float
) -> tuple[GpuEvent, ...]:
    message, horizon = clip(message), timestamp_at(now - _REPEAT_AFTER)
    if reason == "GPUError" and any(e.message == message and e.time > horizon for e in news):
        return news
    # Like the names of the controller's own events, the ids sort by time.
    id = max(int(now * 1e9), int(news[-1].id, 16) + 1 if news else 0)
    item = GpuEvent(f"{id:x}", timestamp_at(now), reason, message, tuple(pods[:MAX_EVENT_PODS]))
    return (*news, item)[-MAX_EVENTS:]


def about(before: GpuRemediation, after: GpuRemediation) -> Iterator[tuple[EventReason, str]]:
    """Tell how a case has moved on."""
    old, new = before.trouble, after.trouble
    if new and new.result == "Fault" and not (old and old.reason == new.reason):
        yield "GPUFault", f"is withdrawn ({new.reason}): {new.message}"
    if after.quarantine and not before.quarantine:
        yield "GPUQuarantined", f"is kept out, as {after.quarantine}"
    if before.quarantine and not after.quarantine:
        yield "GPUReleased", "returns, as it has passed its checks steadily"
    for remedy, count in after.attempts.items():
        if new and count > before.attempts.get(remedy, 0):
            number = count - after.worked.get(remedy, 0)
            yield "GPURepair", f"has {new.reason}; attempt {number} to {DEEDS[remedy]}"
    if after.error and after.error != before.error:
        yield "GPURepairFailed", f"is not repaired: {after.error}"
    if old and not new and not before.quarantine and before.tried_at >= before.since:
        yield "GPURepaired", f"is proven again, after the repair of {old.reason}"
