"""The kernel's log: a ring of records, in the format of the ABI document dev-kmsg."""

import errno
import re
from collections import deque
from collections.abc import Callable

from gpusteward_lab.hardware.file_tree import os_error

PATH = "/dev/kmsg"
ERROR, WARNING, INFO = 3, 4, 6
CAPACITY = 2048  # records
_USER = 1  # the facility


class KernelLog:
    """The ring buffer. Records are numbered from 0, and the oldest are overwritten."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._records: deque[bytes] = deque(maxlen=CAPACITY)
        self._booted_at = clock()
        self.next = 0  # the sequence number of the record to come

    @property
    def first(self) -> int:
        """The sequence number of the oldest record that is left."""
        return self.next - len(self._records)

    def print(self, message: str, priority: int = WARNING, device: str = "") -> None:
        """Add a record. `device` is the PCI address of the function that it concerns."""
        text = re.sub(rb"[^ -~]|\\", lambda match: b"\\x%02x" % match[0][0], message.encode())
        microseconds = int((self._clock() - self._booted_at) * 1e6)
        context = f" SUBSYSTEM=pci\n DEVICE=+pci:{device}\n" if device else ""
        head = f"{priority},{self.next},{microseconds},-;"
        self._records.append(head.encode() + text + f"\n{context}".encode())
        self.next += 1

    def write(self, written: str) -> None:
        """Add a line that a program wrote to /dev/kmsg, under any facility but the kernel's."""
        prefix = re.match(r"<(\d+)>", written)
        facility, level = divmod(int(prefix[1]) if prefix else WARNING, 8)
        message = written[prefix.end() if prefix else 0 :].removesuffix("\n")
        self.print(message, (facility & 0xFF or _USER) << 3 | level)

    def record(self, number: int) -> bytes:
        return self._records[number - self.first]


class KernelLogReader:
    """One open file of /dev/kmsg, with its own position in the log."""

    def __init__(self, log: KernelLog) -> None:
        self._log = log
        self._next = log.first

    def read(self, size: int) -> bytes:
        """Return the next record, or raise OSError as read(2) does on /dev/kmsg."""
        log = self._log
        if self._next < log.first:
            self._next = log.first
            raise os_error(errno.EPIPE)
        if self._next == log.next:
            raise os_error(errno.EAGAIN)
        record = log.record(self._next)
        self._next += 1
        if len(record) > size:
            raise os_error(errno.EINVAL)
        return record
