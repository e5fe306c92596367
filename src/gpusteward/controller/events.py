"""Records Kubernetes events about Nodes and their pods."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpusteward.api.health import GpuEvent
from gpusteward.api.meta import clip, timestamp_at
from gpusteward.clock import Clock
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import EVENT, NODE, POD

log = logging.getLogger(__name__)

_NORMAL_GPU_EVENTS = ("GPURepair", "GPURepaired", "GPUDrained", "GPUReleased")
# A new leader records this much of the past again. The server refuses what it has already.
_REPLAY_PERIOD = 600


class Event(NamedTuple):
    """An event that is yet to be recorded."""

    warning: bool
    reason: str
    message: str
    is_json: bool = False  # so the message would not survive being cut
    id: str = ""  # with an id, emitting it twice makes one event


def from_gpu_event(event: GpuEvent) -> Event:
    """Convert an entry of an agent's `status.news`."""
    return Event(event.reason not in _NORMAL_GPU_EVENTS, event.reason, event.message, id=event.id)


def ids_recorded_earlier(events: Iterable[GpuEvent], now: float) -> set[str]:
    """Return the ids of an agent's events that an earlier leader is taken to have recorded."""
    horizon = timestamp_at(now - _REPLAY_PERIOD)
    return {event.id for event in events if event.time < horizon}


class EventRecorder:
    """Creates Events. A failure is only logged: the conditions say the same, and matter more."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api = api
        self._clock = clock

    async def emit(self, node: str, *events: Event) -> None:
        """Record events about a Node, and log them."""
        for event in events:
            level = logging.WARNING if event.warning else logging.INFO
            fields = {"node": node, "reason": event.reason}
            log.log(level, "%s: %s: %s", node, event.reason, event.message, extra=fields)
            # The kubelet gives the name as the uid, so that is what `kubectl describe` seeks.
            await self._create({**NODE.header, "name": node, "uid": node}, event)

    async def emit_for_pod(self, key: str, uid: str, event: Event) -> None:
        """Record an event about the pod namespace/name."""
        namespace, _, name = key.partition("/")
        await self._create({**POD.header, "namespace": namespace, "name": name, "uid": uid}, event)

    async def _create(self, subject: Mapping[str, str], event: Event) -> None:
        now = self._clock.wall()
        suffix = event.id or f"{int(now * 1e9):x}"  # sorts by time
        body = {
            "metadata": {"name": f"{subject['name'][:230].rstrip('-.')}.{suffix}"},
            "involvedObject": subject,
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message if event.is_json else clip(event.message),
            "source": {"component": "gpusteward"},
            "firstTimestamp": timestamp_at(now),
            "lastTimestamp": timestamp_at(now),
            "count": 1,
        }
        path = EVENT.path(namespace=subject.get("namespace", "default"))
        try:
            await self._api.send("POST", path, body)
        except ApiError as error:
            if not error.raced:
                log.warning("%s: an event was lost: %s", subject["name"], error)
