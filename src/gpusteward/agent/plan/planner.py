"""The steps from what a node is to what it is asked to be. No I/O.

Nothing records progress. A step is listed for as long as the hardware shows that it is needed,
so a restart or a new request in mid-change just plans again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpusteward.agent.plan.inputs import PlanInput, Target, makes_vgpus
from gpusteward.agent.plan.mps import daemon_operands, daemon_steps, wanted_clients, with_operand
from gpusteward.agent.plan.partitions import check_sharing_kept, named, plan_layouts, unused_sharing
from gpusteward.agent.plan.reloads import plan_reload
from gpusteward.agent.plan.sharing import share_step
from gpusteward.agent.plan.targets import resolve_targets, unchanged_target
from gpusteward.agent.plan.validate import check_resource_names
from gpusteward.agent.plan.vgpus import describe_vgpus, only_adds
from gpusteward.agent.state import Reason
from gpusteward.api.actions import ACTIONS, Action, Trait
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import DRA
from gpusteward.api.node import GPUStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU, Mode
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.api.vendor_settings import MIG_OFF
from gpusteward.host.vfio import is_vfio, leaves_group_viable
from gpusteward.vendors.drivers import DRIVERS

_ORDER = tuple(ACTIONS)


@dataclass(frozen=True)
class Plan:
    targets: Mapping[str, Target]
    steps: tuple[Step, ...] = ()
    mode: Mode | None = None  # the node's
    desired: DesiredConfig | None = None  # the one that is followed
    refusal: RefusalError | None = None  # if set, the rest is about an earlier request
    warnings: tuple[str, ...] = ()
    repair: bool = False  # a repair is among the steps that disrupt
    resets_first: bool = False  # it has only resets; all else waits for them
    postponed: tuple[Step, ...] = ()  # they wait for a vendor's own DRA driver to go
    inputs: PlanInput = field(default_factory=lambda: PlanInput(()))  # what it was planned from

    @cached_property
    def touched(self) -> frozenset[str]:
        return frozenset(address for step in self.steps for address in step.gpus)

    @cached_property
    def disrupted(self) -> frozenset[str]:
        return frozenset(gpu for step in self.steps if step.disruptive for gpu in step.gpus)

    @cached_property
    def written(self) -> frozenset[str]:
        steps = needing_idle_gpus(self.steps)
        return frozenset(gpu for step in steps for gpu in step.gpus if gpu not in step.bystanders)

    @cached_property
    def keeps(self) -> dict[str, int]:
        """Return the devices of disrupted GPUs that serve on, and how many replicas of each."""
        return {
            device: count
            for address in self.disrupted
            for device, count in (_keeps(self.steps, address) or {}).items()
        }

    @cached_property
    def due(self) -> list[Step]:
        """Return the steps that wait for no other. Vendors do not wait for each other."""
        if self.steps and self.steps[0].has(Trait.ALONE):
            return [self.steps[0]]
        return [
            step
            for place, step in enumerate(self.steps)
            if step.vendor or not self.disrupted
            if not any(_waits_for(step, earlier) for earlier in self.steps[:place])
        ]

    @property
    def unmet(self) -> Reason | None:
        """Return a part of the config that the cluster cannot serve. The rest is followed."""
        return next((target.unmet for target in self.targets.values() if target.unmet), None)


def needing_idle_gpus(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that disrupt GPUs by more than what the kubelet is told."""
    return [step for step in steps if step.disruptive and not step.has(Trait.NO_IDLE_GPU)]


def _waits_for(step: Step, earlier: Step) -> bool:
    if earlier.vendor != step.vendor or earlier.action == step.action:
        return False
    return not earlier.has(Trait.PER_GPU) or bool(set(step.gpus) & set(earlier.gpus))


