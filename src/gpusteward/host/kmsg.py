"""Reads the kernel's log from /dev/kmsg, which gives one record for each read."""

import errno
import os
import re
import threading
from collections.abc import Iterator

# Priority, sequence number, further fields, and the message. Lines of KEY=value may follow.
_RECORD = re.compile(rb"(\d+),(\d+),[^;\n]*;(.*)")
_MAX_RECORD_BYTES = 8192  # a read with less room than its record needs fails
_MAX_READS = 50_000  # A driver that floods the log must not hold the reader for ever.


def parse(record: bytes) -> tuple[int, str] | None:
    """Return a record's number and message, or None if a program wrote it. Raises OSError.

    The kernel's escapes stay, so that a message is always one printable line.
    """
    if not (match := _RECORD.match(record)):
        raise OSError(errno.EBADMSG, "/dev/kmsg is not the kernel's log")
    # The kernel gives another facility to all that is written to the device, whatever it claims.
    facility = int(match[1]) >> 3
    return None if facility else (int(match[2]), match[3].decode(errors="replace"))


class Reader:
    """Reads the log and keeps its place, so that asking for what is new costs one system call."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._newest = -1  # of the kernel's own messages that the descriptor has passed

    def read(self, after: int) -> list[tuple[int, str]]:
        """Return the messages that are numbered above `after`. Raises OSError."""
        with self._lock:
            if after < self._newest:
                self._close()
            try:
                messages = list(filter(None, map(parse, self._records())))
            except OSError:
                self._close()
                raise
            if messages:
                self._newest = messages[-1][0]
            return [message for message in messages if message[0] > after]

    def _records(self) -> Iterator[bytes]:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        for _ in range(_MAX_READS):
            try:
                yield os.read(self._descriptor, _MAX_RECORD_BYTES)
            except BlockingIOError:
                return
            except BrokenPipeError:  # Unread records were overwritten. The oldest left is next.
                continue

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._newest = None, -1

    __del__ = _close
