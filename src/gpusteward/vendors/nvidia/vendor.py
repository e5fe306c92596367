"""NVIDIA as a vendor: each of its abilities, and the module that has it."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpusteward.api import operand
from gpusteward.api.change import Purpose, Step
from gpusteward.api.layout import Naming, Slice
from gpusteward.api.mig import MigStatus
from gpusteward.api.node import Depth, GPUStatus
from gpusteward.api.policy import Extras
from gpusteward.api.profile import VGPU, Rule
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.host.launch import Launcher
from gpusteward.vendors import guests, headroom, model
from gpusteward.vendors.abilities import Incident, Installation, Layouts, Offering, Presentation
from gpusteward.vendors.finding import Finding
from gpusteward.vendors.host_memory import host_memory
from gpusteward.vendors.model import Access, Device, Glance, Gpu, Node, Site, Survey
from gpusteward.vendors.nvidia import (
    boards,
    cuda,
    devfiles,
    divide,
    driver,
    handover,
    hooks,
    keeper,
    mps,
    mps_operand,
    node_access,
    present,
    rdma,
    repair,
    reset,
    sensors,
    sizing,
    vgpus,
    visible,
    xid,
)
from gpusteward.vendors.nvidia.mig import build, caps, plan, restore
from gpusteward.vendors.nvidia.mig.profiles import WHOLE
from gpusteward.vendors.nvidia.survey import ask_vgpu_types, take_survey
from gpusteward.vendors.nvidia.tool import NvidiaSmi
from gpusteward.vendors.sensors import Measured, Reading, Series
from gpusteward.vendors.tools import Tool

_MODULES = ("nvidia", "nvidia_uvm", driver.VGPU_MODULE)


class Nvidia:
    name = "nvidia"
    pci_id = 0x10DE
    pci_classes: tuple[int, ...] = (pci.VGA, pci.THREE_D)
    drivers: tuple[str, ...] = ("nvidia",)
    unfit_drivers: tuple[str, ...] = ("nouveau", "NovaCore", "nova-core")
    deepest: Depth = "compute"
    layout_field = "mig"
    replica_mark = "::"
    plugin_sockets: Mapping[str, str] = {WHOLE: "nvidia-gpu.sock"}
    # Its chart also brings compute-domain.nvidia.com, which hands out no GPU and can run alone.
    dra_driver = "gpu.nvidia.com"
    notice_paths: tuple[str, ...] = keeper.NOTICES
    yielding: tuple[str, ...] = handover.YIELDING
    exporter = operand.DCGM_EXPORTER
    daemon_operand = operand.MPS_DAEMON
    daemon_processes: tuple[str, ...] = (mps.PROCESS,)

    def glance(self, site: Site, functions: Sequence[pci.Function]) -> Glance:
        host, found = site.host, driver.find_driver(site)
        loads = tuple(module_load(host, name) for name in _MODULES)
        library = host.locate(f"{found.folder}/{driver.CUDA}", found.root)
        stamp: tuple[object, ...] = (loads, driver.module_version(host), found, library)
        if driver.from_container(host, found):
            stamp += (keeper.container_run(host, found),)
        layouts = guests.stamps(host, functions)
        working = model.working(self, functions)
        hints: list[object] = [hooks.hook_program(host), *driver.daemon_sockets(host, found)]
        if driver.serves_vgpus(host, found):
            existing = vgpus.instances(host, (each.address for each in working))
            layouts |= {address: vgpus.stamp(host, each) for address, each in existing.items()}
            hints += (bool(host.find(f"{each.path}/mdev_supported_types")) for each in working)
        else:
            layouts |= caps.stamps(host, (each.address for each in working))
            hints.append(node_access.drm_stamp(host, working))
            hints += [rdma.problem(site)] if site.rdma.enabled else []
        layouts = mps.stamped(host, [each.address for each in functions], layouts)
        return Glance(stamp, layouts, tuple(hints))

    async def survey(self, site: Site, functions: Sequence[pci.Function]) -> Survey:
        if site.may_write:
            await repair.finish_interrupted(site, functions)
        survey = await take_survey(site, functions, model.working(self, functions))
        survey = await asyncio.to_thread(restore.applied, site, survey)
        return await asyncio.to_thread(node_access.added, site.host, survey)

    async def probe(
        self, host: Host, gpu: Gpu, device: Device, access: Access, depth: Depth
    ) -> Finding:
        view = access.view(CUDA_VISIBLE_DEVICES=device.id, CUDA_CACHE_DISABLE="1")
        # CUDA knows no PCI address for a MIG device, and may know none where there is no sysfs.
        unaddressed = device.id != gpu.uuid or not gpu.function.route
        memory = await asyncio.to_thread(host_memory, host) if gpu.unified_memory_mib else None
        request = cuda.CudaRequest(
            gpu.function.address,
            depth,
            through_mps=bool(view.folders),
            instance=unaddressed,
            uuid=device.id,
            host_is_short=bool(headroom.shortage(memory)),
        )
        return await host.run(cuda.probe, request, mps.for_probe(view, depth), model.DEADLINE)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return boards.model_name(host, function)

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, boards.passthrough_resource(host, function)

    async def set_vgpus(self, site: Site, gpu: Gpu, counts: Mapping[str, int]) -> None:
        address = gpu.function.address
        types, mig = await ask_vgpu_types(site, gpu) if counts else ([], gpu.mig)
        await divide.set_vgpus(site, address, counts, types, mig or MigStatus())

    def default_vgpus(self, types: Mapping[str, int]) -> dict[str, int]:
        return sizing.default(types)

    def vgpu_misfit(self, gpu: GPUStatus, counts: Mapping[str, int]) -> str:
        return sizing.misfit(counts, gpu.vgpu_types or {}, gpu.mig.profiles if gpu.mig else ())

    def only_adds_vgpus(self, gpu: GPUStatus, counts: Mapping[str, int]) -> bool:
        return sizing.only_adds(gpu, counts)

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], purpose: Purpose
    ) -> Layouts:
        return plan.plan_layouts(gpus, rules, purpose)

    async def partition(self, site: Site, step: Step) -> None:
        restore.forget(site.host, step.gpus[0])
        await build.partition(site, step)

    async def carve(self, site: Site, address: str, places: Sequence[Slice]) -> None:
        restore.forget(site.host, address)
        await build.carve(site, address, places)

    def present(
        self, survey: Survey, offerings: Sequence[Offering], naming: Naming, extras: Extras
    ) -> Presentation:
        return Presentation(present.labels(survey, offerings, naming))

    def most_clients(self, gpu: GPUStatus) -> int:
        return mps.most_clients(gpu)

    async def start_daemon(self, site: Site, gpu: Gpu, shared: Access, replicas: int) -> None:
        await mps.start(site, gpu, shared, replicas)

    async def stop_daemon(self, site: Site, gpu: Gpu) -> None:
        await mps.stop(site, gpu.function.address)

    async def supervise(self, host: Host, launcher: Launcher, *, multi_user: bool) -> None:
        await mps_operand.supervise(host, launcher, multi_user=multi_user)

    def installation(self, site: Site) -> Installation:
        return keeper.installation(site)

    async def clear(self, site: Site) -> None:
        await keeper.clear(site)

    async def release(self, site: Site, function: pci.Function) -> None:
        await handover.release(site, function)

    async def adopt(self, site: Site, function: pci.Function) -> None:
        await handover.adopt(site, function)

    def incident(self, line: str) -> Incident | None:
        return xid.incident(line)

    async def mend(self, site: Site, functions: Sequence[pci.Function]) -> None:
        await repair.mend(site, functions)

    async def reset(self, site: Site, gpu: Gpu) -> None:
        if gpu.mode != VGPU:
            await repair.reset_gpu(site, gpu)
            return
        # A GPU that has vGPUs or VFs cannot be reset, so they are made again afterwards.
        reset.check_possible([gpu.function])
        counts = Counter(each.guest.vgpu_type for each in gpu.devices if each.guest)
        await divide.set_vgpus(site, gpu.function.address, {}, [], MigStatus())
        await repair.reset_gpu(site, gpu)
        if counts:
            await self.set_vgpus(site, gpu, counts)

    async def sample(self, site: Site, gpus: Sequence[Gpu]) -> dict[str, Reading]:
        return await sensors.sample(site, gpus)

    def familiar(self, measured: Measured) -> Iterable[Series]:
        return sensors.familiar(measured)

    def tool(self, site: Site) -> Tool:
        return NvidiaSmi(site)

    async def enumerate(self, site: Site) -> list[pci.Function]:
        return await visible.functions(site, self.pci_id)

    async def unprivileged(self, site: Site, survey: Survey) -> Survey:
        return await visible.unprivileged(site, survey)

    def nodes_of(self, site: Site, function: pci.Function) -> tuple[Node, ...]:
        return visible.nodes_of(site, function)

    def explain_node(self, node: Node, finding: Finding) -> Finding:
        return visible.explain_node(node, finding)

    def link_nodes(self, host: Host, nodes: Sequence[Node], *, write: bool) -> list[str]:
        return devfiles.link(host, nodes, write=write)
