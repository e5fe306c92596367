"""Thousands of Nodes with scripted agents, copied from one real agent on a light node."""

import asyncio
import contextlib
import copy
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from benchmarks.harness import IN_NAMESPACE, Object, stop_controller, temporary_lab
from gpusteward.api.labels import COMPONENT_LABEL
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.kinds import GPU_NODE, NODE, POD
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab

WORKERS = 8  # as the controller has
_NODE_BYTES = 12_000


@dataclass(frozen=True)
class FakeFleet:
    """The names of the fake nodes, and the real Node, agent pod and status that they copy."""

    lab: Lab
    names: list[str]
    node: Object
    pod: Object
    status: Object

    async def register(self, api: Api, name: str) -> None:
        """Create a Node, as its kubelet would."""
        node = copy.deepcopy(self.node)
        node["metadata"]["name"] = node["metadata"]["labels"]["kubernetes.io/hostname"] = name
        await api.send("POST", NODE.path(), node)

    async def start_agent(self, api: Api, name: str) -> None:
        """Create a node's agent pod as running, and report the node's status."""
        metadata = {"name": f"agent-{name}", "labels": self.pod["metadata"]["labels"]}
        pod = {**POD.header, "metadata": metadata, "spec": self.pod["spec"] | {"nodeName": name}}
        await api.send("POST", POD.path(namespace=NAMESPACE), pod)
        path = POD.path(metadata["name"], NAMESPACE, "status")
        await api.send("PATCH", path, {"status": self.pod["status"]}, MERGE)
        await self.report_status(api, name)

    async def report_status(self, api: Api, name: str) -> None:
        """Report that the latest spec is met, with the `offering` that a rollout reads."""
        text = json.dumps(self.status)
        for gpu in self.status["gpus"]:  # No two nodes have the same GPUs.
            text = text.replace(
                gpu["uuid"], f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, name + gpu['uuid'])}"
            )
        while True:
            gpu_node = msgspec.json.decode(await api.get(GPU_NODE.path(name)))
            status = json.loads(text) | {"observedGeneration": gpu_node["metadata"]["generation"]}
            try:
                path = GPU_NODE.path(name, subresource="status")
                await api.send("PUT", path, gpu_node | {"status": status})
                return
            except ApiError as error:
                if not error.raced:
                    raise


@contextlib.contextmanager
def fake_fleet(size: int) -> Iterator[FakeFleet]:
    """Yield a fleet that is not registered yet, on a bare API server with the chart installed."""
    with temporary_lab("real=h100:8", light=True) as lab:

        def get(*arguments: str) -> Object:
            return dict(json.loads(lab.kubectl("get", *arguments, "--output=json")))

        [pod] = get("pods", IN_NAMESPACE, f"--selector={COMPONENT_LABEL}=agent")["items"]
        node, status = _busy_node(get("node", "real")), get("gpunode", "real")["status"]
        if not status.get("offering", {}).get("gpus"):
            raise LabError("the real agent offers no GPU, so no copy of it could pass as a canary")
        stop_controller(lab)
        lab.stop_kubernetes_controllers()
        lab.remove_node("real")
        lab.kubectl("delete", "gpunode", "real")
        yield FakeFleet(lab, [f"node-{n}" for n in range(size)], node, pod, status)


def _busy_node(real: Object) -> Object:
    """Return a Node without gpusteward's marks, and with the labels and images of a busy one."""
    labels = {
        key: value for key, value in real["metadata"]["labels"].items() if "kubernetes.io/" in key
    }
    labels |= {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{n}": "true" for n in range(50)}
    status = real["status"] | {"images": []}
    status["conditions"] = [
        condition for condition in status["conditions"] if not condition["type"].startswith("GPU")
    ]
    node = {**NODE.header, "metadata": {"labels": labels}, "status": status}
    while len(json.dumps(node)) < _NODE_BYTES:
        name = f"registry.example.com/team/image-{len(status['images'])}"
        tags = [f"{name}@sha256:{uuid.uuid4().hex * 2}", f"{name}:v1"]
        status["images"].append({"names": tags, "sizeBytes": 10**9})
    return node


async def for_each(names: Iterable[str], work: Callable[[str], Awaitable[object]]) -> None:
    """Call `work` for every name, a few names at a time."""
    remaining = iter(names)

    async def worker() -> None:
        for name in remaining:
            await work(name)

    await asyncio.gather(*(worker() for _ in range(WORKERS)))
