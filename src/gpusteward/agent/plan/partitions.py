"""Asks a vendor for the way to its GPUs' partitions, and settles how they are named. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.plan.inputs import Target
from gpusteward.api.desired_config import DesiredConfig, SharedResource
from gpusteward.api.layouts import DEVICE_PLUGIN
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.drivers import DRIVERS

_LAYOUT_FIELDS = ("mig", "partition", "sriov")
SHARING_LOST = "SharingLost"


def plan_layouts(
    gpus: Sequence[GPUStatus], wanted: Mapping[str, Target], desired: DesiredConfig
) -> LayoutPlan:
    """Plan for one vendor's GPUs. Raises RefusalError."""
    vendor = DRIVERS[gpus[0].vendor]
    for gpu in gpus:
        _check_fields(gpu, desired)
    if vendor.partitioner is None:
        return LayoutPlan()
    rules = {
        gpu.address: wanted[gpu.address].rule
        for gpu in gpus
        if wanted[gpu.address].mode == CONTAINER
    }
    # Binding comes first, so those that go to VFIO are out of the driver's way by then.
    by_then = [
        structs.replace(gpu, driver="vfio-pci") if wanted[gpu.address].on_vfio else gpu
        for gpu in gpus
    ]
    layouts = vendor.partitioner.plan_layouts(by_then, rules, desired)
    if not any(gpu.recalled and gpu.address in rules for gpu in gpus):
        return layouts
    # A GPU on VFIO, or without its driver, gets no step yet. But what it was last seen to be
    # can refuse a request before anyone is evicted, and tell how its devices will be named.
    foreseen = vendor.partitioner.plan_layouts(
        [_as_recalled(gpu) for gpu in by_then], rules, desired
    )
    return replace(layouts, names={**foreseen.names, **layouts.names})


def _as_recalled(gpu: GPUStatus) -> GPUStatus:
    return structs.replace(gpu, **structs.asdict(gpu.recalled)) if gpu.recalled else gpu


def named(
    gpus: Sequence[GPUStatus],
    wanted: Mapping[str, Target],
    layouts: LayoutPlan,
    desired: DesiredConfig,
) -> dict[str, Target]:
    """Return one vendor's targets, with the naming that they end up under. Raises RefusalError."""
    vendor = gpus[0].vendor
    naming = desired.naming.get(vendor, "auto")
    serving = [gpu for gpu in gpus if wanted[gpu.address].mode == CONTAINER]
    sizes = {
        name
        for gpu in serving
        if wanted[gpu.address].allocation == DEVICE_PLUGIN
        for name in layouts.names.get(gpu.address) or _present_names(gpu, layouts)
        if name
    }
    if naming == "single" and len(sizes) > 1:
        message = (
            f"the policy names all {vendor} devices alike (single), but they would differ: "
            f"{', '.join(sorted(sizes))}; make them the same, or name them by auto or mixed"
        )
        raise RefusalError("NotUniform", message)
    mixed = naming == "mixed" or (naming == "auto" and len(sizes) > 1)

    def settled(address: str) -> Target:
        target = replace(wanted[address], empty=address in layouts.empty)
        if target.allocation == DEVICE_PLUGIN:
            return replace(target, sharing=replace(target.sharing, mixed=mixed, naming=naming))
        on_demand = address in layouts.on_demand
        return replace(target, on_demand=on_demand, empty=target.empty and not on_demand)

    return {gpu.address: settled(gpu.address) for gpu in serving}


def check_sharing_kept(
    gpus: Sequence[GPUStatus],
    wanted: Mapping[str, Target],
    layouts: LayoutPlan,
    desired: DesiredConfig,
) -> None:
    """Refuse a layout that would rename another GPU's devices out of the config that shares them.

    Pods that ask for the shared resource would find it gone from a GPU that nobody changed.
    """
    for gpu in gpus:
        terms = wanted[gpu.address].sharing
        present = terms.before_renaming(gpu.naming, mixed=gpu.mixed)
        sizes = {device.names[-1] for device in gpu.devices if device.names}
        if not gpu.in_service or layouts.names.get(gpu.address, sizes) != sizes:
            continue
        for device in gpu.devices:
            entry = present.entry(device.names)
            if entry and device.share.replicas > 1 and not terms.entry(device.names):
                message = (
                    f"with several sizes on the node, the devices of {gpu.title} would become "
                    f"{device.names[-1]}, and device plugin config {desired.sharing.config} shares "
                    f"them only as {entry.resource}; list the new name there too, or set "
                    "migStrategy to mixed to end their sharing"
                )
                raise RefusalError(SHARING_LOST, message)


def unused_sharing(
    gpus: Sequence[GPUStatus],
    wanted: Mapping[str, Target],
    layouts: LayoutPlan,
    desired: DesiredConfig,
) -> list[str]:
    """Warn of a vendor's sharing config that fits nothing, or of an entry that ceases to fit."""
    request, whole = desired.sharing, DRIVERS[gpus[0].vendor].whole_gpu_resource
    terms = {
        gpu.address: wanted[gpu.address].sharing for gpu in gpus if gpu.vendor == request.vendor
    }
    fits = [
        terms[address].entry((whole, name)) or terms[address].rule.replicas
        for address, names in layouts.names.items()
        if address in terms
        for name in names
    ]
    if request.resources and fits and not any(fits):
        shared = ", ".join(dict.fromkeys(each.resource for each in request.resources))
        return [f"device plugin config {request.config} is for none of these devices: {shared}"]
    in_use = {
        entry.resource
        for gpu in gpus
        if gpu.address in terms and gpu.in_service
        for present in [terms[gpu.address].before_renaming(gpu.naming, mixed=gpu.mixed)]
        for device in gpu.devices
        if device.share.replicas > 1 and (entry := present.entry(device.names))
    }
    staying = {fit.resource for fit in fits if isinstance(fit, SharedResource)}
    return [
        f"no device will be left of {resource}, which device plugin config {request.config} shares"
        for resource in (sorted(in_use - staying) if fits else ())
    ]


def _present_names(gpu: GPUStatus, layouts: LayoutPlan) -> list[str]:
    changes = any(gpu.address in step.gpus for step in layouts.steps)
    return [] if changes else [name for each in gpu.devices for name in each.names[1:]]


def _check_fields(gpu: GPUStatus, desired: DesiredConfig) -> None:
    rule, own = first_rule(desired.rules, gpu), DRIVERS[gpu.vendor].layout_field
    if rule is None or (rule.mig and not rule.mig.enabled):  # any GPU can do without MIG
        return
    for name in _LAYOUT_FIELDS:
        if name != own and getattr(rule, name) is not None:
            message = f"profile {desired.profile} sets {name} for {gpu.title}, which takes {own}"
            raise RefusalError("WrongVendor", f"{message}; add select.vendor to the rule")
