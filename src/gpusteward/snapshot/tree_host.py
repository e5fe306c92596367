"""The bases of the recording and replaying hosts: read-only, with files in a table of entries."""

import errno
import os
import posixpath
import stat
from abc import abstractmethod
from collections.abc import Sequence
from typing import NoReturn

from gpusteward.host.base import MAX_LINKS, Host, Stat
from gpusteward.host.tasks import ProgramResult, TaskError, View
from gpusteward.snapshot.format import Entry, named_error

TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "char": stat.S_IFCHR}


class ReadOnlyHost(Host):
    """A host on which every write fails with EROFS."""

    def write(self, path: str, text: str) -> None:
        _refuse(path)

    def put_file(self, path: str, content: bytes) -> None:
        _refuse(path)

    def remove_file(self, path: str) -> None:
        _refuse(path)

    def make_node(self, path: str, numbers: tuple[int, int], mode: int) -> None:
        _refuse(path)

    def make_link(self, path: str, target: str) -> None:
        _refuse(path)

    async def execute_in(self, view: View, argv: Sequence[str], deadline: float) -> ProgramResult:
        raise TaskError(f"{argv[0]} is not run on a host that is only read")


def _refuse(path: str) -> NoReturn:
    raise OSError(errno.EROFS, "this command changes nothing", path)


class TreeHost(ReadOnlyHost):
    """Resolves paths in a table of entries. Links lead only to other entries, never outside it."""

    @abstractmethod
    def entry(self, path: str) -> Entry | None:
        """Return what is at a path that has no link before its last part."""

    def read_link(self, path: str) -> str:
        entry = self.walk(path, follow=False)[1]
        if entry.type != "link" or entry.error:
            raise named_error(entry.error or "EINVAL", path)
        return entry.target

    def lstat(self, path: str) -> Stat:
        entry = self.walk(path, follow=False)[1]
        mode = TYPES.get(entry.type, stat.S_IFSOCK) | int(entry.mode, 8)
        return Stat(mode, entry.inode, os.makedev(*entry.device))

    def walk(self, path: str, *, follow: bool = True) -> tuple[str, Entry]:
        """Return the path without links, and what is there. Raises OSError."""
        resolved, remaining, links = "/", path.split("/")[::-1], 0
        while remaining:
            if (part := remaining.pop()) in ("", ".", ".."):
                resolved = posixpath.dirname(resolved) if part == ".." else resolved
                continue
            entry = self._existing(step := posixpath.join(resolved, part), path)
            if entry.type == "link" and (remaining or follow):
                if entry.error or (links := links + 1) > MAX_LINKS:
                    raise named_error(entry.error or "ELOOP", path)
                resolved = "/" if entry.target.startswith("/") else resolved
                remaining += entry.target.split("/")[::-1]
            elif remaining and entry.type != "folder":
                raise named_error("ENOTDIR", path)
            else:
                resolved = step
        return resolved, self._existing(resolved, path)

    def _existing(self, real_path: str, path: str) -> Entry:
        entry = self.entry(real_path)
        if entry is None or entry.type == "unknown":
            raise named_error(entry.error if entry else "ENOENT", path)
        return entry
