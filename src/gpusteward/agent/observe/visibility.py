"""Fits discovery to what a command can see, which in a container is not the whole machine.

The agent has the host's root, and takes whatever is missing there for a fault. A command may run
with only some of the GPUs, and without the kernel's files that describe them.
"""

import asyncio
from dataclasses import replace

from gpusteward.agent.observe.hardware import HardwareObservation, VendorObservation, check_nodes
from gpusteward.host import pci, platforms
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.driver_registry import DRIVERS, unsupported_gpu
from gpusteward.vendors.types import Device, DeviceNode, DiscoveredGpu, Discovery, HostContext

_DRM_PRIMARY = "card"  # the key of a node that only a display needs


async def enumerate_without_sysfs(context: HostContext) -> tuple[list[pci.Function], list[str]]:
    """Ask the drivers for the GPUs that sysfs does not show. Return them, and warnings."""
    host = context.host
    if unsupported_gpu(host):
        return [], []
    addresses = host.names(pci.DEVICES)
    on_bus = {host.number(f"{pci.DEVICES}/{address}/vendor", 16) for address in addresses}
    functions: list[pci.Function] = []
    warnings = []
    for vendor in DRIVERS.values():
        if vendor.enumerator is not None and not on_bus & {vendor.pci_id, None}:
            try:
                functions += await vendor.enumerator.enumerate(context)
            except HostError as error:
                warnings.append(f"there is no PCI sysfs here, and {error}")
    if functions:
        warnings.append("there is no PCI sysfs here, so the GPUs are those that their driver lists")
    elif not addresses and (path := _first_gpu_file(host)):
        warnings.append(f"there is no PCI sysfs here, so the GPUs behind {path} are not found")
    return functions, warnings


async def as_visible(context: HostContext, observation: HardwareObservation) -> HardwareObservation:
    """Leave out what this container was not given, and say what a missing node means here."""
    vendors = [await _as_visible(context, seen) for seen in observation.vendors]
    return replace(observation, vendors=tuple(vendors))


def _first_gpu_file(host: Host) -> str:
    """Return a path in /dev that shows that there are GPUs. Empty if there is none."""
    paths = (*(vendor.compute_device for vendor in DRIVERS.values()), "/dev/dri")
    return next((path for path in paths if path and host.find(path)), "")


async def _as_visible(context: HostContext, seen: VendorObservation) -> VendorObservation:
    host, vendor = context.host, seen.vendor
    in_container = platforms.is_container(host)
    if vendor.enumerator is not None and seen.discovery.gpus:
        seen = replace(
            seen, discovery=await vendor.enumerator.unprivileged(context, seen.discovery)
        )
    if in_container and seen.polled.functions:
        seen = await asyncio.to_thread(_only_given, context, seen)
    bad_nodes = await asyncio.to_thread(check_nodes, host, seen.discovery)
    if not character_majors(host):  # as in gVisor: there is nothing to hold the numbers against
        bad_nodes = {
            node: verdict
            for node, verdict in bad_nodes.items()
            if verdict.reason != reasons.NODE_STALE
        }
    if in_container:
        bad_nodes = _in_container(bad_nodes)
    elif vendor.enumerator is not None:
        bad_nodes = {
            node: vendor.enumerator.explain_node(node, verdict)
            for node, verdict in bad_nodes.items()
        }
    return replace(seen, bad_nodes=bad_nodes)


def _in_container(bad_nodes: dict[DeviceNode, CheckResult]) -> dict[DeviceNode, CheckResult]:
    """Judge device nodes for a container, where a missing or closed node is no fault.

    The runtime chooses the nodes and their modes. The probe shows whether they open.
    """
    return {
        node: unchecked("nodes", verdict.reason, f"this container was not given {node.source}")
        if verdict.reason == reasons.NODE_MISSING
        else verdict
        for node, verdict in bad_nodes.items()
        if verdict.reason != reasons.NODE_CLOSED
    }


def _only_given(context: HostContext, seen: VendorObservation) -> VendorObservation:
    """Leave out the GPUs and the devices that this container was not given, with a warning."""
    host, discovery = context.host, seen.discovery
    functions = tuple(
        function for function in seen.polled.functions if _is_given(context, seen, function)
    )
    given = {function.address for function in functions}
    others = [
        function.address for function in seen.polled.functions if function.address not in given
    ]
    gpus = tuple(
        # The kernel hides the partitions that a container may not open, which is no shortfall.
        replace(gpu, devices=_given_devices(host, gpu), shortfall="")
        for gpu in discovery.gpus
        if gpu.function.address in given
    )
    warnings = [text for text in discovery.warnings if not any(other in text for other in others)]
    if others:
        listed = f"{seen.vendor.name} GPUs at {', '.join(others)}"
        warnings.append(f"this container was not given the host's {listed}")
    return replace(
        seen,
        polled=replace(seen.polled, functions=functions),
        discovered_at=seen.discovered_at and replace(seen.discovered_at, functions=functions),
        discovery=replace(
            discovery if functions else Discovery(), gpus=gpus, warnings=tuple(warnings)
        ),
    )


def _is_given(context: HostContext, seen: VendorObservation, function: pci.Function) -> bool:
    """Whether this container was given a GPU.

    A GPU that is lost, or that its driver does not describe, is judged by its own device nodes.
    """
    host, discovery, vendor = context.host, seen.discovery, seen.vendor
    if not host.find(function.path):  # its driver has listed it to this very process
        return True
    gpu = next((gpu for gpu in discovery.gpus if gpu.function == function), DiscoveredGpu(function))
    if gpu.devices:
        return bool(_given_devices(host, gpu))
    nodes = gpu.nodes + drm_nodes(host, function.path)
    if vendor.enumerator is not None:
        nodes += vendor.enumerator.nodes_of(context, function)
    if nodes:
        return any(host.find(node.source) for node in nodes)
    # A driver that does not start cannot tell which GPUs are given, and its problem must be shown.
    is_unchecked = gpu.problem is not None and gpu.problem.result == "CouldNotCheck"
    return is_unchecked and any(host.find(node.source) for node in discovery.common_edits.nodes)


def _given_devices(host: Host, gpu: DiscoveredGpu) -> tuple[Device, ...]:
    """Return the devices whose nodes this container has. A display's node may be missing."""
    devices = []
    for device in gpu.devices:
        nodes = [n for n in device.edits.nodes if n.key != _DRM_PRIMARY or host.find(n.source)]
        if all(host.find(node.source) for node in nodes):
            devices.append(replace(device, edits=replace(device.edits, nodes=tuple(nodes))))
    return tuple(devices)
