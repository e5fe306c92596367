"""What HIP and Level Zero have in common: a GPU behind a render node, and memory on it."""

from contextlib import suppress
from typing import ClassVar

from gpusteward_lab.hardware.abi import syscalls
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.device_memory import DeviceMemory, IllegalAddressError
from gpusteward_lab.hardware.abi.library import Library, StatusError
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import Gpu, OpenFile

_CAPACITY = 1 << 30


class ComputeRuntime(Library):
    """The base of the HIP and Level Zero libraries."""

    drivers: ClassVar[tuple[str, ...]]
    # Return codes.
    out_of_memory: ClassVar[int]
    bad_address: ClassVar[int]
    device_lost: ClassVar[int]

    def __init__(self, machine: Machine, caller: Caller) -> None:
        super().__init__(machine, caller)
        self.gpus: list[Gpu] = []  # one entry for each partition
        self._memory = DeviceMemory(_CAPACITY)

    def open(self, path: str) -> Gpu | None:
        """Open a node for as long as the process lives. Raises OSError."""
        number = self.caller.open(path)
        syscalls.open_file(
            self.machine, OpenFile(self.caller.task, path, number, self.caller.alive)
        )
        return syscalls.device_behind(self.machine, number)

    def discover(self) -> None:
        """Find the GPUs whose render nodes the process can open, which in a container are few."""
        with self.machine.lock:
            cards = [
                gpu
                for gpu in self.machine.boot.gpu_functions.values()
                if gpu.driver in self.drivers
            ]
        self.gpus = []
        for device in (drm for card in cards for drm in card.drm):
            with suppress(OSError):
                if gpu := self.open(f"/dev/dri/renderD{device.render}"):
                    self.gpus.append(gpu)

    def allocate(self, size: int, result: int) -> None:
        if (address := self._memory.allocate(size)) is None:
            raise StatusError(self.out_of_memory)
        self.caller.pack("Q", result, address)

    def is_on_device(self, address: int) -> bool:
        with suppress(IllegalAddressError):
            return bool(self._memory.span(address, 1))
        return False

    def upload(self, gpu: Gpu, target: int, source: int, size: int) -> None:
        self._span(gpu, target, size)[:] = self.caller.read(source, size)

    def download(self, gpu: Gpu, target: int, source: int, size: int) -> None:
        self.caller.write(target, bytes(self._span(gpu, source, size)))

    def fill(self, gpu: Gpu, target: int, pattern: bytes, size: int) -> None:
        """Fill memory with a pattern. Unlike a copy, this launches a kernel."""
        span = self._span(gpu, target, size)
        self.machine.count_launch(gpu)
        if self.machine.has(Fault.COMPUTE_BROKEN, gpu):
            pattern = bytes([pattern[0] ^ 1]) + pattern[1:]
        span[:] = pattern * (size // len(pattern))

    def _span(self, gpu: Gpu, address: int, size: int) -> memoryview:
        self.machine.block_while(Fault.HANG, gpu, self.caller.alive)
        if any(self.machine.has(fault, gpu) for fault in (Fault.OFF_BUS, Fault.ECC, Fault.WEDGED)):
            raise StatusError(self.device_lost)
        try:
            return self._memory.span(address, size)
        except IllegalAddressError:
            raise StatusError(self.bad_address) from None
