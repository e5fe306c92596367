"""The MIG functions of libnvidia-ml.so.1. Who may call which, and when, follows nvml.h."""

import errno
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpusteward_lab.hardware.abi.library import StatusError, Word, export
from gpusteward_lab.hardware.abi.mig_access import capable, set_mode, usable_devices
from gpusteward_lab.hardware.abi.nvml import FIRST_HANDLE, Nvml, NvmlReturn
from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import caps, mig
from gpusteward_lab.hardware.kernel.mig import MigDevice
from gpusteward_lab.hardware.kernel.telemetry import read_sensors
from gpusteward_lab.hardware.mig_profiles import ComputeProfile, GpuInstanceProfile, MigSupport
from gpusteward_lab.hardware.models import MIB
from gpusteward_lab.hardware.state import BootState, Gpu, GpuInstance

# A handle is one of these plus a serial, so it ends with its instance even if the id comes back.
_INSTANCE, _COMPUTE, _DEVICE = (FIRST_HANDLE + (kind << 32) for kind in (1, 2, 3))
_PROFILE_CONSTANTS, _COMPUTE_CONSTANTS = 10, 8  # how many this driver's header has
_PROFILE_V2, _COMPUTE_PROFILE_V2 = 0x0200_0098, 0x0200_0088
_NO_PROFILE = 0xFFFF_FFFF
_STATUSES = {
    0: NvmlReturn.SUCCESS,
    errno.EBUSY: NvmlReturn.IN_USE,
    errno.EINVAL: NvmlReturn.INVALID_ARGUMENT,
    errno.ENOSPC: NvmlReturn.INSUFFICIENT_RESOURCES,
    errno.EPERM: NvmlReturn.NO_PERMISSION,
    errno.ERESTART: NvmlReturn.RESET_REQUIRED,
}


