"""How each GPU would be divided once a plan is carried out, and what of it is kept. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.plan.inputs import PlanInput, Target, makes_vgpus
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.targets import targets
from gpusteward.api.change import Step
from gpusteward.api.layout import Slice
from gpusteward.api.meta import Model
from gpusteward.api.node import DeviceStatus, GPUStatus, PciStatus
from gpusteward.api.profile import CONTAINER, MAX_REPLICAS, VGPU
from gpusteward.cli import layouts
from gpusteward.cli.layouts import PF, VF, WHOLE, GpuLayout, Segment, placed, side_by_side

# These leave a GPU divided as it is.
UPKEEP = ("MendNodes", "Reboot", "Drain", "ResetGPU")


class LayoutChange(Model, frozen=True, omit_defaults=False):
    address: str
    now: GpuLayout
    then: GpuLayout


def layout_changes(node: PlanInput, plan: Plan) -> Iterator[LayoutChange]:
    """Yield the GPUs that the plan changes, unless they are whole both before and after."""
    touched = {gpu for step in plan.steps if step.action not in UPKEEP for gpu in step.gpus}
    touched |= {gpu.pci.parent for gpu in node.gpus if gpu.address in touched}
    # Offering one more function takes no step.
    touched |= {
        gpu.pci.parent or gpu.address
        for gpu in node.gpus
        if bool(gpu.mode) != bool(plan.targets[gpu.address].mode)
    }
    future = replace(node, gpus=[each for gpu in node.gpus for each in _with_vfs(gpu, plan)])
    wanted = plan.targets
    if plan.purpose and future.gpus != list(node.gpus):
        unborn = targets(future, plan.purpose)
        wanted = {**wanted, **{g.address: unborn[g.address] for g in future.gpus if g.pci.parent}}
    for gpu in node.gpus:
        if gpu.address in touched and not gpu.pci.parent:
            now = layouts.division(gpu, node.gpus)
            then = _Future(plan, wanted, future.gpus).division(gpu)
            if then and not (now.plain and then.plain):
                yield LayoutChange(gpu.address, now, then)


def offers_nothing(node: PlanInput, plan: Plan) -> bool:
    """Whether the node would have no device at all once the plan is carried out."""
    vendors = {
        action: {step.vendor for step in plan.steps if step.action == action}
        for action in ("StopDriver", "StartDriver")
    }
    driverless = vendors["StopDriver"] - vendors["StartDriver"]

    def serves(gpu: GPUStatus) -> bool:
        target = plan.targets[gpu.address]
        if target.mode is None:  # its virtual functions may have yet to be made
            return bool(target.vfs) and target.vfs != gpu.pci.vfs
        return target.on_vfio or not (target.empty or gpu.vendor in driverless)

    return not any(serves(gpu) for gpu in node.gpus if not gpu.pci.lost)


def _with_vfs(gpu: GPUStatus, plan: Plan) -> Iterator[GPUStatus]:
    """Yield what is there in a function's place once the counts of VFs are as asked."""
    step = _last(plan, gpu.address, "SetVFs", "RemoveVFs")
    if step is None:
        yield gpu
    elif not gpu.pci.parent:
        yield structs.replace(gpu, pci=structs.replace(gpu.pci, vfs=step.vfs))
        wiring = PciStatus(parent=gpu.address, iommu_group=gpu.pci.iommu_group)
        for number in range(step.vfs):
            address = f"{gpu.address} VF {number}"
            yield structs.replace(gpu, address=address, index=-1, pci=wiring, devices=())


def _last(plan: Plan, address: str, *actions: str) -> Step | None:
    steps = (step for step in reversed(plan.steps) if step.action in actions)
    return next((step for step in steps if address in step.gpus), None)


def _width(gpu: GPUStatus) -> int:
    """Until MIG mode is on, only a GPU's profiles tell how much room it has."""
    profiles = gpu.mig.profiles if gpu.mig else ()
    return max([gpu.width, *(start + each.size for each in profiles for start in each.starts)])


class _Future:
    def __init__(self, plan: Plan, wanted: Mapping[str, Target], gpus: Sequence[GPUStatus]) -> None:
        self._plan, self._wanted, self._gpus = plan, wanted, gpus

    def division(self, gpu: GPUStatus) -> GpuLayout | None:
        """Return None if only a driver that has yet to start can tell."""
        target, step = self._wanted[gpu.address], _last(self._plan, gpu.address, "Partition")
        if target.mode == VGPU and makes_vgpus(gpu):
            return self._of_vgpus(gpu, target.vgpus) if target.vgpus else None
        if vfs := [each for each in self._gpus if each.pci.parent == gpu.address]:
            own = [self._whole(gpu, PF)] * bool(target.mode)
            return placed(gpu, 1, side_by_side(own + [self._whole(each, VF) for each in vfs]))
        slices, mig = (step.slices, step.mig) if step else (gpu.slices, gpu.mig)
        if not target.on_vfio and (slices or (mig and mig.enabled)):
            return placed(gpu, _width(gpu), (self._of_slice(gpu, each) for each in slices))
        return placed(gpu, 1, [self._whole(gpu, WHOLE)])

    def _of_vgpus(self, gpu: GPUStatus, vgpus: Mapping[str, int]) -> GpuLayout:
        width, sizes = layouts.vgpu_sizes(gpu, vgpus)
        staying = {} if gpu.address in self._plan.disrupted else gpu.vgpus
        parts = (
            Segment(name, size=sizes[name], state="kept" if place < staying.get(name, 0) else "new")
            for name, count in vgpus.items()
            for place in range(count)
        )
        return placed(gpu, width, side_by_side(parts))

    def _whole(self, gpu: GPUStatus, profile: str) -> Segment:
        same = gpu.devices and not gpu.slices and gpu.in_service
        return self._filled(Segment(profile), gpu, gpu.devices[0] if same else None)

    def _of_slice(self, gpu: GPUStatus, each: Slice) -> Segment:
        device = next((device for device in gpu.devices if device.id == each.device), None)
        return self._filled(Segment(each.profile, each.start, each.size), gpu, device)

    def _filled(self, part: Segment, gpu: GPUStatus, device: DeviceStatus | None) -> Segment:
        target = self._wanted[gpu.address]
        if target.mode is None:
            return structs.replace(part, state="withheld")
        if target.mode == CONTAINER:
            share = target.terms.share(device.names if device else self._names(gpu, part))
            part = structs.replace(part, replicas=share.replicas, mps=share.strategy == "mps")
        keeps = self._plan.keeps if gpu.address in self._plan.disrupted else None
        kept = device and (MAX_REPLICAS if keeps is None else keeps.get(device.id, 0))
        if not (device and kept):
            return structs.replace(part, state="new")
        used = sum(place < kept for places in device.held_replicas.values() for place in places)
        return structs.replace(part, state="kept", used=used)

    def _names(self, gpu: GPUStatus, part: Segment) -> tuple[str, ...]:
        """Return what a sharing config may call a device that is yet to be made."""
        kin = (d for each in self._gpus if each.vendor == gpu.vendor for d in each.devices)
        plain = next((device.names[:1] for device in kin if device.names), ())
        if part.profile in (WHOLE, PF, VF):
            return plain
        shared = (each.resource for each in self._wanted[gpu.address].terms.by_resource)
        ending = f"-{part.profile.replace('+', '.')}"
        return (*plain, next((name for name in shared if name.endswith(ending)), ""))
