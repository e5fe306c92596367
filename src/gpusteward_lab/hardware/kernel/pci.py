"""The PCI bus: binding functions to drivers, SR-IOV, and removal.

A function with a parameter `written` takes a write to the sysfs attribute of like name.
"""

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
    MODULES,
    NO_DMA_DRIVERS,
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
    """Return the PCI drivers that are registered."""
    return [
        *BUILT_IN_DRIVERS,
        *(driver for name in boot.modules for driver in MODULES[name].drivers),
    ]


def set_override(boot: BootState, address: str, written: str) -> None:
    _device_lock(boot, address)
    if driver := written.partition("\n")[0]:
        boot.driver_overrides[address] = driver
    else:
        boot.driver_overrides.pop(address, None)


def bind(boot: BootState, driver: str, written: str) -> None:
    function = _device_lock(boot, sysfs_parse.line(written))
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
    """Offer a function to every driver. It is no error if no driver takes it."""
    function = _device_lock(boot, sysfs_parse.line(written))
    for driver in drivers(boot):
        _try_attach(boot, driver, function)


def register_driver(boot: BootState, driver: str) -> None:
    """Offer a new driver every function that is free, GPUs in an order that the boot decides."""
    if driver == "amdgpu":
        kfd.load(boot)
    free = [f for f in boot.functions.values() if _matches(boot, driver, f)]
    for function in boot.shuffled(free, "minor"):
        _try_attach(boot, driver, function)


def detach(boot: BootState, address: str) -> None:
    """Unbind a function from its driver.

    NVIDIA's driver and VFIO wait for their users; DRM drivers take the GPU from them.
    """
    boot.wait_while(lambda: address in boot.unbinding)
    if (driver := boot.drivers.get(address)) is None:
        return
    boot.unbinding.add(address)
    if driver == "nvidia":
        boot.wait_while(lambda: vgpu.gpu_in_use(boot, address))
        for name in [name for name, mdev in boot.vgpus.items() if mdev.parent == address]:
            vgpu.destroy(boot, name)
        mig.unbind(boot, address)
    elif driver in VFIO_DRIVERS:
        vfio.unregister(boot, address)
    elif driver == "amdgpu":
        kfd.remove(boot, address)
    elif driver in ("i915", "xe", "gim"):
        disable_vfs(boot, address)
    for device in boot.gpu_functions[address].drm if address in boot.gpu_functions else ():
        dev.discard_changes(boot, f"/dev/dri/card{device.card}", f"/dev/dri/renderD{device.render}")
    if driver not in _STUBS:
        reset.reinitialise(boot, address)
    _update_gpu(boot, address, driver=None, minor=None, drm=())
    boot.mei = {minor: mei for minor, mei in boot.mei.items() if mei[0] != address}
    boot.unbind_locks.discard(address)
    boot.unbinding.discard(address)
    del boot.drivers[address]


def set_vfs(boot: BootState, address: str, written: str) -> None:
    """Take a write to `sriov_numvfs`."""
    count, model = sysfs_parse.number(written), _device_lock(boot, address).model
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
            boot.iommu_groups[vf.address] = lowest_free(boot.iommu_groups.values())
        probe(boot, vf.address)


def disable_vfs(boot: BootState, address: str) -> None:
    for vf in boot.vfs(address):
        _delete(boot, vf)
        boot.gpu_functions.pop(vf, None)


def remove(boot: BootState, address: str, written: str) -> None:
    """Make the kernel forget a function and all that is below it, until the bus is rescanned."""
    if sysfs_parse.number(written):
        below = [child for child, f in boot.functions.items() if f"/{address}/" in f"{f.path}/"]
        for child in reversed(below):
            disable_vfs(boot, child)
            _delete(boot, child)


