"""The tasks that query and probe i915 and xe. Structures follow i915_drm.h and xe_drm.h."""

import ctypes
import errno
import os
import struct
from ctypes import c_int, c_int32, c_uint32, c_uint64, c_void_p

import msgspec

from gpusteward.host import ioctl
from gpusteward.host.tasks import DeviceFile, Native
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, proven, refused, unchecked


class _GetParam(ctypes.Structure):
    _fields_ = (("parameter", c_int), ("value", c_void_p))


class _I915Query(ctypes.Structure):
    _fields_ = (("count", c_uint32), ("flags", c_uint32), ("items", c_uint64))


class _I915QueryItem(ctypes.Structure):
    _fields_ = (("query", c_uint64), ("size", c_int32), ("flags", c_uint32), ("data", c_uint64))


class _XeQuery(ctypes.Structure):
    _fields_ = (
        ("extensions", c_uint64),
        ("query", c_uint32),
        ("size", c_uint32),
        ("data", c_uint64),
        ("reserved", c_uint64 * 2),
    )


_READ_WRITE = ioctl.READ | ioctl.WRITE
I915_GETPARAM = ioctl.number(_READ_WRITE, "d", ioctl.DRM_COMMAND_BASE + 0x06, _GetParam)
I915_THROTTLE = ord("d") << 8 | ioctl.DRM_COMMAND_BASE + 0x18  # it has no argument
I915_QUERY = ioctl.number(_READ_WRITE, "d", ioctl.DRM_COMMAND_BASE + 0x39, _I915Query)
XE_DEVICE_QUERY = ioctl.number(_READ_WRITE, "d", ioctl.DRM_COMMAND_BASE + 0x00, _XeQuery)

_I915_CHIPSET_ID = 4
_XE_MEMORY_REGIONS, _XE_CONFIG = 1, 2
_I915_ENGINES, _I915_MEMORY_REGIONS = 2, 4
# Both drivers give a class and a total size. Then xe gives what is used, and i915 what is free.
_REGION = struct.Struct("=H6xQQ64x")
_VRAM = 1

_NEVER_STARTED = unchecked(
    "driver",
    reasons.START_FAILED,
    "i915 could not start it, most often because the host lacks its GuC firmware; the kernel's "
    "log names the file; install the firmware, and reboot or load i915 again",
)


class ProbeRequest(msgspec.Struct):
    """The render node to probe, and what should be behind it. Snapshots store the names."""

    node: str
    driver: str
    device_id: int | None


def _xe_query(device: DeviceFile, query: int) -> bytes:
    """Make a query, and return the answer's entries, which follow a count and its padding."""
    request = _XeQuery(query=query)
    device.ioctl(XE_DEVICE_QUERY, request)  # with no size, the driver gives the one it needs
    answer = ctypes.create_string_buffer(request.size)
    request.data = ctypes.addressof(answer)
    device.ioctl(XE_DEVICE_QUERY, request)
    return answer.raw[8:]


def _xe_vram(device: DeviceFile, *, used: bool = False) -> int:
    """Return the bytes of VRAM, or with `used` of the VRAM in use."""
    regions = _REGION.iter_unpack(_xe_query(device, _XE_MEMORY_REGIONS))
    return sum(taken if used else size for kind, size, taken in regions if kind == _VRAM)


def _i915_query(device: DeviceFile, query: int) -> bytes:
    """Make a query, and return the answer's entries, which follow a count and its padding."""
    item = _I915QueryItem(query=query)
    request = _I915Query(1, 0, ctypes.addressof(item))
    device.ioctl(I915_QUERY, request)  # with no size, the driver gives the one it needs
    answer = ctypes.create_string_buffer(max(item.size, 0))
    if item.size > 0:
        item.data = ctypes.addressof(answer)
        device.ioctl(I915_QUERY, request)
    if item.size < 0:  # the ioctl succeeds, and the item has the error
        raise OSError(-item.size, os.strerror(-item.size))
    return answer.raw[16:]


def _device_id(device: DeviceFile, driver: str) -> int:
    if driver == "xe":
        _xe_vram(device)  # reaches the memory manager, where the id alone would not
        return int(struct.unpack_from("=Q", _xe_query(device, _XE_CONFIG))[0]) & 0xFFFF
    value = c_int()
    device.ioctl(I915_GETPARAM, _GetParam(_I915_CHIPSET_ID, ctypes.addressof(value)))
    return value.value


def _i915_is_wedged(device: DeviceFile) -> bool:
    """Whether i915 has given up on a GPU, for which it goes on answering queries.

    The throttle call waits for a reset, and then for this process's jobs, of which there are none.
    """
    try:
        device.ioctl(I915_THROTTLE, _GetParam())
    except OSError as error:
        return error.errno == errno.EIO
    return False


def _i915_never_started(device: DeviceFile) -> bool:
    """Whether a wedged GPU is one that i915 could not start. Only such a GPU has no engines."""
    try:
        return not _i915_query(device, _I915_ENGINES)
    except OSError:
        return False


def vram_size(native: Native, request: str) -> int:
    """Return the bytes of VRAM behind a render node."""
    with native.open(request) as device:
        if (driver := ioctl.drm_driver(device)) != "i915":
            return _xe_vram(device) if driver == "xe" else 0
        regions = _REGION.iter_unpack(_i915_query(device, _I915_MEMORY_REGIONS))
        return sum(size for kind, size, _ in regions if kind == _VRAM)


def xe_vram_used(native: Native, request: str) -> int:
    """Return the bytes of VRAM in use behind a render node of xe."""
    with native.open(request) as device:
        return _xe_vram(device, used=True)


def probe(native: Native, request: ProbeRequest) -> CheckResult:
    """Check that a render node is the expected GPU on the expected driver, and is not wedged."""
    path = request.node
    wedged = fault("driver", reasons.WEDGED, f"{request.driver} has declared it wedged")
    try:
        with native.open(path) as device:
            if (name := ioctl.drm_driver(device)) != request.driver:
                message = f"{path} belongs to {name}, not {request.driver}"
                return fault("driver", "WrongDevice", message)
            device_id = _device_id(device, name)
            if name == "i915" and _i915_is_wedged(device):
                return _NEVER_STARTED if _i915_never_started(device) else wedged
    except OSError as error:
        # xe refuses every ioctl in this way, even the one for its name.
        return wedged if error.errno == errno.ECANCELED else refused(path, error)
    if request.device_id not in (None, device_id):
        message = f"{path} is device {device_id:04x}, not {request.device_id:04x}"
        return fault("driver", "WrongDevice", message)
    return proven("driver", f"{name} answers for device {device_id:04x}")
