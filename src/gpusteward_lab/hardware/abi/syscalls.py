"""The kernel's side of `open` and `ioctl` on simulated character devices."""

import errno
import struct
from collections.abc import Callable

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.device_numbers import (
    IOMMUFD_MINOR,
    MODESET_MINOR,
    NVIDIACTL_MINOR,
    VFIO_MINOR,
    DeviceNumber,
)
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import caps, kfd, vfio
from gpusteward_lab.hardware.kernel.telemetry import Sensors, read_sensors
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.models import MIB, AmdModel
from gpusteward_lab.hardware.state import BootState, Gpu, OpenFile

_DRM_IOCTL_VERSION = 0xC0406400
_AMDKFD_IOC_GET_VERSION = 0x80084B01
_KFD_VERSION = (1, 16)
# By driver: major, minor, patch level, name and description.
_DRM_VERSIONS = {
    "amdgpu": (3, 59, 0, "amdgpu", "AMD GPU"),
    "i915": (1, 6, 0, "i915", "Intel Graphics"),
    "xe": (1, 1, 0, "xe", "Intel Xe Graphics"),
    "nvidia": (0, 0, 0, "nvidia-drm", "NVIDIA DRM driver"),
    "ast": (0, 1, 0, "ast", "AST"),
}
_AMDGPU_INFO_FW_VERSION, _AMDGPU_INFO_DEV_INFO = 0x0E, 0x16
_AMDGPU_DEVICE_INFO_SIZE = 368
_AMDGPU_FIRMWARE = {
    **dict(enumerate(("vce", "uvd", "mc", "me", "pfp", "ce", "rlc", "mec"), start=1)),
    0x0A: "smc",
    0x0B: "sdma",
}
_I915_PARAM_CHIPSET_ID, _I915_PARAM_REVISION = 4, 32
_I915_GEM_THROTTLE, _I915_QUERY = 0x6458, 0xC0106479
_I915_QUERY_ENGINE_INFO, _I915_QUERY_MEMORY_REGIONS = 2, 4
_XE_QUERY_MEM_REGIONS, _XE_QUERY_CONFIG = 1, 2
_XE_OWN_MEMORY = 32 * MIB
_VFIO_GET_API_VERSION, _VFIO_CHECK_EXTENSION, _VFIO_GROUP_GET_STATUS = 0x3B64, 0x3B65, 0x3B67
_VFIO_TYPE1_IOMMUS = (1, 3)


def open_file(machine: Machine, file: OpenFile) -> None:
    """Open a device, which is then in use until the machine closes `file`. Raises OSError."""
    with machine.lock:
        gpu = device_behind(machine, file.number)
        kfd.check_open(machine.boot, file.number, gpu)
        machine.open(file)
        if gpu and machine.has(Fault.ASLEEP, gpu):
            machine.fault(Fault.ASLEEP, gpu.index, clear=True)


def device_behind(machine: Machine, number: DeviceNumber) -> Gpu | None:
    """Return the GPU behind a device, or None for one that has none. Raises OSError."""
    with machine.lock:
        gpu = _find_gpu(machine.boot, number)
    if gpu and machine.has(Fault.OFF_BUS, gpu):
        raise os_error(errno.ENODEV if number.major == machine.boot.majors.drm else errno.EIO)
    return gpu


