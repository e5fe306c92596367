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
from gpusteward.api import names
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.kinds import GPU_NODE, NODE, POD
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab

WORKERS = 8  # as the controller has
_NODE_BYTES = 12_000


@dataclass(frozen=True)
class FakeFleet:
    lab: Lab
    names: list[str]
    node: Object
    pod: Object
    report: Object

    async def register(self, api: Api, name: str) -> None:
        node = copy.deepcopy(self.node)
        node["metadata"]["name"] = node["metadata"]["labels"]["kubernetes.io/hostname"] = name
        await api.send("POST", NODE.path(), node)

    async def start_agent(self, api: Api, name: str) -> None:
        metadata = {"name": f"agent-{name}", "labels": self.pod["metadata"]["labels"]}
        pod = {**POD.header, "metadata": metadata, "spec": self.pod["spec"] | {"nodeName": name}}
        await api.send("POST", POD.path(namespace=NAMESPACE), pod)
        path = POD.path(metadata["name"], NAMESPACE, "status")
        await api.send("PATCH", path, {"status": self.pod["status"]}, MERGE)
        await self.answer(api, name)

    async def answer(self, api: Api, name: str) -> None:
        """Report that the latest request is met, with the `offering` that a rollout judges by."""
        text = json.dumps(self.report)
        for gpu in self.report["gpus"]:  # No two nodes have the same GPUs.
            text = text.replace(
                gpu["uuid"], f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, name + gpu['uuid'])}"
            )
        while True:
            found = msgspec.json.decode(await api.get(GPU_NODE.path(name)))
            status = json.loads(text) | {"observedGeneration": found["metadata"]["generation"]}
            try:
                path = GPU_NODE.path(name, subresource="status")
                await api.send("PUT", path, found | {"status": status})
                return
            except ApiError as error:
                if not error.raced:
                    raise


@contextlib.contextmanager
def fake_fleet(size: int) -> Iterator[FakeFleet]:
    """Yield a bare API server with the chart installed, and the makings of its fleet."""
    with temporary_lab("real=h100:8", light=True) as lab:

        def get(*words: str) -> Object:
            return dict(json.loads(lab.kubectl("get", *words, "--output=json")))

        [pod] = get("pods", IN_NAMESPACE, f"--selector={names.COMPONENT}=agent")["items"]
        node, report = _padded(get("node", "real")), get("gpunode", "real")["status"]
        if not report.get("offering", {}).get("gpus"):
            raise LabError("the real agent offers no GPU, so no copy of it could pass as a canary")
        stop_controller(lab)
        lab.stop_kubernetes_controllers()
        lab.remove_node("real")
        lab.kubectl("delete", "gpunode", "real")
        yield FakeFleet(lab, [f"node-{n}" for n in range(size)], node, pod, report)


def _padded(real: Object) -> Object:
    """Return a Node that we have not seen yet, with the labels and images of a busy one."""
    labels = {key: v for key, v in real["metadata"]["labels"].items() if "kubernetes.io/" in key}
    labels |= {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{n}": "true" for n in range(50)}
    status = real["status"] | {"images": []}
    status["conditions"] = [e for e in status["conditions"] if not e["type"].startswith("GPU")]
    node = {**NODE.header, "metadata": {"labels": labels}, "status": status}
    while len(json.dumps(node)) < _NODE_BYTES:
        name = f"registry.example.com/team/image-{len(status['images'])}"
        tags = [f"{name}@sha256:{uuid.uuid4().hex * 2}", f"{name}:v1"]
        status["images"].append({"names": tags, "sizeBytes": 10**9})
    return node


async def for_each(names: Iterable[str], work: Callable[[str], Awaitable[object]]) -> None:
    left = iter(names)

    async def worker() -> None:
        for name in left:
            await work(name)

    await asyncio.gather(*(worker() for _ in range(WORKERS)))
