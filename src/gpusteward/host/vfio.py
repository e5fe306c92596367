"""Binds functions to VFIO, through which a VM is given them, and probes their IOMMU groups.

The IOMMU tells groups of functions apart, not single ones. A VM can open a group only if it is
*viable*: none of its members has a driver that does DMA for the host.
"""

import asyncio
import ctypes
import errno
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import msgspec

from gpusteward.host import locked_attributes, modules
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import Numbers, sysfs_numbers
from gpusteward.host.pci import (
    DEVICES,
    DRIVERS,
    Function,
    driver_of,
    read_function,
    virtual_functions,
)
from gpusteward.host.tasks import Native

CONTAINER = "/dev/vfio/vfio"

_GROUPS = "/sys/kernel/iommu_groups"
_BRIDGES = (0x0604, 0x0609)
CARD_PARTS = (0x0403, 0x0C03, 0x0C80)  # audio, and the two controllers of a USB-C port

# VFIO's ioctl numbers carry neither a direction nor a size.
_GET_API_VERSION, _GROUP_GET_STATUS = ord(";") << 8 | 100, ord(";") << 8 | 103
_VIABLE = 1


def is_vfio(driver: str | None) -> bool:
    """Whether this is vfio-pci or one of its variants, such as nvgrace_gpu_vfio_pci."""
    return _module_name(driver or "").endswith("vfio_pci")


def leaves_group_viable(driver: str | None) -> bool:
    """Whether a VM can still open a group in which some member has this driver."""
    return driver in (None, "pci-stub", "pcieport") or is_vfio(driver)


@dataclass(frozen=True)
class IommuTopology:
    """A GPU's IOMMU group, and the functions that passing the GPU through would affect."""

    group: int | None = None  # None without an IOMMU
    companions: tuple[Function, ...] = ()  # the card's other functions, which go with the GPU
    neighbours: tuple[Function, ...] = ()  # whatever else is in their groups, bridges aside


def iommu_topology(host: Host, function: Function) -> IommuTopology:
    """Read a GPU's group, the other functions of its card, and the rest of their groups."""
    companions = _companions(host, function)
    groups = {member.address: _group(host, member.path) for member in (function, *companions)}
    others = (
        _member(host, group, name)
        for group in sorted({group for group in groups.values() if group is not None})
        for name in host.names(f"{_GROUPS}/{group}/devices")
        if name not in groups
    )
    neighbours = tuple(other for other in others if other.class_id not in _BRIDGES)
    return IommuTopology(groups[function.address], companions, neighbours)


def _companions(host: Host, function: Function) -> tuple[Function, ...]:
    """Return the audio and USB functions of a GPU's card.

    An APU's slot also holds the platform's USB and sound, but under another vendor id.
    """
    if function.virtual:
        return ()
    slot = function.address.rpartition(".")[0]
    return tuple(
        read_function(host, address)
        for address in (f"{slot}.{number}" for number in range(8))
        if address != function.address
        and (host.number(f"{DEVICES}/{address}/class", 16) or 0) >> 8 in CARD_PARTS
        and host.number(f"{DEVICES}/{address}/vendor", 16) == function.vendor_id
        and not host.find(f"{DEVICES}/{address}/physfn")
    )


def _group(host: Host, folder: str) -> int | None:
    """Return the group of the device at a sysfs folder; None unless an IOMMU enforces one."""
    number = host.link_name(f"{folder}/iommu_group") or ""
    if not number.isdecimal() or host.text(f"{_GROUPS}/{number}/name") == "vfio-noiommu":
        return None
    return int(number)


def _member(host: Host, group: int, name: str) -> Function:
    if host.find(f"{DEVICES}/{name}"):
        return read_function(host, name)
    # A platform device, which has a driver but no PCI ids.
    return Function(name, driver=host.link_name(f"{_GROUPS}/{group}/devices/{name}/driver"))


def override(host: Host, address: str) -> str:
    """Return the only driver that may take a function; empty if any may."""
    return locked_attributes.latest(host, address, "driver_override").removeprefix("(null)")


async def _settled_override(host: Host, address: str) -> str:
    """Wait until no other change to a function is under way, and return its override."""
    if not host.find(f"{DEVICES}/{address}"):
        raise HostError(f"{address} is not on the PCI bus")
    return (await locked_attributes.current(host, address, "driver_override")).removeprefix(
        "(null)"
    )


async def bind(host: Host, address: str) -> None:
    """Move a function to VFIO from any state. If VFIO refuses it, it returns to its own driver.

    The kernel makes an unbind wait for as long as the device is open, so the device must be idle.
    """
    old_override = await _settled_override(host, address)
    if is_vfio(driver_of(host, address)):
        return
    if vfs := len(virtual_functions(host, address)):
        # VFIO would refuse it, and by then leaving its driver may have destroyed them.
        raise HostError(f"cannot bind {address} to VFIO while it has {vfs} VFs")
    try:
        driver = await _load_driver(host, address)
        if is_vfio(driver_of(host, address)):
            return  # a driver that has just been loaded takes what was waiting for it
        if old_override != driver:
            await host.set(f"{DEVICES}/{address}/driver_override", driver)
        await _unbind(host, address)
        await host.set(f"{DRIVERS}/{driver}/bind", address)
        if driver_of(host, address) != driver:
            raise HostError(f"{driver} did not take {address}")
    except HostError as error:
        try:
            await restore(host, address)
        except HostError as restore_error:
            raise HostError(f"{error}; and then, {restore_error}") from error
        raise


