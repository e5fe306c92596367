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

_MAX_NAMED = 3  # processes in one message

_Leaks = dict[Process, str]  # one device's leaked processes, each with its description


class _ExclusiveDevice(NamedTuple):
    """A device that only one pod can have at a time."""

    gpu: Gpu
    device: Device
    numbers: frozenset[Numbers]  # of the device nodes that no other device has

    @property
    def id(self) -> str:
        return self.device.id

    def memory_users(self, host: Host) -> set[int]:
        return self.gpu.vendor.memory_users(host, self.device)


class LeakedProcessScanner:
    """Searches each device once when it changes hands, and then follows what it has found."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # These three are by device id.
        self._last_pods: dict[str, tuple[str, ...]] = {}
        self._searched: dict[str, frozenset[Numbers]] = {}  # the nodes searched since it was freed
        self._leaks: dict[str, _Leaks] = {}
        # The pod of each process that counts only because the kubelet does not list that pod.
        self._unlisted: dict[Process, str] = {}

    def check(
        self,
        node: NodeState,
        allocations: Allocations,
        shared: Collection[str] = (),
        unstarted: Collection[str] = (),
    ) -> dict[str, CheckResult]:
        """Return a verdict for each device that has leaked processes, by its id. It blocks.

        The `shared` devices are never searched. The `unstarted` devices are always searched: their
        new pods have yet to run, and may have the names of the old pods.
        """
        live_pods = allocations.kubelet.live_pods
        held = {id: pods for gpu in node.gpus for id, pods in allocations.pods_on(gpu).items()}
        started = {id: pods for id, pods in held.items() if id not in unstarted}
        devices = {d.id: d for gpu in node.gpus for d in _exclusive_devices(gpu, shared)}
        free = [device for id, device in devices.items() if id not in held]
        due = [device for device in free if self._searched.get(device.id) != device.numbers]
        # A pod that was waiting gets a device before the device is ever seen free.
        due += (
            device
            for id, device in devices.items()
            if id in held
            if id in unstarted
            or (id not in self._searched and self._last_pods.get(id, held[id]) != held[id])
        )
        departed = {
            id: set(self._last_pods.get(id, ())).difference(started.get(id, ())) for id in devices
        }

        self._leaks = self._remaining_leaks(devices, live_pods)
        self._leaks |= self._search(due, departed, live_pods)
        self._unlisted = {
            process: pod
            for process, pod in self._unlisted.items()
            if any(process in leaks for leaks in self._leaks.values())
        }
        self._last_pods |= started
        self._searched = {device.id: device.numbers for device in free}
        return {id: _verdict(list(leaks.values())) for id, leaks in self._leaks.items()}

    def handed_out(self, ids: Collection[str]) -> None:
        """Have these devices searched again, since a pod may come and go between two checks."""
        self._searched = {id: numbers for id, numbers in self._searched.items() if id not in ids}

    def forget(self, ids: Collection[str]) -> None:
        """Drop these devices' leaks. Their processes count again when a device is next freed."""
        for id in ids:
            self._leaks.pop(id, None)

    def _remaining_leaks(
        self, devices: Mapping[str, _ExclusiveDevice], live_pods: Collection[str] | None
    ) -> dict[str, _Leaks]:
        """Return the known leaks, less those that have ended or whose pod is listed again."""
        # A kubelet that has only just started lists no pods.
        listed = {process for process, pod in self._unlisted.items() if pod in (live_pods or ())}
        remaining = {}
        for id, leaks in self._leaks.items():
            suspects = {process: text for process, text in leaks.items() if process not in listed}
            if id in devices and (running := _still_running(self._host, devices[id], suspects)):
                remaining[id] = running
        return remaining

    def _search(
        self,
        due: Sequence[_ExclusiveDevice],
        departed: Mapping[str, Collection[str]],
        live_pods: Collection[str] | None,
    ) -> dict[str, _Leaks]:
        """Return the leaks on these devices. `departed` has the pods that have left each device."""
        if not due:
            return {}
        host = self._host
        names = pod_names(host)
        knows_pods = _lists_agent_pod(host, names)

        def is_leaked(process: Process, devices: Sequence[_ExclusiveDevice]) -> bool:
            if process.pod_uid not in names:
                return bool(process.pod_uid) and knows_pods
            pod = process.pod(names)
            if any(pod in departed[device.id] for device in devices):
                return True
            if live_pods is None or pod in live_pods:
                return False
            self._unlisted[process] = pod
            return True

        def bisect(
            devices: Sequence[_ExclusiveDevice],
        ) -> Iterator[tuple[_ExclusiveDevice, Process]]:
            # Reading every process's files is slow, so halve only while there is a leak.
            numbers = {number for device in devices for number in device.numbers}
            leaked = [process for process in holders(host, numbers) if is_leaked(process, devices)]
            if len(devices) == 1:
                yield from ((devices[0], process) for process in leaked)
            elif leaked:
                yield from bisect(devices[: len(devices) // 2])
                yield from bisect(devices[len(devices) // 2 :])

        leaks: dict[str, _Leaks] = {}
        for device, process in bisect(due):
            names |= pod_names(host)  # its pod may have begun during the search
            if is_leaked(process, [device]):
                leaks.setdefault(device.id, {})[process] = _describe(process, names)
        for device, process in _memory_users(host, due):
            if not process.name or is_leaked(process, [device]):
                leaks.setdefault(device.id, {})[process] = _describe(process, names)
        return leaks


def _exclusive_devices(gpu: Gpu, shared: Collection[str]) -> Iterator[_ExclusiveDevice]:
    """Yield a GPU's unshared container devices that have a device node of their own."""
    if gpu.driver_mode != CONTAINER or (gpu.daemon and gpu.daemon.replicas):
        return
    for device in gpu.devices:
        if device.id not in shared:
            siblings = (other for other in gpu.devices if other is not device)
            common = {node.numbers for sibling in siblings for node in sibling.edits.nodes}
            nodes = (node for node in device.edits.nodes if node.numbers not in common)
            if numbers := frozenset(node.numbers for node in nodes if node.numbers):
                yield _ExclusiveDevice(gpu, device, numbers)


def _memory_users(
    host: Host, devices: Sequence[_ExclusiveDevice]
) -> Iterator[tuple[_ExclusiveDevice, Process]]:
    """Yield the processes that have memory on these devices.

    A process that has ended, and whose memory the driver still holds, has no name.
    """
    users = [(device, pid) for device in devices for pid in sorted(device.memory_users(host))]
    common = (node for device, _ in users for node in device.gpu.discovery.common_edits.nodes)
    running = holders(host, {node.numbers for node in common if node.numbers})
    by_pid = {process.pid: process for process in running}
    for device, pid in users:
        if pid in by_pid or not _has_files(host, pid):
            yield device, by_pid.get(pid, Process(pid, ""))


def _still_running(host: Host, device: _ExclusiveDevice, leaks: _Leaks) -> _Leaks:
    """Return the leaked processes that still run, or still have memory on the device."""
    with_memory = device.memory_users(host)

    def runs(process: Process) -> bool:
        same_name = host.text(f"/proc/{process.pid}/comm") == process.name
        return same_name and _has_files(host, process.pid)

    return {p: description for p, description in leaks.items() if p.pid in with_memory or runs(p)}


def _has_files(host: Host, pid: int) -> bool:
    """Whether a process has any file open. A zombie has none."""
    return bool(host.names(f"/proc/{pid}/fd"))


def _lists_agent_pod(host: Host, pod_uids: Collection[str]) -> bool:
    """Whether the pods that the kubelet's log folders name include the agent's own.

    If the kubelet keeps its logs elsewhere, a pod that is not listed need not be gone.
    """
    cgroup = (host.text("/proc/self/cgroup") or "").replace("_", "-")
    return any(uid in cgroup for uid in pod_uids) if "kubepods" in cgroup else bool(pod_uids)


def _describe(process: Process, names: Mapping[str, str]) -> str:
    if not process.name:
        return f"the memory of process {process.pid}, which has ended"
    return process.described(names) + ("" if process.pod_uid in names else ", which is gone")


def _verdict(descriptions: Sequence[str]) -> CheckResult:
    more = len(descriptions) - _MAX_NAMED
    users = "; ".join(descriptions[:_MAX_NAMED]) + (f"; and {more} more" if more > 0 else "")
    message = f"an earlier pod has left it in use by {users}"
    return unchecked("driver", reasons.PROCESSES_LEFT_BEHIND, message)
