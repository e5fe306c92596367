"""IOMMU groups and the devices of VFIO and iommufd, in sysfs and in /dev."""

from gpusteward_lab.hardware.device_numbers import IOMMUFD_MINOR, VFIO_MINOR
from gpusteward_lab.hardware.file_tree import CharDevice, FileTree, attribute
from gpusteward_lab.hardware.files.vgpu import folder_of
from gpusteward_lab.hardware.kernel import vfio
from gpusteward_lab.hardware.state import BootState

_GROUPS = "/sys/kernel/iommu_groups"
_VIRTUAL = "/sys/devices/virtual"


def add(tree: FileTree, boot: BootState) -> None:
    tree.folder(_GROUPS)
    tree.folder("/sys/class/iommu")
    if boot.spec.iommu:
        tree.folder(f"{_VIRTUAL}/iommu/dmar0")
        tree.add_link("/sys/class/iommu/dmar0", f"{_VIRTUAL}/iommu/dmar0")
    for name, group in boot.iommu_groups.items():
        folder = folder_of(boot, name)
        tree.add_link(f"{folder}/iommu_group", f"{_GROUPS}/{group}")
        tree.add_link(f"{_GROUPS}/{group}/devices/{name}", folder)

    majors = boot.majors
    if "iommufd" in boot.modules:
        node = CharDevice(majors.misc, IOMMUFD_MINOR, 0o660)
        _add_node(tree, "misc", f"{_VIRTUAL}/misc/iommu", "/dev/iommu", node)
    if "vfio" in boot.modules:
        node = CharDevice(majors.misc, VFIO_MINOR)
        _add_node(tree, "misc", f"{_VIRTUAL}/misc/vfio", "/dev/vfio/vfio", node)
    for group in vfio.groups(boot):
        node = CharDevice(majors.vfio_group, group, 0o600)
        _add_node(tree, "vfio", f"{_VIRTUAL}/vfio/{group}", f"/dev/vfio/{group}", node)
    for name, number in boot.vfio_devices.items():
        folder = f"{folder_of(boot, name)}/vfio-dev/vfio{number}"
        tree.folder(folder)  # A kernel without iommufd has the folder too, but no device.
        tree.serials[folder] = boot.bindings[name]
        tree.add_link(f"/sys/class/vfio-dev/vfio{number}", folder)
        if boot.spec.iommufd:
            node = CharDevice(majors.vfio_device, number, 0o600)
            _add_node(tree, "vfio-dev", folder, f"/dev/vfio/devices/vfio{number}", node)


def _add_node(tree: FileTree, kind: str, folder: str, path: str, node: CharDevice) -> None:
    numbers = f"{node.major}:{node.minor}"
    tree.add(f"{folder}/dev", attribute(numbers))
    tree.add_link(f"/sys/class/{kind}/{folder.rpartition('/')[2]}", folder)
    tree.add_link(f"/sys/dev/char/{numbers}", folder)
    tree.add(path, node)
