"""What the two long-running processes share: flags, logging, probes, metrics and a clean stop."""

import argparse
import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path

from gpusteward import logs

log = logging.getLogger(__name__)

HEALTH_PORT = 8081
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REQUEST_TIMEOUT = 10.0  # Prometheus's own default for a scrape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the kubeconfig, the health address and logging."""
    add = parser.add_argument
    add("--kubeconfig", type=Path, help="default: the pod's service account")
    add(
        "--health-address",
        type=_check_address,
        default=f":{HEALTH_PORT}",
        help="[HOST]:PORT of probes and metrics",
    )
    add("--log-level", choices=("debug", "info", "warning", "error"), default="info")
    add("--log-format", choices=("text", "json"), default="text")


def _check_address(text: str) -> str:
    _, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not [HOST]:PORT")
    return text


def run(main: Coroutine[None, None, None], log_level: str, log_format: str = "text") -> None:
    """Set up logging, and run `main` until it ends or a signal cancels it."""
    logs.configure(log_level, log_format)

    async def until_signalled() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(until_signalled())


@contextlib.asynccontextmanager
async def probes(
    address: str,
    *,
    alive: Callable[[], bool],
    ready: Callable[[], bool],
    metrics: Callable[[], bytes | Awaitable[bytes]] | None = None,
) -> AsyncIterator[None]:
    """Serve the kubelet's /healthz and /readyz, and Prometheus's /metrics.

    The three functions are called in the event loop, so they must not block it.
    """
    checks = {b"/healthz": alive, b"/readyz": ready}

    async def respond(path: bytes) -> bytes:
        if check := checks.get(path):
            return _response("200 OK" if check() else "503 Not Yet")
        if path != b"/metrics" or metrics is None:
            return _response("404 Not Found")
        try:
            page = metrics()
            return _response("200 OK", page if isinstance(page, bytes) else await page)
        except Exception:
            log.exception("the metrics could not be gathered")
            return _response("500 Internal Server Error")

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                request = await reader.readuntil(b"\r\n\r\n")
                writer.write(await respond(request.split()[1].partition(b"?")[0]))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, IndexError, asyncio.LimitOverrunError):
            writer.transport.abort()  # a client that does not read must not keep its answer here

    host, _, port = address.rpartition(":")
    server = await asyncio.start_server(handle_connection, host or None, int(port))
    try:
        yield
    finally:
        server.close()


def _response(status: str, metrics: bytes = b"") -> bytes:
    head = f"HTTP/1.0 {status}\r\nContent-Type: {_METRICS_TYPE}\r\nContent-Length: {len(metrics)}"
    return f"{head}\r\n\r\n".encode() + metrics
