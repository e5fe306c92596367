"""One GPU while it is being changed. No other is opened, so none is kept busy or can hang it."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpusteward.api.mig import MigProfile
from gpusteward.host import pci
from gpusteward.host.base import HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.holders import Process, holders
from gpusteward.host.native import Request, Result, Task, TaskError, View
from gpusteward.vendors.nvidia import device_nodes, handover, nvml, procfs, smi, userspace
from gpusteward.vendors.nvidia.mig import caps, discovery
from gpusteward.vendors.nvidia.mig.query import MigReport
from gpusteward.vendors.types import TASK_TIMEOUT, HostContext

_AMPERE = 8  # its compute capability


@dataclass(frozen=True)
class Handle:
    context: HostContext
    address: str

    @property
    def function(self) -> pci.Function:
        return pci.read_function(self.context.host, self.address)

    @property
    def minor(self) -> int:
        """A reset can change it."""
        minor = procfs.describe(self.context.host, self.address).minor
        if minor is None:
            raise HostError(f"the nvidia module does not hold {self.address}")
        return minor

    async def mode(self) -> MigReport:
        """Only the mode is sure to be in the answer."""
        return (await self._ask())[1]

    async def keeps_mode(self) -> bool:
        """Whether a pending mode outlasts a reboot. Only Ampere stores it on the board."""
        capability = (await self._ask())[0].capability
        return capability is not None and capability[0] == _AMPERE

    async def read(self) -> tuple[MigReport, tuple[MigProfile, ...]]:
        """Return the instances and the profiles of a GPU that is in MIG mode."""
        await device_nodes.make_capabilities(self.context, self.minor)
        answer, report = await self._ask()
        if report.failure:
            raise HostError(f"NVML lists no MIG instances: {report.failure}")
        return report, discovery.table_of(answer, self.function.device_id or 0)

    async def run(
        self, task: Task[Request, Result], request: Request, more_nodes: Mapping[str, str] = {}
    ) -> Result:
        view = await asyncio.to_thread(self._view, more_nodes)
        try:
            return await self.context.host.run(task, request, view, TASK_TIMEOUT)
        except TaskError as error:
            raise HostError(f"NVML: {error}") from error

    async def change(self, *words: str) -> str:
        return await smi.change(self.context, self.address, *words)

    def users(self, capabilities: Iterable[str] | None = None) -> str:
        """Name the processes that have these capabilities open, or else the GPU itself.

        The driver's own daemons are left out.
        """
        return ", ".join(
            f"process {user.pid} ({user.name})" + (user.pod_uid and f" of pod {user.pod_uid}")
            for user in self._holders(capabilities)
            if user.name not in handover.YIELDING
        )

    def other_users(self) -> str:
        """Say what may keep a GPU in use that has no `users`."""
        daemons = " or ".join(sorted({process.name for process in self._holders(None)}))
        return "a kernel module such as nvidia_drm" + (daemons and f", or the driver's {daemons}")

    def _holders(self, capabilities: Iterable[str] | None) -> list[Process]:
        host, found = self.context.host, userspace.find_driver(self.context)
        nodes = [userspace.gpu_node(found, character_majors(host), self.minor)]
        if capabilities is not None:
            nodes = list(caps.nodes(host, found, capabilities).values())
        return holders(host, [node.numbers for node in nodes if node.numbers])

    async def _ask(self) -> tuple[nvml.NvmlGpu, MigReport]:
        report = await self.run(nvml.query, [self.address])
        answer = report.gpus.get(self.address, nvml.NvmlGpu())
        if problem := report.problem or answer.problem:
            raise HostError(problem.message)
        if answer.mig is None:
            raise HostError(f"{self.address} has no MIG mode")
        return answer, answer.mig

    def _view(self, more_nodes: Mapping[str, str]) -> View:
        host, found, minor = self.context.host, userspace.find_driver(self.context), self.minor
        own = ("/dev/nvidiactl", f"/dev/nvidia{minor}")
        nodes = {path: found.dev_root + path for path in own} | caps.in_view(host, found, [minor])
        return View({**nodes, **more_nodes}, userspace.shared_access(host, found).view().libraries)
