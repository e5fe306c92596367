"""Devices for VMs: a whole function or a vGPU, which reaches KubeVirt through VFIO."""

from collections.abc import Iterable, Sequence

from gpusteward.api.profile import PASSTHROUGH
from gpusteward.host import pci, vfio
from gpusteward.host.base import Host
from gpusteward.vendors.check_result import CheckResult, fault, proven, unchecked
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, DiscoveredGpu, VfioDevice

_PATIENCE = 30.0
_NO_IOMMU = unchecked("bus", "NoIOMMU", "it is in no IOMMU group, so no VM can have it")


def passed_through(host: Host, vendor: Driver, function: pci.Function) -> DiscoveredGpu:
    """Describe a GPU or a VF that is on a VFIO driver. It blocks."""
    around, model = vfio.iommu_topology(host, function), vendor.model_name(host, function)
    if around.group is None:
        return DiscoveredGpu(function, model=model, driver_mode=PASSTHROUGH, problem=_NO_IOMMU)
    id, resource = vendor.passthrough_names(host, function, around.group)
    guest = VfioDevice(function.address, pci_selector(function))
    device = Device(id, resource, container_edits(host, _folders(function, around)), vfio=guest)
    problem = _intruder(function, around.neighbours) or _in_the_way(host, around)
    return DiscoveredGpu(
        function, model=model, devices=(device,), driver_mode=PASSTHROUGH, problem=problem
    )


def fingerprints(host: Host, functions: Sequence[pci.Function]) -> dict[str, str]:
    """Return, for each function on VFIO, all else that `passed_through` depends on."""

    def stamp(function: pci.Function) -> str:
        around = vfio.iommu_topology(host, function)
        others = [(each.address, each.driver) for each in around.companions + around.neighbours]
        return repr((others, container_edits(host, _folders(function, around))))

    return {each.address: stamp(each) for each in functions if vfio.is_vfio(each.driver)}


def container_edits(host: Host, folders: Sequence[str]) -> ContainerEdits:
    """Return the nodes of the devices at these sysfs folders. The first keeps the plain keys."""
    nodes: dict[str, DeviceNode] = {}
    for place, folder in enumerate(folders):
        for key, path, numbers in vfio.nodes(host, folder):
            nodes.setdefault(
                path, DeviceNode(f"{key}-{place}" if place else key, path, path, numbers)
            )
    return ContainerEdits(tuple(nodes.values()))


def pci_selector(function: pci.Function) -> str:
    return f"{function.vendor_id or 0:04X}:{function.device_id or 0:04X}"


def environment(resource: str, guests: Iterable[VfioDevice]) -> dict[str, str]:
    """Return the variable from which KubeVirt learns which devices of a resource a VM has."""
    name = resource.upper().replace("/", "_").replace(".", "_")
    addresses: dict[str, list[str]] = {}
    for guest in guests:
        prefix = "MDEV_PCI_RESOURCE" if guest.mediated else "PCI_RESOURCE"
        addresses.setdefault(f"{prefix}_{name}", []).append(guest.address)
    return {variable: ",".join(each) for variable, each in addresses.items()}


async def probe(host: Host, device: Device) -> CheckResult:
    """Open a device's groups as a VM would, with exactly its access. May raise TaskError."""
    groups = [node.path for node in device.edits.nodes if node.key.startswith("group")]
    if not groups or not device.vfio:
        return _NO_IOMMU
    in_use = False
    for group in groups:
        probed = await host.run(vfio.probe, group, device.edits.view(), _PATIENCE)
        if probed.fault:
            return _why(host, device.vfio) or fault("driver", "DriverFailed", probed.fault)
        in_use = in_use or probed.busy
    return proven("driver", f"a VM {'has' if in_use else 'can open'} {', '.join(groups)}")


def _folders(function: pci.Function, around: vfio.IommuTopology) -> list[str]:
    """A companion that is not on VFIO has no nodes. In a group of its own, it does no harm."""
    return [function.path, *(each.path for each in around.companions if vfio.is_vfio(each.driver))]


def _why(host: Host, guest: VfioDevice) -> CheckResult | None:
    if guest.mediated:  # it has a group to itself
        return None
    function = pci.read_function(host, guest.address)
    return _in_the_way(host, vfio.iommu_topology(host, function))


def _in_the_way(host: Host, around: vfio.IommuTopology) -> CheckResult | None:
    sharing = [
        each
        for each in around.companions
        if host.link_name(f"{each.path}/iommu_group") == str(around.group)
    ]
    for member in (*sharing, *around.neighbours):
        if not vfio.leaves_group_viable(member.driver):
            message = f"{member.address} shares its IOMMU group, and is bound to {member.driver}"
            return fault("driver", "GroupNotViable", message)
    return None


def _intruder(function: pci.Function, neighbours: Sequence[pci.Function]) -> CheckResult | None:
    """A group goes to one VM whole, so it may hold more GPUs but nothing else that is on VFIO."""
    for member in neighbours:
        if vfio.is_vfio(member.driver) and not _same_make(member, function):
            message = f"{member.address} shares its IOMMU group, and a VM would get both"
            return unchecked("bus", "GroupShared", message)
    return None


def _same_make(member: pci.Function, gpu: pci.Function) -> bool:
    parts = (pci.VGA, pci.THREE_D, pci.OTHER_DISPLAY, pci.ACCELERATOR, *vfio.CARD_PARTS)
    return member.vendor_id == gpu.vendor_id and member.class_id in parts
