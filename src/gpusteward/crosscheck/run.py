"""Runs a cross-check of discovery, the probe, the sensors and what a pod would see."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.model import Gpu
from gpusteward.agent.standalone import examine
from gpusteward.agent.status.gpus import Facts, gpu_statuses
from gpusteward.api.node import Verdict
from gpusteward.api.profile import CONTAINER
from gpusteward.crosscheck import compare
from gpusteward.crosscheck.readonly import LiveReadOnlyHost
from gpusteward.crosscheck.report import Comparison, Report
from gpusteward.crosscheck.sensors import SensorCheck
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.vendors import reasons
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.common.tools import Tool, ToolError, ToolGpu
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.drivers import DRIVERS
from gpusteward.vendors.types import DiscoveredGpu, HostContext


async def run_cross_check(live: HostContext) -> tuple[Facts, Report]:
    """Examine the host without changing it, and compare the result with each vendor's tool."""
    context = replace(live, host=LiveReadOnlyHost(live.host))
    facts = await examine(context, probe=True)
    cards = facts.picture.cards
    verdicts = {gpu.address: gpu.verdict for gpu in gpu_statuses(facts)}
    checks = [
        _VendorCheck(context, vendor, tool, verdicts)
        for vendor in DRIVERS.values()
        if (tool := await asyncio.to_thread(vendor.tool, live))
    ]
    for check in checks:
        await check.run([card for card in cards if card.vendor is check.vendor])
    gaps, logged_errors = _check_host(context.host, cards)
    return facts, Report(
        comparisons=(*(row for check in checks for row in check.comparisons), *gaps),
        failed_tools=tuple(check.tool.name for check in checks if check.tool_failed),
        logged_errors=tuple(logged_errors),
        runs=tuple(run for check in checks for run in check.tool.runs),
    )


