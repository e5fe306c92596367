"""Loads and unloads kernel modules, and removes the mounts that a driver container leaves."""

import re

from gpusteward.host.base import Host, HostError

_TIMEOUT = 120  # a GPU driver starts, or stops, every one of its GPUs meanwhile


def loaded(host: Host, name: str) -> bool:
    return host.find(_folder(name)) is not None


async def load(host: Host, name: str, deadline: float = _TIMEOUT) -> None:
    """Load a module, unless it is loaded. Raises HostError."""
    if not loaded(host, name):
        await host.execute(["modprobe", name], deadline=deadline)


async def unload(host: Host, name: str, deadline: float = _TIMEOUT) -> None:
    """Unload a module, if it is loaded. Raises HostError, which names what holds it."""
    if not loaded(host, name):
        return
    try:
        # Not `modprobe -r`, which knows only the modules whose files are on the host.
        await host.execute(["rmmod", name], deadline=deadline)
    except HostError as error:
        if references := host.number(f"{_folder(name)}/refcnt"):
            holders = ", ".join(host.names(f"{_folder(name)}/holders")) or "no other module"
            raise HostError(
                f"cannot unload {name}: its use count is {references}, and {holders} holds it"
            ) from error
        if loaded(host, name):
            raise


def alias_table(host: Host) -> str:
    """Return the running kernel's modules.alias; empty if the host has none."""
    release = host.text("/proc/sys/kernel/osrelease")
    file = host.locate(f"/lib/modules/{release}/modules.alias")
    return (file and host.text(file)) or ""


def mounted(host: Host, path: str) -> bool:
    """Whether anything is mounted at a path on the host."""
    return _count_mounts(host, path) > 0


async def unmount(host: Host, path: str) -> None:
    """Detach all that is mounted at a path and below it. Files that are open there stay usable."""
    for _ in range(_count_mounts(host, path)):
        # Mounts propagate from the host to the agent's container, and never the other way.
        argv = ["nsenter", "--mount=/proc/1/ns/mnt", "umount", "-l", host.locate(path) or path]
        await host.execute(argv, deadline=_TIMEOUT)


def _count_mounts(host: Host, path: str) -> int:
    """Count the mounts that are stacked at a path: each container that died leaves its own."""
    real_path = host.locate(path) or path
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", real_path)
    lines = (host.text("/proc/1/mountinfo") or "").splitlines()
    return sum(line.split(" ")[4:5] == [escaped] for line in lines)


def _folder(name: str) -> str:
    return f"/sys/module/{name.replace('-', '_')}"
