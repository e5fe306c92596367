"""What a GPU's sensors show. A GPU idles, unless the fault `busy` stands for a workload."""

from typing import NamedTuple

from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.models import MIB, NvidiaModel
from gpusteward_lab.hardware.state import BootState, Gpu, Task

_LEFT_FREE = 16 * MIB


class Sensors(NamedTuple):
    """One reading of a GPU's sensors."""

    percent: int
    degrees: int
    watts: int
    megahertz: int
    allocated: int = 0  # bytes, by processes that the simulator knows

    def memory_used(self, total: int) -> int:
        return max(total - _LEFT_FREE, 0) if self.percent else min(self.allocated, total)


_IDLE, _BUSY = Sensors(0, 35, 60, 345), Sensors(100, 75, 300, 1410)


def read_sensors(boot: BootState, gpu: Gpu) -> Sensors:
    if boot.has(Fault.BUSY, gpu):
        return _BUSY
    return _IDLE._replace(allocated=sum(allocations(boot, gpu).values()))


def allocations(boot: BootState, gpu: Gpu) -> dict[Task, int]:
    """Return the bytes of each process that computes on a GPU."""
    if gpu.minor is not None:
        return boot.allocations(DeviceNumber(boot.majors.nvidia, gpu.minor))
    renders = (device.render for device in gpu.drm if device.render)
    return boot.allocations(*(DeviceNumber(boot.majors.drm, minor) for minor in renders))


def host_memory_used(boot: BootState) -> int:
    """Return the bytes that processes have on GPUs that compute in the host's memory."""
    unified = (
        gpu
        for gpu in boot.gpus
        if gpu.model.integrated or (isinstance(gpu.model, NvidiaModel) and gpu.model.unified_memory)
    )
    return sum(size for gpu in unified for size in allocations(boot, gpu).values())


def read_counters(boot: BootState, gpu: Gpu, gt: int = 0) -> tuple[float, float]:
    """Return a GPU's energy in joules, and the idle time of one of its GTs in seconds.

    The present load is taken to have lasted since the previous reading.
    """
    now, sensors, key = boot.clock(), read_sensors(boot, gpu), f"{gpu.address} gt{gt}"
    video = boot.has(Fault.VIDEO_BUSY, gpu) and gt == int(gpu.model.media_gt)
    working = video or (sensors.percent and gt == 0)
    since, joules, idle = boot.counters.get(key, (now, 0.0, 0.0))
    joules, idle = joules + sensors.watts * (now - since), idle + (now - since) * (not working)
    boot.counters[key] = now, joules, idle
    return joules, idle
