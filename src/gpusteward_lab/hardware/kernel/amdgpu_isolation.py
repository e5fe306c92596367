"""amdgpu's process isolation and cleaner shader, as amdgpu_gfx.c has them in Linux 6.12 and 7.2."""

import errno

from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import kfd, sysfs_parse
from gpusteward_lab.hardware.models import AmdModel
from gpusteward_lab.hardware.state import BootState, Gpu

_MAX_XCP = 8
# By gfx target, the first MEC firmware with which the driver enables the shader.
_CLEANER_FIRMWARE = {90010: 88, 90402: 153, 110501: 26}


def has_cleaner_shader(gpu: Gpu) -> bool:
    assert isinstance(gpu.model, AmdModel)
    first = _CLEANER_FIRMWARE.get(gpu.model.gfx_target)
    return first is not None and gpu.model.firmware["mec"] >= first


def modes(boot: BootState, gpu: Gpu) -> list[int]:
    """Return `enforce_isolation` for each present partition.

    A repartition hides the values of the other partitions, and keeps them.
    """
    return boot.isolation.get(gpu.address, [0] * _MAX_XCP)[: _partition_count(gpu)]


def set_modes(boot: BootState, address: str, written: str) -> None:
    """Take a write to `enforce_isolation`: a value for each partition. Any more are ignored."""
    count = _partition_count(boot.gpu_functions[address])
    values = sysfs_parse.line(written).split(" ")[:count]
    if len(values) != count or not set(values) <= set("0123"):
        raise os_error(errno.EINVAL)
    boot.isolation.setdefault(address, [0] * _MAX_XCP)[:count] = map(int, values)


def run_cleaner_shader(boot: BootState, address: str, written: str) -> None:
    """Take a write to `run_cleaner_shader`: the number of a partition."""
    gpu = boot.gpu_functions[address]
    if kfd.is_resetting(boot, gpu):
        raise os_error(errno.EPERM)
    if (partition := sysfs_parse.number(written)) >= _partition_count(gpu):
        raise os_error(errno.EINVAL)
    if has_cleaner_shader(gpu):
        boot.cleaner_shader_runs[address, partition] += 1


def _partition_count(gpu: Gpu) -> int:
    return sum(device.active for device in gpu.drm) if gpu.partition else 1
