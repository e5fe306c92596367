import asyncio
import contextlib
import json

import pytest

from gpusteward.agent.dra import claims
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward.kubelet.proto.dra_pb2 import Claim
from gpusteward_lab.light.injection import container_view, mounted_files, with_cdi
from gpusteward_lab.light.plugin import PluginError


class DraBench:
    """A bench whose GPUs are for claims. The test plays the scheduler."""

    def __init__(self, node):
        self.node, self.api = node, node.api

    def __getattr__(self, name):
        return getattr(self.node, name)

    async def prepare(self, pod, *devices, claim=None, **options):
        """Start a pod, with a new claim for these devices if any are named."""
        claim = claim or pod
        if devices:
            self.api.allocate(claim, *devices, **options)
        await self.node.until(lambda: self.node.claims.driver)
        await self.node.kubelet.admit(pod, {})
        ref = Claim(namespace="default", name=claim, uid=claim)
        await self.node.claims.prepare(f"default/{pod}", {"gpu": ref}, {"main": [("gpu", "")]})

    async def is_refused_with(self, words, pod, *devices):
        """Have a pod's calls run out of time, until one gives this cause."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(claims, "PREPARE_TIMEOUT", 0.05)
            async with asyncio.timeout(20):
                while True:
                    with pytest.raises(PluginError) as refusal:
                        await self.prepare(pod, *devices)
                    if words in str(refusal.value):
                        return

    async def end(self, pod):
        await self.node.until(lambda: self.node.claims.driver)
        await self.node.claims.unprepare(f"default/{pod}")
        self.node.kubelet.release(pod)

    def view(self, pod):
        """Return what a runtime would give the pod's container now."""
        return container_view(self.node.machine, self._edits(pod), {}, self.node.options.state_dir)

    def files(self, pod):
        """Return the agent's files that would be mounted in the pod's container."""
        return mounted_files(self._edits(pod), self.node.options.state_dir)

    def _edits(self, pod):
        names = self.node.claims.cdi_devices(f"default/{pod}", "main")
        answer = ContainerAllocateResponse(cdi_devices=[{"name": name} for name in names])
        return with_cdi(answer, self.node.options.cdi_dir)

    def instances(self, gpu=0):
        return self.node.machine.gpus[gpu].instances

    def records(self):
        stored = json.loads((self.node.options.state_dir / "state.json").read_bytes())
        return set(stored["memory"].get("claims", {}))


@pytest.fixture
async def dra_bench(bench):
    """Return a function that starts a DraBench for some hardware and some rules."""
    tasks = []

    async def start(hardware, *rules, allocation="dra", **options):
        purpose = DesiredConfig(profile="p", rules=rules, default_allocation=allocation)
        options = {"runtime": "containerd://2.0.4", "purpose": purpose} | options
        node = await bench(hardware, **options)
        tasks.append(asyncio.create_task(node.claims.run()))
        await node.settled()
        return DraBench(node)

    yield start
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
