"""libnvidia-ml.so.1. Codes and layouts are those of NVIDIA's own Python binding."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from gpusteward_lab.hardware.abi import mps
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.library import Library, StatusError, Word, export
from gpusteward_lab.hardware.abi.nvidia_access import (
    model_of,
    open_control,
    open_gpu,
    parse_bus_id,
    reachable_gpus,
)
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import vgpu
from gpusteward_lab.hardware.kernel.telemetry import (
    Sensors,
    allocations,
    read_counters,
    read_sensors,
)
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.models import MIB, NvidiaModel, VgpuSupport, VgpuType
from gpusteward_lab.hardware.pci_topology import NVSWITCH_DRIVER, domain, split_address
from gpusteward_lab.hardware.state import CUDA_VERSION, BootState, Gpu, OpenFile
from gpusteward_lab.hardware.userspace import nvidia_driver

FIRST_HANDLE = 0x7E00_0000_1000  # wider than an int, so that a truncated handle is refused
_INIT_FLAG_NO_ATTACH = 2
_LINK_TO_GPU, _LINK_TO_SWITCH = 0, 2
_FABRIC_IN_PROGRESS, _FABRIC_COMPLETED = 2, 3
_FABRIC_REGISTRATION_PERIOD = 0.3
_UNCORRECTED = 1
_MEMORY_CLOCK, _MEMORY_MEGAHERTZ = 2, 1593
_REMAPS_FROM = 8  # Ampere's compute capability. Older GPUs retire pages.
_RECOVERY_ACTION, _RECOVERY_ACTION_FROM = 230, 565  # a field, and the first driver that has it
_FIELD = "IIqqIIQ"  # id, scope, time, latency, type, status, value
_UNSIGNED_INT = 1
_CLUSTER_UUID = (1).to_bytes(16)
_NOT_VIRTUALIZED, _HOST_VGPU = 0, 3
_VGPU_CLASSES = {"A": "NVS", "B": "NVS", "C": "Compute", "Q": "Quadro"}


class NvmlReturn(IntEnum):
    """The nvmlReturn_t codes that the simulator returns."""

    SUCCESS = 0
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23


_MESSAGES: dict[int, str] = {
    **{status: status.name.replace("_", " ").title() for status in NvmlReturn},
    NvmlReturn.NO_PERMISSION: "Insufficient Permissions",
    NvmlReturn.GPU_IS_LOST: "GPU is lost",
    NvmlReturn.IN_USE: "In use by another client",
    NvmlReturn.LIB_RM_VERSION_MISMATCH: "Driver/library version mismatch",
}


class _LinkEnd(NamedTuple):
    """The remote end of an NVLink."""

    kind: int
    address: str
    device_id: int


class Nvml(Library):
    """NVML without its MIG functions, as one process sees it."""

    soname = "libnvidia-ml.so.1"
    null_argument = NvmlReturn.INVALID_ARGUMENT
    no_driver = NvmlReturn.DRIVER_NOT_LOADED

    def __init__(self, machine: Machine, caller: Caller) -> None:
        super().__init__(machine, caller)
        self._init_count = 0
        self._registered_at: dict[int | None, float] = {}  # with the fabric, by the GPU's minor
        self._gpus: list[Gpu] = []
        self._files: dict[int | None, OpenFile] = {}  # by the GPU's minor; None is nvidiactl

    @export("nvmlInit_v2")
    def init(self) -> None:
        self.init_with_flags(0)

    @export("nvmlInitWithFlags")
    def init_with_flags(self, flags: int) -> None:
        try:
            if None not in self._files:
                self._files[None] = open_control(self.machine, self.caller)
        except PermissionError:
            raise StatusError(NvmlReturn.NO_PERMISSION) from None
        except OSError:
            raise StatusError(NvmlReturn.DRIVER_NOT_LOADED) from None
        if self.machine.has(Fault.VERSION_MISMATCH):
            raise StatusError(NvmlReturn.LIB_RM_VERSION_MISMATCH)
        gpus = reachable_gpus(self.machine, self.caller, include_lost=True)
        if not flags & _INIT_FLAG_NO_ATTACH:
            for gpu in gpus:
                with suppress(StatusError):
                    self._attach(gpu)
                self.machine.block_while(Fault.HANG, gpu, self.caller.alive)
        self._gpus = sorted(gpus, key=lambda gpu: gpu.nvml_index or 0)
        self._init_count += 1

    @export("nvmlShutdown")
    def shutdown(self) -> None:
        self._require_init()
        self._init_count -= 1
        if not self._init_count:
            self.machine.close(lambda file: file in self._files.values())
            self._files.clear()

    @export("nvmlErrorString")
    def error_string(self, code: int) -> Word:
        return self.caller.constant(_MESSAGES.get(code, "Unknown Error"))

    @export("nvmlSystemGetDriverVersion")
    def driver_version(self, buffer: Word, size: int) -> None:
        self._require_init()
        self._write_text(buffer, size, self.machine.boot.nvidia_version)

    @export("nvmlSystemGetCudaDriverVersion", "nvmlSystemGetCudaDriverVersion_v2")
    def cuda_version(self, result: Word) -> None:
        self.caller.pack("i", result, CUDA_VERSION)

    @export("nvmlDeviceGetCount_v2")
    def count(self, result: Word) -> None:
        self._require_init()
        self.caller.pack("I", result, len(self._gpus))

    @export("nvmlDeviceGetHandleByIndex_v2")
    def handle_by_index(self, index: int, result: Word) -> None:
        self._gpu(FIRST_HANDLE + index)
        self.caller.pack("Q", result, FIRST_HANDLE + index)

    @export("nvmlDeviceGetHandleByPciBusId_v2")
    def handle_by_bus_id(self, text: Word, result: Word) -> None:
        self._require_init()
        if (address := parse_bus_id(self.caller.read_text(text))) is None:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        addresses = [gpu.address for gpu in self._gpus]
        if address not in addresses:
            raise StatusError(NvmlReturn.NOT_FOUND)
        self.handle_by_index(addresses.index(address), result)

    @export("nvmlDeviceGetName")
    def name(self, handle: Word, buffer: Word, size: int) -> None:
        self._write_text(buffer, size, self._gpu(handle).model.product)

    @export("nvmlDeviceGetUUID")
    def uuid(self, handle: Word, buffer: Word, size: int) -> None:
        self._write_text(buffer, size, self._gpu(handle).uuid)

    @export("nvmlDeviceGetComputeMode")
    def compute_mode(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, mps.compute_mode(self.machine, self._gpu(handle)))

    @export("nvmlDeviceGetMinorNumber")
    def minor(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, self._gpu(handle).minor)

    @export("nvmlDeviceGetPciInfo_v3")
    def pci_info(self, handle: Word, result: Word) -> None:
        gpu = self._gpu(handle)
        self._write_pci_info(result, gpu.address, gpu.model.device_id)

    @export("nvmlDeviceGetMemoryInfo")
    def memory(self, handle: Word, result: Word) -> None:
        gpu = self._gpu(handle)
        if model_of(gpu).unified_memory:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        self._write_memory(result, read_sensors(self.machine.boot, gpu), gpu.model.memory_mib * MIB)

    @export("nvmlDeviceGetComputeRunningProcesses_v3")
    def processes(self, handle: Word, count: Word, result: Word) -> None:
        users = allocations(self.machine.boot, self._gpu(handle))
        [capacity] = self.caller.unpack("I", count)
        self.caller.pack("I", count, len(users))
        if capacity < len(users):
            raise StatusError(NvmlReturn.INSUFFICIENT_SIZE)
        for place, (task, size) in enumerate(users.items()):  # and no MIG instance's ids
            self.caller.pack("I4xQii", result + 24 * place, task.pid, size, -1, -1)

    @export("nvmlDeviceGetUtilizationRates")
    def utilization(self, handle: Word, result: Word) -> None:
        if (gpu := self._gpu(handle)).mig:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        percent = read_sensors(self.machine.boot, gpu).percent
        self.caller.pack("II", result, percent, percent // 2)

    @export("nvmlDeviceGetTemperature")
    def temperature(self, handle: Word, sensor: int, result: Word) -> None:
        if sensor:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        self.caller.pack("I", result, read_sensors(self.machine.boot, self._gpu(handle)).degrees)

    @export("nvmlDeviceGetPowerUsage")
    def power(self, handle: Word, result: Word) -> None:
        self.caller.pack(
            "I", result, read_sensors(self.machine.boot, self._gpu(handle)).watts * 1000
        )

    @export("nvmlDeviceGetTotalEnergyConsumption")
    def energy(self, handle: Word, result: Word) -> None:
        gpu = self._gpu(handle)
        with self.machine.lock:
            joules, _ = read_counters(self.machine.boot, gpu)
        self.caller.pack("Q", result, int(joules * 1000))

    @export("nvmlDeviceGetClockInfo")
    def clock(self, handle: Word, kind: int, result: Word) -> None:
        sensors = read_sensors(self.machine.boot, self._gpu(handle))
        self.caller.pack(
            "I", result, _MEMORY_MEGAHERTZ if kind == _MEMORY_CLOCK else sensors.megahertz
        )

    @export("nvmlDeviceGetCudaComputeCapability")
    def capability(self, handle: Word, major: Word, minor: Word) -> None:
        capability = model_of(self._gpu(handle)).capability
        self.caller.pack("i", major, capability[0])
        self.caller.pack("i", minor, capability[1])

    @export("nvmlDeviceGetGpuFabricInfo")
    def fabric(self, handle: Word, result: Word) -> None:
        if not model_of(gpu := self._gpu(handle)).fabric:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        registering = self.machine.clock() < self._registered_at.get(gpu.minor, 0)
        down = registering or self.machine.has(Fault.FABRIC_DOWN, gpu)
        cluster, state = (b"", _FABRIC_IN_PROGRESS) if down else (_CLUSTER_UUID, _FABRIC_COMPLETED)
        self.caller.pack("16sIIB", result, cluster, NvmlReturn.SUCCESS, 0, state)

    @export("nvmlDeviceGetTotalEccErrors")
    def ecc_errors(self, handle: Word, kind: int, counter: int, result: Word) -> None:
        gpu = self._gpu_with_ecc(handle)
        if kind > 1 or counter > 1:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        self.caller.pack("Q", result, kind == _UNCORRECTED and self.machine.has(Fault.ECC, gpu))

    @export("nvmlDeviceGetRemappedRows")
    def remapped_rows(
        self, handle: Word, corrected: Word, uncorrected: Word, pending: Word, failed: Word
    ) -> None:
        if model_of(gpu := self._gpu_with_ecc(handle)).capability[0] < _REMAPS_FROM:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        self.caller.pack("I", corrected, 0)
        for result in (uncorrected, pending):
            self.caller.pack("I", result, self.machine.has(Fault.ECC, gpu))
        self.caller.pack("I", failed, self.machine.has(Fault.REMAP_FAILED, gpu))

    @export("nvmlDeviceGetRetiredPagesPendingStatus")
    def retirement_pending(self, handle: Word, result: Word) -> None:
        if model_of(gpu := self._gpu_with_ecc(handle)).capability[0] >= _REMAPS_FROM:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        self.caller.pack("I", result, self.machine.has(Fault.ECC, gpu))

    @export("nvmlDeviceGetFieldValues")
    def field_values(self, handle: Word, count: int, values: Word) -> None:
        """Fill in each field with a status of its own. The call itself succeeds."""
        gpu, size = self._gpu(handle), struct.calcsize(f"<{_FIELD}")
        branch = self.machine.boot.nvidia_version.partition(".")[0]
        recent = branch.isdecimal() and int(branch) >= _RECOVERY_ACTION_FROM
        needs_reset = self.machine.has(Fault.XID, gpu) or self.machine.has(Fault.ECC, gpu)
        for place in range(values, values + count * size, size):
            field, scope = self.caller.unpack("II", place)
            known = recent and field == _RECOVERY_ACTION
            status, value = (
                (NvmlReturn.SUCCESS, needs_reset) if known else (NvmlReturn.NOT_SUPPORTED, 0)
            )
            self.caller.pack(_FIELD, place, field, scope, 0, 0, _UNSIGNED_INT, status, value)

    @export("nvmlDeviceGetNvLinkState")
    def link_state(self, handle: Word, link: int, result: Word) -> None:
        self.caller.pack("I", result, self._link(handle, link) is not None)

    @export("nvmlDeviceGetNvLinkRemotePciInfo_v2")
    def link_remote(self, handle: Word, link: int, result: Word) -> None:
        end = self._active_link(handle, link)
        self._write_pci_info(result, end.address, end.device_id)

    @export("nvmlDeviceGetNvLinkRemoteDeviceType")
    def link_remote_type(self, handle: Word, link: int, result: Word) -> None:
        self.caller.pack("I", result, self._active_link(handle, link).kind)

    @export("nvmlDeviceGetPersistenceMode")
    def persistence(self, handle: Word, result: Word) -> None:
        gpu = self._gpu(handle)
        self.caller.pack("I", result, nvidia_driver.persistent(self.machine.boot, gpu))

    @export("nvmlDeviceGetVirtualizationMode")
    def virtualization_mode(self, handle: Word, result: Word) -> None:
        hosting = model_of(self._gpu(handle)).vgpu and self.machine.boot.flavour == "vgpu"
        self.caller.pack("I", result, _HOST_VGPU if hosting else _NOT_VIRTUALIZED)

    @export("nvmlDeviceGetHostVgpuMode")
    def host_vgpu_mode(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, self._vgpu_support(handle).interface != "mdev")

    @export("nvmlDeviceGetSupportedVgpus")
    def supported_vgpus(self, handle: Word, count: Word, result: Word) -> None:
        self._write_ids(count, result, [kind.id for kind in self._vgpu_types(handle)])

    @export("nvmlDeviceGetCreatableVgpus")
    def creatable_vgpus(self, handle: Word, count: Word, result: Word) -> None:
        self._vgpu_support(handle)
        address, boot = self._gpu(handle).address, self.machine.boot
        with self.machine.lock:
            available = [
                vgpu.available_instances(boot, parent) for parent in (address, *boot.vfs(address))
            ]
        ids = {kind.id for counts in available for kind, left in counts.items() if left}
        self._write_ids(count, result, sorted(ids))

    @export("nvmlVgpuTypeGetName")
    def vgpu_name(self, type_id: int, buffer: Word, size: Word) -> None:
        self._write_sized_text(buffer, size, self._vgpu_type(type_id).name)

    @export("nvmlVgpuTypeGetClass")
    def vgpu_class(self, type_id: int, buffer: Word, size: Word) -> None:
        self._write_sized_text(buffer, size, _VGPU_CLASSES[self._vgpu_type(type_id).series])

    @export("nvmlVgpuTypeGetFramebufferSize")
    def vgpu_framebuffer(self, type_id: int, result: Word) -> None:
        self.caller.pack("Q", result, self._vgpu_type(type_id).gib * 1024 * MIB)

    @export("nvmlVgpuTypeGetMaxInstances")
    def vgpu_max_instances(self, handle: Word, type_id: int, result: Word) -> None:
        if (kind := self._vgpu_type(type_id)) not in self._vgpu_types(handle):
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        self.caller.pack("I", result, kind.max_instances)

    def _require_init(self) -> None:
        if not self._init_count:
            raise StatusError(NvmlReturn.UNINITIALIZED)

    def _gpu(self, handle: int) -> Gpu:
        """Return a handle's GPU in its present state. Blocks while the GPU hangs."""
        self._require_init()
        if not 0 <= handle - FIRST_HANDLE < len(self._gpus):
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        gpu = self._gpus[handle - FIRST_HANDLE]
        self.machine.block_while(Fault.HANG, gpu, self.caller.alive)
        if self.machine.has(Fault.OFF_BUS, gpu):
            raise StatusError(NvmlReturn.GPU_IS_LOST)
        self._attach(gpu)
        return self.machine.boot.gpu_functions[gpu.address]  # as it is now

    def _gpu_with_ecc(self, handle: int) -> Gpu:
        """Return a handle's GPU, if it has ECC.

        A GeForce has ECC off, unless a fault shows that somebody has turned it on.
        """
        gpu = self._gpu(handle)
        has_ecc_fault = self.machine.has(Fault.ECC, gpu) or self.machine.has(
            Fault.REMAP_FAILED, gpu
        )
        if ("GeForce" in gpu.model.product or model_of(gpu).unified_memory) and not has_ecc_fault:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        return gpu

    def _attach(self, gpu: Gpu) -> None:
        """Open a GPU's device node, which stays open until NVML is shut down."""
        if gpu.minor not in self._files:
            # The first open starts a GPU, and each start registers it with the fabric anew.
            number = (self.machine.boot.majors.nvidia, gpu.minor)
            if all(file.number != number for file in self.machine.boot.open_files):
                self._registered_at[gpu.minor] = self.machine.clock() + _FABRIC_REGISTRATION_PERIOD
            try:
                self._files[gpu.minor] = open_gpu(self.machine, self.caller, gpu)
            except OSError:
                raise StatusError(NvmlReturn.GPU_IS_LOST) from None

    def _vgpu_support(self, handle: int) -> VgpuSupport:
        support = model_of(self._gpu(handle)).vgpu
        if not support or self.machine.boot.flavour != "vgpu":
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        return support

    def _vgpu_types(self, handle: int) -> Sequence[VgpuType]:
        self._vgpu_support(handle)
        return model_of(self._gpu(handle)).vgpu_types

    def _vgpu_type(self, type_id: int) -> VgpuType:
        self._require_init()
        for gpu in self._gpus if self.machine.boot.flavour == "vgpu" else ():
            for kind in model_of(gpu).vgpu_types:
                if kind.id == type_id:
                    return kind
        raise StatusError(NvmlReturn.INVALID_ARGUMENT)

    def _write_memory(self, result: int, sensors: Sensors, total: int) -> None:
        used = sensors.memory_used(total)
        self.caller.pack("3Q", result, total, total - used, used)

    def _write_ids(self, count: int, result: int, ids: Sequence[int]) -> None:
        [capacity] = self.caller.unpack("I", count)
        self.caller.pack("I", count, len(ids))
        if capacity < len(ids):
            raise StatusError(NvmlReturn.INSUFFICIENT_SIZE)
        self.caller.pack(f"{len(ids)}I", result, *ids)

    def _write_sized_text(self, buffer: int, size: int, text: str) -> None:
        [capacity] = self.caller.unpack("I", size)
        self.caller.pack("I", size, len(text) + 1)
        self._write_text(buffer, capacity, text)

    def _link(self, handle: int, link: int) -> _LinkEnd | None:
        gpu = self._gpu(handle)
        if link >= (links := model_of(gpu).nvlinks):
            raise StatusError(NvmlReturn.INVALID_ARGUMENT if links else NvmlReturn.NOT_SUPPORTED)
        ends = _link_ends(self.machine.boot, gpu)
        return ends[link] if link < len(ends) else None

    def _active_link(self, handle: int, link: int) -> _LinkEnd:
        if (end := self._link(handle, link)) is None:
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        return end

    def _write_text(self, buffer: int, size: int, text: str) -> None:
        if len(text) >= size:
            raise StatusError(NvmlReturn.INSUFFICIENT_SIZE)
        self.caller.write(buffer, text.encode() + b"\0")

    def _write_pci_info(self, result: int, address: str, device_id: int) -> None:
        where = domain(address), *split_address(address)[:2]
        legacy = address.upper().encode()
        ids = device_id << 16 | NvidiaModel.vendor_id
        self.caller.pack("16s5I32s", result, legacy, *where, ids, ids, legacy.zfill(16))


def _link_ends(boot: BootState, gpu: Gpu) -> list[_LinkEnd]:
    """Spread a GPU's links over its board's switches, or else evenly over its peers."""
    model = model_of(gpu)
    switches = [
        _LinkEnd(_LINK_TO_SWITCH, function.address, function.device_id)
        for function in boot.topology.driven_by(NVSWITCH_DRIVER)
        if model.nvswitch and function.device_id == model.nvswitch.device_id
    ]
    if model.nvswitch and not model.nvswitch.count:  # NVML gives all ones for their address.
        switches = [_LinkEnd(_LINK_TO_SWITCH, "ffff:ff:ff.0", model.nvswitch.device_id)]
    if switches:
        return [switches[link % len(switches)] for link in range(model.nvlinks)]
    peers = [other for other in boot.gpus if other.model == model and other.index != gpu.index]
    return [
        _LinkEnd(_LINK_TO_GPU, peer.address, model.device_id)
        for peer in peers
        for _ in range(model.nvlinks // len(peers))
    ]
