"""Makes the picture: what was observed, joined with who is remembered. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpusteward.agent.checkpoint import Identity
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, capabilities_of, digest, with_labels
from gpusteward.agent.observe.hardware import HardwareObservation, PolledState, VendorObservation
from gpusteward.api import names
from gpusteward.api.node import PciStatus
from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.host.pci import Function
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu


def assemble(observation: HardwareObservation, identities: Mapping[str, Identity]) -> NodeState:
    boot_id, sightings = observation.boot_id, observation.sightings
    cards = tuple(card for each in sightings for card in _cards(each, identities, boot_id))
    picture = NodeState(
        boot_id,
        cards,
        installations={
            each.vendor.name: each.installation for each in sightings if each.now.functions
        },
        stale=frozenset(each.vendor.name for each in sightings if each.now.outdates(each.surveyed)),
        stopped_services=observation.stopped_services,
        unsure_services=observation.unsure_services,
        unsupported=observation.unsupported,
    )
    if not all(each.surveyed for each in sightings):
        return picture

    labels = {key: value for each in sightings for key, value in each.discovery.labels.items()}
    models = Counter(card.gpu.model for card in cards if card.gpu.model and not card.wiring.lost)
    labels |= {_model_label(model): str(count) for model, count in models.items()}
    warnings = (
        *(warning for card in cards for warning in _unknowns(card)),
        *(warning for each in sightings for warning in each.discovery.warnings),
    )
    return with_labels(replace(picture, warnings=warnings), labels)


def remember(picture: NodeState) -> dict[str, Identity]:
    """VFs come and go by design, so they are never missed."""
    return {
        card.gpu.function.address: Identity(
            vendor=card.vendor.name,
            boot_id=picture.boot_id,
            device_id=card.gpu.function.device_id,
            uuid=card.gpu.uuid,
            model=card.gpu.model,
            layout=card.gpu.layout if card.in_service else "",
            devices={each.key: each.device.resource for each in card.subjects if each.device},
            mixed_names={
                each.key: each.device.resource_if_mixed
                for each in card.subjects
                if each.device and each.device.resource_if_mixed
            },
            vgpus=card.vgpus,
            vgpu_types=card.vgpu_types,
            description=card.description,
            architecture=card.gpu.architecture,
            former_uuid=card.former_uuid,
        )
        for card in picture.cards
        if not card.gpu.function.virtual
    }


def _model_label(model: str) -> str:
    room = 63 - len(names.MODEL_PREFIX.partition("/")[2])
    return names.MODEL_PREFIX + names.label_words(model)[:room].rstrip("-_.")


def _unknowns(card: Gpu) -> Iterator[str]:
    function = card.gpu.function
    if function.device_id is None and not card.wiring.lost:
        yield f"the PCI id of the GPU at {function.address} cannot be read"
    if not card.gpu.model and card.gpu.devices:
        yield f"the model of the GPU at {function.address} is unknown"


def _cards(
    sighting: VendorObservation, identities: Mapping[str, Identity], boot_id: str
) -> Iterator[Gpu]:
    vendor = sighting.vendor
    present = {each.address: each for each in sighting.now.functions}
    surveyed = {gpu.function.address: gpu for gpu in sighting.discovery.gpus}
    known = _still_expected(sighting, identities, boot_id)
    live_ids = {device.id for gpu in surveyed.values() for device in gpu.devices}
    functions = {
        address: Function(address, device_id=each.device_id) for address, each in known.items()
    }
    functions |= present

    def recalled(function: Function) -> DiscoveredGpu:
        """Fill in what a GPU cannot say just now. Its old devices stay, listed as unhealthy."""
        gpu = replace(surveyed.get(function.address, DiscoveredGpu(function)), function=function)
        identity = known.get(function.address, Identity(vendor.name, boot_id))
        # A rule that selects a model must go on doing so, so the driver's name outlasts VFIO.
        model = (is_vfio(function.driver) and identity.model) or gpu.model or identity.model
        uuid, architecture = gpu.uuid or identity.uuid, gpu.architecture or identity.architecture
        gpu = replace(gpu, uuid=uuid, model=model, architecture=architecture)
        if gpu.devices or gpu.layout or (gpu.driver_mode != CONTAINER and not gpu.problem):
            return gpu
        old = (
            Device(key, name, resource_if_mixed=identity.mixed_names.get(key, ""))
            for key, name in identity.devices.items()
            if key not in live_ids
        )
        return replace(gpu, layout=identity.layout, devices=tuple(old))

    ordered = sorted(functions.values(), key=lambda each: (each.virtual, each.address))
    for index, gpu in enumerate(map(recalled, ordered)):
        address = gpu.function.address
        identity = known.get(address, Identity(vendor.name, boot_id))
        types, vgpus = identity.vgpu_types, _vgpus(gpu)
        unnamed = address not in surveyed or (gpu.problem and not surveyed[address].devices)
        if unnamed and gpu.devices and gpu.function.driver in vendor.drivers:
            vgpus = identity.vgpus  # a driver that cannot name its vGPUs has not lost them
        if gpu.driver_mode == VGPU and not gpu.problem and _has_started(sighting.surveyed):
            types = dict(gpu.vgpu_types)
        wiring = sighting.wiring.get(address, PciStatus(lost=True))
        description = capabilities_of(gpu) or identity.description
        card = Gpu(vendor, index, gpu, sighting.discovery, (), wiring, vgpus, types, description)
        former_uuid = _former_uuid(identity, surveyed.get(address), surveyed.values())
        root, env = sighting.installation.root, sighting.installation.env
        card = replace(card, driver_root=root, driver_env=env, former_uuid=former_uuid)
        early = _before_driver(vendor, gpu.function, listed=address in present)
        devices: Sequence[Device | None] = gpu.devices or [None]
        subjects = (_subject(card, each, early, sighting, boot_id) for each in devices)
        card = replace(card, subjects=tuple(subjects))
        yield _with_steady(card, sighting, boot_id) if gpu.placements and not early else card


def _former_uuid(
    identity: Identity, gpu: DiscoveredGpu | None, surveyed: Iterable[DiscoveredGpu]
) -> str | None:
    """Return the partition's id that a state file has for this GPU, so that nothing of it is lost.

    Files without `former_uuid` have KFD's id, which on newer kernels is a die's in any mode but
    SPX. After a reboot nothing shows that id. So a new UUID there is not taken for another card.
    """
    if not (gpu and gpu.uuid):
        return identity.former_uuid
    if gpu.uuid == identity.uuid:
        return identity.former_uuid or ""
    modes = identity.description.partition if identity.description else None
    partitioned = modes is not None and modes.compute != "SPX"
    moved = any(other.uuid == identity.uuid for other in surveyed)
    return identity.uuid if identity.former_uuid is None and partitioned and not moved else ""


def _vgpus(gpu: DiscoveredGpu) -> dict[str, int]:
    guests = (device.vfio for device in gpu.devices if device.vfio)
    return dict(Counter(guest.vgpu_type for guest in guests if guest.vgpu_type))


def _has_started(look: PolledState | None) -> bool:
    return look is not None and look.driver_ready


def _subject(
    card: Gpu,
    device: Device | None,
    early: CheckResult | None,
    sighting: VendorObservation,
    boot_id: str,
) -> ProbeTarget:
    gpu, address = card.gpu, card.gpu.function.address
    key = device.id if device else address
    stamp = sighting.now.stamp(address)
    survey_is_current = sighting.surveyed is not None and sighting.surveyed.stamp(address) == stamp
    if not (survey_is_current or early):
        return ProbeTarget(key, device, fingerprint="")

    access = card.access(device) if device else ContainerEdits()
    needed = access.nodes
    if gpu.problem and gpu.driver_mode == CONTAINER and not (device and device.edits.nodes):
        needed = (
            sighting.discovery.common_edits.nodes + gpu.nodes
        )  # one of these may be why it has none
    bad_node = next(filter(None, map(sighting.bad_nodes.get, needed)), None)
    problem = early or bad_node or gpu.problem
    if problem is None and not (device and device.edits.nodes):
        problem = unchecked("nodes", "DriverNotReady", "the driver names no device for it")
    libraries = sorted(set(access.view().libraries.values()))
    fingerprint = digest(boot_id, stamp, gpu.uuid, gpu.layout, access.nodes, libraries, problem)
    return ProbeTarget(key, device, fingerprint, problem)


def _with_steady(card: Gpu, sighting: VendorObservation, boot_id: str) -> Gpu:
    """One partition's coming or going leaves the proofs of the others, and of their GPU."""
    gpu, then, now = card.gpu, sighting.surveyed, sighting.now
    footing = now.footing(card.address)
    if then is None or then.footing(card.address) != footing:
        return card
    own = None if gpu.problem and gpu.problem.reason == reasons.VACANT else gpu.problem
    libraries = sorted(set(card.discovery.common_edits.view().libraries.values()))

    def subject(key: str, device: Device | None) -> ProbeTarget:
        nodes = card.discovery.common_edits.nodes + (device.edits.nodes if device else gpu.nodes)
        problem = next(filter(None, map(sighting.bad_nodes.get, nodes)), own)
        fingerprint = digest(boot_id, footing, gpu.uuid, nodes, libraries, problem)
        return ProbeTarget(key, device, fingerprint, problem, overall=device is None)

    steady = (subject(card.address, None), *(subject(each.id, each) for each in gpu.devices))
    return replace(card, steady=steady, shifted=then.stamp(card.address) != now.stamp(card.address))


