"""Describes and probes devices for VMs: a function or a vGPU, which KubeVirt gets by VFIO."""

import json
from collections.abc import Iterable, Sequence

from gpusteward.api.profile import PASSTHROUGH
from gpusteward.host import pci, vfio
from gpusteward.host.base import Host
from gpusteward.vendors.check_result import CheckResult, fault, proven, unchecked
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, DiscoveredGpu, VfioDevice

_PROBE_TIMEOUT = 30.0
_NO_IOMMU = unchecked("bus", "NoIOMMU", "it is in no IOMMU group, so no VM can have it")


def passed_through(host: Host, vendor: Driver, function: pci.Function) -> DiscoveredGpu:
    """Describe a GPU or a VF that is on a VFIO driver. It blocks."""
    topology, model = vfio.iommu_topology(host, function), vendor.model_name(host, function)
    if topology.group is None:
        return DiscoveredGpu(function, model=model, driver_mode=PASSTHROUGH, problem=_NO_IOMMU)
    device_id, resource = vendor.passthrough_names(host, function, topology.group)
    vfio_device = VfioDevice(function.address, pci_selector(function))
    device = Device(
        device_id, resource, container_edits(host, _folders(function, topology)), vfio=vfio_device
    )
    problem = _check_not_shared(function, topology.neighbours) or _check_viable(host, topology)
    return DiscoveredGpu(
        function, model=model, devices=(device,), driver_mode=PASSTHROUGH, problem=problem
    )


def fingerprints(host: Host, functions: Sequence[pci.Function]) -> dict[str, str]:
    """Return, for every function on VFIO, a text of all else that `passed_through` depends on.

    The text goes into stored fingerprints, so a change of its form has those GPUs probed again.
    """

    def fingerprint(function: pci.Function) -> str:
        topology = vfio.iommu_topology(host, function)
        members = topology.companions + topology.neighbours
        nodes = container_edits(host, _folders(function, topology)).nodes
        drivers = [(member.address, member.driver) for member in members]
        return json.dumps([drivers, [(node.key, node.path, node.numbers) for node in nodes]])

    return {
        function.address: fingerprint(function)
        for function in functions
        if vfio.is_vfio(function.driver)
    }


def container_edits(host: Host, folders: Sequence[str]) -> ContainerEdits:
    """Return the VFIO nodes of the devices at these sysfs folders, without repeats.

    The keys of the first device's nodes are plain, and those of the others end in a number.
    """
    nodes: dict[str, DeviceNode] = {}
    for index, folder in enumerate(folders):
        for key, path, numbers in vfio.nodes(host, folder):
            unique_key = f"{key}-{index}" if index else key
            nodes.setdefault(path, DeviceNode(unique_key, path, path, numbers))
    return ContainerEdits(tuple(nodes.values()))


def pci_selector(function: pci.Function) -> str:
    """Return a function's ids as KubeVirt's `pciVendorSelector` spells them."""
    return f"{function.vendor_id or 0:04X}:{function.device_id or 0:04X}"


def environment(resource: str, vfio_devices: Iterable[VfioDevice]) -> dict[str, str]:
    """Return the variable from which KubeVirt learns which devices of a resource a VM has."""
    name = resource.upper().replace("/", "_").replace(".", "_")
    addresses: dict[str, list[str]] = {}
    for vfio_device in vfio_devices:
        prefix = "MDEV_PCI_RESOURCE" if vfio_device.mediated else "PCI_RESOURCE"
        addresses.setdefault(f"{prefix}_{name}", []).append(vfio_device.address)
    return {variable: ",".join(values) for variable, values in addresses.items()}


async def probe(host: Host, device: Device) -> CheckResult:
    """Open a device's groups as a VM would, with exactly its edits. May raise TaskError."""
    groups = [node.path for node in device.edits.nodes if node.key.startswith("group")]
    if not groups or not device.vfio:
        return _NO_IOMMU
    in_use = False
    for group in groups:
        result = await host.run(vfio.probe, group, device.edits.view(), _PROBE_TIMEOUT)
        if result.fault:
            cause = _explain_failure(host, device.vfio)
            return cause or fault("driver", "DriverFailed", result.fault)
        in_use = in_use or result.busy
    return proven("driver", f"a VM {'has' if in_use else 'can open'} {', '.join(groups)}")


def _folders(function: pci.Function, topology: vfio.IommuTopology) -> list[str]:
    """Return the sysfs folders of a GPU and of its companions that are on VFIO.

    Another companion has no nodes. In a group of its own, it does no harm.
    """
    companions = (member for member in topology.companions if vfio.is_vfio(member.driver))
    return [function.path, *(member.path for member in companions)]


def _explain_failure(host: Host, vfio_device: VfioDevice) -> CheckResult | None:
    """Return a fault if a failed probe is explained by another member of the IOMMU group."""
    if vfio_device.mediated:  # it has a group to itself
        return None
    function = pci.read_function(host, vfio_device.address)
    return _check_viable(host, vfio.iommu_topology(host, function))


def _check_viable(host: Host, topology: vfio.IommuTopology) -> CheckResult | None:
    """Return a fault if a host driver has another member of a GPU's IOMMU group."""
    sharing = [
        member
        for member in topology.companions
        if host.link_name(f"{member.path}/iommu_group") == str(topology.group)
    ]
    for member in (*sharing, *topology.neighbours):
        if not vfio.leaves_group_viable(member.driver):
            message = f"{member.address} shares its IOMMU group, and is bound to {member.driver}"
            return fault("driver", "GroupNotViable", message)
    return None


def _check_not_shared(
    function: pci.Function, neighbours: Sequence[pci.Function]
) -> CheckResult | None:
    """Return a problem if a VM would get a foreign device together with a GPU.

    A group goes to one VM whole, so it may hold more GPUs but nothing else that is on VFIO.
    """
    for member in neighbours:
        if vfio.is_vfio(member.driver) and not _is_gpu_part(member, function):
            message = f"{member.address} shares its IOMMU group, and a VM would get both"
            return unchecked("bus", "GroupShared", message)
    return None


def _is_gpu_part(member: pci.Function, gpu: pci.Function) -> bool:
    parts = (pci.VGA, pci.THREE_D, pci.OTHER_DISPLAY, pci.ACCELERATOR, *vfio.CARD_PARTS)
    return member.vendor_id == gpu.vendor_id and member.class_id in parts
