"""Helpers for gRPC over local sockets. Calls have one timeout, and fail with RpcError."""

import asyncio
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from grpclib import Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.server import Server, Stream

T = TypeVar("T")

_CALL_TIMEOUT = 5.0
STOP_TIMEOUT = 0.5  # for the kubelet to hang up on a server that stops


class RpcError(Exception):
    """A call failed. The message says how."""


class RateLimitedError(RpcError):
    """The server works, but has had too many calls."""


async def call(request: Coroutine[Any, Any, T]) -> T:
    """Await a call with a timeout. Raises RpcError."""
    # grpclib ends a broken call by cancelling the task that made it, and can then swallow a real
    # cancellation. A task of its own keeps that away from the caller.
    task = asyncio.create_task(request)
    task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # if abandoned
    try:
        finished, _ = await asyncio.wait([task], timeout=_CALL_TIMEOUT)
    finally:
        task.cancel()
    if not finished:
        raise RpcError(f"no answer within {_CALL_TIMEOUT:g}s")
    try:
        return task.result()
    except GRPCError as error:
        kind = RateLimitedError if error.status is Status.RESOURCE_EXHAUSTED else RpcError
        raise kind(error.message or error.status.name) from error
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        raise RpcError(str(error) or type(error).__name__) from error


async def receive(stream: Stream[T, Any]) -> T:
    """Return the request of an incoming call."""
    request = await stream.recv_message()
    if request is None:
        raise GRPCError(Status.INVALID_ARGUMENT, "the call has no request")
    return request


async def stop(server: Server) -> None:
    """Close a server, and wait briefly for its connections to end."""
    server.close()
    # From Python 3.12 this also waits for the kubelet to hang up, which it may not do.
    await asyncio.wait([asyncio.ensure_future(server.wait_closed())], timeout=STOP_TIMEOUT)


def is_listening(path: Path) -> bool:
    """Whether a server accepts connections on a socket. A killed server leaves only the file."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(path))
    except OSError as error:
        return isinstance(error, BlockingIOError)  # its backlog is full
    return True
