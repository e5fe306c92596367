"""The task that probes a GPU: it makes a CUDA context, runs a small kernel and checks the result.

It runs in a child process. The kernel is PTX, which the driver compiles for whatever GPU it finds,
so no CUDA toolkit is needed. The PTX targets an architecture older than every supported GPU.
"""

import contextlib
import ctypes
import random
from ctypes import byref, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

import msgspec

from gpusteward.api.node import Depth
from gpusteward.host.tasks import Native
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, busy, fault, proven, unchecked
from gpusteward.vendors.common import free_memory
from gpusteward.vendors.common.free_memory import MemoryUse

BLOCKS, THREADS = 4, 256

# values[i] = values[i] * factor + i
PTX = b"""
.version 4.0
.target sm_35
.address_size 64

.visible .entry scale(.param .u64 values, .param .u32 factor)
{
    .reg .b32 %r<8>;
    .reg .b64 %rd<5>;

    ld.param.u64 %rd1, [values];
    ld.param.u32 %r1, [factor];
    cvta.to.global.u64 %rd2, %rd1;
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r3, %ntid.x;
    mov.u32 %r4, %tid.x;
    mad.lo.u32 %r5, %r2, %r3, %r4;
    mul.wide.u32 %rd3, %r5, 4;
    add.u64 %rd4, %rd2, %rd3;
    ld.global.u32 %r6, [%rd4];
    mad.lo.u32 %r7, %r6, %r1, %r5;
    st.global.u32 [%rd4], %r7;
    ret;
}
"""

OUT_OF_MEMORY, DEVICE_UNAVAILABLE, _SYSTEM_NOT_READY = 2, 46, 802
# From cuInit, these come from nvidia_uvm, the device cgroup or the libraries. A GPU that cannot
# be reached has been reported by NVML before any probe.
_HOST_INIT_ERRORS = (3, 100, 999)  # NOT_INITIALIZED, NO_DEVICE, UNKNOWN
_ATTRIBUTE_COMPUTE_MODE, _ATTRIBUTE_MPS_ENABLED = 20, 133
_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3
_NVML_INSUFFICIENT_SIZE = 7
_NVML_MEMORY_V2 = 2 << 24 | 40  # nvmlMemory_v2_t's version, and its size

# The reason for each CUresult that is the host's fault, and not the GPU's.
HOST_ERRORS = {
    34: "LibraryUnusable",  # STUB_LIBRARY
    209: "CompilerUnusable",  # NO_BINARY_FOR_GPU
    218: "CompilerUnusable",  # INVALID_PTX
    221: "CompilerUnusable",  # JIT_COMPILER_NOT_FOUND
    222: "CompilerUnusable",  # UNSUPPORTED_PTX_VERSION
    223: "CompilerUnusable",  # JIT_COMPILATION_DISABLED
    302: "LibraryUnusable",  # SHARED_OBJECT_SYMBOL_NOT_FOUND
    303: "LibraryUnusable",  # SHARED_OBJECT_INIT_FAILED
    304: "PermissionDenied",  # OPERATING_SYSTEM
    800: "PermissionDenied",  # NOT_PERMITTED
    801: reasons.NOT_READY,  # NOT_SUPPORTED, as on a vGPU without a licence
    802: reasons.FABRIC,  # SYSTEM_NOT_READY
    803: reasons.MISMATCH,  # SYSTEM_DRIVER_MISMATCH
    804: reasons.MISMATCH,  # COMPAT_NOT_SUPPORTED_ON_DEVICE
    **dict.fromkeys(range(805, 811), "MPSUnavailable"),  # MPS_CONNECTION_FAILED and its like
}


class CudaRequest(msgspec.Struct):
    """The input of `probe`. Snapshots store it, so the names of its fields in JSON are fixed."""

    address: str
    depth: Depth
    through_mps: bool = False
    # Take the first device: a MIG instance, say, has no PCI address of its own.
    by_ordinal: bool = msgspec.field(default=False, name="instance")
    uuid: str = ""  # of the GPU or the MIG instance
    # The GPU computes in the host's memory, and the host has none to spare.
    host_memory_low: bool = msgspec.field(default=False, name="host_is_short")


class CudaError(Exception):
    def __init__(self, function: str, code: int, name: str) -> None:
        super().__init__(f"{function} gave {name} ({code})")
        self.function = function
        self.code = code


