"""The tasks that talk to amdgpu and KFD. The layouts are those of amdgpu_drm.h and kfd_ioctl.h."""

import contextlib
import ctypes
import errno
import time
from ctypes import c_uint32, c_uint64

import msgspec

from gpusteward.host import ioctl
from gpusteward.host.native import DeviceFile, Native
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, proven, refused, unchecked

KFD_NODE = "/dev/kfd"
_KFD_LOCK_TIMEOUT = 5.0
_LOCKED = (errno.EINVAL, errno.EAGAIN)  # the second on older kernels, such as Linux 6.1
_EHWPOISON = 133  # the errno module lacks it
_FATAL_ERROR = (
    "after an uncorrectable error on any GPU, amdgpu lets no process open one "
    "until it has reset that GPU or is reloaded"
)


class _Info(ctypes.Structure):
    _fields_ = (
        ("answer", c_uint64),
        ("size", c_uint32),
        ("query", c_uint32),
        ("subject", c_uint32 * 4),
    )


class _KfdVersion(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32))


AMDGPU_INFO = ioctl.number(ioctl.WRITE, "d", ioctl.DRM_COMMAND_BASE + 0x05, _Info)
KFD_GET_VERSION = ioctl.number(ioctl.READ, "K", 0x01, _KfdVersion)

_FIRMWARE_VERSION, _DEVICE_INFO = 0x0E, 0x16
_FIRMWARE_BLOCKS = {
    "VCE": 0x01,
    "UVD": 0x02,
    "MC": 0x03,
    "ME": 0x04,
    "PFP": 0x05,
    "CE": 0x06,
    "RLC": 0x07,
    "MEC": 0x08,
    "SMC": 0x0A,
    "SDMA0": 0x0B,
}


class DriverFacts(msgspec.Struct):
    family: int
    firmware: dict[str, tuple[int, int]]  # version and feature, by block


class AmdRequest(msgspec.Struct):
    render_node: str
    device_id: int | None


def _ask(device: DeviceFile, query: int, words: int, subject: int = 0) -> list[int]:
    answer = (c_uint32 * words)()
    size = ctypes.sizeof(answer)
    device.ioctl(AMDGPU_INFO, _Info(ctypes.addressof(answer), size, query, (subject, 0, 0, 0)))
    return list(answer)


def describe(native: Native, request: str) -> DriverFacts | None:
    with native.open(request) as device:
        if ioctl.drm_driver(device) != "amdgpu":
            return None
        facts = DriverFacts(family=_ask(device, _DEVICE_INFO, 5)[4], firmware={})
        for block, kind in _FIRMWARE_BLOCKS.items():
            with contextlib.suppress(OSError):
                version, feature = _ask(device, _FIRMWARE_VERSION, 2, kind)
                facts.firmware[block] = version, feature
    return facts


def _kfd_version(native: Native, path: str) -> _KfdVersion:
    """KFD takes no new process while any GPU is being repartitioned or reset, so wait a little."""
    version, give_up_at = _KfdVersion(), time.monotonic() + _KFD_LOCK_TIMEOUT
    while True:
        try:
            with native.open(path) as device:
                device.ioctl(KFD_GET_VERSION, version)
                return version
        except OSError as error:
            if error.errno not in _LOCKED or time.monotonic() >= give_up_at:
                raise
        time.sleep(0.1)


def probe(native: Native, request: AmdRequest) -> CheckResult:
    path = request.render_node
    try:
        with native.open(path) as device:
            if (name := ioctl.drm_driver(device)) != "amdgpu":
                return fault("driver", "WrongDevice", f"{path} belongs to {name}, not amdgpu")
            device_id = _ask(device, _DEVICE_INFO, 5)[0]
        if request.device_id not in (None, device_id):
            message = f"{path} is device {device_id:04x}, not {request.device_id:04x}"
            return fault("driver", "WrongDevice", message)
    except OSError as error:
        if error.errno == _EHWPOISON:  # the log and the RAS counters say whose error it is
            return unchecked("driver", reasons.KFD_LOCKED, f"{path} does not open: {_FATAL_ERROR}")
        return refused(path, error)
    return probe_kfd(native, KFD_NODE)


def probe_kfd(native: Native, request: str) -> CheckResult:
    """All GPUs share /dev/kfd, so nothing that is wrong with it is the fault of one of them."""
    try:
        version = _kfd_version(native, request)
    except PermissionError as error:
        return refused(request, error)
    except OSError as error:
        message = f"{request} does not answer: {error.strerror}"
        if error.errno not in _LOCKED:
            return unchecked("driver", reasons.NOT_READY, message)
        cause = "amdgpu locks it during any GPU's reset, and after an unbind until it is reloaded"
        return unchecked("driver", reasons.KFD_LOCKED, f"{message}; {cause}")
    spelt = f"KFD {version.major}.{version.minor}"
    if version.major != 1:
        message = f"{spelt} is not the version 1 that ROCm needs"
        return unchecked("driver", reasons.NOT_READY, message)
    return proven("driver", f"amdgpu and {spelt} answer")
