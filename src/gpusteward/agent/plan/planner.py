"""Plans the steps from a node's GPUs as they are to the desired config. No I/O.

Nothing records progress. A step is listed for as long as the hardware shows that it is needed,
so a restart or a new config in mid-change just plans again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpusteward.agent.plan.drivers import driver_steps, operand_steps, operands_for, service_steps
from gpusteward.agent.plan.inputs import PlanInput, Target, Targets, addresses_of, makes_vgpus
from gpusteward.agent.plan.mps import (
    daemon_operands,
    daemon_steps,
    target_given_operand,
    wanted_clients,
)
from gpusteward.agent.plan.partitions import (
    check_sharing_kept,
    plan_layouts,
    targets_with_layouts,
    unused_sharing_warnings,
)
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
from gpusteward.api.profile import CONTAINER, VGPU, Mode
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.host.vfio import is_vfio, leaves_group_viable
from gpusteward.vendors.registry import CONFIG_FORMATS

_ORDER = tuple(ACTIONS)


@dataclass(frozen=True)
class Plan:
    """Each GPU's target, and the steps that are left, in the order in which they run."""

    targets: Targets
    steps: tuple[Step, ...] = ()
    mode: Mode | None = None  # the node's
    desired: DesiredConfig | None = None  # the config that the plan follows
    refusal: RefusalError | None = None  # if set, the rest is about an earlier config
    warnings: tuple[str, ...] = ()
    repair: bool = False  # a repair is among the steps that disrupt
    resets_first: bool = False  # the plan has only resets; all else waits for them
    postponed: tuple[Step, ...] = ()  # they wait for a vendor's own DRA driver to go
    inputs: PlanInput = field(default_factory=lambda: PlanInput(()))  # what it was planned from

    @cached_property
    def touched(self) -> frozenset[str]:
        """Return the addresses of the GPUs that any step concerns."""
        return frozenset(address for step in self.steps for address in step.gpus)

    @cached_property
    def disrupted(self) -> frozenset[str]:
        """Return the addresses of the GPUs that must be drained of pods."""
        return frozenset(address for step in self.steps if step.disruptive for address in step.gpus)

    @cached_property
    def written(self) -> frozenset[str]:
        """Return the addresses of the GPUs that every process must close too."""
        return _written(self.steps)

    @cached_property
    def keeps(self) -> dict[str, int]:
        """Return the devices of disrupted GPUs that stay in service, and their replica counts."""
        return {
            device: count
            for address in self.disrupted
            for device, count in (_kept_replicas(self.steps, address) or {}).items()
        }

    @cached_property
    def due(self) -> list[Step]:
        """Return the steps that wait for no other step. Vendors do not wait for each other."""
        if self.steps and self.steps[0].has(Trait.ALONE):
            return [self.steps[0]]
        return [
            step
            for index, step in enumerate(self.steps)
            if step.vendor or not self.disrupted
            if not any(_waits_for(step, earlier) for earlier in self.steps[:index])
        ]

    @property
    def unmet(self) -> Reason | None:
        """Return a part of the config that the cluster cannot serve. The rest is followed."""
        return next((target.unmet for target in self.targets.values() if target.unmet), None)


def plan_change(
    inputs: PlanInput, desired: DesiredConfig, model_names: Sequence[ResourceName] = ()
) -> Plan:
    """Return the plan that brings a node to a config, or raise RefusalError.

    The policy's `model_names` take no step, and are only checked.
    """
    targets = resolve_targets(inputs, desired)
    check_resource_names(inputs.gpus, desired, targets, model_names)
    operands = operands_for(inputs, {address: target.mode for address, target in targets.items()})
    steps: list[Step] = []
    services: list[str] = []
    mps_clients: dict[str, int] = {}
    warnings = list(_unapplied_configs(inputs, desired, targets))

    for vendor in dict.fromkeys(gpu.vendor for gpu in inputs.gpus):
        gpus = inputs.gpus_of(vendor)
        if inputs.has_foreign_container(vendor):
            warnings.append(f"another {vendor} driver container serves; ours starts once it stops")

        # The partitions, and the naming and sharing that follow from them.
        layouts = plan_layouts(gpus, targets, desired)
        targets |= targets_with_layouts(gpus, targets, layouts, desired)
        check_sharing_kept(gpus, targets, layouts, desired)
        for gpu in gpus:
            target = targets[gpu.address]
            if count := wanted_clients(gpu, target, layouts):
                target = target_given_operand(inputs, gpu, target, desired.mps_opt_out)
            targets[gpu.address], mps_clients[gpu.address] = target, count if target.mode else 0

        # The driver and the bindings. An unbind may need a reload, which may restart an operand.
        vendor_steps = [*_vendor_steps(inputs, vendor, targets, operands), *layouts.steps]
        reload = plan_reload(inputs, vendor, targets, desired, operands, vendor_steps)
        if reload.restarts:
            restarting = replace(inputs, restarts={**reload.restarts, **inputs.restarts})
            vendor_steps = [*_vendor_steps(restarting, vendor, targets, operands), *layouts.steps]
        steps += (*vendor_steps, *reload.steps)
        if any(step.disruptive for step in (*layouts.steps, *reload.steps)):
            services += layouts.services
        warnings += (*layouts.warnings, *reload.warnings)
        warnings += unused_sharing_warnings(gpus, targets, layouts, desired)

    # The steps that depend on all of the above.
    steps += [*_offer_steps(inputs, targets, steps), *service_steps(inputs, services)]
    steps += inputs.repairs
    steps += daemon_steps(inputs, mps_clients, _written(steps))
    changing_vendors = {step.vendor for step in needing_idle_gpus(steps)}
    operands += daemon_operands(inputs, mps_clients)
    steps += operand_steps(inputs, operands, changing_vendors)

    warnings = [*(target.warning for target in targets.values() if target.warning), *warnings]
    return Plan(
        targets,
        in_order(steps),
        _node_mode(inputs, desired, targets),
        desired,
        warnings=tuple(dict.fromkeys(warnings)),
        inputs=inputs,
    )


