"""What the benchmarks share: a lab, a view of its objects, and a controller outside of it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gpusteward.kube.api import MERGE, Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, GPU_PROFILE, NODE
from gpusteward_lab import linux, mutants
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab

Object = dict[str, Any]

IN_NAMESPACE = f"--namespace={NAMESPACE}"
_CONTROLLER = "deployment/gpusteward-controller"

progress = partial(print, file=sys.stderr, flush=True)


@contextlib.contextmanager
def temporary_lab(*nodes: str, light: bool = False, values: Sequence[str] = ()) -> Iterator[Lab]:
    """Yield a lab with these nodes. Without `light`, fail unless they can be full nodes."""
    with tempfile.TemporaryDirectory(prefix="gpusteward-") as home:
        specs = [parse_node(node) for node in nodes]
        values = ["policy.validation.interval=5m", *values]  # the product's default
        lab = Lab.up(Path(home), specs, light=light, helm_values=values, tied=True)
        try:
            if lab.light and not light:
                raise LabError(f"this benchmark needs full nodes, but {lab.why_light}")
            yield lab
        finally:
            lab.down()


def put_profiles(lab: Lab, rules: Mapping[str, Object]) -> None:
    """Apply a profile of one rule under each name."""
    for name, rule in rules.items():
        profile = {**GPU_PROFILE.header, "metadata": {"name": name}, "spec": {"gpus": [rule]}}
        lab.kubectl("apply", "--filename=-", input=json.dumps(profile))


class ClusterView:
    """Watches Nodes and GPUNodes, and waits for conditions on them."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._changed = asyncio.Event()
        self.informers: list[Informer[Object]] = []
        self.nodes, self.gpu_nodes = self.follow(NODE.path()), self.follow(GPU_NODE.path())

    def follow(self, path: str) -> Informer[Object]:
        informer = Informer(self.api, path, msgspec.json.decode, lambda *_: self._changed.set())
        self.informers.append(informer)
        return informer

    async def until(self, condition: Callable[[], object], timeout: float = 120) -> None:
        async with asyncio.timeout(timeout):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def patch_metadata(self, node: str, **metadata: Mapping[str, str]) -> None:
        await self.api.send("PATCH", NODE.path(node), {"metadata": metadata}, MERGE)

    def offered(self, node: str) -> int:
        """Count a Node's allocatable devices, of all extended resources."""
        counts = self.nodes.items[node]["status"]["allocatable"]
        return sum(int(count) for name, count in counts.items() if "/" in name)


@contextlib.asynccontextmanager
async def cluster_view(lab: Lab, *extra_paths: str) -> AsyncIterator[ClusterView]:
    """Yield a synced view, which also watches the collections at `extra_paths`."""
    async with Api.connect(lab.kubeconfig) as api, asyncio.TaskGroup() as group:
        view = ClusterView(api)
        for path in extra_paths:
            view.follow(path)
        watches = [group.create_task(informer.run()) for informer in view.informers]
        for informer in view.informers:
            await informer.synced.wait()
        yield view
        for watch in watches:
            watch.cancel()


def stop_controller(lab: Lab) -> None:
    lab.kubectl("scale", _CONTROLLER, IN_NAMESPACE, "--replicas=0")
    lab.kubectl("delete", "pods", IN_NAMESPACE, "--selector=app.kubernetes.io/component=controller")


@contextlib.contextmanager
def local_controller(lab: Lab, *mutations: str) -> Iterator[int]:
    """Run the controller as a child, with its pod's arguments and account. Yield its pid."""
    deployment = json.loads(lab.kubectl("get", _CONTROLLER, IN_NAMESPACE, "--output=json"))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    with tempfile.TemporaryDirectory() as name, open(lab.logs / "controller.log", "a") as log:
        folder = Path(name)
        lab.sign_in(folder / "kubeconfig", "gpusteward-controller", IN_NAMESPACE)
        flags = [f"--kubeconfig={folder}/kubeconfig", "--health-address=127.0.0.1:0"]
        env = {"PYTHONPATH": str(mutants.write(folder, mutations))} if mutations else {}
        argv = [sys.executable, "-Pm", "gpusteward", *container["args"], *flags]
        with subprocess.Popen(argv, env=os.environ | env, stderr=log) as process:
            try:
                yield process.pid
            finally:
                process.terminate()


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process, and of those of its children that have ended."""
    seconds = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid makes it
    return seconds + sum(map(int, linux.stat(pid)[13:15])) / os.sysconf("SC_CLK_TCK")


def mebibytes(pid: int, file: str, field: str) -> float:
    """Sum a field of a file in /proc/PID, and convert it from KiB."""
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
