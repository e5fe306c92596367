"""Watches the spec of the node's GPUNode, and writes its status."""

import asyncio
from collections.abc import Callable

import msgspec

from gpusteward.agent.checkpoint import Request
from gpusteward.api.conditions import stamp_conditions
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import GPUNode, NodeStatus
from gpusteward.clock import Clock
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE
from gpusteward.kube.queue import KeyedQueue


class GpuNodeClient:
    """The loop's SpecSource in a cluster. It writes the status in the background, with retries."""

    def __init__(self, api: Api, node: str, clock: Clock, wake: Callable[[], None]) -> None:
        self.has_reported = False
        self._api = api
        self._node = node
        self._clock = clock
        self._wake = wake
        self._status: NodeStatus | None = None
        self._queue = KeyedQueue(self._write, "node", longest_retry=10)
        decode = msgspec.json.Decoder(GPUNode).decode
        selector = {"fieldSelector": f"metadata.name={node}"}
        self._informer = Informer(api, GPU_NODE.path(), decode, self._changed, selector)

    @property
    def request(self) -> Request | None:
        """Return the latest spec. None while the GPUNode is not known."""
        return _request(self._informer.items.get(self._node))

    @property
    def stored_status(self) -> NodeStatus | None:
        node = self._informer.items.get(self._node)
        return node.status if node else None

    def report(self, status: NodeStatus) -> None:
        """Queue a status for writing, in place of any that is still queued."""
        if status != self._status:
            self._status = status
            self._queue.add(self._node)

    async def run(self) -> None:
        await asyncio.gather(self._informer.run(), self._queue.run())

    def _changed(self, key: str, old: GPUNode | None, new: GPUNode | None) -> None:
        if _request(old) != _request(new):
            self._status = None  # that status was for the old spec
            self._wake()
        self._queue.add(key)

    async def _write(self, key: str) -> None:
        """Write the latest status, unless the GPUNode has it already."""
        stored, status = self._informer.items.get(key), self._status
        if stored is None or status is None:
            return
        before = stored.status.conditions if stored.status else ()
        conditions = stamp_conditions(
            status.conditions, before, timestamp_at(self._clock.wall()), status.observed_generation
        )
        status = msgspec.structs.replace(status, conditions=conditions)
        if status != stored.status:
            body = {**GPU_NODE.header, "metadata": stored.metadata, "status": status}
            await self._api.send("PUT", GPU_NODE.path(key, subresource="status"), body)
        self.has_reported = True


def _request(node: GPUNode | None) -> Request | None:
    return Request(node.metadata.uid, node.metadata.generation, node.spec) if node else None
