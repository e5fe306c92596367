"""The toy vendor's hardware code, which the agent runs on each node."""

import asyncio
from collections.abc import Sequence

from gpusteward.api.node import Depth
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.host.tasks import Native
from gpusteward.vendors.check_result import CheckResult, proven, refused
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)


class Toy(Driver):
    """Finds the toy GPUs in sysfs, and probes each by opening its render node."""

    name = "toy"
    pci_id = 0x70F0
    pci_classes = (pci.THREE_D,)
    drivers = ("toygpu",)
    deepest: Depth = "driver"
    whole_gpu_resource = "toy.example/gpu"

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        # When the module is reloaded, the agent discovers and probes the GPUs again.
        return PollResult(driver=module_load(context.host, "toygpu"))

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        gpus = [
            await asyncio.to_thread(self._read_gpu, context.host, function)
            for function in working(self, functions)
        ]
        return Discovery(tuple(gpus), labels={"toy.example/gpu.count": str(len(gpus))})

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, depth: Depth
    ) -> CheckResult:
        return await host.run(open_node, edits.nodes[-1].path, edits.view(), TASK_TIMEOUT)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return "Toy One"

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, "toy.example/vm-gpu"

    def _read_gpu(self, host: Host, function: pci.Function) -> DiscoveredGpu:
        edits = ContainerEdits(nodes=drm_nodes(host, function.path))
        device = Device(function.address, self.whole_gpu_resource, edits)
        return DiscoveredGpu(function, model=self.model_name(host, function), devices=(device,))


def open_node(native: Native, path: str) -> CheckResult:
    """Open a device node. This is a task: it runs in a child process that sees what a pod would."""
    try:
        with native.open(path):
            return proven("driver", f"{path} opens")
    except OSError as error:
        return refused(path, error)
