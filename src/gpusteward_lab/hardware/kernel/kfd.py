"""KFD's one lock for all of amdgpu's GPUs, as Linux 6.1 and 6.12 have it.

A reset holds the lock while it lasts, and an unbind until the module is loaded anew. Both stop the
queues of every KFD process on every GPU, and nothing starts those again. The flag that a fatal
error raises is the whole module's too.
"""

import errno

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import amdgpu
from gpusteward_lab.hardware.state import BootState, Gpu

_EHWPOISON = 133


def load(boot: BootState) -> None:
    """Reset KFD's state, as a new load of amdgpu does."""
    boot.faults[Fault.KFD_LOCKED] = frozenset()
    boot.xcp_devices = 0


def remove(boot: BootState, address: str) -> None:
    """Lock KFD because a GPU is unbound from amdgpu, unless KFD never accepted that GPU."""
    if not boot.has(Fault.NO_KFD, boot.gpu_functions[address]):
        stop_processes(boot)
        amd = (gpu.index for gpu in boot.gpus if gpu.model.driver == "amdgpu")
        boot.faults[Fault.KFD_LOCKED] = frozenset(amd)


def stop_processes(boot: BootState) -> None:
    """Stop the queues of every KFD process. The simulator only counts such stops."""
    boot.kfd_stops += 1


def is_locked(boot: BootState) -> bool:
    return boot.has(Fault.KFD_LOCKED) or boot.has(Fault.RESETTING)


def is_resetting(boot: BootState, gpu: Gpu) -> bool:
    """Return whether a GPU's hive is being reset."""
    return any(boot.has(Fault.RESETTING, member) for member in amdgpu.hive(boot, gpu))


def has_fatal_error(boot: BootState) -> bool:
    """Return whether amdgpu is resetting a GPU for an uncorrectable error."""
    return bool(boot.faults[Fault.ECC] & boot.faults[Fault.RESETTING])


def check_open(boot: BootState, number: DeviceNumber, gpu: Gpu | None) -> None:
    """Raise OSError if KFD's lock or a fatal error prevents opening this device."""
    if number.major == boot.majors.kfd and is_locked(boot):
        raise os_error(errno.EAGAIN if boot.spec.old_kfd else errno.EINVAL)
    if gpu and gpu.driver == "amdgpu" and has_fatal_error(boot):
        raise os_error(_EHWPOISON)
