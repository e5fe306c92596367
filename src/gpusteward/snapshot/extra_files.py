"""The files that are read beyond a survey's own, for whoever reads the snapshot later.

Each is named, since sysfs cannot be read blindly: `rom` and `resource0` touch the hardware, `vpd`
holds serial numbers and can hang, and reading debugfs's `amdgpu_gpu_recover` resets the GPU.
"""

import contextlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from gpusteward.host import pci, vfio
from gpusteward.snapshot.record import RecordingHost
from gpusteward.vendors.drivers import DRIVERS

_OF_THE_HOST = """
    /etc/os-release /proc/devices /proc/meminfo /proc/1/mountinfo /proc/sys/kernel/osrelease
    /proc/sys/kernel/random/boot_id /sys/class/dmi/id/sys_vendor /sys/class/dmi/id/product_name
    /sys/devices/system/node/online /sys/class/misc/vfio/dev /sys/class/misc/iommu/dev
    /sys/class/vfio/*/dev /sys/bus/mdev/devices/*/mdev_type/name
    /proc/driver/nvidia/version /proc/driver/nvidia/params /proc/driver/nvidia/gpus/*/information
    /sys/class/kfd/kfd/dev /sys/class/kfd/kfd/topology/nodes/*/properties
    /sys/class/kfd/kfd/topology/nodes/*/mem_banks/*/properties
    /run/gpusteward/*.json /run/gpusteward/stopped-services /run/gpusteward/mps/*.json
    /run/nvidia/*.pid /run/nvidia/validations/.driver-* /run/mellanox/drivers/.driver-ready
"""
_NODES = "nvidia* nvidia-caps/* dri/* dri/by-path/* kfd vfio/* vfio/devices/* iommu mei[0-9]*"
_MODULES = """nvidia* nouveau nova* gdrdrv amdgpu amdkcl gim i915 xe vfio* *_vfio_pci iommufd mdev
    mlx5_core ib_core"""
_OF_A_MODULE = "version srcversion initstate refcnt holders/*"
# The kernel answers these from memory.
_OF_A_FUNCTION = """vendor device class revision subsystem_vendor subsystem_device modalias
    numa_node boot_vga driver iommu_group power/runtime_status"""
_OF_A_GPU = """driver_override reset_method sriov_* virtfn* physfn drm/*/dev vfio-dev/*/dev
    iommu_group/type iommu_group/devices/* aer_dev_* mdev_supported_types/*/name
    enforce_isolation"""
# These ask the device or its driver, which would wake one that sleeps.
_OF_A_WAKING_GPU = """current_link_speed current_link_width max_link_speed max_link_width
    product_name serial_number unique_id vbios_version mem_info_vram_total mem_info_vram_used
    current_*_partition available_*_partition drm/*/lmem_total_bytes nvidia/current_vgpu_type"""
_NVSWITCH = 0x0680


def sweep(host: RecordingHost, driver_root: str) -> None:
    _read(host, "", _OF_THE_HOST)
    for root in ("", driver_root.rstrip("/")):
        _read(host, f"{root}/dev", _NODES)
    for module in _matches(host, "/sys/module", _MODULES.split()):
        _read(host, module, _OF_A_MODULE)
    for gpu in _gpus(host):
        around = vfio.iommu_topology(host, gpu)
        others = (each.address for each in (*around.companions, *around.neighbours))
        for address in {*gpu.route[1:], gpu.address, *others}:
            _read(host, f"{pci.DEVICES}/{address}", _OF_A_FUNCTION)
        _read(host, gpu.path, _OF_A_GPU)
        if gpu.reachable and not pci.is_asleep(host, gpu.path):
            _read(host, gpu.path, _OF_A_WAKING_GPU)


def _gpus(host: RecordingHost) -> Iterator[pci.Function]:
    """Yield every display and accelerator, their VFs, and the switches between them."""
    classes = {each for vendor in DRIVERS.values() for each in vendor.pci_classes}
    for address in host.names(pci.DEVICES):
        found = host.number(f"{pci.DEVICES}/{address}/class", 16)
        if found is None or found >> 8 in (*classes, _NVSWITCH):
            yield pci.read_function(host, address)


def _read(host: RecordingHost, folder: str, patterns: str) -> None:
    """Read the files among the matches, and only look at the rest."""
    for path in _matches(host, folder, patterns.split()):
        with contextlib.suppress(OSError):
            host.read_bytes(path)


def _matches(host: RecordingHost, folder: str, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        paths = [folder]
        for part in pattern.strip("/").split("/"):
            paths = [f"{path}/{name}" for path in paths for name in _names(host, path, part)]
        yield from paths


def _names(host: RecordingHost, folder: str, pattern: str) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    real_path = host.locate(folder)  # The live host is asked, so that the other names go unnoted.
    names = host.live.names(real_path) if real_path else []
    return [name for name in names if fnmatchcase(name, pattern)]