def plan_or_fall_back(
    inputs: PlanInput,
    desired: DesiredConfig,
    known_flaw: str,
    earlier: Sequence[DesiredConfig],
    model_names: Sequence[ResourceName] = (),
) -> Plan:
    """Plan for a config or, if that is refused, for the first `earlier` config that is not.

    A `known_flaw` refuses the config without planning. With no config left, no GPU changes.
    """
    try:
        if known_flaw:
            raise RefusalError("BadRequest", known_flaw)
        return plan_change(inputs, desired, model_names)
    except RefusalError as refusal:
        if earlier:
            return replace(plan_or_fall_back(inputs, earlier[0], "", earlier[1:]), refusal=refusal)
        targets = {gpu.address: unchanged_target(gpu) for gpu in inputs.gpus}
        return Plan(targets, tuple(service_steps(inputs, ())), refusal=refusal, inputs=inputs)


def in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Sort steps into the order of the action table."""
    return tuple(sorted(steps, key=lambda step: _ORDER.index(step.action)))


def needing_idle_gpus(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that can run only once no process has their GPUs open."""
    return [step for step in steps if step.disruptive and not step.has(Trait.NO_IDLE_GPU)]


def _vendor_steps(
    inputs: PlanInput, vendor: str, targets: Targets, operands: Sequence[OperandUse]
) -> Iterator[Step]:
    """Yield the steps for one vendor's driver, and for its GPUs' bindings, VFs and vGPUs."""
    gpus = [gpu for gpu in inputs.gpus_of(vendor) if not gpu.pci.lost]
    for_driver = list(driver_steps(inputs, vendor, targets, operands))
    yield from for_driver
    swaps_driver = any(step.disruptive for step in for_driver)
    for gpu in gpus:
        yield from _gpu_steps(gpu, gpus, targets[gpu.address], swaps_driver=swaps_driver)
    operand = inputs.vgpu_operand(vendor)
    for_vgpus = [gpu for gpu in gpus if targets[gpu.address].mode == VGPU and makes_vgpus(gpu)]
    if operand and for_vgpus and not any(gpu.vgpus for gpu in for_vgpus):
        text = f"let operand {operand.name} create vGPUs"
        yield Step("AwaitVGPUs", text, vendor, addresses_of(for_vgpus))


