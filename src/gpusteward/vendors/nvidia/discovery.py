"""Describes NVIDIA's GPUs from what the kernel, the user-space driver and NVML say."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from gpusteward.api.layouts import MigStatus
from gpusteward.api.profile import VGPU
from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.tasks import TaskError, View
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.nvidia import (
    container_edits,
    device_nodes,
    driver_lifecycle,
    gpu_reset,
    health,
    labels,
    nvml,
    procfs,
    rdma,
    userspace,
    vgpu_sysfs,
)
from gpusteward.vendors.nvidia.mig import discovery as mig_discovery
from gpusteward.vendors.nvidia.mig.profiles import WHOLE_GPU, format_counts
from gpusteward.vendors.nvidia.nvml import NvmlGpu, NvmlReport
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
    task_failure,
)

_NVSWITCH_DRIVER = "/sys/bus/pci/drivers/nvidia-nvswitch"


@dataclass(frozen=True)
class _DriverState:
    """What the host's files say about the driver, before NVML is asked."""

    userspace: UserspaceDriver
    module_version: str
    majors: dict[str, int]
    common_edits: ContainerEdits
    view: View  # for NVML, with every NVIDIA node that exists
    problem: CheckResult | None  # of every GPU
    serves_vgpus: bool
    node_mode: int | None


async def describe_gpus(
    context: HostContext, functions: Sequence[pci.Function], bound: Sequence[pci.Function]
) -> Discovery:
    """Describe the `bound` GPUs: those of `functions` that are reachable and on the driver."""
    state, report = await _query_driver(context, [function.address for function in bound])
    return await asyncio.to_thread(_build_discovery, context, functions, bound, state, report)


async def query_vgpu_types(
    context: HostContext, gpu: DiscoveredGpu
) -> tuple[list[nvml.VgpuType], MigStatus | None]:
    """Return a GPU's vGPU types and its MIG status, opening no other GPU. Raises HostError."""
    address = gpu.function.address
    state, report = await _query_driver(context, [address], separately=True)
    if not state.serves_vgpus:
        raise HostError("the node has no vGPU host driver")
    answer = report.gpus.get(address, NvmlGpu())
    if problem := _driver_problem(state, report, answer):
        raise HostError(f"cannot divide {address}: {problem.message}")
    return answer.vgpu_types, mig_discovery.with_mig_status(gpu, answer).mig


async def _query_driver(
    context: HostContext, addresses: list[str], *, separately: bool = False
) -> tuple[_DriverState, NvmlReport]:
    """Ask NVML, and once more if a GPU in MIG mode lacked the nodes that show its instances."""

    async def query() -> tuple[_DriverState, NvmlReport]:
        state = await asyncio.to_thread(_read_driver_state, context)
        if not addresses or userspace.NVML not in state.view.libraries:
            return state, NvmlReport()
        if not separately:
            report = await _query_nvml(context.host, addresses, state.view)
            one_gpu_may_be_the_cause = report.problem and report.problem.reason != reasons.MISMATCH
            if len(addresses) == 1 or not one_gpu_may_be_the_cause:
                return state, report
        return state, await _query_nvml_separately(context.host, addresses, state.view)

    state, report = await query()
    lacked_nodes = [
        await device_nodes.make_capability_nodes(context, gpu.minor)
        for gpu in report.gpus.values()
        if gpu.mig_enabled and gpu.minor is not None
    ]
    return await query() if any(lacked_nodes) else (state, report)


async def _query_nvml(host: Host, addresses: list[str], view: View) -> NvmlReport:
    try:
        return await host.run(nvml.query, addresses, view, TASK_TIMEOUT)
    except TaskError as error:
        return NvmlReport(problem=task_failure("NVML", error))


async def _query_nvml_separately(host: Host, addresses: list[str], view: View) -> NvmlReport:
    """Ask about each GPU in a process that sees no other GPU.

    NVML starts every GPU that it can see, so a GPU that hangs or fails spoils a joint answer.
    """
    merged = NvmlReport()

    async def query(address: str) -> None:
        minor = (await asyncio.to_thread(procfs.gpu_information, host, address)).minor
        needed = ("/dev/nvidiactl", f"/dev/nvidia{minor}")
        nodes = {
            path: source
            for path, source in view.nodes.items()
            if minor is None or path in needed or path.startswith(device_nodes.CAPABILITY_FOLDER)
        }
        report = await _query_nvml(host, [address], View(nodes, view.libraries))
        merged.gpus[address] = report.gpus.get(address) or NvmlGpu(problem=report.problem)
        merged.cuda_version = merged.cuda_version or report.cuda_version
        merged.driver_version = merged.driver_version or report.driver_version

    await asyncio.gather(*map(query, addresses))
    return merged


