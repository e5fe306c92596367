"""Has a vendor plan its GPUs' partitions, and decides how the partitions are named. No I/O.

Every function here takes the GPUs of one vendor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.plan.inputs import Target, Targets
from gpusteward.agent.plan.sharing import SharingConfig
from gpusteward.api.desired_config import DesiredConfig, SharedResource
from gpusteward.api.layouts import DEVICE_PLUGIN
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.driver_registry import DRIVERS

_LAYOUT_FIELDS = ("mig", "partition", "sriov")
SHARING_LOST = "SharingLost"


def plan_layouts(gpus: Sequence[GPUStatus], targets: Targets, desired: DesiredConfig) -> LayoutPlan:
    """Return the steps to the desired partitions, and their outcome. Raises RefusalError."""
    partitioner = DRIVERS[gpus[0].vendor].partitioner
    for gpu in gpus:
        _check_layout_field(gpu, desired)
    if partitioner is None:
        return LayoutPlan()
    rules = {
        gpu.address: targets[gpu.address].rule
        for gpu in gpus
        if targets[gpu.address].mode == CONTAINER
    }
    # Binding comes first, so the GPUs that go to VFIO have left the driver by then.
    after_binding = [
        structs.replace(gpu, driver="vfio-pci") if targets[gpu.address].on_vfio else gpu
        for gpu in gpus
    ]
    layouts = partitioner.plan_layouts(after_binding, rules, desired)
    if not any(gpu.recalled and gpu.address in rules for gpu in gpus):
        return layouts
    # A GPU on VFIO, or without its driver, gets no step yet. But its remembered capabilities can
    # refuse a config before any pod is evicted, and show how its devices will be named.
    remembered = [_with_remembered_capabilities(gpu) for gpu in after_binding]
    predicted = partitioner.plan_layouts(remembered, rules, desired)
    return replace(layouts, names={**predicted.names, **layouts.names})


def targets_with_layouts(
    gpus: Sequence[GPUStatus], targets: Targets, layouts: LayoutPlan, desired: DesiredConfig
) -> dict[str, Target]:
    """Return the container GPUs' targets, with the naming and devices that the layouts lead to.

    Raises RefusalError.
    """
    vendor = gpus[0].vendor
    naming = desired.naming.get(vendor, "auto")
    for_containers = [gpu for gpu in gpus if targets[gpu.address].mode == CONTAINER]
    sizes = {
        name
        for gpu in for_containers
        if targets[gpu.address].allocation == DEVICE_PLUGIN
        for name in layouts.names.get(gpu.address) or _unchanged_sizes(gpu, layouts)
        if name
    }
    if naming == "single" and len(sizes) > 1:
        message = (
            f"the policy names all {vendor} devices alike (single), but they would differ: "
            f"{', '.join(sorted(sizes))}; make them the same, or name them by auto or mixed"
        )
        raise RefusalError("NotUniform", message)
    mixed = naming == "mixed" or (naming == "auto" and len(sizes) > 1)

    def with_layout(address: str) -> Target:
        target = replace(targets[address], empty=address in layouts.empty)
        if target.allocation == DEVICE_PLUGIN:
            return replace(target, sharing=replace(target.sharing, mixed=mixed, naming=naming))
        on_demand = address in layouts.on_demand
        return replace(target, on_demand=on_demand, empty=target.empty and not on_demand)

    return {gpu.address: with_layout(gpu.address) for gpu in for_containers}


def check_sharing_kept(
    gpus: Sequence[GPUStatus], targets: Targets, layouts: LayoutPlan, desired: DesiredConfig
) -> None:
    """Refuse a layout that would rename another GPU's devices out of the config that shares them.

    Pods that ask for the shared resource would find it gone from a GPU that nobody changed.
    """
    for gpu in gpus:
        new_sharing = targets[gpu.address].sharing
        old_sharing = new_sharing.before_renaming(gpu.naming, mixed=gpu.mixed)
        sizes = {device.names[-1] for device in gpu.devices if device.names}
        if not gpu.in_service or layouts.names.get(gpu.address, sizes) != sizes:
            continue
        for device in gpu.devices:
            entry = old_sharing.entry(device.names)
            if entry and device.share.replicas > 1 and not new_sharing.entry(device.names):
                message = (
                    f"with several sizes on the node, the devices of {gpu.title} would become "
                    f"{device.names[-1]}, and device plugin config {desired.sharing.config} shares "
                    f"them only as {entry.resource}; list the new name there too, or set "
                    "migStrategy to mixed to end their sharing"
                )
                raise RefusalError(SHARING_LOST, message)


def unused_sharing_warnings(
    gpus: Sequence[GPUStatus], targets: Targets, layouts: LayoutPlan, desired: DesiredConfig
) -> list[str]:
    """Warn of a sharing config that matches no device, or of an entry that ceases to match any."""
    request, whole = desired.sharing, DRIVERS[gpus[0].vendor].whole_gpu_resource
    sharing = {g.address: targets[g.address].sharing for g in gpus if g.vendor == request.vendor}
    matches = [
        sharing[address].entry((whole, name)) or sharing[address].rule.replicas
        for address, names in layouts.names.items()
        if address in sharing
        for name in names
    ]
    if not matches:
        return []
    if request.resources and not any(matches):
        shared = ", ".join(dict.fromkeys(entry.resource for entry in request.resources))
        return [f"device plugin config {request.config} is for none of these devices: {shared}"]
    in_use = {
        resource
        for gpu in gpus
        if gpu.address in sharing and gpu.in_service
        for resource in _shared_resources(gpu, sharing[gpu.address])
    }
    staying = {match.resource for match in matches if isinstance(match, SharedResource)}
    return [
        f"no device will be left of {resource}, which device plugin config {request.config} shares"
        for resource in sorted(in_use - staying)
    ]


def _shared_resources(gpu: GPUStatus, sharing: SharingConfig) -> Iterator[str]:
    """Yield the resources of the vendor's config by which a GPU's devices are shared now."""
    old_sharing = sharing.before_renaming(gpu.naming, mixed=gpu.mixed)
    for device in gpu.devices:
        if device.share.replicas > 1 and (entry := old_sharing.entry(device.names)):
            yield entry.resource


def _with_remembered_capabilities(gpu: GPUStatus) -> GPUStatus:
    return structs.replace(gpu, **structs.asdict(gpu.recalled)) if gpu.recalled else gpu


def _unchanged_sizes(gpu: GPUStatus, layouts: LayoutPlan) -> list[str]:
    """Return the by-size names of a GPU's devices, unless a step is to change its layout."""
    changes = any(gpu.address in step.gpus for step in layouts.steps)
    return [] if changes else [name for device in gpu.devices for name in device.names[1:]]


def _check_layout_field(gpu: GPUStatus, desired: DesiredConfig) -> None:
    """Refuse a rule that divides a GPU by another vendor's field."""
    rule, valid = first_rule(desired.rules, gpu), DRIVERS[gpu.vendor].layout_field
    if rule is None or (rule.mig and not rule.mig.enabled):  # any GPU can do without MIG
        return
    for name in _LAYOUT_FIELDS:
        if name != valid and getattr(rule, name) is not None:
            message = f"profile {desired.profile} sets {name} for {gpu.title}, which takes {valid}"
            raise RefusalError("WrongVendor", f"{message}; add select.vendor to the rule")