async def restore(host: Host, address: str, *, probe: bool = True) -> None:
    """Offer a function to the kernel's own drivers again, from any state. None need take it.

    Without `probe` it is only set free, for a driver that is about to be loaded.
    """
    if await _settled_override(host, address):
        await host.set(f"{DEVICES}/{address}/driver_override", "\n")
    if is_vfio(driver_of(host, address)):
        await _unbind(host, address)
    if probe and not driver_of(host, address):
        await host.set("/sys/bus/pci/drivers_probe", address)
    if is_vfio(driver := driver_of(host, address)):
        raise HostError(
            f"{driver} took {address} again, because the host gives it that device id: "
            "remove it from `vfio-pci.ids` on the kernel's command line or in modprobe.d"
        )


async def _unbind(host: Host, address: str) -> None:
    if driver := driver_of(host, address):
        await host.set(f"{DRIVERS}/{driver}/unbind", address)


async def _load_driver(host: Host, address: str) -> str:
    """Load the module that suits a function best, and return the name of its driver."""
    module = await asyncio.to_thread(_best_module, host, address)
    if not _driver_of_module(host, module):
        await modules.load(host, module)
    if driver := _driver_of_module(host, module):
        return driver
    raise HostError(f"the module {module} is loaded, but has no driver in {DRIVERS}")


def _best_module(host: Host, address: str) -> str:
    """Of the modules whose VFIO alias matches, choose the one with the fewest wildcards."""
    aliases = re.findall(r"(?m)^alias vfio_(pci:\S+) (\S+)$", modules.alias_table(host))
    modalias = host.text(f"{DEVICES}/{address}/modalias") or ""
    ranked = [(alias.count("*"), name) for alias, name in aliases if fnmatchcase(modalias, alias)]
    return _module_name(min(ranked)[1]) if ranked else "vfio_pci"


def _driver_of_module(host: Host, module: str) -> str | None:
    return next((name for name in host.names(DRIVERS) if _module_name(name) == module), None)


def _module_name(driver: str) -> str:
    return driver.replace("-", "_")


class VfioNode(NamedTuple):
    """A device node that a VM opens."""

    key: str  # container, group, iommufd or device
    path: str
    numbers: Numbers | None  # None if the kernel has no such device


def nodes(host: Host, folder: str) -> tuple[VfioNode, ...]:
    """Return what a VM opens for the device at a sysfs folder; nothing if it is in no group."""
    group = _group(host, folder)
    if group is None:
        return ()
    vfio_nodes = [
        VfioNode("container", CONTAINER, sysfs_numbers(host, "/sys/class/misc/vfio")),
        VfioNode("group", f"/dev/vfio/{group}", sysfs_numbers(host, f"/sys/class/vfio/{group}")),
    ]
    iommufd = sysfs_numbers(host, "/sys/class/misc/iommu")
    for name in host.names(f"{folder}/vfio-dev"):
        # The folder is there on kernels without iommufd too, but has no numbers.
        if iommufd and (numbers := sysfs_numbers(host, f"{folder}/vfio-dev/{name}")):
            vfio_nodes.append(VfioNode("iommufd", "/dev/iommu", iommufd))
            vfio_nodes.append(VfioNode("device", f"/dev/vfio/devices/{name}", numbers))
    return tuple(vfio_nodes)


class GroupProbeResult(msgspec.Struct, frozen=True):
    """The result of `probe`. With neither field set, a VM could open the group."""

    busy: bool = False  # a VM has it open
    fault: str = ""


class _GroupStatus(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint32), ("flags", ctypes.c_uint32))


def probe(native: Native, request: str) -> GroupProbeResult:
    """Take a VM's first steps with the group whose node is `request`. They leave the device alone.

    A group can be open only once, so a VM that starts during this moment fails.
    """
    status = _GroupStatus(size=ctypes.sizeof(_GroupStatus))
    path = CONTAINER
    try:
        with native.open(path) as container:
            if version := container.ioctl(_GET_API_VERSION, status):
                return GroupProbeResult(
                    fault=f"{path} has version {version} of VFIO, and VMs know only 0"
                )
        path = request
        with native.open(path) as group:
            group.ioctl(_GROUP_GET_STATUS, status)
    except OSError as error:
        if error.errno == errno.EBUSY:
            return GroupProbeResult(busy=True)
        return GroupProbeResult(fault=f"{path}: {error.strerror}")
    if not status.flags & _VIABLE:
        return GroupProbeResult(
            fault=f"{path} is not viable: a device in the group has a host driver"
        )
    return GroupProbeResult()
