"""Builds the node's GPUs from what was observed and from the identities that are remembered.

A GPU that has lost its driver, or has left the bus, cannot describe itself. It stays in the
inventory under its last identity, so that it is reported as broken and not just missed. No I/O.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.checkpoint import Identity
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, capabilities_of, fingerprint
from gpusteward.agent.observe.hardware import HardwareObservation, VendorObservation
from gpusteward.api.labels import MODEL_PREFIX, to_label_value
from gpusteward.api.node import PciStatus
from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.host.pci import Function
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu


def build(observation: HardwareObservation, identities: Mapping[str, Identity]) -> NodeState:
    """Return the node as it is. No GPU has a serving config yet, and every device is a target."""
    boot_id, vendors = observation.boot_id, observation.vendors
    gpus = tuple(gpu for vendor in vendors for gpu in _gpus(vendor, identities, boot_id))
    node = NodeState(
        boot_id,
        gpus,
        installations={v.vendor.name: v.installation for v in vendors if v.polled.functions},
        stale=frozenset(v.vendor.name for v in vendors if v.polled.outdates(v.discovered_at)),
        stopped_services=observation.stopped_services,
        unsure_services=observation.unsure_services,
        unsupported=observation.unsupported,
    )
    if not all(vendor.discovered_at for vendor in vendors):
        return node
    labels = {key: value for vendor in vendors for key, value in vendor.discovery.labels.items()}
    models = Counter(gpu.model for gpu in gpus if gpu.model and not gpu.pci.lost)
    labels |= {_model_label(model): str(count) for model, count in models.items()}
    warnings = (
        *(warning for gpu in gpus for warning in _unknowns(gpu)),
        *(warning for vendor in vendors for warning in vendor.discovery.warnings),
    )
    return replace(node, warnings=warnings).with_labels(labels)


def identities_of(node: NodeState) -> dict[str, Identity]:
    """Return what to remember of each GPU. VFs come and go by design, so they are left out."""
    return {
        gpu.address: _identity(gpu, node.boot_id) for gpu in node.gpus if not gpu.function.virtual
    }


def without_missing(
    identities: Mapping[str, Identity], observation: HardwareObservation
) -> dict[str, Identity]:
    """Forget the GPUs that are not on the bus, and what the others were seen to be capable of.

    Deleting the GPUNode is how an administrator says that a missing GPU is gone for good.
    """
    present = {f.address for vendor in observation.vendors for f in vendor.polled.functions}
    return {
        address: structs.replace(identities[address], vgpu_types=None, capabilities=None)
        for address in present & identities.keys()
    }


def _identity(gpu: Gpu, boot_id: str) -> Identity:
    devices = [target.device for target in gpu.probe_targets if target.device]
    return Identity(
        vendor=gpu.vendor.name,
        boot_id=boot_id,
        device_id=gpu.function.device_id,
        uuid=gpu.uuid,
        model=gpu.model,
        layout=gpu.layout if gpu.config.in_service else "",
        devices={device.id: device.resource for device in devices},
        mixed_names={d.id: d.resource_if_mixed for d in devices if d.resource_if_mixed},
        vgpus=gpu.vgpus,
        vgpu_types=gpu.known_vgpu_types,
        capabilities=gpu.capabilities,
        architecture=gpu.architecture,
        former_uuid=gpu.former_uuid,
    )


def _model_label(model: str) -> str:
    longest = 63 - len(MODEL_PREFIX.partition("/")[2])
    return MODEL_PREFIX + to_label_value(model)[:longest].rstrip("-_.")


def _unknowns(gpu: Gpu) -> Iterator[str]:
    if gpu.function.device_id is None and not gpu.pci.lost:
        yield f"the PCI id of the GPU at {gpu.address} cannot be read"
    if not gpu.model and gpu.devices:
        yield f"the model of the GPU at {gpu.address} is unknown"


def _gpus(
    seen: VendorObservation, identities: Mapping[str, Identity], boot_id: str
) -> Iterator[Gpu]:
    """Yield one vendor's GPUs: those on the bus, and those that should be."""
    vendor = seen.vendor
    present = {function.address: function for function in seen.polled.functions}
    discovered = {gpu.function.address: gpu for gpu in seen.discovery.gpus}
    known = _still_expected(seen, identities, boot_id)
    live_ids = {device.id for gpu in discovered.values() for device in gpu.devices}
    functions = {a: Function(a, device_id=identity.device_id) for a, identity in known.items()}
    ordered = sorted((functions | present).values(), key=lambda f: (f.virtual, f.address))
    for index, function in enumerate(ordered):
        address = function.address
        identity = known.get(address, Identity(vendor.name, boot_id))
        reported = discovered.get(address)
        report = _with_identity(reported or DiscoveredGpu(function), function, identity, live_ids)
        vgpus, vgpu_types = _count_vgpus(report), identity.vgpu_types
        unnamed = reported is None or (report.problem and not reported.devices)
        if unnamed and report.devices and function.driver in vendor.drivers:
            vgpus = identity.vgpus  # a driver that cannot name its vGPUs has not lost them
        has_started = seen.discovered_at is not None and seen.discovered_at.driver_ready
        if report.driver_mode == VGPU and not report.problem and has_started:
            vgpu_types = dict(report.vgpu_types)
        gpu = Gpu(
            **vars(report),
            vendor=vendor,
            index=index,
            pci=seen.pci.get(address, PciStatus(lost=True)),
            discovery=seen.discovery,
            installation=seen.installation,
            vgpus=vgpus,
            known_vgpu_types=vgpu_types,
            capabilities=capabilities_of(report) or identity.capabilities,
            former_uuid=_former_uuid(identity, reported, discovered.values()),
        )
        bus_problem = _bus_problem(vendor, function, listed=address in present)
        devices: Sequence[Device | None] = gpu.devices or [None]
        targets = (_probe_target(gpu, device, bus_problem, seen, boot_id) for device in devices)
        gpu = replace(gpu, probe_targets=tuple(targets))
        yield (
            _with_on_demand_targets(gpu, seen, boot_id)
            if gpu.placements and not bus_problem
            else gpu
        )


