"""AMD as a vendor: each of its abilities, and the module that has it."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.api import operand
from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.meta import clip
from gpusteward.api.node import Depth, GPUStatus
from gpusteward.api.partition import PartitionStatus
from gpusteward.api.profile import Rule
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load, sysfs_numbers
from gpusteward.vendors import types
from gpusteward.vendors.abilities import HealthEvent, LayoutPlan
from gpusteward.vendors.amd import (
    health,
    hip,
    ioctls,
    isolation,
    kfd,
    labels,
    log,
    pairs,
    partition_plan,
    partition_state,
    reload_state,
    telemetry,
    usage,
)
from gpusteward.vendors.amd import partition as switch
from gpusteward.vendors.amd import repair as resets
from gpusteward.vendors.amd.cross_check import AmdSmi
from gpusteward.vendors.amd.discovery import (
    RESOURCE,
    drm_folders,
    layout_of,
    product_of,
    read_cards,
)
from gpusteward.vendors.check_result import CheckResult, busy
from gpusteward.vendors.common import compute, log_patterns, repair, vm_devices
from gpusteward.vendors.common.drm import drm_nodes, query_render_nodes
from gpusteward.vendors.common.telemetry import Measured, Reading, Series, from_sysfs
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)


class Amd(Driver):
    name = "amd"
    pci_id = 0x1002
    pci_classes: tuple[int, ...] = (pci.VGA, pci.THREE_D, pci.OTHER_DISPLAY, pci.ACCELERATOR)
    drivers: tuple[str, ...] = ("amdgpu",)
    unfit_drivers: tuple[str, ...] = ()
    deepest: Depth = "driver"
    exporter = operand.AMD_EXPORTER
    module = reload_state.MODULE
    layout_field = "partition"
    replica_mark = "::"
    plugin_sockets: Mapping[str, str] = {RESOURCE: "amd.com_gpu"}
    dra_driver = "gpu.amd.com"

    def __init__(self) -> None:
        self.partitioner = self
        self.reloader = self
        self.repairer = self
        self.isolator = self
        self.telemetry = self

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        host = context.host
        layouts = {each.address: layout_of(host, each) for each in working(self, functions)}
        if (record := reload_state.read(host)).under_way:
            layouts |= {each: f"{layouts.get(each, '')} reloading" for each in record.gpus}
        elif reload_state.is_stale(host, record):
            layouts = {address: f"{layout} stale" for address, layout in layouts.items()}
        return PollResult(
            driver=module_load(host, "amdgpu"),
            layouts=layouts | vm_devices.fingerprints(host, functions),
            hints=host.text(f"{kfd.TOPOLOGY}/generation_id"),
        )

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        host = context.host
        for function in working(self, functions) if context.may_write else ():
            await asyncio.to_thread(pairs.ask, host, function.address)
        cards = await asyncio.to_thread(read_cards, host, working(self, functions))
        unloaded = await asyncio.to_thread(_unloaded, host, functions)
        needs_reload = reload_state.is_stale(host, reload_state.read(host))
        # Find out now, so that no pod is evicted for a change that needs a reload in vain.
        cannot_reload = clip(await reload_state.obstacle(host)) if cards or needs_reload else ""
        on_driver = [function.address for function in functions if function.driver == self.module]
        gpus = [
            await asyncio.to_thread(resets.with_reach, host, card.gpu, on_driver, cannot_reload)
            for card in cards
        ]
        gpus = [_with_reload_obstacle(gpu, cannot_reload) for gpu in gpus]
        answers = await query_render_nodes(host, ioctls.describe, gpus)
        # Those questions have woken any GPU that slept, so its counters can be read now.
        gpus = await asyncio.to_thread(_with_memory_faults, host, gpus)
        described = [
            replace(card.described, facts=facts) for card, facts in zip(cards, answers, strict=True)
        ]
        version, source = (
            host.text(f"/sys/module/amdgpu/{name}") or "" for name in ("version", "srcversion")
        )
        nodes = {each.function: each.partitions for each in described}
        uncleaned = await asyncio.to_thread(isolation.warnings, host, nodes)
        return Discovery(
            gpus=(*(replace(gpu, driver_version=version) for gpu in gpus), *unloaded),
            common_edits=ContainerEdits((_kfd_node(host),)),
            computes=bool(await asyncio.to_thread(hip.installed, host)),
            needs_reload=needs_reload,
            cannot_reload=cannot_reload,
            labels=labels.describe(functions, described, version, source),
            warnings=uncleaned
            + tuple(
                f"the family of the GPU at {each.function.address} is unknown"
                for each in described
                if not each.facts or each.facts.family not in labels.FAMILIES
            ),
        )

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, access: ContainerEdits, depth: Depth
    ) -> CheckResult:
        render = next(node.path for node in access.nodes if "renderD" in node.path)
        request = ioctls.AmdRequest(render, gpu.function.device_id)
        verdict = await host.run(ioctls.probe, request, access.view(), types.TASK_TIMEOUT)
        if not (verdict.passed and (libraries := await asyncio.to_thread(hip.installed, host))):
            return verdict
        if depth == "compute" and (why := await self.memory_shortage(host, gpu, device)):
            return busy(f"{verdict.message}; {why}")
        job = compute.ComputeRequest(next(iter(libraries)), gpu.function.address)
        view = structs.replace(access.view(), libraries=libraries)
        return await compute.probe_compute(host, hip.probe, job, view, depth, verdict)

    async def memory_shortage(self, host: Host, gpu: DiscoveredGpu, device: Device) -> str:
        return await asyncio.to_thread(usage.shortage, host, gpu, device)

    def parse_log_line(self, line: str) -> HealthEvent | None:
        return log_patterns.read(line, self.drivers, log.COMPLAINTS)

    async def mend_nodes(self, context: HostContext, functions: Sequence[pci.Function]) -> None:
        host = context.host
        try:
            if not reload_state.read(host).under_way:  # or the driver is away on purpose
                await repair.bind_drivers(host, functions, self.drivers)
        finally:
            await asyncio.to_thread(self._remake_nodes, host, functions)

    def _remake_nodes(self, host: Host, functions: Sequence[pci.Function]) -> None:
        now = working(self, [pci.read_function(host, each.address) for each in functions])
        nodes = (node for folder in drm_folders(host, now) for node in drm_nodes(host, folder))
        repair.recreate_nodes(host, (_kfd_node(host), *nodes))

    async def reset(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        addresses = (gpu.function.address, *gpu.reset_with)
        now = await asyncio.to_thread(self._before_reload, context.host, addresses)
        await resets.reset(context.host, gpu, now)

    async def before_unbind(self, context: HostContext) -> None:
        await switch.until_no_compute(context.host)
        reload_state.mark_stale(context.host)

    def forget_errors(self, host: Host, address: str) -> None:
        health.forget(host, address)

    async def sample(
        self, context: HostContext, gpus: Sequence[DiscoveredGpu]
    ) -> dict[str, Reading]:
        return await from_sysfs(context.host, gpus, telemetry.read)

    def compat_metrics(self, measured: Measured) -> Iterable[Series]:
        return telemetry.compat_metrics(measured)

    def tool(self, context: HostContext) -> Tool:
        return AmdSmi(context)

    def memory_users(self, host: Host, device: Device) -> set[int]:
        return kfd.memory_users(host, [node.path for node in device.edits.nodes])

    async def clear_device(self, host: Host, gpu: DiscoveredGpu, device: Device) -> None:
        await isolation.clear(host, gpu, device)

    def isolate_processes(
        self, host: Host, gpu: DiscoveredGpu, shared: Collection[str]
    ) -> list[str]:
        return isolation.enforce(host, gpu, shared)

    def end_isolation(self, host: Host, gpu: DiscoveredGpu) -> None:
        isolation.release(host, gpu)

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
    ) -> LayoutPlan:
        return partition_plan.plan_layouts(gpus, rules, desired)

    async def partition(self, context: HostContext, step: Step) -> None:
        if step.action == "ReloadDriver":
            await switch.until_steady(context.host)
            now = await asyncio.to_thread(self._before_reload, context.host, step.gpus)
            await switch.reload(context.host, step.gpus, step.partitions, now)
        elif step.partition and step.partition.compute:
            await switch.set_compute(context.host, step.gpus[0], step.partition.compute)

    def _before_reload(
        self, host: Host, addresses: Sequence[str]
    ) -> dict[str, reload_state.Before]:
        functions = working(self, [pci.read_function(host, each) for each in addresses])
        return {
            gpu.function.address: reload_state.Before(gpu.partition or PartitionStatus(), gpu.width)
            for gpu in (card.gpu for card in read_cards(host, functions))
        }

    def model_name(self, host: Host, function: pci.Function) -> str:
        return product_of(host, function) or pci.model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return str(group), f"{RESOURCE}_{'vf' if function.virtual else 'pf'}"


def _kfd_node(host: Host) -> DeviceNode:
    return DeviceNode("kfd", ioctls.KFD_NODE, ioctls.KFD_NODE, sysfs_numbers(host, kfd.KFD))


def _unloaded(host: Host, functions: Sequence[pci.Function]) -> list[DiscoveredGpu]:
    """Return the GPUs that have no driver because we have unloaded it."""
    record = reload_state.read(host)
    return [
        DiscoveredGpu(each, partition=status, width=record.gpus[each.address].dies)
        for each in functions
        if each.reachable
        and not each.driver
        and (status := partition_state.interrupted(each.address, record))
    ]


def _with_memory_faults(host: Host, gpus: Sequence[DiscoveredGpu]) -> list[DiscoveredGpu]:
    return [
        replace(gpu, problem=gpu.problem or health.problem(host, gpu.function.address))
        for gpu in gpus
    ]


def _with_reload_obstacle(gpu: DiscoveredGpu, obstacle: str) -> DiscoveredGpu:
    if not (gpu.partition and len(gpu.partition.modes) > 1):
        return gpu
    return replace(gpu, partition=structs.replace(gpu.partition, cannot_reload=obstacle))
