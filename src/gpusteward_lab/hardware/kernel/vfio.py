"""VFIO's devices and groups. A device's name is a PCI address or a mediated device's UUID."""

import errno

from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import dev
from gpusteward_lab.hardware.kernel.module_table import HARMLESS_DRIVERS
from gpusteward_lab.hardware.state import BootState, DeviceNumber, lowest_free


def register(boot: BootState, name: str) -> None:
    boot.vfio_devices[name] = lowest_free(boot.vfio_devices.values())


def unregister(boot: BootState, name: str) -> None:
    boot.wait_while(lambda: in_use(boot, name))
    if (number := boot.vfio_devices.pop(name, None)) is not None:
        dev.forget(boot, f"/dev/vfio/devices/vfio{number}")
        if boot.groups[name] not in groups(boot):
            dev.forget(boot, f"/dev/vfio/{boot.groups[name]}")


def groups(boot: BootState) -> set[int]:
    """Return the groups that have a node, whose minor here is the group's own number."""
    return {boot.groups[name] for name in boot.vfio_devices}


def in_use(boot: BootState, name: str) -> bool:
    """Whoever has a group open is taken to have its devices open too, as a VM has."""
    return name in boot.vfio_devices and (
        boot.is_open(DeviceNumber(boot.majors.vfio_group, boot.groups[name]))
        or boot.is_open(DeviceNumber(boot.majors.vfio_device, boot.vfio_devices[name]))
    )


def group_in_use(boot: BootState, group: int | None) -> bool:
    return any(boot.groups[name] == group and in_use(boot, name) for name in boot.vfio_devices)


def viable(boot: BootState, group: int) -> bool:
    return all(
        driver in HARMLESS_DRIVERS or address in boot.vfio_devices
        for address, driver in boot.drivers.items()
        if boot.groups[address] == group
    )


def check_open(boot: BootState, number: DeviceNumber) -> None:
    if number.major == boot.majors.vfio_group and group_in_use(boot, number.minor):
        raise os_error(errno.EBUSY)
