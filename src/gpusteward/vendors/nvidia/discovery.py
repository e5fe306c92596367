"""Puts together what the kernel, the driver's files and NVML say about NVIDIA's GPUs."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from gpusteward.api.mig import MigStatus
from gpusteward.api.profile import VGPU
from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.native import TaskError, View
from gpusteward.vendors import types
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.nvidia import (
    device_nodes,
    driver_lifecycle,
    gpu_reset,
    health,
    hooks,
    labels,
    mps,
    nvml,
    permissions,
    procfs,
    rdma,
    scrubbing,
    userspace,
    vgpu_sysfs,
)
from gpusteward.vendors.nvidia.mig import caps
from gpusteward.vendors.nvidia.mig import discovery as mig_devices
from gpusteward.vendors.nvidia.mig.profiles import WHOLE
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu, Discovery, HostContext

_SWITCHES = "/sys/bus/pci/drivers/nvidia-nvswitch"


@dataclass(frozen=True)
class _Userland:
    driver: userspace.Driver
    module_version: str
    majors: dict[str, int]
    shared: ContainerEdits
    view: View  # with every NVIDIA node that exists
    problem: CheckResult | None
    serves_vgpus: bool
    node_mode: int | None


async def take_survey(
    context: HostContext, functions: Sequence[pci.Function], working: Sequence[pci.Function]
) -> Discovery:
    userland, report = await _inquire(context, [each.address for each in working])
    found = await asyncio.to_thread(_survey, context, functions, working, userland, report)
    return await asyncio.to_thread(mps.applied, context.host, found)


async def ask_vgpu_types(
    context: HostContext, gpu: DiscoveredGpu
) -> tuple[list[nvml.VgpuType], MigStatus | None]:
    address = gpu.function.address
    userland, report = await _inquire(context, [address], singly=True)
    if not userland.serves_vgpus:
        raise HostError("the node has no vGPU host driver")
    answer = report.gpus.get(address, nvml.NvmlGpu())
    if problem := _problem(userland, report, answer):
        raise HostError(f"cannot divide {address}: {problem.message}")
    return answer.vgpu_types, mig_devices.with_layout(gpu, answer).mig


async def _inquire(
    context: HostContext, addresses: list[str], *, singly: bool = False
) -> tuple[_Userland, nvml.NvmlReport]:
    """Ask NVML, and once more if a GPU in MIG mode lacked the nodes that show its instances."""

    async def ask() -> tuple[_Userland, nvml.NvmlReport]:
        userland = await asyncio.to_thread(_read_userland, context)
        if not addresses or userspace.NVML not in userland.view.libraries:
            return userland, nvml.NvmlReport()
        if not singly:
            report = await _ask_nvml(context.host, addresses, userland.view)
            spoilt = report.problem and report.problem.reason != "VersionMismatch"
            if len(addresses) == 1 or not spoilt:
                return userland, report
        return userland, await _ask_nvml_singly(context.host, addresses, userland.view)

    userland, report = await ask()
    made = [
        await device_nodes.make_capabilities(context, gpu.minor)
        for gpu in report.gpus.values()
        if gpu.divided and gpu.minor is not None
    ]
    return await ask() if any(made) else (userland, report)


async def _ask_nvml(host: Host, addresses: list[str], view: View) -> nvml.NvmlReport:
    try:
        return await host.run(nvml.query, addresses, view, types.TASK_TIMEOUT)
    except TaskError as error:
        return nvml.NvmlReport(problem=types.task_failure("NVML", error))


async def _ask_nvml_singly(host: Host, addresses: list[str], view: View) -> nvml.NvmlReport:
    """NVML starts every GPU that it can see, so one that hangs or fails spoils a joint answer."""
    merged = nvml.NvmlReport()

    async def ask(address: str) -> None:
        minor = (await asyncio.to_thread(procfs.describe, host, address)).minor
        own = ("/dev/nvidiactl", f"/dev/nvidia{minor}")
        nodes = {
            path: source
            for path, source in view.nodes.items()
            if minor is None or path in own or path.startswith(caps.NODES)
        }
        report = await _ask_nvml(host, [address], View(nodes, view.libraries))
        merged.gpus[address] = report.gpus.get(address) or nvml.NvmlGpu(problem=report.problem)
        merged.cuda_version = merged.cuda_version or report.cuda_version
        merged.driver_version = merged.driver_version or report.driver_version

    await asyncio.gather(*map(ask, addresses))
    return merged


def _read_userland(context: HostContext) -> _Userland:
    host, found = context.host, userspace.find_driver(context)
    shared = userspace.shared_access(host, found)
    libraries = shared.view().libraries
    dev = f"{found.dev_root}/dev"
    nodes = {
        f"/dev/{name}": f"{dev}/{name}"
        for name in host.names(dev)
        if re.fullmatch(r"nvidia(\d+|ctl)", name)
    }
    nodes |= caps.in_view(host, found, caps.minors(host))
    vgpu = userspace.serves_vgpus(host, found)
    needed = (userspace.NVML,) if vgpu else (userspace.NVML, userspace.CUDA)
    missing = next((name for name in needed if name not in libraries), None)
    problem = None
    if missing:
        problem = unchecked(
            "nodes", "LibraryMissing", userspace.missing_library(context, found, missing)
        )
    elif vgpu and driver_lifecycle.manager_is_starting(host, found):
        libraries = {}  # so that NVML is not asked
        problem = unchecked(
            "driver", "DriverNotReady", "the vGPU manager has not finished starting"
        )
    version, majors = userspace.module_version(host), character_majors(host)
    view, mode = View(nodes, libraries), permissions.read(host).least
    return _Userland(found, version, majors, shared, view, problem, vgpu, mode)


def _survey(
    context: HostContext,
    functions: Sequence[pci.Function],
    working: Sequence[pci.Function],
    userland: _Userland,
    report: nvml.NvmlReport,
) -> Discovery:
    host, configs = context.host, []
    if not userland.module_version:  # a sandbox may hide /sys/module
        userland = replace(userland, module_version=report.driver_version)
    for function in working:
        with contextlib.suppress(OSError):
            configs.append(host.read_bytes(f"{function.path}/config", 256))
    machine = host.text("/sys/class/dmi/id/product_name") or ""
    gpus = tuple(_describe_gpu(context, function, userland, report) for function in working)
    described = labels.describe(functions, report, userland.module_version, machine, configs)
    if userland.serves_vgpus:
        existing = vgpu_sysfs.instances(host, (each.address for each in working))
        return Discovery(
            gpus=tuple(_divided(host, gpu, existing[gpu.function.address], report) for gpu in gpus),
            labels={key: value for key, value in described.items() if "/cuda." not in key},
        )
    toolkit = hooks.toolkit(host, userland.driver)
    warnings = _persistence_warnings(report) + scrubbing.warnings(host)
    return Discovery(gpus, userland.shared, toolkit, described, warnings)


def _persistence_warnings(report: nvml.NvmlReport) -> tuple[str, ...]:
    """Ubuntu runs nvidia-persistenced with --no-persistence-mode, so the daemon is no sign."""
    if not (count := sum(not gpu.persistent for gpu in report.gpus.values())):
        return ()
    return (
        f"persistence mode is off on {count} of the NVIDIA GPUs, so each probe, sample and CUDA "
        "program starts an idle one anew, which takes seconds; `nvidia-smi -pm 1` turns it on",
    )


def _describe_gpu(
    context: HostContext, function: pci.Function, userland: _Userland, report: nvml.NvmlReport
) -> DiscoveredGpu:
    host, answer = context.host, report.gpus.get(function.address, nvml.NvmlGpu())
    known = answer if answer.minor is not None else procfs.describe(host, function.address)
    devices: tuple[Device, ...] = ()
    minors = () if known.minor is None else (known.minor,)
    nodes = tuple(
        userspace.gpu_node(userland.driver, userland.majors, each, userland.node_mode)
        for each in minors
    )
    # When NVML is silent, the module still tells that the GPU is not whole.
    if known.uuid and nodes and not any(caps.of_instances(host, each) for each in minors):
        graphics = (each for each in drm_nodes(host, function.path) if host.find(each.source))
        devices = (Device(known.uuid, WHOLE, ContainerEdits((*nodes, *graphics)), WHOLE),)
    gpu = DiscoveredGpu(
        function=function,
        uuid=known.uuid,
        model=known.name,
        memory_mib=answer.memory_mib,
        unified_memory_mib=_host_memory_mib(host) if answer.unified_memory else 0,
        driver_version=userland.module_version,
        devices=devices,
        nodes=nodes,
        links=_links(answer, report),
        problem=_problem(userland, report, answer) or _ailment(context, userland, answer),
        reset_with=gpu_reset.companions(function.address, report.gpus),
        architecture=labels.family(*answer.capability) if answer.capability else "",
    )
    gpu = mig_devices.with_layout(gpu, answer)
    if answer.mig and answer.mig.enabled and minors and not userland.serves_vgpus:
        return mig_devices.for_containers(host, userland.driver, gpu, minors[0], answer.mig)
    return gpu


def _host_memory_mib(host: Host) -> int:
    total = re.search(r"^MemTotal: +(\d+) kB", host.text("/proc/meminfo") or "", re.MULTILINE)
    return int(total[1]) >> 10 if total else 0


def _divided(
    host: Host,
    gpu: DiscoveredGpu,
    instances: Sequence[vgpu_sysfs.Instance],
    report: nvml.NvmlReport,
) -> DiscoveredGpu:
    """Return a GPU as a vGPU host driver serves it."""
    answer = report.gpus.get(gpu.function.address, nvml.NvmlGpu())
    names = {each: vgpu_sysfs.full_name(host, each, answer.vgpu_types) for each in instances}
    devices = tuple(vgpu_sysfs.device(host, each, name) for each, name in names.items() if name)
    problem = gpu.problem
    if nameless := [each.address for each, name in names.items() if not name]:
        message = f"the driver does not name the type of the vGPU {nameless[0]}"
        problem = problem or unchecked("driver", "DriverNotReady", message)
    return replace(
        gpu,
        driver_mode=VGPU,
        layout=vgpu_sysfs.layout(devices),
        devices=devices,
        nodes=gpu.nodes
        + vm_devices.container_edits(host, [each.folder for each in instances]).nodes,
        problem=problem,
        vgpu_types=vgpu_sysfs.capacities(answer.vgpu_types),
        slices=tuple(structs.replace(each, device="") for each in gpu.slices),
    )


def _problem(
    userland: _Userland, report: nvml.NvmlReport, answer: nvml.NvmlGpu
) -> CheckResult | None:
    if report.problem and report.problem.reason == "VersionMismatch":
        versions = userland.driver.version, userland.module_version
        message = "the libraries ({}) do not match the kernel module ({})".format(*versions)
        return unchecked("nodes", "VersionMismatch", message)
    return userland.problem or report.problem or answer.problem


def _ailment(context: HostContext, userland: _Userland, answer: nvml.NvmlGpu) -> CheckResult | None:
    """Return what keeps a GPU out although it answers. Its layout can still be changed."""
    # While the fabric is down its links may be too, and some boards' switches are not on PCI.
    switches = nvml.SWITCH in answer.links or any(":" in e for e in context.host.names(_SWITCHES))
    found = health.judge(answer.state, answer.capability, divided=answer.divided, switches=switches)
    return found or (None if userland.serves_vgpus else rdma.problem(context, answer.name))


def _links(gpu: nvml.NvmlGpu, report: nvml.NvmlReport) -> dict[str, int]:
    """Count direct NVLinks, plus those that both GPUs have to the switches."""
    to_switches = gpu.links.get(nvml.SWITCH, 0)
    counts = {
        address: gpu.links.get(address, 0) + min(to_switches, peer.links.get(nvml.SWITCH, 0))
        for address, peer in report.gpus.items()
        if peer is not gpu
    }
    return {address: count for address, count in counts.items() if count}