def ioctl(
    machine: Machine, caller: Caller, number: DeviceNumber, request: int, argument: int
) -> int:
    """Answer an ioctl whose argument lies at address `argument`. Raises OSError."""
    majors = machine.boot.majors
    gpu = device_behind(machine, number)
    if number.major in (majors.misc, majors.vfio_group, majors.vfio_device):
        return _vfio_ioctl(machine, caller, number, request, argument)
    if gpu:
        machine.block_while(Fault.HANG, gpu, caller.alive)
    if number.major == majors.kfd and request == _AMDKFD_IOC_GET_VERSION:
        caller.pack("II", argument, *_KFD_VERSION)
    elif number.major != majors.drm or request >> 8 & 0xFF != ord("d"):
        raise os_error(errno.ENOTTY)
    elif gpu and gpu.model.driver == "xe" and machine.has(Fault.WEDGED, gpu):
        raise os_error(errno.ECANCELED)
    elif request == _DRM_IOCTL_VERSION:
        _drm_version(caller, gpu.model.driver if gpu else "ast", argument)
    elif gpu and (gpu.model.driver, request) == ("i915", _I915_GEM_THROTTLE):
        if machine.has(Fault.WEDGED, gpu) or machine.has(Fault.FIRMWARE_MISSING, gpu):
            raise os_error(errno.EIO)
    elif gpu and (gpu.model.driver, request) == ("i915", _I915_QUERY):
        _i915_query(caller, gpu, argument, started=not machine.has(Fault.FIRMWARE_MISSING, gpu))
    elif gpu and (answer := _DRIVER_IOCTLS.get((gpu.model.driver, request))):
        # Where the host can run a kernel, that is where this fault shows.
        if machine.has(Fault.COMPUTE_BROKEN, gpu) and not machine.spec.runtime:
            raise os_error(errno.EIO)
        answer(caller, gpu, argument, read_sensors(machine.boot, gpu))
    else:
        raise os_error(errno.EINVAL)
    return 0


def _find_gpu(boot: BootState, number: DeviceNumber) -> Gpu | None:
    """Return the GPU behind a device, or None. Raises OSError if there is no such device."""
    majors, (major, minor) = boot.majors, number
    gpus = [gpu for gpu in boot.gpu_functions.values() if gpu.address not in boot.unbinding]
    if major == majors.drm:
        for gpu in gpus:
            for device in gpu.drm:
                if minor in (device.card, device.render):
                    if not device.active:
                        raise os_error(errno.ENOENT)
                    return gpu
        exists = minor == 0 and boot.console is not None
    elif major == majors.kfd and "amdgpu" in boot.modules:
        exists = minor == 0
    elif major == majors.uvm and "nvidia_uvm" in boot.modules:
        exists = minor in (0, 1)
    elif major == majors.nvidia and "nvidia" in boot.modules:
        for gpu in gpus:
            if gpu.minor == minor:
                return gpu
        modeset = minor == MODESET_MINOR and "nvidia_modeset" in boot.modules
        exists = minor == NVIDIACTL_MINOR or modeset
    elif major == majors.mei:
        exists = minor in boot.mei
    elif major == majors.caps and "nvidia" in boot.modules:
        exists = minor < caps.MINORS
    elif major == majors.misc:
        exists = {VFIO_MINOR: "vfio", IOMMUFD_MINOR: "iommufd"}.get(minor) in boot.modules
    elif major in (majors.vfio_group, majors.vfio_device):
        minors = vfio.groups(boot) if major == majors.vfio_group else boot.vfio_devices.values()
        exists = minor in minors
    else:
        raise os_error(errno.ENXIO)
    if not exists:
        raise os_error(errno.ENODEV)
    return None


def _vfio_ioctl(
    machine: Machine, caller: Caller, number: DeviceNumber, request: int, argument: int
) -> int:
    majors = machine.boot.majors
    if number == (majors.misc, VFIO_MINOR):
        if request == _VFIO_GET_API_VERSION:
            return 0
        if request == _VFIO_CHECK_EXTENSION:
            return int(argument in _VFIO_TYPE1_IOMMUS)
    elif number.major == majors.vfio_group and request == _VFIO_GROUP_GET_STATUS:
        if caller.unpack("I", argument)[0] >= 8:
            with machine.lock:
                viable = vfio.viable(machine.boot, number.minor)
            caller.pack("I", argument + 4, int(viable))
            return 0
    elif number.major != majors.vfio_device:  # which refuses all until it is bound to an iommufd
        raise os_error(errno.ENOTTY)
    raise os_error(errno.EINVAL)


def _drm_version(caller: Caller, driver: str, argument: int) -> None:
    *numbers, name, description = _DRM_VERSIONS[driver]
    caller.pack("3i", argument, *numbers)
    for offset, text in ((16, name), (32, "0"), (48, description)):
        capacity, buffer = caller.unpack("QQ", argument + offset)
        # The length is the true one, however little fitted, and no terminator is written.
        caller.pack("Q", argument + offset, len(text))
        if buffer:
            caller.write(buffer, str(text).encode()[:capacity])


