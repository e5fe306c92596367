"""Describes Intel's GPUs from DRM sysfs. Each is one device, whose driver names its resource."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from gpusteward.host import pci, sriov
from gpusteward.host.base import Host
from gpusteward.host.devices import sysfs_numbers
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common.drm import drm_nodes, query_render_nodes
from gpusteward.vendors.intel import ioctls
from gpusteward.vendors.intel.products import MODEL_NAMES, PRODUCTS, Product
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    HostContext,
    Mount,
)

KERNEL_DRIVERS = ("i915", "xe")
BY_PATH = "/dev/dri/by-path"
# Keys of `Device.traits`: the device's DRM name, such as card1, and its own memory in bytes.
CARD_TRAIT, MEMORY_TRAIT = "card", "memory"


async def read_gpus(
    context: HostContext, functions: Sequence[pci.Function]
) -> tuple[DiscoveredGpu, ...]:
    """Describe the GPUs at these functions, which are bound to i915 or xe."""
    gpus = await asyncio.to_thread(lambda: [_read_gpu(context, function) for function in functions])
    # Only Intel's own build of i915 has the memory's size in sysfs.
    unsized = [gpu for gpu in gpus if not gpu.memory_mib]
    sizes = await query_render_nodes(context.host, ioctls.vram_size, unsized)
    for gpu, size in zip(unsized, sizes, strict=True):
        gpus[gpus.index(gpu)] = _with_memory(gpu, size or 0)
    return tuple(gpus)


def common_edits(context: HostContext) -> ContainerEdits:
    """Return a mount of all of /dev/dri/by-path, if the policy asks for it. It blocks.

    Only in a mounted folder do the entries stay links, which some programs insist on.
    """
    if context.extras.by_path == "all" and context.host.find(BY_PATH):
        return ContainerEdits(mounts=(Mount("by-path", BY_PATH, BY_PATH),))
    return ContainerEdits()


def model_name(host: Host, function: pci.Function) -> str:
    """Name a GPU from our own table, or else from the host's pci.ids. The drivers give no name."""
    return MODEL_NAMES.get(function.device_hex) or pci.model_name(host, function)


def _read_gpu(context: HostContext, function: pci.Function) -> DiscoveredGpu:
    host = context.host
    gpu = DiscoveredGpu(
        function=function,
        model=model_name(host, function),
        driver_version=host.text(f"/sys/module/{function.driver}/version") or "",
        reset_with=tuple(pci.virtual_functions(host, function.address)),
        architecture=PRODUCTS.get(function.device_hex, Product()).architecture.lower(),
    )
    nodes = drm_nodes(host, function.path)
    if not nodes:
        message = f"{function.driver} has made no DRM device under {function.path}"
        return replace(gpu, problem=unchecked("nodes", reasons.NOT_READY, message))

    card = nodes[0].path.rpartition("/")[2]
    links = ((node, f"{BY_PATH}/pci-{function.address}-{node.key}") for node in nodes)
    mounts = tuple(Mount(node.key, link, node.source) for node, link in links if host.find(link))
    device = Device(
        id=f"{card}-0",
        resource=f"gpu.intel.com/{function.driver}",
        edits=ContainerEdits(nodes, mounts if context.extras.by_path == "single" else ()),
        traits={CARD_TRAIT: card},
    )
    problem = _unfinished_reset(context, function)
    gpu = replace(gpu, devices=(device,), nodes=_mei_nodes(host, function), problem=problem)
    folder = f"{function.path}/drm/{card}"
    tiles = sum(name.startswith("gt") for name in host.names(f"{folder}/gt")) or 1
    return _with_memory(gpu, (host.number(f"{folder}/lmem_total_bytes") or 0) * tiles)


def _unfinished_reset(context: HostContext, function: pci.Function) -> CheckResult | None:
    """Return a problem if a reset has yet to restore a GPU's VFs.

    Its reason makes the agent call `mend_nodes`, which restores them.
    """
    if not (count := sriov.vfs_before_unbind(context.host, function.address)):
        return None
    if not function.enabled_vfs:
        message = f"a reset has yet to restore its {count} virtual functions"
        return unchecked("nodes", reasons.NOT_LOADED, message)
    if context.may_write:
        sriov.forget_vfs(context.host, function.address)
    return None


def _with_memory(gpu: DiscoveredGpu, size_bytes: int) -> DiscoveredGpu:
    devices = (
        replace(device, traits={**device.traits, MEMORY_TRAIT: str(size_bytes)})
        for device in gpu.devices
    )
    return replace(gpu, devices=tuple(devices), memory_mib=size_bytes >> 20)


def _mei_nodes(host: Host, function: pci.Function) -> tuple[DeviceNode, ...]:
    """Return the interfaces to a discrete card's firmware, which only a monitor is given."""
    nodes = []
    # The number in an interface's name comes from the PCI address, and so outlasts a reboot.
    for interface in (name for name in host.names(function.path) if ".mei-" in name):
        folder = f"{function.path}/{interface}/mei"
        for name in host.names(folder):
            if host.find(path := f"/dev/{name}"):
                numbers = sysfs_numbers(host, f"{folder}/{name}")
                nodes.append(DeviceNode(interface, path, path, numbers))
    return tuple(nodes)
