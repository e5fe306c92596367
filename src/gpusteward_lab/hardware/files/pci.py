"""PCI functions and their drivers in sysfs."""

import errno
import struct
from functools import partial

from gpusteward_lab.hardware.faults import ActiveFaults, Fault
from gpusteward_lab.hardware.file_tree import File, FileTree, attribute, rw_attribute, wo_attribute
from gpusteward_lab.hardware.kernel import pci, reset
from gpusteward_lab.hardware.kernel.module_table import MODULE_OF
from gpusteward_lab.hardware.models import VGA, Sriov
from gpusteward_lab.hardware.pci_topology import PCI_BRIDGE, PciFunction
from gpusteward_lab.hardware.state import BootState

_CONFIG_SIZE = 4096
_DRIVERS = "/sys/bus/pci/drivers"


def add(tree: FileTree, boot: BootState, faults: ActiveFaults) -> None:
    tree.add("/sys/bus/pci/drivers_probe", wo_attribute(partial(pci.probe, boot)))
    tree.add("/sys/bus/pci/rescan", wo_attribute(partial(pci.rescan, boot)))
    for driver in pci.drivers(boot):
        _add_driver(tree, boot, driver)
    for function in boot.functions.values():
        _add_function(tree, function)
        _add_binding(tree, boot, function)
        if function.model and function.model.sriov and not function.physfn:
            _add_sriov(tree, boot, function, function.model.sriov)
    for gpu in boot.gpus:
        if gpu.address not in boot.functions:
            continue
        folder = boot.functions[gpu.address].path
        tree.add(f"{folder}/reset", wo_attribute(partial(reset.store, boot, gpu.address)))
        if gpu.index in faults[Fault.OFF_BUS]:
            # The other attributes were cached at boot; only this one asks the device.
            tree.add(f"{folder}/config", File(b"\xff" * _CONFIG_SIZE, 0o644))
        if gpu.index in faults[Fault.ASLEEP]:
            tree.add(f"{folder}/power/runtime_status", attribute("suspended"))
        if gpu.index in faults[Fault.PCI_ID_UNREADABLE]:
            tree.add(f"{folder}/device", File(error=errno.EIO))


def _add_function(tree: FileTree, function: PciFunction) -> None:
    path = function.path
    tree.add_attributes(
        path,
        {
            "vendor": f"0x{function.vendor_id:04x}",
            "device": f"0x{function.device_id:04x}",
            "subsystem_vendor": f"0x{function.vendor_id:04x}",
            "subsystem_device": f"0x{function.device_id:04x}",
            "class": f"0x{function.pci_class:06x}",
            "revision": f"0x{function.revision:02x}",
            "numa_node": function.numa_node,
            "modalias": function.modalias,
        },
    )
    if function.pci_class == VGA:
        tree.add(f"{path}/boot_vga", attribute(int(function.boot_vga)))
    tree.add(f"{path}/config", File(_config_space(function), 0o644))
    tree.add(f"{path}/power/runtime_status", attribute("active"))
    tree.add_link(f"{path}/subsystem", "/sys/bus/pci")
    tree.add_link(f"/sys/bus/pci/devices/{function.address}", path)


def _add_driver(tree: FileTree, boot: BootState, driver: str) -> None:
    folder = f"{_DRIVERS}/{driver}"
    tree.add(f"{folder}/bind", wo_attribute(partial(pci.bind, boot, driver)))
    tree.add(f"{folder}/unbind", wo_attribute(partial(pci.unbind, boot, driver)))
    if module := MODULE_OF.get(driver):
        tree.add_link(f"{folder}/module", f"/sys/module/{module}")
        tree.add_link(f"/sys/module/{module}/drivers/pci:{driver}", folder)


def _add_binding(tree: FileTree, boot: BootState, function: PciFunction) -> None:
    path, address = function.path, function.address
    override = boot.driver_overrides.get(address, "(null)")
    tree.add(
        f"{path}/driver_override", rw_attribute(override, partial(pci.set_override, boot, address))
    )
    if not function.physfn:
        tree.add(f"{path}/remove", wo_attribute(partial(pci.remove, boot, address)))
    # The links go as soon as an unbind begins, however long it then waits.
    if (driver := boot.drivers.get(address)) and address not in boot.unbinding:
        tree.add_link(f"{path}/driver", f"{_DRIVERS}/{driver}")
        tree.add_link(f"{_DRIVERS}/{driver}/{address}", path)
        tree.serials[f"{path}/driver"] = boot.bindings[address]


def _add_sriov(tree: FileTree, boot: BootState, function: PciFunction, sriov: Sriov) -> None:
    path, address = function.path, function.address
    vfs = [boot.functions[vf] for vf in boot.vfs(address)]
    values = {
        "sriov_totalvfs": sriov.total,
        "sriov_offset": sriov.offset,
        "sriov_stride": 1,
        "sriov_vf_device": f"{sriov.device_id or function.device_id:x}",
    }
    tree.add_attributes(path, values)
    tree.add(f"{path}/sriov_numvfs", rw_attribute(len(vfs), partial(pci.set_vfs, boot, address)))
    autoprobe = rw_attribute(
        int(address not in boot.no_autoprobe), partial(pci.set_autoprobe, boot, address)
    )
    tree.add(f"{path}/sriov_drivers_autoprobe", autoprobe)
    for number, vf in enumerate(vfs):
        tree.add_link(f"{path}/virtfn{number}", vf.path)
        tree.add_link(f"{vf.path}/physfn", path)


def _config_space(function: PciFunction) -> bytes:
    memory_and_bus_master = 0x0006
    header_type = int(function.pci_class == PCI_BRIDGE)
    if function.model and function.model.audio_id is not None:
        header_type |= 0x80  # more functions follow
    header = struct.pack(
        "<HHHxxIxxB",
        # A VF leaves its ids to its GPU.
        0xFFFF if function.physfn else function.vendor_id,
        0xFFFF if function.physfn else function.device_id,
        memory_and_bus_master,
        function.pci_class << 8 | function.revision,
        header_type,
    )
    return header.ljust(_CONFIG_SIZE, b"\0")
