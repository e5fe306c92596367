"""libze_loader.so.1: enough of Level Zero to fill memory. Layouts and codes are ze_api.h's."""

from collections.abc import Sequence

from gpusteward_lab.hardware.abi.compute_runtime import ComputeRuntime
from gpusteward_lab.hardware.abi.library import Library, StatusError, Word, export
from gpusteward_lab.hardware.state import Gpu

_DEVICE_LOST, _OUT_OF_DEVICE_MEMORY = 0x7000_0001, 0x7000_0003
_UNINITIALIZED, _UNSUPPORTED_FEATURE, _INVALID_ARGUMENT = 0x7800_0001, 0x7800_0003, 0x7800_0004
_NULL_HANDLE, _NULL_POINTER, _INVALID_SIZE = 0x7800_0005, 0x7800_0007, 0x7800_0008
_CONTEXT_DESC, _QUEUE_DESC, _DEVICE_MEM_ALLOC_DESC = 0x0D, 0x0E, 0x15
_SYNCHRONOUS = 1
_GROUP_SIZE = 40
_GROUP_FLAGS = (0b11, 0b10)  # compute and copy, then copy alone
# Handles. That of a device or of its command list ends in the device's number.
_DRIVER, _CONTEXT, _DEVICE, _LIST = (0x7B00_0000_0000 + (n << 16) for n in range(4))


class IntelGpuDriver(Library):
    """Intel's Level Zero driver. It exports nothing: the loader only needs to load it."""

    soname = "libze_intel_gpu.so.1"


class LevelZero(ComputeRuntime):
    """Level Zero, as one process sees it."""

    soname = "libze_loader.so.1"
    drivers = ("i915", "xe")
    null_argument = _NULL_POINTER
    no_driver = _UNINITIALIZED
    out_of_memory = _OUT_OF_DEVICE_MEMORY
    bad_address = _INVALID_ARGUMENT
    device_lost = _DEVICE_LOST

    @export("zeInit")
    def init(self, flags: int) -> None:
        if not self.gpus and self.caller.can_load(IntelGpuDriver.soname):
            self.discover()
        self._require_init()

    @export("zeDriverGet")
    def get_drivers(self, count: Word, result: Word) -> None:
        self._require_init()
        self._write_handles([_DRIVER], count, result)

    @export("zeDeviceGet")
    def get_devices(self, driver: Word, count: Word, result: Word) -> None:
        self._require_handle(driver, _DRIVER)
        self._write_handles([_DEVICE + number for number in range(len(self.gpus))], count, result)

    @export("zeDeviceGetCommandQueueGroupProperties")
    def get_groups(self, device: Word, count: Word, result: Word) -> None:
        self._gpu(device, _DEVICE)
        for ordinal in range(self._exchange_count(len(_GROUP_FLAGS), count)):
            at = result + ordinal * _GROUP_SIZE + 16
            self.caller.pack("I4xQI", at, _GROUP_FLAGS[ordinal], 128, 1)

    @export("zeContextCreate")
    def create_context(self, driver: Word, descriptor: Word, result: Word) -> None:
        self._require_handle(driver, _DRIVER)
        self._require_descriptor(descriptor, _CONTEXT_DESC)
        self.caller.pack("Q", result, _CONTEXT)

    @export("zeCommandListCreateImmediate")
    def create_list(self, context: Word, device: Word, descriptor: Word, result: Word) -> None:
        self._require_handle(context, _CONTEXT)
        self._gpu(device, _DEVICE)
        self._require_descriptor(descriptor, _QUEUE_DESC)
        ordinal, _, _, mode = self.caller.unpack("4I", descriptor + 16)
        if ordinal or mode != _SYNCHRONOUS:  # the lab has no copy engine, and no events
            raise StatusError(_UNSUPPORTED_FEATURE)
        self.caller.pack("Q", result, device - _DEVICE + _LIST)

    @export("zeMemAllocDevice")
    def allocate_on(
        self, context: Word, kind: Word, size: Word, alignment: Word, device: Word, result: Word
    ) -> None:
        self._require_handle(context, _CONTEXT)
        self._gpu(device, _DEVICE)
        self._require_descriptor(kind, _DEVICE_MEM_ALLOC_DESC)
        self.allocate(size, result)

    @export("zeCommandListAppendMemoryCopy")
    def append_copy(self, commands: Word, target: Word, source: Word, size: Word) -> None:
        copy = self.upload if self.is_on_device(target) else self.download
        copy(self._gpu(commands, _LIST), target, source, size)

    @export("zeCommandListAppendMemoryFill")
    def append_fill(
        self, commands: Word, target: Word, pattern: Word, pattern_size: Word, size: Word
    ) -> None:
        if pattern_size.bit_count() != 1 or size % pattern_size:
            raise StatusError(_INVALID_SIZE)
        self.fill(self._gpu(commands, _LIST), target, self.caller.read(pattern, pattern_size), size)

    def _require_init(self) -> None:
        if not self.gpus:
            raise StatusError(_UNINITIALIZED)

    def _require_handle(self, handle: int, wanted: int) -> None:
        self._require_init()
        if handle != wanted:
            raise StatusError(_NULL_HANDLE)

    def _gpu(self, handle: int, first: int) -> Gpu:
        if not 0 <= handle - first < len(self.gpus):
            raise StatusError(_NULL_HANDLE)
        return self.gpus[handle - first]

    def _require_descriptor(self, descriptor: int, kind: int) -> None:
        if self.caller.unpack("I4xQ", descriptor) != (kind, 0):
            raise StatusError(_INVALID_ARGUMENT)

    def _exchange_count(self, available: int, count: int) -> int:
        """Update the caller's count, and return how many entries to write.

        A count of 0 asks only how many there are.
        """
        room = min(int(self.caller.unpack("I", count)[0]), available)
        self.caller.pack("I", count, room or available)
        return room

    def _write_handles(self, handles: Sequence[int], count: int, result: int) -> None:
        room = self._exchange_count(len(handles), count)
        self.caller.pack(f"{room}Q", result, *handles[:room])