def _with_identity(
    gpu: DiscoveredGpu, function: Function, identity: Identity, live_ids: Collection[str]
) -> DiscoveredGpu:
    """Fill in what a GPU cannot say just now. Its old devices stay, to be listed as unhealthy."""
    gpu = replace(
        gpu,
        function=function,
        uuid=gpu.uuid or identity.uuid,
        # A rule that selects a model must go on doing so, so the driver's name outlasts VFIO.
        model=(is_vfio(function.driver) and identity.model) or gpu.model or identity.model,
        architecture=gpu.architecture or identity.architecture,
    )
    if gpu.devices or gpu.layout or (gpu.driver_mode != CONTAINER and not gpu.problem):
        return gpu
    old_devices = (
        Device(id, resource, resource_if_mixed=identity.mixed_names.get(id, ""))
        for id, resource in identity.devices.items()
        if id not in live_ids
    )
    return replace(gpu, layout=identity.layout, devices=tuple(old_devices))


def _former_uuid(
    identity: Identity, gpu: DiscoveredGpu | None, discovered: Iterable[DiscoveredGpu]
) -> str | None:
    """Return the partition's id that a state file has for this GPU, so that nothing of it is lost.

    Files without `former_uuid` have KFD's id, which on newer kernels is a die's in any mode but
    SPX. After a reboot nothing shows that id. So a new UUID there is not taken for another card.
    """
    if not (gpu and gpu.uuid):
        return identity.former_uuid
    if gpu.uuid == identity.uuid:
        return identity.former_uuid or ""
    modes = identity.capabilities.partition if identity.capabilities else None
    partitioned = modes is not None and modes.compute != "SPX"
    moved = any(other.uuid == identity.uuid for other in discovered)
    return identity.uuid if identity.former_uuid is None and partitioned and not moved else ""


def _count_vgpus(gpu: DiscoveredGpu) -> dict[str, int]:
    return dict(Counter(d.vfio.vgpu_type for d in gpu.devices if d.vfio and d.vfio.vgpu_type))


