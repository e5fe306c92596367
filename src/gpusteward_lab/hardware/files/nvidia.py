"""What NVIDIA's driver puts on a host: files in /proc, device nodes, libraries and programs."""

from functools import cache, partial

from gpusteward_lab.hardware import driver_layouts
from gpusteward_lab.hardware.faults import ActiveFaults, Fault
from gpusteward_lab.hardware.file_tree import File, FileTree, Link, attribute, rw_attribute
from gpusteward_lab.hardware.files import ld_cache
from gpusteward_lab.hardware.files.system import add_root, program
from gpusteward_lab.hardware.kernel import caps, vgpu
from gpusteward_lab.hardware.state import DRIVER_ROOT, BootState, Flavour, Gpu
from gpusteward_lab.hardware.userspace import driver_container

_UPGRADED_VERSION = "590.44.01"  # the libraries that an update has put beside the loaded module
_LIBRARIES = {
    "compute": ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler"),
    "vgpu": ("libnvidia-ml",),
}
_PARAMETERS = (
    f"ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: {0o666}\n"
    'InitializeSystemMemoryAllocations: 1\nRegistryDwords: ""\nRegistryDwordsPerDevice: ""'
)
_VULKAN_ICD = '{"file_format_version": "1.0.1", "ICD": {"library_path": "libGLX_nvidia.so.0"}}'
_VERSION_FILE = (
    "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  "
    "Tue Apr  8 12:41:17 UTC 2025\nGCC version:  gcc version 12.2.0 (Debian 12.2.0-14) "
)


def add(tree: FileTree, boot: BootState, faults: ActiveFaults) -> None:
    if boot.flavour:
        _add_proc(tree, boot, faults)
        _add_capabilities(tree, boot)
    if boot.spec.driver_container:
        tree.folder(DRIVER_ROOT)
        control = rw_attribute(boot.container_log, partial(driver_container.command, boot))
        tree.add(driver_container.CONTROL_FILE, control)
    if flavour := boot.installed(boot.nvidia_root):
        _add_installation(tree, boot, flavour, faults)
    if boot.nvidia_daemon and boot.flavour == "compute":
        # Nothing listens, but clients go by its presence.
        tree.add(f"{boot.nvidia_root}/run/nvidia-persistenced/socket", File(permissions=0o777))


def _add_proc(tree: FileTree, boot: BootState, faults: ActiveFaults) -> None:
    tree.add("/proc/driver/nvidia/version", attribute(_VERSION_FILE.format(boot.nvidia_version)))
    tree.add("/proc/driver/nvidia/params", attribute(_PARAMETERS))
    tree.folder("/proc/driver/nvidia/gpus")
    for gpu in boot.driven_by("nvidia"):
        folder = f"/proc/driver/nvidia/gpus/{gpu.address}"
        text = _information(gpu, lost=gpu.index in faults[Fault.OFF_BUS])
        tree.add(f"{folder}/information", attribute(text))
        if boot.flavour == "vgpu":
            store = partial(vgpu.set_unbind_lock, boot, gpu.address)
            tree.add(
                f"{folder}/unbindLock", rw_attribute(int(gpu.address in boot.unbind_locks), store)
            )


def _add_capabilities(tree: FileTree, boot: BootState) -> None:
    """Add the files in /proc that give the device numbers of NVIDIA's capabilities."""
    tree.add("/proc/driver/nvidia-caps/mig-minors", _mig_minors())
    for gpu in boot.driven_by("nvidia"):
        tree.folder(f"{caps.FOLDER}/gpu{gpu.minor}/mig")
    for path, minor in caps.present(boot).items():
        fields = {"Minor": minor, "Mode": caps.permissions(minor), "Modify": 1}
        tree.add(path, attribute("\n".join(f"DeviceFile{k}: {v}" for k, v in fields.items())))


@cache
def _mig_minors() -> File:
    return attribute("\n".join(f"{name} {minor}" for name, minor in caps.possible().items()))


def _add_installation(
    tree: FileTree, boot: BootState, flavour: Flavour, faults: ActiveFaults
) -> None:
    """Add the driver's libraries and programs."""
    root = boot.nvidia_root
    add_root(tree, root)
    layout = boot.spec.layout
    folder, programs = root + layout.libraries, root + layout.programs
    version = _UPGRADED_VERSION if faults[Fault.VERSION_MISMATCH] else boot.library_version
    for library in _LIBRARIES[flavour]:
        if library == "libcuda" and faults[Fault.LIBRARY_MISSING]:
            continue
        soname, versioned = f"{library}.so.1", f"{library}.so.{version}"
        tree.add(f"{folder}/{versioned}", program(soname))
        tree.add(f"{folder}/{soname}", Link(versioned))
        tree.add(f"{folder}/{library}.so", Link(soname))
        if layout.libraries_32_bit:  # No 64-bit process can load these.
            tree.add(f"{root}{layout.libraries_32_bit}/{versioned}", File(b"\x7fELF\x01"))
            tree.add(f"{root}{layout.libraries_32_bit}/{soname}", Link(versioned))
    if layout.in_linker_cache:
        _add_linker_cache(tree, layout)
    if layout.vulkan_icd:
        tree.add(root + layout.vulkan_icd, attribute(_VULKAN_ICD))
    tree.add(f"{programs}/nvidia-smi", program())
    if not root:  # A driver container tells the installer to leave it out.
        tree.add(f"{programs}/nvidia-modprobe", program())
    if flavour == "compute":
        tree.add(f"{programs}/nvidia-cuda-mps-control", program("nvidia-cuda-mps-control"))
        tree.add(f"{programs}/nvidia-cuda-mps-server", program())
    if flavour == "vgpu":
        tree.add(f"{root}/usr/lib/nvidia/sriov-manage", program())
    elif not root and layout.has_toolkit:
        # The hook is part of the container toolkit, which a driver container does not bring.
        commands = b"create-symlinks\0enable-cuda-compat\0update-ldcache\0"
        tree.add("/usr/bin/nvidia-cdi-hook", program("nvidia-cdi-hook", commands))


def _add_linker_cache(tree: FileTree, layout: driver_layouts.DriverLayout) -> None:
    tree.add("/etc/ld.so.conf.d/nvidia.conf", attribute(layout.libraries))
    sonames = (name for name in tree.names(layout.libraries) if name.endswith(".so.1"))
    content = ld_cache.content([f"{layout.libraries}/{soname}" for soname in sonames])
    tree.add(ld_cache.PATH, File(content))


def _information(gpu: Gpu, *, lost: bool) -> str:
    return "\n".join(
        (
            f"Model: \t\t {gpu.model.product}",
            f"IRQ:   \t\t {16 + gpu.index}",
            f"GPU UUID: \t {gpu.uuid}",
            f"Video BIOS: \t {'??.??.??.??.??' if lost else '96.00.74.00.01'}",
            "Bus Type: \t PCIe",
            "DMA Size: \t 47 bits",
            "DMA Mask: \t 0x7fffffffffff",
            f"Bus Location: \t {gpu.address}",
            f"Device Minor: \t {gpu.minor}",
            "GPU Excluded:\t No",
        )
    )
