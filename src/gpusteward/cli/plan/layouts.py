"""Predicts each GPU's layout once a plan has run, and which of its segments are kept. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import field, structs

from gpusteward.agent.plan.inputs import PlanInput, Target, makes_vgpus
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.targets import resolve_targets
from gpusteward.api.actions import Trait
from gpusteward.api.layouts import Slice
from gpusteward.api.meta import Model
from gpusteward.api.node import DeviceStatus, GPUStatus, PciStatus
from gpusteward.api.profile import CONTAINER, MAX_REPLICAS, VGPU
from gpusteward.api.steps import Step
from gpusteward.cli.layouts import (
    PF,
    VF,
    WHOLE,
    GpuLayout,
    Segment,
    gpu_layout,
    make_layout,
    side_by_side,
    vgpu_sizes,
)


class LayoutChange(Model, frozen=True, omit_defaults=False):
    """One GPU's layout before and after a plan."""

    address: str
    before: GpuLayout = field(name="now")
    after: GpuLayout = field(name="then")


def layout_changes(node: PlanInput, plan: Plan) -> Iterator[LayoutChange]:
    """Yield the GPUs that the plan changes, unless they are whole both before and after."""
    changed = {gpu for step in plan.steps if not step.has(Trait.MAINTENANCE) for gpu in step.gpus}
    changed |= {gpu.pci.parent for gpu in node.gpus if gpu.address in changed}
    # Offering one more function takes no step.
    changed |= {
        gpu.pci.parent or gpu.address
        for gpu in node.gpus
        if bool(gpu.mode) != bool(plan.targets[gpu.address].mode)
    }
    functions = [function for gpu in node.gpus for function in _functions_after(gpu, plan)]
    desired = dict(plan.targets)
    if plan.desired and functions != list(node.gpus):
        with_new_vfs = resolve_targets(replace(node, gpus=functions), plan.desired)
        desired |= {vf.address: with_new_vfs[vf.address] for vf in functions if vf.pci.parent}
    predictor = _LayoutPredictor(plan, desired, functions)
    for gpu in node.gpus:
        if gpu.address in changed and not gpu.pci.parent:
            before, after = gpu_layout(gpu, node.gpus), predictor.layout(gpu)
            if after and not (before.is_whole and after.is_whole):
                yield LayoutChange(gpu.address, before, after)


def offers_nothing(node: PlanInput, plan: Plan) -> bool:
    """Whether the node would have no device at all once the plan has run."""
    driverless = {step.vendor for step in plan.steps if step.action == "StopDriver"}
    driverless -= {step.vendor for step in plan.steps if step.action == "StartDriver"}

    def has_devices(gpu: GPUStatus) -> bool:
        target = plan.targets[gpu.address]
        if target.mode is None:  # its virtual functions may have yet to be made
            return bool(target.vfs) and target.vfs != gpu.pci.vfs
        return target.on_vfio or not (target.empty or gpu.vendor in driverless)

    return not any(has_devices(gpu) for gpu in node.gpus if not gpu.pci.lost)


def _functions_after(gpu: GPUStatus, plan: Plan) -> Iterator[GPUStatus]:
    """Yield the PCI functions that are in this one's place once the plan has set VF counts."""
    steps = [step for step in _steps_on(gpu, plan) if step.has(Trait.CHANGES_VFS)]
    if not steps:
        yield gpu
    elif not gpu.pci.parent:
        count = steps[-1].vfs
        yield structs.replace(gpu, pci=structs.replace(gpu.pci, vfs=count))
        pci = PciStatus(parent=gpu.address, iommu_group=gpu.pci.iommu_group)
        for number in range(count):
            address = f"{gpu.address} VF {number}"
            yield structs.replace(gpu, address=address, index=-1, pci=pci, devices=())


def _steps_on(gpu: GPUStatus, plan: Plan) -> list[Step]:
    return [step for step in plan.steps if gpu.address in step.gpus]


def _partition_width(gpu: GPUStatus) -> int:
    """Return the width that partitions share. Until MIG mode is on, only the profiles tell it."""
    profiles = gpu.mig.profiles if gpu.mig else ()
    ends = (start + profile.size for profile in profiles for start in profile.starts)
    return max([gpu.width, *ends])


