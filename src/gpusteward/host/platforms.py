"""Detects what kind of system this is: a container, or WSL."""

import stat

from gpusteward.host.base import Host


def is_container(host: Host) -> bool:
    """Whether /dev holds only what a container was given, and not the kernel's own nodes.

    Docker, Podman, Kubernetes' runtimes and gVisor make /dev/ptmx a link, where a host has a node.
    """
    ptmx = host.find("/dev/ptmx")
    return bool((ptmx and stat.S_ISLNK(ptmx.mode)) or host.find("/dev/.lxc"))


def is_wsl(host: Host) -> bool:
    """Whether this is WSL, where a GPU is reached through /dev/dxg and is no PCI device."""
    return host.find("/dev/dxg") is not None
