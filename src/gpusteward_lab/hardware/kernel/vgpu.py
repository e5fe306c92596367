"""NVIDIA's vGPUs: mediated devices on a GPU or its VFs, or else a type that is set on each VF."""

import errno
import re

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import sysfs_parse, vfio
from gpusteward_lab.hardware.models import NvidiaModel, VgpuSupport, VgpuType
from gpusteward_lab.hardware.state import BootState, Gpu, GpuInstance, Vgpu, lowest_free

_UUID = re.compile("([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}).?", re.DOTALL)


def support(boot: BootState, address: str) -> VgpuSupport | None:
    """Return a function's vGPU types, or None if no vGPU can be created on it now."""
    if "nvidia_vgpu_vfio" not in boot.modules or boot.drivers.get(address) != "nvidia":
        return None
    function = boot.functions[address]
    vgpu_support = function.model.vgpu if isinstance(function.model, NvidiaModel) else None
    if not vgpu_support or bool(function.physfn) == (vgpu_support.interface == "mdev"):
        return None
    return vgpu_support


def on_gpu(boot: BootState, gpu: str) -> dict[str, Vgpu]:
    """Return the vGPUs of the GPU at this address, by name."""
    return {name: vgpu for name, vgpu in boot.vgpus.items() if vgpu.gpu == gpu}


def available_instances(boot: BootState, parent: str) -> dict[VgpuType, int]:
    """Return how many more of each type fit. A GPU has one size at a time, and a VF one vGPU."""
    if not (vgpu_support := support(boot, parent)):
        return {}
    physical = boot.functions[parent].physfn
    gpu = boot.gpu_functions[physical or parent]
    existing = on_gpu(boot, gpu.address).values()
    limit = vgpu_support.gib
    if physical:
        limit = int(
            physical in boot.iommu_groups and all(vgpu.parent != parent for vgpu in existing)
        )
    if gpu.driver != "nvidia":
        limit = 0
    unused_profiles: list[int | None] = [gi.profile.id for gi in _unused_instances(boot, gpu)]

    def remaining(kind: VgpuType) -> int:
        # In MIG mode only types that an instance backs fit.
        if gpu.mig or kind.profile is not None:
            return unused_profiles.count(kind.profile)
        return (
            kind.max_instances - len(existing)
            if all(v.type.gib == kind.gib for v in existing)
            else 0
        )

    assert isinstance(gpu.model, NvidiaModel)
    return {kind: min(limit, remaining(kind)) for kind in gpu.model.vgpu_types}


def _unused_instances(boot: BootState, gpu: Gpu) -> list[GpuInstance]:
    """Return the GPU instances that back no vGPU."""
    taken = {vgpu.instance for vgpu in on_gpu(boot, gpu.address).values()}
    return [instance for instance in gpu.instances if instance.id not in taken]


def gpu_in_use(boot: BootState, address: str) -> bool:
    """Return whether a process has the GPU open, or a VM has one of its vGPUs."""
    minor = boot.gpu_functions[address].minor
    return (minor is not None and boot.is_open(DeviceNumber(boot.majors.nvidia, minor))) or any(
        vfio.in_use(boot, name) for name in on_gpu(boot, address)
    )


def create_mdev(boot: BootState, parent: str, kind: VgpuType, written: str) -> None:
    if not (match := _UUID.fullmatch(written.lower())):
        raise os_error(errno.EINVAL)
    if match[1] in boot.vgpus:
        raise os_error(errno.EEXIST)
    _create(boot, match[1], parent, kind)
    boot.iommu_groups[match[1]] = lowest_free(
        boot.iommu_groups.values()
    )  # of its own, with no IOMMU behind


def remove_mdev(boot: BootState, name: str, written: str) -> None:
    if sysfs_parse.number(written):
        destroy(boot, name)


def set_type(boot: BootState, vf: str, written: str) -> None:
    """Take a write to a VF's `current_vgpu_type`. Writing 0 removes its vGPU."""
    wanted = sysfs_parse.number(written)
    if vfio.in_use(boot, vf):
        raise os_error(errno.EPERM)
    if not wanted:
        destroy(boot, vf)
    elif kind := next((kind for kind in available_instances(boot, vf) if kind.id == wanted), None):
        _create(boot, vf, vf, kind)
    else:
        raise os_error(errno.EINVAL)


def set_unbind_lock(boot: BootState, address: str, written: str) -> None:
    """Take a write to `unbindLock`, which takes the lock if the GPU is idle.

    The write succeeds either way; only reading back tells whether the GPU was idle.
    """
    if sysfs_parse.line(written) not in ("0", "1"):
        raise os_error(errno.EINVAL)
    if sysfs_parse.line(written) == "0":
        boot.unbind_locks.discard(address)
    elif not gpu_in_use(boot, address):
        boot.unbind_locks.add(address)


def destroy(boot: BootState, name: str) -> None:
    """Remove a vGPU, waiting until no VM has it open."""
    vfio.unregister(boot, name)
    if (vgpu := boot.vgpus.pop(name, None)) and vgpu.parent != name:
        del boot.iommu_groups[name]


def _create(boot: BootState, name: str, parent: str, kind: VgpuType) -> None:
    if not available_instances(boot, parent).get(kind):
        raise os_error(errno.EINVAL)
    gpu = boot.gpu_functions[boot.functions[parent].physfn or parent]
    backing = (gi.id for gi in _unused_instances(boot, gpu) if gi.profile.id == kind.profile)
    instance = min(backing, default=None)
    boot.vgpus[name] = Vgpu(kind, parent, gpu.address, instance)
    boot.bindings[name] = next(boot.serials)
    vfio.register(boot, name)