def _probe_target(
    gpu: Gpu,
    device: Device | None,
    bus_problem: CheckResult | None,
    seen: VendorObservation,
    boot_id: str,
) -> ProbeTarget:
    """Return a device's target, with its fingerprint and what the cheap checks say of it."""
    key, stamp = device.id if device else gpu.address, seen.polled.stamp(gpu.address)
    is_current = seen.discovered_at is not None and seen.discovered_at.stamp(gpu.address) == stamp
    if not (is_current or bus_problem):
        return ProbeTarget(key, device, fingerprint="")
    edits = gpu.edits(device) if device else ContainerEdits()
    has_nodes, needed = device and device.edits.nodes, edits.nodes
    if gpu.problem and gpu.driver_mode == CONTAINER and not has_nodes:
        needed = seen.discovery.common_edits.nodes + gpu.nodes  # one may be why it has none
    bad_node = next(filter(None, map(seen.bad_nodes.get, needed)), None)
    problem = bus_problem or bad_node or gpu.problem
    if problem is None and not has_nodes:
        problem = unchecked("nodes", reasons.NOT_READY, "the driver names no device for it")
    facts = boot_id, stamp, gpu.uuid, gpu.layout, edits.nodes, _libraries(edits), problem
    return ProbeTarget(key, device, fingerprint(*facts), problem)


def _with_on_demand_targets(gpu: Gpu, seen: VendorObservation, boot_id: str) -> Gpu:
    """Add targets that keep their verdicts when another partition of the GPU comes or goes."""
    before, stamp = seen.discovered_at, seen.polled.binding_stamp(gpu.address)
    if before is None or before.binding_stamp(gpu.address) != stamp:
        return gpu
    gpu_problem = None if gpu.problem and gpu.problem.reason == reasons.VACANT else gpu.problem
    common = gpu.discovery.common_edits
    libraries = _libraries(common)

    def target(key: str, device: Device | None) -> ProbeTarget:
        nodes = common.nodes + (device.edits.nodes if device else gpu.nodes)
        problem = next(filter(None, map(seen.bad_nodes.get, nodes)), gpu_problem)
        digest = fingerprint(boot_id, stamp, gpu.uuid, nodes, libraries, problem)
        return ProbeTarget(key, device, digest, problem, overall=device is None)

    targets = (target(gpu.address, None), *(target(device.id, device) for device in gpu.devices))
    changed = before.stamp(gpu.address) != seen.polled.stamp(gpu.address)
    return replace(gpu, on_demand_targets=targets, only_layout_changed=changed)


def _libraries(edits: ContainerEdits) -> list[str]:
    return sorted(set(edits.view().libraries.values()))


def _still_expected(
    seen: VendorObservation, identities: Mapping[str, Identity], boot_id: str
) -> dict[str, Identity]:
    """Return the vendor's remembered GPUs, less those that have been moved or replaced."""
    present = {f.address: f for f in seen.polled.functions if not f.virtual}
    remembered = {a: known for a, known in identities.items() if known.vendor == seen.vendor.name}
    # The discovery may be older than the bus, and still list a GPU that has just vanished.
    discovered = (gpu for gpu in seen.discovery.gpus if gpu.function.address in present)
    live_uuids = {gpu.uuid for gpu in discovered if gpu.uuid}

    def is_expected(address: str, identity: Identity) -> bool:
        if address in present:
            return len({identity.device_id, present[address].device_id} - {None}) < 2
        # Addresses can change between boots, as when a VM starts on another host.
        renumbered = identity.boot_id != boot_id and len(present) >= len(remembered)
        return not renumbered and identity.uuid not in live_uuids

    return {a: identity for a, identity in remembered.items() if is_expected(a, identity)}


def _bus_problem(vendor: Driver, function: Function, *, listed: bool) -> CheckResult | None:
    """Say what is wrong with a GPU before its driver is asked anything."""
    if not listed:
        message = "it is gone from the PCI bus; if it was removed on purpose, delete the GPUNode"
        return fault("bus", reasons.OFF_BUS, message)
    if not function.reachable:
        return fault("bus", reasons.OFF_BUS, "it has fallen off the PCI bus")
    if function.driver not in vendor.drivers and not is_vfio(function.driver):
        holder = f"{function.driver} holds it" if function.driver else "no driver holds it"
        message = f"{holder}; it needs the {' or '.join(vendor.drivers)} module"
        return unchecked("bus", reasons.NOT_LOADED, message)
    return None
