"""Builds the whole file tree from a boot's state."""

from contextlib import AbstractContextManager

from gpusteward_lab.hardware.faults import ActiveFaults
from gpusteward_lab.hardware.file_tree import File, FileTree
from gpusteward_lab.hardware.files import (
    amd,
    dev,
    drm,
    mei,
    modules,
    nvidia,
    pci,
    runtimes,
    sensors,
    system,
    vfio,
    vgpu,
)
from gpusteward_lab.hardware.state import DRIVER_ROOT, BootState


def build_tree(
    boot: BootState, faults: ActiveFaults, lock: AbstractContextManager[object]
) -> FileTree:
    """Return the files that the host shows in this state.

    `lock` guards the state, for the few files that look at it only when they are read.
    """
    tree = FileTree(epoch=boot.id)
    system.add(tree, boot)
    modules.add(tree, boot, lock)
    pci.add(tree, boot, faults)
    drm.add(tree, boot)
    mei.add(tree, boot)
    vgpu.add(tree, boot)
    vfio.add(tree, boot)
    if "amdgpu" in boot.modules:
        amd.add(tree, boot, faults, lock)
    sensors.add(tree, boot, lock)
    runtimes.add(tree, boot)
    nvidia.add(tree, boot, faults)
    dev.add(tree, boot)
    for path, content in boot.files.items():
        tree.add(path, File(content, 0o644))
    if boot.container_flavour:  # Each container brings files of its own.
        for path, _ in tree.walk(DRIVER_ROOT):
            tree.serials.setdefault(path, boot.container_mount)
    return tree