class _VendorCheck:
    """Compares one vendor's GPUs with what its tool says of them."""

    def __init__(
        self,
        context: HostContext,
        vendor: Driver,
        tool: Tool,
        verdicts: Mapping[str, Verdict | None],
    ) -> None:
        self.vendor = vendor
        self.tool = tool
        self.comparisons: list[Comparison] = []
        self.tool_failed = False
        self._context = context
        self._verdicts = verdicts

    async def run(self, cards: Sequence[Gpu]) -> None:
        listed, tool_error = await self._list_gpus(cards)
        driven = [card for card in cards if working(self.vendor, [card.gpu.function])]
        gpus = [card.gpu for card in driven if tool_error or card.address in listed]
        sensors = SensorCheck(self._context, self.vendor, self.tool, listed, tool_error)
        await sensors.run([gpu for gpu in gpus if self._can_be_sampled(gpu)])
        self.tool_failed |= sensors.tool_failed
        for card in cards:
            gpu, rows = listed.pop(card.address, None), sensors.comparisons(card.address)
            if tool_error:
                self._record(card, self._without_tool(card, tool_error, rows))
            elif gpu:
                self._record(card, self._discovery(card, gpu))
                verdict, reading = self._verdicts[card.address], sensors.theirs.get(card.address)
                self._record(card, [compare.probe(verdict, gpu, reading or Reading()), *rows])
                self._record(card, await self._pod_views(card, gpu))
            else:
                self._record(card, [self._unlisted(card, is_driven=card in driven)])
        for address, gpu in listed.items():
            theirs = gpu.properties.get("model") or "a GPU"
            row = compare.compared("discovery", "presence", "not found", theirs, agrees=False)
            self.comparisons.append(
                structs.replace(row, gpu=self.vendor.name, address=address, tool=self.tool.name)
            )

    async def _list_gpus(self, cards: Sequence[Gpu]) -> tuple[dict[str, ToolGpu], str]:
        """Return the tool's GPUs by address, or else why the tool has listed none."""
        if self.tool.path is None:
            return {}, f"{self.tool.name} is not installed"
        try:
            gpus = await self.tool.list_gpus([card.gpu for card in cards])
        except ToolError as error:
            # An image may well have the tool of a vendor whose GPUs the machine does not have.
            self.tool_failed = bool(working(self.vendor, [card.gpu.function for card in cards]))
            return {}, str(error)
        return {gpu.address: gpu for gpu in gpus}, ""

    def _without_tool(
        self, card: Gpu, reason: str, sensors: Sequence[Comparison]
    ) -> Iterator[Comparison]:
        """Say what gpusteward itself found, for a reader who has the tool's output elsewhere."""
        verdict = self._verdicts[card.address]
        yield compare.not_checked("discovery", "discovery", reason, card.gpu.model)
        yield compare.not_checked("probe", "verdict", reason, verdict.message if verdict else "")
        yield from sensors
        yield compare.not_checked("pod view", "devices", reason)

    def _unlisted(self, card: Gpu, *, is_driven: bool) -> Comparison:
        """Return the comparison for a GPU that gpusteward has found and the tool has not."""
        if not is_driven:
            reason = f"it does not answer to {' or '.join(self.vendor.drivers)}, as the tool needs"
            return compare.not_checked("discovery", "presence", reason)
        ours = card.gpu.model or "a GPU"
        return compare.compared("discovery", "presence", ours, "not listed", agrees=False)

    def _discovery(self, card: Gpu, gpu: ToolGpu) -> Iterator[Comparison]:
        yield compare.compared("discovery", "presence", card.address, gpu.address, agrees=True)
        yield from compare.properties(self.tool.expected(card.gpu), gpu)
        yield from compare.memory_size(card.gpu.memory_mib, gpu, self.tool.memory_tolerance)

    def _can_be_sampled(self, gpu: DiscoveredGpu) -> bool:
        """Whether a GPU responds and has its device nodes. One that does not would fail all."""
        verdict = self._verdicts[gpu.function.address]
        hangs = verdict is not None and verdict.reason == reasons.UNRESPONSIVE
        return not hangs and all(self._context.host.find(node.source) for node in gpu.nodes)

    async def _pod_views(self, card: Gpu, gpu: ToolGpu) -> list[Comparison]:
        """Run the tool with only what a pod would get, and check that it sees just that device."""
        if card.gpu.driver_mode != CONTAINER:
            return [compare.not_checked("pod view", "devices", "the GPU is set up for VMs")]
        rows = []
        for subject in card.subjects:
            check = subject.key if len(card.subjects) > 1 else "its device"
            if subject.problem or subject.device is None:
                rows.append(compare.not_checked("pod view", check, "no pod would be given it"))
                continue
            try:
                access = card.access(subject.device)
                ours, theirs = await self.tool.pod_view(card.gpu, subject.device, access, gpu)
            except ToolError as error:
                rows.append(compare.not_checked("pod view", check, str(error)))
            else:
                rows.append(
                    compare.compared("pod view", check, ours, theirs, agrees=ours == theirs)
                )
        return rows

    def _record(self, card: Gpu, rows: Iterable[Comparison]) -> None:
        gpu = f"{self.vendor.name} {card.index}"
        self.comparisons += (
            structs.replace(row, gpu=gpu, address=card.address, tool=self.tool.name) for row in rows
        )


def _check_host(host: Host, cards: Sequence[Gpu]) -> tuple[list[Comparison], list[str]]:
    """Return what cannot be checked on this host, and the GPU errors in its kernel's log."""
    gaps = []
    if not host.names(pci.DEVICES):
        reason = "there is no PCI sysfs"
        gaps.append(compare.not_checked("host", "NUMA nodes, IOMMU groups, unbound GPUs", reason))
    try:
        log = host.kernel_log(-1)
    except OSError as error:
        reason = f"the kernel's log (/dev/kmsg) cannot be read: {error.strerror}"
        return [*gaps, compare.not_checked("host", "logged errors", reason)], []
    errors = (
        f"{card.title}: {event.message}"
        for card in cards
        for _, line in log
        if (event := card.vendor.parse_log_line(line)) and event.address == card.address
    )
    return gaps, list(dict.fromkeys(errors))
