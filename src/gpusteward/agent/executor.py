"""Runs steps on the host, one after another, beside the loop."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

from gpusteward.agent.model import Gpu
from gpusteward.agent.observed import StepResult
from gpusteward.api.actions import Trait
from gpusteward.api.node import NodeSpec
from gpusteward.api.steps import Step
from gpusteward.clock import Clock
from gpusteward.host import pci, power, services, sriov, vfio
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.vendors.types import HostContext

log = logging.getLogger(__name__)

_STEP_TIMEOUT, _SLOW_STEP_TIMEOUT = 300.0, 1500.0


async def perform(context: HostContext, step: Step, gpus: Sequence[Gpu]) -> None:
    """Take one step. Raises HostError."""
    match step.action:
        case "StopServices":
            await services.stop(context.host, step.services)
        case "StartServices":
            await services.restore(context.host)
        case "Reboot":
            await power.reboot(context.host)
        case _:
            await _on_gpu(context, step, [gpu for gpu in gpus if gpu.vendor.name == step.vendor])


async def _on_gpu(context: HostContext, step: Step, gpus: Sequence[Gpu]) -> None:
    """Take a step on the first of its GPUs. `gpus` are all of its vendor's."""
    gpu = next((gpu for gpu in gpus if gpu.address in step.gpus[:1]), gpus[0])
    host, vendor = context.host, gpu.vendor
    if step.has(Trait.UNBINDS) and vendor.reloader:
        # The driver may have taken a GPU since the plan was made.
        drivers = [pci.driver_of(host, address) for address in step.gpus]
        if vendor.reloader.module in drivers:
            await vendor.reloader.before_unbind(context)
    match step.action:
        case "Bind":
            if vendor.driver_manager and gpu.function.driver in vendor.drivers:
                await vendor.driver_manager.release(context, gpu.function)
            for address in (*gpu.pci.companions, gpu.address):
                await vfio.bind(host, address)
        case "Restore":
            # A driver that awaits its reload may have no room for the GPU. The next load takes it.
            await vfio.restore(host, gpu.address, probe=not gpu.discovery.needs_reload)
            for address in gpu.pci.companions:
                await vfio.restore(host, address)
            if vendor.driver_manager:
                await vendor.driver_manager.adopt(context, gpu.function)
        case "RemoveVFs" | "SetVFs":
            sriov.forget_vfs(host, gpu.address)
            if step.vfs:
                await sriov.let_drivers_probe(host, gpu.address)
            await sriov.set_vfs(host, gpu.address, step.vfs)
        case "ReloadDriver" | "Partition" if vendor.partitioner:
            await vendor.partitioner.partition(context, step)
        case "Carve" if vendor.dynamic_partitioner:
            await vendor.dynamic_partitioner.set_partitions(context, gpu.address, step.slices)
        case "RemoveVGPUs" | "SetVGPUs" if vendor.vgpu_manager:
            await vendor.vgpu_manager.set_vgpus(context, gpu, step.vgpus)
        case "StartDaemon" if vendor.sharing_daemon:
            edits = gpu.discovery.common_edits
            await vendor.sharing_daemon.start_daemon(context, gpu, edits, step.replicas)
        case "StopDaemon" if vendor.sharing_daemon:
            await vendor.sharing_daemon.stop_daemon(context, gpu)
        case "ClearDriver" if vendor.driver_manager:
            await vendor.driver_manager.clear(context)
        case "MendNodes" if vendor.repairer:
            functions = [other.function for other in gpus if other.address in step.gpus]
            await vendor.repairer.mend_nodes(context, functions)
        case "ResetGPU" if vendor.repairer:
            await vendor.repairer.reset(context, gpu)
        case _:
            raise HostError(f"{vendor.name} GPUs have no step {step.action}")


class Executor:
    """Runs one list of steps at a time, and collects their results."""

    def __init__(
        self,
        context: HostContext,
        clock: Clock,
        wake: Callable[[], None],
        before_step: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`before_step` returns once the agent itself has a vendor's driver open no more."""
        self.running: Sequence[Step] = ()  # the whole list, until its last step has ended
        self.counts: Counter[tuple[str, str]] = Counter()  # by action and result
        self._context = context
        self._clock = clock
        self._wake = wake
        self._before_step = before_step
        self._task: asyncio.Task[None] | None = None
        self._queue: list[Step] = []
        self._results: list[StepResult] = []

    @property
    def vendors(self) -> set[str]:
        """Return the vendors whose hardware is being written to."""
        return {step.vendor for step in self.running}

    def take_results(self) -> list[StepResult]:
        results, self._results = self._results, []
        return results

    def start(self, steps: Sequence[Step], gpus: Sequence[Gpu], spec: NodeSpec) -> None:
        if steps:
            self.running, self._queue = steps, list(steps)
            self._task = asyncio.create_task(
                self._run(replace(self._context, rdma=spec.rdma), gpus)
            )

    def halt(self) -> None:
        """Let the step that has begun end, and take no other."""
        self._queue.clear()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self, context: HostContext, gpus: Sequence[Gpu]) -> None:
        while self._queue:
            step = self._queue.pop(0)
            fields = {"action": step.action, "vendor": step.vendor, "addresses": step.gpus}
            log.info("going to %s", step.text, extra=fields)
            if error := await self._try(context, step, gpus):
                log.warning("cannot %s: %s", step.text, error, extra=fields)
            needs_reboot = isinstance(error, RebootNeededError)
            self._results.append(
                StepResult(step, self._clock.now(), str(error or ""), needs_reboot)
            )
            self.counts[step.action, "failed" if error else "done"] += 1
        self.running = ()
        self._wake()

    async def _try(self, context: HostContext, step: Step, gpus: Sequence[Gpu]) -> HostError | None:
        timeout = _SLOW_STEP_TIMEOUT if step.has(Trait.SLOW) else _STEP_TIMEOUT
        try:
            async with asyncio.timeout(timeout):
                if self._before_step:
                    await self._before_step(step.vendor)
                await perform(context, step, gpus)
        except HostError as error:
            return error
        except TimeoutError:
            return HostError(f"the kernel has not finished it within {timeout:g}s")
        except Exception as error:  # the other GPUs must go on being served
            log.exception("a step ended unexpectedly")
            return HostError(repr(error))
        return None


def to_rediscover(results: Iterable[StepResult]) -> set[str]:
    """Return the vendors whose GPUs these steps may have changed in ways that no poll shows."""
    return {result.step.vendor for result in results if result.step.has(Trait.REDISCOVER)}
