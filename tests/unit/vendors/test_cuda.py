"""Which of CUDA's errors blame the GPU. The codes are those of cuda.h."""

from types import SimpleNamespace

import pytest

from gpusteward.vendors.nvidia.cuda import CudaRequest, probe

DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3


class Library:
    """Succeeds without doing anything, but for one call."""

    def __init__(self, failing, code, mode):
        self._failing, self._code, self._mode = failing, code, mode

    def cuDeviceGetAttribute(self, result, *_):
        result._obj.value = self._mode

    def __getattr__(self, name):
        return lambda *_: self._code if name == self._failing else 0


CASES = {
    "out of memory is busy": ("cuCtxCreate_v2", 2, DEFAULT, "Pass", "Busy"),
    "taken in an exclusive mode is busy": ("cuCtxCreate_v2", 46, EXCLUSIVE, "Pass", "Busy"),
    "unavailable otherwise is broken": ("cuCtxCreate_v2", 46, DEFAULT, "Fault", "ComputeFailed"),
    "prohibited": ("cuCtxCreate_v2", 46, PROHIBITED, "CouldNotCheck", "ComputeProhibited"),
    "a kernel too new or old": (
        "cuModuleLoadData",
        209,
        DEFAULT,
        "CouldNotCheck",
        "CompilerUnusable",
    ),
    "no compiler": ("cuModuleLoadData", 221, DEFAULT, "CouldNotCheck", "CompilerUnusable"),
    "no fabric": ("cuInit", 802, DEFAULT, "CouldNotCheck", "FabricNotReady"),
    "no device is the host's": ("cuInit", 100, DEFAULT, "CouldNotCheck", "CUDAInitFailed"),
    "so is a broken nvidia_uvm": ("cuInit", 999, DEFAULT, "CouldNotCheck", "CUDAInitFailed"),
    "and a failed start": ("cuInit", 3, DEFAULT, "CouldNotCheck", "CUDAInitFailed"),
    "a library that does not start": ("cuInit", 303, DEFAULT, "CouldNotCheck", "LibraryUnusable"),
    "an error of memory at the start": ("cuInit", 214, DEFAULT, "Fault", "DriverFailed"),
    "an unknown error later": ("cuCtxCreate_v2", 999, DEFAULT, "Fault", "ComputeFailed"),
    "an uncorrectable error": ("cuCtxSynchronize", 214, DEFAULT, "Fault", "ComputeFailed"),
    "a kernel that did nothing": ("", 0, DEFAULT, "Fault", "WrongResult"),
}


@pytest.mark.parametrize(
    ("call", "code", "mode", "result", "reason"), CASES.values(), ids=list(CASES)
)
def test_probe(call, code, mode, result, reason):
    native = SimpleNamespace(isolated=True, load=lambda _: Library(call, code, mode))
    verdict = probe(native, CudaRequest("0000:01:00.0", "compute"))
    assert (verdict.result, verdict.reason) == (result, reason)
