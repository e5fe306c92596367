"""amdgpu's RAS: uncorrectable errors, bad pages, and the driver's own GPU recovery."""

import errno

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import amdgpu, kfd, reset
from gpusteward_lab.hardware.kmsg import INFO
from gpusteward_lab.hardware.state import BootState, Gpu


def errors(boot: BootState, gpu: Gpu) -> tuple[int, int]:
    """Return how many uncorrectable errors a reset has dealt with, and how many await one.

    The driver counts from the GPU's bind.
    """
    recovered = boot.recovered_errors[boot.bindings[gpu.address]]
    return recovered, int(boot.has(Fault.ECC, gpu))


def page_is_pending(boot: BootState, gpu: Gpu) -> bool:
    """Return whether a bad page is still in use.

    The driver reserves a bad page once the buffer on it is freed. A reset frees none.
    """
    return bool(amdgpu.render_node_users(boot, gpu) & boot.bad_page_users.get(gpu.address, set()))


def auto_recover(boot: BootState, gpu: Gpu) -> None:
    """End an uncorrectable error, as the reset does that amdgpu starts by itself."""
    if gpu.driver == "amdgpu" and boot.has(Fault.ECC, gpu):
        boot.recovered_errors[boot.bindings[gpu.address]] += 1
        boot.faults[Fault.ECC] -= {gpu.index}


def recover(boot: BootState, gpu: Gpu) -> int:
    """Reset a GPU's hive, and return 0 or a negative errno."""
    members = [member for member in amdgpu.hive(boot, gpu) if member.driver == "amdgpu"]
    result = 0
    _log(boot, gpu, "GPU reset begin!")
    kfd.stop_processes(boot)
    for member in members:
        count = boot.recoveries[member.index] = boot.recoveries.get(member.index, 0) + 1
        _, pending = errors(boot, member)
        try:
            reset.reset(boot, member.address)
        except OSError:
            result = -errno.ETIMEDOUT
            _log(boot, member, f"GPU reset({count}) failed")
        else:
            boot.recovered_errors[boot.bindings[member.address]] += pending
            _log(boot, member, f"GPU reset({count}) succeeded!")
    if result:
        _log(boot, gpu, f"GPU reset end with ret = {result}")
    return result


def _log(boot: BootState, gpu: Gpu, message: str) -> None:
    boot.log.print(f"amdgpu {gpu.address}: amdgpu: {message}", INFO, gpu.address)