def _still_expected(
    sighting: VendorObservation, identities: Mapping[str, Identity], boot_id: str
) -> dict[str, Identity]:
    """Return the vendor's remembered GPUs, less those that have been moved or replaced."""
    present = {each.address: each for each in sighting.now.functions if not each.virtual}
    own = {key: each for key, each in identities.items() if each.vendor == sighting.vendor.name}
    # The survey may be older than the bus, and still list a GPU that has just vanished.
    surveyed = (gpu for gpu in sighting.discovery.gpus if gpu.function.address in present)
    live_uuids = {gpu.uuid for gpu in surveyed if gpu.uuid}

    def expected(address: str, identity: Identity) -> bool:
        if address in present:
            ids = {identity.device_id, present[address].device_id} - {None}
            return len(ids) < 2
        # Addresses can change between boots, as when a VM starts on another host.
        renumbered = identity.boot_id != boot_id and len(present) >= len(own)
        return not renumbered and identity.uuid not in live_uuids

    return {address: each for address, each in own.items() if expected(address, each)}


def _before_driver(vendor: Driver, function: Function, *, listed: bool) -> CheckResult | None:
    if not listed:
        message = "it is gone from the PCI bus; if it was removed on purpose, delete the GPUNode"
        return fault("bus", "OffBus", message)
    if not function.reachable:
        return fault("bus", "OffBus", "it has fallen off the PCI bus")
    if function.driver not in vendor.drivers and not is_vfio(function.driver):
        holder = f"{function.driver} holds it" if function.driver else "no driver holds it"
        message = f"{holder}; it needs the {' or '.join(vendor.drivers)} module"
        return unchecked("bus", "DriverNotLoaded", message)
    return None
