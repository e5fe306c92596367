"""AMD's `Driver`: discovers GPUs from the KFD topology, and probes them with ioctls and HIP."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.api.meta import clip
from gpusteward.api.node import Depth
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.vendors import types
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.amd import (
    discovery,
    health,
    hip,
    ioctls,
    isolation,
    kfd,
    labels,
    partition,
    partition_state,
    reload_state,
    repair,
    telemetry,
)
from gpusteward.vendors.amd.cross_check import AmdSmi
from gpusteward.vendors.amd.discovery import RESOURCE
from gpusteward.vendors.amd.operands import EXPORTER_NAME
from gpusteward.vendors.amd.reload_state import MODULE
from gpusteward.vendors.check_result import CheckResult, busy
from gpusteward.vendors.common import compute, free_memory, log_patterns, vm_devices
from gpusteward.vendors.common.drm import query_render_nodes
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.common.telemetry import Measured, Series
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)


class Amd(Driver):
    """The hardware code for AMD's GPUs."""

    name = "amd"
    pci_id = 0x1002
    pci_classes = (pci.VGA, pci.THREE_D, pci.OTHER_DISPLAY, pci.ACCELERATOR)
    drivers = (MODULE,)
    deepest: Depth = "driver"
    exporter = EXPORTER_NAME
    layout_field = "partition"
    stops_services = True
    compute_device = ioctls.KFD_NODE
    uevent_subsystems = ("kfd",)
    whole_gpu_resource = RESOURCE
    plugin_sockets: Mapping[str, str] = {RESOURCE: "amd.com_gpu"}
    dra_driver = "gpu.amd.com"

    def __init__(self) -> None:
        self.partitioner = partition
        self.reloader = partition.AmdgpuReloader()
        self.repairer = repair
        self.isolator = isolation
        self.telemetry = telemetry

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        host = context.host
        layouts = {
            function.address: partition_state.current_layout(host, function.address)
            for function in working(self, functions)
        }
        if (record := reload_state.read(host)).under_way:
            layouts |= {address: f"{layouts.get(address, '')} reloading" for address in record.gpus}
        elif reload_state.needs_reload(host, record):
            layouts = {address: f"{layout} stale" for address, layout in layouts.items()}
        return PollResult(
            driver=module_load(host, MODULE),
            layouts=layouts | vm_devices.fingerprints(host, functions),
            hints=host.text(f"{kfd.TOPOLOGY}/generation_id"),
        )

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        host, bound = context.host, working(self, functions)
        for function in bound if context.may_write else ():
            await asyncio.to_thread(partition_state.query_valid_modes, host, function.address)
        amd_gpus = await asyncio.to_thread(discovery.read_gpus, host, bound)
        unloaded = await asyncio.to_thread(discovery.unloaded_gpus, host, functions)

        needs_reload = reload_state.needs_reload(host, reload_state.read(host))
        cannot_reload = ""
        if amd_gpus or needs_reload:
            # Find out now, so that no pod is evicted for a change that needs a reload in vain.
            cannot_reload = clip(await reload_state.why_cannot_reload(host))
        on_amdgpu = [function.address for function in functions if function.driver == MODULE]
        gpus = [
            await asyncio.to_thread(
                repair.with_reset_scope, host, amd_gpu.gpu, on_amdgpu, cannot_reload
            )
            for amd_gpu in amd_gpus
        ]
        gpus = [_with_cannot_reload(gpu, cannot_reload) for gpu in gpus]

        infos = await query_render_nodes(host, ioctls.query_chip, gpus)
        amd_gpus = [replace(gpu, chip=info) for gpu, info in zip(amd_gpus, infos, strict=True)]
        # Those queries have woken any GPU that slept, so its error counters can be read now.
        gpus = await asyncio.to_thread(lambda: [_with_memory_fault(host, gpu) for gpu in gpus])

        version = host.text(f"{reload_state.MODULE_FOLDER}/version") or ""
        source_version = host.text(f"{reload_state.MODULE_FOLDER}/srcversion") or ""
        isolation_warnings = await asyncio.to_thread(isolation.warnings, host, amd_gpus)
        return Discovery(
            gpus=(*(replace(gpu, driver_version=version) for gpu in gpus), *unloaded),
            common_edits=ContainerEdits((discovery.kfd_device_node(host),)),
            computes=bool(await asyncio.to_thread(hip.find_libraries, host)),
            needs_reload=needs_reload,
            cannot_reload=cannot_reload,
            labels=labels.node_labels(functions, amd_gpus, version, source_version),
            warnings=isolation_warnings + labels.warnings(amd_gpus),
        )

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, depth: Depth
    ) -> CheckResult:
        render_node = next(node.path for node in edits.nodes if "renderD" in node.path)
        request = ioctls.ProbeRequest(render_node, gpu.function.device_id)
        result = await host.run(ioctls.probe, request, edits.view(), types.TASK_TIMEOUT)
        if not result.passed:
            return result
        if not (libraries := await asyncio.to_thread(hip.find_libraries, host)):
            return result
        if depth == "compute" and (shortage := await self.memory_shortage(host, gpu, device)):
            return busy(f"{result.message}; {shortage}")
        hip_request = compute.ComputeRequest(next(iter(libraries)), gpu.function.address)
        view = structs.replace(edits.view(), libraries=libraries)
        return await compute.probe_compute(host, hip.probe, hip_request, view, depth, result)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return discovery.product_name(host, function) or pci.model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return str(group), f"{RESOURCE}_{'vf' if function.virtual else 'pf'}"

    def parse_log_line(self, line: str) -> HealthEvent | None:
        return log_patterns.read(line, self.drivers, health.LOG_PATTERNS)

    def forget_errors(self, host: Host, address: str) -> None:
        health.clear_baseline(host, address)

    async def memory_shortage(self, host: Host, gpu: DiscoveredGpu, device: Device) -> str:
        return free_memory.shortage(await asyncio.to_thread(_memory_use, host, gpu, device))

    def memory_users(self, host: Host, device: Device) -> set[int]:
        return set(kfd.vram_by_process(host, device))

    def compat_metrics(self, measured: Measured) -> Iterable[Series]:
        return telemetry.compat_metrics(measured)

    def tool(self, context: HostContext) -> Tool:
        return AmdSmi(context)


def _with_memory_fault(host: Host, gpu: DiscoveredGpu) -> DiscoveredGpu:
    return replace(gpu, problem=gpu.problem or health.memory_fault(host, gpu.function.address))


def _with_cannot_reload(gpu: DiscoveredGpu, cannot_reload: str) -> DiscoveredGpu:
    """Note why amdgpu cannot be reloaded on a GPU that has a choice of memory modes."""
    if not (gpu.partition and len(gpu.partition.modes) > 1):
        return gpu
    return replace(gpu, partition=structs.replace(gpu.partition, cannot_reload=cannot_reload))


def _memory_use(host: Host, gpu: DiscoveredGpu, device: Device) -> MemoryUse:
    """Return a device's used and free memory. It blocks.

    KFD holds each partition to its own size. Only a whole GPU's count includes graphics.
    """
    used = sum(kfd.vram_by_process(host, device).values())
    if len(gpu.devices) == 1 and not gpu.unified_memory_mib:
        used = max(used, host.number(f"{gpu.function.path}/mem_info_vram_used") or 0)
    free = (device.memory_mib << 20) - used
    if gpu.unified_memory_mib and (system_memory := host_memory(host)):
        free = min(free, system_memory.free)
    return MemoryUse(used, free)
