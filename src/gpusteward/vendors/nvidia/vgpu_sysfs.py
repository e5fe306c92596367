"""The vGPUs that exist, as sysfs shows them.

Up to Turing a vGPU is a mediated device (mdev) of the GPU, and on Ampere of one of its VFs. Later
cards, and Ampere on later kernels, have no mdev: a VF is given a type, and is itself the vGPU.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.nvidia import products
from gpusteward.vendors.nvidia.nvml import VgpuType
from gpusteward.vendors.types import Device, VfioDevice

MDEVS = "/sys/bus/mdev/devices"


@dataclass(frozen=True)
class Instance:
    address: str  # an mdev's UUID, or a VF's address
    parent: str  # the function that it is on
    type_id: str

    @property
    def mediated(self) -> bool:
        return self.address != self.parent

    @property
    def folder(self) -> str:
        return f"{MDEVS if self.mediated else pci.DEVICES}/{self.address}"


def type_attribute(vf: str) -> str:
    return f"{pci.DEVICES}/{vf}/nvidia/current_vgpu_type"


def instances(host: Host, addresses: Iterable[str]) -> dict[str, list[Instance]]:
    """Return the vGPUs of each of these GPUs, without asking NVML."""
    mdevs: dict[str, list[Instance]] = {}
    for name in host.names(MDEVS):
        with contextlib.suppress(OSError):  # removed meanwhile
            parent = host.read_link(f"{MDEVS}/{name}").split("/")[-2]
            type_id = host.link_name(f"{MDEVS}/{name}/mdev_type") or ""
            mdevs.setdefault(parent, []).append(Instance(name, parent, type_id))

    def on_vf(vf: str) -> list[Instance]:
        type_id = host.number(type_attribute(vf))
        return [Instance(vf, vf, str(type_id))] if type_id else mdevs.get(vf, [])

    return {
        address: mdevs.get(address, [])
        + [each for vf in pci.virtual_functions(host, address) for each in on_vf(vf)]
        for address in addresses
    }


def stamp(host: Host, found: Sequence[Instance]) -> str:
    """A vGPU that is made anew can keep its address and its type, and still have other nodes."""
    return repr([(each, vm_devices.container_edits(host, [each.folder])) for each in found])


def full_name(host: Host, instance: Instance, types: Sequence[VgpuType]) -> str:
    """Return a name such as NVIDIA A10-12Q; empty if neither sysfs nor NVML tells it."""
    if instance.mediated:
        return host.text(f"{instance.folder}/mdev_type/name") or ""
    return next((each.name for each in types if str(each.id) == instance.type_id), "")


def short_name(name: str) -> str:
    return name.rpartition(" ")[2]


def capacities(types: Sequence[VgpuType]) -> dict[str, int]:
    return {short_name(each.name): each.most for each in types if each.most}


def device(host: Host, instance: Instance, name: str) -> Device:
    selector = name
    if not instance.mediated:
        selector = vm_devices.pci_selector(pci.read_function(host, instance.address))
    return Device(
        id=instance.address,
        resource=products.resource("_".join(name.split())),
        edits=vm_devices.container_edits(host, [instance.folder]),
        vfio=VfioDevice(instance.address, selector, instance.mediated, short_name(name)),
    )


def layout(devices: Iterable[Device]) -> str:
    return spell(Counter(each.vfio.vgpu_type for each in devices if each.vfio))


def spell(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(counts.items()))
