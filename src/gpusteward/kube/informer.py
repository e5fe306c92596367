"""A cache of one kind that follows the API server.

It lists, then watches from the list's version. A broken or silent connection resumes from the
last version seen. A version that the server no longer has means listing again, into a side
buffer that replaces the cache at once, so that deletions in the gap are noticed.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from gpusteward.api.meta import Model
from gpusteward.kube.api import Api, ApiError
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

T = TypeVar("T")

# The server sends a bookmark each minute, so a longer silence is a dead connection.
WATCH_IDLE_TIMEOUT = 75.0
# 504 answers a version from the future, which happens after etcd is restored from a backup.
_RELIST_CODES = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
_RECONNECT = RetryPolicy(0.1, 15)


class _ObjectMetadata(Model, frozen=True):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class _Object(Model, frozen=True):
    metadata: _ObjectMetadata


_decode_metadata = msgspec.json.Decoder(_Object).decode


class Informer(Generic[T]):
    """Holds `decode(json)` of each object, by `name` or `namespace/name`.

    `on_change(key, old, new)` is called after the cache is updated, when the two are unequal.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        decode: Callable[[msgspec.Raw], T],
        on_change: Callable[[str, T | None, T | None], None],
        selectors: Mapping[str, str] | None = None,
        idle_timeout: float = WATCH_IDLE_TIMEOUT,
    ) -> None:
        self.items: dict[str, T] = {}
        self.synced = asyncio.Event()
        self.outage: ApiError | None = None  # why the cache is not being kept up to date
        self._api = api
        self._path = path
        self._decode = decode
        self._on_change = on_change
        self._selectors = dict(selectors or {})
        self._silence = idle_timeout
        self._version = ""
        self._failures = 0

    async def run(self) -> None:
        """Keep the cache up to date until cancelled."""
        while True:
            retry_after = 0.0
            try:
                if not self._version:
                    await self._list()
                await self._watch()
            except msgspec.DecodeError as error:
                log.warning("garbled answer about %s: %s", self._path, error)
                self._version = ""
            except ApiError as error:
                fields = {"code": error.code}
                log.warning("watch of %s interrupted: %s", self._path, error, extra=fields)
                retry_after = error.retry_after
                if error.code in _RELIST_CODES:
                    self._version = ""
                else:
                    self.outage = error
            # Counted even after a clean end, in case a proxy closes every watch at once.
            self._failures += 1
            pause = _RECONNECT.delay(self._failures) * random.uniform(0.5, 1)
            await asyncio.sleep(max(pause, retry_after))

    async def _list(self) -> None:
        fresh: dict[str, T] = {}
        async for page in self._api.pages(self._path, self._selectors):
            for raw in page.items:
                key = _decode_metadata(raw).metadata.key
                if (item := self._decode_or_keep(key, raw)) is not None:
                    fresh[key] = item
        stale, self.items = self.items, fresh
        self._version = page.metadata.resource_version
        for key in sorted(stale.keys() | fresh.keys()):
            self._notify(key, stale.get(key), fresh.get(key))
        self.synced.set()

    async def _watch(self) -> None:
        params = self._selectors | {"resourceVersion": self._version}
        async with self._api.watch(self._path, params, self._silence) as events:
            self.outage = None
            async for event in events:
                metadata = _decode_metadata(event.object).metadata
                self._version = metadata.resource_version
                self._failures = 0
                if event.type == "BOOKMARK":
                    continue
                key, old = metadata.key, self.items.get(metadata.key)
                new = None if event.type == "DELETED" else self._decode_or_keep(key, event.object)
                if new is None:
                    self.items.pop(key, None)
                else:
                    self.items[key] = new
                self._notify(key, old, new)

    def _decode_or_keep(self, key: str, raw: msgspec.Raw) -> T | None:
        """Decode an object, or return its cached version if the new one is unreadable."""
        try:
            return self._decode(raw)
        except msgspec.ValidationError as error:
            # One unreadable object must not stop the rest.
            log.error("cannot read %s in %s: %s", key, self._path, error)
            return self.items.get(key)

    def _notify(self, key: str, old: T | None, new: T | None) -> None:
        if old != new:
            self._on_change(key, old, new)
