"""Intel's `Driver`: discovers GPUs from DRM sysfs, and probes them with ioctls and Level Zero."""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec import structs

from gpusteward.api.node import Depth
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.host.holders import holders
from gpusteward.vendors import types
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.check_result import CheckResult, busy
from gpusteward.vendors.common import compute, free_memory, log_patterns, vm_devices
from gpusteward.vendors.common.drm import query_render_nodes
from gpusteward.vendors.common.free_memory import MemoryUse
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.intel import discovery, health, ioctls, labels, level_zero, telemetry
from gpusteward.vendors.intel.cross_check import XpuSmi
from gpusteward.vendors.intel.discovery import BY_PATH, CARD_TRAIT, KERNEL_DRIVERS
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)


class Intel(Driver):
    """The hardware code for Intel's GPUs."""

    name = "intel"
    pci_id = 0x8086
    pci_classes = (pci.VGA, pci.OTHER_DISPLAY)
    drivers = KERNEL_DRIVERS
    deepest: Depth = "driver"
    layout_field = "sriov"
    sets_vfs = True
    replica_mark = "-"
    whole_gpu_resource = "gpu.intel.com/i915"
    plugin_sockets: Mapping[str, str] = {
        f"gpu.intel.com/{name}": f"gpu.intel.com-{name}.sock"
        for name in (*KERNEL_DRIVERS, "monitoring", "i915_monitoring", "xe_monitoring")
    }
    dra_driver = "gpu.intel.com"

    def __init__(self) -> None:
        self.repairer = health
        self.labeler = labels
        self.telemetry = telemetry

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        host, layouts = context.host, {}
        for function in working(self, functions):
            # Each GPU depends on its own driver alone, and a rebind can change its card number.
            load = module_load(host, function.driver or "")
            layouts[function.address] = f"{load} {host.names(f'{function.path}/drm')}"
        layouts |= vm_devices.fingerprints(host, functions)
        # These appear some time after their card does.
        hints = (*host.names(BY_PATH), *host.names("/sys/class/mei"))
        return PollResult(driver=None, layouts=layouts, hints=hints)

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        bound = working(self, functions)
        reachable = [function for function in functions if function.reachable]
        return Discovery(
            gpus=await discovery.read_gpus(context, bound),
            common_edits=await asyncio.to_thread(discovery.common_edits, context),
            computes=bool(await asyncio.to_thread(level_zero.find_libraries, context.host)),
            labels=labels.node_labels(reachable, has_driver=bool(bound)),
        )

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, depth: Depth
    ) -> CheckResult:
        function, render_node = gpu.function, edits.nodes[-1].path
        request = ioctls.ProbeRequest(render_node, function.driver or "", function.device_id)
        result = await host.run(ioctls.probe, request, edits.view(), types.TASK_TIMEOUT)
        libraries = await asyncio.to_thread(level_zero.find_libraries, host)
        if not (result.passed and libraries):
            return result
        if depth == "compute" and (shortage := await self.memory_shortage(host, gpu, device)):
            return busy(f"{result.message}; {shortage}")
        ze_request = compute.ComputeRequest(level_zero.LOADER, function.address)
        view = structs.replace(edits.view(), libraries=libraries)
        return await compute.probe_compute(host, level_zero.probe, ze_request, view, depth, result)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return discovery.model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, f"gpu.intel.com/{'vf' if function.virtual else 'pf'}"

    def parse_log_line(self, line: str) -> HealthEvent | None:
        return log_patterns.read(line, self.drivers, health.LOG_PATTERNS)

    def makes_vfs(self, host: Host, function: pci.Function) -> bool:
        # The kernel's own i915 makes none. Intel's builds that do have a folder to set them up.
        if function.driver != "i915" or function.enabled_vfs:
            return True
        drm = f"{function.path}/drm"
        cards = [f"{drm}/{name}" for name in host.names(drm) if name.startswith("card")]
        folders = (f"{card}/{name}" for card in cards for name in ("iov", "prelim_iov"))
        return not cards or any(map(host.find, folders))  # with no card, it is still starting

    async def memory_shortage(self, host: Host, gpu: DiscoveredGpu, device: Device) -> str:
        if not gpu.memory_mib:  # an integrated GPU computes in the host's memory
            shortage = free_memory.shortage(await asyncio.to_thread(host_memory, host))
        elif gpu.function.driver == "i915":
            # If it is unknown, this is the kernel's own i915, which moves buffers to the host to
            # make room.
            card = f"{gpu.function.path}/drm/{device.traits[CARD_TRAIT]}"
            return free_memory.shortage(await asyncio.to_thread(telemetry.i915_memory, host, card))
        elif used := (await query_render_nodes(host, ioctls.xe_vram_used, [gpu]))[0]:
            return free_memory.shortage(MemoryUse(used, (gpu.memory_mib << 20) - used))
        else:  # Older kernels tell only a privileged process.
            shortage = (
                "it is too busy for a kernel: it is in use, and xe does not tell its free memory"
            )
        # In the first and the last case, the shortage counts only if the GPU has users.
        numbers = device.edits.nodes[-1].numbers
        users = await asyncio.to_thread(holders, host, {numbers}) if shortage and numbers else []
        return shortage if users else ""

    def tool(self, context: HostContext) -> Tool:
        return XpuSmi(context)
