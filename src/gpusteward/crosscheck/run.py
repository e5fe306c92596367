"""Runs a cross-check of discovery, the probe, the sensors and what a pod would see."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.model import Gpu
from gpusteward.agent.reconcile import Decision
from gpusteward.agent.standalone import examine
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
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.types import DiscoveredGpu, HostContext


async def run_cross_check(live: HostContext) -> tuple[Decision, Report]:
    """Examine the host without changing it, and compare the result with each vendor's tool."""
    context = replace(live, host=LiveReadOnlyHost(live.host))
    decision = await examine(context, probe=True)
    gpus = decision.health.node.gpus
    verdicts = {gpu.address: gpu.verdict for gpu in decision.status.gpus}
    checks = [
        _VendorCheck(context, vendor, tool, verdicts)
        for vendor in DRIVERS.values()
        if (tool := await asyncio.to_thread(vendor.tool, live))
    ]
    for check in checks:
        await check.run([gpu for gpu in gpus if gpu.vendor is check.vendor])
    gaps, logged_errors = _check_host(context.host, gpus)
    return decision, Report(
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

    async def run(self, gpus: Sequence[Gpu]) -> None:
        listed, tool_error = await self._list_gpus(gpus)
        driven = [gpu for gpu in gpus if working(self.vendor, [gpu.function])]
        known = [gpu for gpu in driven if tool_error or gpu.address in listed]
        sensors = SensorCheck(self._context, self.vendor, self.tool, listed, tool_error)
        await sensors.run([gpu for gpu in known if self._can_be_sampled(gpu)])
        self.tool_failed |= sensors.tool_failed
        for gpu in gpus:
            entry, rows = listed.pop(gpu.address, None), sensors.comparisons(gpu.address)
            if tool_error:
                self._record(gpu, self._without_tool(gpu, tool_error, rows))
            elif entry:
                self._record(gpu, self._discovery(gpu, entry))
                verdict, reading = self._verdicts[gpu.address], sensors.theirs.get(gpu.address)
                self._record(gpu, [compare.probe(verdict, entry, reading or Reading()), *rows])
                self._record(gpu, await self._pod_views(gpu, entry))
            else:
                self._record(gpu, [self._unlisted(gpu, is_driven=gpu in driven)])
        for address, entry in listed.items():
            theirs = entry.properties.get("model") or "a GPU"
            row = compare.compared("discovery", "presence", "not found", theirs, agrees=False)
            self.comparisons.append(
                structs.replace(row, gpu=self.vendor.name, address=address, tool=self.tool.name)
            )

    async def _list_gpus(self, gpus: Sequence[Gpu]) -> tuple[dict[str, ToolGpu], str]:
        """Return the tool's GPUs by address, or else why the tool has listed none."""
        if self.tool.path is None:
            return {}, f"{self.tool.name} is not installed"
        try:
            entries = await self.tool.list_gpus(gpus)
        except ToolError as error:
            # An image may well have the tool of a vendor whose GPUs the machine does not have.
            self.tool_failed = bool(working(self.vendor, [gpu.function for gpu in gpus]))
            return {}, str(error)
        return {entry.address: entry for entry in entries}, ""

    def _without_tool(
        self, gpu: Gpu, reason: str, sensors: Sequence[Comparison]
    ) -> Iterator[Comparison]:
        """Say what gpusteward itself found, for a reader who has the tool's output elsewhere."""
        verdict = self._verdicts[gpu.address]
        yield compare.not_checked("discovery", "discovery", reason, gpu.model)
        yield compare.not_checked("probe", "verdict", reason, verdict.message if verdict else "")
        yield from sensors
        yield compare.not_checked("pod view", "devices", reason)

    def _unlisted(self, gpu: Gpu, *, is_driven: bool) -> Comparison:
        """Return the comparison for a GPU that gpusteward has found and the tool has not."""
        if not is_driven:
            reason = f"it does not answer to {' or '.join(self.vendor.drivers)}, as the tool needs"
            return compare.not_checked("discovery", "presence", reason)
        ours = gpu.model or "a GPU"
        return compare.compared("discovery", "presence", ours, "not listed", agrees=False)

    def _discovery(self, gpu: Gpu, entry: ToolGpu) -> Iterator[Comparison]:
        yield compare.compared("discovery", "presence", gpu.address, entry.address, agrees=True)
        yield from compare.properties(self.tool.expected(gpu), entry)
        yield from compare.memory_size(gpu.memory_mib, entry, self.tool.memory_tolerance)

    def _can_be_sampled(self, gpu: DiscoveredGpu) -> bool:
        """Whether a GPU responds and has its device nodes. One that does not would fail all."""
        verdict = self._verdicts[gpu.function.address]
        hangs = verdict is not None and verdict.reason == reasons.UNRESPONSIVE
        return not hangs and all(self._context.host.find(node.source) for node in gpu.nodes)

    async def _pod_views(self, gpu: Gpu, entry: ToolGpu) -> list[Comparison]:
        """Run the tool with only what a pod would get, and check that it sees just that device."""
        if gpu.driver_mode != CONTAINER:
            return [compare.not_checked("pod view", "devices", "the GPU is set up for VMs")]
        rows = []
        for target in gpu.probe_targets:
            check = target.key if len(gpu.probe_targets) > 1 else "its device"
            if target.problem or target.device is None:
                rows.append(compare.not_checked("pod view", check, "no pod would be given it"))
                continue
            try:
                edits = gpu.edits(target.device)
                ours, theirs = await self.tool.pod_view(gpu, target.device, edits, entry)
            except ToolError as error:
                rows.append(compare.not_checked("pod view", check, str(error)))
            else:
                rows.append(
                    compare.compared("pod view", check, ours, theirs, agrees=ours == theirs)
                )
        return rows

    def _record(self, gpu: Gpu, rows: Iterable[Comparison]) -> None:
        name = f"{self.vendor.name} {gpu.index}"
        self.comparisons += (
            structs.replace(row, gpu=name, address=gpu.address, tool=self.tool.name) for row in rows
        )


def _check_host(host: Host, gpus: Sequence[Gpu]) -> tuple[list[Comparison], list[str]]:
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
        f"{gpu.title}: {event.message}"
        for gpu in gpus
        for _, line in log
        if (event := gpu.vendor.parse_log_line(line)) and event.address == gpu.address
    )
    return gaps, list(dict.fromkeys(errors))
