"""Refuses targets that conflict with each other, or that this node cannot meet. No I/O.

Each `check_` function raises RefusalError.
"""

from collections.abc import Sequence

from gpusteward.agent.plan.inputs import PlanInput, Target, Targets, model_resource
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import DEVICE_PLUGIN
from gpusteward.api.node import GPUStatus
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU, Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.registry import CONFIG_FORMATS
from gpusteward.vendors.vm_resources import vm_resource_kind

NAME_TAKEN = "ResourceNameTaken"
_INERT_DRIVERS = ("", "pci-stub")  # drivers that do nothing with a device


def check_iommu(gpu: GPUStatus) -> None:
    """Refuse to give VMs a GPU that is in no IOMMU group."""
    if gpu.pci.iommu_group is None:
        message = f"{gpu.title} is in no IOMMU group, so no VM can have it"
        hint = "turn the IOMMU on in the firmware and on the kernel's command line"
        raise RefusalError("NoIOMMU", f"{message}; {hint}")


def check_iommu_groups(gpus: Sequence[GPUStatus], targets: Targets) -> None:
    """Refuse to pass through part of an IOMMU group. A VM gets a whole group or nothing."""
    to_vfio = [gpu for gpu in gpus if targets[gpu.address].on_vfio and not gpu.pci.lost]
    for gpu in to_vfio:
        check_iommu(gpu)
        bound_together = {
            address
            for other in to_vfio
            if other.vendor == gpu.vendor
            for address in (other.address, *other.pci.companions)
        }
        for address, driver in gpu.pci.neighbours.items():
            neighbour = targets.get(address, Target())
            if neighbour.on_vfio and neighbour.allocation != targets[gpu.address].allocation:
                message = f"{gpu.title} shares IOMMU group {gpu.pci.iommu_group} with {address}"
                raise RefusalError("GroupShared", f"{message}; give both the same allocation")
            if address not in bound_together and (
                driver not in _INERT_DRIVERS or address in targets
            ):
                message = f"{gpu.title} shares IOMMU group {gpu.pci.iommu_group} with {address}"
                hint = "pass both through" if address in targets else "move one to another slot"
                raise RefusalError("GroupShared", f"{message} ({driver or 'no driver'}); {hint}")


def check_vgpu_config(inputs: PlanInput, desired: DesiredConfig, targets: Targets) -> None:
    """Refuse a vGPU config that has no entry for any of the GPUs that depend on it."""
    rules = desired.vgpu.rules
    gpus = [
        gpu
        for gpu in inputs.gpus
        if targets[gpu.address].manages_vgpus
        if desired.profile_yields_to(desired.vgpu)
        or not (first_rule(desired.rules, gpu) or Rule()).vgpu
    ]
    if rules is not None and gpus and not any(first_rule(rules, gpu) for gpu in gpus):
        ids = ", ".join(sorted({gpu.device_id for gpu in gpus}))
        message = f"vGPU config {desired.vgpu.config} has no entry for this node's GPUs ({ids})"
        label = next(format.label for format in CONFIG_FORMATS if format.field == "vgpu")
        raise RefusalError("BadVGPUConfig", f"{message}; choose another with {label}")


def check_resource_names(
    gpus: Sequence[GPUStatus],
    desired: DesiredConfig,
    targets: Targets,
    model_names: Sequence[ResourceName],
) -> None:
    """Refuse a VM's resource name for containers, even if this node has no GPU for VMs.

    The scheduler pools a name across the cluster, so a VM would be sent to a container's device.
    """
    for gpu in gpus:
        target = targets[gpu.address]
        if target.mode != CONTAINER or target.allocation != DEVICE_PLUGIN:
            continue
        config = f"device plugin config {desired.sharing.config}"
        given = [(config, entry.rule.resource_name) for entry in target.sharing.by_resource]
        given.append(("the policy's resourceNames", model_resource(gpu.model, model_names)))
        if name := target.sharing.rule.resource_name:
            given = [(f"profile {desired.profile}", name)]
        for source, name in given:
            if taken := name and vm_device_named(name, gpus):
                message = f"{source} would offer {gpu.title} to containers as {name}"
                hint = f"VMs get {taken} under that name; choose another"
                raise RefusalError(NAME_TAKEN, f"{message}, but {hint}")


def vm_device_named(name: str, gpus: Sequence[GPUStatus]) -> str:
    """Say what VMs get under a resource name, here or on any node. Empty if it is free."""
    for gpu in gpus:
        if any(device.selector and device.resource == name for device in gpu.devices):
            return gpu.title
    # A board that is in no database is passed through under its device id.
    unlisted = (gpu.title for gpu in gpus if name == f"{gpu.vendor}.com/{gpu.device_id}")
    return vm_resource_kind(name) or next(unlisted, "")


def check_driver(inputs: PlanInput, vendor: str, targets: Targets) -> None:
    """Refuse modes that a vendor's driver cannot serve on this node.

    One kernel module serves all of the vendor's GPUs, and it serves either containers or vGPUs.
    """
    gpus = inputs.gpus_of(vendor)
    by_mode = {targets[gpu.address].mode: gpu for gpu in gpus}
    if CONTAINER in by_mode and VGPU in by_mode:
        mix = f"{by_mode[CONTAINER].title} is for containers and {by_mode[VGPU].title} for vGPUs"
        hint = f"either can share a node with {PASSTHROUGH}"
        raise RefusalError("DriversConflict", f"{mix}, which need different host drivers; {hint}")

    excluded = [gpu for gpu in gpus if targets[gpu.address].excluded and not is_vfio(gpu.driver)]
    if VGPU in by_mode and excluded and (operand := inputs.vgpu_operand(vendor)):
        message = f"{excluded[0].title} is excluded, but operand {operand.name} would divide it too"
        raise RefusalError("ExcludedGPU", message)

    driver = inputs.driver(vendor)
    if VGPU in by_mode and driver.mode != VGPU and not inputs.driver_operand(vendor, VGPU):
        hint = "install one on the host, or enable a vGPU manager in the policy's operands"
        if driver.on_host:
            hint = "the driver installed on the host serves only containers; replace or remove it"
        elif inputs.has_foreign_container(vendor):
            hint = "another operator's driver container runs here; stop it"
        raise RefusalError("NoVGPUDriver", f"the node has no vGPU host driver: {hint}")
    only_vgpus = driver.mode == VGPU and not inputs.driver_operand(vendor, CONTAINER)
    if only_vgpus and CONTAINER in by_mode and not by_mode[CONTAINER].claimed:
        message = "the node's vGPU host driver cannot serve containers"
        raise RefusalError("NoContainerDriver", f"{message}; valid modes: {VGPU}, {PASSTHROUGH}")