def rescan(boot: BootState, written: str) -> None:
    """Add the functions that were removed, and probe them."""
    if not sysfs_parse.number(written):
        return
    groups_at_boot = iommu_groups(boot.topology, boot.spec.group)
    for function in boot.topology.functions:
        if (address := function.address) in boot.functions:
            continue
        boot.functions[address] = function
        if boot.spec.iommu:
            peer_groups = (
                boot.iommu_groups[a]
                for a in groups_at_boot
                if groups_at_boot[a] == groups_at_boot[address] and a in boot.iommu_groups
            )
            boot.iommu_groups[address] = next(peer_groups, lowest_free(boot.iommu_groups.values()))
        probe(boot, address)


def _delete(boot: BootState, address: str) -> None:
    detach(boot, address)
    boot.functions.pop(address, None)
    boot.driver_overrides.pop(address, None)
    boot.iommu_groups.pop(address, None)
    boot.no_autoprobe.discard(address)


def _device_lock(boot: BootState, address: str) -> PciFunction:
    """Wait for a function's device lock, and return the function.

    An unbind that waits keeps that lock, so whatever needs it waits too.
    """
    boot.wait_while(lambda: address in boot.unbinding)
    if address not in boot.functions:
        raise os_error(errno.ENODEV)
    return boot.functions[address]


def _matches(boot: BootState, driver: str, function: PciFunction) -> bool:
    if override := boot.driver_overrides.get(function.address):
        return override == driver
    return _in_id_table(driver, function)


def _in_id_table(driver: str, function: PciFunction) -> bool:
    if driver == "gim":
        return isinstance(function.model, AmdModel) and not function.physfn
    return driver == function.driver


def _try_attach(boot: BootState, driver: str, function: PciFunction) -> None:
    if function.address not in boot.drivers and _matches(boot, driver, function):
        with suppress(OSError):
            _attach(boot, driver, function)


def _attach(boot: BootState, driver: str, function: PciFunction) -> None:
    address = function.address
    _check_probe(boot, driver, function)
    boot.drivers[address] = driver
    boot.bindings[address] = next(boot.serials)
    _update_gpu(boot, address, driver=driver)
    if driver in VFIO_DRIVERS:
        vfio.register(boot, address)
    elif driver in _DRM_DRIVERS:
        if driver == "amdgpu":
            amdgpu.probe(boot, address)
        drm.register(boot, address)
        if not (function.physfn or boot.gpu_functions[address].model.integrated):
            for interface in _MEI.get(driver, ()):
                boot.mei[lowest_free(boot.mei)] = address, interface
    elif driver == "gim":
        enable_vfs(boot, address, boot.spec.vfs or 1)
    elif driver == "nvidia" and not function.physfn:
        _update_gpu(boot, address, minor=lowest_free(gpu.minor for gpu in boot.gpus))
        if "nvidia_drm" in boot.modules:
            drm.register(boot, address)


def _check_probe(boot: BootState, driver: str, function: PciFunction) -> None:
    """Raise the OSError, if any, with which a driver's probe refuses a function."""
    address, group = function.address, boot.iommu_groups.get(function.address)
    if driver not in NO_DMA_DRIVERS and vfio.group_in_use(boot, group):
        raise os_error(errno.EBUSY)
    if function.physfn in boot.no_autoprobe and address not in boot.driver_overrides:
        raise os_error(errno.ENODEV)
    if driver in VFIO_DRIVERS:
        if boot.vfs(address):
            raise os_error(errno.EBUSY)
        if function.pci_class == PCI_BRIDGE or group is None:
            raise os_error(errno.EINVAL)
    elif driver not in _STUBS and not _in_id_table(driver, function):
        raise os_error(errno.ENODEV)
    elif driver == "nvidia" and function.physfn and boot.flavour != "vgpu":
        raise os_error(errno.EPERM)


def _update_gpu(boot: BootState, address: str, **changes: object) -> None:
    if address in boot.gpu_functions:
        boot.gpu_functions[address] = msgspec.structs.replace(
            boot.gpu_functions[address], **changes
        )
