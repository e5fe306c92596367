"""Describes AMD's GPUs and their partitions, by joining the KFD topology with PCI and DRM sysfs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpusteward.api.layouts import PartitionStatus
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import sysfs_numbers
from gpusteward.vendors import reasons
from gpusteward.vendors.amd import kfd, partition_modes, partition_state, reload_state
from gpusteward.vendors.amd.ioctls import KFD_NODE, ChipInfo
from gpusteward.vendors.amd.kfd import KfdNode
from gpusteward.vendors.amd.reload_state import ReloadRecord
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, DiscoveredGpu

RESOURCE = "amd.com/gpu"
# In a VM, a virtual function looks like any other function, so only its device id tells.
VF_DEVICE_IDS = frozenset(
    ("7410", "74b5", "74bd", "74b6", "74bc", "74b9", "75b0", "75b8", "75b3", "73ae", "7461")
)

_PLATFORM_DEVICES = "/sys/devices/platform"


@dataclass(frozen=True)
class AmdGpu:
    """A discovered GPU, with the further details that AMD's labels and warnings need."""

    gpu: DiscoveredGpu
    product: str
    kfd_nodes: tuple[KfdNode, ...]  # one for each partition
    layout: str  # unlike `gpu.layout`, set even if the GPU has no devices
    has_compute_modes: bool
    has_memory_modes: bool
    chip: ChipInfo | None = None  # None until the render node has answered


def read_gpus(host: Host, functions: Sequence[pci.Function]) -> list[AmdGpu]:
    """Describe the GPUs at these functions, which are bound to amdgpu. It blocks."""
    devices = _devices_by_kfd_node(host, functions)

    # VFs share a slot, so a device's own address counts for more than the slot that KFD gives.
    addresses = {function.address for function in functions}
    by_slot = {address[:-2]: address for address in sorted(addresses, reverse=True)}
    parents = {
        node.number: device.id if device.id in addresses else by_slot.get(node.slot)
        for node, device in devices.items()
    }
    hive_by_parent = {parents[node.number]: node.hive_id for node in devices}
    hives = {address: hive_by_parent.get(address, 0) for address in addresses}

    gpus, record = [], reload_state.read(host)
    for function in functions:
        nodes = [node for node in devices if parents[node.number] == function.address]
        # Partitions share their GPU's links, so the first speaks for all.
        peers = {parents.get(peer) for node in nodes[:1] for peer in kfd.xgmi_peers(host, node)}
        gpu = DiscoveredGpu(
            function,
            links={peer: 1 for peer in peers if peer and peer != function.address},
            reset_with=_hive_peers(function, hives),
        )
        gpus.append(_describe(host, gpu, {node: devices[node] for node in nodes}, record))
    return gpus


def unloaded_gpus(host: Host, functions: Sequence[pci.Function]) -> list[DiscoveredGpu]:
    """Return the GPUs that have no driver because the agent has unloaded it. It blocks."""
    record = reload_state.read(host)
    return [
        DiscoveredGpu(function, partition=status, width=record.gpus[function.address].dies)
        for function in functions
        if function.reachable
        and not function.driver
        and (status := record.status_during_reload(function.address))
    ]


def drm_folders(host: Host, functions: Sequence[pci.Function]) -> list[str]:
    """Return the sysfs folders of all that can have DRM nodes: the GPUs, and their partitions.

    A GPU's own nodes are those of its first partition. The other partitions are platform devices,
    which exist whatever the mode and are in use only if a KFD node names their render minor.
    """
    partitions = [name for name in host.names(_PLATFORM_DEVICES) if "amdgpu_xcp" in name]
    return [
        *(function.path for function in functions),
        *(f"{_PLATFORM_DEVICES}/{name}" for name in partitions),
    ]


def kfd_device_node(host: Host) -> DeviceNode:
    """Return /dev/kfd, which all GPUs share."""
    return DeviceNode("kfd", KFD_NODE, KFD_NODE, sysfs_numbers(host, kfd.KFD))


def product_name(host: Host, function: pci.Function) -> str:
    """Return a GPU's marketing name, or nothing.

    Data-centre cards know their name; for the others, libdrm keeps a list.
    """
    if name := host.text(f"{function.path}/product_name"):
        return name
    revision = host.number(f"{function.path}/revision", 16)
    if function.device_id is None or revision is None:
        return ""
    pattern = rf"^{function.device_id:04X},\s*{revision:02X},\s*(.+)$"
    match = re.search(pattern, host.text("/usr/share/libdrm/amdgpu.ids") or "", re.MULTILINE)
    return match[1].strip() if match else ""


def _devices_by_kfd_node(host: Host, functions: Sequence[pci.Function]) -> dict[KfdNode, Device]:
    """Return a device for each KFD node whose render node exists, named after its sysfs folder."""
    by_render_node = {
        nodes[-1].path: Device(folder.rpartition("/")[2], RESOURCE, ContainerEdits(nodes))
        for folder in drm_folders(host, functions)
        if (nodes := drm_nodes(host, folder))
    }
    return {
        node: device
        for node in kfd.read_nodes(host)
        if (device := by_render_node.get(node.render_node))
    }


