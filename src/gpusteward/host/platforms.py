"""What kind of system this is: a container, or one whose GPU is not a PCI device."""

import stat

from gpusteward.host.base import Host


def is_container(host: Host) -> bool:
    """Whether /dev holds only what a container was given, and not the kernel's own nodes.

    Docker, Podman, Kubernetes' runtimes and gVisor make /dev/ptmx a link, where a host has a node.
    """
    ptmx = host.find("/dev/ptmx")
    return bool((ptmx and stat.S_ISLNK(ptmx.mode)) or host.find("/dev/.lxc"))


def unsupported_gpu(host: Host) -> str:
    """Name a GPU that is there but is not a PCI device; empty if there is no sign of one."""
    family = host.text("/sys/devices/soc0/family") or ""
    if host.find("/etc/nv_tegra_release") or family.lower().startswith("tegra"):
        return "this is a Jetson (Tegra) board, whose integrated GPU gpusteward does not support"
    if host.find("/dev/dxg"):
        return "this is WSL, whose GPU (/dev/dxg) gpusteward does not support"
    return ""
