"""How each GPU is divided or shared, and who has which part, whatever the means. No I/O."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from gpusteward.api.layout import Slice
from gpusteward.api.meta import Model
from gpusteward.api.node import DeviceStatus, GPUStatus

WHOLE, PF, VF = "whole", "PF", "VF"

State = Literal["offered", "withheld", "failing", "kept", "new"]


class Segment(Model, frozen=True, omit_defaults=False):
    """A partition, a vGPU, a function or the whole GPU. Those with one start share their room."""

    profile: str
    start: int = 0
    size: int = 1
    state: State = "offered"
    replicas: int = 1
    mps: bool = False
    used: int = 0  # replicas
    pods: tuple[str, ...] = ()


class GpuLayout(Model, frozen=True, omit_defaults=False):
    vendor: str
    index: int
    width: int
    parts: tuple[Segment, ...]

    @property
    def plain(self) -> bool:
        """There is nothing to draw: at most one pod has all of it."""
        return [(each.size, each.replicas) for each in self.parts] == [(self.width, 1)] and (
            self.parts[0].profile != VF
        )


def gpu_layouts(gpus: Sequence[GPUStatus]) -> dict[str, GpuLayout]:
    """Return each physical GPU's, by address. A virtual function is a part of its parent's."""
    return {gpu.address: division(gpu, gpus) for gpu in gpus if not gpu.pci.parent}


def division(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> GpuLayout:
    if gpu.vgpus:
        width, parts = _of_vgpus(gpu)
    elif vfs := [each for each in gpus if each.pci.parent == gpu.address]:
        functions = [_whole(gpu, PF)] * _serves(gpu) + [_whole(each, VF) for each in vfs]
        width, parts = len(functions), side_by_side(functions)
    elif gpu.slices or (gpu.mig and gpu.mig.enabled):
        width, parts = gpu.width, tuple(_of_slice(gpu, each) for each in gpu.slices)
    else:
        width, parts = 1, (_whole(gpu, WHOLE),)
    return placed(gpu, width, parts)


def placed(gpu: GPUStatus, width: int, parts: Iterable[Segment]) -> GpuLayout:
    ordered = tuple(sorted(parts, key=lambda each: each.start))
    reach = max((each.start + each.size for each in ordered), default=1)
    return GpuLayout(gpu.vendor, gpu.index, max(width, reach), ordered)


def side_by_side(parts: Iterable[Segment]) -> tuple[Segment, ...]:
    row: list[Segment] = []
    for each in parts:
        row.append(replace(each, start=row[-1].start + row[-1].size if row else 0))
    return tuple(row)


def vgpu_sizes(gpu: GPUStatus, vgpus: Mapping[str, int]) -> tuple[int, dict[str, int]]:
    """Return a width, and how much of it one vGPU of each type takes."""
    fit = {name: (gpu.vgpu_types or {}).get(name) or sum(vgpus.values()) or 1 for name in vgpus}
    width = math.lcm(*fit.values())
    return width, {name: width // most for name, most in fit.items()}


def _of_vgpus(gpu: GPUStatus) -> tuple[int, tuple[Segment, ...]]:
    width, sizes = vgpu_sizes(gpu, gpu.vgpus)

    def parts() -> Iterator[Segment]:
        for name, count in gpu.vgpus.items():
            own = (each for each in gpu.devices if each.resource.endswith(name))
            for _ in range(count):
                yield _filled(Segment(name, size=sizes[name]), gpu, next(own, None))

    return width, side_by_side(parts())


def _of_slice(gpu: GPUStatus, each: Slice) -> Segment:
    part = Segment(each.profile, each.start, each.size)
    if not each.device:
        return replace(part, state="failing")
    device = next((device for device in gpu.devices if device.id == each.device), None)
    if gpu.merged and gpu.devices:  # whoever has one of its slices has them all
        device = replace(device or gpu.devices[0], holders=gpu.holders)
    return _filled(part, gpu, device)


def _whole(gpu: GPUStatus, profile: str) -> Segment:
    return _filled(Segment(profile), gpu, gpu.devices[0] if _serves(gpu) else None)


def _serves(gpu: GPUStatus) -> bool:
    return bool(gpu.devices and (gpu.mode or gpu.holders))


def _filled(part: Segment, gpu: GPUStatus, device: DeviceStatus | None) -> Segment:
    if device is None:
        return replace(part, state="withheld")
    failing = not device.healthy and gpu.verdict is not None and not gpu.usable
    return replace(
        part,
        state="failing" if failing else "offered",
        replicas=device.share.replicas,
        mps=device.share.strategy == "mps",
        used=sum(map(len, device.held_replicas.values())) or len(device.holders),
        pods=device.holders,
    )
