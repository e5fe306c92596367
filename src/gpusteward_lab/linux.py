"""Wrappers of the system calls that Python 3.11 lacks, so that the lab needs no util-linux."""

import contextlib
import ctypes
import os
from pathlib import Path

NEW_MOUNT = 0x00020000
NEW_CGROUP = 0x02000000
NEW_UTS = 0x04000000
NEW_IPC = 0x08000000
NEW_PID = 0x20000000
NEW_NET = 0x40000000

MS_RDONLY = 1
MS_REMOUNT = 1 << 5
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MS_SHARED = 1 << 20

_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, action: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action}: {os.strerror(number)}")


def unshare(flags: int) -> None:
    """Move into new namespaces. A new mount namespace is made private."""
    _check(_libc.unshare(flags), "make namespaces")
    if flags & NEW_MOUNT:
        # The copy still shares mount events with the original until told otherwise.
        mount("none", "/", flags=MS_REC | MS_PRIVATE)


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "enter a namespace")


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    names = map(os.fsencode, (source, target, kind))
    result = _libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None)
    _check(result, f"mount {source} on {target}")


def bind(source: str | Path, target: str | Path) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def detach(target: str | Path) -> None:
    """Unmount lazily, even while the mount is in use."""
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def mount_tmpfs(target: str | Path) -> None:
    mount("tmpfs", target, "tmpfs", options="mode=755")


def signal_when_parent_dies(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)), "follow the parent")


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that all can be killed."""
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)), "adopt orphans")


def children() -> list[int]:
    """Return the pids of this process's children."""
    return [pid for pid, parent in _parents().items() if parent == os.getpid()]


def process_tree(pid: int) -> list[int]:
    """Return a process and all its descendants, each after its parent."""
    parents, pids = _parents(), [pid]
    for ancestor in pids:
        pids += (child for child, parent in parents.items() if parent == ancestor)
    return pids


def stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the third on, after the name. Raises OSError."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _parents() -> dict[int, int]:
    """Return the parent of every process, by pid."""
    parents = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            parents[pid] = int(stat(pid)[1])
    return parents
