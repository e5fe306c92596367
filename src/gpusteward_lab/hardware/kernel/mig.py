"""MIG in NVIDIA's kernel driver: the mode and the instances. GPUs are named by PCI address."""

import errno
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import caps
from gpusteward_lab.hardware.kernel.inforom import Inforom
from gpusteward_lab.hardware.mig_profiles import (
    ComputeProfile,
    GpuInstanceProfile,
    MigSupport,
    Placement,
    unoccupied,
)
from gpusteward_lab.hardware.models import NvidiaModel
from gpusteward_lab.hardware.state import (
    BootState,
    ComputeInstance,
    Gpu,
    GpuInstance,
    Task,
    digest,
    lowest_free,
)


class MigDevice(NamedTuple):
    """A compute instance, which programs use in place of a GPU."""

    gpu: Gpu
    instance: GpuInstance
    compute: ComputeInstance

    @property
    def name(self) -> str:
        return f"{self.gpu.model.product} MIG {self.compute.profile.name}"

    @property
    def uuid(self) -> str:
        place = (self.instance.id, self.compute.id, self.compute.profile.name)
        return f"MIG-{uuid.UUID(bytes=digest(self.gpu.uuid, *place), version=5)}"

    @property
    def minors(self) -> tuple[int, int]:
        """The minors of the two capabilities that a process needs to use this device."""
        return caps.minor_of(self.gpu, self.instance), caps.minor_of(*self)


def support(gpu: Gpu) -> MigSupport | None:
    """Return a GPU's MIG profiles, or None if it has no MIG."""
    return gpu.model.mig if isinstance(gpu.model, NvidiaModel) else None


def devices(gpu: Gpu) -> list[MigDevice]:
    return [MigDevice(gpu, gi, ci) for gi in gpu.instances for ci in gi.computes]


def placements(gpu: Gpu) -> list[Placement]:
    return [Placement(instance.profile, instance.start) for instance in gpu.instances]


def power_on(boot: BootState, inforom: Inforom) -> None:
    """Set each GPU's MIG mode as its InfoROM has it."""
    for gpu in boot.gpus:
        on = inforom.mig_modes.get(gpu.uuid, gpu.mig)
        _update(boot, gpu.address, mig=on, mig_pending=on)


def unbind(boot: BootState, address: str) -> None:
    """Drop a GPU's instances as its driver goes, and the mode unless the InfoROM keeps it."""
    if (gpu := boot.gpu_functions.get(address)) and (mig_support := support(gpu)):
        _update(boot, address, instances=())
        if not mig_support.needs_reset:
            _update(boot, address, mig=False, mig_pending=False)


def request_mode(boot: BootState, inforom: Inforom, address: str, *, on: bool) -> None:
    """Set a GPU's pending MIG mode."""
    gpu = boot.gpu_functions[address]
    if gpu.instances and not on:
        raise os_error(errno.EBUSY)
    _update(boot, address, mig_pending=on)
    if (mig_support := support(gpu)) and mig_support.needs_reset:
        inforom.store_mig_mode(gpu.uuid, on=on)


def has_clients(boot: BootState, address: str, *, ignoring: Sequence[Task | None] = ()) -> bool:
    """Return whether a process, a module or a vGPU uses the GPU, which prevents a reset.

    Fabric Manager does not count, since it takes part in a reset.
    """
    gpu = boot.gpu_functions[address]
    node = (boot.majors.nvidia, gpu.minor)
    users = {file.task for file in boot.open_files if file.number == node}.difference(ignoring)
    return (
        boot.has(Fault.KERNEL_CLIENT, gpu)
        or any(vgpu.gpu == address for vgpu in boot.vgpus.values())
        or any(task.name != "nv-fabricmanager" for task in users)
    )


def reset(boot: BootState, address: str) -> None:
    """End all instances, and let the pending mode take effect."""
    _update(boot, address, mig=boot.gpu_functions[address].mig_pending, instances=())


def create_instance(
    boot: BootState, address: str, profile: GpuInstanceProfile, start: int | None = None
) -> GpuInstance:
    """Create a GPU instance.

    Without `start`, the driver takes the last free place, whatever may be wanted next.
    """
    gpu = boot.gpu_functions[address]
    mig_support = support(gpu)
    assert mig_support
    start = _choose_start(
        mig_support.starts(profile), mig_support.free_starts(profile, placements(gpu))[::-1], start
    )
    instance = GpuInstance(
        mig_support.instance_id(profile, start), profile, start, next(boot.serials)
    )
    _update(boot, address, instances=(*gpu.instances, instance))
    return instance


def destroy_instance(boot: BootState, gpu: Gpu, instance: GpuInstance) -> None:
    backs = any((v.gpu, v.instance) == (gpu.address, instance.id) for v in boot.vgpus.values())
    if instance.computes or backs or _is_open(boot, caps.minor_of(gpu, instance)):
        raise os_error(errno.EBUSY)
    _update(boot, gpu.address, instances=tuple(i for i in gpu.instances if i != instance))


def free_compute_starts(instance: GpuInstance, profile: ComputeProfile) -> list[int]:
    spans = [(compute.start, compute.profile.slices) for compute in instance.computes]
    return unoccupied(profile.starts, profile.slices, spans)


def create_compute(
    boot: BootState,
    address: str,
    instance: GpuInstance,
    profile: ComputeProfile,
    start: int | None = None,
) -> ComputeInstance:
    start = _choose_start(profile.starts, free_compute_starts(instance, profile), start)
    number = lowest_free(other.id for other in instance.computes)
    compute = ComputeInstance(number, profile, start, next(boot.serials))
    _set_computes(boot, address, instance, (*instance.computes, compute))
    return compute


def destroy_compute(boot: BootState, device: MigDevice) -> None:
    gpu, instance, compute = device
    if _is_open(boot, caps.minor_of(*device)):
        raise os_error(errno.EBUSY)
    _set_computes(boot, gpu.address, instance, tuple(c for c in instance.computes if c != compute))


def create_boot_layout(boot: BootState) -> None:
    """Create the spec's instances on each GPU in MIG mode, each with one compute instance."""
    spec = boot.spec
    for gpu in boot.driven_by("nvidia"):
        if gpu.mig and (mig_support := support(gpu)):
            copied = spec.places and mig_support.fits(spec.places[gpu.index].instances)
            for profile, start in copied or mig_support.arrange(spec.mig_layout) or ():
                instance = create_instance(boot, gpu.address, profile, start)
                create_compute(
                    boot, gpu.address, instance, mig_support.compute_profiles(profile)[-1]
                )


def _choose_start(possible: Sequence[int], free: Sequence[int], wanted: int | None) -> int:
    """Return the wanted start, or else the first that is free. Raises OSError."""
    if wanted is not None and wanted not in possible:
        raise os_error(errno.EINVAL)
    if (start := next((place for place in free if wanted in (None, place)), None)) is None:
        raise os_error(errno.ENOSPC)
    return start


def _is_open(boot: BootState, minor: int) -> bool:
    return boot.is_open(DeviceNumber(boot.majors.caps, minor))


def _set_computes(
    boot: BootState, address: str, instance: GpuInstance, computes: tuple[ComputeInstance, ...]
) -> None:
    instances = [
        replace(other, computes=computes) if other.id == instance.id else other
        for other in boot.gpu_functions[address].instances
    ]
    _update(boot, address, instances=tuple(instances))


def _update(boot: BootState, address: str, **changes: object) -> None:
    boot.gpu_functions[address] = replace(boot.gpu_functions[address], **changes)
