"""The GPUs and MIG devices that NVML shows to a process with no privileges and no sysfs."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from gpusteward.host import pci, platforms
from gpusteward.host.base import Host, HostError
from gpusteward.host.native import Native, TaskError, View
from gpusteward.vendors import reasons, types
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.nvidia import procfs, userspace
from gpusteward.vendors.nvidia.mig import caps, profiles
from gpusteward.vendors.nvidia.mig.discovery import PROFILE
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
)

CHILD_IMPORTS = ("pynvml",)


class MigDevice(msgspec.Struct):
    uuid: str
    profile: str
    instance_id: int
    compute_id: int
    memory_mib: int


class VisibleGpu(msgspec.Struct):
    address: str  # as `nvml.handle_of` takes it
    uuid: str = ""
    minor: int = 0
    device_id: int | None = None
    mig_devices: list[MigDevice] = []


class Listing(msgspec.Struct):
    gpus: list[VisibleGpu] = []
    error: str = ""


async def functions(context: HostContext, vendor_id: int) -> list[pci.Function]:
    """Stand in for sysfs. Raises HostError."""
    if not context.host.find("/dev/nvidiactl"):
        return []
    return [
        pci.Function(gpu.address, vendor_id, gpu.device_id, driver="nvidia")
        for gpu in await _ask_nvml(context)
    ]


async def unprivileged(context: HostContext, discovery: Discovery) -> Discovery:
    host = context.host
    if platforms.is_container(host):  # gVisor gives none, and only profilers need it
        nodes = discovery.common_edits.nodes
        needed = (
            node for node in nodes if node.key != "nvidia-uvm-tools" or host.find(node.source)
        )
        discovery = replace(
            discovery, common_edits=replace(discovery.common_edits, nodes=tuple(needed))
        )
    if not any(map(_hides_instances, discovery.gpus)):
        return discovery
    try:
        visible = {gpu.uuid: gpu for gpu in await _ask_nvml(context)}
    except HostError:
        return discovery  # whose problem says already that NVML lists no instances
    gpus = (
        _with_mig_devices(context, gpu, visible[gpu.uuid])
        if _hides_instances(gpu) and gpu.uuid in visible and visible[gpu.uuid].mig_devices
        else gpu
        for gpu in discovery.gpus
    )
    return replace(discovery, gpus=tuple(gpus))


def nodes_of(context: HostContext, function: pci.Function) -> tuple[DeviceNode, ...]:
    minor = procfs.describe(context.host, function.address).minor
    return () if minor is None else (userspace.gpu_node(userspace.find_driver(context), {}, minor),)


def explain_node(node: DeviceNode, verdict: CheckResult) -> CheckResult:
    """The kernel makes none of these nodes. The first program that needs one does."""
    if verdict.reason != reasons.NODE_MISSING or not node.path.startswith("/dev/nvidia"):
        return verdict
    is_uvm = node.key in userspace.UVM_NODES
    if is_uvm and node.numbers is None:
        message = (
            "nvidia_uvm is not loaded, as is usual until the first CUDA program has run; "
            "`nvidia-modprobe -u -c 0` loads it, and so would the agent"
        )
        return unchecked("nodes", reasons.NOT_LOADED, message)
    command = "`nvidia-modprobe -u -c 0`" if is_uvm else "`nvidia-smi`, run as root,"
    return msgspec.structs.replace(verdict, message=f"{verdict.message}; {command} makes it")


def whole_view(context: HostContext) -> View:
    """Return the driver's libraries and every node of its own that exists."""
    host, found = context.host, userspace.find_driver(context)
    paths = _node_paths(host, found.dev_root)
    libraries = userspace.shared_access(host, found).view().libraries
    return View({path: found.dev_root + path for path in paths}, libraries)


def _node_paths(host: Host, dev_root: str) -> Iterator[str]:
    for name in host.names(f"{dev_root}/dev"):
        if name.removeprefix("nvidia").isdecimal() or name == "nvidiactl":
            yield f"/dev/{name}"
    yield from (caps.NODES + name for name in host.names(dev_root + caps.NODES))


def _hides_instances(gpu: DiscoveredGpu) -> bool:
    """Listing GPU instances takes the capability mig/config, which only root on the host has."""
    refused = gpu.problem is not None and gpu.problem.reason == reasons.NOT_READY
    return refused and gpu.mig is not None and gpu.mig.enabled and not gpu.mig.profiles


def _with_mig_devices(
    context: HostContext, gpu: DiscoveredGpu, visible: VisibleGpu
) -> DiscoveredGpu:
    found, devices = userspace.find_driver(context), []
    for device in visible.mig_devices:
        ids = visible.minor, device.instance_id
        needed = caps.path(*ids), caps.path(*ids, device.compute_id)
        devices.append(
            Device(
                id=device.uuid,
                resource=profiles.WHOLE,
                edits=ContainerEdits(
                    (*gpu.nodes, *caps.nodes(context.host, found, needed).values())
                ),
                resource_if_mixed=profiles.resource(device.profile),
                traits={PROFILE: device.profile},
                memory_mib=device.memory_mib,
            )
        )
    layout = profiles.spell(Counter(device.profile for device in visible.mig_devices))
    return replace(gpu, devices=tuple(devices), layout=layout, problem=None)


async def _ask_nvml(context: HostContext) -> list[VisibleGpu]:
    view = await asyncio.to_thread(whole_view, context)
    if userspace.NVML not in view.libraries:
        raise HostError(
            userspace.missing_library(context, userspace.find_driver(context), userspace.NVML)
        )
    try:
        listing = await context.host.run(list_gpus, None, view, types.TASK_TIMEOUT)
    except TaskError as error:
        listing = Listing(error=str(error))
    if listing.error:
        raise HostError(f"NVML cannot list the GPUs: {listing.error}")
    return listing.gpus


def list_gpus(native: Native, request: None) -> Listing:
    """The task."""
    import pynvml as nvml

    try:
        nvml.nvmlLib = native.load(userspace.NVML)
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except (OSError, nvml.NVMLError) as error:
        return Listing(error=str(error))
    gpus = []
    for index in range(count):
        try:
            gpus.append(_describe(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            # The count includes other containers' GPUs. One that fails is for the survey to judge.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                gpus.append(VisibleGpu(address=str(index)))
    nvml.nvmlShutdown()
    return Listing(gpus)


def _describe(nvml: Any, handle: Any) -> VisibleGpu:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    gpu = VisibleGpu(address=uuid, uuid=uuid, minor=nvml.nvmlDeviceGetMinorNumber(handle))
    with contextlib.suppress(nvml.NVMLError):  # a sandbox may keep the PCI address to itself
        info = nvml.nvmlDeviceGetPciInfo(handle)
        gpu.device_id = info.pciDeviceId >> 16
        address = pci.normal_address(info.busId)
        if nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByPciBusId(address)) == uuid:
            gpu.address = address
    with contextlib.suppress(nvml.NVMLError):
        gpu.mig_devices = list(_mig_devices(nvml, handle))
    return gpu


def _mig_devices(nvml: Any, handle: Any) -> Iterator[MigDevice]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(nvml.NVMLError):  # the indexes have gaps
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            yield MigDevice(
                uuid=nvml.nvmlDeviceGetUUID(device),
                profile=nvml.nvmlDeviceGetName(device).rpartition("MIG ")[2],
                instance_id=nvml.nvmlDeviceGetGpuInstanceId(device),
                compute_id=nvml.nvmlDeviceGetComputeInstanceId(device),
                memory_mib=nvml.nvmlDeviceGetAttributes(device).memorySizeMB,
            )
