"""Loads and unloads kernel modules."""

import errno
from fnmatch import fnmatchcase

from gpusteward_lab.hardware.device_numbers import MODESET_MINOR, VFIO_MINOR, DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import dev, drm, pci, vgpu
from gpusteward_lab.hardware.kernel.module_table import MODULE_OF, MODULES
from gpusteward_lab.hardware.pci_topology import PciFunction
from gpusteward_lab.hardware.state import BootState


def available(boot: BootState, root: str = "") -> list[str]:
    """Return the modules whose files are under a root. A driver container has only its own."""
    absent = {"iommufd": not boot.spec.iommufd, "gim": boot.spec.driver != "gim"}
    installed = boot.installed(root) if boot.spec.layout.in_module_tree else None
    return [
        name
        for name, module in MODULES.items()
        if (installed in module.flavours if module.flavours else not root) and not absent.get(name)
    ]


def vfio_module(function: PciFunction) -> str:
    """Return the variant driver's module for a function that has one, or else vfio_pci."""
    aliases = {name: module.vfio_alias for name, module in MODULES.items() if module.vfio_alias}
    matching = [name for name in aliases if fnmatchcase(function.modalias, f"pci:{aliases[name]}")]
    return max(matching, key=lambda name: len(aliases[name]))


def load(boot: BootState, name: str, root: str = "") -> None:
    """Load a module after those that it needs, as modprobe does."""
    if name in boot.modules:
        return
    # It needs an interface that only the network card's own driver adds to ib_core.
    if name == "nvidia_peermem" and not (boot.spec.rdma and "mlx5_ib" in boot.modules):
        raise os_error(errno.EINVAL)
    module = MODULES[name]
    for needed in module.needs:
        if needed != "iommufd" or boot.spec.iommufd:
            load(boot, needed, root)
    if name == "nvidia":
        boot.flavour, boot.nvidia_version = boot.installed(root), boot.library_version
    boot.modules[name] = next(boot.serials)
    for driver in module.drivers:
        pci.register_driver(boot, driver)
    if name == "nvidia" and not boot.driven_by("nvidia"):
        unload(boot, name)
        raise os_error(errno.ENODEV)
    if name == "nvidia_drm":
        for gpu in boot.shuffled(boot.driven_by("nvidia"), "probe"):
            drm.register(boot, gpu.address)
    if name == "vfio":
        load(boot, "vfio_iommu_type1")  # a soft dependency


def unload(boot: BootState, name: str) -> None:
    """Unload a module that is not in use, and unbind its drivers' devices."""
    if name not in boot.modules:
        raise os_error(errno.ENOENT)
    if refcount(boot, name):
        raise os_error(errno.EBUSY)
    for address in [a for a, driver in boot.drivers.items() if MODULE_OF.get(driver) == name]:
        pci.detach(boot, address)
    if name == "nvidia_vgpu_vfio":
        for vgpu_name in list(boot.vgpus):
            vgpu.destroy(boot, vgpu_name)
    if name == "nvidia_drm":
        for gpu in boot.driven_by("nvidia"):
            drm.unregister(boot, gpu.address)
    if name == "nvidia":
        boot.flavour = None
    if name == "amdgpu":
        dev.discard_changes(boot, "/dev/kfd")
    boot.modules.pop(name, None)


def holders(boot: BootState, name: str) -> list[str]:
    """Return the loaded modules that depend on a module."""
    return [other for other in boot.modules if name in MODULES[other].needs]


def refcount(boot: BootState, name: str) -> int:
    """Return how many open files and other modules keep a module loaded."""
    pins = sum(name in _pinned_by(boot, file.number) for file in boot.open_files)
    return pins + len(holders(boot, name))


def _pinned_by(boot: BootState, number: DeviceNumber) -> list[str]:
    """Return the modules that an open device keeps loaded."""
    majors, (major, minor) = boot.majors, number
    if major == majors.nvidia:
        return ["nvidia_modeset" if minor == MODESET_MINOR else "nvidia"]
    if major == majors.mei:
        return []  # mei_gsc, which is not modelled
    if major == majors.caps:
        return ["nvidia"]
    if major == majors.misc:
        return ["vfio" if minor == VFIO_MINOR else "iommufd"]
    if major == majors.drm:
        return [
            "nvidia_drm" if card.driver == "nvidia" else card.model.driver
            for card in boot.gpu_functions.values()
            if any(minor in (device.card, device.render) for device in card.drm)
        ]
    if major in (majors.vfio_group, majors.vfio_device):
        minors = boot.iommu_groups if major == majors.vfio_group else boot.vfio_devices
        return [
            "nvidia_vgpu_vfio" if name in boot.vgpus else MODULE_OF[boot.drivers[name]]
            for name in boot.vfio_devices
            if minors[name] == minor
        ]
    return ["amdgpu" if major == majors.kfd else "nvidia_uvm"]