class Cuda:
    """Calls libcuda's functions by name, and raises CudaError for a failure."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __call__(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            error_name = (name.value or b"an unknown error").decode(errors="replace")
            raise CudaError(function, code, error_name)


def probe(native: Native, request: CudaRequest) -> CheckResult:
    """Start CUDA on one device. At depth `compute`, also run the kernel if memory allows."""
    try:
        cuda = Cuda(native.load("libcuda.so.1"))
    except OSError as error:
        return unchecked("nodes", "LibraryUnusable", f"CUDA: {error}")

    device, mode = c_int(), c_int()
    try:
        cuda("cuInit", 0)
        if request.by_ordinal:
            cuda("cuDeviceGet", byref(device), 0)
        else:
            cuda("cuDeviceGetByPCIBusId", byref(device), request.address.encode())
        cuda("cuDeviceGetAttribute", byref(mode), _ATTRIBUTE_COMPUTE_MODE, device)
    except CudaError as error:
        if error.code == OUT_OF_MEMORY:
            return unchecked("nodes", reasons.NOT_READY, str(error))
        if error.function == "cuInit" and error.code in _HOST_INIT_ERRORS:
            message = f"{error}; check nvidia_uvm, and that the libraries match the driver"
            return unchecked("nodes", reasons.CUDA_INIT_FAILED, message)
        return _host_problem("nodes", error) or fault("driver", "DriverFailed", str(error))
    if mode.value == _PROHIBITED:
        message = "its compute mode is Prohibited; `nvidia-smi -c DEFAULT` lifts that"
        return unchecked("driver", "ComputeProhibited", message)
    if request.depth != "compute":
        return busy("CUDA starts and finds the GPU; a pod holds it, so no kernel was run")
    if request.through_mps and not _is_mps_client(cuda, device):
        return unchecked("driver", "MPSUnavailable", "CUDA does not find the MPS control daemon")
    if shortage := memory_shortage(native, request.uuid, host_memory_low=request.host_memory_low):
        return busy(f"CUDA starts and finds the GPU, but {shortage}")

    try:
        wrong = _run_kernel(cuda, device)
    except CudaError as error:
        # Outside an exclusive mode, "unavailable" is what a GPU says when it needs a reset.
        taken = error.code == DEVICE_UNAVAILABLE and mode.value == _EXCLUSIVE_PROCESS
        if taken and request.through_mps:  # an MPS client would not be locked out
            return unchecked("driver", "MPSUnavailable", f"MPS does not have the GPU: {error}")
        if taken or error.code == OUT_OF_MEMORY:
            return busy(f"CUDA starts and finds the GPU, but it is too busy for a kernel: {error}")
        return _host_problem("driver", error) or fault("compute", "ComputeFailed", str(error))
    total = BLOCKS * THREADS
    if wrong:
        return fault("compute", "WrongResult", f"a CUDA kernel got {wrong} of {total} values wrong")
    caveat = "" if native.isolated else " (with the host's whole /dev in view)"
    caveat += " through MPS" if request.through_mps else ""
    return proven("compute", f"a CUDA kernel got all {total} values right{caveat}")


def _is_mps_client(cuda: Cuda, device: c_int) -> bool:
    """Whether CUDA uses the MPS daemon. True if the driver is too old to say.

    CUDA silently does without a daemon that it cannot reach.
    """
    enabled = c_int(1)
    with contextlib.suppress(CudaError):
        cuda("cuDeviceGetAttribute", byref(enabled), _ATTRIBUTE_MPS_ENABLED, device)
    return bool(enabled.value)


def _host_problem(depth_reached: Depth, error: CudaError) -> CheckResult | None:
    """Return the result for an error that is not the GPU's fault; None if it is the GPU's."""
    if error.code not in HOST_ERRORS:
        return None
    message = str(error)
    if error.code == _SYSTEM_NOT_READY:  # before Hopper, NVML does not report the fabric
        message += (
            ": the NVSwitch fabric is not ready (see Fabric Manager), or a GPU for "
            "confidential computing has not been set ready (see `nvidia-smi conf-compute`)"
        )
    return unchecked(depth_reached, HOST_ERRORS[error.code], message)


def _run_kernel(cuda: Cuda, device: c_int) -> int:
    """Return how many values came back wrong. After an error, the process's end cleans up."""
    # New numbers each time, so that memory left from an earlier run cannot pass.
    inputs = [random.getrandbits(32) for _ in range(BLOCKS * THREADS)]
    factor = c_uint32(random.getrandbits(31) | 3)
    values = (c_uint32 * len(inputs))(*inputs)
    size = c_size_t(ctypes.sizeof(values))
    context, module, kernel, memory = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    parameters = (c_void_p * 2)(ctypes.addressof(memory), ctypes.addressof(factor))

    cuda("cuCtxCreate_v2", byref(context), 0, device)
    cuda("cuModuleLoadData", byref(module), PTX)
    cuda("cuModuleGetFunction", byref(kernel), module, b"scale")
    cuda("cuMemAlloc_v2", byref(memory), size)
    cuda("cuMemcpyHtoD_v2", memory, values, size)
    cuda("cuLaunchKernel", kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    cuda("cuCtxSynchronize")
    cuda("cuMemcpyDtoH_v2", values, memory, size)
    cuda("cuCtxDestroy_v2", context)

    expected = [(value * factor.value + index) % 2**32 for index, value in enumerate(inputs)]
    return sum(got != wanted for got, wanted in zip(values, expected, strict=True))


def memory_shortage(native: Native, uuid: str, *, host_memory_low: bool) -> str:
    """Say why a GPU or a MIG device has no memory to spare; empty if it has, or NVML is silent.

    NVML is asked, since CUDA would need a context. `host_memory_low` is for a GPU that computes in
    the host's memory, of which NVML knows nothing.
    """
    with contextlib.suppress(OSError, AttributeError):  # no library, or one without a function
        nvml, device = native.load("libnvidia-ml.so.1"), c_void_p()
        if nvml.nvmlInit_v2():
            return ""
        try:
            if nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), byref(device)):
                return ""
            if host_memory_low and _has_processes(nvml, device):
                return "it is too busy for a kernel: its users may need the host's free memory"
            return free_memory.shortage(_memory_use(nvml, device))
        finally:
            nvml.nvmlShutdown()
    return ""


def _memory_use(nvml: Any, device: c_void_p) -> MemoryUse | None:
    # The call's first version counts what the driver reserves as used.
    sizes = (c_uint64 * 5)(_NVML_MEMORY_V2)  # then total, reserved, free and used
    with contextlib.suppress(AttributeError):
        if not nvml.nvmlDeviceGetMemoryInfo_v2(device, sizes):
            return MemoryUse(used=sizes[4], free=sizes[3])
    if nvml.nvmlDeviceGetMemoryInfo(device, sizes):
        return None
    return MemoryUse(used=sizes[2], free=sizes[1])


def _has_processes(nvml: Any, device: c_void_p) -> bool:
    # Given room for no process, the call fails if there is any.
    status = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, byref(c_uint()), None)
    return bool(status == _NVML_INSUFFICIENT_SIZE)
