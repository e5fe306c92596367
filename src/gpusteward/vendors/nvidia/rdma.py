"""GPUDirect RDMA: the network driver that comes first, and the two ways to a GPU's memory."""

import re

from gpusteward.host import modules, pci
from gpusteward.host.base import Host
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.types import HostContext

PEERMEM = "nvidia_peermem"

_OLD_PEERMEM = "nv_peer_mem"  # Mellanox's own, which does the same
_MELLANOX = 0x15B3
_CONTAINER_READY = "/run/mellanox/drivers/.driver-ready"
_DMABUF_FROM = [5, 12]


def awaited(context: HostContext) -> str:
    """Name the network driver while it is missing. Without a card of its own it never comes."""
    host = context.host
    if not context.rdma.enabled:
        return ""
    if context.rdma.use_host_mofed:
        there, what = modules.loaded(host, "mlx5_core"), "the host has not loaded mlx5_core"
    else:
        there, what = bool(host.find(_CONTAINER_READY)), f"{_CONTAINER_READY} is not there"
    return "" if there or not _has_card(host) else f"the network driver ({what})"


def problem(context: HostContext, model: str = "") -> CheckResult | None:
    """Say why no network card can reach a GPU's memory, if the policy asks that one can."""
    if not context.rdma.enabled:
        return None
    ways = {"peermem": _against_peermem, "dmabuf": _against_dmabuf}
    allowed = [way for name, way in ways.items() if context.rdma.method in (name, "auto")]
    obstacles = [way(context.host) for way in allowed]
    if "GeForce" in model:
        obstacles = ["a GeForce card does not have it"]
    if not all(obstacles):
        return None
    message = f"GPUDirect RDMA cannot work: {'; '.join(obstacles)}"
    if waiting := awaited(context):
        message += f"; waiting for {waiting}"
    return unchecked("driver", reasons.NO_PEER_MEMORY, message)


def needs_module(context: HostContext) -> bool:
    """Loaded before the network driver, it would hold the kernel's own ib_core in the way."""
    return context.rdma.method != "dmabuf" and problem(context) is not None and not awaited(context)


def _against_peermem(host: Host) -> str:
    loaded = modules.loaded(host, PEERMEM) or modules.loaded(host, _OLD_PEERMEM)
    return "" if loaded else f"{PEERMEM} is not loaded"


def _against_dmabuf(host: Host) -> str:
    if "Open Kernel Module" not in (host.text("/proc/driver/nvidia/version") or ""):
        return "DMA-BUF needs NVIDIA's open kernel module"
    release = host.text("/proc/sys/kernel/osrelease") or ""
    if [int(each) for each in re.findall(r"\d+", release)[:2]] < _DMABUF_FROM:
        return "DMA-BUF needs Linux 5.12 or later"
    return "" if modules.loaded(host, "ib_core") else "DMA-BUF needs an RDMA network driver"


def _has_card(host: Host) -> bool:
    vendors = (host.number(f"{pci.DEVICES}/{each}/vendor", 16) for each in host.names(pci.DEVICES))
    return _MELLANOX in vendors
