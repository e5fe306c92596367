"""The device plugin's side of a pass: its device lists, and how pods get those devices. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpusteward.agent.checkpoint import DisruptionState, Records, current_record
from gpusteward.agent.devices import injection
from gpusteward.agent.devices.injection import InjectionChoice, Linked
from gpusteward.agent.devices.replicas import Replica, offered_replicas, replicas_among
from gpusteward.agent.dra.devices import name_prefix
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.agent.observed import Observed
from gpusteward.api.layouts import DEVICE_PLUGIN, Share
from gpusteward.api.node import NodeSpec
from gpusteward.kubelet.types import ListedDevice, ListStatus
from gpusteward.vendors.abilities import MonitorDevice
from gpusteward.vendors.types import Device


@dataclass(frozen=True)
class PluginDevice:
    """One entry of a device list."""

    gpu: Gpu
    devices: tuple[Device, ...]  # all that a pod is given with it
    resource: str
    wanted_resource: str  # differs while a pod holds it under an older name, or as no replica
    objection: str  # why no pod may use it; empty if it is proven
    withdrawn: bool = False  # its pod may go on, but no other may have it
    monitor: bool = False  # it only gives a view of the devices, which stay free
    vendor_dra: str = ""  # why it is left to its vendor's DRA driver; its running pod may go on

    @property
    def healthy(self) -> bool:
        return not (self.objection or self.withdrawn or self.vendor_dra)

    @property
    def share(self) -> Share:
        return self.gpu.share(self.devices[0])


@dataclass(frozen=True)
class PluginDecision:
    """What the device plugin offers."""

    devices: Mapping[str, PluginDevice] = field(default_factory=dict)  # by the kubelet's id
    lists: Mapping[str, tuple[ListedDevice, ...]] = field(default_factory=dict)  # by resource
    statuses: Sequence[ListStatus] = ()  # how far each of those has come
    injection: InjectionChoice | None = None
    linked: Linked = ()

    @property
    def confirmed(self) -> bool:
        """Whether the kubelet has all that is offered, and no more."""
        return all(status.confirmed or status.other_plugin for status in self.statuses)

    @property
    def listed(self) -> frozenset[str]:
        """Return the resources that the kubelet may still count devices of."""
        return frozenset(s.resource for s in self.statuses if s.devices or not s.confirmed)


def decide(
    node: NodeState,
    records: Records,
    spec: NodeSpec,
    observed: Observed,
    disruption: DisruptionState,
    listed: Collection[str],
) -> PluginDecision:
    """Return the devices to advertise. `listed` has the resources that the kubelet knows."""
    if spec.observe_only:
        return PluginDecision(statuses=_statuses({}, observed))
    held, errors = observed.allocations.held_by_plugin, observed.write_errors
    objections = {target.key: objection(target, records) for _, target in node.all_targets()}
    claimable = _claimable(node, observed)
    devices: dict[str, PluginDevice] = {}
    for gpu in node.gpus:
        if gpu.config.allocation == DEVICE_PLUGIN:
            vendor_dra = observed.vendor_dra.get(gpu.vendor.name, "")
            devices |= _devices_of(gpu, objections, held, disruption, claimable, vendor_dra)
    for gpu, monitor in node.monitor_devices:
        device = _monitor_device(gpu, monitor, node, objections, disruption)
        vendor_dra = observed.vendor_dra.get(gpu.vendor.name, "")
        devices[monitor.device.id] = replace(device, vendor_dra=vendor_dra)

    # A retired resource gets an empty list; merely hanging up leaves its capacity for minutes.
    lists = dict.fromkeys(listed, ()) | _lists(devices, held)
    toolkit = next((gpu.discovery.toolkit for gpu in node.gpus if gpu.discovery.toolkit), None)
    cdi_obstacle = observed.cdi_obstacle or errors.cdi_specs
    choice = None
    if toolkit:
        groups = injection.has_groups(node)
        choice = injection.choose(spec.injection, toolkit, cdi_obstacle, groups=groups)
    return PluginDecision(
        devices,
        lists,
        _statuses(lists, observed),
        choice,
        injection.linkable(observed.runtime, links_written=not errors.links),
    )


def objection(target: ProbeTarget, records: Records) -> str:
    """Say why no pod may use a device. Empty if it is proven."""
    if record := current_record(target, records):
        return "" if record.verdict.passed else record.verdict.message
    return "it is not proven yet"


def _claimable(node: NodeState, observed: Observed) -> set[str]:
    """Return the devices that a claim has, or could still get from a ResourceSlice."""
    in_slices = (
        gpu
        for gpu in node.gpus
        if gpu.config.allocation == DEVICE_PLUGIN
        if any(name.startswith(name_prefix(gpu)) for name in observed.dra.shown)
    )
    return {*observed.allocations.claims, *(d.id for gpu in in_slices for d in gpu.devices)}


def _devices_of(
    gpu: Gpu,
    objections: Mapping[str, str],
    held_as: Mapping[str, str],
    disruption: DisruptionState,
    claimable: Collection[str],
    vendor_dra: str,
) -> Iterator[tuple[str, PluginDevice]]:
    replicas = {replica.id: replica for replica in offered_replicas(gpu)}
    # Under another plugin, a pod may have been given a device that is shared otherwise now.
    strays = [r for r in replicas_among(gpu, held_as) if replicas and r.id not in replicas]
    taken = {device.id for replica in strays for device in replica.devices}.union(claimable)
    is_draining = gpu.address in disruption.withdrawn
    alike: dict[object, PluginDevice] = {}  # most replicas of a device are; there may be thousands

    def entry(replica: Replica) -> PluginDevice:
        drained = is_draining and not replica.is_kept(disruption.keeps)
        key = replica.devices[0].id, len(replica.devices), held_as.get(replica.id), drained
        if key not in alike:
            alike[key] = new_entry(replica, drained=drained)
        return alike[key]

    def new_entry(replica: Replica, *, drained: bool) -> PluginDevice:
        devices, wanted = replica.devices, gpu.resource(replica.devices[0])
        why = next(filter(None, (objections.get(device.id) for device in devices)), "")
        # Under a new name the kubelet would take a held device for a free one. Under the old
        # one, its pod's successor must not get it, or it would never be renamed.
        resource = held_as.get(replica.id, wanted)
        withdrawn = drained or resource != wanted or any(device.id in taken for device in devices)
        return PluginDevice(gpu, devices, resource, wanted, why, withdrawn, vendor_dra=vendor_dra)

    yield from ((id, entry(replica)) for id, replica in replicas.items())
    yield from ((replica.id, replace(entry(replica), wanted_resource="")) for replica in strays)


def _monitor_device(
    gpu: Gpu,
    monitor: MonitorDevice,
    node: NodeState,
    objections: Mapping[str, str],
    disruption: DisruptionState,
) -> PluginDevice:
    """Return a monitor's entry. It sees broken devices too, as long as their nodes are there."""
    seen = [
        target.device
        for _, target in node.all_targets()
        if target.device and target.key in monitor.covers and not target.problem
    ]
    proven = any(not objections[device.id] for device in seen)
    return PluginDevice(
        gpu,
        (monitor.device, *seen),
        monitor.device.resource,
        monitor.device.resource,
        objection="" if proven else "none of its GPUs is proven",
        withdrawn=any(other.vendor is gpu.vendor for other in node.at(disruption.withdrawn)),
        monitor=True,
    )