def _gpu_steps(
    gpu: GPUStatus, gpus: Sequence[GPUStatus], target: Target, *, swaps_driver: bool
) -> Iterator[Step]:
    """Yield the steps for one GPU's VFs, binding and vGPUs. `gpus` are all of its vendor's."""

    def step(action: Action, text: str, others: Sequence[GPUStatus] = (), vfs: int = 0) -> Step:
        addresses = addresses_of([gpu, *others])
        return Step(action, text, gpu.vendor, addresses, disruptive=True, vfs=vfs)

    vfs = [other for other in gpus if other.pci.parent == gpu.address]
    if changes_vfs := target.vfs not in (None, gpu.pci.vfs):
        text = f"give {gpu.title} {target.vfs or 'no'} virtual functions"
        yield step("SetVFs", text, vfs, target.vfs or 0)
    if target.mode is None:
        if (target.excluded or target.unreported) and gpu.in_service and not changes_vfs:
            yield step("Retire", f"stop offering {gpu.title}")
        if target.unreported and (gpu.claimed or (target.vfs and _is_meant_for_vfio(gpu))):
            yield step("Restore", f"give {gpu.title} back to its own driver")
        return

    has_vgpus = makes_vgpus(gpu) and (gpu.vgpus or gpu.pci.vfs)
    if has_vgpus and (swaps_driver or target.on_vfio or (target.mode != VGPU and gpu.vgpus)):
        yield step("RemoveVGPUs", f"remove the vGPUs and virtual functions of {gpu.title}")

    iommu_group = [other for other in gpus if other.address in gpu.pci.neighbours]
    if target.on_vfio:
        if gpu.pci.vfs and not has_vgpus:
            yield step("RemoveVFs", f"remove the virtual functions of {gpu.title}", vfs)
        viable = all(leaves_group_viable(driver or None) for driver in gpu.pci.companions.values())
        if not (is_vfio(gpu.driver) and viable):
            companions = "".join(f" and {address}" for address in gpu.pci.companions)
            yield step("Bind", f"bind {gpu.title}{companions} to VFIO", iommu_group)
    elif gpu.claimed or (not target.as_found and _is_meant_for_vfio(gpu)):
        yield step("Restore", f"give {gpu.title} back to its own driver", iommu_group)

    if target.manages_vgpus and (swaps_driver or target.vgpus != gpu.vgpus):
        counts = target.vgpus or {}
        vgpus = "its vGPUs" if target.vgpus is None else describe_vgpus(counts)
        yield Step(
            "SetVGPUs",
            f"give {gpu.title} {vgpus}",
            gpu.vendor,
            (gpu.address,),
            disruptive=not only_adds(gpu, counts),
            vgpus=counts,
        )


def _offer_steps(
    inputs: PlanInput, targets: Targets, other_steps: Sequence[Step]
) -> Iterator[Step]:
    """Yield the steps that change only how GPUs in service are offered: allocation and sharing."""
    for gpu in inputs.gpus:
        target, kept = targets[gpu.address], _kept_replicas(other_steps, gpu.address)
        if not gpu.in_service or gpu.mode != target.mode or gpu.pci.lost:
            continue
        if (gpu.allocation, gpu.on_demand) != (target.allocation, target.on_demand):
            how = "through DRA" if target.allocation == DRA else "by the device plugin"
            text = f"offer {gpu.title} {how}{', divided on demand' * target.on_demand}"
            # A retired GPU counts as new, and a new GPU is offered as its target says.
            yield Step("Retire", text, gpu.vendor, (gpu.address,), disruptive=True)
        elif gpu.mode == CONTAINER:
            staying = [device for device in gpu.devices if kept is None or device.id in kept]
            if step := share_step(gpu, staying, target.sharing):
                yield step


def _unapplied_configs(
    inputs: PlanInput, desired: DesiredConfig, targets: Targets
) -> Iterator[str]:
    """Warn of each partition layout that a label names although no GPU is for containers."""
    for format in CONFIG_FORMATS:
        if format.mode != CONTAINER or format.state_label is None:
            continue
        request = format.request(desired)
        modes = {targets[gpu.address].mode for gpu in inputs.gpus_of(format.vendor)}
        is_asked = request.labelled and request.config != format.state_label.off_config
        if is_asked and modes and CONTAINER not in modes:
            why = f"no {format.vendor} GPU is for containers"
            yield f"{format.kind} config {request.config} is not applied, as {why}"


def _node_mode(inputs: PlanInput, desired: DesiredConfig, targets: Targets) -> Mode | None:
    """Return the mode that the node is asked for, or else that of its GPUs' targets."""
    by_vendor = (desired.vendor_modes.get(gpu.vendor) for gpu in inputs.gpus)
    modes = {target.mode for target in targets.values() if target.mode}
    of_targets = CONTAINER if len(modes) > 1 else next(iter(modes), None)
    return next(filter(None, by_vendor), None) or desired.mode or of_targets


def _written(steps: Sequence[Step]) -> frozenset[str]:
    return frozenset(
        address
        for step in needing_idle_gpus(steps)
        for address in step.gpus
        if address not in step.bystanders
    )


def _kept_replicas(steps: Sequence[Step], address: str) -> dict[str, int] | None:
    """Return how many replicas of each device the steps keep. None if none disrupts the GPU."""
    by_step = [step.keeps for step in steps if step.disruptive and address in step.gpus]
    if not by_step:
        return None
    least = {device: min(keeps.get(device, 0) for keeps in by_step) for device in by_step[0]}
    return {device: count for device, count in least.items() if count}


def _waits_for(step: Step, earlier: Step) -> bool:
    if earlier.vendor != step.vendor or earlier.action == step.action:
        return False
    return not earlier.has(Trait.PER_GPU) or bool(set(step.gpus) & set(earlier.gpus))


def _is_meant_for_vfio(gpu: GPUStatus) -> bool:
    return is_vfio(gpu.driver) or is_vfio(gpu.pci.driver_override)
