"""`gpusteward demo`: a short story on a lab of its own, which is gone when the story ends."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from gpusteward.api import names
from gpusteward.api.profile import CONTAINER, PASSTHROUGH
from gpusteward.cli import output
from gpusteward.cli.commands.status import read_summaries
from gpusteward.cli.output import BAD, GOOD, table, text
from gpusteward.cli.render.nodes import NodeSummary, render_nodes
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward_lab.cluster.polling import wait
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.workloads import VECTORADD, VM, pod

_NODES = ("nvidia=h100:4", "amd=mi300x:4", "intel=flex-170:1")
_INTEL_PLUGIN = """
apiVersion: deviceplugin.intel.com/v1
kind: GpuDevicePlugin
metadata: {name: shared}
spec: {sharedDevNum: 10, logLevel: 2}
"""


@dataclass(frozen=True)
class _Stage:
    lab: Lab
    console: Console

    def summaries(self) -> list[NodeSummary]:
        async def read() -> list[NodeSummary]:
            async with Api.connect(self.lab.kubeconfig) as api:
                return await read_summaries(api)

        return asyncio.run(read())

    def show_status(self) -> None:
        self.console.print(text("$ gpusteward status", "dim"))
        self.console.print(render_nodes(self.summaries(), each_gpu=False))


def _offer(stage: _Stage) -> None:
    """Every GPU has been found and proven, and only then offered"""
    stage.show_status()


def _run_pods(stage: _Stage) -> None:
    """A pod asks for one GPU of each vendor"""
    asked = {node.name: next(iter(node.allocatable)) for node in stage.summaries()}
    for node, resource in asked.items():
        _create_pod(stage.lab, f"on-{node}", VECTORADD, resource)
    rows, printed = [], []
    for node, resource in asked.items():
        ended = _await_success(stage.lab, f"on-{node}")
        printed.append(text(f"on-{node}: {_output(stage.lab, ended).splitlines()[0]}", "dim"))
        place = ended["spec"]["nodeName"]
        rows.append((f"on-{node}", f"{resource}: 1", place, text("Succeeded", GOOD)))
    stage.console.print(table(("POD", "ASKED FOR", "NODE", "RESULT"), rows), "", *printed, sep="\n")


def _switch_to_vms(stage: _Stage) -> None:
    """One label turns the AMD node over to VMs, and a VM's pod is given a GPU"""
    _switch(stage, "amd", PASSTHROUGH)
    printed = _run_pod(stage.lab, "vm", VM, "amd.com/gpu_pf").strip()
    stage.console.print("", text(f"vm: {printed}", "dim"), sep="\n")


def _switch_back(stage: _Stage) -> None:
    """The same label brings it back"""
    _switch(stage, "amd", CONTAINER)


def _partition(stage: _Stage) -> None:
    """AMD's own label halves every MI300X, and the counts and labels follow by themselves"""
    request = f"{names.PARTITION_CONFIG}=dpx-nps1"
    _relabel(stage, "amd", request, {f"{names.PARTITION_CONFIG}-state": "success"})


def _slice(stage: _Stage) -> None:
    """NVIDIA's own label cuts every H100 into MIG instances, and a pod computes on one"""
    request = f"{names.MIG_CONFIG}=all-balanced"
    _relabel(stage, "nvidia", request, {f"{names.MIG_CONFIG}.state": "success"})
    printed = _run_pod(stage.lab, "on-a-slice", VECTORADD, "nvidia.com/mig-2g.20gb").splitlines()[0]
    stage.console.print("", text(f"on-a-slice: {printed}", "dim"), sep="\n")


def _switch(stage: _Stage, node: str, mode: str) -> None:
    _relabel(stage, node, f"{names.MODE}={mode}", {names.APPLIED_MODE: mode})


def _relabel(stage: _Stage, node: str, request: str, until: dict[str, str]) -> None:
    words = ("label", "node", node, request, "--overwrite")
    stage.console.print(text(f"$ kubectl {' '.join(words)}", "dim"))
    stage.lab.kubectl(*words)

    def unfinished() -> str | None:
        found = json.loads(stage.lab.kubectl("get", "node", node, "--output=json"))
        reached = until.items() <= found["metadata"]["labels"].items()
        return None if reached else f"node {node} has not reached {request}"

    wait(unfinished, 120)
    stage.show_status()


