"""What a container needs besides a device node itself: its group, and its name in by-path."""

from collections.abc import Sequence
from dataclasses import replace

from gpusteward.host.base import Host
from gpusteward.host.devices import node_stat
from gpusteward.host.pci import Function
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.types import ContainerEdits, DeviceNode, DiscoveredGpu, Discovery

_ANYONE_READS_AND_WRITES = 0o006


def added(host: Host, discovery: Discovery) -> Discovery:
    """Return the survey with `group` and `alias` set on each node that containers get."""

    def of_access(access: ContainerEdits, address: str = "") -> ContainerEdits:
        return replace(access, nodes=tuple(_node(host, node, address) for node in access.nodes))

    def of_gpu(gpu: DiscoveredGpu) -> DiscoveredGpu:
        address = gpu.function.address
        devices = (
            device if device.vfio else replace(device, edits=of_access(device.edits, address))
            for device in gpu.devices
        )
        return replace(gpu, devices=tuple(devices))

    return replace(
        discovery,
        common_edits=of_access(discovery.common_edits),
        gpus=tuple(map(of_gpu, discovery.gpus)),
    )


def drm_stamp(host: Host, functions: Sequence[Function]) -> tuple[tuple[int | None, str], ...]:
    """udev gives a DRM node its group and its links a moment after the kernel has made it."""
    nodes = (
        _node(host, node, function.address)
        for function in functions
        for node in drm_nodes(host, function.path)
    )
    return tuple((node.group, node.alias) for node in nodes)


def _node(host: Host, node: DeviceNode, address: str) -> DeviceNode:
    try:
        file = node_stat(host, node.source)
    except OSError:
        return node  # the check of the nodes reports it
    is_open = file.mode & _ANYONE_READS_AND_WRITES == _ANYONE_READS_AND_WRITES
    by_path = f"/dev/dri/by-path/pci-{address}-{node.key}"
    return replace(
        node,
        group=file.group if file.group and not is_open else None,
        alias=by_path if node.path.startswith("/dev/dri/") and host.find(by_path) else "",
    )
