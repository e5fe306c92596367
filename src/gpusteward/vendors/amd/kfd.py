"""Reads KFD's sysfs: the topology, with a node for each whole GPU or partition, and processes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpusteward.host.base import Host
from gpusteward.vendors.types import Device

KFD = "/sys/class/kfd/kfd"
TOPOLOGY = f"{KFD}/topology"

_XGMI_LINK_TYPE = 11


@dataclass(frozen=True)
class KfdNode:
    """A whole GPU or a partition, as the topology describes it."""

    number: int
    slot: str  # the parent's PCI address, without its function
    render_node: str  # such as /dev/dri/renderD128
    simd_count: int
    cu_count: int
    vram_bytes: int
    unique_id: int
    hive_id: int  # 0 outside any xGMI hive
    dies: int
    target: str = ""  # what code is compiled for, such as gfx942
    firmware: int = 0  # the version of its MEC firmware


def read_nodes(host: Host) -> list[KfdNode]:
    """Return the topology's nodes that are not CPUs, in the order of their numbers."""
    nodes = []
    for name in filter(str.isdecimal, host.names(f"{TOPOLOGY}/nodes")):
        properties = _properties(host, name)
        if not (render_minor := properties.get("drm_render_minor")):
            continue  # a CPU
        # The function bits hold the partition's number, so they say nothing about the parent.
        location = properties.get("location_id", 0)
        bus, device = location >> 8 & 0xFF, location >> 3 & 0x1F
        simds, simds_per_cu = properties.get("simd_count", 0), properties.get("simd_per_cu", 0)
        nodes.append(
            KfdNode(
                number=int(name),
                slot=f"{properties.get('domain', 0):04x}:{bus:02x}:{device:02x}",
                render_node=f"/dev/dri/renderD{render_minor}",
                simd_count=simds,
                cu_count=simds // simds_per_cu if simds_per_cu else 0,
                vram_bytes=_properties(host, f"{name}/mem_banks/0").get("size_in_bytes", 0),
                unique_id=properties.get("unique_id", 0),
                hive_id=properties.get("hive_id", 0),
                dies=properties.get("num_xcc", 0),
                target=_target_name(properties.get("gfx_target_version", 0)),
                firmware=properties.get("fw_version", 0),
            )
        )
    return sorted(nodes, key=lambda node: node.number)


def nodes_of(host: Host, device: Device) -> list[KfdNode]:
    """Return the topology's nodes that a device's render node leads to."""
    paths = {node.path for node in device.edits.nodes}
    return [node for node in read_nodes(host) if node.render_node in paths]


def hides_nodes(host: Host) -> bool:
    """Whether this process is refused a part of the topology.

    KFD does not describe a GPU to a process whose device cgroup denies it that GPU.
    """
    folder = f"{TOPOLOGY}/nodes"
    for name in host.names(folder):
        try:
            host.read_bytes(f"{folder}/{name}/properties")
        except OSError as error:
            if isinstance(error, PermissionError):
                return True
    return False


def xgmi_peers(host: Host, node: KfdNode) -> Iterator[int]:
    """Yield the numbers of the nodes that a node reaches over xGMI."""
    folder = f"{node.number}/io_links"
    for name in host.names(f"{TOPOLOGY}/nodes/{folder}"):
        link = _properties(host, f"{folder}/{name}")
        if link.get("type") == _XGMI_LINK_TYPE and "node_to" in link:
            yield link["node_to"]


def vram_by_process(host: Host, device: Device) -> dict[int, int]:
    """Return the bytes of VRAM that each process has on a device, by pid.

    KFD lists a process until all its memory is freed, even once it has closed the device.
    """
    pids = _pids(host)
    files = [f"vram_{gpu_id}" for gpu_id in _gpu_ids(host, device)] if pids else []
    sizes = (
        (int(pid), sum(host.number(f"{KFD}/proc/{pid}/{file}") or 0 for file in files))
        for pid in pids
    )
    return {pid: size for pid, size in sizes if size}


def has_queues(host: Host, device: Device) -> bool:
    """Whether any process has a queue on a device, and so can run a compute kernel there."""
    folders = (f"{KFD}/proc/{pid}/queues" for pid in _pids(host))
    used = {host.number(f"{path}/{queue}/gpuid") for path in folders for queue in host.names(path)}
    return bool(used) and not used.isdisjoint(_gpu_ids(host, device))


def _properties(host: Host, folder: str) -> dict[str, int]:
    text = host.text(f"{TOPOLOGY}/nodes/{folder}/properties") or ""
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d{1,20})\s*$", text)}


def _target_name(version: int) -> str:
    """Spell 90010 as gfx90a. The kernel has two decimal digits for each part, the name one hex."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""


def _pids(host: Host) -> list[str]:
    return list(filter(str.isdecimal, host.names(f"{KFD}/proc")))


def _gpu_ids(host: Host, device: Device) -> list[int]:
    """Return the ids by which KFD's files about processes name a device."""
    ids = (host.number(f"{TOPOLOGY}/nodes/{node.number}/gpu_id") for node in nodes_of(host, device))
    return list(filter(None, ids))
