"""Ties KFD's nodes to AMD's GPUs and their partitions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpusteward.api.partition import PartitionStatus
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.vendors import reasons
from gpusteward.vendors.amd import (
    kfd,
    labels,
    partition_modes,
    partition_state,
    reload_state,
    repair,
)
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu

RESOURCE = "amd.com/gpu"


_PLATFORM = "/sys/devices/platform"


@dataclass(frozen=True)
class _Card:
    gpu: DiscoveredGpu
    described: labels.Described


def layout_of(host: Host, function: pci.Function) -> str:
    return partition_modes.layout(*partition_state.current(host, function.address))


def drm_folders(host: Host, functions: Sequence[pci.Function]) -> list[str]:
    # A GPU's own nodes are those of its first partition. The others are platform devices, which
    # exist whatever the mode and are in use only if a KFD node names their render minor.
    others = [f"{_PLATFORM}/{name}" for name in host.names(_PLATFORM) if "amdgpu_xcp" in name]
    return [each.path for each in functions] + others


def read_cards(host: Host, functions: Sequence[pci.Function]) -> list[_Card]:
    by_render = {}
    for folder in drm_folders(host, functions):
        if nodes := drm_nodes(host, folder):
            by_render[nodes[-1].path] = Device(
                folder.rpartition("/")[2], RESOURCE, ContainerEdits(nodes)
            )
    devices = {
        node: device
        for node in kfd.read_nodes(host)
        if (device := by_render.get(f"/dev/dri/renderD{node.render_minor}"))
    }

    # VFs share a slot, so a device's own address counts for more than the slot that KFD gives.
    addresses = {each.address for each in functions}
    by_slot = {address[:-2]: address for address in sorted(addresses, reverse=True)}
    parents = {
        node.number: device.id if device.id in addresses else by_slot.get(node.slot)
        for node, device in devices.items()
    }
    hives = {parents[node.number] or "": node.hive_id for node in devices}
    hives = {address: hives.get(address, 0) for address in addresses}
    cards, record = [], reload_state.read(host)
    for function in functions:
        own = {
            node: each for node, each in devices.items() if parents[node.number] == function.address
        }
        # Partitions share their GPU's links, so the first speaks for all.
        peers = {parents.get(peer) for node in list(own)[:1] for peer in kfd.xgmi_peers(host, node)}
        links = {peer: 1 for peer in peers if peer and peer != function.address}
        card = _card(host, function, own, links, record)
        gpu = replace(card.gpu, reset_with=repair.hive_mates(function, hives))
        cards.append(replace(card, gpu=gpu))
    return cards


def _card(
    host: Host,
    function: pci.Function,
    devices: Mapping[kfd.KfdNode, Device],
    links: Mapping[str, int],
    record: reload_state.Record,
) -> _Card:
    problem = None if devices else _why_not_in_kfd(host, function)
    if partition_state.is_resetting(host, function.address):
        devices, problem = {}, unchecked("bus", "DriverNotReady", "the driver is resetting it")

    nodes, layout, product = tuple(devices), layout_of(host, function), product_of(host, function)
    memory_bytes = host.number(f"{function.path}/mem_info_vram_total")
    # ROCm on an APU gets the host's memory, if that is more than firmware has set aside.
    unified = len(nodes) == 1 and memory_bytes and nodes[0].vram_bytes > memory_bytes
    own_name = partition_modes.resource(layout)
    gpu = DiscoveredGpu(
        function=function,
        uuid=_uuid(host, function, nodes),
        model=product or pci.model_name(host, function),
        memory_mib=(memory_bytes or sum(node.vram_bytes for node in nodes)) >> 20,
        unified_memory_mib=nodes[0].vram_bytes >> 20 if unified else 0,
        layout=layout if devices else "",
        devices=tuple(
            replace(each, resource_if_mixed=own_name, memory_mib=node.vram_bytes >> 20)
            for node, each in devices.items()
        ),
        architecture=nodes[0].target if nodes else "",
        links=links,
        problem=problem,
    )
    gpu = _with_partitions(host, gpu, nodes, record)
    compute, memory = (
        host.find(f"{function.path}/available_{kind}_partition") is not None
        for kind in ("compute", "memory")
    )
    return _Card(gpu, labels.Described(function, product, nodes, layout, (compute, memory), None))


def _why_not_in_kfd(host: Host, function: pci.Function) -> CheckResult:
    """KFD takes a GPU before its DRM nodes are made, and lets go only while it is repartitioned."""
    if kfd.hides_nodes(host):
        return unchecked(
            "nodes", "PermissionDenied", f"not permitted to read all of {kfd.TOPOLOGY}"
        )
    if drm_nodes(host, function.path) and not host.find(
        partition_state.path(function.address, "compute")
    ):
        message = (
            "amdgpu drives it, but KFD has left it out, so ROCm cannot use it: KFD does not "
            "support the chip, or the slot lacks PCIe atomics; `dmesg | grep kfd` says which"
        )
        return unchecked("nodes", reasons.NO_COMPUTE, message)
    return unchecked("nodes", reasons.NOT_READY, f"{kfd.TOPOLOGY} has no node for the GPU")


def _uuid(host: Host, function: pci.Function, nodes: Sequence[kfd.KfdNode]) -> str:
    """Name the package. KFD may show a die's serial number instead, in any mode but SPX."""
    path = f"{function.path}/unique_id"
    if host.find(path) and host.text(path) is None:
        return ""  # it is refused during a reset
    serial = host.number(path, 16) or (nodes[0].unique_id if nodes else 0)
    return f"GPU-{serial:016x}" if serial else ""


def _with_partitions(
    host: Host, gpu: DiscoveredGpu, nodes: Sequence[kfd.KfdNode], record: reload_state.Record
) -> DiscoveredGpu:
    address = gpu.function.address
    compute, memory = partition_state.current(host, address)
    if not (compute and nodes):
        unknown = PartitionStatus() if gpu.problem else None
        return replace(gpu, partition=partition_state.interrupted(address, record) or unknown)
    dies = partition_modes.dies(gpu.function.device_hex, compute, [node.dies for node in nodes])
    slices = partition_modes.slices(compute, memory, dies, [device.id for device in gpu.devices])
    # The kernel leaves partitions out when it runs short of DRM minors.
    message = f"{compute} should give {len(slices)} partitions, but the kernel made {len(nodes)}"
    return replace(
        gpu,
        width=dies,
        slices=slices,
        partition=partition_state.status(host, address, dies, nodes[0], record),
        shortfall=message if len(nodes) < len(slices) else "",
    )


def product_of(host: Host, function: pci.Function) -> str:
    """Data-centre cards know their name; for the others, libdrm keeps a list."""
    if name := host.text(f"{function.path}/product_name"):
        return name
    revision = host.number(f"{function.path}/revision", 16)
    if function.device_id is None or revision is None:
        return ""
    pattern = rf"^{function.device_id:04X},\s*{revision:02X},\s*(.+)$"
    match = re.search(pattern, host.text("/usr/share/libdrm/amdgpu.ids") or "", re.MULTILINE)
    return match[1].strip() if match else ""
