"""NVIDIA's vGPUs: mediated devices on a GPU or its VFs, or else a type that is set on each VF."""

import errno
import re

from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import sysfs_parse, vfio
from gpusteward_lab.hardware.models import NvidiaModel, VgpuSupport, VgpuType
from gpusteward_lab.hardware.state import BootState, DeviceNumber, Gpu, Vgpu, lowest_free

_UUID = re.compile("([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}).?", re.DOTALL)


def support(boot: BootState, address: str) -> VgpuSupport | None:
    """Return the types of a function on which vGPUs can be made now."""
    if "nvidia_vgpu_vfio" not in boot.modules or boot.drivers.get(address) != "nvidia":
        return None
    function = boot.functions[address]
    offered = function.model.vgpu if isinstance(function.model, NvidiaModel) else None
    if not offered or bool(function.physical) == (offered.interface == "mdev"):
        return None
    return offered


def on_gpu(boot: BootState, gpu: str) -> dict[str, Vgpu]:
    return {name: vgpu for name, vgpu in boot.vgpus.items() if vgpu.gpu == gpu}


def room(boot: BootState, parent: str) -> dict[VgpuType, int]:
    """Return how many more of each type fit. A GPU has one size at a time, and a VF one vGPU."""
    if not (offered := support(boot, parent)):
        return {}
    physical = boot.functions[parent].physical
    gpu = boot.gpu_functions[physical or parent]
    made = on_gpu(boot, gpu.address).values()
    most = offered.gib
    if physical:
        most = int(physical in boot.groups and all(vgpu.parent != parent for vgpu in made))
    if gpu.driver != "nvidia":
        most = 0

    def left(kind: VgpuType) -> int:
        if (
            gpu.mig or kind.profile is not None
        ):  # In MIG mode only types that an instance backs fit.
            return len(_free_instances(boot, gpu, kind))
        return kind.most - len(made) if all(v.type.gib == kind.gib for v in made) else 0

    assert isinstance(gpu.model, NvidiaModel)
    return {kind: min(most, left(kind)) for kind in gpu.model.vgpu_types}


def _free_instances(boot: BootState, gpu: Gpu, kind: VgpuType) -> list[int]:
    taken = {vgpu.instance for vgpu in on_gpu(boot, gpu.address).values()}
    return [i.id for i in gpu.instances if i.profile.id == kind.profile and i.id not in taken]


def gpu_in_use(boot: BootState, address: str) -> bool:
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
    boot.groups[match[1]] = lowest_free(boot.groups.values())  # of its own, with no IOMMU behind


def remove_mdev(boot: BootState, name: str, written: str) -> None:
    if sysfs_parse.number(written):
        destroy(boot, name)


def set_type(boot: BootState, vf: str, written: str) -> None:
    wanted = sysfs_parse.number(written)
    if vfio.in_use(boot, vf):
        raise os_error(errno.EPERM)
    if not wanted:
        destroy(boot, vf)
    elif kind := next((kind for kind in room(boot, vf) if kind.id == wanted), None):
        _create(boot, vf, vf, kind)
    else:
        raise os_error(errno.EINVAL)


def set_unbind_lock(boot: BootState, address: str, written: str) -> None:
    """The write succeeds either way; only reading back tells whether the GPU was idle."""
    if sysfs_parse.line(written) not in ("0", "1"):
        raise os_error(errno.EINVAL)
    if sysfs_parse.line(written) == "0":
        boot.unbind_locks.discard(address)
    elif not gpu_in_use(boot, address):
        boot.unbind_locks.add(address)


def destroy(boot: BootState, name: str) -> None:
    """Remove a vGPU, once no VM has it."""
    vfio.unregister(boot, name)
    if (vgpu := boot.vgpus.pop(name, None)) and vgpu.parent != name:
        del boot.groups[name]


def _create(boot: BootState, name: str, parent: str, kind: VgpuType) -> None:
    if not room(boot, parent).get(kind):
        raise os_error(errno.EINVAL)
    gpu = boot.gpu_functions[boot.functions[parent].physical or parent]
    instance = min(_free_instances(boot, gpu, kind), default=None)
    boot.vgpus[name] = Vgpu(kind, parent, gpu.address, instance)
    boot.bindings[name] = next(boot.serials)
    vfio.register(boot, name)
