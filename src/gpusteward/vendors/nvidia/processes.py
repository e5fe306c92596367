"""Finds and names the processes that keep a GPU or a MIG instance in use. Each function blocks."""

from collections.abc import Iterable

from gpusteward.host.base import Host
from gpusteward.host.devices import character_majors
from gpusteward.host.holders import Process, holders
from gpusteward.vendors.nvidia import device_nodes, procfs
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import DeviceNode

PERSISTENCE_DAEMON = "nvidia-persiste"  # the kernel cuts a process's name to 15 bytes
VGPU_DAEMON = "nvidia-vgpu-mgr"
# The driver's own daemons may keep a GPU open, but they are no tenants and will not end. Whether
# one of them is in the way of a change is for the driver to say.
DRIVER_DAEMONS = (
    *(PERSISTENCE_DAEMON, VGPU_DAEMON, "nvidia-vgpud"),
    *("nv-fabricmanage", "nvidia-gridd", "nvidia-imex", "nvidia-powerd"),
)


def gpu_holders(host: Host, gpu_minor: int) -> list[Process]:
    """Return the processes that have a GPU's node open."""
    node = device_nodes.gpu_node(UserspaceDriver(), character_majors(host), gpu_minor)
    return _holders(host, [node])


def describe_gpu_users(host: Host, address: str) -> str:
    """Name the processes that have a GPU open, other than the driver's daemons."""
    return _describe(gpu_holders(host, procfs.require_minor(host, address)))


def describe_instance_users(host: Host, capabilities: Iterable[str]) -> str:
    """Name the processes that have these MIG capabilities open, other than the driver's daemons."""
    nodes = device_nodes.capability_nodes(host, UserspaceDriver(), capabilities)
    return _describe(_holders(host, nodes.values()))


def describe_other_users(host: Host, address: str) -> str:
    """Say what may keep a GPU in use when `describe_gpu_users` names nothing."""
    names = {process.name for process in gpu_holders(host, procfs.require_minor(host, address))}
    daemons = " or ".join(sorted(names))
    return "a kernel module such as nvidia_drm" + (daemons and f", or the driver's {daemons}")


def _holders(host: Host, nodes: Iterable[DeviceNode]) -> list[Process]:
    return holders(host, [node.numbers for node in nodes if node.numbers])


def _describe(processes: Iterable[Process]) -> str:
    return ", ".join(
        f"process {user.pid} ({user.name})" + (user.pod_uid and f" of pod {user.pod_uid}")
        for user in processes
        if user.name not in DRIVER_DAEMONS
    )