class NvmlWithMig(Nvml):
    """All of NVML, as one process sees it."""

    @export("nvmlDeviceGetMigMode")
    def mig_mode(self, handle: Word, current: Word, pending: Word) -> None:
        gpu, _ = self._mig_gpu(handle)
        self.caller.pack("I", current, gpu.mig)
        self.caller.pack("I", pending, gpu.mig_pending)

    @export("nvmlDeviceSetMigMode")
    def set_mig_mode(self, handle: Word, mode: int, activation: Word) -> None:
        gpu, _ = self._mig_gpu(handle)
        if mode > 1 or not activation:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        admin = self.caller.is_admin()
        with self._change("nvmlDeviceSetMigMode", gpu, mode):
            pending_errno = set_mode(
                self.machine, gpu.address, self.caller.task, on=bool(mode), admin=admin
            )
        self.caller.pack("I", activation, _STATUSES[pending_errno])

    # GPU instances

    @export("nvmlDeviceGetGpuInstanceProfileInfo")
    def profile_info(self, handle: Word, constant: int, result: Word) -> None:
        _, support = self._mig_gpu(handle)
        profile = _profile_for(support, constant)
        self.caller.pack("10IQ", result, *_profile_fields(support, profile))

    @export("nvmlDeviceGetGpuInstanceProfileInfoV")
    def profile_info_versioned(self, handle: Word, constant: int, result: Word) -> None:
        _, support = self._mig_gpu(handle, enabled=True)
        self._require_version(result, _PROFILE_V2)
        profile = _profile_for(support, constant)
        fields = (*_profile_fields(support, profile), f"MIG {profile.name}".encode())
        self.caller.pack("11I4xQ96s", result, _PROFILE_V2, *fields)

    @export(
        "nvmlDeviceGetGpuInstancePossiblePlacements",
        "nvmlDeviceGetGpuInstancePossiblePlacements_v2",
    )
    def placements(self, handle: Word, profile_id: int, result: Word, count: Word) -> None:
        _, support = self._mig_gpu(handle)
        self._require(caps.CONFIG, caps.MONITOR)
        profile = _profile(support, profile_id)
        self._write_placements(result, count, support.starts(profile), profile.size)

    @export("nvmlDeviceGetGpuInstanceRemainingCapacity")
    def capacity(self, handle: Word, profile_id: int, result: Word) -> None:
        gpu, support = self._mig_gpu(handle, enabled=True)
        self._require(caps.CONFIG)
        left = support.capacity(_profile(support, profile_id), mig.placements(gpu))
        self.caller.pack("I", result, left)

    @export("nvmlDeviceCreateGpuInstance")
    def create_instance(self, handle: Word, profile_id: int, result: Word) -> None:
        self._create_instance(handle, profile_id, None, result)

    @export("nvmlDeviceCreateGpuInstanceWithPlacement")
    def create_instance_at(self, handle: Word, profile_id: int, place: Word, result: Word) -> None:
        self._create_instance(handle, profile_id, self.caller.unpack("II", place), result)

    @export("nvmlGpuInstanceDestroy")
    def destroy_instance(self, handle: Word) -> None:
        gpu, instance = self._instance(handle)
        with self._change("nvmlGpuInstanceDestroy", gpu, f"gi{instance.id}") as boot:
            self._fail_if(Fault.MIG_DESTROY_BUSY, gpu, NvmlReturn.IN_USE)
            mig.destroy_instance(boot, *self._find_instance(handle))

    @export("nvmlDeviceGetGpuInstances")
    def instances(self, handle: Word, profile_id: int, result: Word, count: Word) -> None:
        gpu, support = self._mig_gpu(handle, enabled=True)
        self._require(caps.CONFIG)  # The kernel driver does not take the monitor's for this.
        profile = _profile(support, profile_id)
        handles = [_INSTANCE + gi.serial for gi in gpu.instances if gi.profile == profile]
        self._write_handles(result, count, handles)

    @export("nvmlDeviceGetGpuInstanceById")
    def instance_by_id(self, handle: Word, number: int, result: Word) -> None:
        gpu, _ = self._mig_gpu(handle, enabled=True)
        self._require(caps.CONFIG, caps.MONITOR)
        self._write_first(result, [_INSTANCE + i.serial for i in gpu.instances if i.id == number])

    @export("nvmlGpuInstanceGetInfo")
    def instance_info(self, handle: Word, result: Word) -> None:
        gpu, instance = self._instance(handle)
        fields = (instance.id, instance.profile.id, instance.start, instance.profile.size)
        self.caller.pack("Q4I", result, self._handle_of(gpu), *fields)

    # Compute instances

    @export("nvmlGpuInstanceGetComputeInstanceProfileInfo")
    def compute_profile_info(self, handle: Word, constant: int, engines: int, result: Word) -> None:
        self.caller.pack("9I", result, *self._compute_fields(handle, constant, engines)[:-1])

    @export("nvmlGpuInstanceGetComputeInstanceProfileInfoV")
    def compute_profile_info_versioned(
        self, handle: Word, constant: int, engines: int, result: Word
    ) -> None:
        self._require_version(result, _COMPUTE_PROFILE_V2)
        fields = self._compute_fields(handle, constant, engines)
        self.caller.pack("10I96s", result, _COMPUTE_PROFILE_V2, *fields)

    @export("nvmlGpuInstanceGetComputeInstancePossiblePlacements")
    def compute_placements(self, handle: Word, profile_id: int, result: Word, count: Word) -> None:
        profile = _compute_profile(*self._subscribe(handle), profile_id)
        self._write_placements(result, count, profile.starts, profile.slices)

    @export("nvmlGpuInstanceGetComputeInstanceRemainingCapacity")
    def compute_capacity(self, handle: Word, profile_id: int, result: Word) -> None:
        gpu, instance = self._subscribe(handle)
        free = mig.free_compute_starts(instance, _compute_profile(gpu, instance, profile_id))
        self.caller.pack("I", result, len(free))

    @export("nvmlGpuInstanceCreateComputeInstance")
    def create_compute(self, handle: Word, profile_id: int, result: Word) -> None:
        self._create_compute(handle, profile_id, None, result)

    @export("nvmlGpuInstanceCreateComputeInstanceWithPlacement")
    def create_compute_at(self, handle: Word, profile_id: int, place: Word, result: Word) -> None:
        self._create_compute(handle, profile_id, self.caller.unpack("II", place), result)

    @export("nvmlComputeInstanceDestroy")
    def destroy_compute(self, handle: Word) -> None:
        gpu, instance, compute = self._device(handle, _COMPUTE)
        self._subscribe(_INSTANCE + instance.serial)
        detail = f"gi{instance.id} ci{compute.id}"
        with self._change("nvmlComputeInstanceDestroy", gpu, detail) as boot:
            self._fail_if(Fault.MIG_DESTROY_BUSY, gpu, NvmlReturn.IN_USE)
            mig.destroy_compute(boot, self._find_device(handle, _COMPUTE))

    @export("nvmlGpuInstanceGetComputeInstances")
    def computes(self, handle: Word, profile_id: int, result: Word, count: Word) -> None:
        gpu, instance = self._subscribe(handle)
        profile = _compute_profile(gpu, instance, profile_id)
        handles = [_COMPUTE + ci.serial for ci in instance.computes if ci.profile == profile]
        self._write_handles(result, count, handles)

    @export("nvmlGpuInstanceGetComputeInstanceById")
    def compute_by_id(self, handle: Word, number: int, result: Word) -> None:
        computes = self._subscribe(handle)[1].computes
        self._write_first(result, [_COMPUTE + c.serial for c in computes if c.id == number])

    @export("nvmlComputeInstanceGetInfo_v2")
    def compute_info(self, handle: Word, result: Word) -> None:
        gpu, instance, compute = self._device(handle, _COMPUTE)
        fields = (compute.id, compute.profile.id, compute.start, compute.profile.slices)
        self.caller.pack("2Q4I", result, self._handle_of(gpu), _INSTANCE + instance.serial, *fields)

    # MIG devices

    @export("nvmlDeviceGetMaxMigDeviceCount")
    def max_devices(self, handle: Word, result: Word) -> None:
        gpu = self._gpu(handle)
        support = mig.support(gpu)
        self.caller.pack("I", result, support.whole.slices if support and gpu.mig else 0)

    @export("nvmlDeviceGetMigDeviceHandleByIndex")
    def device_by_index(self, handle: Word, index: int, result: Word) -> None:
        gpu, support = self._mig_gpu(handle)
        if index >= support.whole.slices:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        self._write_first(
            result, [_DEVICE + d.compute.serial for d in self._visible_devices(gpu)[index:]]
        )

    @export("nvmlDeviceGetHandleByUUID")
    def handle_by_uuid(self, text: Word, result: Word) -> None:
        self._require_init()
        wanted = self.caller.read_text(text)
        gpus = self._current_gpus()
        handles = [self._handle_of(gpu) for gpu in gpus if gpu.uuid == wanted] or [
            _DEVICE + device.compute.serial
            for gpu in gpus
            for device in self._visible_devices(gpu)
            if device.uuid == wanted
        ]
        self._write_first(result, handles)

    @export("nvmlDeviceIsMigDeviceHandle")
    def is_device(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, isinstance(self._gpu_or_device(handle), MigDevice))

    @export("nvmlDeviceGetGpuInstanceId")
    def instance_id(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, self._mig_device(handle).instance.id)

    @export("nvmlDeviceGetComputeInstanceId")
    def compute_id(self, handle: Word, result: Word) -> None:
        self.caller.pack("I", result, self._mig_device(handle).compute.id)

    @export("nvmlDeviceGetDeviceHandleFromMigDeviceHandle")
    def parent(self, handle: Word, result: Word) -> None:
        self.caller.pack("Q", result, self._handle_of(self._device(handle, _DEVICE).gpu))

    @export("nvmlDeviceGetAttributes_v2")
    def attributes(self, handle: Word, result: Word) -> None:
        _, instance, compute = self._mig_device(handle)
        shared, exclusive = instance.profile, compute.profile
        sizes = (shared.slices, exclusive.slices, shared.memory_mib)
        self.caller.pack("8IQ", result, exclusive.multiprocessors, *_engines(shared), *sizes)

    @export("nvmlDeviceGetName")
    def name(self, handle: Word, buffer: Word, size: int) -> None:
        if isinstance(device := self._gpu_or_device(handle), MigDevice):
            self._write_text(buffer, size, device.name)
        else:
            super().name(handle, buffer, size)

    @export("nvmlDeviceGetUUID")
    def uuid(self, handle: Word, buffer: Word, size: int) -> None:
        self._write_text(buffer, size, self._gpu_or_device(handle).uuid)

    @export("nvmlDeviceGetMemoryInfo")
    def memory(self, handle: Word, result: Word) -> None:
        if isinstance(device := self._gpu_or_device(handle), MigDevice):
            boot = self.machine.boot  # Compute instances share their GPU instance's memory.
            users = boot.allocations(DeviceNumber(boot.majors.caps, device.minors[0]))
            sensors = read_sensors(boot, device.gpu)._replace(allocated=sum(users.values()))
            self._write_memory(result, sensors, device.instance.profile.memory_mib * MIB)
        elif device.mig and not capable(self.machine, self.caller, caps.MONITOR):
            raise StatusError(NvmlReturn.NO_PERMISSION)  # The total is over everyone's instances.
        else:
            super().memory(handle, result)

    @export("nvmlVgpuTypeGetGpuInstanceProfileId")
    def vgpu_profile(self, type_id: int, result: Word) -> None:
        profile = self._vgpu_type(type_id).profile
        self.caller.pack("I", result, _NO_PROFILE if profile is None else profile)

    def _create_instance(
        self, handle: int, profile_id: int, place: Sequence[int] | None, result: int
    ) -> None:
        gpu, support = self._mig_gpu(handle, enabled=True)
        profile = _profile(support, profile_id, NvmlReturn.INVALID_ARGUMENT)
        start = _start(place, profile.size, result)
        with self._change(
            "nvmlDeviceCreateGpuInstance", gpu, _describe_placement(profile.name, start)
        ) as boot:
            instance = mig.create_instance(boot, gpu.address, profile, start)
        self.caller.pack("Q", result, _INSTANCE + instance.serial)

    def _create_compute(
        self, handle: int, profile_id: int, place: Sequence[int] | None, result: int
    ) -> None:
        gpu, instance = self._subscribe(handle)
        profile = _compute_profile(gpu, instance, profile_id)
        start = _start(place, profile.slices, result)
        detail = f"gi{instance.id} {_describe_placement(profile.name, start)}"
        with self._change("nvmlGpuInstanceCreateComputeInstance", gpu, detail) as boot:
            self._fail_if(Fault.MIG_CREATE_FAILS, gpu, NvmlReturn.INSUFFICIENT_RESOURCES)
            _, instance = self._find_instance(handle)
            compute = mig.create_compute(boot, gpu.address, instance, profile, start)
        self.caller.pack("Q", result, _COMPUTE + compute.serial)

    @contextmanager
    def _change(self, function: str, gpu: Gpu, detail: object) -> Iterator[BootState]:
        """Journal a change, check the caller's right to it, and turn its OSError into a status.

        This holds the machine's lock, so the body must not wait for the caller.
        """
        self.machine.record(function, f"{gpu.address} {detail}")
        self._require(caps.CONFIG)
        with self.machine.changing() as boot:
            if not self.caller.alive():
                raise ProcessLookupError("the caller ended before its change")
            try:
                yield boot
            except OSError as error:
                if error.errno not in _STATUSES:
                    raise
                raise StatusError(_STATUSES[error.errno]) from None

    def _fail_if(self, fault: Fault, gpu: Gpu, status: NvmlReturn) -> None:
        if self.machine.consume_transient_fault(fault, gpu):
            raise StatusError(status)

    def _require(self, *one_of: int) -> None:
        """Fail unless the caller has at least one of the capabilities with these minors."""
        if not any(capable(self.machine, self.caller, minor) for minor in one_of):
            raise StatusError(NvmlReturn.NO_PERMISSION)

    def _require_version(self, struct_at: int, version: int) -> None:
        if self.caller.unpack("I", struct_at) != (version,):
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)

    def _mig_gpu(self, handle: int, *, enabled: bool = False) -> tuple[Gpu, MigSupport]:
        gpu = self._gpu(handle)
        if not (support := mig.support(gpu)) or (enabled and not gpu.mig):
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        return gpu, support

    def _current_gpus(self) -> list[Gpu]:
        return [self.machine.boot.gpu_functions[gpu.address] for gpu in self._gpus]

    def _handle_of(self, gpu: Gpu) -> int:
        return FIRST_HANDLE + [known.address for known in self._gpus].index(gpu.address)

    def _visible_devices(self, gpu: Gpu) -> list[MigDevice]:
        if capable(self.machine, self.caller, caps.MONITOR):
            return mig.devices(gpu)
        return usable_devices(self.machine, self.caller, [gpu])

    def _find_instance(self, handle: int) -> tuple[Gpu, GpuInstance]:
        for gpu in self._current_gpus():
            for instance in gpu.instances:
                if handle == _INSTANCE + instance.serial:
                    return gpu, instance
        raise StatusError(NvmlReturn.INVALID_ARGUMENT)

    def _find_device(self, handle: int, kind: int) -> MigDevice:
        for gpu in self._current_gpus():
            for device in mig.devices(gpu):
                if handle == kind + device.compute.serial:
                    return device
        raise StatusError(NvmlReturn.INVALID_ARGUMENT)

    def _instance(self, handle: int) -> tuple[Gpu, GpuInstance]:
        self._require_init()
        gpu, instance = self._find_instance(handle)
        return self._gpu(self._handle_of(gpu)), instance

    def _subscribe(self, handle: int) -> tuple[Gpu, GpuInstance]:
        """Return a handle's GPU instance, if the caller may subscribe to it.

        Every command on compute instances goes through such a subscription. The kernel grants one
        only for that instance's own capability: mig/config is not enough.
        """
        gpu, instance = self._instance(handle)
        self._require(caps.minor_of(gpu, instance))
        return gpu, instance

    def _device(self, handle: int, kind: int) -> MigDevice:
        self._require_init()
        device = self._find_device(handle, kind)
        self._gpu(self._handle_of(device.gpu))  # An instance hangs or is lost with its GPU.
        return device

    def _gpu_or_device(self, handle: int) -> Gpu | MigDevice:
        return self._device(handle, _DEVICE) if handle >= _DEVICE else self._gpu(handle)

    def _mig_device(self, handle: int) -> MigDevice:
        if not isinstance(device := self._gpu_or_device(handle), MigDevice):
            raise StatusError(NvmlReturn.NOT_SUPPORTED)
        return device

    def _compute_fields(self, handle: int, constant: int, engines: int) -> tuple[int | bytes, ...]:
        gpu, instance = self._subscribe(handle)
        if engines or constant >= _COMPUTE_CONSTANTS:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        profile = _compute_profile(gpu, instance, constant)
        fields = (profile.id, profile.slices, len(profile.starts), profile.multiprocessors)
        return (*fields, *_engines(instance.profile), f"MIG {profile.name}".encode())

    def _write_first(self, result: int, handles: Sequence[int]) -> None:
        if not handles:
            raise StatusError(NvmlReturn.NOT_FOUND)
        self.caller.pack("Q", result, handles[0])

    def _write_handles(self, result: int, count: int, handles: Sequence[int]) -> None:
        if not result:
            raise StatusError(NvmlReturn.INVALID_ARGUMENT)
        self.caller.pack("I", count, len(handles))
        self.caller.pack(f"{len(handles)}Q", result, *handles)

    def _write_placements(self, result: int, count: int, starts: Sequence[int], size: int) -> None:
        self.caller.pack("I", count, len(starts))
        if result:
            self.caller.write(result, b"".join(struct.pack("<II", at, size) for at in starts))