def plan_change(
    node: PlanInput, desired: DesiredConfig, model_names: Sequence[ResourceName] = ()
) -> Plan:
    """Raises RefusalError. The policy's `model_names` take no step, and are only checked."""
    wanted = resolve_targets(node, desired)
    check_resource_names(node.gpus, desired, wanted, model_names)
    operands = operands_for(node, {address: each.mode for address, each in wanted.items()})
    steps: list[Step] = []
    services: list[str] = []
    clients: dict[str, int] = {}
    warnings = list(_unapplied_configs(node, desired, wanted))
    for vendor in dict.fromkeys(gpu.vendor for gpu in node.gpus):
        gpus = [gpu for gpu in node.gpus if gpu.vendor == vendor]
        if node.has_foreign_container(vendor):
            warnings.append(f"another {vendor} driver container serves; ours starts once it stops")
        layouts = plan_layouts(gpus, wanted, desired)
        wanted |= named(gpus, wanted, layouts, desired)
        check_sharing_kept(gpus, wanted, layouts, desired)
        for gpu in gpus:
            if count := wanted_clients(gpu, wanted[gpu.address], layouts):
                target = with_operand(node, gpu, wanted[gpu.address], desired.mps_opt_out)
                wanted[gpu.address], count = target, count if target.mode else 0
            clients[gpu.address] = count
        own = [*_vendor_steps(node, vendor, wanted, operands), *layouts.steps]
        reload = plan_reload(node, vendor, wanted, desired, operands, own)
        if reload.restarts:
            restarting = replace(node, restarts={**reload.restarts, **node.restarts})
            own = [*_vendor_steps(restarting, vendor, wanted, operands), *layouts.steps]
        steps += (*own, *reload.steps)
        if any(step.disruptive for step in (*layouts.steps, *reload.steps)):
            services += layouts.services
        warnings += (*layouts.warnings, *reload.warnings)
        warnings += unused_sharing(gpus, wanted, layouts, desired)
    steps += [*_offer_steps(node, wanted, steps), *_service_steps(node, services), *node.repairs]
    steps += daemon_steps(node, clients, Plan(wanted, tuple(steps)).written)
    steps += _operand_steps(node, [*operands, *daemon_operands(node, clients)], steps)
    mode = _node_mode(node, desired, wanted)
    warnings = [*(each.warning for each in wanted.values() if each.warning), *warnings]
    return Plan(
        wanted, in_order(steps), mode, desired, warnings=tuple(dict.fromkeys(warnings)), inputs=node
    )


def in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    return tuple(sorted(steps, key=lambda step: _ORDER.index(step.action)))


def plan_or_fall_back(
    node: PlanInput,
    desired: DesiredConfig,
    bad: str,
    earlier: Sequence[DesiredConfig],
    model_names: Sequence[ResourceName] = (),
) -> Plan:
    """A refused request leaves the node to the first of the `earlier` ones that can be met."""
    try:
        if bad:
            raise RefusalError("BadRequest", bad)
        return plan_change(node, desired, model_names)
    except RefusalError as refusal:
        if earlier:
            return replace(plan_or_fall_back(node, earlier[0], "", earlier[1:]), refusal=refusal)
        served = {gpu.address: unchanged_target(gpu) for gpu in node.gpus}
        return Plan(served, tuple(_service_steps(node, ())), refusal=refusal, inputs=node)


def operands_for(node: PlanInput, modes: Mapping[str, Mode | None]) -> list[OperandUse]:
    """Return the operands that belong with GPUs in these modes."""
    return [
        operand
        for operand in node.operands
        if not operand.runs_daemons
        if any(
            operand.fits(gpu.vendor, mode)
            and not (operand.role == "Driver" and node.has_other_driver(gpu.vendor))
            for gpu in node.gpus
            if (mode := modes.get(gpu.address))
        )
    ]


def _unapplied_configs(
    node: PlanInput, desired: DesiredConfig, wanted: Mapping[str, Target]
) -> Iterator[str]:
    """Warn of a layout that the node's label names, if no GPU is there to be given it."""
    requests = ("nvidia", "MIG", desired.mig), ("amd", "partition", desired.partitions)
    for vendor, kind, request in requests:
        modes = {wanted[gpu.address].mode for gpu in node.gpus if gpu.vendor == vendor}
        if request.labelled and request.config != MIG_OFF and modes and CONTAINER not in modes:
            why = f"no {vendor} GPU is for containers"
            yield f"{kind} config {request.config} is not applied, as {why}"


def _node_mode(
    node: PlanInput, desired: DesiredConfig, wanted: Mapping[str, Target]
) -> Mode | None:
    by_vendor = (desired.vendor_modes.get(gpu.vendor) for gpu in node.gpus)
    modes = {each.mode for each in wanted.values() if each.mode}
    only = CONTAINER if len(modes) > 1 else next(iter(modes), None)
    return next(filter(None, by_vendor), None) or desired.mode or only


