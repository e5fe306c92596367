"""`gpusteward demo`: a tour of the main features on a temporary lab.

The docstring of each function in `_STEPS` is printed as that step's heading.
"""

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

from gpusteward.api.conditions import GPU_READY
from gpusteward.api.labels import APPLIED_MODE_LABEL, MODE_LABEL
from gpusteward.api.profile import CONTAINER, PASSTHROUGH
from gpusteward.api.vendor_settings import MIG_CONFIG_LABEL, PARTITION_CONFIG_LABEL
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
class _Demo:
    """The lab, and the console that a step prints to."""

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


def _show_gpus(demo: _Demo) -> None:
    """Every GPU has been found and proven, and only then offered"""
    demo.show_status()


def _run_pods(demo: _Demo) -> None:
    """A pod asks for one GPU of each vendor"""
    resources = {node.name: next(iter(node.allocatable)) for node in demo.summaries()}
    for node, resource in resources.items():
        _create_pod(demo.lab, f"on-{node}", VECTORADD, resource)
    rows, printed = [], []
    for node, resource in resources.items():
        ended = _await_success(demo.lab, f"on-{node}")
        printed.append(text(f"on-{node}: {_output(demo.lab, ended).splitlines()[0]}", "dim"))
        node_name = ended["spec"]["nodeName"]
        rows.append((f"on-{node}", f"{resource}: 1", node_name, text("Succeeded", GOOD)))
    demo.console.print(table(("POD", "ASKED FOR", "NODE", "RESULT"), rows), "", *printed, sep="\n")


def _switch_to_vms(demo: _Demo) -> None:
    """One label turns the AMD node over to VMs, and a VM's pod is given a GPU"""
    _switch_mode(demo, "amd", PASSTHROUGH)
    printed = _run_pod(demo.lab, "vm", VM, "amd.com/gpu_pf").strip()
    demo.console.print("", text(f"vm: {printed}", "dim"), sep="\n")


def _switch_back(demo: _Demo) -> None:
    """The same label brings it back"""
    _switch_mode(demo, "amd", CONTAINER)


def _partition_amd(demo: _Demo) -> None:
    """AMD's own label halves every MI300X, and the counts and labels follow by themselves"""
    request = f"{PARTITION_CONFIG_LABEL}=dpx-nps1"
    _relabel(demo, "amd", request, {f"{PARTITION_CONFIG_LABEL}-state": "success"})


def _apply_mig(demo: _Demo) -> None:
    """NVIDIA's own label cuts every H100 into MIG instances, and a pod computes on one"""
    request = f"{MIG_CONFIG_LABEL}=all-balanced"
    _relabel(demo, "nvidia", request, {f"{MIG_CONFIG_LABEL}.state": "success"})
    printed = _run_pod(demo.lab, "on-a-slice", VECTORADD, "nvidia.com/mig-2g.20gb").splitlines()[0]
    demo.console.print("", text(f"on-a-slice: {printed}", "dim"), sep="\n")


def _switch_mode(demo: _Demo, node: str, mode: str) -> None:
    _relabel(demo, node, f"{MODE_LABEL}={mode}", {APPLIED_MODE_LABEL: mode})


def _relabel(demo: _Demo, node: str, request: str, until: dict[str, str]) -> None:
    """Set a label, wait until the node has the labels in `until`, and show the status."""
    arguments = ("label", "node", node, request, "--overwrite")
    demo.console.print(text(f"$ kubectl {' '.join(arguments)}", "dim"))
    demo.lab.kubectl(*arguments)

    def unfinished() -> str | None:
        manifest = json.loads(demo.lab.kubectl("get", "node", node, "--output=json"))
        reached = until.items() <= manifest["metadata"]["labels"].items()
        return None if reached else f"node {node} has not reached {request}"

    wait(unfinished, 120)
    demo.show_status()