def _amdgpu_info(caller: Caller, gpu: Gpu, argument: int, sensors: Sensors) -> None:
    model = gpu.model
    assert isinstance(model, AmdModel)
    result, capacity, query, firmware_type, instance = caller.unpack("QIIII", argument)
    if not result or not capacity:
        raise os_error(errno.EINVAL)
    if query == _AMDGPU_INFO_DEV_INFO:
        head = struct.pack("<5I", model.device_id, 0, 0, model.revision, model.family)
        answer = head.ljust(48, b"\0") + struct.pack("<I", model.compute_units)
        answer = answer.ljust(_AMDGPU_DEVICE_INFO_SIZE, b"\0")
    elif query == _AMDGPU_INFO_FW_VERSION and firmware_type in _AMDGPU_FIRMWARE and not instance:
        answer = struct.pack("<II", model.firmware[_AMDGPU_FIRMWARE[firmware_type]], 0)
    else:
        raise os_error(errno.EINVAL)
    caller.write(result, answer[:capacity])


def _i915_getparam(caller: Caller, gpu: Gpu, argument: int, sensors: Sensors) -> None:
    parameter, result = caller.unpack("i4xQ", argument)
    values = {_I915_PARAM_CHIPSET_ID: gpu.model.device_id, _I915_PARAM_REVISION: gpu.model.revision}
    if parameter not in values:
        raise os_error(errno.EINVAL)
    caller.pack("i", result, values[parameter])


def _i915_query(caller: Caller, gpu: Gpu, argument: int, *, started: bool) -> None:
    """Answer DRM_IOCTL_I915_QUERY.

    Each item has its own result, in its length. A GPU that did not start has no engines.
    """
    count, flags, items = caller.unpack("IIQ", argument)
    if flags:
        raise os_error(errno.EINVAL)
    vram = gpu.model.memory_mib * MIB
    regions = [(0, 64 << 30), *([(1, vram)] if vram else [])]  # the class and the size
    entries = {
        _I915_QUERY_ENGINE_INFO: [struct.pack("<H54x", kind) for kind in range(4 * started)],
        # Without CAP_PERFMON, all of a region shows as unallocated.
        _I915_QUERY_MEMORY_REGIONS: [
            struct.pack("<H6xQQ64x", kind, size, size) for kind, size in regions
        ],
    }
    for item in range(items, items + 24 * count, 24):
        query, capacity, item_flags, result = caller.unpack("QiIQ", item)
        answer = struct.pack("<I12x", len(entries.get(query, ()))) + b"".join(
            entries.get(query, ())
        )
        length = len(answer)
        if query not in entries or item_flags or (capacity and capacity < length):
            length = -errno.EINVAL
        elif capacity:
            caller.write(result, answer)
        caller.pack("i", item + 8, length)


def _xe_device_query(caller: Caller, gpu: Gpu, argument: int, sensors: Sensors) -> None:
    extensions, query, size, result, *reserved = caller.unpack("QIIQ2Q", argument)
    if extensions or any(reserved):
        raise os_error(errno.EINVAL)
    vram = gpu.model.memory_mib * MIB
    if query == _XE_QUERY_MEM_REGIONS:
        used = max(sensors.memory_used(vram), _XE_OWN_MEMORY)
        # Each region: class, instance, page size, total, used and visible to the CPU.
        regions = [(0, 0, 4096, 64 << 30, 0, 0), (1, 1, 65536, vram, used, vram)]
        answer = struct.pack("<I4x", len(regions))
        answer += b"".join(struct.pack("<HHIQQQ56x", *region) for region in regions)
    elif query == _XE_QUERY_CONFIG:
        # The id, "has VRAM", alignment, address bits and the highest queue priority.
        values = (gpu.model.revision << 16 | gpu.model.device_id, 1, 65536, 48, 1)
        answer = struct.pack("<I4x5Q", len(values), *values)
    else:
        raise os_error(errno.EINVAL)
    if size == 0:
        caller.pack("I", argument + 12, len(answer))
    elif size == len(answer):
        caller.write(result, answer)
    else:
        raise os_error(errno.EINVAL)


_DRIVER_IOCTLS: dict[tuple[str, int], Callable[[Caller, Gpu, int, Sensors], None]] = {
    ("amdgpu", 0x40206445): _amdgpu_info,
    ("i915", 0xC0106446): _i915_getparam,
    ("xe", 0xC0286440): _xe_device_query,
}