def _vendor_steps(
    node: PlanInput, vendor: str, wanted: Mapping[str, Target], operands: Sequence[OperandUse]
) -> Iterator[Step]:
    gpus = [gpu for gpu in node.gpus if gpu.vendor == vendor and not gpu.pci.lost]
    driver_steps = list(_driver_steps(node, vendor, wanted, operands))
    yield from driver_steps
    swapping = any(step.disruptive for step in driver_steps)
    for gpu in gpus:
        yield from _gpu_steps(gpu, gpus, wanted[gpu.address], swapping=swapping)
    maker = node.vgpu_operand(vendor)
    awaiting = [gpu for gpu in gpus if wanted[gpu.address].mode == VGPU and makes_vgpus(gpu)]
    if maker and awaiting and not any(gpu.vgpus for gpu in awaiting):
        text = f"let operand {maker.name} create vGPUs"
        yield Step("AwaitVGPUs", text, vendor, _addresses(awaiting))


def _driver_steps(
    node: PlanInput, vendor: str, wanted: Mapping[str, Target], operands: Sequence[OperandUse]
) -> Iterator[Step]:
    driver, unfit = node.driver(vendor), DRIVERS[vendor].unfit_drivers
    gpus = [gpu for gpu in node.gpus if gpu.vendor == vendor]
    # A driver serves all of its GPUs, whatever a profile says. A pod may still hold a lost one.
    served = [g for g in gpus if not (is_vfio(g.driver) or (g.pci.lost and g.mode == PASSTHROUGH))]
    needing = [g for g in gpus if wanted[g.address].mode and not wanted[g.address].on_vfio]
    needing = [gpu for gpu in needing if not gpu.pci.lost]
    spared = any(wanted[gpu.address].mode is None for gpu in served)

    ours = [each for each in node.operands if each.role == "Driver" and each.concerns(vendor)]
    coming = tuple(each.name for each in ours if each in operands)
    # A GPU that is left alone keeps the driver that it has, unless the others need another.
    welcome = coming or [each.name for each in ours if spared and not each.retired]
    staying = {each.name for each in ours if each.name in welcome and node.keeps(each)}
    replaced = {
        name: why for name in coming if name in staying and (why := node.why_replaced(name))
    }
    staying -= replaced.keys()
    leaving = tuple(each.name for each in ours if each.name in set(node.deployed) - staying)
    starting = not set(coming) <= staying
    for each in ours:
        if each.fault and each.name in coming and each.name not in staying:
            raise RefusalError("BrokenOperand", f"operand {each.name} cannot run: {each.fault}")

    if leaving:
        labels = (each.opt_out for each in ours if each.retired and each.name in leaving)
        causes = (*replaced.values(), *(f"as the label {label} asks" for label in labels if label))
        text = ", ".join((f"stop operand {', '.join(leaving)}", *causes))
        yield Step("StopDriver", text, vendor, _addresses(served), True, operands=leaving)
    # Never clear under a driver container that runs: what it has loaded so far looks the same.
    abandoned = not (coming or needing or spared) and (leaving or not driver.ready)
    leftovers = abandoned and any(each not in unfit for each in driver.in_the_way)
    usurped = coming and any(gpu.driver in unfit for gpu in needing)
    adopted = not leaving and all(node.may_adopt(name, vendor) for name in coming)
    from_scratch = starting and not (staying or adopted)
    if ours and driver.in_the_way and (from_scratch or leftovers or usurped):
        text = f"remove what is left of the old driver ({', '.join(driver.in_the_way)})"
        yield Step("ClearDriver", text, vendor, _addresses(served), disruptive=True)
    if coming and (starting or leaving or (needing and not driver.ready)):
        text = f"let operand {', '.join(coming)} load its driver"
        yield Step("StartDriver", text, vendor, _addresses(needing), operands=coming)