def _read_driver_state(context: HostContext) -> _DriverState:
    host, driver = context.host, userspace.find_driver(context)
    common_edits = container_edits.common_edits(host, driver)
    libraries = common_edits.view().libraries
    nodes = device_nodes.existing_gpu_nodes(host, driver)
    minors = procfs.gpus_with_capabilities(host)
    nodes |= device_nodes.existing_capability_nodes(host, driver, minors)
    serves_vgpus = userspace.serves_vgpus(host, driver)
    needed = (userspace.NVML,) if serves_vgpus else (userspace.NVML, userspace.CUDA)
    problem = None
    if missing := [name for name in needed if name not in libraries]:
        message = userspace.missing_library_message(context, driver, missing[0])
        problem = unchecked("nodes", "LibraryMissing", message)
    elif serves_vgpus and driver_lifecycle.vgpu_manager_is_starting(host, driver):
        libraries = {}  # so that NVML is not asked
        message = "the vGPU manager has not finished starting"
        problem = unchecked("driver", reasons.NOT_READY, message)
    return _DriverState(
        userspace=driver,
        module_version=procfs.module_version(host),
        majors=character_majors(host),
        common_edits=common_edits,
        view=View(nodes, libraries),
        problem=problem,
        serves_vgpus=serves_vgpus,
        node_mode=procfs.node_permissions(host).required_mode,
    )


def _build_discovery(
    context: HostContext,
    functions: Sequence[pci.Function],
    bound: Sequence[pci.Function],
    state: _DriverState,
    report: NvmlReport,
) -> Discovery:
    host, pci_configs = context.host, []
    if not state.module_version:  # a sandbox may hide /sys/module
        state = replace(state, module_version=report.driver_version)
    for function in bound:
        with contextlib.suppress(OSError):
            pci_configs.append(host.read_bytes(f"{function.path}/config", 256))
    machine = host.text("/sys/class/dmi/id/product_name") or ""
    gpus = tuple(_describe_gpu(context, function, state, report) for function in bound)
    node_labels = labels.hardware_labels(
        functions, report, state.module_version, machine, pci_configs
    )
    if state.serves_vgpus:
        vgpus = vgpu_sysfs.list_vgpus(host, (function.address for function in bound))
        return Discovery(
            gpus=tuple(_with_vgpus(host, gpu, vgpus[gpu.function.address], report) for gpu in gpus),
            labels={key: value for key, value in node_labels.items() if "/cuda." not in key},
        )
    toolkit = container_edits.toolkit(host, state.userspace)
    warnings = _persistence_warnings(report) + procfs.scrubbing_warnings(host)
    return Discovery(gpus, state.common_edits, toolkit, node_labels, warnings)


def _persistence_warnings(report: NvmlReport) -> tuple[str, ...]:
    """Warn if NVML says that persistence mode is off.

    Ubuntu runs nvidia-persistenced with --no-persistence-mode, so a running daemon proves nothing.
    """
    if not (count := sum(not gpu.persistent for gpu in report.gpus.values())):
        return ()
    return (
        f"persistence mode is off on {count} of the NVIDIA GPUs, so each probe, sample and CUDA "
        "program starts an idle one anew, which takes seconds; `nvidia-smi -pm 1` turns it on",
    )


