"""The PCI bus: binding functions to drivers, SR-IOV, and removal."""

import errno
from contextlib import suppress

import msgspec

from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import (
    amdgpu,
    dev,
    drm,
    kfd,
    mig,
    reset,
    sysfs_parse,
    vfio,
    vgpu,
)
from gpusteward_lab.hardware.kernel.module_table import (
    BUILT_IN_DRIVERS,
    HARMLESS_DRIVERS,
    MODULES,
    SRIOV_DRIVERS,
    VFIO_DRIVERS,
)
from gpusteward_lab.hardware.models import AmdModel
from gpusteward_lab.hardware.pci_topology import (
    PCI_BRIDGE,
    PciFunction,
    iommu_groups,
    virtual_function,
)
from gpusteward_lab.hardware.state import BootState, lowest_free

_DRM_DRIVERS = ("amdgpu", "i915", "xe")
# What each driver makes for a discrete card's firmware. VFs have none.
_MEI = {"i915": ("i915.mei-gsc", "i915.mei-gscfi"), "xe": ("xe.mei-gscfi",)}
_STUBS = ("pci-stub", "pci-pf-stub")


def drivers(boot: BootState) -> list[str]:
    return [*BUILT_IN_DRIVERS, *(each for name in boot.modules for each in MODULES[name].drivers)]


def set_override(boot: BootState, address: str, written: str) -> None:
    _lock(boot, address)
    if driver := written.partition("\n")[0]:
        boot.overrides[address] = driver
    else:
        boot.overrides.pop(address, None)


def bind(boot: BootState, driver: str, written: str) -> None:
    function = _lock(boot, sysfs_parse.line(written))
    if not _matches(boot, driver, function):
        raise os_error(errno.ENODEV)
    if function.address in boot.drivers:
        raise os_error(errno.EBUSY)
    _attach(boot, driver, function)


def unbind(boot: BootState, driver: str, written: str) -> None:
    if boot.drivers.get(address := sysfs_parse.line(written)) != driver:
        raise os_error(errno.ENODEV)
    detach(boot, address)


def probe(boot: BootState, written: str) -> None:
    """Offer a function to every driver. That none takes it is no error."""
    function = _lock(boot, sysfs_parse.line(written))
    for driver in drivers(boot):
        _offer(boot, driver, function)


def register_driver(boot: BootState, driver: str) -> None:
    """Offer a new driver every function that is free, GPUs in an order that the boot decides."""
    if driver == "amdgpu":
        kfd.load(boot)
    free = [f for f in boot.functions.values() if _matches(boot, driver, f)]
    for function in boot.reorder(free, "minor"):
        _offer(boot, driver, function)


def detach(boot: BootState, address: str) -> None:
    """Unbind. NVIDIA's driver and VFIO wait for their users; DRM drivers pull the GPU from them."""
    boot.wait_while(lambda: address in boot.leaving)
    if (driver := boot.drivers.get(address)) is None:
        return
    boot.leaving.add(address)
    if driver == "nvidia":
        boot.wait_while(lambda: vgpu.gpu_in_use(boot, address))
        for name in [name for name, each in boot.vgpus.items() if each.parent == address]:
            vgpu.destroy(boot, name)
        mig.unbound(boot, address)
    elif driver in VFIO_DRIVERS:
        vfio.unregister(boot, address)
    elif driver == "amdgpu":
        kfd.remove(boot, address)
    elif driver in ("i915", "xe", "gim"):
        disable_vfs(boot, address)
    for device in boot.gpu_functions[address].drm if address in boot.gpu_functions else ():
        dev.forget(boot, f"/dev/dri/card{device.card}", f"/dev/dri/renderD{device.render}")
    if driver not in _STUBS:
        reset.reinitialise(boot, address)
    _update_card(boot, address, driver=None, minor=None, drm=())
    boot.mei = {minor: each for minor, each in boot.mei.items() if each[0] != address}
    boot.unbind_locks.discard(address)
    boot.leaving.discard(address)
    del boot.drivers[address]


def set_vfs(boot: BootState, address: str, written: str) -> None:
    count, model = sysfs_parse.number(written), _lock(boot, address).model
    assert model
    assert model.sriov
    if count > 0xFFFF:
        raise os_error(errno.EINVAL)
    if count > model.sriov.total:
        raise os_error(errno.ERANGE)
    present = len(boot.vfs(address))
    if count == present:
        return
    driver = boot.drivers.get(address)
    # The kernel's own i915 has no way to configure VFs, and leaves sriov_totalvfs as it is.
    if driver not in SRIOV_DRIVERS or (driver == "i915" and boot.spec.upstream_i915):
        raise os_error(errno.ENOENT)
    if not count:
        disable_vfs(boot, address)
    elif present:
        raise os_error(errno.EBUSY)
    else:
        enable_vfs(boot, address, count)


def set_autoprobe(boot: BootState, address: str, written: str) -> None:
    (boot.no_autoprobe.discard if sysfs_parse.boolean(written) else boot.no_autoprobe.add)(address)


