"""Finds Intel's GPUs. The driver that holds one decides its resource name."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.api.layout import Naming
from gpusteward.api.node import Depth
from gpusteward.api.policy import Extras
from gpusteward.host import pci, sriov
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load, sysfs_numbers
from gpusteward.vendors import reasons, types
from gpusteward.vendors.abilities import AdvertisedDevice, HealthEvent, NodeLabels
from gpusteward.vendors.check_result import CheckResult, busy, unchecked
from gpusteward.vendors.common import compute, log_patterns, repair, vm_devices
from gpusteward.vendors.common.drm import drm_nodes, query_render_nodes
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.intel import health, ioctls, labels, level_zero, telemetry, usage
from gpusteward.vendors.intel.cross_check import XpuSmi
from gpusteward.vendors.intel.present import CARD, MEMORY, present
from gpusteward.vendors.intel.products import PRODUCTS, Product
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
    Mount,
    PollResult,
)

_BY_PATH = "/dev/dri/by-path"


class Intel(Driver):
    name = "intel"
    pci_id = 0x8086
    pci_classes: tuple[int, ...] = (pci.VGA, pci.OTHER_DISPLAY)
    drivers: tuple[str, ...] = ("i915", "xe")
    unfit_drivers: tuple[str, ...] = ()
    deepest: Depth = "driver"
    layout_field = "sriov"
    replica_mark = "-"
    plugin_sockets: Mapping[str, str] = {
        f"gpu.intel.com/{name}": f"gpu.intel.com-{name}.sock"
        for name in (*drivers, "monitoring", "i915_monitoring", "xe_monitoring")
    }
    dra_driver = "gpu.intel.com"

    def __init__(self) -> None:
        self.repairer = self
        self.labeler = self
        self.telemetry = self

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        # Each GPU depends on its own driver alone, and a rebind can change its card number.
        host = context.host
        layouts = {
            each.address: f"{module_load(host, each.driver or '')} {host.names(f'{each.path}/drm')}"
            for each in working(self, functions)
        }
        layouts |= vm_devices.fingerprints(host, functions)
        # These appear some time after their card does.
        hints = (*host.names(_BY_PATH), *host.names("/sys/class/mei"))
        return PollResult(driver=None, layouts=layouts, hints=hints)

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        host, bound = context.host, working(self, functions)
        gpus = await asyncio.to_thread(lambda: [_gpu(context, function) for function in bound])
        unsized = [gpu for gpu in gpus if not gpu.memory_mib]  # only Intel's own i915 tells sysfs
        for gpu, size in zip(
            unsized, await query_render_nodes(host, ioctls.memory, unsized), strict=True
        ):
            gpus[gpus.index(gpu)] = _with_memory(gpu, size or 0)
        return Discovery(
            gpus=tuple(gpus),
            common_edits=await asyncio.to_thread(_shared, context),
            computes=bool(await asyncio.to_thread(level_zero.installed, host)),
            labels=labels.describe(
                [each for each in functions if each.reachable], has_driver=bool(bound)
            ),
        )

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, access: ContainerEdits, depth: Depth
    ) -> CheckResult:
        function = gpu.function
        request = ioctls.IntelRequest(
            access.nodes[-1].path, function.driver or "", function.device_id
        )
        verdict = await host.run(ioctls.probe, request, access.view(), types.TASK_TIMEOUT)
        libraries = await asyncio.to_thread(level_zero.installed, host)
        if not (verdict.passed and libraries):
            return verdict
        if depth == "compute" and (shortage := await usage.shortage(host, gpu, device)):
            return busy(f"{verdict.message}; {shortage}")
        job = compute.ComputeRequest(level_zero.LOADER, function.address)
        view = structs.replace(access.view(), libraries=libraries)
        return await compute.probe_compute(host, level_zero.probe, job, view, depth, verdict)

    async def memory_shortage(self, host: Host, gpu: DiscoveredGpu, device: Device) -> str:
        return await usage.shortage(host, gpu, device)

    def makes_vfs(self, host: Host, function: pci.Function) -> bool:
        """The kernel's own i915 makes none. Intel's builds that do have a folder to set them up."""
        if function.driver != "i915" or function.enabled_vfs:
            return True
        drm = f"{function.path}/drm"
        cards = [f"{drm}/{name}" for name in host.names(drm) if name.startswith("card")]
        folders = (f"{card}/{name}" for card in cards for name in ("iov", "prelim_iov"))
        return not cards or any(map(host.find, folders))  # with no card, it is still starting

    def parse_log_line(self, line: str) -> HealthEvent | None:
        return log_patterns.read(line, self.drivers, health.COMPLAINTS)

    async def mend_nodes(self, context: HostContext, functions: Sequence[pci.Function]) -> None:
        try:
            await repair.bind_drivers(context.host, functions, self.drivers)
        finally:
            await asyncio.to_thread(self._remake_nodes, context.host, functions)
        for function in functions:
            await sriov.restore_vfs(context.host, function.address)

    def _remake_nodes(self, host: Host, functions: Sequence[pci.Function]) -> None:
        now = working(self, [pci.read_function(host, each.address) for each in functions])
        repair.recreate_nodes(host, (node for each in now for node in drm_nodes(host, each.path)))

    async def reset(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        await repair.rebind(context.host, gpu.function)

    async def sample(
        self, context: HostContext, gpus: Sequence[DiscoveredGpu]
    ) -> dict[str, Reading]:
        return await telemetry.sample(context.host, gpus)

    def tool(self, context: HostContext) -> Tool:
        return XpuSmi(context)

    def present(
        self,
        discovery: Discovery,
        offerings: Sequence[AdvertisedDevice],
        naming: Naming,
        extras: Extras,
    ) -> NodeLabels:
        return present(discovery, offerings, extras)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return _model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, f"gpu.intel.com/{'vf' if function.virtual else 'pf'}"


def _model_name(host: Host, function: pci.Function) -> str:
    return labels.MODELS.get(function.device_hex) or pci.model_name(host, function)


def _shared(context: HostContext) -> ContainerEdits:
    """Only in a mounted folder do the entries stay links, which some programs insist on."""
    wanted = context.extras.by_path == "all" and context.host.find(_BY_PATH)
    return (
        ContainerEdits(mounts=(Mount("by-path", _BY_PATH, _BY_PATH),))
        if wanted
        else ContainerEdits()
    )


def _gpu(context: HostContext, function: pci.Function) -> DiscoveredGpu:
    host = context.host
    gpu = DiscoveredGpu(
        function=function,
        model=_model_name(host, function),
        driver_version=host.text(f"/sys/module/{function.driver}/version") or "",
        reset_with=tuple(pci.virtual_functions(host, function.address)),
        architecture=PRODUCTS.get(function.device_hex, Product()).architecture.lower(),
    )
    nodes = drm_nodes(host, function.path)
    if not nodes:
        message = f"{function.driver} has made no DRM device under {function.path}"
        return replace(gpu, problem=unchecked("nodes", "DriverNotReady", message))

    card = nodes[0].path.rpartition("/")[2]
    links = ((node, f"{_BY_PATH}/pci-{function.address}-{node.key}") for node in nodes)
    mounts = tuple(Mount(node.key, link, node.source) for node, link in links if host.find(link))
    access = ContainerEdits(nodes, mounts if context.extras.by_path == "single" else ())
    device = Device(f"{card}-0", f"gpu.intel.com/{function.driver}", access, traits={CARD: card})
    problem = _unfinished_reset(context, function)
    gpu = replace(gpu, devices=(device,), nodes=_mei_nodes(host, function), problem=problem)
    folder = f"{function.path}/drm/{card}"
    tiles = sum(name.startswith("gt") for name in host.names(f"{folder}/gt")) or 1
    return _with_memory(gpu, (host.number(f"{folder}/lmem_total_bytes") or 0) * tiles)


def _unfinished_reset(context: HostContext, function: pci.Function) -> CheckResult | None:
    """Keep out a GPU whose VFs are yet to be restored. This reason has `mend` called."""
    if not (count := sriov.vfs_before_unbind(context.host, function.address)):
        return None
    if not function.enabled_vfs:
        message = f"a reset has yet to restore its {count} virtual functions"
        return unchecked("nodes", reasons.NOT_LOADED, message)
    if context.may_write:
        sriov.forget_vfs(context.host, function.address)
    return None


def _with_memory(gpu: DiscoveredGpu, size: int) -> DiscoveredGpu:
    devices = (replace(each, traits={**each.traits, MEMORY: str(size)}) for each in gpu.devices)
    return replace(gpu, devices=tuple(devices), memory_mib=size >> 20)


def _mei_nodes(host: Host, function: pci.Function) -> tuple[DeviceNode, ...]:
    """Return the interfaces to a discrete card's firmware, which only a monitor is given."""
    return tuple(
        # The number in an interface's name comes from the PCI address, and so outlasts a reboot.
        DeviceNode(
            interface, f"/dev/{name}", f"/dev/{name}", sysfs_numbers(host, f"{folder}/{name}")
        )
        for interface in host.names(function.path)
        if ".mei-" in interface
        for folder in [f"{function.path}/{interface}/mei"]
        for name in host.names(folder)
        if host.find(f"/dev/{name}")
    )
