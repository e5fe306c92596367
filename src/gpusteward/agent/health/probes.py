"""Decides which devices are due for a probe, and how deep it may go. No I/O.

A kernel takes memory and time from whoever has the GPU. So a device that a pod holds is probed
only as far as its driver, unless it has a fault or a new pod is waiting for it.
"""

from collections.abc import Collection, Set
from dataclasses import dataclass

from gpusteward.agent.checkpoint import DisruptionState, Records, current_record
from gpusteward.agent.devices import prestart
from gpusteward.agent.devices.replicas import held_devices, open_devices
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.agent.observed import Observed, Probe
from gpusteward.agent.plan.observe_only import devices_in_use
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import Depth, NodeSpec
from gpusteward.api.profile import CONTAINER
from gpusteward.retry import RetryPolicy

_FIRST_RETRY = 2.0  # of a probe that did not fully pass; the longest is the probe interval


@dataclass(frozen=True)
class DeviceUsage:
    """How the devices are used, as far as probes care. The collections hold device ids."""

    held: Collection[str] = ()  # pods have them to themselves, or are about to
    awaited: Collection[str] = ()  # a new pod waits for a full probe of them
    beside_tenants: Collection[str] = ()  # those of the awaited ones that other pods run on
    withdrawn: Collection[str] = ()  # the addresses of GPUs that are being drained
    watched: Collection[str] = ()  # the devices of those GPUs that are probed all the same
    spares_held: bool = False  # not even a fault gets a held device a kernel


def schedule(
    node: NodeState,
    records: Records,
    spec: NodeSpec,
    observed: Observed,
    disruption: DisruptionState,
    *,
    repairing: bool,
    claims_await: Set[str],
) -> tuple[list[Probe], set[str]]:
    """Return the probes that should run, most urgent first, and the devices that pods wait for."""
    allocations, interval, now = (
        observed.allocations,
        parse_duration(spec.probe_interval),
        observed.now,
    )
    # The kubelet does not show all the claims of a vendor's own DRA driver.
    vendor_gpus = tuple(gpu for gpu in node.gpus if gpu.vendor.name in observed.vendor_dra)
    vendor_devices = {target.key for gpu in vendor_gpus for target in gpu.probe_targets}
    if spec.observe_only:
        usage = DeviceUsage(devices_in_use(node, allocations) | vendor_devices, spares_held=True)
        node = node.without_vendors(observed.stopped_plugins)
        return due(node, records, usage, interval, now.monotonic), set()

    taken = held_devices(node, allocations.tenants)
    full = taken.difference(*(open_devices(gpu, allocations.tenants) for gpu in node.gpus))
    awaited = (
        prestart.to_prove(node, records, allocations, interval) if spec.between_tenants else set()
    )
    beside_tenants = awaited & prestart.in_use(node, allocations.held, allocations.unstarted)
    awaited |= claims_await - taken
    # While a repair waits for a pod, the GPU may yet recover by itself.
    watched = {*disruption.keeps, *(held_devices(node, allocations.held) if repairing else ())}
    usage = DeviceUsage(
        full - (awaited - beside_tenants), awaited, beside_tenants, disruption.withdrawn, watched
    )
    probes = due(node.without_vendors(observed.vendor_dra), records, usage, interval, now.monotonic)
    # Beside a vendor's DRA driver, no kernel runs and no VM's device is opened.
    for_containers = NodeState(
        gpus=tuple(gpu for gpu in vendor_gpus if gpu.driver_mode == CONTAINER)
    )
    usage = DeviceUsage(vendor_devices, spares_held=True)
    return probes + due(for_containers, records, usage, interval, now.monotonic), awaited


def due(
    node: NodeState, records: Records, usage: DeviceUsage, interval: float, now: float
) -> list[Probe]:
    """Return the probes that are due, most urgent first. `now` is on the monotonic clock."""
    probes = [
        Probe(gpu, target, depth, _may_probe_fully(target, records, usage))
        for gpu, target in node.all_targets()
        if gpu.address not in usage.withdrawn
        or target.key in usage.watched
        or target.key in usage.awaited
        if (depth := _due_depth(gpu, target, records, usage, interval, now))
    ]
    return sorted(probes, key=lambda probe: _urgency(probe.target, records, usage))


def _urgency(target: ProbeTarget, records: Records, usage: DeviceUsage) -> tuple[int, float]:
    """Rank first capacity that is going to waste, then what is on offer, and last what failed."""
    record = current_record(target, records)
    if record is None or (record.verdict.passed and target.key in usage.awaited):
        return 0, 0
    return 1 if record.verdict.passed else 2, record.checked_at


def _may_probe_fully(target: ProbeTarget, records: Records, usage: DeviceUsage) -> bool:
    record = current_record(target, records)
    if record and record.verdict.passed and target.key in usage.beside_tenants:
        return False  # an administrator's check may be a burn-in
    is_faulty = record is not None and record.verdict.result == "Fault"
    return target.key not in usage.held or (is_faulty and not usage.spares_held)


def _due_depth(
    gpu: Gpu, target: ProbeTarget, records: Records, usage: DeviceUsage, interval: float, now: float
) -> Depth | None:
    """Return the depth of the probe that a target is due for. None if it needs none now."""
    if target.problem or target.overall or not target.fingerprint:
        return None
    record, depth = current_record(target, records), gpu.deepest
    if target.key in usage.held and target.key not in usage.awaited:
        # A VM cannot start while a probe has its IOMMU group open.
        if (
            record
            and record.verdict.passed
            and (depth == "compute" or gpu.driver_mode != CONTAINER)
        ):
            return None
        if not _may_probe_fully(target, records, usage):
            depth = "driver"
    if record is None or (record.verdict.passed and target.key in usage.awaited):
        return depth
    if record.consecutive_failures:
        return depth if RetryPolicy(_FIRST_RETRY, interval).is_due(record.retry, now) else None
    return None if 0 <= now - record.checked_at < interval else depth
