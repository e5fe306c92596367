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

_PAGE_SIZE = 250
_MAX_THROTTLED_ATTEMPTS = 5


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
    """One page of a list, with its items undecoded."""

    metadata: _ListMetadata
    items: tuple[msgspec.Raw, ...] = ()


class WatchEvent(Model, frozen=True):
    """One event of a watch, with its object undecoded."""

    type: str
    object: msgspec.Raw


class Api:
    """A client of one API server. Every request that fails raises ApiError.

    A controller sets `may_write` so that it writes only while it leads, and `on_response` to
    count requests by method and status. The status is 0 if no response came.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.may_write: Callable[[], bool] = lambda: True
        self.on_response: Callable[[str, int], None] = lambda method, code: None

    @classmethod
    def connect(cls, flags: ConnectionFlags | Path | None = None) -> Self:
        """Make a client from kubectl's flags, or from a kubeconfig. No request is made yet."""
        try:
            return cls(
                Transport(flags if isinstance(flags, ConnectionFlags) else ConnectionFlags(flags))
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
        """Apply an object on the server side, taking over any fields that conflict."""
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
        """Make a request and return the body. With `retry_throttled`, a 429 is retried."""
        query = dict(params or {})
        if method in ("POST", "PUT", "PATCH"):
            query.setdefault("fieldManager", FIELD_MANAGER)
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": content_type, "Accept": accept}
        attempts = 0
        while True:
            if method != "GET" and not self.may_write():
                raise ApiError(0, "the leader lease has run out")
            with self._as_api_error(method):
                request = self.transport.request(
                    method, path, headers, params=query, content=content
                )
                async with request as response:
                    await response.aread()
            self.on_response(method, response.status_code)
            if response.is_success:
                return response.content
            error = _api_error(response)
            attempts += 1
            throttled = error.code == HTTPStatus.TOO_MANY_REQUESTS
            if not (throttled and retry_throttled) or attempts == _MAX_THROTTLED_ATTEMPTS:
                raise error
            await asyncio.sleep(error.retry_after)

    async def pages(
        self, path: str, params: Mapping[str, str] | None = None
    ) -> AsyncIterator[Page]:
        """List a collection, page by page."""
        query = {**(params or {}), "limit": str(_PAGE_SIZE)}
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
        """Stream events. A connection that is silent for `idle_timeout` seconds fails."""
        query = {**params, "watch": "true", "allowWatchBookmarks": "true"}
        timeout = httpx2.Timeout(5, read=idle_timeout)
        with self._as_api_error("WATCH"):
            async with self.transport.request(
                "GET", path, {}, params=query, timeout=timeout
            ) as response:
                self.on_response("WATCH", response.status_code)
                if not response.is_success:
                    await response.aread()
                    raise _api_error(response)
                yield _watch_events(response)

    @contextlib.contextmanager
    def _as_api_error(self, method: str) -> Iterator[None]:
        """Turn a failure to authenticate or to connect into an ApiError."""
        try:
            yield
        except AccessError as error:
            self.on_response(method, 0)
            raise ApiError(0, str(error)) from error
        except (httpx2.HTTPError, OSError) as error:
            self.on_response(method, 0)
            cause = str(error) or type(error).__name__
            raise ApiError(0, f"no answer from {self.transport.server}: {cause}") from error


async def _watch_events(response: httpx2.Response) -> AsyncIterator[WatchEvent]:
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


def _api_error(response: httpx2.Response) -> ApiError:
    """Return the error that a failed response reports."""
    try:
        status = msgspec.json.decode(response.content, type=_Status)
        # Only the causes name the PodDisruptionBudget that refuses an eviction.
        causes = (
            cause.message for cause in status.details.causes if cause.message not in status.message
        )
        message = " ".join([status.message, *causes])
    except msgspec.DecodeError:
        message = response.text[:200]
    header = response.headers.get("Retry-After", "")
    throttled = response.status_code == HTTPStatus.TOO_MANY_REQUESTS
    retry_after = min(int(header), 60) if header.isdecimal() else int(throttled)
    return ApiError(response.status_code, message or response.reason_phrase, retry_after)
