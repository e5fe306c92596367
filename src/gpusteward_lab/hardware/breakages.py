"""The faults that damage real state once, so that whatever would mend the real thing mends them."""

from dataclasses import replace

from gpusteward_lab.hardware.faults import Fault, FaultError
from gpusteward_lab.hardware.file_tree import CharDevice
from gpusteward_lab.hardware.kernel import dev, gpu_nodes, modules
from gpusteward_lab.hardware.state import BootState, Gpu
from gpusteward_lab.hardware.userspace import nvidia_nodes


def must_wait(boot: BootState, gpu: Gpu) -> bool:
    """Say whether there is nothing to break until NVIDIA's driver starts."""
    there = boot.flavour == "compute" and boot.installed(boot.nvidia_root)
    return gpu.model.driver == "nvidia" and not there


def strike(boot: BootState, fault: Fault, gpu: Gpu) -> None:
    if fault is Fault.MODULE_UNLOADED:
        if modules.use_count(boot, name := _module(gpu)):
            raise FaultError(f"{name} is in use, so it cannot be unloaded")
        if name in boot.modules:
            modules.unload(boot, name)
    elif fault is Fault.NODE_CLOSED:
        for path, node in _own_nodes(boot, gpu).items():
            dev.put(boot, path, replace(node, permissions=0o600))
    else:
        for minor, name in enumerate(nvidia_nodes.UVM):
            stale = CharDevice(boot.majors.stale_uvm, minor) if fault is Fault.UVM_STALE else None
            dev.put(boot, f"{boot.nvidia_root}/dev/{name}", stale)


def mend(boot: BootState, fault: Fault, gpu: Gpu) -> None:
    if fault is Fault.MODULE_UNLOADED:
        modules.load(boot, _module(gpu), boot.nvidia_root)
    elif fault is Fault.NODE_CLOSED:
        for path, node in _own_nodes(boot, gpu).items():
            dev.put(boot, path, node)
    else:
        nvidia_nodes.make(boot, boot.nvidia_root, *nvidia_nodes.UVM)


def _module(gpu: Gpu) -> str:
    return "nvidia_uvm" if gpu.model.driver == "nvidia" else gpu.model.driver


def _own_nodes(boot: BootState, gpu: Gpu) -> dict[str, CharDevice]:
    root = boot.nvidia_root if gpu.model.driver == "nvidia" else ""
    return {
        root + path: CharDevice(*number)
        for path, number in gpu_nodes.compute_nodes(boot, gpu).items()
        if path.startswith("/dev/dri/") or path == f"/dev/nvidia{gpu.minor}"
    }
