"""Chooses the devices' resource names, and has their vendors label the node. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpusteward.agent.checkpoint import AppliedState
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.plan.inputs import model_resource
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.validate import vm_device_named
from gpusteward.api.layouts import DEVICE_PLUGIN, NamingStrategy
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import CONTAINER
from gpusteward.vendors.abilities import AdvertisedDevice
from gpusteward.vendors.types import Device


def mixed_vendors(node: NodeState, plan: Plan, applied: AppliedState) -> frozenset[str]:
    """Return the vendors whose devices are named after their sizes.

    Where sizes differ, pods must be able to choose. The names stay through a change, and a lost
    GPU's devices count too, or the other GPUs' resources would be renamed back and forth.
    """

    def is_mixed(vendor: str) -> bool:
        if vendor in node.stale:
            return vendor in applied.mixed
        addresses = [gpu.address for gpu in node.gpus if gpu.vendor.name == vendor]
        is_new = not any(applied.gpus[a].shares for a in addresses if a in applied.gpus)
        has_begun = applied.begun is not None and applied.begun == plan.desired
        if (is_new or has_begun) and any(plan.targets[a].sharing.mixed for a in addresses):
            return True  # so that no new device is first offered under a name that will not last
        devices = _for_containers(node.gpus, vendor)
        sizes = {device.resource_if_mixed for gpu, device in devices if not gpu.config.merged}
        unsettled = plan.desired is None or any(step.vendor == vendor for step in plan.steps)
        stays = unsettled and vendor in applied.mixed
        return len(sizes - {""}) > 1 or stays or _naming_in_force(node, plan, vendor) == "mixed"

    return frozenset(filter(is_mixed, {gpu.vendor.name for gpu in node.gpus}))


def with_names_and_labels(
    node: NodeState, plan: Plan, spec: NodeSpec, mixed: Collection[str]
) -> NodeState:
    """Return the node with its devices' names settled, and with the labels that depend on them."""
    gpus = tuple(
        gpu.with_config(mixed=gpu.vendor.name in mixed, alias=_alias(gpu, spec.resource_names))
        for gpu in node.gpus
    )
    node = replace(node, gpus=gpus)
    claimable = {gpu.address for gpu in gpus if gpu.config.allocation != DEVICE_PLUGIN}
    for vendor, first in {gpu.vendor.name: gpu for gpu in reversed(gpus)}.items():
        if (labeler := first.vendor.labeler) is None:
            continue
        advertised = [
            AdvertisedDevice(
                gpu,
                replace(device, resource=gpu.vendor_name(device)),
                gpu.resource(device),
                gpu.share(device),
            )
            for gpu, device in _for_containers(gpus, vendor)
        ]
        naming = "mixed" if vendor in mixed else _naming_in_force(node, plan, vendor)
        by_plugin = tuple(g for g in first.discovery.gpus if g.function.address not in claimable)
        shown = labeler.present(replace(first.discovery, gpus=by_plugin), advertised, naming, spec)
        node = replace(
            node,
            annotations={**node.annotations, **shown.annotations},
            monitor_devices=(*node.monitor_devices, *((first, m) for m in shown.monitor_devices)),
        )
        if node.labels is not None:
            others = {k: v for k, v in node.labels.items() if k not in first.discovery.labels}
            node = node.with_labels({**others, **shown.labels})
    return node


def _naming_in_force(node: NodeState, plan: Plan, vendor: str) -> NamingStrategy:
    """Return the strategy that is asked for, once every GPU on offer has taken it."""
    asked = plan.desired.naming.get(vendor, "auto") if plan.desired else "auto"
    configs = (gpu.config for gpu, _ in _for_containers(node.gpus, vendor) if not gpu.pci.lost)
    return next((config.naming for config in configs if config.naming != asked), asked)


def _for_containers(gpus: Sequence[Gpu], vendor: str) -> Iterator[tuple[Gpu, Device]]:
    for gpu in gpus:
        by_plugin = gpu.config.mode == CONTAINER and gpu.config.allocation == DEVICE_PLUGIN
        if gpu.vendor.name == vendor and by_plugin:
            yield from ((gpu, target.device) for target in gpu.probe_targets if target.device)


def _alias(gpu: Gpu, names: Sequence[ResourceName]) -> str:
    """Return the policy's resource name for a GPU's model, unless VMs get a device by that name."""
    name = model_resource(gpu.model, names) if gpu.config.mode == CONTAINER else ""
    return "" if name and vm_device_named(name, [gpu.to_status()]) else name