def _describe_gpu(
    context: HostContext, function: pci.Function, state: _DriverState, report: NvmlReport
) -> DiscoveredGpu:
    """Describe one GPU, with itself or its MIG instances as the devices for containers."""
    host, address = context.host, function.address
    answer = report.gpus.get(address, NvmlGpu())
    identity = answer if answer.minor is not None else procfs.gpu_information(host, address)
    minor = identity.minor
    nodes: tuple[DeviceNode, ...] = ()
    devices: tuple[Device, ...] = ()
    if minor is not None:
        nodes = (device_nodes.gpu_node(state.userspace, state.majors, minor, state.node_mode),)
        # When NVML is silent, the module still shows that the GPU has MIG instances.
        if identity.uuid and not procfs.instance_capabilities(host, minor):
            graphics = (node for node in drm_nodes(host, function.path) if host.find(node.source))
            edits = ContainerEdits((*nodes, *graphics))
            devices = (Device(identity.uuid, WHOLE_GPU, edits, WHOLE_GPU),)
    gpu = DiscoveredGpu(
        function=function,
        uuid=identity.uuid,
        model=identity.name,
        memory_mib=answer.memory_mib,
        unified_memory_mib=_host_memory_mib(host) if answer.unified_memory else 0,
        driver_version=state.module_version,
        devices=devices,
        nodes=nodes,
        links=_nvlinks(answer, report),
        problem=_driver_problem(state, report, answer) or _health_problem(context, state, answer),
        reset_with=gpu_reset.peers_reset_with(address, report.gpus),
        architecture=labels.family(*answer.capability) if answer.capability else "",
    )
    gpu = mig_discovery.with_mig_status(gpu, answer)
    if answer.mig and answer.mig.enabled and minor is not None and not state.serves_vgpus:
        return mig_discovery.with_mig_devices(host, state.userspace, gpu, minor, answer.mig)
    return gpu


def _host_memory_mib(host: Host) -> int:
    total = re.search(r"^MemTotal: +(\d+) kB", host.text("/proc/meminfo") or "", re.MULTILINE)
    return int(total[1]) >> 10 if total else 0


def _with_vgpus(
    host: Host, gpu: DiscoveredGpu, vgpus: Sequence[vgpu_sysfs.Vgpu], report: NvmlReport
) -> DiscoveredGpu:
    """Return a GPU as a vGPU host driver serves it, with its vGPUs as its devices."""
    types = report.gpus.get(gpu.function.address, NvmlGpu()).vgpu_types
    names = {vgpu: vgpu_sysfs.type_name(host, vgpu, types) for vgpu in vgpus}
    devices = tuple(vgpu_sysfs.as_device(host, vgpu, name) for vgpu, name in names.items() if name)
    problem = gpu.problem
    if nameless := [vgpu.address for vgpu, name in names.items() if not name]:
        message = f"the driver does not name the type of the vGPU {nameless[0]}"
        problem = problem or unchecked("driver", reasons.NOT_READY, message)
    return replace(
        gpu,
        driver_mode=VGPU,
        layout=format_counts(vgpu_sysfs.count_types(devices)),
        devices=devices,
        nodes=gpu.nodes + vm_devices.container_edits(host, [vgpu.folder for vgpu in vgpus]).nodes,
        problem=problem,
        vgpu_types=vgpu_sysfs.capacities(types),
        slices=tuple(structs.replace(part, device="") for part in gpu.slices),
    )


def _driver_problem(state: _DriverState, report: NvmlReport, answer: NvmlGpu) -> CheckResult | None:
    """Return why the driver does not describe a GPU."""
    if report.problem and report.problem.reason == reasons.MISMATCH:
        versions = state.userspace.version, state.module_version
        message = "the libraries ({}) do not match the kernel module ({})".format(*versions)
        return unchecked("nodes", reasons.MISMATCH, message)
    return state.problem or report.problem or answer.problem


def _health_problem(
    context: HostContext, state: _DriverState, answer: NvmlGpu
) -> CheckResult | None:
    """Return what keeps a GPU out of service although it answers. Its layout can still change."""
    # While the fabric is down its links may be too, and some boards' switches are not on PCI.
    has_switches = nvml.SWITCH in answer.links or any(
        ":" in name for name in context.host.names(_NVSWITCH_DRIVER)
    )
    problem = health.evaluate(
        answer.health, answer.capability, mig_enabled=answer.mig_enabled, has_switches=has_switches
    )
    return problem or (None if state.serves_vgpus else rdma.problem(context, answer.name))


def _nvlinks(gpu: NvmlGpu, report: NvmlReport) -> dict[str, int]:
    """Count the NVLinks to each peer: direct links, plus those that both have to the switches."""
    to_switches = gpu.links.get(nvml.SWITCH, 0)
    counts = {
        address: gpu.links.get(address, 0) + min(to_switches, peer.links.get(nvml.SWITCH, 0))
        for address, peer in report.gpus.items()
        if peer is not gpu
    }
    return {address: count for address, count in counts.items() if count}
