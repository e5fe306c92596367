"""The files in /proc that give the device numbers of NVIDIA's capabilities."""

import functools

from gpusteward_lab.hardware.file_tree import File, FileTree, attribute
from gpusteward_lab.hardware.kernel import caps
from gpusteward_lab.hardware.state import BootState


def add(tree: FileTree, boot: BootState) -> None:
    tree.add("/proc/driver/nvidia-caps/mig-minors", _minors())
    for gpu in boot.driven_by("nvidia"):
        tree.folder(f"{caps.FOLDER}/gpu{gpu.minor}/mig")
    for path, minor in caps.present(boot).items():
        fields = {"Minor": minor, "Mode": caps.permissions(minor), "Modify": 1}
        tree.add(path, attribute("\n".join(f"DeviceFile{k}: {v}" for k, v in fields.items())))


@functools.cache
def _minors() -> File:
    return attribute("\n".join(f"{name} {minor}" for name, minor in caps.possible().items()))