def _convert(demo: _Demo) -> None:
    """The settings of Intel's own operator are converted, and ten pods can share its GPU"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plugin.yaml").write_text(_INTEL_PLUGIN)
        demo.console.print(text("$ gpusteward convert plugin.yaml", "dim"))
        command = (sys.executable, "-m", "gpusteward", "convert", "plugin.yaml")
        converted = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    demo.console.print(*map(text, (converted.stdout + converted.stderr).splitlines()), "", sep="\n")
    # Helm owns the lab's policy, so the converted one is added to it.
    demo.lab.kubectl("apply", "--server-side", "--filename=-", input=converted.stdout)

    def unfinished() -> str | None:
        nodes = demo.summaries()
        shared = any(10 in node.allocatable.values() for node in nodes)
        return (
            None if shared and not any(node.problems for node in nodes) else "the GPU is not shared"
        )

    wait(unfinished, 120)
    demo.show_status()


def _repair(demo: _Demo) -> None:
    """A device node vanishes, which nvidia-smi would not notice. It is repaired with no person"""
    demo.console.print(text("$ gpusteward lab fault nvidia uvm-missing", "dim"))
    asyncio.run(_follow_repair(demo, "nvidia", "uvm-missing"))
    printed = _run_pod(demo.lab, "afterwards", VECTORADD, "nvidia.com/gpu").splitlines()[-1]
    demo.console.print("", text(f"afterwards: {printed}", "dim"), sep="\n")


async def _follow_repair(demo: _Demo, node: str, fault: str) -> None:
    """Set a fault, and show GPUReady and the repair's events. Polling would miss most."""
    changed = asyncio.Event()
    unseen = {"GPUFault", "GPURepair", "GPURepaired"}

    def show(line: str, style: str) -> None:
        demo.console.print(text(line, style), soft_wrap=not demo.console.record)
        changed.set()

    def on_node(name: str, old: Any, new: Any) -> None:
        if name == node and old and new:
            before, after = (condition(version, GPU_READY) for version in (old, new))
            if after["status"] != before["status"]:
                style = GOOD if after["status"] == "True" else BAD
                show(f"{GPU_READY}={after['status']}: {after['message']}", style)

    def on_event(_: str, old: Any, new: Any) -> None:
        if new and new["involvedObject"]["name"] == node and new["reason"] in unseen:
            unseen.remove(new["reason"])
            show(f"event {new['reason']}: {new['message']}", "dim")

    async with Api.connect(demo.lab.kubeconfig) as api:
        nodes = Informer(api, "/api/v1/nodes", msgspec.json.decode, on_node)
        events = Informer(api, "/api/v1/events", msgspec.json.decode, on_event)
        watches = asyncio.gather(nodes.run(), events.run())
        try:
            async with asyncio.timeout(120):
                await nodes.synced.wait()
                demo.lab.hardware(node).fault(fault)
                while unseen or condition(nodes.items[node], GPU_READY)["status"] != "True":
                    changed.clear()
                    await changed.wait()
        except TimeoutError:
            raise LabError(f"node {node} has not been repaired after {fault}") from None
        finally:
            watches.cancel()
            await asyncio.gather(watches, return_exceptions=True)


def _break_a_gpu(demo: _Demo) -> None:
    """One H100 falls off the bus. It is withdrawn, and the other three serve on"""
    demo.lab.hardware("nvidia").fault("off-bus", 3)

    def unsettled() -> str | None:
        [node] = (summary for summary in demo.summaries() if summary.name == "nvidia")
        if (node.usable, node.allocatable.get("nvidia.com/mig-3g.40gb")) != (3, 3):
            return "the lost GPU is still allocatable"
        # The GPU is withdrawn at once, and only then is the driver asked about the others.
        return None if node.state == "success" else f"the node is {node.state}"

    wait(unsettled, 60)
    demo.show_status()


_STEPS: tuple[Callable[[_Demo], None], ...] = (
    _show_gpus,
    _run_pods,
    _repair,
    _switch_to_vms,
    _switch_back,
    _partition_amd,
    _apply_mig,
    _convert,
    _break_a_gpu,
)


def run(light: bool, recorders: Mapping[str, Console] | None = None) -> int:
    """Run every step. `recorders` has the consoles of steps to print elsewhere, by step name."""
    console, started = output.console(), time.monotonic()
    with _temporary_lab(light, console) as lab:
        for number, step in enumerate(_STEPS, 1):
            demo = _Demo(lab, (recorders or {}).get(step.__name__.lstrip("_"), console))
            demo.console.print("", text(f"{number}. {step.__doc__}.", "bold"), "", sep="\n")
            step(demo)
    kind = "light nodes (a stand-in kubelet)" if lab.light else "real kubelets"
    took = f"{time.monotonic() - started:.0f} s"
    console.print(text(f"Done in {took}, with {kind} and simulated GPUs.", GOOD))
    console.print(text(f"To keep a cluster and look around: {sys.argv[0]} lab up"))
    return 0


@contextlib.contextmanager
def _temporary_lab(light: bool, console: Console) -> Iterator[Lab]:
    """Yield a lab in a new folder, beside any that is up. If it fails to start, its logs stay."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="gpusteward-demo-"))
    nodes = [parse_node(spec) for spec in _NODES]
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
    """Run a pod with one device to its end, and return what it printed."""
    _create_pod(lab, name, image, resource)
    return _output(lab, _await_success(lab, name))


def _create_pod(lab: Lab, name: str, image: str, resource: str) -> None:
    lab.kubectl("create", "--filename=-", input=json.dumps(pod(name, image, {resource: 1})))


def _await_success(lab: Lab, name: str) -> dict[str, Any]:
    """Wait until a pod has succeeded, and return the pod."""
    manifest: dict[str, Any] = {}

    def unfinished() -> str | None:
        manifest.update(json.loads(lab.kubectl("get", "pod", name, "--output=json")))
        phase = manifest["status"]["phase"]
        if phase == "Failed":
            cause = manifest["status"].get("message") or _output(lab, manifest)
            raise LabError(f"pod {name} failed: {cause}")
        return None if phase == "Succeeded" else f"pod {name} is {phase}"

    wait(unfinished, 120)
    return manifest


def _output(lab: Lab, ended: dict[str, Any]) -> str:
    if lab.light:  # a stand-in kubelet serves no logs
        return str(ended["status"]["containerStatuses"][0]["state"]["terminated"]["message"])
    return lab.kubectl("logs", ended["metadata"]["name"])