def _gpu_steps(
    gpu: GPUStatus, gpus: Sequence[GPUStatus], target: Target, *, swapping: bool
) -> Iterator[Step]:
    def step(action: Action, text: str, others: Sequence[GPUStatus] = ()) -> Step:
        return Step(action, text, gpu.vendor, _addresses([gpu, *others]), disruptive=True)

    own = [each for each in gpus if each.pci.parent == gpu.address]
    if redivided := target.vfs not in (None, gpu.pci.vfs):
        text = f"give {gpu.title} {target.vfs or 'no'} virtual functions"
        yield Step("SetVFs", text, gpu.vendor, _addresses([gpu, *own]), True, vfs=target.vfs or 0)
    if target.mode is None:
        if (target.excluded or target.unreported) and gpu.in_service and not redivided:
            yield step("Retire", f"stop offering {gpu.title}")
        if target.unreported and (gpu.claimed or (target.vfs and _meant_for_vfio(gpu))):
            yield step("Restore", f"give {gpu.title} back to its own driver")
        return
    divided = makes_vgpus(gpu) and (gpu.vgpus or gpu.pci.vfs)
    if divided and (swapping or target.on_vfio or (target.mode != VGPU and gpu.vgpus)):
        yield step("RemoveVGPUs", f"remove the vGPUs and virtual functions of {gpu.title}")

    group = [each for each in gpus if each.address in gpu.pci.neighbours]
    if target.on_vfio:
        if gpu.pci.vfs and not divided:
            yield step("RemoveVFs", f"remove the virtual functions of {gpu.title}", own)
        whole = all(leaves_group_viable(each or None) for each in gpu.pci.companions.values())
        if not (is_vfio(gpu.driver) and whole):
            also = "".join(f" and {address}" for address in gpu.pci.companions)
            yield step("Bind", f"bind {gpu.title}{also} to VFIO", group)
    elif gpu.claimed or (not target.as_found and _meant_for_vfio(gpu)):
        yield step("Restore", f"give {gpu.title} back to its own driver", group)

    if target.manages_vgpus and (swapping or target.vgpus != gpu.vgpus):
        counts = target.vgpus or {}
        what = "its vGPUs" if target.vgpus is None else describe_vgpus(counts)
        yield Step(
            "SetVGPUs",
            f"give {gpu.title} {what}",
            gpu.vendor,
            (gpu.address,),
            disruptive=not only_adds(gpu, counts),
            vgpus=counts,
        )


def _operand_steps(
    node: PlanInput, wanted: Sequence[OperandUse], others: Sequence[Step]
) -> Iterator[Step]:
    changing = {step.vendor for step in needing_idle_gpus(others)}
    stop, start = [], []
    for each in node.operands:
        if each.role == "Driver" or each.pinned:
            continue
        paused = each.role == "DriverClient" and any(map(each.concerns, changing))
        stays = each in wanted and node.keeps(each) and not paused
        if each.name in node.deployed and not stays:
            stop.append(each.name)
        if each in wanted and not stays:
            start.append(each.name)
    if stop:
        yield Step("StopOperands", f"stop operand {', '.join(stop)}", operands=tuple(stop))
    if start:
        yield Step("StartOperands", f"start operand {', '.join(start)}", operands=tuple(start))


def _offer_steps(
    node: PlanInput, wanted: Mapping[str, Target], others: Sequence[Step]
) -> Iterator[Step]:
    for gpu in node.gpus:
        target, keeps = wanted[gpu.address], _keeps(others, gpu.address)
        if not gpu.in_service or gpu.mode != target.mode or gpu.pci.lost:
            continue
        if (gpu.allocation, gpu.on_demand) != (target.allocation, target.on_demand):
            how = "through DRA" if target.allocation == DRA else "by the device plugin"
            text = f"offer {gpu.title} {how}{', divided on demand' * target.on_demand}"
            # Once it has been retired it is new, and a new GPU is offered as it is asked to be.
            yield Step("Retire", text, gpu.vendor, (gpu.address,), disruptive=True)
        elif gpu.mode == CONTAINER:
            staying = [each for each in gpu.devices if keeps is None or each.id in keeps]
            if step := share_step(gpu, staying, target.sharing):
                yield step


def _service_steps(node: PlanInput, services: Sequence[str]) -> Iterator[Step]:
    down = set(node.stopped_services) - set(node.unsure_services)
    if running := tuple(each for each in services if each not in down):
        yield Step("StopServices", f"stop host service {', '.join(running)}", services=running)
    if stopped := tuple(dict.fromkeys((*node.stopped_services, *running))):
        yield Step("StartServices", f"restore host service {', '.join(stopped)}", services=stopped)


def _keeps(steps: Sequence[Step], address: str) -> dict[str, int] | None:
    """Return what every step that disrupts a GPU keeps of it; None if none disrupts it."""
    each = [step.keeps for step in steps if step.disruptive and address in step.gpus]
    if not each:
        return None
    least = {device: min(keeps.get(device, 0) for keeps in each) for device in each[0]}
    return {device: count for device, count in least.items() if count}


def _meant_for_vfio(gpu: GPUStatus) -> bool:
    return is_vfio(gpu.driver) or is_vfio(gpu.pci.driver_override)


def _addresses(gpus: Sequence[GPUStatus]) -> tuple[str, ...]:
    return tuple(gpu.address for gpu in gpus)
