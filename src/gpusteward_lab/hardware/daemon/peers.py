"""Reads from the real /proc about the process at the other end of a connection."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from gpusteward_lab.hardware.state import Task

_CREDENTIALS = struct.Struct("3i")
_CAP_SYS_ADMIN = 21


def task_of(connection: socket.socket) -> Task:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid = _CREDENTIALS.unpack(credentials)[0]
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    except OSError:  # It has ended already.
        return Task(pid, "", "/")
    return Task(pid, name, max((line.split(":", 2)[2] for line in lines), key=len, default="/"))


def uid_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def is_admin(pid: int) -> bool:
    """Return whether a process has CAP_SYS_ADMIN."""
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return False
    return bool(int(status.partition("\nCapEff:")[2].split()[0], 16) >> _CAP_SYS_ADMIN & 1)


def has_open(pid: int, device: int) -> bool:
    """Return whether a process has a descriptor for the device with this `st_rdev`."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                # Look only at device nodes: one of our own FUSE files would call back into us.
                if "/dev/" in os.readlink(link) and link.stat().st_rdev == device:
                    return True
    return False