def _convert(stage: _Stage) -> None:
    """The settings of Intel's own operator are converted, and ten pods can share its GPU"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plugin.yaml").write_text(_INTEL_PLUGIN)
        stage.console.print(text("$ gpusteward convert plugin.yaml", "dim"))
        command = (sys.executable, "-m", "gpusteward", "convert", "plugin.yaml")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    stage.console.print(*map(text, (done.stdout + done.stderr).splitlines()), "", sep="\n")
    # Helm owns the lab's policy, so the converted one is added to it.
    stage.lab.kubectl("apply", "--server-side", "--filename=-", input=done.stdout)

    def unfinished() -> str | None:
        nodes = stage.summaries()
        shared = any(10 in each.allocatable.values() for each in nodes)
        return None if shared and not any(e.problems for e in nodes) else "the GPU is not shared"

    wait(unfinished, 120)
    stage.show_status()


def _repair(stage: _Stage) -> None:
    """A device node vanishes, which nvidia-smi would not notice. It is repaired with no person"""
    stage.console.print(text("$ gpusteward lab fault nvidia uvm-missing", "dim"))
    asyncio.run(_follow_repair(stage, "nvidia", "uvm-missing"))
    printed = _run_pod(stage.lab, "afterwards", VECTORADD, "nvidia.com/gpu").splitlines()[-1]
    stage.console.print("", text(f"afterwards: {printed}", "dim"), sep="\n")


async def _follow_repair(stage: _Stage, node: str, fault: str) -> None:
    """Set a fault, and show GPUReady and the first GPU's events. A poll would miss most of it."""
    changed = asyncio.Event()
    untold = {"GPUFault", "GPURepair", "GPURepaired"}

    def show(line: str, style: str) -> None:
        stage.console.print(text(line, style), soft_wrap=not stage.console.record)
        changed.set()

    def on_node(name: str, old: Any, new: Any) -> None:
        if name == node and old and new:
            was, now = (condition(each, names.GPU_READY) for each in (old, new))
            if now["status"] != was["status"]:
                style = GOOD if now["status"] == "True" else BAD
                show(f"{names.GPU_READY}={now['status']}: {now['message']}", style)

    def on_event(_: str, old: Any, new: Any) -> None:
        if new and new["involvedObject"]["name"] == node and new["reason"] in untold:
            untold.remove(new["reason"])
            show(f"event {new['reason']}: {new['message']}", "dim")

    async with Api.connect(stage.lab.kubeconfig) as api:
        nodes = Informer(api, "/api/v1/nodes", msgspec.json.decode, on_node)
        events = Informer(api, "/api/v1/events", msgspec.json.decode, on_event)
        watches = asyncio.gather(nodes.run(), events.run())
        try:
            async with asyncio.timeout(120):
                await nodes.synced.wait()
                stage.lab.hardware(node).fault(fault)
                while untold or condition(nodes.items[node], names.GPU_READY)["status"] != "True":
                    changed.clear()
                    await changed.wait()
        except TimeoutError:
            raise LabError(f"node {node} has not been repaired after {fault}") from None
        finally:
            watches.cancel()
            await asyncio.gather(watches, return_exceptions=True)


def _break_a_gpu(stage: _Stage) -> None:
    """One H100 falls off the bus. It is withdrawn, and the other three serve on"""
    stage.lab.hardware("nvidia").fault("off-bus", 3)

    def unsettled() -> str | None:
        [node] = (each for each in stage.summaries() if each.name == "nvidia")
        if (node.usable, node.allocatable.get("nvidia.com/mig-3g.40gb")) != (3, 3):
            return "the lost GPU is still allocatable"
        # The GPU is withdrawn at once, and only then is the driver asked about the others.
        return None if node.state == "success" else f"the node is {node.state}"

    wait(unsettled, 60)
    stage.show_status()


_SCENES: tuple[Callable[[_Stage], None], ...] = (
    _offer,
    _run_pods,
    _repair,
    _switch_to_vms,
    _switch_back,
    _partition,
    _slice,
    _convert,
    _break_a_gpu,
)


def run(light: bool, recorders: Mapping[str, Console] | None = None) -> int:
    """`recorders` has, by their names, the scenes that are to be printed elsewhere."""
    console, started = output.console(), time.monotonic()
    with _own_lab(light, console) as lab:
        for number, scene in enumerate(_SCENES, 1):
            stage = _Stage(lab, (recorders or {}).get(scene.__name__.lstrip("_"), console))
            stage.console.print("", text(f"{number}. {scene.__doc__}.", "bold"), "", sep="\n")
            scene(stage)
    kind = "light nodes (a stand-in kubelet)" if lab.light else "real kubelets"
    took = f"{time.monotonic() - started:.0f} s"
    console.print(text(f"Done in {took}, with {kind} and simulated GPUs.", GOOD))
    console.print(text(f"To keep a cluster and look around: {sys.argv[0]} lab up"))
    return 0


@contextlib.contextmanager
def _own_lab(light: bool, console: Console) -> Iterator[Lab]:
    """A lab that is up already is left alone. If this one fails to start, its logs stay."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="gpusteward-demo-"))
    nodes = [parse_node(each) for each in _NODES]
    try:
        lab = Lab.up(
            home, nodes, light=light, tied=True, report=lambda line: console.print(text(line))
        )
        try:
            yield lab
        finally:
            console.print("\nRemoving the cluster")
            lab.down()
    finally:
        with contextlib.suppress(OSError):
            home.rmdir()


def _run_pod(lab: Lab, name: str, image: str, resource: str) -> str:
    """Return what it printed."""
    _create_pod(lab, name, image, resource)
    return _output(lab, _await_success(lab, name))


def _create_pod(lab: Lab, name: str, image: str, resource: str) -> None:
    lab.kubectl("create", "--filename=-", input=json.dumps(pod(name, image, {resource: 1})))


def _await_success(lab: Lab, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def unfinished() -> str | None:
        found.update(json.loads(lab.kubectl("get", "pod", name, "--output=json")))
        phase = found["status"]["phase"]
        if phase == "Failed":
            cause = found["status"].get("message") or _output(lab, found)
            raise LabError(f"pod {name} failed: {cause}")
        return None if phase == "Succeeded" else f"pod {name} is {phase}"

    wait(unfinished, 120)
    return found


def _output(lab: Lab, ended: dict[str, Any]) -> str:
    if lab.light:  # a stand-in kubelet serves no logs
        return str(ended["status"]["containerStatuses"][0]["state"]["terminated"]["message"])
    return lab.kubectl("logs", ended["metadata"]["name"])
