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
from gpusteward.vendors import complaints, guests, model, reasons, remedies, runtimes
from gpusteward.vendors.abilities import Incident, Offering, Presentation
from gpusteward.vendors.drm import ask_each, drm_nodes
from gpusteward.vendors.finding import Finding, busy, unchecked
from gpusteward.vendors.intel import ioctls, labels, level_zero, log, sensors, usage
from gpusteward.vendors.intel.present import CARD, MEMORY, present
from gpusteward.vendors.intel.products import PRODUCTS, Product
from gpusteward.vendors.intel.tool import XpuSmi
from gpusteward.vendors.model import Access, Device, Glance, Gpu, Mount, Node, Site, Survey
from gpusteward.vendors.sensors import Reading
from gpusteward.vendors.tools import Tool

_BY_PATH = "/dev/dri/by-path"


class Intel:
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

    def glance(self, site: Site, functions: Sequence[pci.Function]) -> Glance:
        # Each GPU depends on its own driver alone, and a rebind can change its card number.
        host = site.host
        layouts = {
            each.address: f"{module_load(host, each.driver or '')} {host.names(f'{each.path}/drm')}"
            for each in model.working(self, functions)
        }
        layouts |= guests.stamps(host, functions)
        # These appear some time after their card does.
        hints = (*host.names(_BY_PATH), *host.names("/sys/class/mei"))
        return Glance(driver=None, layouts=layouts, hints=hints)

    async def survey(self, site: Site, functions: Sequence[pci.Function]) -> Survey:
        host, working = site.host, model.working(self, functions)
        gpus = await asyncio.to_thread(lambda: [_gpu(site, function) for function in working])
        unsized = [gpu for gpu in gpus if not gpu.memory_mib]  # only Intel's own i915 tells sysfs
        for gpu, size in zip(unsized, await ask_each(host, ioctls.memory, unsized), strict=True):
            gpus[gpus.index(gpu)] = _with_memory(gpu, size or 0)
        return Survey(
            gpus=tuple(gpus),
            shared=await asyncio.to_thread(_shared, site),
            computes=bool(await asyncio.to_thread(level_zero.installed, host)),
            labels=labels.describe(
                [each for each in functions if each.reachable], has_driver=bool(working)
            ),
        )

    async def probe(
        self, host: Host, gpu: Gpu, device: Device, access: Access, depth: Depth
    ) -> Finding:
        function = gpu.function
        request = ioctls.IntelRequest(
            access.nodes[-1].path, function.driver or "", function.device_id
        )
        finding = await host.run(ioctls.probe, request, access.view(), model.DEADLINE)
        libraries = await asyncio.to_thread(level_zero.installed, host)
        if not (finding.passed and libraries):
            return finding
        if depth == "compute" and (shortage := await usage.shortage(host, gpu, device)):
            return busy(f"{finding.message}; {shortage}")
        job = runtimes.Job(level_zero.LOADER, function.address)
        view = structs.replace(access.view(), libraries=libraries)
        return await runtimes.deepen(host, level_zero.probe, job, view, depth, finding)

    async def memory_shortage(self, host: Host, gpu: Gpu, device: Device) -> str:
        return await usage.shortage(host, gpu, device)

    def makes_vfs(self, host: Host, function: pci.Function) -> bool:
        """The kernel's own i915 makes none. Intel's builds that do have a folder to set them up."""
        if function.driver != "i915" or function.enabled_vfs:
            return True
        drm = f"{function.path}/drm"
        cards = [f"{drm}/{name}" for name in host.names(drm) if name.startswith("card")]
        folders = (f"{card}/{name}" for card in cards for name in ("iov", "prelim_iov"))
        return not cards or any(map(host.find, folders))  # with no card, it is still starting

    def incident(self, line: str) -> Incident | None:
        return complaints.read(line, self.drivers, log.COMPLAINTS)

    async def mend(self, site: Site, functions: Sequence[pci.Function]) -> None:
        try:
            await remedies.give_drivers(site.host, functions, self.drivers)
        finally:
            await asyncio.to_thread(self._remake_nodes, site.host, functions)
        for function in functions:
            await sriov.restore_vfs(site.host, function.address)

    def _remake_nodes(self, host: Host, functions: Sequence[pci.Function]) -> None:
        now = model.working(self, [pci.read_function(host, each.address) for each in functions])
        remedies.remake_nodes(host, (node for each in now for node in drm_nodes(host, each.path)))

    async def reset(self, site: Site, gpu: Gpu) -> None:
        await remedies.rebind(site.host, gpu.function)

    async def sample(self, site: Site, gpus: Sequence[Gpu]) -> dict[str, Reading]:
        return await sensors.sample(site.host, gpus)

    def tool(self, site: Site) -> Tool:
        return XpuSmi(site)

    def present(
        self, survey: Survey, offerings: Sequence[Offering], naming: Naming, extras: Extras
    ) -> Presentation:
        return present(survey, offerings, extras)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return _model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, f"gpu.intel.com/{'vf' if function.virtual else 'pf'}"


def _model_name(host: Host, function: pci.Function) -> str:
    return labels.MODELS.get(function.device_hex) or pci.model_name(host, function)


def _shared(site: Site) -> Access:
    """Only in a mounted folder do the entries stay links, which some programs insist on."""
    wanted = site.extras.by_path == "all" and site.host.find(_BY_PATH)
    return Access(mounts=(Mount("by-path", _BY_PATH, _BY_PATH),)) if wanted else Access()


def _gpu(site: Site, function: pci.Function) -> Gpu:
    host = site.host
    gpu = Gpu(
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
    access = Access(nodes, mounts if site.extras.by_path == "single" else ())
    device = Device(f"{card}-0", f"gpu.intel.com/{function.driver}", access, traits={CARD: card})
    problem = _unfinished_reset(site, function)
    gpu = replace(gpu, devices=(device,), nodes=_mei_nodes(host, function), problem=problem)
    folder = f"{function.path}/drm/{card}"
    tiles = sum(name.startswith("gt") for name in host.names(f"{folder}/gt")) or 1
    return _with_memory(gpu, (host.number(f"{folder}/lmem_total_bytes") or 0) * tiles)


def _unfinished_reset(site: Site, function: pci.Function) -> Finding | None:
    """Keep out a GPU whose VFs are yet to be restored. This reason has `mend` called."""
    if not (count := sriov.vfs_before_unbind(site.host, function.address)):
        return None
    if not function.enabled_vfs:
        message = f"a reset has yet to restore its {count} virtual functions"
        return unchecked("nodes", reasons.NOT_LOADED, message)
    if site.may_write:
        sriov.forget_vfs(site.host, function.address)
    return None


def _with_memory(gpu: Gpu, size: int) -> Gpu:
    devices = (replace(each, traits={**each.traits, MEMORY: str(size)}) for each in gpu.devices)
    return replace(gpu, devices=tuple(devices), memory_mib=size >> 20)


def _mei_nodes(host: Host, function: pci.Function) -> tuple[Node, ...]:
    """Return the interfaces to a discrete card's firmware, which only a monitor is given."""
    return tuple(
        # The number in an interface's name comes from the PCI address, and so outlasts a reboot.
        Node(interface, f"/dev/{name}", f"/dev/{name}", sysfs_numbers(host, f"{folder}/{name}"))
        for interface in host.names(function.path)
        if ".mei-" in interface
        for folder in [f"{function.path}/{interface}/mei"]
        for name in host.names(folder)
        if host.find(f"/dev/{name}")
    )
