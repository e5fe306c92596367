"""NVIDIA's vGPUs in sysfs: as mediated devices, or as a type on each VF."""

from collections.abc import Mapping, Sequence
from functools import partial

from gpusteward_lab.hardware.file_tree import (
    FileTree,
    Folder,
    Inode,
    Link,
    attribute,
    rw_attribute,
    wo_attribute,
)
from gpusteward_lab.hardware.kernel import vgpu
from gpusteward_lab.hardware.models import VgpuType
from gpusteward_lab.hardware.state import BootState


def add(tree: FileTree, boot: BootState) -> None:
    if "mdev" in boot.modules:
        tree.folder("/sys/bus/mdev/devices")
    for address, function in boot.functions.items():
        if not (support := vgpu.support(boot, address)):
            continue
        available = vgpu.available_instances(boot, address)
        if support.interface == "vfs":
            _add_type_files(tree, boot, address, available)
            continue
        mdevs = {name: mdev.type for name, mdev in boot.vgpus.items() if mdev.parent == address}
        types = Folder(partial(_mdev_types, boot, address, available, mdevs))
        tree.add(f"{function.path}/mdev_supported_types", types)
        tree.add_link(f"/sys/class/mdev_bus/{address}", function.path)
        for name, kind in mdevs.items():
            folder = folder_of(boot, name)
            tree.add(f"{folder}/remove", wo_attribute(partial(vgpu.remove_mdev, boot, name)))
            tree.add(f"{folder}/mdev_type", Link(f"../mdev_supported_types/nvidia-{kind.id}"))
            tree.add_link(f"{folder}/subsystem", "/sys/bus/mdev")
            tree.add_link(f"/sys/bus/mdev/devices/{name}", folder)
            tree.folder("/sys/bus/mdev/drivers/nvidia-vgpu-vfio")
            tree.add_link(f"{folder}/driver", "/sys/bus/mdev/drivers/nvidia-vgpu-vfio")
            tree.serials[folder] = boot.bindings[name]


def folder_of(boot: BootState, name: str) -> str:
    """Return the sysfs folder of a PCI function or a mediated device."""
    if name in boot.functions:
        return boot.functions[name].path
    return f"{boot.functions[boot.vgpus[name].parent].path}/{name}"


def _add_type_files(
    tree: FileTree, boot: BootState, vf: str, available: Mapping[VgpuType, int]
) -> None:
    folder = f"{boot.functions[vf].path}/nvidia"
    rows = [f"{kind.id:<6}: {kind.name}" for kind, count in available.items() if count]
    tree.add(f"{folder}/creatable_vgpu_types", attribute("\n".join(["ID    : vGPU Name", *rows])))
    current = boot.vgpus[vf].type.id if vf in boot.vgpus else 0
    tree.add(f"{folder}/current_vgpu_type", rw_attribute(current, partial(vgpu.set_type, boot, vf)))


def _mdev_types(
    boot: BootState, parent: str, available: Mapping[VgpuType, int], mdevs: Mapping[str, VgpuType]
) -> dict[str, Inode]:
    def files(kind: VgpuType, names: Sequence[str]) -> dict[str, Inode]:
        return {
            "name": attribute(kind.name),
            "description": attribute(_description(kind)),
            "device_api": attribute("vfio-pci"),
            "available_instances": attribute(available[kind]),
            "create": wo_attribute(partial(vgpu.create_mdev, boot, parent, kind)),
            "devices": Folder(lambda: {name: Link(f"../../../{name}") for name in names}),
        }

    return {
        f"nvidia-{kind.id}": Folder(partial(files, kind, [n for n in mdevs if mdevs[n] == kind]))
        for kind in available
    }


def _description(kind: VgpuType) -> str:
    heads, limit, resolution = {
        "A": (1, 60, "1280x1024"),
        "B": (4, 45, "5120x2880"),
        "C": (1, 60, "4096x2160"),
        "Q": (4, 60, "7680x4320" if kind.gib > 1 else "5120x2880"),
    }[kind.series]
    return (
        f"num_heads={heads}, frl_config={limit}, framebuffer={kind.gib * 1024}M, "
        f"max_resolution={resolution}, max_instance={kind.max_instances}"
    )
