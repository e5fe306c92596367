"""Starts a schedule's fleet and plays the schedule, with the means to act on and observe nodes."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import RESOURCE_SLICE, Kind
from gpusteward.kubelet.podresources import PodResources
from gpusteward_lab import operands
from gpusteward_lab.errors import InvariantError, LabError
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.soak import fleet
from gpusteward_lab.soak.fleet import NodeKind, Object
from gpusteward_lab.soak.injector import Injector
from gpusteward_lab.soak.samples import Sample, same_setup
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.cache import Report

Result = TypeVar("Result", covariant=True)
OnChange = Callable[[str, Object | None, Object | None], None]

_CHART_VALUES = (
    rf"controller.nodeSelector.kubernetes\.io/hostname={fleet.CONTROL}",
    f"policy.operands.{operands.DRIVER}.enabled=true",
    "policy.validation.interval=1h",  # No probe is due by the clock, so only a step brings a proof.
)


class Schedule(NamedTuple, Generic[Result]):
    """A fleet, and what to do to it."""

    nodes: Mapping[str, NodeKind]
    manifests: Sequence[Object]  # applied before the nodes join
    play: Callable[["Runner"], Awaitable[Result]]
    chart_values: Sequence[str] = ()


@contextlib.contextmanager
def start_lab(
    home: Path, schedule: Schedule[object], *, light: bool, values: Sequence[str] = ()
) -> Iterator[Lab]:
    """Yield a lab that has only the controller's node so far."""
    values = [*_CHART_VALUES, *schedule.chart_values, *values]
    control = parse_node(f"{fleet.CONTROL}=none")
    lab = Lab.up(home, [control], light=light, helm_values=values, tied=True)
    try:
        yield lab
    finally:
        lab.down()


def run(lab: Lab, schedule: Schedule[Result], report: Report) -> Result:
    """Add the schedule's nodes to the lab and play it. The first failure raises InvariantError."""
    lab.kubectl("apply", "--filename=-", input="".join(map(json.dumps, schedule.manifests)))
    for name, kind in schedule.nodes.items():
        lab.add_node(
            parse_node(f"{name}={kind.hardware}"),
            labels=kind.initial_labels | fleet.FOREIGN_LABELS,
            taints=[f"{fleet.FOREIGN_TAINT}:PreferNoSchedule"],
        )
    logging.getLogger("gpusteward.kube").setLevel(logging.ERROR)  # Outages cut our watches too.
    runner = Runner(lab, report)
    try:
        return asyncio.run(runner.play(schedule))
    except* (LabError, ApiError, TimeoutError) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        parts = runner.position, str(error) or "a step could not be made"
        raise InvariantError(": ".join(filter(None, parts))) from error


class Runner:
    """What a schedule plays on: an injector, watches of the API server, and samples of nodes."""

    def __init__(self, lab: Lab, report: Report) -> None:
        self.lab, self.report = lab, report
        self.position = ""  # where in its schedule the run is, for the message of a failure
        self._api = Api.connect(lab.kubeconfig)
        self.injector = Injector(lab, self._api)
        self._tasks = asyncio.TaskGroup()
        self._watches: list[asyncio.Task[None]] = []
        self._slices: Informer[Object] | None = None

    async def play(self, schedule: Schedule[Result]) -> Result:
        threads = max(16, 2 * len(schedule.nodes))  # Calls to the simulators block.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
        async with self._api, self._tasks:
            self._slices = self.watch(RESOURCE_SLICE) if pins.has_dra() else None
            result = await schedule.play(self)
            for watch in self._watches:
                watch.cancel()
        return result

    def watch(self, kind: Kind, on_change: OnChange = lambda *_: None) -> Informer[Object]:
        """Follow a kind until the run ends. An exception of `on_change` fails the run."""
        informer = Informer(self._api, kind.path(), msgspec.json.decode, on_change)
        self._watches.append(self._tasks.create_task(informer.run()))
        return informer

    async def sample(self, node: str) -> Sample | None:
        """Read a node's hardware and kubelet. Return None if it is down, or changes meanwhile."""
        read_hardware = self.lab.hardware(node).ground_truth
        with contextlib.suppress(OSError):
            before = await asyncio.to_thread(read_hardware)
            if folder := self.lab.kubelet_folder(node):
                with contextlib.closing(PodResources(folder / "pod-resources")) as kubelet:
                    view = await kubelet.read()
                after = await asyncio.to_thread(read_hardware)
                if not view.error and same_setup(before, after):
                    return Sample(time.monotonic(), after, view, self._slice_devices(node))
        return None

    def _slice_devices(self, node: str) -> list[str]:
        return [
            device["name"]
            for resource_slice in (self._slices.items.values() if self._slices else ())
            if resource_slice["spec"].get("nodeName") == node
            for device in resource_slice["spec"].get("devices") or ()
        ]


async def poll(unmet: Callable[[], Awaitable[str]], timeout: float, interval: float) -> None:
    """Call `unmet` until it returns "". After the timeout, raise what it returns."""
    deadline = time.monotonic() + timeout
    while True:
        overdue = time.monotonic() > deadline
        if not (message := await unmet()):
            return
        if overdue:
            raise InvariantError(message)
        await asyncio.sleep(interval)
