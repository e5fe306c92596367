"""The little that is saved of processes: the names of those on a GPU, and the nodes they hold."""

import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Iterator

from gpusteward.host import devices
from gpusteward.host.base import Host
from gpusteward.host.holders import Process, holders, mapped_files
from gpusteward.snapshot.format import Entry, pack

_OF_A_DRIVER = re.compile(r"nvidia-|nv-fabric")  # A driver container is judged by its daemons.


def entries(host: Host, numbers: Collection[devices.Numbers]) -> dict[str, Entry]:
    """Return entries under /proc for the holders of these devices, and the drivers' daemons."""
    found: dict[str, Entry] = {}
    for pid in filter(str.isdecimal, host.names("/proc")):
        if _OF_A_DRIVER.match(name := host.text(f"/proc/{pid}/comm") or ""):
            found[f"/proc/{pid}/comm"] = _file(name)
    for process in holders(host, numbers):
        folder = f"/proc/{process.pid}"
        found |= {f"{folder}/{name}": entry for name, entry in _of(host, process, numbers)}
    for path in list(found):
        while (path := posixpath.dirname(path)) != "/":
            found.setdefault(path, Entry("folder", "0555"))
    return found


def _of(
    host: Host, process: Process, numbers: Collection[devices.Numbers]
) -> Iterator[tuple[str, Entry]]:
    folder = f"/proc/{process.pid}"
    yield "comm", _file(process.name)
    uid = process.pod_uid.replace("-", "")  # A static pod's has no dashes, and masking needs them.
    uid = "-".join((uid[:8], uid[8:12], uid[12:16], uid[16:20], uid[20:])) if uid else ""
    yield "cgroup", _file(f"0::/kubepods/pod{uid}" if uid else "0::/")

    opened = {}
    for descriptor in host.names(f"{folder}/fd"):
        with contextlib.suppress(OSError):
            opened[host.read_link(f"{folder}/fd/{descriptor}")] = descriptor
    mapped = mapped_files(host, process.pid)
    lines = []
    for spelt in sorted(each for each in {*opened, *mapped} if "/dev/" in each):
        path = spelt.removesuffix(" (deleted)")
        if not (node := _node(host, (f"{folder}/root{path}", path))) or node.device not in numbers:
            continue
        path = path[path.rindex("/dev/") :]  # What comes before may name a container.
        yield f"root{path}", node
        if spelt in opened:
            yield f"fd/{opened[spelt]}", Entry("link", "0700", target=path)
        else:
            lines.append(f"0-0 rw-s 0 00:00 0 {path}")
    if lines:
        yield "maps", _file("\n".join(lines))


def _node(host: Host, places: tuple[str, ...]) -> Entry | None:
    for place in places:
        with contextlib.suppress(OSError):
            found = devices.node_stat(host, place)
            numbers = devices.numbers_of(found)
            return Entry("char", f"{found.mode & 0o777:04o}", device=numbers) if numbers else None
    return None


def _file(text: str) -> Entry:
    return Entry(content=pack(os.fsencode(text) + b"\n"))
