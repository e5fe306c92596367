"""Finds the processes that stay on a device after its pod has given it up.

The next pod would get a GPU whose memory is partly taken, so the device waits for them to end.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.api.profile import CONTAINER
from gpusteward.host.base import Host
from gpusteward.host.devices import Numbers
from gpusteward.host.holders import Process, holders, pod_names
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.types import Device

_MOST_NAMED = 3


class _Exclusive(NamedTuple):
    """A device that only one pod can have at a time."""

    gpu: Gpu
    device: Device
    numbers: frozenset[Numbers]  # of the nodes that no other device has

    def memory_users(self, host: Host) -> set[int]:
        vendor = self.gpu.vendor
        return vendor.memory_users(host, self.device)


class LeakedProcessScanner:
    def __init__(self, host: Host) -> None:
        self._host = host
        # All by device id.
        self._former: dict[str, tuple[str, ...]] = {}  # the pods that held it last
        self._scanned: dict[str, frozenset[Numbers]] = {}  # since it was freed
        self._found: dict[str, dict[Process, str]] = {}  # each with its description
        # The pod of each process that counts only because the kubelet does not list that pod.
        self._unlisted: dict[Process, str] = {}

    def check(
        self,
        node: NodeState,
        allocations: Allocations,
        shared: Collection[str] = (),
        unstarted: Collection[str] = (),
    ) -> dict[str, CheckResult]:
        """Return the findings by subject key. It blocks.

        The `shared` devices are never searched. The `unstarted` devices are always searched:
        their new
        pods have yet to run, and may have the names of the old ones.
        """
        host, live_pods = self._host, allocations.kubelet.live_pods
        held = {id: pods for gpu in node.gpus for id, pods in allocations.pods_on(gpu).items()}
        devices = {each.device.id: each for gpu in node.gpus for each in _exclusive(gpu, shared)}
        free = {id: each for id, each in devices.items() if id not in held}
        due = [each for id, each in free.items() if self._scanned.get(id) != each.numbers]
        # A pod that was waiting gets a device before it is ever seen free.
        due += (
            each
            for id, each in devices.items()
            if id in held
            if id in unstarted
            or (id not in self._scanned and self._former.get(id, held[id]) != held[id])
        )
        departed = {
            id: set(self._former.get(id, ())).difference(
                () if id in unstarted else held.get(id, ())
            )
            for id in devices
        }
        # A kubelet that has only just started lists no pods.
        back = {process for process, pod in self._unlisted.items() if pod in (live_pods or ())}
        stay = (
            (
                id,
                _staying(host, devices[id], {p: text for p, text in each.items() if p not in back}),
            )
            for id, each in self._found.items()
            if id in devices
        )
        self._found = {id: each for id, each in stay if each}
        self._found |= self._scan(host, due, departed, live_pods)
        self._unlisted = {
            process: pod
            for process, pod in self._unlisted.items()
            if any(process in each for each in self._found.values())
        }
        self._former |= {id: who for id, who in held.items() if id not in unstarted}
        self._scanned = {id: each.numbers for id, each in free.items()}
        return {id: _finding(list(each.values())) for id, each in self._found.items()}

    def handed_out(self, ids: Collection[str]) -> None:
        """A pod may come and go between two checks."""
        self._scanned = {id: each for id, each in self._scanned.items() if id not in ids}

    def forget(self, ids: Collection[str]) -> None:
        """Drop these devices' leaks. Their processes count again when a device is next freed."""
        for id in ids:
            self._found.pop(id, None)

    def _scan(
        self,
        host: Host,
        due: Sequence[_Exclusive],
        departed: Mapping[str, Collection[str]],
        live_pods: Collection[str] | None,
    ) -> dict[str, dict[Process, str]]:
        if not due:
            return {}
        names = pod_names(host)
        knows_pods = _lists_our_pod(host, names)

        def counts(process: Process, devices: Sequence[_Exclusive]) -> bool:
            if process.pod_uid not in names:
                return bool(process.pod_uid) and knows_pods
            pod = process.pod(names)
            if any(pod in departed[each.device.id] for each in devices):
                return True
            if live_pods is None or pod in live_pods:
                return False
            self._unlisted[process] = pod
            return True

        def search(devices: Sequence[_Exclusive]) -> Iterator[tuple[_Exclusive, Process]]:
            """Reading every process's files is slow, so halve only while there is a culprit."""
            numbers = {number for each in devices for number in each.numbers}
            culprits = [each for each in holders(host, numbers) if counts(each, devices)]
            if len(devices) == 1:
                yield from ((devices[0], process) for process in culprits)
            elif culprits:
                yield from search(devices[: len(devices) // 2])
                yield from search(devices[len(devices) // 2 :])

        found: dict[str, dict[Process, str]] = {}
        for each, process in search(due):
            names |= pod_names(host)  # its pod may have begun during the search
            if counts(process, [each]):
                found.setdefault(each.device.id, {})[process] = _described(process, names)
        for each, process in _with_memory(host, due):
            if not process.name or counts(process, [each]):
                found.setdefault(each.device.id, {})[process] = _described(process, names)
        return found


def _exclusive(gpu: Gpu, shared: Collection[str]) -> Iterator[_Exclusive]:
    if gpu.driver_mode != CONTAINER or (gpu.daemon and gpu.daemon.replicas):
        return
    for device in gpu.devices:
        if device.id not in shared:
            siblings = (each for each in gpu.devices if each is not device)
            common = {node.numbers for each in siblings for node in each.edits.nodes}
            own = {node.numbers for node in device.edits.nodes if node.numbers}
            if numbers := frozenset(each for each in own if each not in common):
                yield _Exclusive(gpu, device, numbers)


def _with_memory(host: Host, devices: Sequence[_Exclusive]) -> Iterator[tuple[_Exclusive, Process]]:
    """One that has ended, and whose memory the driver still holds, has no name."""
    users = [(each, pid) for each in devices for pid in sorted(each.memory_users(host))]
    shared = (node for each, _ in users for node in each.gpu.discovery.common_edits.nodes)
    running = holders(host, {node.numbers for node in shared if node.numbers})
    by_pid = {process.pid: process for process in running}
    for each, pid in users:
        if pid in by_pid or not _has_files(host, pid):
            yield each, by_pid.get(pid, Process(pid, ""))


def _staying(
    host: Host, device: _Exclusive, processes: Mapping[Process, str]
) -> dict[Process, str]:
    with_memory = device.memory_users(host)
    return {
        each: description
        for each, description in processes.items()
        if each.pid in with_memory
        or (host.text(f"/proc/{each.pid}/comm") == each.name and _has_files(host, each.pid))
    }


def _has_files(host: Host, pid: int) -> bool:
    """A zombie has none."""
    return bool(host.names(f"/proc/{pid}/fd"))


def _lists_our_pod(host: Host, names: Collection[str]) -> bool:
    """If the kubelet keeps its logs elsewhere, a pod that is not listed need not be gone."""
    cgroup = (host.text("/proc/self/cgroup") or "").replace("_", "-")
    return any(uid in cgroup for uid in names) if "kubepods" in cgroup else bool(names)


def _described(process: Process, names: Mapping[str, str]) -> str:
    if not process.name:
        return f"the memory of process {process.pid}, which has ended"
    return process.described(names) + ("" if process.pod_uid in names else ", which is gone")


def _finding(descriptions: Sequence[str]) -> CheckResult:
    more = len(descriptions) - _MOST_NAMED
    who = "; ".join(descriptions[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")
    return unchecked(
        "driver", reasons.PROCESSES_LEFT_BEHIND, f"an earlier pod has left it in use by {who}"
    )
