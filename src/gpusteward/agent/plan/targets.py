"""What each GPU is to become, or why the request is refused whole. No I/O."""

from collections.abc import Mapping
from dataclasses import replace

from gpusteward.agent.plan.allocation import possible_allocation, possible_rule, rule_allocation
from gpusteward.agent.plan.inputs import PlanInput, Target, makes_vgpus
from gpusteward.agent.plan.sharing import SharingConfig, sharing_for
from gpusteward.agent.plan.sriov import physical_rule, wanted_vfs, why_unreported
from gpusteward.agent.plan.validate import (
    check_driver,
    check_groups,
    check_iommu,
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
from gpusteward.vendors.drivers import DRIVERS


def resolve_targets(node: PlanInput, desired: DesiredConfig) -> dict[str, Target]:
    """Return each GPU's target, by address. Raises RefusalError."""
    found: dict[str, Target] = {}
    for gpu in sorted(node.gpus, key=lambda each: bool(each.pci.parent)):
        parent = found.get(gpu.pci.parent, Target())
        if parent.excluded:
            found[gpu.address] = replace(parent, why_not="its physical function is excluded")
        elif parent.on_vfio:
            _check_may_go(desired, gpu, f"passing {gpu.pci.parent} through")
            found[gpu.address] = Target(why_not="its physical function goes to a VM")
        elif parent.vfs is not None and parent.vfs != _vfs_beside(node, gpu):
            _check_may_go(desired, gpu, f"sriov.vfs {parent.vfs} for {gpu.pci.parent}")
            found[gpu.address] = Target(why_not="its physical function is divided anew")
        elif _is_spare_vf(node, desired, gpu):
            found[gpu.address] = Target(why_not="it is a virtual function that is meant for a VM")
        else:
            found[gpu.address] = _allocated(node, desired, gpu, _divided_target(node, desired, gpu))
    _check_something_switches(node, desired, found)
    check_groups(node.gpus, found)
    check_vgpu_config(node, desired, found)
    for vendor in {gpu.vendor for gpu in node.gpus if makes_vgpus(gpu)}:
        check_driver(node, vendor, found)
    return found


def unchanged_target(gpu: GPUStatus) -> Target:
    """Return the target that changes nothing, for when no request can be followed."""
    if not gpu.in_service:
        return Target(why_not="the node's request is refused")
    return Target(gpu.mode, on_vfio=is_vfio(gpu.driver), allocation=gpu.allocation)


def _allocated(node: PlanInput, desired: DesiredConfig, gpu: GPUStatus, target: Target) -> Target:
    """Add to a target how pods are to get the GPU. Only the device plugin shares and renames."""
    if target.mode is None:
        return target
    own, terms = first_rule(desired.rules, gpu) or Rule(), target.sharing
    shared = (terms.rule.replicas or 1) > 1 or terms.rule.resource_name or terms.by_resource
    inherited = rule_allocation(physical_rule(node.gpus, desired, gpu))
    asked = rule_allocation(own) or (
        DEVICE_PLUGIN if shared else inherited or desired.default_allocation
    )
    allocation, unmet = possible_allocation(gpu, asked, node.dra)
    rule, unmet_layout = possible_rule(gpu, target.rule, node.dra)
    target = replace(target, allocation=allocation, rule=rule, unmet=unmet or unmet_layout)
    if allocation == DRA and shared:
        config = f"device plugin config {desired.sharing.config}"
        warning = f"profile {desired.profile} offers GPUs through DRA, where {config} is ignored"
        return replace(target, sharing=SharingConfig(), warning=warning)
    return target


def _check_may_go(desired: DesiredConfig, vf: GPUStatus, cause: str) -> None:
    if (first_rule(desired.rules, vf) or Rule()).exclude:
        raise RefusalError("ExcludedGPU", f"{vf.title} is excluded, but {cause} removes it")


def _vfs_beside(node: PlanInput, vf: GPUStatus) -> int:
    return next(each.pci.vfs for each in node.gpus if each.address == vf.pci.parent)


def _divided_target(node: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Target:
    """Add to a target what follows from virtual functions, and how containers are to share it."""
    inherited = physical_rule(node.gpus, desired, gpu)
    sriov = inherited.sriov or Sriov()
    vfs = wanted_vfs(gpu, sriov) if DRIVERS[gpu.vendor].layout_field == "sriov" else None
    if vfs and (sriov.vf_mode or _asked_mode(node, desired, gpu)) in (PASSTHROUGH, VGPU):
        check_iommu(gpu)  # before the VFs are made, and not once they show the same lack
    left = 0 if makes_vgpus(gpu) else gpu.pci.vfs if vfs is None else vfs
    target = _target(node, desired, gpu, keeps_vfs=bool(left), asks_vfs=bool(vfs))
    if target.unreported:
        return replace(target, why_not=f"it is divided into {left} virtual functions", vfs=vfs)
    if target.mode != CONTAINER:
        return target
    if why_not := why_unreported(gpu, left, sriov, desired):
        return Target(why_not=why_not, vfs=vfs, unreported=True)
    rule = first_rule(desired.rules, gpu) or inherited
    terms = sharing_for(gpu, rule, desired)
    return replace(
        target, vfs=vfs, rule=rule, sharing=terms, warning=target.warning or terms.warning
    )


def _target(
    node: PlanInput, desired: DesiredConfig, gpu: GPUStatus, *, keeps_vfs: bool, asks_vfs: bool
) -> Target:
    rule = first_rule(desired.rules, gpu) or Rule()
    if rule.exclude:
        return Target(why_not=f"profile {desired.profile} excludes it", excluded=True)
    mode = _asked_mode(node, desired, gpu)
    if mode is None:
        return _as_found(node, gpu)

    outright = rule.mode is not None and names_specific_gpus(rule.select)
    if not (outright and mode == PASSTHROUGH) and (reason := _not_ours(gpu)):
        return Target(why_not=reason)
    if mode == CONTAINER:
        return Target(CONTAINER)
    if asks_vfs or (keeps_vfs and not (outright and mode == PASSTHROUGH)):
        return Target(unreported=True)  # it is its VFs that go to VMs
    given_up = is_vfio(gpu.driver) or node.driver(gpu.vendor).mode == mode == VGPU
    if gpu.pci.console and not (outright or given_up):
        warning = (
            f"{gpu.title} has the console, so it stays as it is; to give it to VMs, "
            f"select it by address in a GPUProfile rule that names the mode"
        )
        return replace(_as_found(node, gpu), warning=warning)
    if mode == VGPU and makes_vgpus(gpu):
        return _with_vgpus(node, desired, gpu)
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


def _is_spare_vf(node: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> bool:
    """A host driver for virtualisation, such as AMD's gim, leaves its VFs without a driver."""
    native = DRIVERS[gpu.vendor].drivers
    lent = any(each.address == gpu.pci.parent and each.driver not in native for each in node.gpus)
    return lent and not (gpu.driver or gpu.claimed or _asked_mode(node, desired, gpu))


def _asked_mode(node: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Mode | None:
    rule = first_rule(desired.rules, gpu) or Rule()
    if gpu.pci.parent and not (rule.mode and names_specific_gpus(rule.select) and not rule.sriov):
        sriov = physical_rule(node.gpus, desired, gpu).sriov
        if sriov and sriov.vf_mode:
            return sriov.vf_mode
    return rule.mode or desired.vendor_modes.get(gpu.vendor) or desired.mode


def _as_found(node: PlanInput, gpu: GPUStatus) -> Target:
    if is_vfio(gpu.driver) and not gpu.claimed:
        return Target(why_not=f"it is bound to {gpu.driver}")
    if reason := _not_ours(gpu):
        return Target(why_not=reason)
    driver = node.driver(gpu.vendor)
    if driver.mode == VGPU and not node.driver_operand(gpu.vendor, CONTAINER):
        if gpu.in_service and gpu.mode == VGPU:
            return Target(VGPU)
        if not gpu.claimed:
            return Target(why_not=f"it has a vGPU host driver; set mode {VGPU} to offer vGPUs")
    return Target(CONTAINER, as_found=True)


def _not_ours(gpu: GPUStatus) -> str:
    vendor = DRIVERS[gpu.vendor]
    if gpu.driver not in ("", *vendor.drivers, *vendor.unfit_drivers) and not is_vfio(gpu.driver):
        return f"it is bound to {gpu.driver}"
    return ""


def _awaits_identity(desired: DesiredConfig, gpu: GPUStatus) -> bool:
    """A driver that is not part of the kernel holds a GPU for a while before it can name it."""
    vendor = DRIVERS[gpu.vendor]
    may_tell = gpu.driver not in vendor.drivers or vendor.driver_manager is not None
    unseen = not (gpu.uuid or gpu.claimed or gpu.pci.parent or is_vfio(gpu.driver))
    return unseen and may_tell and rule_depends_on_identity(desired.rules, gpu)


def _with_vgpus(node: PlanInput, desired: DesiredConfig, gpu: GPUStatus) -> Target:
    own = profile_vgpus(gpu, desired)
    if maker := node.vgpu_operand(gpu.vendor):
        if own:
            message = f"profile {desired.profile} sets vgpu, but operand {maker.name} makes them"
            raise RefusalError("VGPUsNotOurs", f"{message}; remove the field or disable it")
        return Target(VGPU)
    counts = wanted_vgpus(gpu, own, desired.vgpu)
    return Target(VGPU, manages_vgpus=True, vgpus=counts, warning=precedence_warning(gpu, desired))


def _check_something_switches(
    node: PlanInput, desired: DesiredConfig, found: Mapping[str, Target]
) -> None:
    """One GPU that must stay is worth a warning, but success would be a lie if all must."""
    asked = [
        (gpu, mode, found[gpu.address])
        for gpu in node.gpus
        if (mode := _asked_mode(node, desired, gpu)) in (PASSTHROUGH, VGPU)
        and not found[gpu.address].excluded
        and not _awaits_identity(desired, gpu)
    ]
    more_to_come = any(found[gpu.address].vfs not in (None, gpu.pci.vfs) for gpu in node.gpus)
    if asked and not more_to_come and all(target.mode != mode for _, mode, target in asked):
        gpu, mode, target = asked[0]
        why = target.warning or f"{gpu.title} is left alone, as {target.why_not}"
        raise RefusalError("NothingToSwitch", f"no GPU can go to {mode}: {why}")
