"""Gives each GPU the config that it has now, which is what `observeOnly` checks. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gpusteward.agent.checkpoint import AppliedState
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.replicas import held_devices, replicas_among
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, fingerprint
from gpusteward.agent.plan.inputs import Target
from gpusteward.agent.plan.planner import Plan
from gpusteward.api.labels import MODEL_PREFIX
from gpusteward.api.profile import CONTAINER
from gpusteward.vendors.check_result import proven

_NOT_OPENED = proven("nodes", "its nodes are right; it is not opened, as a VM may be starting")


def as_found(node: NodeState, plan: Plan, applied: AppliedState) -> NodeState:
    """Return the observed node with each GPU in the mode that it has. The plan is only reported."""
    labels = node.labels and {k: v for k, v in node.labels.items() if k.startswith(MODEL_PREFIX)}
    gpus = tuple(
        _as_found(
            gpu.with_config(rebound=gpu.address in applied.rebound), plan.targets[gpu.address]
        )
        for gpu in node.gpus
    )
    return replace(node, gpus=gpus, labels=labels, warnings=(*plan.warnings, *node.warnings))


def _as_found(gpu: Gpu, target: Target) -> Gpu:
    if target.excluded or (target.unreported and (gpu.pci.vfs or gpu.pci.parent)):
        return replace(gpu.with_config(left_alone=target.why_not), probe_targets=())
    if gpu.driver_mode == CONTAINER:
        return gpu.with_config(mode=CONTAINER, in_service=True)
    if not (gpu.devices or gpu.problem):
        return replace(gpu.with_config(left_alone="it has no device for VMs"), probe_targets=())
    gpu = gpu.with_config(mode=gpu.driver_mode, in_service=True)
    return replace(gpu, probe_targets=tuple(map(_unopened, gpu.probe_targets)))


def _unopened(target: ProbeTarget) -> ProbeTarget:
    """Pass a VM's device on the cheap checks, under a fingerprint that no probe's verdict has."""
    if target.problem or not target.fingerprint:
        return target
    digest = fingerprint(target.fingerprint, "unopened")
    return replace(target, fingerprint=digest, problem=_NOT_OPENED)


def devices_in_use(node: NodeState, allocations: Allocations) -> set[str]:
    """Return the ids of the devices that pods have, or may have for all that the kubelet says."""
    kubelet = allocations.kubelet
    known = {replica.id for gpu in node.gpus for replica in replicas_among(gpu, kubelet.holders)}
    unknown = [holder.resource for id, holder in kubelet.holders.items() if id not in known]
    doubtful = (
        target.key
        for gpu, target in node.all_targets()
        if kubelet.error or _may_be_among(gpu, unknown, kubelet.other_drivers)
    )
    return held_devices(node, allocations.held).union(doubtful)


def _may_be_among(gpu: Gpu, resources: Iterable[str], dra_drivers: Collection[str]) -> bool:
    """Whether a pod may have the GPU through one of these DRA drivers, or as one of `resources`."""
    parts = (resource.partition("/") for resource in resources)
    return gpu.vendor.dra_driver in dra_drivers or any(
        gpu.vendor.name in domain and name.startswith(gpu.vendor.resource_prefixes)
        for domain, _, name in parts
    )
