"""The tasks that query and probe amdgpu and KFD. Structures follow amdgpu_drm.h, kfd_ioctl.h."""

import contextlib
import ctypes
import errno
import time
from ctypes import c_uint32, c_uint64

import msgspec

from gpusteward.host import ioctl
from gpusteward.host.tasks import DeviceFile, Native
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, proven, refused, unchecked

KFD_NODE = "/dev/kfd"
_KFD_LOCK_TIMEOUT = 5.0
_LOCKED_ERRNOS = (errno.EINVAL, errno.EAGAIN)  # the second on older kernels, such as Linux 6.1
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


class ChipInfo(msgspec.Struct):
    """What only the render node reports about a GPU."""

    family: int
    firmware: dict[str, tuple[int, int]]  # version and feature, by block


class ProbeRequest(msgspec.Struct):
    """The device to probe. Snapshots store the fields' names."""

    render_node: str
    device_id: int | None  # the PCI id that it should report


def _query_info(device: DeviceFile, query: int, words: int, subject: int = 0) -> list[int]:
    """Make an AMDGPU_INFO query, and return the first 32-bit words of the answer."""
    answer = (c_uint32 * words)()
    size = ctypes.sizeof(answer)
    device.ioctl(AMDGPU_INFO, _Info(ctypes.addressof(answer), size, query, (subject, 0, 0, 0)))
    return list(answer)


def query_chip(native: Native, request: str) -> ChipInfo | None:
    """Return the family and firmware behind a render node; None if the node is not amdgpu's."""
    with native.open(request) as device:
        if ioctl.drm_driver(device) != "amdgpu":
            return None
        chip = ChipInfo(family=_query_info(device, _DEVICE_INFO, 5)[4], firmware={})
        for block, kind in _FIRMWARE_BLOCKS.items():
            with contextlib.suppress(OSError):
                version, feature = _query_info(device, _FIRMWARE_VERSION, 2, kind)
                chip.firmware[block] = version, feature
    return chip


def _kfd_version(native: Native, path: str) -> _KfdVersion:
    """Open /dev/kfd and return its version, retrying for a while if it is locked.

    KFD takes no new process while any GPU is being repartitioned or reset.
    """
    version, deadline = _KfdVersion(), time.monotonic() + _KFD_LOCK_TIMEOUT
    while True:
        try:
            with native.open(path) as device:
                device.ioctl(KFD_GET_VERSION, version)
                return version
        except OSError as error:
            if error.errno not in _LOCKED_ERRNOS or time.monotonic() >= deadline:
                raise
        time.sleep(0.1)


def probe(native: Native, request: ProbeRequest) -> CheckResult:
    """Check that a render node is the expected GPU on amdgpu, and that /dev/kfd answers."""
    path = request.render_node
    try:
        with native.open(path) as device:
            if (name := ioctl.drm_driver(device)) != "amdgpu":
                return fault("driver", "WrongDevice", f"{path} belongs to {name}, not amdgpu")
            device_id = _query_info(device, _DEVICE_INFO, 5)[0]
        if request.device_id not in (None, device_id):
            message = f"{path} is device {device_id:04x}, not {request.device_id:04x}"
            return fault("driver", "WrongDevice", message)
    except OSError as error:
        if error.errno == _EHWPOISON:  # the log and the RAS counters say whose error it is
            return unchecked("driver", reasons.KFD_LOCKED, f"{path} does not open: {_FATAL_ERROR}")
        return refused(path, error)
    return probe_kfd(native, KFD_NODE)


def probe_kfd(native: Native, request: str) -> CheckResult:
    """Check that /dev/kfd answers. All GPUs share it, so a failure is the fault of none."""
    try:
        version = _kfd_version(native, request)
    except PermissionError as error:
        return refused(request, error)
    except OSError as error:
        message = f"{request} does not answer: {error.strerror}"
        if error.errno not in _LOCKED_ERRNOS:
            return unchecked("driver", reasons.NOT_READY, message)
        cause = "amdgpu locks it during any GPU's reset, and after an unbind until it is reloaded"
        return unchecked("driver", reasons.KFD_LOCKED, f"{message}; {cause}")
    kfd_version = f"KFD {version.major}.{version.minor}"
    if version.major != 1:
        message = f"{kfd_version} is not the version 1 that ROCm needs"
        return unchecked("driver", reasons.NOT_READY, message)
    return proven("driver", f"amdgpu and {kfd_version} answer")
