"""Finds the processes that keep a device busy. An unbind would wait for them without end."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from gpusteward.host.base import Host
from gpusteward.host.devices import Numbers, node_numbers

# systemd's cgroup driver writes _ for -, and a static pod's UID has neither.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_POD_LOGS = "/var/log/pods"  # the kubelet names each folder namespace_name_uid
_CGROUPS, _CGROUPS_V1 = "/sys/fs/cgroup", "/sys/fs/cgroup/memory"
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # the same number on every kernel


@dataclass(frozen=True)
class Process:
    """A process of the host or of a pod."""

    pid: int
    name: str  # as /proc/PID/comm has it, cut to 15 bytes
    pod_uid: str = ""  # empty outside any pod

    def pod(self, pods: Mapping[str, str]) -> str:
        """Return its pod's namespace/name, or else the UID. `pods` is what `pod_names` returns."""
        return pods.get(self.pod_uid, self.pod_uid)

    def described(self, pods: Mapping[str, str]) -> str:
        """Name the process and its pod, for a message."""
        where = f"in pod {self.pod(pods)}" if self.pod_uid else "on the host"
        return f"process {self.pid} ({self.name}) {where}"


def holders(host: Host, numbers: Collection[Numbers]) -> list[Process]:
    """Return the other processes that have any of these character devices open or mapped."""
    if not numbers:
        return []
    our_pid = host.link_name("/proc/self")  # as the host counts, from any PID namespace
    pids = sorted(int(name) for name in host.names("/proc") if name.isdecimal() and name != our_pid)
    processes = (
        _process(host, pid)
        for pid in pids
        if any(_numbers(host, pid, path) in numbers for path in _device_paths(host, pid))
    )
    return [process for process in processes if process]


def some_are_hidden(host: Host) -> bool:
    """Whether the host's /proc leaves out processes, as on Talos with workload isolation."""
    return host.link_name("/proc/1/ns/pid") not in (None, _INITIAL_PID_NAMESPACE)


def pod_names(host: Host) -> dict[str, str]:
    """Return the node's pods as namespace/name, by UID."""
    folders = (name.split("_") for name in host.names(_POD_LOGS))
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}


def live_pod_names(host: Host) -> dict[str, str]:
    """Return what `pod_names` does, less the pods that have completed.

    Such a pod keeps its logs, but the kubelet removes its cgroup. If no pod's cgroup is to be
    found, as with `cgroupsPerQOS: false`, every pod counts as alive.
    """
    matches = filter(None, map(_POD.search, _kubepods_cgroups(host)))
    uids = {match[1].replace("_", "-") for match in matches}
    return {uid: name for uid, name in pod_names(host).items() if uid in uids or not uids}


def _kubepods_cgroups(host: Host) -> Iterator[str]:
    """Name the cgroups in kubepods and its QoS classes. It may be one level down, in cgroupRoot."""

    def children(folder: str) -> list[str]:
        names = (name for name in host.names(folder) if "." not in name.removesuffix(".slice"))
        return [f"{folder}/{name}" for name in names]

    for top in children(_CGROUPS_V1 if host.find(_CGROUPS_V1) else _CGROUPS):
        for kubepods in [top] if "kubepods" in top else children(top):
            for path in children(kubepods) if "kubepods" in kubepods else ():
                yield from [path] if _POD.search(path) else children(path)


def mapped_files(host: Host, pid: int) -> list[str]:
    """Return the paths of the files that a process has mapped into memory."""
    return re.findall(r"^(?:\S+ +){5}(/.*)$", host.text(f"/proc/{pid}/maps") or "", re.MULTILINE)


def _device_paths(host: Host, pid: int) -> set[str]:
    """Return the paths in some /dev that a process has open or mapped.

    No other file is looked at: touching a file on a dead network mount would hang.
    """
    paths = {*_open_files(host, pid), *mapped_files(host, pid)}
    return {path.removesuffix(" (deleted)") for path in paths if "/dev/" in path}


def _open_files(host: Host, pid: int) -> Iterator[str]:
    for descriptor in host.names(f"/proc/{pid}/fd"):
        try:
            yield host.read_link(f"/proc/{pid}/fd/{descriptor}")
        except OSError:  # closed meanwhile
            continue


def _numbers(host: Host, pid: int, path: str) -> Numbers | None:
    """Return the numbers of the node that a process sees at a path.

    A container's /dev/nvidia0 need not be the host's.
    """
    for root in (f"/proc/{pid}/root", ""):  # the second if it has removed the node, or chrooted
        try:
            return node_numbers(host, root + path)
        except OSError:
            continue
    return None


def _process(host: Host, pid: int) -> Process | None:
    name = host.text(f"/proc/{pid}/comm")
    if name is None:  # it has ended
        return None
    pod = _POD.search(host.text(f"/proc/{pid}/cgroup") or "")
    return Process(pid, name, pod[1].replace("_", "-") if pod else "")
