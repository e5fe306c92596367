"""Reads the numbers of character devices, and the ids of a module's load and of the boot."""

import os
import re
import stat

from gpusteward.host.base import Host, Stat

Numbers = tuple[int, int]  # major, minor


def character_majors(host: Host) -> dict[str, int]:
    """Return each driver's major. Most are assigned at load time, so none can be assumed."""
    characters = (host.text("/proc/devices") or "").partition("Block devices")[0]
    return {name: int(major) for major, name in re.findall(r"^ *(\d+) (\S+)$", characters, re.M)}


def sysfs_numbers(host: Host, folder: str) -> Numbers | None:
    """Return the numbers that the kernel gave the device at a sysfs folder."""
    match = re.fullmatch(r"(\d+):(\d+)", host.text(f"{folder}/dev") or "")
    return (int(match[1]), int(match[2])) if match else None


def node_numbers(host: Host, path: str) -> Numbers | None:
    """Return the numbers of a node, or None if it is something else. Raises OSError."""
    return numbers_of(node_stat(host, path))


def is_node(host: Host, path: str, numbers: Numbers | None) -> bool:
    """Whether a path leads to the node with these numbers."""
    try:
        return node_numbers(host, path) == numbers
    except OSError:
        return False


def node_stat(host: Host, path: str) -> Stat:
    """Like stat(2), following links within the host's root. Raises OSError."""
    entry = host.lstat(path)
    return host.lstat(host.resolve(path)) if stat.S_ISLNK(entry.mode) else entry


def numbers_of(entry: Stat) -> Numbers | None:
    """Return the numbers of a character device; None for any other kind of file."""
    return (os.major(entry.device), os.minor(entry.device)) if stat.S_ISCHR(entry.mode) else None


def module_load(host: Host, module: str) -> int | None:
    """Return a number that differs for each load of a module; None if it is not loaded.

    It is the inode of the module's sysfs folder, which is made anew each time.
    """
    entry = host.find(f"/sys/module/{module}")
    return entry.inode if entry else None


def boot_id(host: Host) -> str:
    return host.text("/proc/sys/kernel/random/boot_id") or ""
