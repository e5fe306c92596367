"""Asks NVML, inside a probe, what others have of a device's memory. CUDA would need a context."""

import contextlib
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import Any

from gpusteward.host.native import Native
from gpusteward.vendors.common import free_memory
from gpusteward.vendors.common.free_memory import MemoryUse

_INSUFFICIENT_SIZE = 7
_MEMORY_V2 = 2 << 24 | 40  # nvmlMemory_v2_t's version, and its size


def shortage(native: Native, uuid: str, *, host_is_short: bool) -> str:
    """Say why a GPU or a MIG device has no memory to spare; empty if it has, or NVML is silent.

    `host_is_short` is for a GPU that computes in the host's memory, of which NVML knows nothing.
    """
    with contextlib.suppress(OSError, AttributeError):  # no library, or one without a function
        nvml, device = native.load("libnvidia-ml.so.1"), c_void_p()
        if nvml.nvmlInit_v2():
            return ""
        try:
            if nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(device)):
                return ""
            if host_is_short and _has_processes(nvml, device):
                return "it is too busy for a kernel: its users may need the host's free memory"
            return free_memory.shortage(_memory(nvml, device))
        finally:
            nvml.nvmlShutdown()
    return ""


def _memory(nvml: Any, device: c_void_p) -> MemoryUse | None:
    """The call's first version counts what the driver reserves as used."""
    sizes = (c_uint64 * 5)(_MEMORY_V2)  # then total, reserved, free and used
    with contextlib.suppress(AttributeError):
        if not nvml.nvmlDeviceGetMemoryInfo_v2(device, sizes):
            return MemoryUse(used=sizes[4], free=sizes[3])
    if nvml.nvmlDeviceGetMemoryInfo(device, sizes):
        return None
    return MemoryUse(used=sizes[2], free=sizes[1])


def _has_processes(nvml: Any, device: c_void_p) -> bool:
    """Given room for no process, the call fails if there is any."""
    status = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, byref(c_uint()), None)
    return bool(status == _INSUFFICIENT_SIZE)
