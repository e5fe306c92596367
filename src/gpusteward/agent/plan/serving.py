"""Runs the planner, and decides whether each GPU is in service now, and as what. No I/O.

A GPU serves as it last did until a step changes it. So an edit to the spec takes nothing from a
pod by itself: it only adds steps to the plan.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.checkpoint import AppliedConfig, AppliedState, RefusedConfig
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.naming import mixed_vendors, with_names_and_labels
from gpusteward.agent.model import Gpu, NodeState, ServingConfig
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.inputs import PlanInput, Target
from gpusteward.agent.plan.mps import daemon_fits
from gpusteward.agent.plan.partitions import SHARING_LOST
from gpusteward.agent.plan.planner import Plan, plan_or_fall_back
from gpusteward.agent.plan.validate import NAME_TAKEN
from gpusteward.agent.plan.vgpus import describe_vgpus
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node import DeviceStatus, DraSupport, GPUStatus, NodeSpec
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU
from gpusteward.api.steps import Step
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.check_result import fault


def plan_node(
    spec: NodeSpec, observed: Observed, applied: AppliedState
) -> tuple[NodeState, Plan, AppliedState]:
    """Return the node with its GPUs' configs, the plan from there to the spec, and the new state.

    In the node that is returned, only GPUs in service have probe targets.
    """
    node = observed.node
    before = [_as_last_applied(gpu, applied, stale=_is_stale(gpu, node)) for gpu in node.gpus]
    inputs = PlanInput(
        [_for_planning(gpu, observed.allocations) for gpu in before],
        node.drivers,
        spec.operands,
        spec.deployed,
        applied.operands,
        node.stopped_services,
        node.unsure_services,
        spec.builds,
        applied.needs_unload,
        dra=_dra_support(observed),
    )
    plan, refused = _plan(inputs, spec, applied)
    if plan.refusal and plan.refusal.reason == NAME_TAKEN and applied.resource_names is not None:
        spec = structs.replace(spec, resource_names=applied.resource_names)

    # The GPUs of a paused node serve by its last config, since some edits take no step.
    earlier = _applied_configs(applied)
    paused = spec.paused and bool(earlier) and plan.desired not in (None, earlier[0])
    in_force = plan_or_fall_back(inputs, earlier[0], "", earlier[1:]) if paused else plan
    gpus = [
        gpu if paused and gpu.config.in_service else _with_mode(gpu, before, node, in_force)
        for gpu in before
    ]
    if paused and not plan.steps:
        plan = replace(plan, steps=tuple(_steps_after_pause(gpus, before, node, plan)))

    gpus = [_with_allocation(gpu, applied, in_force) for gpu in gpus]
    gpus = [_unproven_without_daemon(_with_shares(gpu, applied, in_force)) for gpu in gpus]
    warnings = (*plan.warnings, *node.warnings)
    node = replace(node, gpus=tuple(_one_device_per_iommu_group(gpus)), warnings=warnings)
    mixed = mixed_vendors(node, in_force, applied)
    gpus = [_shared_by_new_names(gpu, in_force, mixed) for gpu in node.gpus]
    node = with_names_and_labels(replace(node, gpus=tuple(gpus)), in_force, spec, mixed)

    applied = structs.replace(
        applied,
        gpus=_applied_gpus(node, applied),
        refused=refused,
        mixed=mixed,
        resource_names=spec.resource_names,
        monitor_devices=_monitor_devices(node, applied, held=observed.allocations.holders),
    )
    if plan.desired is not None and not (node.stale or plan.steps or paused):
        applied = _having_reached(applied, plan.desired, node)
    return node, plan, applied


def _dra_support(observed: Observed) -> DraSupport | None:
    """Return the cluster's DRA support, with any obstacle that the node's runtime adds."""
    support = observed.dra.support
    return support and structs.replace(support, obstacle=support.obstacle or observed.cdi_obstacle)


def _plan(
    inputs: PlanInput, spec: NodeSpec, applied: AppliedState
) -> tuple[Plan, RefusedConfig | None]:
    """Return the plan, and a refusal to remember because its cause is not always in sight.

    Going back to VFIO hides a flaw that only a driver shows, and a reboot ends the instances
    whose sharing was at stake. The config must not be taken up then.
    """
    desired, earlier = spec.purpose, _applied_configs(applied)
    plan = plan_or_fall_back(inputs, desired, spec.refusal, earlier, spec.resource_names)
    actions = {step.action for step in plan.steps}
    if plan.refusal:
        goes_back = applied.begun == desired and "Bind" in actions
        if goes_back or (plan.refusal.reason == SHARING_LOST and plan.desired is not None):
            return plan, RefusedConfig(desired, plan.refusal.message)
    if applied.refused is None or applied.refused.desired != desired:
        return plan, None
    if plan.refusal:
        return plan, applied.refused
    others = [config for config in earlier if config != desired]
    fallback = plan_or_fall_back(inputs, desired, applied.refused.message, others)
    gpus_to_come = any(
        fallback.targets[gpu.address].mode and not gpu.in_service for gpu in inputs.gpus
    )
    return (fallback, applied.refused) if gpus_to_come or "Restore" in actions else (plan, None)


def _applied_configs(applied: AppliedState) -> list[DesiredConfig]:
    """Return the configs that the node has been changed for, the latest first."""
    return [config for config in (applied.begun, applied.reached) if config is not None]


def _having_reached(applied: AppliedState, desired: DesiredConfig, node: NodeState) -> AppliedState:
    """Record a config as met. A lost GPU may refuse it once it is back, so the older one stays."""
    if any(gpu.pci.lost for gpu in node.gpus) and applied.reached not in (None, desired):
        return structs.replace(applied, begun=desired)
    return structs.replace(applied, reached=desired, begun=None)


def _steps_after_pause(
    gpus: Sequence[Gpu], before: Sequence[Gpu], node: NodeState, plan: Plan
) -> Iterator[Step]:
    """Name what a paused node would begin or cease to offer. These steps are only waited for."""
    for gpu, as_applied in zip(gpus, before, strict=True):
        wanted = _with_mode(as_applied, before, node, plan).config.in_service
        if wanted and not gpu.config.in_service:
            yield Step("Share", f"offer {gpu.title}", gpu.vendor.name, (gpu.address,))
        elif gpu.config.in_service and not wanted:
            yield Step("Retire", f"stop offering {gpu.title}", gpu.vendor.name, (gpu.address,))


def _is_stale(gpu: Gpu, node: NodeState) -> bool:
    return gpu.vendor.name in node.stale


def _setup(gpu: Gpu) -> str:
    """Describe a GPU's binding, vGPUs or partitions. Its applied config lasts while they do."""
    if is_vfio(gpu.function.driver):
        return "VFIO"
    if gpu.vgpus or gpu.driver_mode == VGPU:
        return describe_vgpus(gpu.vgpus) if gpu.vgpus else ""
    # Until a driver has described it, nobody knows whether it is laid out as it should be.
    layout = gpu.layout or ("" if gpu.devices else "unknown")
    return f"{layout} with {gpu.pci.vfs} VFs" if gpu.pci.vfs else layout


