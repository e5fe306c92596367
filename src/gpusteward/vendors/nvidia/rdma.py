"""Checks GPUDirect RDMA: the network driver, and nvidia_peermem or DMA-BUF to reach GPU memory."""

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


def missing_network_driver(context: HostContext) -> str:
    """Name the network driver if RDMA has to wait for it. With no Mellanox card it never comes."""
    host = context.host
    if not context.rdma.enabled:
        return ""
    if context.rdma.use_host_mofed:
        present, detail = modules.loaded(host, "mlx5_core"), "the host has not loaded mlx5_core"
    else:
        present, detail = bool(host.find(_CONTAINER_READY)), f"{_CONTAINER_READY} is not there"
    return "" if present or not _has_mellanox_card(host) else f"the network driver ({detail})"


def problem(context: HostContext, model: str = "") -> CheckResult | None:
    """Say why no network card can reach a GPU's memory, if the policy asks for RDMA."""
    if not context.rdma.enabled:
        return None
    checks = {"peermem": _peermem_obstacle, "dmabuf": _dmabuf_obstacle}
    allowed = [check for method, check in checks.items() if context.rdma.method in (method, "auto")]
    obstacles = [check(context.host) for check in allowed]
    if "GeForce" in model:
        obstacles = ["a GeForce card does not have it"]
    if not all(obstacles):
        return None
    message = f"GPUDirect RDMA cannot work: {'; '.join(obstacles)}"
    if missing := missing_network_driver(context):
        message += f"; waiting for {missing}"
    return unchecked("driver", reasons.NO_PEER_MEMORY, message)


def should_load_peermem(context: HostContext) -> bool:
    """Whether nvidia_peermem is needed, and may be loaded now.

    Loaded before the network driver, it would hold the kernel's own ib_core in that driver's way.
    """
    needed = context.rdma.method != "dmabuf" and problem(context) is not None
    return needed and not missing_network_driver(context)


def _peermem_obstacle(host: Host) -> str:
    loaded = modules.loaded(host, PEERMEM) or modules.loaded(host, _OLD_PEERMEM)
    return "" if loaded else f"{PEERMEM} is not loaded"


def _dmabuf_obstacle(host: Host) -> str:
    if "Open Kernel Module" not in (host.text("/proc/driver/nvidia/version") or ""):
        return "DMA-BUF needs NVIDIA's open kernel module"
    release = host.text("/proc/sys/kernel/osrelease") or ""
    if [int(part) for part in re.findall(r"\d+", release)[:2]] < _DMABUF_FROM:
        return "DMA-BUF needs Linux 5.12 or later"
    return "" if modules.loaded(host, "ib_core") else "DMA-BUF needs an RDMA network driver"


def _has_mellanox_card(host: Host) -> bool:
    addresses = host.names(pci.DEVICES)
    return _MELLANOX in (host.number(f"{pci.DEVICES}/{name}/vendor", 16) for name in addresses)
