"""Requests to the API server.

Bodies stay bytes until the caller decodes the few fields that it needs, which is what keeps a
large fleet small in memory.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import httpx2
import msgspec

from gpusteward.api.meta import Model
from gpusteward.kube.config import AccessError, ConnectionFlags
from gpusteward.kube.transport import Transport

FIELD_MANAGER = "gpusteward"

JSON = "application/json"
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
_APPLY = "application/apply-patch+yaml"

_PAGE = 250
_THROTTLED_TRIES = 5


class ApiError(Exception):
    """A request failed. `code` is the HTTP status, or 0 if no answer came."""

    def __init__(self, code: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after

    @property
    def raced(self) -> bool:
        """Whether the object changed or went away since the caller last saw it."""
        return self.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)


class _Cause(Model, frozen=True):
    message: str = ""


class _Details(Model, frozen=True):
    causes: tuple[_Cause, ...] = ()


class _Status(Model, frozen=True):
    code: int = 0
    message: str = ""
    details: _Details = _Details()


class _ListMetadata(Model, frozen=True):
    resource_version: str = ""
    next: str = msgspec.field(default="", name="continue")


class Page(Model, frozen=True):
    metadata: _ListMetadata
    items: tuple[msgspec.Raw, ...] = ()


class WatchEvent(Model, frozen=True):
    type: str
    object: msgspec.Raw


class Api:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.may_write: Callable[[], bool] = lambda: True
        self.on_response: Callable[[str, int], None] = lambda method, code: None  # 0: none came

    @classmethod
    def connect(cls, target: ConnectionFlags | Path | None = None) -> Self:
        """Take kubectl's flags, or just a kubeconfig. Raises ApiError. No request is made yet."""
        try:
            return cls(
                Transport(
                    target if isinstance(target, ConnectionFlags) else ConnectionFlags(target)
                )
            )
        except AccessError as error:
            raise ApiError(0, str(error)) from error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.transport.close()

    async def get(self, path: str, params: Mapping[str, str] | None = None) -> bytes:
        return await self.send("GET", path, params=params)

    async def apply(self, path: str, body: Any, manager: str = FIELD_MANAGER) -> bytes:
        return await self.send(
            "PATCH", path, body, _APPLY, {"force": "true", "fieldManager": manager}
        )

    async def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        content_type: str = JSON,
        params: Mapping[str, str] | None = None,
        *,
        retry_throttled: bool = True,
        accept: str = JSON,
    ) -> bytes:
        """Make one request. If `retry_throttled`, try again while the server asks us to slow down."""
        query = dict(params or {})
        if method in ("POST", "PUT", "PATCH"):
            query.setdefault("fieldManager", FIELD_MANAGER)
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": content_type, "Accept": accept}
        tries = 0
        while True:
            if method != "GET" and not self.may_write():
                raise ApiError(0, "the leader lease has run out")
            with self._translating(method):
                request = self.transport.request(
                    method, path, headers, params=query, content=content
                )
                async with request as response:
                    await response.aread()
            self.on_response(method, response.status_code)
            if response.is_success:
                return response.content
            error = _refusal(response)
            tries += 1
            throttled = error.code == HTTPStatus.TOO_MANY_REQUESTS
            if not (throttled and retry_throttled) or tries == _THROTTLED_TRIES:
                raise error
            await asyncio.sleep(error.retry_after)

    async def pages(
        self, path: str, params: Mapping[str, str] | None = None
    ) -> AsyncIterator[Page]:
        query = {**(params or {}), "limit": str(_PAGE)}
        while True:
            page = msgspec.json.decode(await self.get(path, query), type=Page)
            yield page
            if not page.metadata.next:
                return
            query["continue"] = page.metadata.next

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, params: Mapping[str, str], idle_timeout: float
    ) -> AsyncIterator[AsyncIterator[WatchEvent]]:
        """Stream events. A connection that says nothing for `idle_timeout` seconds is given up."""
        query = {**params, "watch": "true", "allowWatchBookmarks": "true"}
        timeout = httpx2.Timeout(5, read=idle_timeout)
        with self._translating("WATCH"):
            async with self.transport.request(
                "GET", path, {}, params=query, timeout=timeout
            ) as response:
                self.on_response("WATCH", response.status_code)
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                yield _events(response)

    @contextlib.contextmanager
    def _translating(self, method: str) -> Iterator[None]:
        try:
            yield
        except AccessError as error:
            self.on_response(method, 0)
            raise ApiError(0, str(error)) from error
        except (httpx2.HTTPError, OSError) as error:
            self.on_response(method, 0)
            cause = str(error) or type(error).__name__
            raise ApiError(0, f"no answer from {self.transport.server}: {cause}") from error


async def _events(response: httpx2.Response) -> AsyncIterator[WatchEvent]:
    # Not aiter_lines: it also splits at Unicode line separators, which JSON strings may hold.
    pending = b""
    async for chunk in response.aiter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in filter(None, lines):
            event = msgspec.json.decode(line, type=WatchEvent)
            if event.type == "ERROR":
                status = msgspec.json.decode(event.object, type=_Status)
                raise ApiError(status.code, status.message)
            yield event


def _refusal(response: httpx2.Response) -> ApiError:
    try:
        status = msgspec.json.decode(response.content, type=_Status)
        # Only the causes name the PodDisruptionBudget that refuses an eviction.
        more = (
            each.message for each in status.details.causes if each.message not in status.message
        )
        message = " ".join([status.message, *more])
    except msgspec.DecodeError:
        message = response.text[:200]
    wait = response.headers.get("Retry-After", "")
    throttled = response.status_code == HTTPStatus.TOO_MANY_REQUESTS
    retry_after = min(int(wait), 60) if wait.isdecimal() else int(throttled)
    return ApiError(response.status_code, message or response.reason_phrase, retry_after)
