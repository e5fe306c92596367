"""The reboot schedule: nodes reboot or lose their driver pod, with races at the driver's start.

All nodes go through their events at once. Each must recover from an event before its next.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpusteward.api.conditions import GPU_READY
from gpusteward.api.labels import COMPONENT_LABEL, PROFILE_LABEL
from gpusteward.kube.api import ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import NODE, POD
from gpusteward_lab import operands, workloads
from gpusteward_lab.cluster.audit import LineReader
from gpusteward_lab.cluster.readiness import boot_id, condition
from gpusteward_lab.errors import InvariantError, LabError
from gpusteward_lab.hardware.faults import NEXT
from gpusteward_lab.soak import fleet, timeline
from gpusteward_lab.soak.fleet import REBOOT_KIND, Object
from gpusteward_lab.soak.runner import Runner, Schedule, poll
from gpusteward_lab.soak.steps import RebootEvent, Step, reboot_events
from gpusteward_lab.soak.timeline import DeviceList, DriverRestart, Entry, Epoch, EpochStart

_RESOURCE = "nvidia.com/gpu"
[_LAYOUT] = REBOOT_KIND.layouts.values()
_RECOVERY_TIMEOUT = 90
_FULL_POLL_INTERVAL = 0.05
_LIGHT_POLL_INTERVAL = 0.25  # A light node's timeline misses nothing, however seldom it is read.


class RebootResult(NamedTuple):
    """The figures of a run that has passed."""

    events: Sequence[RebootEvent]
    lists: int  # how many were checked
    slowest_withdrawal: float
    slowest_recovery: float
    seconds: float
    restarts: int  # of drivers, to repair the races of rounds
    restarted_unproven: int  # the most in one round that began before any had helped

    def __str__(self) -> str:
        reboots = sum(event.reboot for event in self.events)
        restarts = (
            f" {self.restarts} drivers were restarted, and in each round at most "
            f"{self.restarted_unproven} before the first had helped."
        )
        return (
            f"{reboots} reboots and {len(self.events) - reboots} new driver pods in "
            f"{self.seconds:.0f} s, with {sum(bool(event.race) for event in self.events)} races "
            f"and {sum(event.runs_pod for event in self.events)} vectoradd pods. "
            f"All {self.lists} lists were sound. At worst, a withdrawal took "
            f"{self.slowest_withdrawal:.1f} s and a recovery {self.slowest_recovery:.1f} s."
        ) + restarts * bool(self.restarts)


def schedule(seed: int, count: int, size: int, *, together: bool = False) -> Schedule[RebootResult]:
    """Return the schedule of `count` events in all, on `size` nodes."""
    nodes = {f"{REBOOT_KIND.name}-{number + 1}": REBOOT_KIND for number in range(size)}
    events = reboot_events(seed, count, list(nodes), together=together)
    profile = fleet.profile(REBOOT_KIND.initial_labels[PROFILE_LABEL], _LAYOUT.rule)
    return Schedule(nodes, [profile], partial(_play, list(nodes), events))


async def _play(
    node_names: Sequence[str], events: Sequence[RebootEvent], runner: Runner
) -> RebootResult:
    started, watches = time.monotonic(), (runner.watch(NODE), runner.watch(POD))
    nodes = [_Node(name, runner, *watches) for name in node_names]
    round_sizes = Counter(event.round for event in events if event.round)
    barriers = {number: asyncio.Barrier(size) for number, size in round_sizes.items()}
    restarts = defaultdict[int, list[DriverRestart]](list)  # by round
    recoveries = [0.0]

    async def play(node: _Node) -> None:
        position: object = f"the first boot of {node.name}"
        try:
            await node.await_recovery(None, rebooted=False)
            for event in (event for event in events if event.node == node.name):
                position = event
                if event.round:
                    await barriers[event.round].wait()
                recoveries.append(await node.play(event))
                runner.report(f"{event}: well after {recoveries[-1]:.1f} s")
                if event.round and node.checker.restart:
                    restarts[event.round].append(node.checker.restart)
        except (LabError, ApiError) as error:
            for entry in node.entries:
                timeline.append(runner.lab.logs / "nodes" / node.name / timeline.FILE, entry)
            raise InvariantError(f"{position}: {error}") from error

    async with asyncio.TaskGroup() as group:
        for node in nodes:
            group.create_task(play(node))
    result = RebootResult(
        events,
        sum(node.checker.lists for node in nodes),
        max(node.checker.slowest_withdrawal for node in nodes),
        max(recoveries),
        time.monotonic() - started,
        sum(map(len, restarts.values())),
        max(map(timeline.restarted_unproven, restarts.values()), default=0),
    )
    runner.report(str(result))
    return result


@dataclass
class _Node:
    """Plays events on one node, and checks the node's timeline whenever it waits."""

    name: str
    runner: Runner
    nodes: Informer[Object]
    pods: Informer[Object]

    def __post_init__(self) -> None:
        self.checker = timeline.TimelineChecker()
        self.entries: list[Entry] = []
        self._hardware = self.runner.lab.hardware(self.name)
        self._recorded = LineReader(self.runner.lab.state(self.name) / timeline.FILE)
        self._healthy: tuple[str, ...] = ()  # in the last sample of a full node
        self._launches = self._launches_before_epoch = 0

    async def play(self, event: RebootEvent) -> float:
        """Play an event, and return how long the node took to recover."""
        injector, checker = self.runner.injector, self.checker
        if event.tenant:
            tenant = f"during-{event.number}"
            await self._start_pod(tenant, workloads.SHELL, "Running", command=["sleep", "inf"])
            pid = await asyncio.to_thread(self._hardware.start_process, "tenant", 0)
        before, broken_starts, started = checker.epoch, checker.broken_starts, time.monotonic()
        if event.race:
            await injector.set_fault(self.name, f"{event.race}:{NEXT}")
        if event.reboot:
            await injector.inject(Step("reboot", self.name))
            checker.ended_boot = before.boot if before else ""
        else:
            await injector.inject(Step("fault", self.name, "driver-pod"))
        await self.await_recovery(before, rebooted=event.reboot)
        if event.race and self.runner.lab.light and checker.broken_starts == broken_starts:
            raise LabError("the race never struck, so the event shows nothing")
        recovery = time.monotonic() - started
        if event.tenant:
            await asyncio.to_thread(self._hardware.end_process, pid)
            await injector.send("DELETE", POD.path(tenant, "default"))
        if event.runs_pod:
            await self._start_pod(pod := f"after-{event.number}", workloads.VECTORADD, "Succeeded")
            await injector.send("DELETE", POD.path(pod, "default"))
        return recovery

    async def await_recovery(self, before: Epoch | None, *, rebooted: bool) -> None:
        """Wait until the node offers all its replicas in a later epoch than `before`."""

        async def unmet() -> str:
            epoch, node = self.checker.epoch, self.nodes.items.get(self.name, {})
            if epoch is None or (before and rebooted and epoch.boot == before.boot):
                return "the node has not booted"
            if epoch.driver is None or epoch == before:
                return "no new driver container has started"
            if self.checker.offered != _LAYOUT.devices:
                return f"the kubelet has {self.checker.offered} healthy devices"
            if boot_id(node) != epoch.boot or not _is_true(node, GPU_READY):
                return f"the Node is not {GPU_READY} in this boot"
            if (count := node["status"]["allocatable"].get(_RESOURCE, "0")) != str(_LAYOUT.devices):
                return f"the Node has {count} allocatable"
            if not any(map(self._is_ready_driver_pod, self.pods.items.values())):
                return "no driver pod is ready"
            return "" if await asyncio.to_thread(self._hardware.usable, 0) else "the GPU is broken"

        await self._until(unmet)

    def _is_ready_driver_pod(self, pod: Object) -> bool:
        return (
            pod["spec"].get("nodeName") == self.name
            and pod["metadata"].get("labels", {}).get(COMPONENT_LABEL) == operands.DRIVER
            and "deletionTimestamp" not in pod["metadata"]
            and _is_true(pod, "Ready")
        )

    async def _start_pod(self, name: str, image: str, phase: str, **container: Any) -> None:
        """Create a pod with one replica on the node, and wait until the pod is in this phase."""

        async def unmet() -> str:
            status = self.pods.items.get(f"default/{name}", {}).get("status", {})
            if status.get("phase") == "Failed":
                raise InvariantError(f"pod {name} failed: {status.get('message') or status}")
            return "" if status.get("phase") == phase else f"pod {name} is not {phase}"

        manifest = workloads.pod(name, image, {_RESOURCE: 1}, **container)
        manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": self.name}
        await self.runner.injector.send("POST", POD.path(namespace="default"), manifest)
        await self._until(unmet)

    async def _until(self, unmet: Callable[[], Awaitable[str]]) -> None:
        light = self.runner.lab.light

        async def check() -> str:
            now = time.monotonic()
            for entry in self._read_timeline() if light else await self._sample_timeline():
                self.entries.append(entry)
                self.checker.check(entry)
            self.checker.check_withdrawn(now)
            message = await unmet()
            ready = condition(self.nodes.items.get(self.name, {}), GPU_READY)
            says = f"{GPU_READY} says: {ready.get('message', 'nothing')}"
            return message and f"after {_RECOVERY_TIMEOUT} s, {message}; {says}"

        await poll(check, _RECOVERY_TIMEOUT, _LIGHT_POLL_INTERVAL if light else _FULL_POLL_INTERVAL)

    def _read_timeline(self) -> list[Entry]:
        return [timeline.decode(line) for line in self._recorded.read_new()]

    async def _sample_timeline(self) -> list[Entry]:
        """Derive a full node's new entries from a sample, since a real kubelet records no lists.

        A sample shows that a CUDA kernel was launched, but not that the kernel has ended.
        """
        if not (root := self.runner.lab.files(self.name)):
            return []
        host = root / self.runner.lab.host_root.lstrip("/")
        try:
            driver, sample = _driver_pid(host), await self.runner.sample(self.name)
            if not sample or driver != _driver_pid(host):
                return []
        except OSError:  # The power has gone meanwhile.
            return []
        epoch, gpu = Epoch(sample.hardware.boot, driver), sample.hardware.gpus[0]
        entries: list[Entry] = []
        if epoch != (last := self.checker.epoch):
            if last is None or last.boot != epoch.boot:
                self._launches, self._healthy = 0, ()
            self._launches_before_epoch = self._launches
            entries.append(EpochStart(sample.time, epoch))
        self._launches = gpu.launches
        if (healthy := tuple(sorted(sample.healthy(0)))) != self._healthy:
            self._healthy = healthy
            unproven = () if gpu.launches > self._launches_before_epoch else healthy
            unusable = () if gpu.usable else healthy
            entries.append(DeviceList(sample.time, epoch, healthy, unproven, unusable))
        return entries


def _driver_pid(host: Path) -> int | None:
    """Return the pid of the driver container on a simulated host, while one runs."""
    try:
        pid = int((host / "run/nvidia/nvidia-driver.pid").read_text())
    except FileNotFoundError:
        return None
    return pid if (host / f"proc/{pid}").exists() else None


def _is_true(holder: Object, condition_type: str) -> bool:
    return condition(holder, condition_type).get("status") == "True"
