"""NVIDIA as a vendor: each of its abilities, and the module that has it."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpusteward.api import operand
from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.layout import Naming, Slice
from gpusteward.api.mig import MigStatus
from gpusteward.api.node import Depth, GPUStatus
from gpusteward.api.policy import Extras
from gpusteward.api.profile import VGPU, Rule
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.host.launch import Launcher
from gpusteward.vendors.abilities import (
    AdvertisedDevice,
    HealthEvent,
    Installation,
    LayoutPlan,
    NodeLabels,
)
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common import free_memory, vm_devices
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.common.telemetry import Measured, Reading, Series
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.driver import working as on_own_driver
from gpusteward.vendors.nvidia import (
    cuda,
    device_nodes,
    driver_lifecycle,
    enumerator,
    gpu_reset,
    handover,
    hooks,
    mps,
    mps_daemon,
    node_access,
    present,
    products,
    rdma,
    repair,
    sizing,
    telemetry,
    userspace,
    vgpu,
    vgpu_sysfs,
    xid,
)
from gpusteward.vendors.nvidia.cross_check import NvidiaSmi
from gpusteward.vendors.nvidia.discovery import ask_vgpu_types, take_survey
from gpusteward.vendors.nvidia.mig import apply, caps, plan, restore
from gpusteward.vendors.nvidia.mig.profiles import WHOLE
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)

_MODULES = ("nvidia", "nvidia_uvm", userspace.VGPU_MODULE)


class Nvidia(Driver):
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
    ready_file_paths: tuple[str, ...] = driver_lifecycle.NOTICES
    releasing_processes: tuple[str, ...] = handover.YIELDING
    exporter = operand.DCGM_EXPORTER
    daemon_operand = operand.MPS_DAEMON
    daemon_processes: tuple[str, ...] = (mps.PROCESS,)

    def __init__(self) -> None:
        self.partitioner = self
        self.dynamic_partitioner = self
        self.vgpu_manager = self
        self.sharing_daemon = self
        self.driver_manager = self
        self.repairer = self
        self.labeler = self
        self.telemetry = self
        self.enumerator = self

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        host, found = context.host, userspace.find_driver(context)
        loads = tuple(module_load(host, name) for name in _MODULES)
        library = host.locate(f"{found.folder}/{userspace.CUDA}", found.root)
        stamp: tuple[object, ...] = (loads, userspace.module_version(host), found, library)
        if userspace.from_container(host, found):
            stamp += (driver_lifecycle.container_run(host, found),)
        layouts = vm_devices.fingerprints(host, functions)
        working = on_own_driver(self, functions)
        hints: list[object] = [hooks.hook_program(host), *userspace.daemon_sockets(host, found)]
        if userspace.serves_vgpus(host, found):
            existing = vgpu_sysfs.instances(host, (each.address for each in working))
            layouts |= {address: vgpu_sysfs.stamp(host, each) for address, each in existing.items()}
            hints += (bool(host.find(f"{each.path}/mdev_supported_types")) for each in working)
        else:
            layouts |= caps.stamps(host, (each.address for each in working))
            hints.append(node_access.drm_stamp(host, working))
            hints += [rdma.problem(context)] if context.rdma.enabled else []
        layouts = mps.stamped(host, [each.address for each in functions], layouts)
        return PollResult(stamp, layouts, tuple(hints))

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        if context.may_write:
            await repair.finish_interrupted(context, functions)
        discovery = await take_survey(context, functions, on_own_driver(self, functions))
        discovery = await asyncio.to_thread(restore.applied, context, discovery)
        return await asyncio.to_thread(node_access.added, context.host, discovery)

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, access: ContainerEdits, depth: Depth
    ) -> CheckResult:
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
            host_is_short=bool(free_memory.shortage(memory)),
        )
        return await host.run(cuda.probe, request, mps.for_probe(view, depth), TASK_TIMEOUT)

    def model_name(self, host: Host, function: pci.Function) -> str:
        return products.model_name(host, function)

    def unsupported_board(self, host: Host) -> str:
        family = host.text("/sys/devices/soc0/family") or ""
        if not (host.find("/etc/nv_tegra_release") or family.lower().startswith("tegra")):
            return ""
        return "this is a Jetson (Tegra) board, whose integrated GPU gpusteward does not support"

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, products.passthrough_resource(host, function)

    async def set_vgpus(
        self, context: HostContext, gpu: DiscoveredGpu, counts: Mapping[str, int]
    ) -> None:
        address = gpu.function.address
        types, mig = await ask_vgpu_types(context, gpu) if counts else ([], gpu.mig)
        await vgpu.set_vgpus(context, address, counts, types, mig or MigStatus())

    def default_vgpus(self, types: Mapping[str, int]) -> dict[str, int]:
        return sizing.default(types)

    def vgpu_misfit(self, gpu: GPUStatus, counts: Mapping[str, int]) -> str:
        return sizing.misfit(counts, gpu.vgpu_types or {}, gpu.mig.profiles if gpu.mig else ())

    def only_adds_vgpus(self, gpu: GPUStatus, counts: Mapping[str, int]) -> bool:
        return sizing.only_adds(gpu, counts)

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
    ) -> LayoutPlan:
        return plan.plan_layouts(gpus, rules, desired)

    async def partition(self, context: HostContext, step: Step) -> None:
        restore.forget(context.host, step.gpus[0])
        await apply.partition(context, step)

    async def set_partitions(
        self, context: HostContext, address: str, places: Sequence[Slice]
    ) -> None:
        restore.forget(context.host, address)
        await apply.set_partitions(context, address, places)

    def present(
        self,
        discovery: Discovery,
        offerings: Sequence[AdvertisedDevice],
        naming: Naming,
        extras: Extras,
    ) -> NodeLabels:
        return NodeLabels(present.labels(discovery, offerings, naming))

    def most_clients(self, gpu: GPUStatus) -> int:
        return mps.most_clients(gpu)

    async def start_daemon(
        self, context: HostContext, gpu: DiscoveredGpu, shared: ContainerEdits, replicas: int
    ) -> None:
        await mps.start(context, gpu, shared, replicas)

    async def stop_daemon(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        await mps.stop(context, gpu.function.address)

    async def supervise(self, host: Host, launcher: Launcher, *, multi_user: bool) -> None:
        await mps_daemon.supervise(host, launcher, multi_user=multi_user)

    def installation(self, context: HostContext) -> Installation:
        return driver_lifecycle.installation(context)

    async def clear(self, context: HostContext) -> None:
        await driver_lifecycle.clear(context)

    async def release(self, context: HostContext, function: pci.Function) -> None:
        await handover.release(context, function)

    async def adopt(self, context: HostContext, function: pci.Function) -> None:
        await handover.adopt(context, function)

    def parse_log_line(self, line: str) -> HealthEvent | None:
        return xid.incident(line)

    async def mend_nodes(self, context: HostContext, functions: Sequence[pci.Function]) -> None:
        await repair.mend(context, functions)

    async def reset(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        if gpu.driver_mode != VGPU:
            await repair.reset_gpu(context, gpu)
            return
        # A GPU that has vGPUs or VFs cannot be reset, so they are made again afterwards.
        gpu_reset.check_possible([gpu.function])
        counts = Counter(each.vfio.vgpu_type for each in gpu.devices if each.vfio)
        await vgpu.set_vgpus(context, gpu.function.address, {}, [], MigStatus())
        await repair.reset_gpu(context, gpu)
        if counts:
            await self.set_vgpus(context, gpu, counts)

    async def sample(
        self, context: HostContext, gpus: Sequence[DiscoveredGpu]
    ) -> dict[str, Reading]:
        return await telemetry.sample(context, gpus)

    def compat_metrics(self, measured: Measured) -> Iterable[Series]:
        return telemetry.compat_metrics(measured)

    def tool(self, context: HostContext) -> Tool:
        return NvidiaSmi(context)

    async def enumerate(self, context: HostContext) -> list[pci.Function]:
        return await enumerator.functions(context, self.pci_id)

    async def unprivileged(self, context: HostContext, discovery: Discovery) -> Discovery:
        return await enumerator.unprivileged(context, discovery)

    def nodes_of(self, context: HostContext, function: pci.Function) -> tuple[DeviceNode, ...]:
        return enumerator.nodes_of(context, function)

    def explain_node(self, node: DeviceNode, verdict: CheckResult) -> CheckResult:
        return enumerator.explain_node(node, verdict)

    def dev_char_links(self, host: Host, nodes: Sequence[DeviceNode], *, write: bool) -> list[str]:
        return device_nodes.dev_char_links(host, nodes, write=write)