def _lists(
    devices: Mapping[str, PluginDevice], held: Collection[str]
) -> dict[str, tuple[ListedDevice, ...]]:
    """Return each resource's device list.

    A vendor's DRA driver may serve the same name as an extended resource. So its GPUs are listed
    only for the pods that hold them, whose containers cannot restart without a plugin.
    """
    lists: dict[str, list[ListedDevice]] = {}
    for id, device in devices.items():
        if id in held or not device.vendor_dra:
            numa_node = None if device.monitor else device.gpu.function.numa_node
            lists.setdefault(device.resource, []).append(
                ListedDevice(id, device.healthy, numa_node)
            )
    return {resource: tuple(listed) for resource, listed in lists.items()}


def _statuses(
    lists: Mapping[str, tuple[ListedDevice, ...]], observed: Observed
) -> list[ListStatus]:
    """Say how far each list has come. One that differs from the last published is unconfirmed."""
    statuses = []
    for resource in sorted(lists.keys() | observed.lists.keys()):
        devices = lists.get(resource, ())
        unsent = ListStatus(resource, devices, error=observed.allocations.kubelet.error)
        status = observed.lists.get(resource, unsent)
        if status.devices != devices:
            status = replace(status, devices=devices, confirmed="")
        if devices or not status.other_plugin:
            statuses.append(status)
    return statuses
