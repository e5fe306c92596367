"""amdgpu's own reset, and the count of uncorrectable errors that outlasts it."""

import errno
from collections import Counter
from weakref import WeakKeyDictionary

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import amdgpu, kfd, reset
from gpusteward_lab.hardware.kmsg import INFO
from gpusteward_lab.hardware.state import BootState, DeviceNumber, Gpu, Task

# By the serial of a GPU's bind, since the driver counts from there.
_survived: WeakKeyDictionary[BootState, Counter[int]] = WeakKeyDictionary()


def errors(boot: BootState, gpu: Gpu) -> tuple[int, int]:
    """Return how many errors a reset has dealt with, and how many await one."""
    survived = _survived.get(boot, Counter())[boot.bindings[gpu.address]]
    return survived, int(boot.has(Fault.ECC, gpu))


def page_is_pending(boot: BootState, gpu: Gpu) -> bool:
    """The driver reserves a bad page once the buffer on it is freed. A reset frees none."""
    return bool(users(boot, gpu) & boot.bad_page_users.get(gpu.address, set()))


def users(boot: BootState, gpu: Gpu) -> set[Task]:
    own = {DeviceNumber(boot.majors.drm, device.render or 0) for device in gpu.drm}
    return {file.task for file in boot.open_files if file.number in own}


def recover_unasked(boot: BootState, gpu: Gpu) -> None:
    """End an uncorrectable error, as the reset does that amdgpu starts by itself."""
    if gpu.driver == "amdgpu" and boot.has(Fault.ECC, gpu):
        _survived.setdefault(boot, Counter())[boot.bindings[gpu.address]] += 1
        boot.faults[Fault.ECC] -= {gpu.index}


def recover(boot: BootState, gpu: Gpu) -> int:
    """Reset a GPU's hive, and return 0 or a negative errno."""
    members = [each for each in amdgpu.hive(boot, gpu) if each.driver == "amdgpu"]
    result = 0
    _say(boot, gpu, "GPU reset begin!")
    kfd.stop_processes(boot)
    for each in members:
        count = boot.recoveries[each.index] = boot.recoveries.get(each.index, 0) + 1
        _, waiting = errors(boot, each)
        try:
            reset.reset(boot, each.address)
        except OSError:
            result = -errno.ETIMEDOUT
            _say(boot, each, f"GPU reset({count}) failed")
        else:
            _survived.setdefault(boot, Counter())[boot.bindings[each.address]] += waiting
            _say(boot, each, f"GPU reset({count}) succeeded!")
    if result:
        _say(boot, gpu, f"GPU reset end with ret = {result}")
    return result


def _say(boot: BootState, gpu: Gpu, message: str) -> None:
    boot.log.print(f"amdgpu {gpu.address}: amdgpu: {message}", INFO, gpu.address)
