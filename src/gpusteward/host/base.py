"""Everything that gpusteward learns about a machine, or does to it, goes through `Host`."""

import asyncio
import errno
import os
import posixpath
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpusteward.host.tasks import ProgramResult, Request, Result, Task, View
from gpusteward.host.threads import detached

MAX_LINKS = 40  # as the kernel allows

Env = Mapping[str, str]
NO_ENV: Env = MappingProxyType({})


class HostError(Exception):
    """A change to the machine failed. The message says what was tried, and why it did not work."""


class ProgramFailedError(HostError):
    """A program has run, and ended with a failure."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output  # all of it; the message has only the last line


class RebootNeededError(HostError):
    """The change has been accepted, and only a reboot will bring it about."""


class Stat(NamedTuple):
    """The fields of lstat(2) that gpusteward uses."""

    mode: int
    inode: int
    device: int  # st_rdev
    group: int = 0


class Host(ABC):
    """A machine's file tree and drivers. Paths are absolute, as the machine itself sees them.

    The abstract file methods behave like the system calls, and raise OSError as they do.
    """

    @abstractmethod
    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        """Return a whole file or, with a limit, what one read of that size gives."""

    @abstractmethod
    def list_dir(self, path: str) -> list[str]:
        """Return the names in a folder, in no particular order."""

    @abstractmethod
    def read_link(self, path: str) -> str: ...

    @abstractmethod
    def lstat(self, path: str) -> Stat: ...

    @abstractmethod
    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        """Run a task within `deadline` seconds, or raise TaskError. Cancelling ends the task."""

    @abstractmethod
    def write(self, path: str, text: str) -> None:
        """Make one write to a kernel attribute, never creating it. It may block: prefer `set`."""

    @abstractmethod
    def put_file(self, path: str, content: bytes) -> None:
        """Create or replace an ordinary file atomically, making its folders."""

    @abstractmethod
    def remove_file(self, path: str) -> None:
        """Remove an ordinary file, if it is there."""

    @abstractmethod
    def make_node(self, path: str, numbers: tuple[int, int], mode: int) -> None:
        """Put a character device at a path atomically, making its folders.

        It replaces whatever is there, except a folder that holds something.
        """

    @abstractmethod
    def make_link(self, path: str, target: str) -> None:
        """Put a symbolic link at a path, as `make_node` puts a device."""

    @abstractmethod
    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        """Return the kernel's own messages that are numbered above `after`, oldest first.

        Each boot numbers them from 0, and may have overwritten the oldest. This never blocks.
        """

    @abstractmethod
    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        """Run one of the machine's programs, confined to `root`, and return its output.

        `env` adds to its environment. A PATH in it also decides where the program is looked for.
        Raises HostError if it is missing, fails or is late. Cancelling ends it.
        """

    @abstractmethod
    async def execute_in(self, view: View, argv: Sequence[str], deadline: float) -> ProgramResult:
        """Run the program at the path `argv[0]` as a task is run: in a view, and unprivileged.

        Raises TaskError if it cannot start or is late.
        """

    def clock(self) -> float:
        """Return the monotonic clock, which all of the machine's containers share."""
        return time.monotonic()

    async def set(self, path: str, text: str) -> None:
        """Write a kernel attribute. A refusal is a HostError, caused by the kernel's OSError.

        Cancelling stops the wait, but the kernel may still complete the write.
        """
        try:
            await asyncio.wrap_future(detached(self.write, path, text))
        except OSError as error:
            reason = f"{error.strerror} ({errno.errorcode.get(error.errno or 0)})"
            raise HostError(f"cannot write {text!r} to {path}: {reason}") from error

    def text(self, path: str) -> str | None:
        """Return a file's text without surrounding space, or None if it cannot be read."""
        try:
            return self.read_bytes(path).decode(errors="replace").strip()
        except OSError:
            return None

    def number(self, path: str, base: int = 10) -> int | None:
        """Return the number in a file; None unless it is one that a kernel could have printed."""
        try:
            value = int(self.text(path) or "", base)
        except ValueError:
            return None
        return value if value.bit_length() <= 64 else None

    def names(self, path: str) -> list[str]:
        """Return a folder's names in order; none if it cannot be listed."""
        try:
            return sorted(self.list_dir(path))
        except OSError:
            return []

    def link_name(self, path: str) -> str | None:
        """Return the last part of a link's target, which is how sysfs names a driver."""
        try:
            return posixpath.basename(self.read_link(path))
        except OSError:
            return None

    def find(self, path: str) -> Stat | None:
        """Like `lstat`, but None if there is nothing at the path."""
        try:
            return self.lstat(path)
        except OSError:
            return None

    def resolve(self, path: str, root: str = "/") -> str:
        """Follow every link in `path` as a process confined to `root` would. Raises OSError.

        `path` is given as that process sees it; the answer is a path on the host.
        """
        done: list[str] = []
        rest = path.split("/")[::-1]
        links = 0
        while rest:
            part = rest.pop()
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                here = posixpath.join(root, *done, part)
                if not stat.S_ISLNK(self.lstat(here).mode):
                    done.append(part)
                    continue
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = self.read_link(here)
                if target.startswith("/"):
                    done.clear()
                rest += target.split("/")[::-1]
        return posixpath.join(root, *done)

    def locate(self, path: str, root: str = "/") -> str | None:
        """Like `resolve`, but None if the path leads nowhere."""
        try:
            return self.resolve(path, root)
        except OSError:
            return None
