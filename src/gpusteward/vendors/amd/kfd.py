"""The KFD topology: one node for each whole GPU or partition."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpusteward.host.base import Host

KFD = "/sys/class/kfd/kfd"
TOPOLOGY = f"{KFD}/topology"

_XGMI = 11


@dataclass(frozen=True)
class KfdNode:
    number: int
    slot: str  # the parent's PCI address, without its function
    render_minor: int
    simd_count: int
    cu_count: int
    vram_bytes: int
    unique_id: int
    hive_id: int
    dies: int
    target: str = ""  # what code is compiled for, such as gfx942
    firmware: int = 0  # the version of its MEC's


def _properties(host: Host, folder: str) -> dict[str, int]:
    text = host.text(f"{TOPOLOGY}/nodes/{folder}/properties") or ""
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d{1,20})\s*$", text)}


def read_nodes(host: Host) -> list[KfdNode]:
    nodes = []
    for name in filter(str.isdecimal, host.names(f"{TOPOLOGY}/nodes")):
        found = _properties(host, name)
        if not found.get("drm_render_minor"):
            continue  # a CPU
        # The function bits hold the partition's number, so they say nothing about the parent.
        location = found.get("location_id", 0)
        bus, device = location >> 8 & 0xFF, location >> 3 & 0x1F
        simds, simds_per_cu = found.get("simd_count", 0), found.get("simd_per_cu", 0)
        nodes.append(
            KfdNode(
                number=int(name),
                slot=f"{found.get('domain', 0):04x}:{bus:02x}:{device:02x}",
                render_minor=found["drm_render_minor"],
                simd_count=simds,
                cu_count=simds // simds_per_cu if simds_per_cu else 0,
                vram_bytes=_properties(host, f"{name}/mem_banks/0").get("size_in_bytes", 0),
                unique_id=found.get("unique_id", 0),
                hive_id=found.get("hive_id", 0),
                dies=found.get("num_xcc", 0),
                target=_target(found.get("gfx_target_version", 0)),
                firmware=found.get("fw_version", 0),
            )
        )
    return sorted(nodes, key=lambda node: node.number)


def hides_nodes(host: Host) -> bool:
    """KFD does not describe a GPU to a process whose device cgroup denies it that GPU."""
    folder = f"{TOPOLOGY}/nodes"
    for name in host.names(folder):
        try:
            host.read_bytes(f"{folder}/{name}/properties")
        except OSError as error:
            if isinstance(error, PermissionError):
                return True
    return False


def _target(version: int) -> str:
    """The kernel has two decimal digits for each part, and the name one hexadecimal: gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""


def xgmi_peers(host: Host, node: KfdNode) -> Iterable[int]:
    """Yield the numbers of the nodes that this one reaches over xGMI."""
    folder = f"{node.number}/io_links"
    for name in host.names(f"{TOPOLOGY}/nodes/{folder}"):
        link = _properties(host, f"{folder}/{name}")
        if link.get("type") == _XGMI and "node_to" in link:
            yield link["node_to"]


def memory_users(host: Host, render_nodes: Collection[str]) -> set[int]:
    """Return the processes that have VRAM on a partition. KFD lists one until it has freed all."""
    return set(memory_by_process(host, render_nodes))


def memory_by_process(host: Host, render_nodes: Collection[str]) -> dict[int, int]:
    """Return the bytes of VRAM that each of those processes has on it."""
    pids = _pids(host)
    files = [f"vram_{gpu_id}" for gpu_id in _gpu_ids(host, render_nodes)] if pids else []
    sizes = (
        (int(pid), sum(host.number(f"{KFD}/proc/{pid}/{file}") or 0 for file in files))
        for pid in pids
    )
    return {pid: size for pid, size in sizes if size}


def has_queues(host: Host, render_nodes: Collection[str]) -> bool:
    """Whether any process can run a kernel on a partition."""
    folders = (f"{KFD}/proc/{pid}/queues" for pid in _pids(host))
    used = {host.number(f"{path}/{queue}/gpuid") for path in folders for queue in host.names(path)}
    return bool(used) and not used.isdisjoint(_gpu_ids(host, render_nodes))


def _pids(host: Host) -> list[str]:
    return list(filter(str.isdecimal, host.names(f"{KFD}/proc")))


def _gpu_ids(host: Host, render_nodes: Collection[str]) -> list[int]:
    own = (n for n in read_nodes(host) if f"/dev/dri/renderD{n.render_minor}" in render_nodes)
    return list(filter(None, (host.number(f"{TOPOLOGY}/nodes/{n.number}/gpu_id") for n in own)))
