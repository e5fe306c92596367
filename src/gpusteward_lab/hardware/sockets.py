"""Serves a Unix socket from threads, and addresses one at any depth."""

import os
import select
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True  # A thread may be held by a simulated hang.
    request_queue_size = 128


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yield a name for `path` that fits the 108 bytes of a socket address, however deep it is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def connected(connection: socket.socket) -> bool:
    """Return whether the other end is still there."""
    poller = select.poll()
    try:
        poller.register(connection, select.POLLRDHUP)
    except ValueError:  # This end is closed.
        return False
    return not poller.poll(0)


@contextmanager
def serving(path: Path, handle: Callable[[socket.socket], None], mode: int) -> Iterator[None]:
    """Run `handle` in a thread for each connection. The socket appears only once it listens."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            handle(self.request)

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.unlink(missing_ok=True)
    with short_address(draft) as address:
        server = _Server(address, Handler)
    with server:
        draft.chmod(mode)
        draft.replace(path)
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            server.shutdown()
