"""libamdhip64.so.6: enough of HIP to fill memory. Codes are those of hip_runtime_api.h."""

from gpusteward_lab.hardware.abi.compute_runtime import ComputeRuntime
from gpusteward_lab.hardware.abi.library import Library, StatusError, Word, export
from gpusteward_lab.hardware.state import Gpu

_INVALID_VALUE, _OUT_OF_MEMORY, _NO_DEVICE, _LAUNCH_FAILURE = 1, 2, 100, 719
_STREAM = 0x7C00_0000_1000


class CodeObjectManager(Library):
    """AMD's code object manager. It exports nothing: HIP only needs to be able to load it."""

    soname = "libamd_comgr.so.2"


class Hip(ComputeRuntime):
    """HIP, as one process sees it."""

    soname = "libamdhip64.so.6"
    drivers = ("amdgpu",)
    null_argument = bad_address = _INVALID_VALUE
    no_driver = _NO_DEVICE
    out_of_memory = _OUT_OF_MEMORY
    device_lost = _LAUNCH_FAILURE

    @export("hipInit")
    def init(self, flags: int) -> None:
        if flags:
            raise StatusError(_INVALID_VALUE)
        self._current_gpu()

    @export("hipGetDeviceCount")
    def count(self, result: Word) -> None:
        self._current_gpu()
        self.caller.pack("i", result, len(self.gpus))

    @export("hipStreamCreate")
    def create_stream(self, result: Word) -> None:
        self._gpu_with_queue()
        self.caller.pack("Q", result, _STREAM)

    @export("hipMalloc")
    def malloc(self, result: Word, size: Word) -> None:
        self._current_gpu()
        self.allocate(size, result)

    @export("hipMemcpyHtoD")
    def to_device(self, target: Word, source: Word, size: Word) -> None:
        self.upload(self._gpu_with_queue(), target, source, size)

    @export("hipMemcpyDtoH")
    def to_host(self, target: Word, source: Word, size: Word) -> None:
        self.download(self._gpu_with_queue(), target, source, size)

    @export("hipMemsetD32")
    def set_words(self, target: Word, value: int, count: Word) -> None:
        self.fill(self._gpu_with_queue(), target, value.to_bytes(4, "little"), 4 * count)

    @export("hipDeviceSynchronize")
    def synchronize(self) -> None:
        self._current_gpu()

    def _current_gpu(self) -> Gpu:
        """Return the first device, starting the runtime as any call does."""
        if not self.gpus:
            try:
                self.open("/dev/kfd")
            except OSError:
                raise StatusError(_NO_DEVICE) from None
            self.discover()
        if not self.gpus:
            raise StatusError(_NO_DEVICE)
        return self.gpus[0]

    def _gpu_with_queue(self) -> Gpu:
        """Return the first device, once it has a queue.

        A queue needs HIP's own kernels, and any failure to make one reads as lack of memory.
        """
        gpu = self._current_gpu()
        if not self.caller.can_load(CodeObjectManager.soname):
            raise StatusError(_OUT_OF_MEMORY)
        return gpu