def _applied_gpus(node: NodeState, before: AppliedState) -> dict[str, AppliedConfig]:
    """Return the config of each GPU in service. One that cannot be seen keeps its last."""
    configs = {}
    for gpu in node.gpus:
        config, last = gpu.config, before.gpus.get(gpu.address)
        if not (config.in_service and config.mode):
            continue
        if last and (_is_stale(gpu, node) or gpu.pci.lost):
            configs[gpu.address] = last
        else:
            configs[gpu.address] = AppliedConfig(
                config.mode,
                _setup(gpu),
                dict(config.shares),
                config.naming,
                config.merged,
                config.allocation,
                config.on_demand,
            )
    return configs


def _as_last_applied(gpu: Gpu, applied: AppliedState, *, stale: bool) -> Gpu:
    """Put a GPU back in service with its last config, unless its setup has changed since."""
    config = ServingConfig(
        rebound=gpu.address in applied.rebound, mixed=gpu.vendor.name in applied.mixed
    )
    last = applied.gpus.get(gpu.address)
    if last and (
        stale or gpu.pci.lost or last.setup == _setup(gpu) or (last.on_demand and gpu.placements)
    ):
        config = replace(
            config,
            mode=last.mode,
            in_service=True,
            allocation=last.allocation,
            on_demand=last.on_demand,
            shares=last.shares,
            naming=last.naming,
            merged=last.merged,
        )
    return replace(gpu, config=config)


def _for_planning(gpu: Gpu, allocations: Allocations) -> GPUStatus:
    """Return a GPU as the planner reads it, which is also what `gpusteward plan` has of it."""
    pods = allocations.pods_on(gpu)
    devices = tuple(
        DeviceStatus(
            device.id,
            device.resource,
            healthy=False,
            selector=device.vfio.selector if device.vfio else "",
            names=device.names,
            share=gpu.share(device),
            holders=pods.get(device.id, ()),
            claim=allocations.claims.get(device.id, ""),
        )
        for device in gpu.devices
    )
    return structs.replace(gpu.to_status(), devices=devices)


def _with_mode(gpu: Gpu, gpus: Sequence[Gpu], node: NodeState, plan: Plan) -> Gpu:
    """Give a GPU the mode of its target, and put it in service if no step stands before that."""
    target, stale = plan.targets[gpu.address], _is_stale(gpu, node)
    if gpu.config.in_service and (stale or gpu.address in plan.touched):
        return gpu
    awaits_relative = not gpu.config.in_service and _has_relative_to_drain(gpu, gpus, plan)
    gpu = gpu.with_config(mode=target.mode, in_service=False, left_alone=target.why_not)
    if target.mode is None:
        return replace(gpu, probe_targets=())
    if stale:  # until the first discovery, what was stored about its devices may yet hold
        waiting = (t for t in gpu.probe_targets if node.labels is None and not t.fingerprint)
        return replace(gpu, probe_targets=tuple(waiting))
    if not all(step.keeps for step in plan.steps if gpu.address in step.gpus):
        return _while_reconfigured(gpu, target)
    if awaits_relative:
        return replace(gpu, probe_targets=())
    if gpu.driver_mode == VGPU and not (gpu.devices or gpu.problem):
        gpu = gpu.with_config(mode=None, left_alone="it has been given no vGPUs")
        return replace(gpu, probe_targets=())
    return gpu.with_config(in_service=True)


