"""Act: carries out steps on the hardware, beside the loop, and paces those that fail."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpusteward.agent.model import Gpu
from gpusteward.agent.plan.reloads import UNBINDING
from gpusteward.api.change import Step
from gpusteward.api.meta import timestamp
from gpusteward.api.policy import Rdma
from gpusteward.host import pci, power, services, sriov, vfio
from gpusteward.host.base import HostError
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.types import HostContext

log = logging.getLogger(__name__)

ON_HARDWARE = frozenset(
    {"RemoveVGPUs", "RemoveVFs", "ClearDriver", "Restore", "Bind", "SetVFs", "SetVGPUs"}
    | {"ReloadDriver", "Partition", "StopServices", "StartServices", "StopDaemon", "StartDaemon"}
    | {"MendNodes", "ResetGPU", "Reboot", "Carve"}
)

Closed = Callable[[str], Awaitable[None]]  # returns once we have a vendor's driver open no more

_DEADLINE = 300.0
# These may unload and load a driver, which stops and starts all its GPUs and may reset them.
_LONGER_DEADLINES = {"ReloadDriver": 1500.0, "ResetGPU": 1500.0}
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 300.0


async def perform(context: HostContext, step: Step, cards: Sequence[Gpu]) -> None:
    """Take one step. Raises HostError."""
    if step.action == "StopServices":
        await services.stop(context.host, step.services)
    elif step.action == "StartServices":
        await services.restore(context.host)
    elif step.action == "Reboot":
        await power.reboot(context.host)
    else:
        await _on_gpu(context, step, cards)


async def _on_gpu(context: HostContext, step: Step, cards: Sequence[Gpu]) -> None:
    """A step is about the first of its GPUs."""
    own = [card for card in cards if card.vendor.name == step.vendor]
    card = next((each for each in own if each.address in step.gpus[:1]), own[0])
    host, vendor, function = context.host, card.vendor, card.gpu.function
    if step.action in UNBINDING and vendor.reloader is not None:
        # The driver may have taken a GPU since the plan was made.
        drivers = [pci.driver_of(host, address) for address in step.gpus]
        if vendor.reloader.module in drivers:
            await vendor.reloader.before_unbind(context)
    match step.action:
        case "MendNodes" if vendor.repairer is not None:
            ours = (each for each in own if each.address in step.gpus)
            await vendor.repairer.mend_nodes(context, [each.gpu.function for each in ours])
        case "ResetGPU" if vendor.repairer is not None:
            await vendor.repairer.reset(context, card.gpu)
        case "RemoveVGPUs" | "SetVGPUs" if vendor.vgpu_manager is not None:
            await vendor.vgpu_manager.set_vgpus(context, card.gpu, step.vgpus)
        case "ReloadDriver" | "Partition" if vendor.partitioner is not None:
            await vendor.partitioner.partition(context, step)
        case "Carve" if vendor.dynamic_partitioner is not None:
            await vendor.dynamic_partitioner.set_partitions(context, card.address, step.slices)
        case "RemoveVFs" | "SetVFs":
            sriov.forget_vfs(host, card.address)
            if step.vfs:
                await sriov.let_drivers_probe(host, card.address)
            await sriov.set_vfs(host, card.address, step.vfs)
        case "StartDaemon" if vendor.sharing_daemon is not None:
            await vendor.sharing_daemon.start_daemon(
                context, card.gpu, card.discovery.common_edits, step.replicas
            )
        case "StopDaemon" if vendor.sharing_daemon is not None:
            await vendor.sharing_daemon.stop_daemon(context, card.gpu)
        case "ClearDriver" if vendor.driver_manager is not None:
            await vendor.driver_manager.clear(context)
        case "Bind":
            if vendor.driver_manager is not None and function.driver in vendor.drivers:
                await vendor.driver_manager.release(context, function)
            for address in (*card.wiring.companions, card.address):
                await vfio.bind(host, address)
        case "Restore":
            # A driver that awaits its reload may have no room for the GPU. The next load takes it.
            await vfio.restore(host, card.address, probe=not card.discovery.needs_reload)
            for address in card.wiring.companions:
                await vfio.restore(host, address)
            if vendor.driver_manager is not None:
                await vendor.driver_manager.adopt(context, function)
        case _:
            raise HostError(f"{vendor.name} GPUs have no step {step.action}")


class Outcome(NamedTuple):
    step: Step
    error: HostError | None


@dataclass(frozen=True)
class _Attempt:
    count: int
    error: str
    retry_at: float
    retry_time: str  # the same, for people


class Actor:
    def __init__(
        self, context: HostContext, wake: Callable[[], None], closed: Closed | None = None
    ) -> None:
        self.under_way: Sequence[Step] = ()
        self.tally: Counter[tuple[str, str]] = Counter()  # by action and result
        self._closed = closed
        self._context = context
        self._wake = wake
        self._task: asyncio.Task[None] | None = None
        self._attempts: dict[str, _Attempt] = {}  # by the step's text
        self._to_come: list[Step] = []
        self._tried: list[Outcome] = []

    def configure(self, rdma: Rdma) -> None:
        self._context = replace(self._context, rdma=rdma)

    def collect(self) -> list[Outcome]:
        """Return the steps that have been tried since the last call."""
        tried, self._tried = self._tried, []
        return tried

    def review(self, planned: Sequence[Step]) -> None:
        """Forget the attempts at steps that are no longer needed."""
        texts = {step.text for step in planned}
        self._attempts = {text: each for text, each in self._attempts.items() if text in texts}

    def may_try(self, step: Step) -> bool:
        attempt = self._attempts.get(step.text)
        return attempt is None or time.monotonic() >= attempt.retry_at

    def failure(self, step: Step) -> str:
        """Say why a step that is still needed is so, if it has been tried."""
        attempt = self._attempts.get(step.text)
        if attempt is None or (attempt.count == 1 and not attempt.error):
            return ""
        return f"cannot {step.text}: {attempt.error or 'the host accepts it, but nothing changes'}"

    def next_try(self, step: Step) -> str:
        attempt = self._attempts.get(step.text)
        return attempt.retry_time if attempt else ""

    def start(self, steps: Sequence[Step], cards: Sequence[Gpu]) -> None:
        self.under_way, self._to_come = steps, list(steps)
        self._task = asyncio.create_task(self._take(cards))

    def halt(self) -> None:
        """Let the step that has begun end, and take no other."""
        self._to_come.clear()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _take(self, cards: Sequence[Gpu]) -> None:
        while self._to_come:
            step = self._to_come.pop(0)
            fields = {"action": step.action, "vendor": step.vendor, "addresses": step.gpus}
            log.info("going to %s", step.text, extra=fields)
            if error := await self._try(step, cards):
                log.warning("cannot %s: %s", step.text, error, extra=fields)
            self._tried.append(Outcome(step, error))
            self.tally[step.action, "failed" if error else "done"] += 1
            count = 1 + (self._attempts[step.text].count if step.text in self._attempts else 0)
            pause = RetryPolicy(_FIRST_RETRY, _LONGEST_RETRY).delay(count)
            attempt = _Attempt(
                count, str(error or ""), time.monotonic() + pause, timestamp(later_by=pause)
            )
            self._attempts[step.text] = attempt
        self.under_way = ()
        self._wake()

    async def _try(self, step: Step, cards: Sequence[Gpu]) -> HostError | None:
        deadline = _LONGER_DEADLINES.get(step.action, _DEADLINE)
        try:
            async with asyncio.timeout(deadline):
                if self._closed:
                    await self._closed(step.vendor)
                await perform(self._context, step, cards)
        except HostError as error:
            return error
        except TimeoutError:
            return HostError(f"the kernel has not finished it within {deadline:g}s")
        except Exception as error:  # the other GPUs must go on being served
            log.exception("a step ended unexpectedly")
            return HostError(repr(error))
        return None
