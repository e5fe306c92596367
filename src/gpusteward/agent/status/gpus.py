"""Builds each GPU's entry in the status: its verdict, its devices and their holders. No I/O."""

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Records, current_record
from gpusteward.agent.devices.allocatable import PluginDecision, objection
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.replicas import held_replicas, open_devices
from gpusteward.agent.health.decision import Health
from gpusteward.agent.health.remediation import repair_status
from gpusteward.agent.model import Gpu
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.api.health import RepairStatus
from gpusteward.api.meta import clip
from gpusteward.api.node import DeviceStatus, GPUStatus, NodeSpec, Verdict
from gpusteward.vendors.types import Device

_WORST_FIRST = ("Fault", "CouldNotCheck", "Pass")


def gpu_statuses(
    health: Health, plugin: PluginDecision, spec: NodeSpec, observed: Observed
) -> tuple[GPUStatus, ...]:
    """Return the status of every GPU, in the order of the node's."""
    return tuple(_gpu_status(gpu, health, plugin, spec, observed) for gpu in health.node.gpus)


def is_as_asked(gpu: GPUStatus, plan: Plan) -> bool:
    """Whether a GPU is usable, or is asked to have no devices and so has nothing to prove."""
    target = plan.targets.get(gpu.address)
    blameless = gpu.verdict is not None and gpu.verdict.result != "Fault"
    return gpu.usable or bool(target and target.empty and blameless and not gpu.devices)


def _gpu_status(
    gpu: Gpu, health: Health, plugin: PluginDecision, spec: NodeSpec, observed: Observed
) -> GPUStatus:
    allocations, records = observed.allocations, health.effective
    holders = allocations.holders_on(gpu)
    devices, taken = [], set()
    for target in gpu.probe_targets:
        if device := target.device:
            # GPUs that share an IOMMU group all show the one device that they are offered as.
            on_device = holders.get(device.id) or allocations.holders.get(device.id, ())
            pods = tuple(sorted({holder.pod for holder in on_device}))
            status = _device_status(gpu, device, plugin, allocations)
            devices.append(replace(status, healthy=not objection(target, records), holders=pods))
            taken |= {device.id} if any(not holder.admin for holder in on_device) else set()
    monitors = (
        m.device.id for owner, m in health.node.monitor_devices if owner.vendor is gpu.vendor
    )
    return replace(
        gpu.to_status(),
        verdict=_verdict(gpu, records, held=bool(taken - open_devices(gpu, allocations.holders))),
        repairs=_repairs(gpu, health, spec, observed),
        devices=tuple(devices),
        holders=tuple(sorted({pod for device in devices for pod in device.holders})),
        monitors=allocations.pods_of(monitors),
    )


def _device_status(
    gpu: Gpu, device: Device, plugin: PluginDecision, allocations: Allocations
) -> DeviceStatus:
    listed = plugin.devices.get(device.id)
    resource = listed.resource if listed else gpu.resource(device)
    status = DeviceStatus(device.id, resource, False, claim=allocations.claims.get(device.id, ""))
    if device.vfio:
        return replace(status, selector=device.vfio.selector, mediated=device.vfio.mediated)
    replicas = held_replicas(gpu, device, allocations.kubelet.pods)
    return replace(status, names=device.names, share=gpu.share(device), held_replicas=replicas)


def _repairs(gpu: Gpu, health: Health, spec: NodeSpec, observed: Observed) -> RepairStatus | None:
    repairs = repair_status(gpu, health.remediation, health.timers, spec, observed.now.wall)
    vendor_dra = "" if spec.observe_only else observed.vendor_dra.get(gpu.vendor.name)
    if repairs and vendor_dra and repairs.stage in ("Pending", "Trying"):
        # Its repair is postponed, and no other node must wait for that.
        return replace(repairs, stage=None, outlook=clip(f"nothing is done, as {vendor_dra}"))
    return repairs


def _verdict(gpu: Gpu, records: Records, *, held: bool) -> Verdict | None:
    """Return the verdict of a GPU's worst device. None until every device has one."""
    targets = [target for target in gpu.probe_targets if target.overall] or gpu.probe_targets
    current = {t.key: record for t in targets if (record := current_record(t, records))}
    if not current or len(current) < len(targets):
        return None
    key, record = min(current.items(), key=lambda item: _WORST_FIRST.index(item[1].verdict.result))
    worst = record.verdict
    one_of_many = not worst.passed and any(other.verdict != worst for other in current.values())
    kernel_deferred = held and worst.passed and gpu.deepest == "compute"
    return Verdict(
        result=worst.result,
        depth=worst.depth,
        reason=worst.reason,
        message=clip(f"partition {key}: {worst.message}" if one_of_many else worst.message),
        deferred=("compute",) if kernel_deferred else worst.deferred,
        fingerprint=record.fingerprint,
        since=record.since,
    )
