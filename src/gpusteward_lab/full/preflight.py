"""Checks whether this machine can run full nodes. As a program, it tries the kernel's features."""

import os
import platform
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from gpusteward_lab import linux
from gpusteward_lab.cluster import cgroups, network
from gpusteward_lab.tools import debian, pins
from gpusteward_lab.tools.cache import Cache, default_root

_CONTAINERD_GLIBC = (2, 34)


def why_not_full() -> str | None:
    """Return why only light nodes can run here, or None if full ones can."""
    if reason := pins.why_unsupported():
        return reason
    if os.geteuid() != 0:
        return "full nodes need root"
    return cgroups.why_unusable() or _why_no_programs() or _why_kernel_refuses()


def _why_no_programs() -> str | None:
    _, version = platform.libc_ver()
    if tuple(int(part) for part in version.split(".")[:2] if part) < _CONTAINERD_GLIBC:
        return f"containerd needs glibc 2.34 or newer, and this machine has {version or 'none'}"
    if not (shutil.which("mount") and shutil.which("umount")):
        return "the kubelet needs the `mount` and `umount` programs"
    cache = Cache(default_root(), report=print)
    if not all(debian.is_available(cache, name) for name in ("containerd", "busybox-static")):
        return (
            "containerd comes from Debian, and this machine has no apt: "
            f"set {debian.MIRROR_VARIABLE} to the address of any Debian mirror"
        )
    return None


def _why_kernel_refuses() -> str | None:
    argv = [sys.executable, "-Pm", "gpusteward_lab.full.preflight"]
    process = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        return f"the kernel refuses what a full node needs ({process.stderr.strip()})"
    return None


def _try_kernel_features() -> None:
    """Use the namespaces, networks and mounts that a node needs. They end with this process."""
    linux.unshare(linux.NEW_NET | linux.NEW_MOUNT | linux.NEW_CGROUP | linux.NEW_PID)
    network.become_router()
    network.connect_node(1)
    linux.mount_tmpfs("/run")
    Path("/run/etc").mkdir()
    linux.mount("overlay", "/etc", "overlay", linux.MS_RDONLY, "lowerdir=/run/etc:/etc")
    try:
        os.mknod("/run/fuse", stat.S_IFCHR | 0o600, os.makedev(10, 229))
        os.close(os.open("/run/fuse", os.O_RDWR))
    except OSError as error:
        raise OSError(error.errno, f"cannot use FUSE: {error.strerror}") from error


if __name__ == "__main__":
    try:
        _try_kernel_features()
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename}" if error.filename else error.strerror)
