"""Takes each node through its events, all nodes at once."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from gpusteward.api import names
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward_lab import operands, workloads
from gpusteward_lab.cluster import readiness
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.faults import NEXT
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.soak import ledger
from gpusteward_lab.soak.events import Event, schedule, schedule_rounds
from gpusteward_lab.soak.judge import BreachError, Judge, Restart, restarted_unproven
from gpusteward_lab.soak.sampler import Sampler
from gpusteward_lab.tools.cache import Report

HARDWARE = "rtx-4090:1,driver=container"
REPLICAS = 5
RESOURCE = "nvidia.com/gpu"
LIGHT_NODES = 10

_PROFILE = {
    "apiVersion": "gpusteward.io/v1alpha1",
    "kind": "GPUProfile",
    "metadata": {"name": "soak"},
    "spec": {"gpus": [{"replicas": REPLICAS}]},
}
_PODS = "/api/v1/namespaces/default/pods"
_PATIENCE = 90
_POLL = 0.05
_LIGHT_POLL = 0.25  # A light node's ledger misses nothing, however seldom it is read.


class _Source(Protocol):
    async def news(self) -> list[ledger.Entry]: ...


@dataclass(frozen=True)
class _Round:
    start: asyncio.Barrier
    restarts: list[Restart] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    events: Sequence[Event]
    lists: int  # how many were judged
    slowest_withdrawal: float
    slowest_recovery: float
    seconds: float
    restarts: int  # of drivers, to repair the races of rounds
    restarted_unproven: int  # the most in one round that began before any had helped

    def __str__(self) -> str:
        reboots = sum(each.reboot for each in self.events)
        restarts = (
            f" {self.restarts} drivers were restarted, and in each round at most "
            f"{self.restarted_unproven} before the first had helped."
        )
        return (
            f"{reboots} reboots and {len(self.events) - reboots} new driver pods in "
            f"{self.seconds:.0f} s, with {sum(bool(each.race) for each in self.events)} races and "
            f"{sum(each.runs_pod for each in self.events)} vectoradd pods. "
            f"All {self.lists} lists were sound. At worst, a withdrawal took "
            f"{self.slowest_withdrawal:.1f} s and a recovery {self.slowest_recovery:.1f} s."
        ) + restarts * bool(self.restarts)


def start_lab(home: Path, *, light: bool, values: Sequence[str] = ()) -> Lab:
    """Start a lab whose controller is on a node that no event touches."""
    # No probe is due by the clock, so only the event itself can bring a new proof.
    ours = ["policy.validation.interval=1h", f"policy.operands.{operands.DRIVER}.enabled=true"]
    nodes = [parse_node("control=none")]
    return Lab.up(home, nodes, light=light, helm_values=[*ours, *values], tied=True)


def soak(
    lab: Lab, seed: int, count: int, nodes: int, report: Report, *, together: bool = False
) -> Outcome:
    """Add so many nodes to the lab, and soak them. Raises BreachError at the first failure."""
    added = [f"soak-{number}" for number in range(1, nodes + 1)]
    lab.kubectl("apply", "--filename=-", input=json.dumps(_PROFILE))
    for name in added:
        lab.add_node(parse_node(f"{name}={HARDWARE}"), labels={names.PROFILE: "soak"})
    events = (schedule_rounds if together else schedule)(seed, count, added)
    try:
        return asyncio.run(_soak(lab, added, events, report))
    except* BreachError as breaches:
        replay = f"python -m gpusteward_lab.soak --seed={seed} --count={count} --nodes={nodes}"
        kind = " --full" * (not lab.light) + " --together" * together
        raise BreachError(f"{breaches.exceptions[0]}\nTo replay it: {replay}{kind}") from None


async def _soak(lab: Lab, added: Sequence[str], events: Sequence[Event], report: Report) -> Outcome:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * len(added)))
    started, sizes = time.monotonic(), Counter(event.round for event in events if event.round)
    rounds = {number: _Round(asyncio.Barrier(size)) for number, size in sizes.items()}
    async with Api.connect(lab.kubeconfig) as api, asyncio.TaskGroup() as group:
        nodes, pods = (
            Informer(api, f"/api/v1/{kind}", msgspec.json.decode, lambda *_: None)
            for kind in ("nodes", "pods")
        )
        watches = [group.create_task(each.run()) for each in (nodes, pods)]
        subjects = [_Subject(lab, api, name, nodes, pods) for name in added]
        tasks = [group.create_task(each.endure(events, rounds, report)) for each in subjects]
        await asyncio.wait(tasks)
        for watch in watches:
            watch.cancel()
    return Outcome(
        events,
        sum(each.judge.lists for each in subjects),
        max(each.judge.slowest_withdrawal for each in subjects),
        max(each.slowest_recovery for each in subjects),
        time.monotonic() - started,
        sum(len(each.restarts) for each in rounds.values()),
        max((restarted_unproven(each.restarts) for each in rounds.values()), default=0),
    )


class _Subject:
    def __init__(
        self, lab: Lab, api: Api, name: str, nodes: Informer[Any], pods: Informer[Any]
    ) -> None:
        self.judge = Judge()
        self.slowest_recovery = 0.0
        self._lab, self._api, self._name = lab, api, name
        self._nodes, self._pods = nodes, pods
        self._hardware = lab.hardware(name)
        self._heard: list[ledger.Entry] = []
        self._source: _Source = (
            ledger.Reader(lab.state(name) / ledger.FILE)
            if lab.light
            else Sampler(lab, name, RESOURCE)
        )

    async def endure(
        self, events: Sequence[Event], rounds: Mapping[int, _Round], report: Report
    ) -> None:
        moment: object = f"the first boot of {self._name}"
        try:
            await self._until(lambda: self._unwell(None, rebooted=False))
            for event in events:
                if event.node == self._name:
                    moment, shared = event, rounds.get(event.round or 0)
                    if shared:
                        await shared.start.wait()
                    report(f"{event}: well after {await self._suffer(event):.1f} s")
                    if shared and self.judge.restart:
                        shared.restarts.append(self.judge.restart)
        except (LabError, ApiError) as error:
            for entry in self._heard:
                ledger.append(self._lab.logs / "nodes" / self._name / ledger.FILE, entry)
            raise BreachError(f"{moment}: {error}") from error

    async def _suffer(self, event: Event) -> float:
        """Return how long the node took to recover."""
        async with self._tenant(f"during-{event.number}") if event.tenant else nullcontext():
            took = await self._strike(event)
        self.slowest_recovery = max(self.slowest_recovery, took)
        if event.runs_pod:
            await self._start_pod(name := f"after-{event.number}", workloads.VECTORADD, "Succeeded")
            await self._api.send("DELETE", f"{_PODS}/{name}")
        return took

    async def _strike(self, event: Event) -> float:
        before, started = self.judge.era, time.monotonic()
        broken_starts = self.judge.broken_starts
        if event.race:
            await asyncio.to_thread(self._hardware.fault, f"{event.race}:{NEXT}")
        if event.reboot:
            await asyncio.to_thread(self._lab.power_cycle, self._name)
            self.judge.powered_off(before.boot if before else "")
        else:
            await self._api.send("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/{self._driver()}")
        await self._until(lambda: self._unwell(before, rebooted=event.reboot))
        if event.race and self._lab.light and self.judge.broken_starts == broken_starts:
            raise LabError("the race never struck, so the event shows nothing")
        return time.monotonic() - started

    @asynccontextmanager
    async def _tenant(self, name: str) -> AsyncIterator[None]:
        await self._start_pod(name, workloads.SHELL, "Running", command=["sleep", "inf"])
        pid = await asyncio.to_thread(self._hardware.start_process, "tenant", 0)
        yield
        await asyncio.to_thread(self._hardware.end_process, pid)
        await self._api.send("DELETE", f"{_PODS}/{name}")

    async def _start_pod(self, name: str, image: str, phase: str, **container: Any) -> None:
        async def unfinished() -> str | None:
            status = self._pods.items.get(f"default/{name}", {}).get("status", {})
            if status.get("phase") == "Failed":
                raise BreachError(f"pod {name} failed: {status.get('message') or status}")
            return None if status.get("phase") == phase else f"pod {name} is not {phase}"

        manifest = workloads.pod(name, image, {RESOURCE: 1}, **container)
        manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": self._name}
        await self._api.send("POST", _PODS, manifest)
        await self._until(unfinished)

    async def _until(self, awaited: Callable[[], Awaitable[str | None]]) -> None:
        """Wait until nothing is missing, and judge all that happens meanwhile."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            now = time.monotonic()
            for entry in await self._source.news():
                self._heard.append(entry)
                self.judge.hear(entry)
            self.judge.check_withdrawn(now)
            if not (missing := await awaited()):
                return
            if now > deadline:
                said = self._condition().get("message", "nothing")
                raise BreachError(f"after {_PATIENCE} s, {missing}; {names.GPU_READY} says: {said}")
            await asyncio.sleep(_LIGHT_POLL if self._lab.light else _POLL)

    async def _unwell(self, before: ledger.Era | None, *, rebooted: bool) -> str | None:
        era, node = self.judge.era, self._nodes.items.get(self._name, {})
        if era is None or (before and rebooted and era.boot == before.boot):
            return "the node has not booted"
        if era.driver is None or era == before:
            return "no new driver container has started"
        if self.judge.offered != REPLICAS:
            return f"the kubelet has {self.judge.offered} healthy devices"
        if readiness.boot_id(node) != era.boot or self._condition().get("status") != "True":
            return f"the Node is not {names.GPU_READY} in this boot"
        if (count := node["status"]["allocatable"].get(RESOURCE, "0")) != str(REPLICAS):
            return f"the Node has {count} allocatable"
        if not self._driver():
            return "no driver pod is ready"
        return None if await asyncio.to_thread(self._hardware.usable, 0) else "the GPU is broken"

    def _condition(self) -> Mapping[str, Any]:
        return readiness.condition(self._nodes.items.get(self._name, {}), names.GPU_READY)

    def _driver(self) -> str:
        """Return the name of the node's driver pod, if it is ready."""
        for pod in self._pods.items.values():
            metadata = pod["metadata"]
            if (
                pod["spec"].get("nodeName") == self._name
                and metadata.get("labels", {}).get(names.COMPONENT) == operands.DRIVER
                and "deletionTimestamp" not in metadata
                and readiness.condition(pod, "Ready").get("status") == "True"
            ):
                return str(metadata["name"])
        return ""
