"""libcuda.so.1: enough of the driver API to run a kernel. Codes are those of cuda.h."""

import itertools
import math
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from gpusteward_lab.hardware.abi import mig_access, mps, ptx
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.device_memory import DeviceMemory, IllegalAddressError
from gpusteward_lab.hardware.abi.library import Library, StatusError, Word, export
from gpusteward_lab.hardware.abi.nvidia_access import (
    model_of,
    open_control,
    open_gpu,
    open_uvm,
    parse_bus_id,
    reachable_gpus,
)
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel.mig import MigDevice
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.models import MIB
from gpusteward_lab.hardware.state import CUDA_VERSION, Gpu, MpsServer

_JIT_COMPILER = "libnvidia-ptxjitcompiler.so.1"
_NEWEST_PTX = (8, 4)  # what this CUDA version knows
_MAX_BLOCK = 1024
_SM_COUNT, _COMPUTE_MODE, _MAJOR, _MINOR, _MPS_ENABLED = 16, 20, 75, 76, 133
_SAMPLED_LAUNCH_SECONDS = 3.0


class CuResult(IntEnum):
    """The CUresult codes that the simulator returns."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    ECC_UNCORRECTABLE = 214
    INVALID_PTX = 218
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_TIMEOUT = 702
    SYSTEM_NOT_READY = 802
    SYSTEM_DRIVER_MISMATCH = 803
    MPS_CONNECTION_FAILED = 805
    MPS_RPC_FAILURE = 806
    MPS_MAX_CLIENTS_REACHED = 808
    UNKNOWN = 999


_NAMES = {int(s): f"CUDA_ERROR_{s.name}" if s else "CUDA_SUCCESS" for s in CuResult}
# CUDA starts and lists a GPU that has one of these, but does no work on it.
_DISABLING_FAULTS = {
    Fault.ECC: CuResult.ECC_UNCORRECTABLE,
    Fault.REMAP_FAILED: CuResult.ECC_UNCORRECTABLE,
    Fault.XID: CuResult.UNKNOWN,
}


@dataclass
class _Context:
    gpu: Gpu
    memory: DeviceMemory
    modules: dict[int, ptx.Module] = field(default_factory=dict)
    kernels: dict[int, ptx.Kernel] = field(default_factory=dict)
    busy_seconds: float = 0.0  # what its work would have taken on a real GPU
    peers: set[str] = field(default_factory=set)  # the addresses of GPUs that it can access
    error: CuResult | None = None  # A kernel's failure is sticky: every later call gives it.


class Cuda(Library):
    """The CUDA driver API, as one process sees it."""

    soname = "libcuda.so.1"
    null_argument = CuResult.INVALID_VALUE
    no_driver = CuResult.NO_DEVICE

    def __init__(self, machine: Machine, caller: Caller) -> None:
        super().__init__(machine, caller)
        self._gpus: list[Gpu] = []
        self._instance: MigDevice | None = None  # which stands in for the only GPU
        self._contexts: dict[int, _Context] = {}  # the last is current
        self._destroyed: set[int] = set()
        self._server: MpsServer | None = None  # if this process is an MPS client
        self._handles = itertools.count(0x7D00_0000_1000, 0x100)

    @export("cuInit")
    def init(self, flags: int) -> None:
        if flags:
            raise StatusError(CuResult.INVALID_VALUE)
        try:
            open_control(self.machine, self.caller)
        except OSError:
            raise StatusError(CuResult.NO_DEVICE) from None
        if self.machine.has(Fault.VERSION_MISMATCH):
            raise StatusError(CuResult.SYSTEM_DRIVER_MISMATCH)
        try:
            open_uvm(self.machine, self.caller)
        except OSError:
            raise StatusError(CuResult.UNKNOWN) from None
        # One MIG instance hides the other instances, and every whole GPU.
        self._instance = self._first_instance()
        gpus = [self._instance.gpu] if self._instance else visible_gpus(self.machine, self.caller)
        if any(self.machine.has(Fault.FABRIC_DOWN, gpu) for gpu in gpus):
            raise StatusError(CuResult.SYSTEM_NOT_READY)
        try:
            self._server = self._server or mps.connect(self.machine, self.caller)
        except mps.ContextError as error:
            raise StatusError(error.code) from None
        if self._server:
            served = {gpu.uuid for gpu in self._server.daemon.gpus}
            gpus = [gpu for gpu in gpus if gpu.uuid in served]
        for gpu in gpus:
            with suppress(OSError):  # The next line reports a GPU that was lost meanwhile.
                open_gpu(self.machine, self.caller, gpu)  # and never closed, as with real CUDA
            self._access(gpu)
        held = self._instance and mig_access.hold(self.machine, self.caller, self._instance)
        self._gpus = [gpu for gpu in gpus if held or not gpu.mig]
        if not self._gpus:
            raise StatusError(CuResult.NO_DEVICE)

    @export("cuDriverGetVersion")
    def version(self, result: Word) -> None:
        self.caller.pack("i", result, CUDA_VERSION)

    @export("cuGetErrorName")
    def error_name(self, code: int, result: Word) -> None:
        self.caller.pack("Q", result, self.caller.constant(_NAMES[code]) if code in _NAMES else 0)
        if code not in _NAMES:
            raise StatusError(CuResult.INVALID_VALUE)

    @export("cuDeviceGetCount")
    def count(self, result: Word) -> None:
        self._require_init()
        self.caller.pack("i", result, len(self._gpus))

    @export("cuDeviceGet")
    def device(self, result: Word, ordinal: int) -> None:
        self._gpu(ordinal)
        self.caller.pack("i", result, ordinal)

    @export("cuDeviceGetByPCIBusId")
    def device_by_bus_id(self, result: Word, text: Word) -> None:
        self._require_init()
        if (address := parse_bus_id(self.caller.read_text(text))) is None:
            raise StatusError(CuResult.INVALID_VALUE)
        addresses = [gpu.address for gpu in self._gpus]
        if address not in addresses:
            raise StatusError(CuResult.INVALID_DEVICE)
        self.device(result, addresses.index(address))

    @export("cuDeviceGetName")
    def name(self, buffer: Word, size: int, device: int) -> None:
        gpu = self._gpu(device)
        product = self._instance.name if self._instance else gpu.model.product
        if not size:
            raise StatusError(CuResult.INVALID_VALUE)
        self.caller.write(buffer, product.encode()[: size - 1] + b"\0")

    @export("cuDeviceTotalMem_v2")
    def total_memory(self, result: Word, device: int) -> None:
        self.caller.pack("Q", result, self._memory_of(self._gpu(device)))

    @export("cuDeviceGetUuid_v2")
    def instance_uuid(self, result: Word, device: int) -> None:
        """Give a MIG instance's own UUID. The first version gives that of its GPU."""
        gpu = self._gpu(device)
        self.caller.write(result, uuid.UUID((self._instance or gpu).uuid.partition("-")[2]).bytes)

    @export("cuDeviceGetUuid")
    def device_uuid(self, result: Word, device: int) -> None:
        self.caller.write(result, uuid.UUID(self._gpu(device).uuid.removeprefix("GPU-")).bytes)

    @export("cuDeviceGetAttribute")
    def attribute(self, result: Word, which: int, device: int) -> None:
        mode = mps.compute_mode(self.machine, self._gpu(device))
        values = {_COMPUTE_MODE: int(mode), _MPS_ENABLED: int(self._server is not None)}
        values[_MAJOR], values[_MINOR] = model_of(self._gpu(device)).capability
        values[_SM_COUNT] = self._sm_count(self._gpu(device))
        if which not in values:
            raise StatusError(CuResult.INVALID_VALUE)
        self.caller.pack("i", result, values[which])

    @export("cuCtxCreate_v2")
    def create_context(self, result: Word, flags: int, device: int) -> None:
        gpu = self._gpu(device)
        self._require_working(gpu)
        if self.machine.has(Fault.BUSY, gpu):
            raise StatusError(CuResult.OUT_OF_MEMORY)
        self.caller.pack("Q", result, handle := next(self._handles))
        size = self._apply_compute_mode(gpu, handle) or self._memory_of(gpu)
        self._contexts[handle] = _Context(gpu, DeviceMemory(size))

    @export("cuCtxDestroy_v2")
    def destroy_context(self, handle: Word) -> None:
        self._require_init()
        if self._contexts.pop(handle, None) is None:
            raise StatusError(CuResult.INVALID_CONTEXT)
        self._destroyed.add(handle)

    @export("cuCtxSetCurrent")
    def set_current(self, handle: Word) -> None:
        self._require_init()
        if handle not in self._contexts:
            raise StatusError(CuResult.INVALID_CONTEXT)
        self._contexts[handle] = self._contexts.pop(handle)

    @export("cuCtxSynchronize")
    def synchronize(self) -> None:
        self._current_context()

    @export("cuModuleLoadData")
    def load_module(self, result: Word, image: Word) -> None:
        context = self._current_context()
        source = self.caller.read_text(image)
        if not self.caller.can_load(_JIT_COMPILER):
            raise StatusError(CuResult.JIT_COMPILER_NOT_FOUND)
        try:
            module = ptx.parse(source)
        except ptx.PtxError:
            raise StatusError(CuResult.INVALID_PTX) from None
        if module.version > _NEWEST_PTX:
            raise StatusError(CuResult.UNSUPPORTED_PTX_VERSION)
        if module.target > model_of(context.gpu).capability:
            raise StatusError(CuResult.INVALID_PTX)
        self.caller.pack("Q", result, handle := next(self._handles))
        context.modules[handle] = module

    @export("cuModuleGetFunction")
    def function(self, result: Word, module: Word, name: Word) -> None:
        context = self._current_context()
        if module not in context.modules:
            raise StatusError(CuResult.INVALID_HANDLE)
        if (kernel := context.modules[module].kernels.get(self.caller.read_text(name))) is None:
            raise StatusError(CuResult.NOT_FOUND)
        self.caller.pack("Q", result, handle := next(self._handles))
        context.kernels[handle] = kernel

    @export("cuMemAlloc_v2")
    def allocate(self, result: Word, size: Word) -> None:
        memory = self._current_context().memory
        if not size:
            raise StatusError(CuResult.INVALID_VALUE)
        if (address := memory.allocate(size)) is None:
            raise StatusError(CuResult.OUT_OF_MEMORY)
        self.caller.pack("Q", result, address)

    @export("cuMemFree_v2")
    def free(self, address: Word) -> None:
        if not self._current_context().memory.free(address):
            raise StatusError(CuResult.INVALID_VALUE)

    @export("cuMemcpyHtoD_v2")
    def copy_in(self, target: Word, source: Word, size: Word) -> None:
        self._span(target, size)[:] = self.caller.read(source, size)

    @export("cuMemcpyDtoH_v2")
    def copy_out(self, target: Word, source: Word, size: Word) -> None:
        self.caller.write(target, bytes(self._span(source, size)))

    @export("cuMemsetD32_v2")
    def set_words(self, target: Word, value: int, count: Word) -> None:
        self._span(target, 4 * count)[:] = value.to_bytes(4, "little") * count

    @export("cuLaunchKernel")
    def launch(
        self,
        function: Word,
        grid_x: int,
        grid_y: int,
        grid_z: int,
        block_x: int,
        block_y: int,
        block_z: int,
        shared_bytes: int,
        stream: Word,
        parameters: Word,
        extra: Word,
    ) -> None:
        context = self._current_context()
        if (kernel := context.kernels.get(function)) is None or stream:
            raise StatusError(CuResult.INVALID_HANDLE)
        copies = math.prod((grid_y, grid_z, block_y, block_z))  # of each thread along x
        if extra or not grid_x * block_x * copies or block_x * block_y * block_z > _MAX_BLOCK:
            raise StatusError(CuResult.INVALID_VALUE)
        pointers = self.caller.unpack(f"{len(kernel.parameters)}Q", parameters)
        arguments = [
            int.from_bytes(self.caller.read(pointer, bits // 8), "little")
            for pointer, bits in zip(pointers, kernel.parameters.values(), strict=True)
        ]
        self.machine.count_launch(context.gpu)
        self.machine.block_while(Fault.COMPUTE_STALLED, context.gpu, self.caller.alive)
        context.memory.corrupts_stores = self.machine.has(Fault.COMPUTE_BROKEN, context.gpu)
        context.memory.has_bad_cell = self.machine.has(Fault.BAD_MEMORY, context.gpu)
        if ptx.is_sampled(grid_x * block_x * copies):
            context.busy_seconds += _SAMPLED_LAUNCH_SECONDS
        sms = self._sm_count(context.gpu)
        # Launches are asynchronous, so it is the next call that reports a kernel's failure.
        try:
            ptx.run(kernel, arguments, context.memory, grid_x, block_x, copies, sms)
        except IllegalAddressError:
            context.error = CuResult.ILLEGAL_ADDRESS
        except TimeoutError:
            context.error = CuResult.LAUNCH_TIMEOUT

    def _apply_compute_mode(self, gpu: Gpu, handle: int) -> int | None:
        """Apply the compute mode to a new context, and return its memory limit if it has one."""
        if self._server:
            return self._server.memory.get(gpu.uuid)

        def alive() -> bool:
            return self.caller.alive() and handle not in self._destroyed

        try:
            mps.claim_context(self.machine, gpu, self, alive)
        except mps.ContextError as error:
            raise StatusError(error.code) from None
        return None

    def _first_instance(self) -> MigDevice | None:
        """Return the MIG device that the process gets, if it can use any."""
        if not any(gpu.instances for gpu in self.machine.gpus):
            return None
        gpus = reachable_gpus(self.machine, self.caller)
        wanted = self.caller.getenv("CUDA_VISIBLE_DEVICES")
        first = (wanted or "").partition(",")[0].strip()
        if first.startswith("MIG-"):
            matches = mig_access.named(
                mig_access.usable_devices(self.machine, self.caller, gpus), first
            )
            return matches[0] if len(matches) == 1 else None
        usable = mig_access.usable_devices(self.machine, self.caller, _filter_visible(gpus, wanted))
        return usable[0] if usable else None

    def _memory_of(self, gpu: Gpu) -> int:
        return (self._instance.instance.profile if self._instance else gpu.model).memory_mib * MIB

    def _sm_count(self, gpu: Gpu) -> int:
        if self._instance:
            return self._instance.instance.profile.multiprocessors
        mig = model_of(gpu).mig
        return mig.profiles[-1].multiprocessors if mig else 40  # a T4's

    def _require_init(self) -> None:
        if not self._gpus:
            raise StatusError(CuResult.NOT_INITIALIZED)

    def _require_working(self, gpu: Gpu) -> None:
        for fault, status in _DISABLING_FAULTS.items():
            if self.machine.has(fault, gpu):
                raise StatusError(status)

    def _access(self, gpu: Gpu) -> None:
        """Block while a GPU hangs, and fail if the GPU or the MPS server is gone."""
        if self._server and not self._server.alive():
            raise StatusError(CuResult.MPS_RPC_FAILURE)
        self.machine.block_while(Fault.HANG, gpu, self.caller.alive)
        if self.machine.has(Fault.OFF_BUS, gpu):
            raise StatusError(CuResult.UNKNOWN)

    def _gpu(self, device: int) -> Gpu:
        self._require_init()
        if device >= len(self._gpus):
            raise StatusError(CuResult.INVALID_DEVICE)
        self._access(self._gpus[device])
        return self._gpus[device]

    def _current_context(self) -> _Context:
        self._require_init()
        if not self._contexts:
            raise StatusError(CuResult.INVALID_CONTEXT)
        context = next(reversed(self._contexts.values()))
        self._access(context.gpu)
        self._require_working(context.gpu)
        if context.error:
            raise StatusError(context.error)
        return context

    def _span(self, address: int, size: int) -> memoryview:
        try:
            return self._current_context().memory.span(address, size)
        except IllegalAddressError:
            raise StatusError(CuResult.INVALID_VALUE) from None


def visible_gpus(machine: Machine, caller: Caller) -> list[Gpu]:
    """Return the GPUs that the caller can open and that CUDA_VISIBLE_DEVICES allows."""
    return _filter_visible(reachable_gpus(machine, caller), caller.getenv("CUDA_VISIBLE_DEVICES"))


def _filter_visible(gpus: list[Gpu], wanted: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first that names no GPU."""
    if wanted is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in map(str.strip, wanted.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen
