"""A host that cannot be changed, and whose files are a table of entries."""

import errno
import os
import posixpath
import stat
from abc import abstractmethod
from collections.abc import Sequence
from typing import NoReturn

from gpusteward.host.base import MAX_LINKS, Host, Stat
from gpusteward.host.native import ProgramResult, TaskError, View
from gpusteward.snapshot.format import Entry, named_error

TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "char": stat.S_IFCHR}


class ReadOnlyHost(Host):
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
    """Links lead only to other entries, so no path can leave the table."""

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
        here, rest, links = "/", path.split("/")[::-1], 0
        while rest:
            if (part := rest.pop()) in ("", ".", ".."):
                here = posixpath.dirname(here) if part == ".." else here
                continue
            entry = self._present(step := posixpath.join(here, part), path)
            if entry.type == "link" and (rest or follow):
                if entry.error or (links := links + 1) > MAX_LINKS:
                    raise named_error(entry.error or "ELOOP", path)
                here = "/" if entry.target.startswith("/") else here
                rest += entry.target.split("/")[::-1]
            elif rest and entry.type != "folder":
                raise named_error("ENOTDIR", path)
            else:
                here = step
        return here, self._present(here, path)

    def _present(self, real_path: str, path: str) -> Entry:
        entry = self.entry(real_path)
        if entry is None or entry.type == "unknown":
            raise named_error(entry.error if entry else "ENOENT", path)
        return entry
