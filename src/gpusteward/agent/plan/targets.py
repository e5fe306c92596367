"""Decides what each GPU is to become, or refuses the config as a whole. No I/O."""

from dataclasses import replace

from gpusteward.agent.plan.allocation_method import (
    possible_allocation,
    possible_rule,
    rule_allocation,
)
from gpusteward.agent.plan.inputs import PlanInput, Target, Targets, makes_vgpus
from gpusteward.agent.plan.sharing import SharingConfig, sharing_for
from gpusteward.agent.plan.sriov import physical_rule, wanted_vfs, why_unreported
from gpusteward.agent.plan.validate import (
    check_driver,
    check_iommu,
    check_iommu_groups,
    check_vgpu_config,
)
from gpusteward.agent.plan.vgpus import precedence_warning, profile_vgpus, wanted_vgpus
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import DEVICE_PLUGIN, DRA
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU, Mode, Rule, Sriov
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule, names_specific_gpus, rule_depends_on_identity
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.driver_registry import DRIVERS


def resolve_targets(inputs: PlanInput, desired: DesiredConfig) -> dict[str, Target]:
    """Return each GPU's target, by address. Raises RefusalError."""
    targets: dict[str, Target] = {}
    for gpu in sorted(inputs.gpus, key=lambda gpu: bool(gpu.pci.parent)):  # VFs come last
        targets[gpu.address] = _target(inputs, desired, gpu, targets.get(gpu.pci.parent, Target()))
    _check_any_gpu_switches(inputs, desired, targets)
    check_iommu_groups(inputs.gpus, targets)
    check_vgpu_config(inputs, desired, targets)
    for vendor in {gpu.vendor for gpu in inputs.gpus if makes_vgpus(gpu)}:
        check_driver(inputs, vendor, targets)
    return targets


def unchanged_target(gpu: GPUStatus) -> Target:
    """Return the target that changes nothing, for when no config can be followed."""
    if not gpu.in_service:
        return Target(why_not="the node's request is refused")
    return Target(gpu.mode, on_vfio=is_vfio(gpu.driver), allocation=gpu.allocation)


def _target(inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus, parent: Target) -> Target:
    """Return one GPU's target. `parent` is that of its physical function, if it is a VF."""
    if parent.excluded:
        return replace(parent, why_not="its physical function is excluded")
    if parent.on_vfio:
        _check_vf_removable(desired, gpu, f"passing {gpu.pci.parent} through")
        return Target(why_not="its physical function goes to a VM")
    if parent.vfs is not None and parent.vfs != _vfs_of_parent(inputs, gpu):
        _check_vf_removable(desired, gpu, f"sriov.vfs {parent.vfs} for {gpu.pci.parent}")
        return Target(why_not="its physical function is divided anew")
    if _is_spare_vf(inputs, desired, gpu):
        return Target(why_not="it is a virtual function that is meant for a VM")
    return _with_allocation(inputs, desired, gpu, _target_with_vfs(inputs, desired, gpu))


def _with_allocation(
    inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus, target: Target
) -> Target:
    """Add to a target how pods are to get the GPU. Only the device plugin shares and renames."""
    if target.mode is None:
        return target
    sharing = target.sharing
    shared = (sharing.rule.replicas or 1) > 1 or sharing.rule.resource_name or sharing.by_resource
    inherited = rule_allocation(physical_rule(inputs.gpus, desired, gpu))
    default = DEVICE_PLUGIN if shared else inherited or desired.default_allocation
    asked = rule_allocation(_rule(desired, gpu)) or default
    allocation, unmet = possible_allocation(gpu, asked, inputs.dra)
    rule, unmet_layout = possible_rule(gpu, target.rule, inputs.dra)
    target = replace(target, allocation=allocation, rule=rule, unmet=unmet or unmet_layout)
    if allocation == DRA and shared:
        config = f"device plugin config {desired.sharing.config}"
        warning = f"profile {desired.profile} offers GPUs through DRA, where {config} is ignored"
        return replace(target, sharing=SharingConfig(), warning=warning)
    return target