@dataclass(frozen=True)
class _LayoutPredictor:
    """Builds the layouts that a plan leads to."""

    plan: Plan
    desired: Mapping[str, Target]  # by address
    functions: Sequence[GPUStatus]  # with the VFs that the plan makes, less those that it removes

    def layout(self, gpu: GPUStatus) -> GpuLayout | None:
        """Return a GPU's future layout. None if only a driver that has yet to start can tell."""
        target = self.desired[gpu.address]
        if target.mode == VGPU and makes_vgpus(gpu):
            return self._vgpu_layout(gpu, target.vgpus) if target.vgpus else None
        if vfs := [other for other in self.functions if other.pci.parent == gpu.address]:
            segments = [self._function_segment(gpu, PF)] * bool(target.mode)
            segments += (self._function_segment(vf, VF) for vf in vfs)
            return make_layout(gpu, 1, side_by_side(segments))
        steps = [step for step in _steps_on(gpu, self.plan) if step.action == "Partition"]
        slices, mig = (steps[-1].slices, steps[-1].mig) if steps else (gpu.slices, gpu.mig)
        if not target.on_vfio and (slices or (mig and mig.enabled)):
            segments = [self._slice_segment(gpu, slice) for slice in slices]
            return make_layout(gpu, _partition_width(gpu), segments)
        return make_layout(gpu, 1, [self._function_segment(gpu, WHOLE)])

    def _vgpu_layout(self, gpu: GPUStatus, vgpus: Mapping[str, int]) -> GpuLayout:
        width, sizes = vgpu_sizes(gpu, vgpus)
        kept = {} if gpu.address in self.plan.disrupted else gpu.vgpus
        segments = (
            Segment(name, size=sizes[name], state="kept" if index < kept.get(name, 0) else "new")
            for name, count in vgpus.items()
            for index in range(count)
        )
        return make_layout(gpu, width, side_by_side(segments))

    def _function_segment(self, gpu: GPUStatus, profile: str) -> Segment:
        is_offered_whole = gpu.devices and not gpu.slices and gpu.in_service
        return self._with_usage(Segment(profile), gpu, gpu.devices[0] if is_offered_whole else None)

    def _slice_segment(self, gpu: GPUStatus, slice: Slice) -> Segment:
        device = next((device for device in gpu.devices if device.id == slice.device), None)
        return self._with_usage(Segment(slice.profile, slice.start, slice.size), gpu, device)

    def _with_usage(self, segment: Segment, gpu: GPUStatus, device: DeviceStatus | None) -> Segment:
        """Add a segment's future replicas, and whether `device`, which it is today, is kept."""
        target = self.desired[gpu.address]
        if target.mode is None:
            return structs.replace(segment, state="withheld")
        if target.mode == CONTAINER:
            share = target.sharing.share(
                device.names if device else self._device_names(gpu, segment)
            )
            segment = structs.replace(segment, replicas=share.replicas, mps=share.strategy == "mps")
        is_disrupted = gpu.address in self.plan.disrupted
        kept = device and (self.plan.keeps.get(device.id, 0) if is_disrupted else MAX_REPLICAS)
        if not (device and kept):
            return structs.replace(segment, state="new")
        used = sum(replica < kept for held in device.held_replicas.values() for replica in held)
        return structs.replace(segment, state="kept", used=used)

    def _device_names(self, gpu: GPUStatus, segment: Segment) -> tuple[str, ...]:
        """Return what a sharing config may call a device that is yet to be made."""
        peers = (d for other in self.functions if other.vendor == gpu.vendor for d in other.devices)
        generic = next((device.names[:1] for device in peers if device.names), ())
        if segment.profile in (WHOLE, PF, VF):
            return generic
        shared = (rule.resource for rule in self.desired[gpu.address].sharing.by_resource)
        suffix = f"-{segment.profile.replace('+', '.')}"
        return (*generic, next((name for name in shared if name.endswith(suffix)), ""))
