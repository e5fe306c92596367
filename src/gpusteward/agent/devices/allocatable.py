"""Offer: the devices as the kubelet is to see them, and the answers to its questions."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpusteward.agent.checkpoint import Course, HealthRecord
from gpusteward.agent.devices.injection import InjectionChoice, Injector, Linked
from gpusteward.agent.devices.prestart import PreStartGate
from gpusteward.agent.devices.replicas import Slot, offered_slots, slots_among
from gpusteward.agent.devices.topology import Replica, prefer, prefer_replicas
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.agent.plan.postpone import Rivals
from gpusteward.api.layout import PLUGIN, Packing, Share
from gpusteward.kubelet.device_plugin import AllocateResponse, ListedDevice
from gpusteward.vendors.abilities import MonitorDevice
from gpusteward.vendors.types import Device

# How long the kubelet may take to show a new allocation in its pod resources.
_ALLOCATION_LAG = 5.0
# The kubelet gives up after 30 seconds. After any error it leaves the container waiting, whatever
# the pod's restart policy, and calls again about ten seconds later.
PRE_START_TIMEOUT = 25.0


@dataclass(frozen=True)
class PluginDevice:
    """One entry of a device list."""

    card: Gpu
    devices: tuple[Device, ...]  # all that a pod is given with it
    resource: str
    wanted_resource: str  # differs while a pod holds it under an older name, or as no replica
    objection: str  # empty if it is proven
    withheld: bool = False  # it is being emptied: its pod may go on, but no other may have it
    overview: bool = False  # the devices stay free
    rival: str = ""  # why it is left to its vendor's DRA driver; a pod that runs on it may go on

    @property
    def healthy(self) -> bool:
        return not (self.objection or self.withheld or self.rival)

    @property
    def share(self) -> Share:
        return self.card.share(self.devices[0])


def make_offers(
    picture: NodeState,
    proofs: Mapping[str, HealthRecord],
    held_as: Mapping[str, str],
    course: Course,
    barred: Collection[str] = (),
) -> dict[str, PluginDevice]:
    """`barred` has the ids of devices that a claim has, or could get."""
    objections = {subject.key: objection(subject, proofs) for _, subject in picture.subjects()}
    offers: dict[str, PluginDevice] = {}
    for card in picture.cards:
        if card.allocation == PLUGIN:
            offers |= _offers_of(card, objections, held_as, course, barred)
    for card, overview in picture.overviews:
        offers[overview.device.id] = _overview_offer(card, overview, picture, objections, course)
    return offers


def with_rivals(offers: dict[str, PluginDevice], rivals: Rivals) -> dict[str, PluginDevice]:
    """Mark the offers of each vendor whose own DRA driver is there."""
    return offers | {
        id: replace(offer, rival=rivals[offer.card.vendor.name])
        for id, offer in (offers.items() if rivals else ())
        if offer.card.vendor.name in rivals
    }


def objection(subject: ProbeTarget, proofs: Mapping[str, HealthRecord]) -> str:
    if proof := proof_of(subject, proofs):
        return "" if proof.verdict.passed else proof.verdict.message
    return "it is not proven yet"


def _offers_of(
    card: Gpu,
    objections: Mapping[str, str],
    held_as: Mapping[str, str],
    course: Course,
    barred: Collection[str],
) -> Iterator[tuple[str, PluginDevice]]:
    slots = {slot.id: slot for slot in offered_slots(card)}
    # Under another plugin, a pod may have been given a device that is shared otherwise now.
    strays = [slot for slot in slots_among(card, held_as) if slots and slot.id not in slots]
    taken = {device.id for slot in strays for device in slot.devices}.union(barred)

    is_emptying = card.address in course.withheld
    alike: dict[
        object, PluginDevice
    ] = {}  # most replicas of a device are, and there may be thousands

    def offered(slot: Slot) -> PluginDevice:
        emptied = is_emptying and not slot.is_kept(course.keeps)
        key = slot.devices[0].id, len(slot.devices), held_as.get(slot.id), emptied
        if key not in alike:
            alike[key] = new_offer(slot, emptied=emptied)
        return alike[key]

    def new_offer(slot: Slot, *, emptied: bool) -> PluginDevice:
        wanted = card.resource(slot.devices[0])
        reason = next(filter(None, (objections.get(each.id) for each in slot.devices)), "")
        # Under a new name the kubelet would take a held device for a free one. Under the old
        # one, its pod's successor must not get it, or it would never be renamed.
        resource = held_as.get(slot.id, wanted)
        withheld = emptied or resource != wanted or any(each.id in taken for each in slot.devices)
        return PluginDevice(card, slot.devices, resource, wanted, reason, withheld)

    yield from ((id, offered(slot)) for id, slot in slots.items())
    yield from ((slot.id, replace(offered(slot), wanted_resource="")) for slot in strays)


def _overview_offer(
    card: Gpu,
    overview: MonitorDevice,
    picture: NodeState,
    objections: Mapping[str, str],
    course: Course,
) -> PluginDevice:
    """A monitor wants to see the broken devices too, as long as their nodes are there."""
    seen = [
        (each, subject.device)
        for each, subject in picture.subjects()
        if subject.device and subject.key in overview.covers and not subject.problem
    ]
    proven = any(not objections[device.id] for _, device in seen)
    return PluginDevice(
        card,
        (overview.device, *(device for _, device in seen)),
        overview.device.resource,
        overview.device.resource,
        objection="" if proven else "none of its GPUs is proven",
        withheld=any(
            each.vendor is card.vendor and each.address in course.withheld for each in picture.cards
        ),
        overview=True,
    )


def listings(
    offers: Mapping[str, PluginDevice], held: Collection[str]
) -> dict[str, tuple[ListedDevice, ...]]:
    """Return each resource's device list.

    A rival may serve the same name as an extended resource. So its GPUs are listed only for the
    pods that hold them, whose containers cannot restart without a plugin.
    """
    lists: dict[str, list[ListedDevice]] = {}
    for device_id, each in offers.items():
        if each.rival and device_id not in held:
            continue
        numa_node = None if each.overview else each.card.gpu.function.numa_node
        lists.setdefault(each.resource, []).append(ListedDevice(device_id, each.healthy, numa_node))
    return {resource: tuple(each) for resource, each in lists.items()}


class Desk:
    """Where the kubelet is served: the `Allocator` behind every endpoint."""

    def __init__(
        self,
        injector: Injector,
        gate: PreStartGate,
        on_allocate: Callable[[Sequence[str]], None],
        wake: Callable[[], None],
        clear: Callable[[Sequence[str]], Awaitable[None]],
    ) -> None:
        self.allocation: Mapping[str, Packing] = {}  # by vendor
        self._offers: Mapping[str, PluginDevice] = {}
        self._choice: InjectionChoice | None = None
        self._linked: Linked = ()
        self._injector = injector
        self._on_allocate = on_allocate
        self._allocated: dict[str, tuple[str, float]] = {}
        self._shown: Collection[str] = ()
        self._gate = gate
        self._wake = wake
        self._clear = clear
        self._stocked = asyncio.Event()

    def stock(
        self, offers: Mapping[str, PluginDevice], choice: InjectionChoice | None, linked: Linked
    ) -> None:
        self._offers, self._choice, self._linked = offers, choice, linked
        self._stocked.set()
        self._stocked.clear()

    def just_allocated(self) -> dict[str, str]:
        """Return the resource of each device that was handed out a moment ago."""
        since = time.monotonic() - _ALLOCATION_LAG
        return {key: resource for key, (resource, at) in self._allocated.items() if at > since}

    def shown(self, ids: Collection[str], asked_at: float) -> None:
        """Note what the kubelet shows as held. From then on, its own word on those counts."""
        self._shown = ids
        self._allocated = {
            id: each for id, each in self._allocated.items() if id not in ids or each[1] > asked_at
        }

    def objection(self, resource: str, ids: Sequence[str], *, held: bool) -> str:
        for device_id in ids:
            offered = self._offers.get(device_id)
            if offered is None or offered.resource != resource:
                return f"{device_id} is not a {resource} of this node"
            if offered.objection:
                return f"{device_id} cannot be used: {offered.objection}"
            if offered.rival and (not held or device_id in self._gate.unstarted):
                return f"{device_id} cannot be used: {offered.rival}"
            if offered.withheld and not held:
                return f"{device_id} is being emptied for a change"
        return "" if held else _too_many(resource, [self._offers[each] for each in ids])

    async def pre_start(self, resource: str, ids: Sequence[str]) -> str:
        """Wait for a new pod's proof. A probe that takes longer goes on, for the next call."""
        self._gate.called(ids)
        if self._awaited(resource, ids):
            self._wake()
        try:
            async with asyncio.timeout(PRE_START_TIMEOUT):
                while awaited := self._awaited(resource, ids):
                    await self._stocked.wait()
        except TimeoutError:
            return awaited
        if objection := self.objection(resource, ids, held=True):
            self._gate.refused.update(ids)
            return objection
        self._gate.refused.difference_update(ids)
        if new := self._gate.unstarted.intersection(ids):
            devices = [device for id in new for device in self._devices(id)]
            self._on_allocate(devices)
            await self._clear(devices)
            self._gate.started(new, devices)
            # What only an init container has shows no sooner than its pod's sandbox.
            self._allocated |= {id: (resource, time.monotonic()) for id in new - set(self._shown)}
            self._wake()
        return ""

    def _awaited(self, resource: str, ids: Sequence[str]) -> str:
        offers = map(self._offers.get, ids)
        if any(not offer or offer.resource != resource or offer.rival for offer in offers):
            return ""
        return next(filter(None, (self._gate.waits_for(id, self._devices(id)) for id in ids)), "")

    def _devices(self, id: str) -> list[str]:
        offered = self._offers[id]
        return [] if offered.overview else [device.id for device in offered.devices]

    def shares_devices(self, resource: str, ids: Collection[str]) -> bool:
        ours = [each for each in self._offers.values() if each.resource == resource]
        devices = {device.id for each in ours if not each.overview for device in each.devices}
        cards = {each.card.address: each.card for each in ours}
        slots = (slot for card in cards.values() for slot in slots_among(card, ids))
        return any(device.id in devices for slot in slots for device in slot.devices)

    def allocate(self, ids: Sequence[str]) -> AllocateResponse:
        picks = [self._offers[each] for each in ids]
        self._allocated |= {each: (picks[0].resource, time.monotonic()) for each in ids}
        # Replicas of one device give it once.
        devices = {device.id: (each.card, device) for each in picks for device in each.devices}
        self._gate.allocated(ids)
        self._on_allocate(() if picks[0].overview else list(devices))
        if for_vm := [device for _, device in devices.values() if device.vfio]:
            return self._injector.answer_for_vm(picks[0].resource, for_vm)
        return self._injector.answer(list(devices.values()), self._choice, self._linked)

    def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        # The kubelet's list may be a moment behind, so a device in it can be gone or withdrawn.
        asked = dict.fromkeys((*required, *available))
        usable = {id: each for id in asked if (each := self._offers.get(id)) and each.healthy}
        if size > 1:
            usable = _combinable(usable, required, size)
        if all(each.share.replicas == 1 for each in usable.values()):
            gpus = {id: each.card.gpu for id, each in self._offers.items() if id in usable}
            return prefer(gpus, required, size)
        replicas = {
            id: Replica(each.card.address, each.devices[0].id, each.share.replicas)
            for id, each in usable.items()
        }
        policy = self.allocation.get(next(iter(usable.values())).card.vendor.name, "auto")
        if any(each.share.strategy == "mps" for each in usable.values()) and size > 1:
            policy = "packed"
        strict = any(each.share.distinct for each in usable.values())
        return prefer_replicas(replicas, required, size, "auto" if strict else policy)


def _combinable(
    usable: dict[str, PluginDevice], required: Sequence[str], size: int
) -> dict[str, PluginDevice]:
    """Keep to the devices that one container may have several of, if there are enough."""
    several = {id: each for id, each in usable.items() if id in required or not each.share.one_only}
    freely = {
        id: each for id, each in several.items() if id in required or each.share.strategy != "mps"
    }
    return next((each for each in (freely, several) if len(each) >= size), usable)


def _too_many(resource: str, picks: Sequence[PluginDevice]) -> str:
    if len(picks) > 1 and any(each.share.one_only for each in picks):
        return f"{resource} is shared, and a container may ask for only 1, not {len(picks)}"
    several = len({each.card.address for each in picks}) > 1
    if several and any(each.share.strategy == "mps" for each in picks):
        return f"{resource} is shared by mps, and a container can reach only one GPU's daemon"
    strict = [each.devices[0].id for each in picks if each.share.distinct]
    if len(set(strict)) < len(strict):
        return f"the node has no {len(picks)} replicas of {resource} free on different devices"
    return ""