def _target_with_vfs(inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Target:
    """Return a GPU's target with its mode, its number of VFs, and its sharing."""
    inherited = physical_rule(inputs.gpus, desired, gpu)
    sriov = inherited.sriov or Sriov()
    vfs = wanted_vfs(gpu, sriov)
    if vfs and (sriov.vf_mode or _asked_mode(inputs, desired, gpu)) in (PASSTHROUGH, VGPU):
        check_iommu(gpu)  # before the VFs are made, and not once they show the same lack
    final_vfs = 0 if makes_vgpus(gpu) else gpu.pci.vfs if vfs is None else vfs
    target = _mode_target(inputs, desired, gpu, keeps_vfs=bool(final_vfs), asks_vfs=bool(vfs))
    if target.unreported:
        return replace(target, why_not=f"it is divided into {final_vfs} virtual functions", vfs=vfs)
    if target.mode != CONTAINER:
        return target
    if why_not := why_unreported(gpu, final_vfs, sriov, desired):
        return Target(why_not=why_not, vfs=vfs, unreported=True)
    rule = first_rule(desired.rules, gpu) or inherited
    sharing = sharing_for(gpu, rule, desired)
    warning = target.warning or sharing.warning
    return replace(target, vfs=vfs, rule=rule, sharing=sharing, warning=warning)


def _mode_target(
    inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus, *, keeps_vfs: bool, asks_vfs: bool
) -> Target:
    """Return the target that follows from the mode that a GPU is asked for."""
    rule = _rule(desired, gpu)
    if rule.exclude:
        return Target(why_not=f"profile {desired.profile} excludes it", excluded=True)
    mode = _asked_mode(inputs, desired, gpu)
    if mode is None:
        return _default_target(inputs, gpu)
    is_explicit = rule.mode is not None and names_specific_gpus(rule.select)
    forces_passthrough = is_explicit and mode == PASSTHROUGH
    if _has_foreign_driver(gpu) and not forces_passthrough:
        return Target(why_not=f"it is bound to {gpu.driver}")
    if mode == CONTAINER:
        return Target(CONTAINER)
    if asks_vfs or (keeps_vfs and not forces_passthrough):
        return Target(unreported=True)  # it is its VFs that go to VMs
    already_for_vms = is_vfio(gpu.driver) or inputs.driver(gpu.vendor).mode == mode == VGPU
    if gpu.pci.console and not (is_explicit or already_for_vms):
        warning = (
            f"{gpu.title} has the console, so it stays as it is; to give it to VMs, "
            f"select it by address in a GPUProfile rule that names the mode"
        )
        return replace(_default_target(inputs, gpu), warning=warning)
    if mode == VGPU and makes_vgpus(gpu):
        return _vgpu_target(inputs, desired, gpu)
    if mode == VGPU and not gpu.pci.parent:
        message = f"{gpu.title} has no virtual functions to give to VMs; valid modes for it: "
        raise RefusalError("NoVirtualFunctions", f"{message}{CONTAINER}, {PASSTHROUGH}")
    if _awaits_identity(desired, gpu):
        warning = (
            f"{gpu.title} stays off VFIO until its driver has told its UUID and model; "
            "a rule that selects by address needs neither"
        )
        return Target(CONTAINER, warning=warning)
    return Target(mode, on_vfio=True)


def _default_target(inputs: PlanInput, gpu: GPUStatus) -> Target:
    """Return the target of a GPU that is asked for no mode: containers, if it is free for them."""
    if (is_vfio(gpu.driver) and not gpu.claimed) or _has_foreign_driver(gpu):
        return Target(why_not=f"it is bound to {gpu.driver}")
    driver = inputs.driver(gpu.vendor)
    if driver.mode == VGPU and not inputs.driver_operand(gpu.vendor, CONTAINER):
        if gpu.in_service and gpu.mode == VGPU:
            return Target(VGPU)
        if not gpu.claimed:
            return Target(why_not=f"it has a vGPU host driver; set mode {VGPU} to offer vGPUs")
    return Target(CONTAINER, as_found=True)


def _vgpu_target(inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Target:
    from_profile = profile_vgpus(gpu, desired)
    if operand := inputs.vgpu_operand(gpu.vendor):
        if from_profile:
            message = f"profile {desired.profile} sets vgpu, but operand {operand.name} makes them"
            raise RefusalError("VGPUsNotOurs", f"{message}; remove the field or disable it")
        return Target(VGPU)
    counts = wanted_vgpus(gpu, from_profile, desired.vgpu)
    return Target(VGPU, manages_vgpus=True, vgpus=counts, warning=precedence_warning(gpu, desired))


def _rule(desired: DesiredConfig, gpu: GPUStatus) -> Rule:
    return first_rule(desired.rules, gpu) or Rule()


def _asked_mode(inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Mode | None:
    """Return the mode that a config names for a GPU, from the most specific setting."""
    rule = _rule(desired, gpu)
    if gpu.pci.parent and not (rule.mode and names_specific_gpus(rule.select) and not rule.sriov):
        sriov = physical_rule(inputs.gpus, desired, gpu).sriov
        if sriov and sriov.vf_mode:
            return sriov.vf_mode
    return rule.mode or desired.vendor_modes.get(gpu.vendor) or desired.mode


def _vfs_of_parent(inputs: PlanInput, vf: GPUStatus) -> int:
    return next(gpu.pci.vfs for gpu in inputs.gpus if gpu.address == vf.pci.parent)


def _is_spare_vf(inputs: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> bool:
    """Whether a GPU is a VF that waits for a VM, and that the config asks nothing of.

    A host driver for virtualisation, such as AMD's gim, leaves its VFs without a driver.
    """
    native = DRIVERS[gpu.vendor].drivers
    virtualised = any(
        pf.address == gpu.pci.parent and pf.driver not in native for pf in inputs.gpus
    )
    return virtualised and not (gpu.driver or gpu.claimed or _asked_mode(inputs, desired, gpu))


def _has_foreign_driver(gpu: GPUStatus) -> bool:
    """Whether somebody has bound a GPU to a driver that is neither its vendor's nor VFIO."""
    vendor = DRIVERS[gpu.vendor]
    expected = ("", *vendor.drivers, *vendor.unfit_drivers)
    return gpu.driver not in expected and not is_vfio(gpu.driver)


def _awaits_identity(desired: DesiredConfig, gpu: GPUStatus) -> bool:
    """Whether a GPU's rule depends on a UUID or a model that its driver has yet to report.

    A driver that is not part of the kernel holds a GPU for a while before it can name it.
    """
    vendor = DRIVERS[gpu.vendor]
    may_yet_report = gpu.driver not in vendor.drivers or vendor.driver_manager is not None
    unidentified = not (gpu.uuid or gpu.claimed or gpu.pci.parent or is_vfio(gpu.driver))
    return unidentified and may_yet_report and rule_depends_on_identity(desired.rules, gpu)


def _check_vf_removable(desired: DesiredConfig, vf: GPUStatus, cause: str) -> None:
    if _rule(desired, vf).exclude:
        raise RefusalError("ExcludedGPU", f"{vf.title} is excluded, but {cause} removes it")


def _check_any_gpu_switches(inputs: PlanInput, desired: DesiredConfig, targets: Targets) -> None:
    """Refuse a config that asks for GPUs for VMs, if none of them can switch.

    One GPU that must stay gets a warning. If all must stay, the node must not report success.
    """
    asked = [
        (gpu, mode, targets[gpu.address])
        for gpu in inputs.gpus
        if (mode := _asked_mode(inputs, desired, gpu)) in (PASSTHROUGH, VGPU)
        and not targets[gpu.address].excluded
        and not _awaits_identity(desired, gpu)
    ]
    changes_vfs = any(targets[gpu.address].vfs not in (None, gpu.pci.vfs) for gpu in inputs.gpus)
    if asked and not changes_vfs and all(target.mode != mode for _, mode, target in asked):
        gpu, mode, target = asked[0]
        why = target.warning or f"{gpu.title} is left alone, as {target.why_not}"
        raise RefusalError("NothingToSwitch", f"no GPU can go to {mode}: {why}")
