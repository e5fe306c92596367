"""One GPU while it is being changed. No other is opened, so none is kept busy or can hang it."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpusteward.api.mig import MigProfile
from gpusteward.host import pci
from gpusteward.host.base import HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.holders import holders
from gpusteward.host.native import Request, Result, Task, TaskError, View
from gpusteward.vendors.model import DEADLINE, Site
from gpusteward.vendors.nvidia import devfiles, driver, handover, kernel, nvml
from gpusteward.vendors.nvidia.mig import caps, devices
from gpusteward.vendors.nvidia.mig.query import MigReport


@dataclass(frozen=True)
class Handle:
    site: Site
    address: str

    @property
    def function(self) -> pci.Function:
        return pci.read_function(self.site.host, self.address)

    @property
    def minor(self) -> int:
        """A reset can change it."""
        minor = kernel.describe(self.site.host, self.address).minor
        if minor is None:
            raise HostError(f"the nvidia module does not hold {self.address}")
        return minor

    async def mode(self) -> MigReport:
        """Only the mode is sure to be in the answer."""
        return (await self._ask())[1]

    async def read(self) -> tuple[MigReport, tuple[MigProfile, ...]]:
        """Return the instances and the profiles of a GPU that is in MIG mode."""
        await devfiles.make_capabilities(self.site, self.minor)
        answer, report = await self._ask()
        if report.failure:
            raise HostError(f"NVML lists no MIG instances: {report.failure}")
        return report, devices.table_of(answer, self.function.device_id or 0)

    async def run(
        self, task: Task[Request, Result], request: Request, more_nodes: Mapping[str, str] = {}
    ) -> Result:
        view = await asyncio.to_thread(self._view, more_nodes)
        try:
            return await self.site.host.run(task, request, view, DEADLINE)
        except TaskError as error:
            raise HostError(f"NVML: {error}") from error

    async def smi(self, *words: str) -> str:
        return await driver.smi(self.site, self.address, *words)

    def users(self, capabilities: Iterable[str] | None = None) -> str:
        """Name the processes that have these capabilities open, or else the GPU itself."""
        host, found = self.site.host, driver.find_driver(self.site)
        nodes = [driver.gpu_node(found, character_majors(host), self.minor)]
        if capabilities is not None:
            nodes = list(caps.nodes(host, found, capabilities).values())
        return ", ".join(
            f"process {each.pid} ({each.name})" + (each.pod_uid and f" of pod {each.pod_uid}")
            for each in holders(host, [node.numbers for node in nodes if node.numbers])
            if each.name not in handover.YIELDING
        )

    async def _ask(self) -> tuple[nvml.NvmlGpu, MigReport]:
        report = await self.run(nvml.query, [self.address])
        answer = report.gpus.get(self.address, nvml.NvmlGpu())
        if problem := report.problem or answer.problem:
            raise HostError(problem.message)
        if answer.mig is None:
            raise HostError(f"{self.address} has no MIG mode")
        return answer, answer.mig

    def _view(self, more_nodes: Mapping[str, str]) -> View:
        host, found, minor = self.site.host, driver.find_driver(self.site), self.minor
        own = ("/dev/nvidiactl", f"/dev/nvidia{minor}")
        nodes = {path: found.dev_root + path for path in own} | caps.in_view(host, found, [minor])
        return View({**nodes, **more_nodes}, driver.shared_access(host, found).view().libraries)
