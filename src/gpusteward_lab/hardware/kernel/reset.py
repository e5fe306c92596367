"""What a reset does to a GPU."""

import errno

from gpusteward_lab.hardware.faults import ENDED_BY_RESET, Fault
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.kernel import mig, sysfs_parse
from gpusteward_lab.hardware.state import BootState


def reset(boot: BootState, address: str) -> None:
    """Reset a GPU. Raises OSError if it does not come back, as when no method of reset works."""
    gpu = boot.gpu_functions[address]
    if boot.has(Fault.OFF_BUS, gpu) or boot.has(Fault.RESET_FAILS, gpu):
        raise os_error(errno.ENOTTY)
    boot.resets[address] += 1
    reinitialise(boot, address)
    if not boot.has(Fault.MIG_RESET_IGNORED, gpu):
        mig.reset(boot, address)


def reinitialise(boot: BootState, address: str) -> None:
    """End the faults that a reset ends. Unbinding a GPU and starting it anew does so too."""
    gpu = boot.gpu_functions.get(address)
    if gpu and gpu in boot.gpus and not boot.has(Fault.RESET_FAILS, gpu):
        for fault in ENDED_BY_RESET:
            boot.faults[fault] -= {gpu.index}


def store(boot: BootState, address: str, written: str) -> None:
    """Take a write to the PCI attribute `reset`, which never checks whether the GPU is in use."""
    if sysfs_parse.number(written) != 1:
        raise os_error(errno.EINVAL)
    reset(boot, address)