def _profile(
    support: MigSupport, number: int, otherwise: NvmlReturn = NvmlReturn.NOT_SUPPORTED
) -> GpuInstanceProfile:
    """Return the profile with this id."""
    for profile in support.profiles:
        if profile.id == number:
            return profile
    raise StatusError(otherwise)


def _profile_for(support: MigSupport, constant: int) -> GpuInstanceProfile:
    """Return the profile for an NVML_GPU_INSTANCE_PROFILE_* constant."""
    for profile in support.profiles:
        if profile.constant == constant:
            return profile
    known = constant < _PROFILE_CONSTANTS
    raise StatusError(NvmlReturn.NOT_SUPPORTED if known else NvmlReturn.INVALID_ARGUMENT)


def _compute_profile(gpu: Gpu, instance: GpuInstance, number: int) -> ComputeProfile:
    support = mig.support(gpu)
    assert support
    for profile in support.compute_profiles(instance.profile):
        if profile.id == number:
            return profile
    raise StatusError(NvmlReturn.NOT_SUPPORTED)


def _profile_fields(support: MigSupport, profile: GpuInstanceProfile) -> tuple[int, ...]:
    peer_to_peer = 0
    counts = (profile.slices, support.capacity(profile), profile.multiprocessors)
    return (profile.id, peer_to_peer, *counts, *_engines(profile), profile.memory_mib)


def _engines(profile: GpuInstanceProfile) -> tuple[int, ...]:
    return profile.copy_engines, *profile.media_engines


def _start(place: Sequence[int] | None, size: int, result: int) -> int | None:
    """Check the arguments of a creation, and return the start that they ask for."""
    if not result or (place and place[1] != size):
        raise StatusError(NvmlReturn.INVALID_ARGUMENT)
    return place[0] if place else None


def _describe_placement(name: str, start: int | None) -> str:
    return name if start is None else f"{name} at {start}"
