"""The driver's capabilities: device nodes that a process must open to see or use an instance."""

import re
from collections.abc import Iterable

from gpusteward.host.base import Host
from gpusteward.host.devices import character_majors, is_node
from gpusteward.vendors.nvidia import permissions, procfs
from gpusteward.vendors.nvidia.userspace import Driver
from gpusteward.vendors.types import DeviceNode

NODES = "/dev/nvidia-caps/"
ACCESS_MODE = 0o444  # what the driver gives the capability of a new instance

_FOLDER = "/proc/driver/nvidia/capabilities"
_OF_ALL_GPUS = (f"{_FOLDER}/mig/config", f"{_FOLDER}/mig/monitor")
_MINORS = "/proc/driver/nvidia-caps/mig-minors"


def path(minor: int, instance: int, compute: int | None = None) -> str:
    below = "" if compute is None else f"/ci{compute}"
    return f"{_FOLDER}/gpu{minor}/mig/gi{instance}{below}/access"


def minors(host: Host) -> list[int]:
    return [int(name[3:]) for name in host.names(_FOLDER) if re.fullmatch(r"gpu\d+", name)]


def of_instances(host: Host, minor: int) -> list[str]:
    """Return the capabilities of a GPU's instances. They exist exactly while the instances do."""

    def numbers(folder: str, prefix: str) -> list[int]:
        return [int(name[2:]) for name in host.names(folder) if re.fullmatch(rf"{prefix}\d+", name)]

    folder = f"{_FOLDER}/gpu{minor}/mig"
    return [
        path(minor, instance, compute)
        for instance in numbers(folder, "gi")
        for compute in (None, *numbers(f"{folder}/gi{instance}", "ci"))
    ]


def stamps(host: Host, addresses: Iterable[str]) -> dict[str, str]:
    """Tell without NVML when a GPU's instances change. Their ids follow from their places."""
    divided = {minor: found for minor in minors(host) if (found := of_instances(host, minor))}
    if not divided:
        return {}
    own = ((address, procfs.describe(host, address).minor) for address in addresses)
    return {address: " ".join(divided[minor]) for address, minor in own if minor in divided}


def nodes(host: Host, found: Driver, capabilities: Iterable[str]) -> dict[str, DeviceNode]:
    """Return the node of each capability that the driver has, whether or not it has been made."""
    major, known = character_majors(host).get("nvidia-caps"), {}
    for each in capabilities:
        if match := re.search(r"^DeviceFileMinor: (\d+)$", host.text(each) or "", re.MULTILINE):
            key = "compute-instance" if "/ci" in each else "gpu-instance"
            known[each] = _node(
                found, key, major, int(match[1]), permissions.read(host, each).least
            )
    return known


def of_future_instances(host: Host, found: Driver, minor: int) -> list[DeviceNode]:
    """Return the node of each GPU instance that this GPU could be given, and does not have yet.

    The driver sets a minor aside for every possible instance, so its node can be made first.
    """
    major, existing = character_majors(host).get("nvidia-caps"), of_instances(host, minor)
    listed = re.findall(rf"^gpu{minor}/gi(\d+)/access (\d+)$", host.text(_MINORS) or "", re.M)
    return [
        _node(found, "gpu-instance", major, int(number), ACCESS_MODE)
        for instance, number in listed
        if path(minor, int(instance)) not in existing
    ]


def _node(found: Driver, key: str, major: int | None, minor: int, mode: int | None) -> DeviceNode:
    name = f"{NODES}nvidia-cap{minor}"
    return DeviceNode(
        key, name, found.dev_root + name, None if major is None else (major, minor), mode
    )


def in_view(host: Host, found: Driver, gpus: Iterable[int]) -> dict[str, str]:
    """Return the nodes that let a task see and change the instances of these GPUs."""
    every = nodes(host, found, needed(host, gpus)).values()
    return {node.path: node.source for node in every if is_node(host, node.source, node.numbers)}


def needed(host: Host, gpus: Iterable[int]) -> list[str]:
    return [*_OF_ALL_GPUS, *(each for minor in gpus for each in of_instances(host, minor))]
