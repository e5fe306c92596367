"""The task that runs a compute kernel with the host's HIP. Calls follow hip_runtime_api.h."""

import ctypes
import re
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from gpusteward.host.base import Host
from gpusteward.host.tasks import Native
from gpusteward.vendors.check_result import CheckResult, busy, fault, proven
from gpusteward.vendors.common import compute
from gpusteward.vendors.common.compute import BUFFER_SIZE, ComputeRequest, unusable

_OUT_OF_MEMORY = 2
# The runtime has no usable code for this GPU, or is not allowed to run it.
_RUNTIME_ERRORS = {98, 200, 209, 303, 304, 801}


def find_libraries(host: Host) -> dict[str, str]:
    """Return the libraries of one ROCm by SONAME, HIP's first; none if the host has no HIP."""
    releases = [name for name in host.names("/opt") if name.startswith("rocm-")]
    releases.sort(key=lambda name: [int(part) for part in re.findall(r"\d+", name)], reverse=True)
    for folder in (*(f"/opt/{name}/lib" for name in ("rocm", *releases)), *compute.LIBRARY_FOLDERS):
        if hip := compute.find_libraries(host, [folder], "amdhip64"):
            # HIP loads the code object manager by itself, to make its own kernels.
            return dict([max(hip.items())]) | compute.find_libraries(host, [folder], "amd_comgr")
    return {}


class _HipError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gave error {code}")
        self.code = code


class _Hip:
    """The HIP runtime on the only device in view. It is a `compute.Buffer` on that device."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._memory = c_void_p()

    def count_devices(self) -> int:
        count = c_int()
        self._call("hipInit", 0)
        self._call("hipGetDeviceCount", byref(count))
        return count.value

    def start(self) -> None:
        """Create a stream. HIP then builds its kernels, which fails for a GPU that is too new."""
        self._call("hipStreamCreate", byref(c_void_p()))

    def upload(self, content: bytes) -> None:
        self._call("hipMalloc", byref(self._memory), c_size_t(BUFFER_SIZE))
        self._call("hipMemcpyHtoD", self._memory, content, c_size_t(BUFFER_SIZE))

    def fill(self, offset: int, size: int, word: bytes) -> None:
        target = c_void_p((self._memory.value or 0) + offset)
        self._call("hipMemsetD32", target, c_int.from_buffer_copy(word), c_size_t(size // 4))

    def download(self) -> bytes:
        content = ctypes.create_string_buffer(BUFFER_SIZE)
        self._call("hipDeviceSynchronize")
        self._call("hipMemcpyDtoH", content, self._memory, c_size_t(BUFFER_SIZE))
        return content.raw

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise _HipError(function, code)


def probe(native: Native, request: ComputeRequest) -> CheckResult:
    """Run the fill test on the one device of the task's view.

    ROCm takes the partitions whose render nodes it can open, so the view chooses the device.
    """
    try:
        hip = _Hip(native.load(request.soname))
        if (count := hip.count_devices()) != 1:
            return unusable(f"HIP sees {count} devices, and not just this one")
        hip.start()
    except (OSError, _HipError) as error:
        return unusable(f"the host's HIP cannot use it: {error}")
    if request.only_start:
        return proven("driver", "HIP starts")
    try:
        return compute.run_fill_test("HIP", [hip])
    except _HipError as error:
        if error.code == _OUT_OF_MEMORY:
            return busy(f"it is too busy for a kernel: {error}")
        if error.code in _RUNTIME_ERRORS:
            return unusable(f"the host's HIP cannot use it: {error}")
        return fault("compute", "ComputeFailed", str(error))
