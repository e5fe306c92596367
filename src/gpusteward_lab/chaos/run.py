"""Takes one fleet through seeds, and has the judge hear all that happens."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from gpusteward.api import names
from gpusteward.api.policy import POLICY_NAME
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE, POD, RESOURCE_SLICE
from gpusteward.kubelet.podresources import PodResources
from gpusteward_lab import operands
from gpusteward_lab.chaos import fleet
from gpusteward_lab.chaos.fleet import Kind, Object
from gpusteward_lab.chaos.mishaps import Striker
from gpusteward_lab.chaos.promises import ONE_NODE, Judge
from gpusteward_lab.chaos.sample import Sample
from gpusteward_lab.chaos.scenarios import SCENARIOS
from gpusteward_lab.chaos.scripts import Script
from gpusteward_lab.chaos.steps import Step
from gpusteward_lab.cluster import audit
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.ground_truth import GroundTruth
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.soak.judge import BreachError
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.cache import Report

_PATIENCE = 150
_QUIET_RENEWALS = 3
_POLL = 1.0


def start_lab(home: Path, nodes: Mapping[str, Kind], *, light: bool) -> Lab:
    values = [
        "controller.replicas=2",
        rf"controller.nodeSelector.kubernetes\.io/hostname={fleet.CONTROL}",
        f"policy.operands.{operands.DRIVER}.enabled=true",
        f"policy.disruption.maxUnavailable={fleet.BUDGET}",
        "policy.validation.interval=1h",
        # However often a GPU is struck, it is repaired, and its record soon ends.
        "policy.healing.maxFlaps=0,policy.healing.attempts=100",
        "policy.healing.backoff=1s,policy.healing.stableAfter=2s",
    ]
    control = [parse_node(f"{fleet.CONTROL}=none")]
    lab = Lab.up(home, control, light=light, helm_values=values, tied=True)
    try:
        lab.kubectl("apply", "--filename=-", input="".join(map(json.dumps, _manifests(nodes))))
        for name, kind in nodes.items():
            lab.add_node(
                parse_node(f"{name}={kind.hardware}"),
                labels=fleet.first_labels(kind) | fleet.FOREIGN_LABELS,
                taints=[f"{fleet.FOREIGN_TAINT}:PreferNoSchedule"],
            )
    except BaseException:
        lab.down()
        raise
    return lab


def _manifests(nodes: Mapping[str, Kind]) -> list[Object]:
    found = [fleet.plain_pods(), fleet.excluding_profile()]
    for kind in fleet.KINDS:
        found += (fleet.profile(k, v.rule) for k, v in fleet.first_layouts(kind).items())
        if kind.impossible:
            found.append(fleet.profile(kind.profile(fleet.BAD), kind.impossible[0]))
    for name, kind in nodes.items():
        found += fleet.holders(name, kind)
    return found


def endure(
    lab: Lab, nodes: Mapping[str, Kind], seeds: Mapping[int, Sequence[Step]], report: Report
) -> None:
    """Raises BreachError at the first failure."""
    logging.getLogger("gpusteward.kube").setLevel(logging.ERROR)  # Its watches are cut too.
    run = _Run(lab, nodes, report)
    try:
        asyncio.run(run.through(seeds))
    except* (LabError, TimeoutError) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise BreachError(f"{run.moment}: {str(error) or 'a step could not be made'}") from error


def _setups(census: GroundTruth) -> object:
    return census.boot, [(gpu.setup, gpu.instances) for gpu in census.gpus]


def _is_single_move(step: Step) -> bool:
    return step.action not in SCENARIOS


def _is_running(pod: msgspec.Raw) -> bool:
    containers = msgspec.json.decode(pod)["status"].get("containerStatuses", ())
    return any("running" in container["state"] for container in containers)


class _Run:
    def __init__(self, lab: Lab, nodes: Mapping[str, Kind], report: Report) -> None:
        self.moment = "at the start"
        self._lab, self._report = lab, report
        self._judge = Judge(nodes)
        self._audit = audit.AuditLog(lab.audit_log)
        self._api = api = Api.connect(lab.kubeconfig)
        self._striker = Striker(lab, api, self._judge)
        decode = msgspec.json.decode
        self._nodes = Informer(api, NODE.path(), decode, self._node_changed)
        self._gpu_nodes = Informer(api, GPU_NODE.path(), decode, self._gpu_node_changed)
        self._slices = Informer(api, RESOURCE_SLICE.path(), decode, lambda *_: None)
        self._policies = Informer(api, GPU_POLICY.path(), decode, lambda *_: None)
        self._pods = Informer(api, POD.path(namespace="default"), _is_running, self._pod_changed)

    async def through(self, seeds: Mapping[int, Sequence[Step]]) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))
        async with self._api, asyncio.TaskGroup() as group:
            informers: list[Informer[Any]] = [self._nodes, self._gpu_nodes, self._policies]
            informers += [self._pods, *[self._slices] * pins.has_dra()]
            watches = [group.create_task(each.run()) for each in informers]
            for seed, steps in seeds.items():
                started = time.monotonic()
                await self._start_over(seed)
                await self._suffer(seed, steps)
                self._report(f"Seed {seed} passed in {time.monotonic() - started:.0f} s")
            for watch in watches:
                watch.cancel()

    async def _start_over(self, seed: int) -> None:
        """Each seed begins from the same requests, so that it replays alone."""
        self.moment, judge = f"before seed {seed}", self._judge
        judge.start_over()
        for name in judge.layouts:
            await self._striker.put_profile(name)
        for name, kind in judge.nodes.items():
            await self._striker.label(name, fleet.first_labels(kind))
        await self._settle()

    async def _suffer(self, seed: int, steps: Sequence[Step]) -> None:
        """Scenarios come first, since they need a settled fleet with its first requests."""
        async with asyncio.TaskGroup() as group:
            lasting = []
            for number, step in enumerate(sorted(steps, key=_is_single_move), 1):
                self.moment = f"seed {seed}, step {number} ({step})"
                self._report(f"  {self.moment}")
                if step.action in SCENARIOS:
                    await self._play(step)
                    continue
                self._judge.expect(step)
                if rest := await self._striker.strike(step):
                    lasting.append(group.create_task(rest))
                await asyncio.sleep(step.pause)
                await self._check()
            self.moment = f"seed {seed}, after its last step"
            while not all(each.done() for each in lasting):
                await asyncio.wait(lasting, timeout=_POLL)
                await self._check()
        if any(map(_is_single_move, steps)):
            await self._settle()

    async def _play(self, step: Step) -> None:
        watches = self._policies, self._gpu_nodes
        await Script(step, self._lab, self._judge, self._striker, *watches, self._until).run()
        self._judge.renewals_since_write = 0  # It has just been reverted.
        await self._settle()

    async def _settle(self) -> None:
        judge, nodes, gpu_nodes = self._judge, self._nodes, self._gpu_nodes

        def unsettled() -> str:
            for name in judge.nodes:
                if gap := judge.missing(name, nodes.items.get(name), gpu_nodes.items.get(name)):
                    judge.renewals_since_write = 0
                    return f"promise 6, it resumes: {name} has not settled, as {gap}"
            policy = self._policies.items.get(POLICY_NAME, {})
            if (halt := condition(policy, names.HALTED)).get("status") == "True":
                return f"promise {ONE_NODE}: a halt outlasts its cause: {halt['message']}"
            quiet = judge.renewals_since_write >= _QUIET_RENEWALS
            return "" if quiet else "promise 10, quiet when settled: the writes go on"

        await self._until(unsettled)
        judge.settled()

    async def _until(self, missing: Callable[[], str]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            await self._check()
            if not (gap := missing()):
                return
            if time.monotonic() > deadline:
                raise BreachError(gap)
            await asyncio.sleep(_POLL)

    async def _check(self) -> None:
        """Writes are read first and judged last, so that the samples show what caused them."""
        writes, nodes = self._audit.news(), list(self._judge.nodes)
        samples = await asyncio.gather(*map(self._sample, nodes))
        for name, sample in zip(nodes, samples, strict=True):
            if sample:
                self._judge.hear_sample(name, sample)
            else:
                self._judge.samples.pop(name, None)
        for write in writes:
            self._judge.hear_write(write)

    async def _sample(self, name: str) -> Sample | None:
        """Return None if the node is down, or if its GPUs change while its kubelet is asked."""
        census = self._lab.hardware(name).ground_truth
        with contextlib.suppress(OSError):
            before = await asyncio.to_thread(census)
            if folder := self._lab.kubelet_folder(name):
                with contextlib.closing(PodResources(folder / "pod-resources")) as kubelet:
                    view = await kubelet.read()
                after = await asyncio.to_thread(census)
                if not view.silent and _setups(before) == _setups(after):
                    return Sample(time.monotonic(), after, view, self._listed(name))
        return None

    def _listed(self, node: str) -> list[str]:
        specs = (each["spec"] for each in self._slices.items.values())
        own = (each for each in specs if each["nodeName"] == node)
        return [device["name"] for each in own for device in each.get("devices") or ()]

    def _node_changed(self, name: str, old: Object | None, new: Object | None) -> None:
        if new and name != fleet.CONTROL:
            self._judge.hear_node(old, new)

    def _gpu_node_changed(self, name: str, *_: object) -> None:
        self._judge.hear_gpu_node(name, self._gpu_nodes.items)

    def _pod_changed(self, key: str, _: bool | None, running: bool | None) -> None:
        if running:
            self._judge.ran.add(key.partition("/")[2])
