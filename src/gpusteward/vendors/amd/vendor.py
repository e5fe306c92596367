"""AMD as a vendor: each of its abilities, and the module that has it."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.api import operand
from gpusteward.api.change import Purpose, Step
from gpusteward.api.meta import clip
from gpusteward.api.node import Depth, GPUStatus
from gpusteward.api.partition import PartitionStatus
from gpusteward.api.profile import Rule
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load, sysfs_numbers
from gpusteward.vendors import complaints, guests, model, remedies, runtimes
from gpusteward.vendors.abilities import Incident, Layouts
from gpusteward.vendors.amd import (
    hip,
    ioctls,
    isolation,
    kfd,
    labels,
    log,
    pairs,
    plan,
    ras,
    reloads,
    resets,
    sensors,
    state,
    switch,
    usage,
)
from gpusteward.vendors.amd.cards import RESOURCE, drm_folders, layout_of, product_of, read_cards
from gpusteward.vendors.amd.tool import AmdSmi
from gpusteward.vendors.drm import ask_each, drm_nodes
from gpusteward.vendors.finding import Finding, busy
from gpusteward.vendors.model import Access, Device, Glance, Gpu, Node, Site, Survey
from gpusteward.vendors.sensors import Measured, Reading, Series, from_sysfs
from gpusteward.vendors.tools import Tool


class Amd:
    name = "amd"
    pci_id = 0x1002
    pci_classes: tuple[int, ...] = (pci.VGA, pci.THREE_D, pci.OTHER_DISPLAY, pci.ACCELERATOR)
    drivers: tuple[str, ...] = ("amdgpu",)
    unfit_drivers: tuple[str, ...] = ()
    deepest: Depth = "driver"
    exporter = operand.AMD_EXPORTER
    module = reloads.MODULE
    layout_field = "partition"
    replica_mark = "::"
    plugin_sockets: Mapping[str, str] = {RESOURCE: "amd.com_gpu"}
    dra_driver = "gpu.amd.com"

    def glance(self, site: Site, functions: Sequence[pci.Function]) -> Glance:
        host = site.host
        layouts = {each.address: layout_of(host, each) for each in model.working(self, functions)}
        if (record := reloads.read(host)).under_way:
            layouts |= {each: f"{layouts.get(each, '')} reloading" for each in record.gpus}
        elif reloads.is_stale(host, record):
            layouts = {address: f"{layout} stale" for address, layout in layouts.items()}
        return Glance(
            driver=module_load(host, "amdgpu"),
            layouts=layouts | guests.stamps(host, functions),
            hints=host.text(f"{kfd.TOPOLOGY}/generation_id"),
        )

    async def survey(self, site: Site, functions: Sequence[pci.Function]) -> Survey:
        host = site.host
        for function in model.working(self, functions) if site.may_write else ():
            await asyncio.to_thread(pairs.ask, host, function.address)
        cards = await asyncio.to_thread(read_cards, host, model.working(self, functions))
        unloaded = await asyncio.to_thread(_unloaded, host, functions)
        needs_reload = reloads.is_stale(host, reloads.read(host))
        # Find out now, so that no pod is evicted for a change that needs a reload in vain.
        cannot_reload = clip(await reloads.obstacle(host)) if cards or needs_reload else ""
        on_driver = [function.address for function in functions if function.driver == self.module]
        gpus = [
            await asyncio.to_thread(resets.with_reach, host, card.gpu, on_driver, cannot_reload)
            for card in cards
        ]
        gpus = [_with_reload_obstacle(gpu, cannot_reload) for gpu in gpus]
        answers = await ask_each(host, ioctls.describe, gpus)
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
        return Survey(
            gpus=(*(replace(gpu, driver_version=version) for gpu in gpus), *unloaded),
            shared=Access((_kfd_node(host),)),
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
        self, host: Host, gpu: Gpu, device: Device, access: Access, depth: Depth
    ) -> Finding:
        render = next(node.path for node in access.nodes if "renderD" in node.path)
        request = ioctls.AmdRequest(render, gpu.function.device_id)
        finding = await host.run(ioctls.probe, request, access.view(), model.DEADLINE)
        if not (finding.passed and (libraries := await asyncio.to_thread(hip.installed, host))):
            return finding
        if depth == "compute" and (why := await self.memory_shortage(host, gpu, device)):
            return busy(f"{finding.message}; {why}")
        job = runtimes.Job(next(iter(libraries)), gpu.function.address)
        view = structs.replace(access.view(), libraries=libraries)
        return await runtimes.deepen(host, hip.probe, job, view, depth, finding)

    async def memory_shortage(self, host: Host, gpu: Gpu, device: Device) -> str:
        return await asyncio.to_thread(usage.shortage, host, gpu, device)

    def incident(self, line: str) -> Incident | None:
        return complaints.read(line, self.drivers, log.COMPLAINTS)

    async def mend(self, site: Site, functions: Sequence[pci.Function]) -> None:
        host = site.host
        try:
            if not reloads.read(host).under_way:  # or the driver is away on purpose
                await remedies.give_drivers(host, functions, self.drivers)
        finally:
            await asyncio.to_thread(self._remake_nodes, host, functions)

    def _remake_nodes(self, host: Host, functions: Sequence[pci.Function]) -> None:
        now = model.working(self, [pci.read_function(host, each.address) for each in functions])
        nodes = (node for folder in drm_folders(host, now) for node in drm_nodes(host, folder))
        remedies.remake_nodes(host, (_kfd_node(host), *nodes))

    async def reset(self, site: Site, gpu: Gpu) -> None:
        addresses = (gpu.function.address, *gpu.reset_with)
        now = await asyncio.to_thread(self._before_reload, site.host, addresses)
        await resets.reset(site.host, gpu, now)

    async def before_unbind(self, site: Site) -> None:
        await switch.until_no_compute(site.host)
        reloads.mark_stale(site.host)

    def forget_errors(self, host: Host, address: str) -> None:
        ras.forget(host, address)

    async def sample(self, site: Site, gpus: Sequence[Gpu]) -> dict[str, Reading]:
        return await from_sysfs(site.host, gpus, sensors.read)

    def familiar(self, measured: Measured) -> Iterable[Series]:
        return sensors.familiar(measured)

    def tool(self, site: Site) -> Tool:
        return AmdSmi(site)

    def memory_users(self, host: Host, device: Device) -> set[int]:
        return kfd.memory_users(host, [node.path for node in device.access.nodes])

    async def clear_device(self, host: Host, gpu: Gpu, device: Device) -> None:
        await isolation.clear(host, gpu, device)

    def isolate_processes(self, host: Host, gpu: Gpu, shared: Collection[str]) -> list[str]:
        return isolation.enforce(host, gpu, shared)

    def end_isolation(self, host: Host, gpu: Gpu) -> None:
        isolation.release(host, gpu)

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], purpose: Purpose
    ) -> Layouts:
        return plan.plan_layouts(gpus, rules, purpose)

    async def partition(self, site: Site, step: Step) -> None:
        if step.action == "ReloadDriver":
            await switch.until_steady(site.host)
            now = await asyncio.to_thread(self._before_reload, site.host, step.gpus)
            await switch.reload(site.host, step.gpus, step.partitions, now)
        elif step.partition and step.partition.compute:
            await switch.set_compute(site.host, step.gpus[0], step.partition.compute)

    def _before_reload(self, host: Host, addresses: Sequence[str]) -> dict[str, reloads.Before]:
        functions = model.working(self, [pci.read_function(host, each) for each in addresses])
        return {
            gpu.function.address: reloads.Before(gpu.partition or PartitionStatus(), gpu.width)
            for gpu in (card.gpu for card in read_cards(host, functions))
        }

    def model_name(self, host: Host, function: pci.Function) -> str:
        return product_of(host, function) or pci.model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return str(group), f"{RESOURCE}_{'vf' if function.virtual else 'pf'}"


def _kfd_node(host: Host) -> Node:
    return Node("kfd", ioctls.KFD_NODE, ioctls.KFD_NODE, sysfs_numbers(host, kfd.KFD))


def _unloaded(host: Host, functions: Sequence[pci.Function]) -> list[Gpu]:
    """Return the GPUs that have no driver because we have unloaded it."""
    record = reloads.read(host)
    return [
        Gpu(each, partition=status, width=record.gpus[each.address].dies)
        for each in functions
        if each.reachable
        and not each.driver
        and (status := state.interrupted(each.address, record))
    ]


def _with_memory_faults(host: Host, gpus: Sequence[Gpu]) -> list[Gpu]:
    return [
        replace(gpu, problem=gpu.problem or ras.problem(host, gpu.function.address)) for gpu in gpus
    ]


def _with_reload_obstacle(gpu: Gpu, obstacle: str) -> Gpu:
    if not (gpu.partition and len(gpu.partition.modes) > 1):
        return gpu
    return replace(gpu, partition=structs.replace(gpu.partition, cannot_reload=obstacle))
