"""The process that calls a driver or a library, as the callee can reach it."""

import errno
import struct
from abc import ABC, abstractmethod
from typing import Any

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.state import Task

_FIRST_MAPPED_ADDRESS = 4096


class Caller(ABC):
    """A calling process: its memory, its environment and its view of the files.

    `peek` and `poke` take any address. The methods built on them raise EFAULT for a null pointer.
    """

    task: Task
    uid = 0

    @abstractmethod
    def peek(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def peek_string(self, address: int) -> bytes: ...

    @abstractmethod
    def poke(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def constant(self, text: str) -> int:
        """Return the address of a C string that stays in the caller's memory."""

    @abstractmethod
    def open(self, path: str, *, read_only: bool = False) -> DeviceNumber:
        """Open a device node with the caller's files and rights. Raises OSError."""

    @abstractmethod
    def is_admin(self) -> bool:
        """Return whether the caller has CAP_SYS_ADMIN."""

    @abstractmethod
    def getenv(self, name: str) -> str | None: ...

    @abstractmethod
    def can_load(self, soname: str) -> bool: ...

    @abstractmethod
    def sees(self, path: str) -> bool:
        """Return whether a file exists in the caller's mount namespace."""

    @abstractmethod
    def touch(self, path: str) -> bool:
        """Create an empty file as the caller, and return whether that worked."""

    @abstractmethod
    def alive(self) -> bool: ...

    def read(self, address: int, size: int) -> bytes:
        return self.peek(_mapped(address), size) if size else b""

    def read_text(self, address: int) -> str:
        return self.peek_string(_mapped(address)).decode(errors="replace")

    def write(self, address: int, data: bytes) -> None:
        if data:
            self.poke(_mapped(address), data)

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        """Read little-endian values of this `struct` format from the caller's memory."""
        return struct.unpack(f"<{layout}", self.read(address, struct.calcsize(f"<{layout}")))

    def pack(self, layout: str, address: int, *values: object) -> None:
        """Write little-endian values of this `struct` format to the caller's memory."""
        self.write(address, struct.pack(f"<{layout}", *values))


def _mapped(address: int) -> int:
    if address < _FIRST_MAPPED_ADDRESS:
        raise os_error(errno.EFAULT)
    return address
