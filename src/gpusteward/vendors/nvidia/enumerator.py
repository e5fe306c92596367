"""NVIDIA's `Enumerator`: the GPUs and MIG devices that NVML shows with no privileges or sysfs."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from gpusteward.host import pci, platforms
from gpusteward.host.base import HostError
from gpusteward.host.tasks import Native, TaskError, View
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.nvidia import container_edits, device_nodes, procfs, products, userspace
from gpusteward.vendors.nvidia.mig import profiles
from gpusteward.vendors.nvidia.mig.discovery import mig_device
from gpusteward.vendors.nvidia.mig.task import ComputeInstance
from gpusteward.vendors.types import TASK_TIMEOUT, DeviceNode, DiscoveredGpu, Discovery, HostContext

CHILD_IMPORTS = ("pynvml",)


class VisibleMigDevice(msgspec.Struct):
    """A MIG device that this process may use."""

    instance_id: int
    compute: ComputeInstance
    memory_mib: int


class VisibleGpu(msgspec.Struct):
    """A GPU that this process may use."""

    address: str  # as `nvml.handle_of` takes it
    uuid: str = ""
    minor: int = 0
    device_id: int | None = None
    mig_devices: list[VisibleMigDevice] = []


class GpuListing(msgspec.Struct):
    """The result of `list_gpus`."""

    gpus: list[VisibleGpu] = []
    error: str = ""


async def enumerate(context: HostContext) -> list[pci.Function]:
    """Return the GPUs that NVML lists, as sysfs would. Raises HostError."""
    if not context.host.find("/dev/nvidiactl"):
        return []
    return [
        pci.Function(gpu.address, products.PCI_VENDOR_ID, gpu.device_id, driver="nvidia")
        for gpu in await _visible_gpus(context)
    ]


async def unprivileged(context: HostContext, discovery: Discovery) -> Discovery:
    """Complete a discovery that was made in a container, or by a user who is not root."""
    host = context.host
    if platforms.is_container(host):
        # gVisor gives no nvidia-uvm-tools, and only profilers need it.
        edits = discovery.common_edits
        nodes = [n for n in edits.nodes if n.key != "nvidia-uvm-tools" or host.find(n.source)]
        discovery = replace(discovery, common_edits=replace(edits, nodes=tuple(nodes)))
    if not any(map(_instances_are_hidden, discovery.gpus)):
        return discovery
    try:
        visible = {gpu.uuid: gpu for gpu in await _visible_gpus(context) if gpu.mig_devices}
    except HostError:
        return discovery  # whose problem says already that NVML lists no instances
    gpus = (
        _with_mig_devices(context, gpu, visible[gpu.uuid])
        if _instances_are_hidden(gpu) and gpu.uuid in visible
        else gpu
        for gpu in discovery.gpus
    )
    return replace(discovery, gpus=tuple(gpus))


def nodes_of(context: HostContext, function: pci.Function) -> tuple[DeviceNode, ...]:
    """Return the node that the kernel module says is a GPU's own."""
    minor = procfs.gpu_information(context.host, function.address).minor
    if minor is None:
        return ()
    return (device_nodes.gpu_node(userspace.find_driver(context), {}, minor),)


def explain_node(node: DeviceNode, verdict: CheckResult) -> CheckResult:
    """Add to the verdict on a missing node which command makes the node.

    The kernel makes none of these nodes. The first program that needs one does.
    """
    if verdict.reason != reasons.NODE_MISSING or not node.path.startswith("/dev/nvidia"):
        return verdict
    is_uvm = node.key in device_nodes.UVM_NODES
    if is_uvm and node.numbers is None:
        message = (
            "nvidia_uvm is not loaded, as is usual until the first CUDA program has run; "
            "`nvidia-modprobe -u -c 0` loads it, and so would the agent"
        )
        return unchecked("nodes", reasons.NOT_LOADED, message)
    command = "`nvidia-modprobe -u -c 0`" if is_uvm else "`nvidia-smi`, run as root,"
    return msgspec.structs.replace(verdict, message=f"{verdict.message}; {command} makes it")


def full_view(context: HostContext) -> View:
    """Return a view with the driver's libraries, and every GPU and capability node that exists."""
    host, driver = context.host, userspace.find_driver(context)
    nodes = device_nodes.existing_gpu_nodes(host, driver)
    folder = device_nodes.CAPABILITY_FOLDER
    for name in host.names(driver.dev_root + folder):
        nodes[folder + name] = driver.dev_root + folder + name
    return View(nodes, container_edits.libraries(host, driver))


def _instances_are_hidden(gpu: DiscoveredGpu) -> bool:
    """Whether NVML has refused to list a GPU's instances.

    Listing GPU instances takes the capability mig/config, which only root on the host has.
    """
    refused = gpu.problem is not None and gpu.problem.reason == reasons.NOT_READY
    return refused and gpu.mig is not None and gpu.mig.enabled and not gpu.mig.profiles


def _with_mig_devices(
    context: HostContext, gpu: DiscoveredGpu, visible: VisibleGpu
) -> DiscoveredGpu:
    host, driver = context.host, userspace.find_driver(context)
    devices = tuple(
        replace(
            mig_device(host, driver, gpu, visible.minor, device.instance_id, device.compute),
            memory_mib=device.memory_mib,
        )
        for device in visible.mig_devices
    )
    counts = Counter(device.compute.profile for device in visible.mig_devices)
    return replace(gpu, devices=devices, layout=profiles.format_counts(counts), problem=None)


async def _visible_gpus(context: HostContext) -> list[VisibleGpu]:
    view = await asyncio.to_thread(full_view, context)
    if userspace.NVML not in view.libraries:
        driver = userspace.find_driver(context)
        raise HostError(userspace.missing_library_message(context, driver, userspace.NVML))
    try:
        listing = await context.host.run(list_gpus, None, view, TASK_TIMEOUT)
    except TaskError as error:
        listing = GpuListing(error=str(error))
    if listing.error:
        raise HostError(f"NVML cannot list the GPUs: {listing.error}")
    return listing.gpus


def list_gpus(native: Native, request: None) -> GpuListing:
    """The task that lists the GPUs that NVML can open."""
    import pynvml as nvml

    try:
        nvml.nvmlLib = native.load(userspace.NVML)
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except (OSError, nvml.NVMLError) as error:
        return GpuListing(error=str(error))
    gpus = []
    for index in range(count):
        try:
            gpus.append(_describe_gpu(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            # The count includes other containers' GPUs. Discovery reports any other failure.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                gpus.append(VisibleGpu(address=str(index)))
    nvml.nvmlShutdown()
    return GpuListing(gpus)


def _describe_gpu(nvml: Any, handle: Any) -> VisibleGpu:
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


def _mig_devices(nvml: Any, handle: Any) -> Iterator[VisibleMigDevice]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(nvml.NVMLError):  # the indexes have gaps
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            uuid = nvml.nvmlDeviceGetUUID(device)
            profile = nvml.nvmlDeviceGetName(device).rpartition("MIG ")[2]
            yield VisibleMigDevice(
                instance_id=nvml.nvmlDeviceGetGpuInstanceId(device),
                compute=ComputeInstance(nvml.nvmlDeviceGetComputeInstanceId(device), profile, uuid),
                memory_mib=nvml.nvmlDeviceGetAttributes(device).memorySizeMB,
            )
