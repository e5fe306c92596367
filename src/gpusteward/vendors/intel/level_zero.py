"""The task that runs a compute kernel with the host's Level Zero. Calls follow ze_api.h."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint32, c_void_p
from typing import Any

from gpusteward.host.base import Host
from gpusteward.host.tasks import Native
from gpusteward.vendors.check_result import CheckResult, busy, fault, proven
from gpusteward.vendors.common import compute
from gpusteward.vendors.common.compute import BUFFER_SIZE, ComputeRequest, unusable

LOADER = "libze_loader.so.1"

_GPU_ONLY, _COMPUTE, _SYNCHRONOUS = 1, 1, 1
_QUEUE_GROUP, _CONTEXT, _QUEUE, _DEVICE_MEMORY = 0x06, 0x0D, 0x0E, 0x15  # types of structures
_DEVICE_LOST = {0x7000_0001, 0x7000_0006}  # DEVICE_LOST, DEVICE_REQUIRES_RESET
_OUT_OF_MEMORY = {0x7000_0002, 0x7000_0003}
_UNKNOWN_ERROR = 0x7FFF_FFFE  # what a submission that the kernel refuses gives


def find_libraries(host: Host) -> dict[str, str]:
    """Return the libraries by SONAME; none unless the host has the loader and a GPU driver."""
    # The loader opens the drivers by itself, and they open the rest.
    stems = ("ze_loader", r"ze_intel_gpu\w*", "igdgmm", "igc", "igdfcl")
    libraries = compute.find_libraries(host, compute.LIBRARY_FOLDERS, *stems)
    return (
        libraries if LOADER in libraries and any("intel_gpu" in name for name in libraries) else {}
    )


class _Descriptor(ctypes.Structure):
    """Any of the descriptors used here: two common fields, and at most five of 32 bits."""

    _fields_ = (("type", c_uint32), ("next", c_void_p), ("fields", c_uint32 * 5))


class _QueueGroup(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("next", c_void_p),
        ("flags", c_uint32),
        ("longest_pattern", c_size_t),
        ("queues", c_uint32),
    )


class _ZeError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gave error {code:#x}")
        self.code = code


class _Ze:
    """The loader. Calling this object calls one of its functions, and raises on an error."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __call__(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise _ZeError(function, code)

    def count(self, function: str, *owner: c_void_p) -> c_uint32:
        count = c_uint32()
        self(function, *owner, byref(count), None)
        return count

    def handles(self, function: str, *owner: c_void_p) -> list[c_void_p]:
        count = self.count(function, *owner)
        handles = (c_void_p * count.value)()
        self(function, *owner, byref(count), handles)
        return [c_void_p(handle) for handle in handles]

    def create(self, function: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self(function, *arguments, byref(handle))
        return handle


class _Tile:
    """A device, and a `compute.Buffer` on it. Each command has ended when its call returns."""

    def __init__(self, ze: _Ze, driver: c_void_p, device: c_void_p, group: int) -> None:
        self._ze, self._device, self._memory = ze, device, c_void_p()
        self._context = ze.create("zeContextCreate", driver, byref(_Descriptor(_CONTEXT)))
        queue = byref(_Descriptor(_QUEUE, None, (group, 0, 0, _SYNCHRONOUS)))
        self._list = ze.create("zeCommandListCreateImmediate", self._context, device, queue)

    def upload(self, content: bytes) -> None:
        kind, size, alignment = (
            byref(_Descriptor(_DEVICE_MEMORY)),
            c_size_t(BUFFER_SIZE),
            c_size_t(64),
        )
        self._memory = self._ze.create(
            "zeMemAllocDevice", self._context, kind, size, alignment, self._device
        )
        self._run("Copy", self._memory, content, size)

    def fill(self, offset: int, size: int, word: bytes) -> None:
        target = c_void_p((self._memory.value or 0) + offset)
        self._run("Fill", target, word, c_size_t(len(word)), c_size_t(size))

    def download(self) -> bytes:
        content = ctypes.create_string_buffer(BUFFER_SIZE)
        self._run("Copy", content, self._memory, c_size_t(BUFFER_SIZE))
        return content.raw

    def _run(self, command: str, *arguments: object) -> None:
        self._ze(f"zeCommandListAppendMemory{command}", self._list, *arguments, None, 0, None)


def _compute_groups(ze: _Ze, device: c_void_p) -> list[int]:
    """Return the ordinals of the compute queue groups. On others, the copy engine would fill."""
    function = "zeDeviceGetCommandQueueGroupProperties"
    count = ze.count(function, device)
    groups = (_QueueGroup * count.value)(*[_QueueGroup(_QUEUE_GROUP)] * count.value)
    ze(function, device, byref(count), groups)
    return [ordinal for ordinal, group in enumerate(groups) if group.flags & _COMPUTE]


def _tiles(ze: _Ze) -> Sequence[_Tile]:
    ze("zeInit", _GPU_ONLY)
    return [
        _Tile(ze, driver, device, group)
        for driver in ze.handles("zeDriverGet")
        for device in ze.handles("zeDeviceGet", driver)
        for group in _compute_groups(ze, device)[:1]
    ]


def probe(native: Native, request: ComputeRequest) -> CheckResult:
    """Run the fill test on the one card of the task's view. Each of its tiles may be a device."""
    if not native.isolated:
        return unusable("the probe cannot hide the other GPUs from Level Zero")
    tiles: Sequence[_Tile] = ()
    try:
        if not (tiles := _tiles(_Ze(native.load(request.soname)))):
            return unusable("the host's Level Zero does not know it")
        if request.only_start:
            return proven("driver", "Level Zero starts")
        return compute.run_fill_test("Level Zero", tiles)
    except OSError as error:
        return unusable(f"the host's Level Zero cannot use it: {error}")
    except _ZeError as error:
        if error.code in _OUT_OF_MEMORY:
            return busy(f"it is too busy for a kernel: {error}")
        if error.code in _DEVICE_LOST or (tiles and error.code == _UNKNOWN_ERROR):
            return fault("compute", "ComputeFailed", str(error))
        return unusable(f"the host's Level Zero cannot use it: {error}")
