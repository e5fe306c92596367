"""A TCP relay to a port on loopback, which can fail as a network does."""

import asyncio
import contextlib


class Relay:
    """Forwards connections to a port, and can delay or cut them."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._writers: set[asyncio.StreamWriter] = set()
        self._unblocked = asyncio.Event()
        self._unblocked.set()

    async def forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection."""
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            upstream_reader, upstream_writer = await asyncio.open_connection(
                "127.0.0.1", self._port
            )
            await asyncio.gather(
                self._copy(reader, upstream_writer), self._copy(upstream_reader, writer)
            )

    def block(self) -> None:
        """Hold everything back. TCP sends it again, so it is late and not lost."""
        self._unblocked.clear()

    def unblock(self) -> None:
        self._unblocked.set()

    def cut(self) -> None:
        """End every connection, as a load balancer that restarts does."""
        for writer in self._writers:
            writer.transport.abort()

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._unblocked.wait()
                writer.write(data)
                await writer.drain()
        self._writers.remove(writer)