def _hive_peers(function: pci.Function, hives: Mapping[str, int]) -> tuple[str, ...]:
    """Return the other GPUs of a GPU's xGMI hive, which amdgpu resets together with it."""
    hive = hives[function.address]
    if not hive or function.virtual or function.device_hex in VF_DEVICE_IDS:
        return ()
    members = (address for address in sorted(hives) if hives[address] == hive)
    return tuple(address for address in members if address != function.address)


def _describe(
    host: Host, gpu: DiscoveredGpu, devices: Mapping[KfdNode, Device], record: ReloadRecord
) -> AmdGpu:
    """Fill in a GPU's identity, memory, devices and partitions."""
    function = gpu.function
    problem = None if devices else _why_not_in_kfd(host, function)
    if partition_state.is_resetting(host, function.address):
        devices, problem = {}, unchecked("bus", reasons.NOT_READY, "the driver is resetting it")

    nodes = tuple(devices)
    layout = partition_state.current_layout(host, function.address)
    product = product_name(host, function)
    vram_bytes = host.number(f"{function.path}/mem_info_vram_total")
    # ROCm on an APU gets the host's memory, if that is more than firmware has set aside.
    is_unified = len(nodes) == 1 and vram_bytes and nodes[0].vram_bytes > vram_bytes
    mixed_name = partition_modes.resource_name(layout)
    gpu = replace(
        gpu,
        uuid=_uuid(host, function, nodes),
        model=product or pci.model_name(host, function),
        memory_mib=(vram_bytes or sum(node.vram_bytes for node in nodes)) >> 20,
        unified_memory_mib=nodes[0].vram_bytes >> 20 if is_unified else 0,
        layout=layout if devices else "",
        devices=tuple(
            replace(device, resource_if_mixed=mixed_name, memory_mib=node.vram_bytes >> 20)
            for node, device in devices.items()
        ),
        architecture=nodes[0].target if nodes else "",
        problem=problem,
    )
    return AmdGpu(
        gpu=_with_partitions(host, gpu, nodes, record),
        product=product,
        kfd_nodes=nodes,
        layout=layout,
        has_compute_modes=host.find(f"{function.path}/available_compute_partition") is not None,
        has_memory_modes=host.find(f"{function.path}/available_memory_partition") is not None,
    )


def _why_not_in_kfd(host: Host, function: pci.Function) -> CheckResult:
    """Explain why the KFD topology has no node for a GPU.

    KFD takes a GPU before its DRM nodes are made, and lets go only while it is repartitioned.
    """
    if kfd.hides_nodes(host):
        message = f"not permitted to read all of {kfd.TOPOLOGY}"
        return unchecked("nodes", "PermissionDenied", message)
    compute_mode_file = partition_state.mode_file(function.address, "compute")
    if drm_nodes(host, function.path) and not host.find(compute_mode_file):
        message = (
            "amdgpu drives it, but KFD has left it out, so ROCm cannot use it: KFD does not "
            "support the chip, or the slot lacks PCIe atomics; `dmesg | grep kfd` says which"
        )
        return unchecked("nodes", reasons.NO_COMPUTE, message)
    return unchecked("nodes", reasons.NOT_READY, f"{kfd.TOPOLOGY} has no node for the GPU")


def _uuid(host: Host, function: pci.Function, nodes: Sequence[KfdNode]) -> str:
    """Return a UUID made of the package's serial number, or nothing.

    KFD is only the fallback: in any mode but SPX, it may show a die's serial number instead.
    """
    path = f"{function.path}/unique_id"
    if host.find(path) and host.text(path) is None:
        return ""  # the read is refused during a reset
    serial = host.number(path, 16) or (nodes[0].unique_id if nodes else 0)
    return f"GPU-{serial:016x}" if serial else ""


def _with_partitions(
    host: Host, gpu: DiscoveredGpu, nodes: Sequence[KfdNode], record: ReloadRecord
) -> DiscoveredGpu:
    """Add a GPU's partition modes and slices, if it has modes."""
    address = gpu.function.address
    compute, memory = partition_state.current_modes(host, address)
    if not (compute and nodes):
        unknown = PartitionStatus() if gpu.problem else None
        return replace(gpu, partition=record.status_during_reload(address) or unknown)
    dies = partition_modes.count_dies(gpu.function.device_hex, compute, [n.dies for n in nodes])
    slices = partition_modes.slices(compute, memory, dies, [device.id for device in gpu.devices])
    # The kernel leaves partitions out when it runs short of DRM minors.
    shortfall = f"{compute} should give {len(slices)} partitions, but the kernel made {len(nodes)}"
    return replace(
        gpu,
        width=dies,
        slices=slices,
        partition=partition_state.read_status(host, address, dies, nodes[0], record),
        shortfall=shortfall if len(nodes) < len(slices) else "",
    )
