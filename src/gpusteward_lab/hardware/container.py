"""Hides from a simulated machine all that a container on it would not see. For tests in process.

What each runtime gives follows libnvidia-container, NVIDIA's CDI specs and gVisor's nvproxy.
"""

import errno
import re
from collections.abc import Collection
from typing import Literal

from gpusteward_lab.hardware.file_tree import File, Folder, Link
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.kernel import caps, mig
from gpusteward_lab.hardware.machine import Machine

# docker: NVIDIA's legacy hook, which also hides the other GPUs under /proc. cdi: a pod, or Podman.
ContainerRuntime = Literal["docker", "cdi", "gvisor"]

_PROC = "/proc/driver/nvidia"
_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"


def enter(
    machine: Machine,
    runtime: ContainerRuntime,
    gpus: Collection[int],
    mig_device: int | None = None,
) -> SimulatedHost:
    """Return the host as a container sees it that is given the GPUs with these indices.

    Of a GPU in MIG mode, it gets only `mig_device`. This changes the machine's own files.
    """
    machine.override("/dev/ptmx", Link("pts/ptmx"))
    for path in ("/dev/kmsg", "/dev/char", "/dev/dri/by-path", "/usr/bin/nvidia-modprobe"):
        machine.override(path, None)
    for gpu in machine.gpus:
        if gpu.index in gpus:
            continue
        machine.override(f"/dev/nvidia{gpu.minor}", None)
        for device in gpu.drm:
            machine.override(f"/dev/dri/card{device.card}", None)
            machine.override(f"/dev/dri/renderD{device.render}", None)
        if runtime == "docker" and gpu.minor is not None:
            machine.override(f"{_PROC}/gpus/{gpu.address}", None)
    host = SimulatedHost(machine)
    host.isolates = False  # the default seccomp profile refuses a new namespace
    _hide_kfd_nodes(host)
    _hide_capabilities(host, gpus, mig_device)
    if runtime == "gvisor":
        for path in ("/sys/bus", "/sys/module", "/sys/class", "/sys/devices", _PROC):
            machine.override(path, Folder())
        for path in ("/proc/devices", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", "/dev/dri"):
            machine.override(path, None)
    if parameters := host.text(f"{_PROC}/params"):
        machine.override(f"{_PROC}/params", parameters.replace("Files: 1", "Files: 0"))
    return host


def _hide_kfd_nodes(host: SimulatedHost) -> None:
    """Deny the properties of each KFD node whose render device the container lacks.

    KFD refuses to describe a node whose render device the caller's cgroup does not allow.
    """
    for name in host.names(_KFD_NODES):
        path = f"{_KFD_NODES}/{name}/properties"
        render = re.search(r"drm_render_minor ([1-9]\d*)", host.text(path) or "")
        if render and not host.find(f"/dev/dri/renderD{render[1]}"):
            host.machine.override(path, File(error=errno.EPERM))


def _hide_capabilities(host: SimulatedHost, gpus: Collection[int], mig_device: int | None) -> None:
    machine, kept = host.machine, set()
    for gpu in machine.gpus:
        if gpu.index in gpus and gpu.mig and mig_device is not None:
            device = mig.devices(gpu)[mig_device]
            instance = f"{_PROC}/capabilities/gpu{gpu.minor}/mig/gi{device.instance.id}"
            kept |= {f"{instance}/access", f"{instance}/ci{device.compute.id}/access"}
    for path, minor in caps.present(machine.boot).items():
        if path not in kept:
            machine.override(f"/dev/{caps.NODE_PREFIX}{minor}", None)
