"""NVIDIA's `Driver`: polling, discovery and probes, and the module behind each optional ability."""

import asyncio
from collections.abc import Hashable, Mapping, Sequence

from gpusteward.api.node import Depth
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import module_load
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common import free_memory, vm_devices
from gpusteward.vendors.common.host_memory import host_memory
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.nvidia import (
    burn_in,
    container_edits,
    cuda,
    device_nodes,
    driver_lifecycle,
    enumerator,
    labels,
    mps,
    procfs,
    products,
    rdma,
    repair,
    telemetry,
    userspace,
    vgpu,
    vgpu_sysfs,
    xid,
)
from gpusteward.vendors.nvidia.cross_check import NvidiaSmi
from gpusteward.vendors.nvidia.discovery import describe_gpus
from gpusteward.vendors.nvidia.mig import apply as mig_apply
from gpusteward.vendors.nvidia.mig.profiles import WHOLE_GPU
from gpusteward.vendors.nvidia.operands import EXPORTER_NAME
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)

_MODULES = ("nvidia", "nvidia_uvm", userspace.VGPU_MODULE)


class Nvidia(Driver):
    """Discovers GPUs through sysfs and NVML, and probes them through the CUDA driver API."""

    name = "nvidia"
    pci_id = products.PCI_VENDOR_ID
    pci_classes: tuple[int, ...] = (pci.VGA, pci.THREE_D)
    drivers: tuple[str, ...] = ("nvidia",)
    unfit_drivers: tuple[str, ...] = ("nouveau", "NovaCore", "nova-core")
    deepest: Depth = "compute"
    layout_field = "mig"
    resource_prefixes = ("gpu", "mig")
    replica_mark = "::"
    whole_gpu_resource = WHOLE_GPU
    plugin_sockets: Mapping[str, str] = {WHOLE_GPU: "nvidia-gpu.sock"}
    # Its chart also brings compute-domain.nvidia.com, which hands out no GPU and can run alone.
    dra_driver = "gpu.nvidia.com"
    control_device = "/dev/nvidiactl"
    exporter = EXPORTER_NAME

    partitioner = mig_apply
    dynamic_partitioner = mig_apply
    vgpu_manager = vgpu
    sharing_daemon = mps
    driver_manager = driver_lifecycle
    repairer = repair
    labeler = labels
    compat_metrics = staticmethod(telemetry.compat_metrics)
    telemetry = telemetry
    load_tester = burn_in
    enumerator = enumerator

    model_name = staticmethod(products.model_name)
    parse_log_line = staticmethod(xid.parse_log_line)
    dev_char_links = staticmethod(device_nodes.dev_char_links)

    def poll(self, context: HostContext, functions: Sequence[pci.Function]) -> PollResult:
        host, driver = context.host, userspace.find_driver(context)
        bound = working(self, functions)
        addresses = [function.address for function in bound]
        layouts = vm_devices.fingerprints(host, functions)
        hints: list[Hashable] = [
            container_edits.hook_program(host),
            *userspace.daemon_sockets(host, driver),
        ]
        if userspace.serves_vgpus(host, driver):
            layouts |= vgpu_sysfs.fingerprints(host, addresses)
            hints += (bool(host.find(f"{gpu.path}/mdev_supported_types")) for gpu in bound)
        else:
            layouts |= procfs.mig_fingerprints(host, addresses)
            hints.append(container_edits.drm_fingerprint(host, bound))
            if problem := rdma.problem(context):
                hints.append(problem.message)
        for function in functions:
            if daemon := mps.fingerprint(host, function.address):
                layouts[function.address] = f"{layouts.get(function.address, '')} {daemon}"
        return PollResult(_driver_fingerprint(host, driver), layouts, tuple(hints))

    async def discover(self, context: HostContext, functions: Sequence[pci.Function]) -> Discovery:
        if context.may_write:
            await repair.finish_interrupted_steps(context, functions)
        discovery = await describe_gpus(context, functions, working(self, functions))

        def complete() -> Discovery:
            shared = mps.with_daemons(context.host, discovery)
            checked = mig_apply.with_pending_restores(context, shared)
            return container_edits.with_groups_and_aliases(context.host, checked)

        return await asyncio.to_thread(complete)

    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, depth: Depth
    ) -> CheckResult:
        view = edits.view(CUDA_VISIBLE_DEVICES=device.id, CUDA_CACHE_DISABLE="1")
        memory = await asyncio.to_thread(host_memory, host) if gpu.unified_memory_mib else None
        request = cuda.CudaRequest(
            gpu.function.address,
            depth,
            through_mps=bool(view.folders),
            # CUDA knows no PCI address for a MIG device, and may know none where there is no sysfs.
            by_ordinal=device.id != gpu.uuid or not gpu.function.route,
            uuid=device.id,
            host_memory_low=bool(free_memory.shortage(memory)),
        )
        return await host.run(cuda.probe, request, mps.probe_view(view, depth), TASK_TIMEOUT)

    def unsupported_board(self, host: Host) -> str:
        family = host.text("/sys/devices/soc0/family") or ""
        if not (host.find("/etc/nv_tegra_release") or family.lower().startswith("tegra")):
            return ""
        return "this is a Jetson (Tegra) board, whose integrated GPU gpusteward does not support"

    def passthrough_names(self, host: Host, function: pci.Function, group: int) -> tuple[str, str]:
        return function.address, products.passthrough_resource(host, function)

    def tool(self, context: HostContext) -> Tool:
        return NvidiaSmi(context)


def _driver_fingerprint(host: Host, driver: UserspaceDriver) -> tuple[Hashable, ...]:
    """Identify the loaded modules, the libraries and the run of a driver container.

    Stored fingerprints hash the result, so it holds only strings, numbers and tuples.
    """
    fingerprint = (
        tuple(module_load(host, name) for name in _MODULES),
        procfs.module_version(host),
        (driver.root, driver.folder, driver.version, driver.dev_root),
        host.locate(f"{driver.folder}/{userspace.CUDA}", driver.root),
    )
    if userspace.from_container(host, driver):
        return *fingerprint, driver_lifecycle.container_fingerprint(host, driver)
    return fingerprint
