"""The ids under which the kubelet knows a GPU's devices. No I/O.

A device that is not shared keeps its own id. A replica's is that id's stem, the vendor's mark and
a number. A GPU whose devices are merged goes by its UUID.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.vendors.types import Device

# Other plugins go by a GPU's index or device node, and perhaps a part: 1, 1:0, nvidia1/vgpu0.
_ALIAS = re.compile(r"([a-z]*\d{1,3})(?:(?:/|::?)\w+)*")


class Slot(NamedTuple):
    id: str
    devices: tuple[Device, ...]
    place: int = 0  # among the replicas

    def is_kept(self, keeps: Mapping[str, int]) -> bool:
        return all(self.place < keeps.get(device.id, 0) for device in self.devices)


def offered_slots(card: Gpu) -> Iterator[Slot]:
    for id, group in _offered_groups(card):
        replicas = card.share(group[0]).replicas
        if replicas == 1:
            yield Slot(id, group)
        else:
            prefix = _replica_prefix(card, id)
            yield from (Slot(f"{prefix}{place}", group, place) for place in range(replicas))


def _offered_groups(card: Gpu) -> list[tuple[str, tuple[Device, ...]]]:
    """Return each id that is offered or replicated, with the devices that it stands for."""
    devices = tuple(each.device for each in card.subjects if each.device)
    if card.merged and devices:
        return [(card.gpu.uuid, devices)]
    return [(device.id, (device,)) for device in devices]


def replica_id(card: Gpu, id: str, place: int) -> str:
    return f"{_replica_prefix(card, id)}{place}"


def _replica_prefix(card: Gpu, id: str) -> str:
    return _split(card, id)[0] + card.vendor.replica_mark


def slots_among(card: Gpu, ids: Iterable[str]) -> list[Slot]:
    """Return those of these ids that are on a GPU, however it was shared when they were given."""
    devices = card.gpu.devices
    groups: dict[str, tuple[Device, ...]] = {card.gpu.uuid: devices} if card.gpu.slices else {}
    groups |= {_split(card, each.id)[0]: (each,) for each in devices}
    nodes = (node for each in devices for node in each.edits.nodes)
    aliases = {str(card.index), *(node.path.rpartition("/")[2] for node in nodes)}
    slots = []
    for id in ids:
        stem, place = _split(card, id)
        if group := groups.get(stem):
            slots.append(Slot(id, group, place))
        elif devices and (alias := _ALIAS.fullmatch(id)) and alias[1] in aliases:
            slots.append(Slot(id, devices))
    return slots


def device_holders(card: Gpu, pods: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Given the pod that has each id, return the pods on each of a GPU's devices."""
    found: dict[str, set[str]] = {}
    for slot in slots_among(card, pods):
        for device in slot.devices:
            found.setdefault(device.id, set()).add(pods[slot.id])
    return {device: tuple(sorted(each)) for device, each in found.items()}


def held_replicas(card: Gpu, device: Device, pods: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
    """Given the pod that has each id, return which replicas of a shared device each pod has."""
    found: dict[str, list[int]] = {}
    for slot in slots_among(card, pods) if card.share(device).replicas > 1 else ():
        if any(each.id == device.id for each in slot.devices):
            found.setdefault(pods[slot.id], []).append(slot.place)
    return {pod: tuple(sorted(places)) for pod, places in sorted(found.items())}


def held_devices(picture: NodeState, held: Collection[str]) -> set[str]:
    slots = (slot for card in picture.cards for slot in slots_among(card, held))
    return {device.id for slot in slots for device in slot.devices}


def open_devices(card: Gpu, held: Collection[str]) -> set[str]:
    """Return the time-sliced devices with a free replica. A probe is only one more tenant there."""
    with_room: set[str] = set()
    for id, group in _offered_groups(card):
        share = card.share(group[0])
        replica_ids = (replica_id(card, id, place) for place in range(share.replicas))
        time_sliced = share.replicas > 1 and share.strategy == "time-slicing"
        if time_sliced and any(replica not in held for replica in replica_ids):
            with_room.update(device.id for device in group)
    return with_room


def held_on(
    picture: NodeState, card: Gpu, held: Mapping[str, str], keeps: Mapping[str, int]
) -> set[str]:
    """Of the ids that pods hold, each with its resource, return those that may be on a GPU."""
    if card.gpu.devices or not card.gpu.problem:
        return {slot.id for slot in slots_among(card, held) if not slot.is_kept(keeps)}
    # It cannot name its devices, so any of its vendor's that no other GPU has may be its own.
    named = {slot.id for each in picture.cards for slot in slots_among(each, held)}
    return {id for id in held.keys() - named if card.vendor.name in held[id].partition("/")[0]}


def _split(card: Gpu, id: str) -> tuple[str, int]:
    stem, mark, place = id.rpartition(card.vendor.replica_mark)
    return (stem, int(place)) if mark and place.isdecimal() else (id, 0)
