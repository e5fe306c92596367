"""Reads the vGPUs that exist from sysfs, and describes them as devices for VMs.

Up to Turing a vGPU is a mediated device (mdev) of the GPU, and on Ampere of one of its VFs. Later
cards, and Ampere on later kernels, have no mdev: a VF is given a type, and is itself the vGPU.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.nvidia import products
from gpusteward.vendors.nvidia.nvml import VgpuType
from gpusteward.vendors.types import Device, VfioDevice

_MDEVS = "/sys/bus/mdev/devices"


@dataclass(frozen=True)
class Vgpu:
    """A vGPU that exists."""

    address: str  # an mdev's UUID, or a VF's address
    parent: str  # the PCI function that it is on
    type_id: str

    @property
    def mediated(self) -> bool:
        return self.address != self.parent

    @property
    def folder(self) -> str:
        return f"{_MDEVS if self.mediated else pci.DEVICES}/{self.address}"


def type_attribute(vf: str) -> str:
    """Return the sysfs file that holds the vGPU type of a VF, or 0."""
    return f"{pci.DEVICES}/{vf}/nvidia/current_vgpu_type"


def list_vgpus(host: Host, addresses: Iterable[str]) -> dict[str, list[Vgpu]]:
    """Return the vGPUs of each of these GPUs, without asking NVML."""
    mdevs: dict[str, list[Vgpu]] = {}
    for name in host.names(_MDEVS):
        with contextlib.suppress(OSError):  # removed meanwhile
            parent = host.read_link(f"{_MDEVS}/{name}").split("/")[-2]
            type_id = host.link_name(f"{_MDEVS}/{name}/mdev_type") or ""
            mdevs.setdefault(parent, []).append(Vgpu(name, parent, type_id))

    def on_vf(vf: str) -> list[Vgpu]:
        type_id = host.number(type_attribute(vf))
        return [Vgpu(vf, vf, str(type_id))] if type_id else mdevs.get(vf, [])

    return {
        address: mdevs.get(address, [])
        + [vgpu for vf in pci.virtual_functions(host, address) for vgpu in on_vf(vf)]
        for address in addresses
    }


def fingerprints(host: Host, addresses: Iterable[str]) -> dict[str, str]:
    """Return, for each of these GPUs, text that changes when its vGPUs do.

    A vGPU that is made anew can keep its address and its type, and still have other nodes.
    """

    def describe(vgpu: Vgpu) -> str:
        nodes = vm_devices.container_edits(host, [vgpu.folder]).nodes
        numbered = (f"{node.path}={node.numbers}" for node in nodes)
        return " ".join((vgpu.address, vgpu.parent, vgpu.type_id, *numbered))

    return {
        address: f"vGPUs: {'; '.join(map(describe, vgpus))}"
        for address, vgpus in list_vgpus(host, addresses).items()
    }


def type_name(host: Host, vgpu: Vgpu, types: Sequence[VgpuType]) -> str:
    """Return a name such as NVIDIA A10-12Q; empty if neither sysfs nor NVML gives it."""
    if vgpu.mediated:
        return host.text(f"{vgpu.folder}/mdev_type/name") or ""
    return next((known.name for known in types if str(known.id) == vgpu.type_id), "")


def short_name(name: str) -> str:
    """Turn NVIDIA A10-12Q into A10-12Q, by which profiles name the type."""
    return name.rpartition(" ")[2]


def capacities(types: Sequence[VgpuType]) -> dict[str, int]:
    """Return how many vGPUs of each type fit on the GPU, by the type's short name."""
    return {short_name(known.name): known.max_instances for known in types if known.max_instances}


def as_device(host: Host, vgpu: Vgpu, full_type_name: str) -> Device:
    selector = full_type_name
    if not vgpu.mediated:
        selector = vm_devices.pci_selector(pci.read_function(host, vgpu.address))
    return Device(
        id=vgpu.address,
        resource=products.resource_name("_".join(full_type_name.split())),
        edits=vm_devices.container_edits(host, [vgpu.folder]),
        vfio=VfioDevice(vgpu.address, selector, vgpu.mediated, short_name(full_type_name)),
    )


def count_types(devices: Iterable[Device]) -> Counter[str]:
    return Counter(device.vfio.vgpu_type for device in devices if device.vfio)
