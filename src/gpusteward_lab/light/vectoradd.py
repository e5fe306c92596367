"""The lab's workload in process. It mirrors hardware/shims/vectoradd.c, output included."""

import ctypes
import uuid
from ctypes import addressof, byref, c_char_p, c_float, c_int, c_size_t, c_uint32, c_uint64
from typing import Any

from gpusteward.host.tasks import Native, View
from gpusteward_lab.hardware.shims import VECTORADD_PTX

_COUNT, _BLOCK = 500, 128


class _TestFailedError(Exception):
    pass


class _Words(ctypes.Structure):
    """An ioctl's argument, written as 64-bit words."""

    _fields_ = (("words", c_uint64 * 8),)


def vectoradd(native: Native, view: View) -> tuple[int, str]:
    """Test every GPU in the view. Return the exit code and the output."""
    lines: list[str] = []
    try:
        if any(path.startswith("/dev/nvidia") for path in view.nodes):
            _test_nvidia(_Cuda(native.load("libcuda.so.1")), lines, view.env.get("RESERVE_MIB"))
        for path in sorted(view.nodes):
            if path.startswith("/dev/dri/renderD"):
                lines += _test_render_node(native, path)
        if not lines:
            raise _TestFailedError("no GPU is visible")
    except (_TestFailedError, OSError) as error:
        return 1, "\n".join([*lines, f"Test FAILED: {error}\n"])
    return 0, "\n".join([*lines, "Test PASSED\n"])


class _Cuda:
    """Calls functions of libcuda by name, and raises if one fails."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __call__(self, symbol: str, *arguments: object) -> None:
        if status := self._function(symbol)(*arguments):
            name = c_char_p()
            self._function("cuGetErrorName")(status, byref(name))
            raise _TestFailedError(
                f"{symbol}: {(name.value or b'unknown error').decode()} ({status})"
            )

    def _function(self, symbol: str) -> Any:
        # A copy, since the agent shares the library and may have declared argument types on it.
        return ctypes.cast(getattr(self._library, symbol), ctypes.CFUNCTYPE(c_int))


def _test_nvidia(cu: _Cuda, lines: list[str], reserve: str | None) -> None:
    """Add vectors on every CUDA device, and describe each device in `lines`."""
    count, device = c_int(), c_int()
    name, identity = ctypes.create_string_buffer(96), ctypes.create_string_buffer(16)
    cu("cuInit", 0)
    cu("cuDeviceGetCount", byref(count))
    for ordinal in range(count.value):
        cu("cuDeviceGet", byref(device), ordinal)
        cu("cuDeviceGetName", name, len(name), device)
        cu("cuDeviceGetUuid_v2", identity, device)
        kind = "MIG" if b" MIG " in name.value else "GPU"
        lines.append(
            f"GPU {ordinal}: {name.value.decode()} (UUID: {kind}-{uuid.UUID(bytes=identity.raw)})"
        )
        _add_vectors(cu, device, reserve)


def _add_vectors(cu: _Cuda, device: c_int, reserve: str | None) -> None:
    vectors = [(c_float * _COUNT)(*(n * step for n in range(_COUNT))) for step in (1, 0.5, 0)]
    size = c_size_t(ctypes.sizeof(vectors[0]))
    context, module, kernel = c_uint64(), c_uint64(), c_uint64()
    buffers, count = [c_uint64() for _ in vectors], c_uint32(_COUNT)
    cu("cuCtxCreate_v2", byref(context), 0, device)
    if reserve:
        cu("cuMemAlloc_v2", byref(c_uint64()), c_size_t(int(reserve) << 20))
    cu("cuModuleLoadData", byref(module), VECTORADD_PTX.read_bytes())
    cu("cuModuleGetFunction", byref(kernel), module, b"vectoradd")
    for buffer, vector in zip(buffers, vectors, strict=True):
        cu("cuMemAlloc_v2", byref(buffer), size)
        cu("cuMemcpyHtoD_v2", buffer, vector, size)
    parameters = (c_uint64 * 4)(*map(addressof, buffers), addressof(count))
    cu(
        "cuLaunchKernel",
        kernel,
        -(-_COUNT // _BLOCK),
        1,
        1,
        _BLOCK,
        1,
        1,
        0,
        None,
        parameters,
        None,
    )
    cu("cuCtxSynchronize")
    cu("cuMemcpyDtoH_v2", vectors[2], buffers[2], size)
    for n, value in enumerate(vectors[2]):
        if value != n * 1.5:
            raise _TestFailedError(f"element {n} is {value:g}, not {n * 1.5:g}")
    cu("cuCtxDestroy_v2", context)


def _test_render_node(native: Native, path: str) -> list[str]:
    """Query a render node for its driver and device ID, and return the line of output."""
    name, result = ctypes.create_string_buffer(32), (c_uint32 * 16)()
    _ioctl(native, path, 0xC0406400, 0, 0, len(name) - 1, addressof(name))
    match driver := name.value.decode():
        case "amdgpu":
            _ioctl(native, path, 0x40206445, addressof(result), 0x16 << 32 | ctypes.sizeof(result))
            _ioctl(native, "/dev/kfd", 0x80084B01)
            device_id = result[0]
        case "i915":
            _ioctl(native, path, 0xC0106446, 4, addressof(result))
            device_id = result[0]
        case "xe":
            sized_query = _ioctl(native, path, 0xC0286440, 0, 2)[1]
            _ioctl(native, path, 0xC0286440, 0, sized_query, addressof(result))
            device_id = result[2] & 0xFFFF
        case _:
            return []
    return [f"{path}: {driver} device {device_id:04x} answers its ioctls; no kernel was run"]


def _ioctl(native: Native, path: str, request: int, *words: int) -> list[int]:
    """Send an ioctl whose argument is these words, and return the words afterwards."""
    argument = _Words(words)
    with native.open(path) as node:
        try:
            node.ioctl(request, argument)
        except OSError as error:
            raise _TestFailedError(f"{path}: ioctl {request:#x}: {error.strerror}") from error
    return list(argument.words)
