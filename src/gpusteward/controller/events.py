"""Events about Nodes and their pods."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpusteward.api.meta import clip, timestamp
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import EVENT, NODE, POD

log = logging.getLogger(__name__)


class Event(NamedTuple):
    warning: bool
    reason: str
    message: str
    whole: bool = False  # the message is JSON, which would not survive being cut
    id: str = ""  # with one, telling it twice makes one event


async def tell(api: Api, node: NodeRecord, events: Iterable[Event]) -> None:
    for event in events:
        level = logging.WARNING if event.warning else logging.INFO
        fields = {"node": node.name, "reason": event.reason}
        log.log(level, "%s: %s: %s", node.name, event.reason, event.message, extra=fields)
        # The kubelet gives the name as the uid, so that is what `kubectl describe` seeks.
        await _post(api, {**NODE.header, "name": node.name, "uid": node.name}, event)


async def tell_pod(api: Api, key: str, uid: str, event: Event) -> None:
    namespace, _, name = key.partition("/")
    await _post(api, {**POD.header, "namespace": namespace, "name": name, "uid": uid}, event)


async def _post(api: Api, about: Mapping[str, str], event: Event) -> None:
    now = timestamp()
    suffix = event.id or f"{time.time_ns():x}"  # sorts by time
    body = {
        "metadata": {"name": f"{about['name'][:230].rstrip('-.')}.{suffix}"},
        "involvedObject": about,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message if event.whole else clip(event.message),
        "source": {"component": "gpusteward"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await api.send("POST", EVENT.path(namespace=about.get("namespace", "default")), body)
    except ApiError as error:  # the condition says the same, and matters more
        if not error.raced:
            log.warning("%s: an event was lost: %s", about["name"], error)
