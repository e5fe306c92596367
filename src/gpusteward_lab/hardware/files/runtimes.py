"""The files of ROCm and Level Zero, with amd-smi and xpu-smi, on a host with `runtime=yes`."""

from gpusteward_lab.hardware.file_tree import FileTree, Link
from gpusteward_lab.hardware.files.system import program
from gpusteward_lab.hardware.state import BootState

_ROCM = "rocm-6.3.0"


def add(tree: FileTree, boot: BootState) -> None:
    drivers = {model.driver for model in boot.spec.models} if boot.spec.runtime else set()
    if "amdgpu" in drivers:
        tree.add("/opt/rocm", Link(_ROCM))
        _add_libraries(tree, f"/opt/{_ROCM}/lib", "libamdhip64.so.6.3", "libamd_comgr.so.2.8")
        tree.add(f"/opt/{_ROCM}/bin/amd-smi", program())
    if drivers & {"i915", "xe"}:
        tree.add("/usr/bin/xpu-smi", program())
        folder = "/usr/lib/x86_64-linux-gnu"
        _add_libraries(tree, folder, "libze_loader.so.1.20", "libze_intel_gpu.so.1.6")


def _add_libraries(tree: FileTree, folder: str, *files: str) -> None:
    for file in files:
        soname = file.rpartition(".")[0]
        tree.add(f"{folder}/{file}", program(soname))
        tree.add(f"{folder}/{soname}", Link(file))
