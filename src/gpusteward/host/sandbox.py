"""Gives this process a container's view of /dev, and a container's lack of privilege.

NVIDIA's libraries create any device node that they miss if they can. A privileged check would
therefore pass on a node where every pod fails.
"""

import ctypes
import os
import resource
import signal
from pathlib import Path

_CLONE_NEWNS = 0x0002_0000
_CLONE_NEWUSER = 0x1000_0000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MNT_DETACH = 2, 4, 8, 2
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAPABILITY_VERSION_3 = 0x2008_0522

# NVML sizes two tables by the limit on open files, 52 bytes for each. containerd 1.x can give a
# container a limit of a billion, so whatever may load NVML gets no more than this.
OPEN_FILES = 16384

_IN_EVERY_CONTAINER = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")

_libc = ctypes.CDLL(None, use_errno=True)


def confine(nodes: dict[str, str], folders: dict[str, str]) -> bool:
    """Leave only `nodes` in /dev, mount `folders`, and drop every capability.

    Return False if this process may not have a mount namespace, or may not mount in it.
    It then keeps the /dev that it had.
    """
    try:
        _enter_mount_namespace()
        _try_mounting()
    except OSError:
        isolated = False
    else:
        _mount_view(nodes, folders)
        isolated = True
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)  # or running nvidia-modprobe would bring privileges back
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capset(header, nothing))
    die_with_parent()
    limit_open_files()
    return isolated


def limit_open_files() -> None:
    """Lower this process's soft limit on open files to `OPEN_FILES`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, OPEN_FILES), hard))


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def isolate(nodes: dict[str, str], folders: dict[str, str]) -> None:
    """Enter the same view as `confine` does, but keep the privileges. Raises OSError."""
    _enter_mount_namespace()
    _mount_view(nodes, folders)


def mount_memory(path: str, options: str) -> None:
    """Mount a tmpfs. Raises OSError."""
    flags, data = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOEXEC), f"mode=755,{options}"
    _check(_libc.mount(b"tmpfs", path.encode(), b"tmpfs", flags, data.rstrip(",").encode()))


def unmount(path: str) -> None:
    """Detach a mount, even if it is in use. Raises OSError."""
    _check(_libc.umount2(path.encode(), _MNT_DETACH))


def _mount_view(nodes: dict[str, str], folders: dict[str, str]) -> None:
    _replace_dev({path: path for path in _IN_EVERY_CONTAINER} | nodes)
    for path, source in folders.items():
        os.makedirs(path, exist_ok=True)
        _mount(source, path, _MS_BIND)


def _enter_mount_namespace() -> None:
    if _libc.unshare(_CLONE_NEWNS) != 0:
        user, group = os.geteuid(), os.getegid()
        _check(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", _MS_REC | _MS_PRIVATE)


def _try_mounting() -> None:
    """Build a /dev and take it down again. Raises OSError, and leaves /dev as it was.

    A sandbox or a security policy may grant the namespace, and then refuse one of the mounts.
    """
    original = os.stat("/dev").st_dev
    try:
        _replace_dev({"/dev/null": "/dev/null"})
    finally:
        if os.stat("/dev").st_dev != original:
            unmount("/dev")


def _replace_dev(nodes: dict[str, str]) -> None:
    """Cover /dev with a read-only tmpfs that has only these nodes, and /dev/shm."""
    # The sources may be in the /dev that is about to be covered, so take hold of them first.
    held = {path: os.open(source, os.O_PATH) for path, source in nodes.items()}
    _mount("tmpfs", "/dev", 0, "tmpfs")
    for path, descriptor in held.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).touch()
        _mount(f"/proc/self/fd/{descriptor}", path, _MS_BIND)
        os.close(descriptor)
    os.mkdir("/dev/shm")
    _mount("tmpfs", "/dev/shm", 0, "tmpfs")
    _mount("none", "/dev", _MS_REMOUNT | _MS_BIND | _MS_RDONLY)


def _mount(source: str, target: str, flags: int, kind: str = "") -> None:
    _check(
        _libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)
    )


def _prctl(option: int, value: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
