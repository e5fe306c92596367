"""Saves a little of /proc: who has a GPU open, and through which device nodes."""

import contextlib
import os
import posixpath
from collections.abc import Collection, Iterator

from gpusteward.host import devices
from gpusteward.host.base import Host
from gpusteward.host.holders import Process, holders, mapped_files
from gpusteward.snapshot.format import Entry, pack
from gpusteward.snapshot.rules import RULES

_DAEMONS = tuple(prefix for rules in RULES for prefix in rules.daemons)


def entries(host: Host, numbers: Collection[devices.Numbers]) -> dict[str, Entry]:
    """Return entries under /proc for the holders of these devices, and the drivers' daemons."""
    files: dict[str, Entry] = {}
    for pid in filter(str.isdecimal, host.names("/proc")):
        if (name := host.text(f"/proc/{pid}/comm") or "").startswith(_DAEMONS):
            files[f"/proc/{pid}/comm"] = _file_entry(name)
    for process in holders(host, numbers):
        folder = f"/proc/{process.pid}"
        files |= {
            f"{folder}/{name}": entry for name, entry in _process_entries(host, process, numbers)
        }
    for path in list(files):
        while (path := posixpath.dirname(path)) != "/":
            files.setdefault(path, Entry("folder", "0555"))
    return files


def _process_entries(
    host: Host, process: Process, numbers: Collection[devices.Numbers]
) -> Iterator[tuple[str, Entry]]:
    """Yield the entries that show a process holding these devices, by relative path."""
    folder = f"/proc/{process.pid}"
    yield "comm", _file_entry(process.name)
    uid = process.pod_uid.replace("-", "")  # A static pod's has no dashes, and masking needs them.
    uid = "-".join((uid[:8], uid[8:12], uid[12:16], uid[16:20], uid[20:])) if uid else ""
    yield "cgroup", _file_entry(f"0::/kubepods/pod{uid}" if uid else "0::/")

    opened = {}
    for descriptor in host.names(f"{folder}/fd"):
        with contextlib.suppress(OSError):
            opened[host.read_link(f"{folder}/fd/{descriptor}")] = descriptor
    mapped = mapped_files(host, process.pid)
    lines = []
    for listed_path in sorted(path for path in {*opened, *mapped} if "/dev/" in path):
        path = listed_path.removesuffix(" (deleted)")
        node = _device_entry(host, (f"{folder}/root{path}", path))
        if not node or node.device not in numbers:
            continue
        path = path[path.rindex("/dev/") :]  # What comes before may name a container.
        yield f"root{path}", node
        if listed_path in opened:
            yield f"fd/{opened[listed_path]}", Entry("link", "0700", target=path)
        else:
            lines.append(f"0-0 rw-s 0 00:00 0 {path}")
    if lines:
        yield "maps", _file_entry("\n".join(lines))


def _device_entry(host: Host, paths: tuple[str, ...]) -> Entry | None:
    """Return the device node at the first of these paths that exists."""
    for path in paths:
        with contextlib.suppress(OSError):
            status = devices.node_stat(host, path)
            numbers = devices.numbers_of(status)
            return Entry("char", f"{status.mode & 0o777:04o}", device=numbers) if numbers else None
    return None


def _file_entry(text: str) -> Entry:
    return Entry(content=pack(os.fsencode(text) + b"\n"))
