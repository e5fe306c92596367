"""KFD's one lock for all of amdgpu's GPUs, as Linux 6.1 and 6.12 have it.

A reset holds the lock while it lasts, and an unbind until the module is loaded anew. Both stop the
queues of every KFD process on every GPU, and nothing starts those again. The flag that a fatal
error raises is the whole module's too.
"""

import errno

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import amdgpu
from gpusteward_lab.hardware.state import BootState, DeviceNumber, Gpu

_EHWPOISON = 133


def load(boot: BootState) -> None:
    """Start afresh, as a new load of the module does."""
    boot.faults[Fault.KFD_LOCKED] = frozenset()
    boot.xcp_devices = 0


def remove(boot: BootState, address: str) -> None:
    """Take a GPU off amdgpu. One that KFD has not accepted leaves it as it is."""
    if not boot.has(Fault.NO_KFD, boot.gpu_functions[address]):
        stop_processes(boot)
        amd = (gpu.index for gpu in boot.gpus if gpu.model.driver == "amdgpu")
        boot.faults[Fault.KFD_LOCKED] = frozenset(amd)


def stop_processes(boot: BootState) -> None:
    boot.kfd_stops += 1


def is_locked(boot: BootState) -> bool:
    return boot.has(Fault.KFD_LOCKED) or boot.has(Fault.RESETTING)


def is_resetting(boot: BootState, gpu: Gpu) -> bool:
    return any(boot.has(Fault.RESETTING, member) for member in amdgpu.hive(boot, gpu))


def has_fatal_error(boot: BootState) -> bool:
    """An uncorrectable error for which amdgpu resets a GPU counts until that reset has worked."""
    return bool(boot.faults[Fault.ECC] & boot.faults[Fault.RESETTING])


def check_open(boot: BootState, number: DeviceNumber, gpu: Gpu | None) -> None:
    if number.major == boot.majors.kfd and is_locked(boot):
        raise os_error(errno.EAGAIN if boot.spec.old_kfd else errno.EINVAL)
    if gpu and gpu.driver == "amdgpu" and has_fatal_error(boot):
        raise os_error(_EHWPOISON)
