"""Serves a machine's /sys, /proc and /dev/kmsg as FUSE file systems."""

import errno
import functools
import itertools
import os
import posixpath
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

import mfusepy

from gpusteward_lab.hardware import kmsg
from gpusteward_lab.hardware.file_tree import CharDevice, File, FileTree, Link, mode_of, os_error
from gpusteward_lab.hardware.machine import Machine

_ATTRIBUTE_SIZE = 4096  # what sysfs reports for a file, whatever it holds
_MOUNT_TIMEOUT = 30


def mount(machine: Machine, folder: str, at: Path) -> None:
    """Serve a folder or a file of the machine until it is unmounted or this process ends."""
    mounted: Future[None] = Future()

    def serve() -> None:
        try:
            mfusepy.FUSE(
                (_LogOperations if folder == kmsg.PATH else _Operations)(machine, folder, mounted),
                str(at),
                fsname="gpusim",
                foreground=True,
                nothreads=False,  # A write may block for as long as a device is in use.
                allow_other=True,
                # Only that a name exists may be cached, which spares a call for each part of a
                # path. Every use of it is still looked up here, so a fault shows at once.
                direct_io=True,
                use_ino=True,
                entry_timeout=1,
                attr_timeout=0,
                negative_timeout=0,
            )
        except RuntimeError:
            if not mounted.done():
                mounted.set_exception(OSError(f"cannot mount FUSE on {at}"))

    threading.Thread(target=serve, daemon=True).start()
    mounted.result(_MOUNT_TIMEOUT)


# The kernel asks again for every part of every path. A tree never changes, so remember answers.
@functools.lru_cache(maxsize=8192)
def _stat(tree: FileTree, path: str) -> dict[str, int]:
    real_path, node = tree.lookup(path, follow=False)
    size = _ATTRIBUTE_SIZE if isinstance(node, File) else 0
    return {
        "st_mode": mode_of(node),
        "st_ino": tree.inode(real_path),
        "st_nlink": 1,
        "st_rdev": os.makedev(node.major, node.minor) if isinstance(node, CharDevice) else 0,
        "st_size": len(node.target) if isinstance(node, Link) else size,
    }


class _Operations:
    """The calls that mfusepy makes, by its names."""

    use_ns = True

    def __init__(self, machine: Machine, folder: str, mounted: Future[None]) -> None:
        self._machine = machine
        self._folder = folder
        self._mounted = mounted

    def init(self, path: str) -> None:
        self._mounted.set_result(None)

    def getattr(self, path: str, handle: int | None = None) -> dict[str, int]:
        return _stat(self._machine.tree, self._on_host(path))

    def readlink(self, path: str) -> str:
        return self._machine.tree.read_link(self._on_host(path))

    def readdir(self, path: str, handle: int) -> list[tuple[str, dict[str, int], int]]:
        tree, folder = self._machine.tree, self._on_host(path)
        names = [".", "..", *tree.names(folder)]
        return [(name, _stat(tree, posixpath.join(folder, name)), 0) for name in names]

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        return self._machine.tree.read(self._on_host(path))[offset : offset + size]

    def truncate(self, path: str, length: int, handle: int | None = None) -> None:
        """Allow a shell's `>` to get as far as the write, whose data the journal wants."""

    def write(self, path: str, data: bytes, offset: int, handle: int) -> int:
        self._machine.write(self._on_host(path), data)
        return len(data)

    def _refuse(self, path: str, *_: Any) -> NoReturn:
        self._machine.record(self._on_host(path), "")
        raise os_error(errno.EACCES)

    def _on_host(self, path: str) -> str:
        return (self._folder + path).rstrip("/")

    create = mknod = mkdir = unlink = rmdir = symlink = rename = link = chmod = chown = _refuse


class _LogOperations(_Operations):
    """The calls for /dev/kmsg. Each open file has its own position, and offsets mean nothing."""

    def __init__(self, machine: Machine, folder: str, mounted: Future[None]) -> None:
        super().__init__(machine, folder, mounted)
        self._handles = itertools.count(1)
        self._open: dict[int, tuple[kmsg.KernelLogReader, int]] = {}

    def open(self, path: str, flags: int) -> int:
        with self._machine.lock:
            self._open[handle := next(self._handles)] = (
                kmsg.KernelLogReader(self._machine.boot.log),
                flags,
            )
        return handle

    def release(self, path: str, handle: int) -> None:
        self._open.pop(handle, None)

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        cursor, flags = self._open[handle]
        try:
            with self._machine.lock:
                return cursor.read(size)
        except BlockingIOError:
            if flags & os.O_NONBLOCK:
                raise
            return b""  # The kernel would wait, but a reader that waits in FUSE cannot be killed.