def _has_relative_to_drain(gpu: Gpu, gpus: Sequence[Gpu], plan: Plan) -> bool:
    """Whether a function's PF, or one of its VFs, still serves and is to be drained.

    They are the same hardware, so the one that takes over would share it with the other's pods.
    """
    return any(
        other.config.in_service and other.address in plan.disrupted
        for other in gpus
        if other.pci.parent == gpu.address or other.address == gpu.pci.parent
    )


def _while_reconfigured(gpu: Gpu, target: Target) -> Gpu:
    """Hide a GPU's devices while it is reconfigured. Report vGPUs that differ from its target's."""
    if not gpu.vgpus or target.vgpus in (None, gpu.vgpus):
        return replace(gpu, probe_targets=())
    message = (
        f"it has {describe_vgpus(gpu.vgpus)}, and should have {describe_vgpus(target.vgpus or {})}"
    )
    problem = fault("driver", "WrongVGPUs", message)
    wrong = (
        replace(t, fingerprint=f"{t.fingerprint}-wrong", problem=problem) for t in gpu.probe_targets
    )
    return replace(gpu, probe_targets=tuple(wrong))


def _with_allocation(gpu: Gpu, applied: AppliedState, plan: Plan) -> Gpu:
    """Choose the device plugin or DRA. Once a GPU is offered one way, the other takes a step."""
    last = applied.gpus.get(gpu.address) if gpu.config.in_service else None
    source = last or plan.targets[gpu.address]
    gpu = gpu.with_config(allocation=source.allocation, on_demand=source.on_demand)
    if source.on_demand and gpu.config.in_service and gpu.on_demand_targets:
        return replace(gpu, probe_targets=gpu.on_demand_targets)
    return gpu


def _with_shares(gpu: Gpu, applied: AppliedState, plan: Plan) -> Gpu:
    """Give a GPU's devices their sharing. New devices follow the plan; old ones need a step."""
    if gpu.config.mode != CONTAINER:
        return gpu.with_config(shares={}, naming="auto", merged=False)
    sharing, last = plan.targets[gpu.address].sharing, applied.gpus.get(gpu.address)
    earlier = last.shares if last else {}
    devices = [target.device for target in gpu.probe_targets if target.device]
    shares = {d.id: earlier.get(d.id) or sharing.share(d.names) for d in devices}
    if last and earlier.keys() & shares:
        return gpu.with_config(shares=shares, naming=last.naming, merged=last.merged)
    return gpu.with_config(shares=shares, naming=sharing.naming, merged=sharing.merges(gpu.slices))


def _shared_by_new_names(gpu: Gpu, plan: Plan, mixed: Collection[str]) -> Gpu:
    """Share a GPU's devices as the config says of their new names, when layouts rename them.

    This evicts nobody: a held device is offered to no other pod until it is free.
    """
    config, new = gpu.config, plan.targets[gpu.address].sharing
    old = new.before_renaming(config.naming, mixed=config.mixed)
    if old == new or new.mixed != (gpu.vendor.name in mixed):
        return gpu
    renamed = {
        device.id: new.share(device.names)
        for device in gpu.devices
        if config.shares.get(device.id) == old.share(device.names)
    }
    return gpu.with_config(shares={**config.shares, **renamed})


def _unproven_without_daemon(gpu: Gpu) -> Gpu:
    """Keep a GPU unproven until it has the MPS daemon that its sharing needs.

    A reboot ends a daemon, and a GPU that passed without it would be shared with no limits.
    """
    if gpu.config.mode != CONTAINER or daemon_fits(gpu.daemon, gpu.config.shares.values()):
        return gpu
    targets = (t if t.problem else replace(t, fingerprint="") for t in gpu.probe_targets)
    return replace(gpu, probe_targets=tuple(targets))


def _monitor_devices(
    node: NodeState, applied: AppliedState, held: Collection[str]
) -> dict[str, str]:
    """Return the vendor of each monitor device that is offered, or that a pod still holds."""
    offered = {monitor.device.id: gpu.vendor.name for gpu, monitor in node.monitor_devices}
    return {id: vendor for id, vendor in applied.monitor_devices.items() if id in held} | offered


def _one_device_per_iommu_group(gpus: Sequence[Gpu]) -> Iterator[Gpu]:
    """Offer the passed-through GPUs of an IOMMU group as one device: only one VM can open it."""
    first = {gpu.pci.iommu_group: gpu for gpu in reversed(gpus) if _is_passed_through(gpu)}
    for gpu in gpus:
        if _is_passed_through(gpu):
            yield replace(gpu, probe_targets=first[gpu.pci.iommu_group].probe_targets)
        else:
            yield gpu


def _is_passed_through(gpu: Gpu) -> bool:
    on_vfio = gpu.driver_mode == PASSTHROUGH and gpu.pci.iommu_group is not None
    return gpu.config.in_service and on_vfio
