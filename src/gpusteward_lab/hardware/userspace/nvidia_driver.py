"""The userspace half of NVIDIA's drivers, on the host or in a container: daemons and scripts."""

import errno

from gpusteward_lab.hardware.device_numbers import NVIDIACTL_MINOR, DeviceNumber
from gpusteward_lab.hardware.kernel import modules, pci, vgpu
from gpusteward_lab.hardware.spec import enables_vfs
from gpusteward_lab.hardware.state import BootState, Flavour, Gpu, OpenFile, Task
from gpusteward_lab.hardware.userspace import nvidia_nodes

MODULES = {
    "compute": ("nvidia", "nvidia_uvm", "nvidia_modeset"),
    "vgpu": ("nvidia", "nvidia_vgpu_vfio"),
}
_DAEMONS = {"compute": "nvidia-persistenced", "vgpu": "nvidia-vgpu-mgr"}


def start(boot: BootState, flavour: Flavour, root: str, *, load: bool = True) -> None:
    """Load the modules under a root, make their device nodes and start their daemon."""
    for name in MODULES[flavour] if load else ():
        modules.load(boot, name, root)
    nvidia_nodes.make_for_nvml(boot, root)
    if flavour == "compute":
        boot.driver_starts += 1
        if "nvidia_uvm" in boot.modules:
            nvidia_nodes.make(boot, root, *nvidia_nodes.UVM)
        nvidia_nodes.make(boot, root, "nvidia-modeset")
        if not boot.spec.persistenced:
            return
    name = _DAEMONS[flavour]
    cgroup = "/kubepods/nvidia-driver" if root else f"/system.slice/{name}.service"
    boot.nvidia_daemon = Task(next(boot.pids), name, cgroup)
    if flavour == "vgpu":
        _daemon_opens(boot, NVIDIACTL_MINOR)
    else:
        for gpu in boot.driven_by("nvidia"):
            set_persistence(boot, gpu, on=True)


def persistent(boot: BootState, gpu: Gpu) -> bool:
    """Return whether a GPU is in persistence mode."""
    return any(
        file.task == boot.nvidia_daemon and file.number.minor == gpu.minor
        for file in boot.open_files
    )


def set_persistence(boot: BootState, gpu: Gpu, *, on: bool) -> None:
    """Set persistence mode: nvidia-persistenced keeps a GPU initialised by keeping it open."""
    if boot.flavour != "compute" or not boot.nvidia_daemon or gpu.minor is None:
        return
    minors = {file.number.minor for file in boot.open_files if file.task == boot.nvidia_daemon}
    minors = (minors | {gpu.minor} if on else minors - {gpu.minor}) - {NVIDIACTL_MINOR}
    boot.close(lambda file: file.task == boot.nvidia_daemon)
    for minor in sorted(minors | {NVIDIACTL_MINOR}) if minors else ():
        _daemon_opens(boot, minor)


def manage_vfs(boot: BootState, gpu: Gpu, *, enable: bool) -> None:
    """Do what sriov-manage does: take the GPU off its driver, change its VFs, and put it back."""
    address, sriov = gpu.address, gpu.model.sriov
    if not sriov or not enables_vfs(gpu.model, "vgpu") or bool(boot.vfs(address)) == enable:
        return
    if vgpu.gpu_in_use(boot, address):
        raise OSError(errno.EBUSY, f"Cannot obtain unbindLock for {address}")
    pci.detach(boot, address)
    if enable:
        pci.enable_vfs(boot, address, sriov.total)
    else:
        pci.disable_vfs(boot, address)
    pci.probe(boot, address)


def _daemon_opens(boot: BootState, minor: int) -> None:
    assert boot.nvidia_daemon
    path = "/dev/nvidiactl" if minor == NVIDIACTL_MINOR else f"/dev/nvidia{minor}"
    file = OpenFile(boot.nvidia_daemon, path, DeviceNumber(boot.majors.nvidia, minor))
    boot.open_files += (file,)
