"""One model of how a GPU is divided or shared, and which pods have which segment. No I/O.

It covers MIG, compute partitions, vGPUs, virtual functions, time-slicing and MPS alike.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from gpusteward.api.layouts import Slice
from gpusteward.api.meta import Model
from gpusteward.api.node import DeviceStatus, GPUStatus

WHOLE, PF, VF = "whole", "PF", "VF"  # the profiles of segments that have none of their own
SegmentState = Literal["offered", "withheld", "failing", "kept", "new"]


class Segment(Model, frozen=True, omit_defaults=False):
    """A partition, vGPU, PCI function or whole GPU. Segments with one start share the space."""

    profile: str
    start: int = 0
    size: int = 1
    state: SegmentState = "offered"
    replicas: int = 1
    mps: bool = False
    used: int = 0  # replicas
    pods: tuple[str, ...] = ()


class GpuLayout(Model, frozen=True, omit_defaults=False):
    """The segments of one physical GPU, in order. `width` is in the unit of their sizes."""

    vendor: str
    index: int
    width: int
    parts: tuple[Segment, ...]

    @property
    def is_whole(self) -> bool:
        """Whether the GPU is neither divided nor shared, so that there is nothing to draw."""
        shapes = [(segment.size, segment.replicas) for segment in self.parts]
        return shapes == [(self.width, 1)] and self.parts[0].profile != VF


def gpu_layouts(gpus: Sequence[GPUStatus]) -> dict[str, GpuLayout]:
    """Return the layout of each physical GPU, by address."""
    return {gpu.address: gpu_layout(gpu, gpus) for gpu in gpus if not gpu.pci.parent}


def gpu_layout(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> GpuLayout:
    """Return a GPU's layout. Its virtual functions, which are among `gpus`, are segments of it."""
    if gpu.vgpus:
        return _vgpu_layout(gpu)
    if vfs := [other for other in gpus if other.pci.parent == gpu.address]:
        functions = [_function_segment(gpu, PF)] * _is_offered(gpu)
        functions += (_function_segment(vf, VF) for vf in vfs)
        return make_layout(gpu, len(functions), side_by_side(functions))
    if gpu.slices or (gpu.mig and gpu.mig.enabled):
        return make_layout(gpu, gpu.width, (_slice_segment(gpu, slice) for slice in gpu.slices))
    return make_layout(gpu, 1, [_function_segment(gpu, WHOLE)])


def make_layout(gpu: GPUStatus, width: int, segments: Iterable[Segment]) -> GpuLayout:
    """Return a layout of these segments, which is wider than `width` if they need that."""
    ordered = tuple(sorted(segments, key=lambda segment: segment.start))
    end = max((segment.start + segment.size for segment in ordered), default=1)
    return GpuLayout(gpu.vendor, gpu.index, max(width, end), ordered)


def side_by_side(segments: Iterable[Segment]) -> tuple[Segment, ...]:
    """Start each segment where the one before ends."""
    row: list[Segment] = []
    for segment in segments:
        row.append(replace(segment, start=row[-1].start + row[-1].size if row else 0))
    return tuple(row)


def vgpu_sizes(gpu: GPUStatus, vgpus: Mapping[str, int]) -> tuple[int, dict[str, int]]:
    """Return a width for the GPU, and how much of that width one vGPU of each type takes."""
    fit = {name: (gpu.vgpu_types or {}).get(name) or sum(vgpus.values()) or 1 for name in vgpus}
    width = math.lcm(*fit.values())
    return width, {name: width // count for name, count in fit.items()}


def _vgpu_layout(gpu: GPUStatus) -> GpuLayout:
    width, sizes = vgpu_sizes(gpu, gpu.vgpus)
    segments = []
    for name, count in gpu.vgpus.items():
        devices = (device for device in gpu.devices if device.resource.endswith(name))
        for _ in range(count):
            segments.append(_with_usage(Segment(name, size=sizes[name]), gpu, next(devices, None)))
    return make_layout(gpu, width, side_by_side(segments))


def _slice_segment(gpu: GPUStatus, slice: Slice) -> Segment:
    segment = Segment(slice.profile, slice.start, slice.size)
    if not slice.device:
        return replace(segment, state="failing")
    device = next((device for device in gpu.devices if device.id == slice.device), None)
    if gpu.merged and gpu.devices:  # whoever has one of its slices has them all
        device = replace(device or gpu.devices[0], holders=gpu.holders)
    return _with_usage(segment, gpu, device)


def _function_segment(gpu: GPUStatus, profile: str) -> Segment:
    return _with_usage(Segment(profile), gpu, gpu.devices[0] if _is_offered(gpu) else None)


def _is_offered(gpu: GPUStatus) -> bool:
    return bool(gpu.devices and (gpu.mode or gpu.holders))


def _with_usage(segment: Segment, gpu: GPUStatus, device: DeviceStatus | None) -> Segment:
    """Add the health, replicas and pods of the device that the segment is offered as."""
    if device is None:
        return replace(segment, state="withheld")
    failing = not device.healthy and gpu.verdict is not None and not gpu.usable
    return replace(
        segment,
        state="failing" if failing else "offered",
        replicas=device.share.replicas,
        mps=device.share.strategy == "mps",
        used=sum(map(len, device.held_replicas.values())) or len(device.holders),
        pods=device.holders,
    )