def enable_vfs(boot: BootState, address: str, count: int) -> None:
    gpu = boot.gpu_functions[address]
    model = msgspec.structs.replace(gpu.model, memory_mib=gpu.model.memory_mib // count)
    for number in range(count):
        vf = virtual_function(boot.functions[address], number)
        boot.functions[vf.address] = vf
        boot.gpu_functions[vf.address] = msgspec.structs.replace(
            gpu, address=vf.address, model=model, driver=None, drm=(), minor=None, partition=None
        )
        if boot.spec.iommu:
            boot.groups[vf.address] = lowest_free(boot.groups.values())
        probe(boot, vf.address)


def disable_vfs(boot: BootState, address: str) -> None:
    for vf in boot.vfs(address):
        _delete(boot, vf)
        boot.gpu_functions.pop(vf, None)


def remove(boot: BootState, address: str, written: str) -> None:
    """Make the kernel forget a function and all that is below it, until the bus is rescanned."""
    if sysfs_parse.number(written):
        below = [each for each, f in boot.functions.items() if f"/{address}/" in f"{f.path}/"]
        for each in reversed(below):
            disable_vfs(boot, each)
            _delete(boot, each)


def rescan(boot: BootState, written: str) -> None:
    if not sysfs_parse.number(written):
        return
    usual = iommu_groups(boot.topology, boot.spec.group)
    for function in boot.topology.functions:
        if (address := function.address) in boot.functions:
            continue
        boot.functions[address] = function
        if boot.spec.iommu:
            mates = (
                boot.groups[a] for a in usual if usual[a] == usual[address] and a in boot.groups
            )
            boot.groups[address] = next(mates, lowest_free(boot.groups.values()))
        probe(boot, address)


def _delete(boot: BootState, address: str) -> None:
    detach(boot, address)
    boot.functions.pop(address, None)
    boot.overrides.pop(address, None)
    boot.groups.pop(address, None)
    boot.no_autoprobe.discard(address)


def _lock(boot: BootState, address: str) -> PciFunction:
    """An unbind that waits keeps the device's lock, so whatever needs that lock waits too."""
    boot.wait_while(lambda: address in boot.leaving)
    if address not in boot.functions:
        raise os_error(errno.ENODEV)
    return boot.functions[address]


def _matches(boot: BootState, driver: str, function: PciFunction) -> bool:
    if override := boot.overrides.get(function.address):
        return override == driver
    return _knows(driver, function)


def _knows(driver: str, function: PciFunction) -> bool:
    if driver == "gim":
        return isinstance(function.model, AmdModel) and not function.physical
    return driver == function.driver


def _offer(boot: BootState, driver: str, function: PciFunction) -> None:
    if function.address not in boot.drivers and _matches(boot, driver, function):
        with suppress(OSError):
            _attach(boot, driver, function)


def _attach(boot: BootState, driver: str, function: PciFunction) -> None:
    address = function.address
    _check_probe(boot, driver, function)
    boot.drivers[address] = driver
    boot.bindings[address] = next(boot.serials)
    _update_card(boot, address, driver=driver)
    if driver in VFIO_DRIVERS:
        vfio.register(boot, address)
    elif driver in _DRM_DRIVERS:
        if driver == "amdgpu":
            amdgpu.probe(boot, address)
        drm.register(boot, address)
        if not (function.physical or boot.gpu_functions[address].model.integrated):
            for interface in _MEI.get(driver, ()):
                boot.mei[lowest_free(boot.mei)] = address, interface
    elif driver == "gim":
        enable_vfs(boot, address, boot.spec.vfs or 1)
    elif driver == "nvidia" and not function.physical:
        _update_card(boot, address, minor=lowest_free(gpu.minor for gpu in boot.gpus))
        if "nvidia_drm" in boot.modules:
            drm.register(boot, address)


def _check_probe(boot: BootState, driver: str, function: PciFunction) -> None:
    address, group = function.address, boot.groups.get(function.address)
    if driver not in HARMLESS_DRIVERS and vfio.group_in_use(boot, group):
        raise os_error(errno.EBUSY)
    if function.physical in boot.no_autoprobe and address not in boot.overrides:
        raise os_error(errno.ENODEV)
    if driver in VFIO_DRIVERS:
        if boot.vfs(address):
            raise os_error(errno.EBUSY)
        if function.pci_class == PCI_BRIDGE or group is None:
            raise os_error(errno.EINVAL)
    elif driver not in _STUBS and not _knows(driver, function):
        raise os_error(errno.ENODEV)
    elif driver == "nvidia" and function.physical and boot.flavour != "vgpu":
        raise os_error(errno.EPERM)


def _update_card(boot: BootState, address: str, **changes: object) -> None:
    if address in boot.gpu_functions:
        boot.gpu_functions[address] = msgspec.structs.replace(
            boot.gpu_functions[address], **changes
        )
