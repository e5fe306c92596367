"""libcuda's asynchronous copies, and the events that time them by a simulated GPU's clock."""

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.cuda import Cuda, CuResult
from gpusteward_lab.hardware.abi.device_memory import DeviceMemory, IllegalAddressError
from gpusteward_lab.hardware.abi.library import StatusError, Word, export
from gpusteward_lab.hardware.abi.nvidia_access import model_of
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.machine import Machine

# In GB/s. They are roughly an H100's, whatever the model.
_PCIE_RATE, _RATE_PER_NVLINK, _MEMORY_COPY_RATE = 55.0, 21.0, 1500.0
_PINNED_CAPACITY = 1 << 32


class CudaWithCopies(Cuda):
    """The whole simulated driver API."""

    def __init__(self, machine: Machine, caller: Caller) -> None:
        super().__init__(machine, caller)
        self._pinned = DeviceMemory(_PINNED_CAPACITY)
        self._events: dict[int, float | None] = {}  # when each was recorded

    @export("cuMemHostAlloc")
    def allocate_pinned(self, result: Word, size: Word, flags: int) -> None:
        """Allocate host memory that copies can use. Unlike the real thing, the process cannot."""
        self._current_context()
        if (address := self._pinned.allocate(size)) is None:
            raise StatusError(CuResult.OUT_OF_MEMORY)
        self.caller.pack("Q", result, address)

    @export("cuMemcpyHtoDAsync_v2")
    def copy_from_pinned(self, target: Word, source: Word, size: Word, stream: Word) -> None:
        self._copy(self._current_context().memory, target, self._pinned, source, size, _PCIE_RATE)

    @export("cuMemcpyDtoHAsync_v2")
    def copy_to_pinned(self, target: Word, source: Word, size: Word, stream: Word) -> None:
        self._copy(self._pinned, target, self._current_context().memory, source, size, _PCIE_RATE)

    @export("cuMemcpyDtoDAsync_v2")
    def copy_within(self, target: Word, source: Word, size: Word, stream: Word) -> None:
        memory = self._current_context().memory
        self._copy(memory, target, memory, source, size, _MEMORY_COPY_RATE)

    @export("cuDeviceCanAccessPeer")
    def can_access_peer(self, result: Word, device: int, peer: int) -> None:
        model = model_of(self._gpu(device))
        linked = device != peer and model.nvlinks > 0 and model == self._gpu(peer).model
        self.caller.pack("i", result, linked)

    @export("cuCtxEnablePeerAccess")
    def enable_peer_access(self, handle: Word, flags: int) -> None:
        if handle not in self._contexts:
            raise StatusError(CuResult.INVALID_CONTEXT)
        self._current_context().peers.add(self._contexts[handle].gpu.address)

    @export("cuMemcpyPeerAsync")
    def copy_to_peer(
        self, target: Word, to: Word, source: Word, of: Word, size: Word, stream: Word
    ) -> None:
        if not {to, of} <= self._contexts.keys():
            raise StatusError(CuResult.INVALID_CONTEXT)
        receiver, sender = self._contexts[to], self._contexts[of]
        rate = _PCIE_RATE / 2  # through the host's memory
        if receiver.gpu.address in sender.peers:
            rate = _RATE_PER_NVLINK * model_of(sender.gpu).nvlinks
        self._copy(receiver.memory, target, sender.memory, source, size, rate)

    @export("cuEventCreate")
    def create_event(self, result: Word, flags: int) -> None:
        self._current_context()
        self.caller.pack("Q", result, handle := next(self._handles))
        self._events[handle] = None

    @export("cuEventRecord")
    def record_event(self, event: Word, stream: Word) -> None:
        self.wait_for_event(event)
        self._events[event] = self._current_context().busy_seconds

    @export("cuEventSynchronize")
    def wait_for_event(self, event: Word) -> None:
        self._current_context()
        if event not in self._events:
            raise StatusError(CuResult.INVALID_HANDLE)

    @export("cuEventElapsedTime")
    def elapsed_time(self, result: Word, start: Word, end: Word) -> None:
        started, ended = self._events.get(start), self._events.get(end)
        if started is None or ended is None:
            raise StatusError(CuResult.INVALID_HANDLE)
        self.caller.pack("f", result, (ended - started) * 1000)

    @export("cuEventDestroy_v2")
    def destroy_event(self, event: Word) -> None:
        self.wait_for_event(event)
        del self._events[event]

    def _copy(
        self, to: DeviceMemory, target: int, of: DeviceMemory, source: int, size: int, rate: float
    ) -> None:
        context = self._current_context()
        try:
            to.copy_from(target, of, source, size)
        except IllegalAddressError:
            raise StatusError(CuResult.INVALID_VALUE) from None
        slowdown = 2 if self.machine.has(Fault.SLOW, context.gpu) else 1
        context.busy_seconds += slowdown * size / rate / 1e9
