"""What a GPU's sensors show. It idles, unless the fault `busy` stands for somebody's work."""

import time
from typing import NamedTuple

from gpusteward_lab.hardware.boot import Boot, Gpu
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.models import MIB

_LEFT_FREE = 16 * MIB


class Load(NamedTuple):
    percent: int
    degrees: int
    watts: int
    megahertz: int

    def memory_used(self, total: int) -> int:
        return max(total - _LEFT_FREE, 0) if self.percent else 0


_IDLE, _BUSY = Load(0, 35, 60, 345), Load(100, 75, 300, 1410)


def load(boot: Boot, gpu: Gpu) -> Load:
    return _BUSY if boot.has(Fault.BUSY, gpu) else _IDLE


def totals(boot: Boot, gpu: Gpu, gt: int = 0) -> tuple[float, float]:
    """Return its joules, and a GT's idle seconds. The time since the last look counts as now."""
    now, state, meter = time.monotonic(), load(boot, gpu), f"{gpu.address} gt{gt}"
    video = boot.has(Fault.VIDEO_BUSY, gpu) and gt == int(gpu.model.media_gt)
    working = video or (state.percent and gt == 0)
    since, joules, idle = boot.meters.get(meter, (now, 0.0, 0.0))
    joules, idle = joules + state.watts * (now - since), idle + (now - since) * (not working)
    boot.meters[meter] = now, joules, idle
    return joules, idle
