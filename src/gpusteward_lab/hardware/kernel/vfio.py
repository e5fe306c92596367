"""VFIO's devices and groups. A device's name is a PCI address or a mediated device's UUID."""

import errno

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import dev
from gpusteward_lab.hardware.kernel.module_table import NO_DMA_DRIVERS
from gpusteward_lab.hardware.state import BootState, lowest_free


def register(boot: BootState, name: str) -> None:
    boot.vfio_devices[name] = lowest_free(boot.vfio_devices.values())


def unregister(boot: BootState, name: str) -> None:
    """Remove a VFIO device, waiting until no process has it open."""
    boot.wait_while(lambda: in_use(boot, name))
    if (number := boot.vfio_devices.pop(name, None)) is not None:
        dev.discard_changes(boot, f"/dev/vfio/devices/vfio{number}")
        if boot.iommu_groups[name] not in groups(boot):
            dev.discard_changes(boot, f"/dev/vfio/{boot.iommu_groups[name]}")


def groups(boot: BootState) -> set[int]:
    """Return the groups that have a node, whose minor here is the group's own number."""
    return {boot.iommu_groups[name] for name in boot.vfio_devices}


def in_use(boot: BootState, name: str) -> bool:
    """Return whether a device is open.

    Whoever has a group open is taken to have its devices open too, as a VM has.
    """
    return name in boot.vfio_devices and (
        boot.is_open(DeviceNumber(boot.majors.vfio_group, boot.iommu_groups[name]))
        or boot.is_open(DeviceNumber(boot.majors.vfio_device, boot.vfio_devices[name]))
    )


def group_in_use(boot: BootState, group: int | None) -> bool:
    return any(
        boot.iommu_groups[name] == group and in_use(boot, name) for name in boot.vfio_devices
    )


def viable(boot: BootState, group: int) -> bool:
    """Return whether a VM may have a group: no device in it is bound to a driver that does DMA."""
    return all(
        driver in NO_DMA_DRIVERS or address in boot.vfio_devices
        for address, driver in boot.drivers.items()
        if boot.iommu_groups[address] == group
    )


def check_open(boot: BootState, number: DeviceNumber) -> None:
    """Raise EBUSY if this is the node of a group that is open already."""
    if number.major == boot.majors.vfio_group and group_in_use(boot, number.minor):
        raise os_error(errno.EBUSY)
