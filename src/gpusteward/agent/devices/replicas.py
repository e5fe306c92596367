"""Maps between a GPU's devices and the ids under which the kubelet knows them. No I/O.

A device that is not shared keeps its own id. A replica's id is the stem of the device's id, the
vendor's mark and a number. A GPU whose devices are merged goes by its UUID.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.vendors.types import Device

# Other plugins go by a GPU's index or device node, and perhaps a part: 1, 1:0, nvidia1/vgpu0.
_ALIAS = re.compile(r"([a-z]*\d{1,3})(?:(?:/|::?)\w+)*")


class Replica(NamedTuple):
    """One id of the kubelet's. A device that is not shared is its own only replica."""

    id: str
    devices: tuple[Device, ...]  # several, if a GPU's devices are merged
    number: int = 0

    def is_kept(self, keeps: Mapping[str, int]) -> bool:
        """Whether the replica stays in service, given how many a change keeps of each device."""
        return all(self.number < keeps.get(device.id, 0) for device in self.devices)


def offered_replicas(gpu: Gpu) -> Iterator[Replica]:
    """Yield the replicas of a GPU that the device plugin lists."""
    for id, devices in _offered_groups(gpu):
        count = gpu.share(devices[0]).replicas
        if count == 1:
            yield Replica(id, devices)
        else:
            prefix = _replica_prefix(gpu, id)
            yield from (Replica(f"{prefix}{number}", devices, number) for number in range(count))


def replicas_among(gpu: Gpu, ids: Collection[str]) -> list[Replica]:
    """Return those of these ids that are on a GPU, however it was shared when they were given."""
    if not ids:
        return []
    groups: dict[str, tuple[Device, ...]] = {gpu.uuid: gpu.devices} if gpu.slices else {}
    groups |= {_split(gpu, device.id)[0]: (device,) for device in gpu.devices}
    nodes = (node for device in gpu.devices for node in device.edits.nodes)
    aliases = {str(gpu.index), *(node.path.rpartition("/")[2] for node in nodes)}
    replicas = []
    for id in ids:
        stem, number = _split(gpu, id)
        if devices := groups.get(stem):
            replicas.append(Replica(id, devices, number))
        elif gpu.devices and (alias := _ALIAS.fullmatch(id)) and alias[1] in aliases:
            replicas.append(Replica(id, gpu.devices))
    return replicas


def held_replicas(gpu: Gpu, device: Device, pods: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
    """Given the pod that has each id, return which replicas of a shared device each pod has."""
    numbers: dict[str, list[int]] = {}
    for replica in replicas_among(gpu, pods) if gpu.share(device).replicas > 1 else ():
        if any(other.id == device.id for other in replica.devices):
            numbers.setdefault(pods[replica.id], []).append(replica.number)
    return {pod: tuple(sorted(held)) for pod, held in sorted(numbers.items())}


def held_devices(node: NodeState, held: Collection[str]) -> set[str]:
    """Return the ids of the devices behind these ids of the kubelet's."""
    replicas = (replica for gpu in node.gpus for replica in replicas_among(gpu, held))
    return {device.id for replica in replicas for device in replica.devices}


def open_devices(gpu: Gpu, held: Collection[str]) -> set[str]:
    """Return the time-sliced devices with a free replica. A probe is only one more tenant there."""
    with_room: set[str] = set()
    for id, devices in _offered_groups(gpu):
        share, prefix = gpu.share(devices[0]), _replica_prefix(gpu, id)
        time_sliced = share.replicas > 1 and share.strategy == "time-slicing"
        if time_sliced and any(f"{prefix}{n}" not in held for n in range(share.replicas)):
            with_room.update(device.id for device in devices)
    return with_room


def held_on(
    node: NodeState, gpu: Gpu, held: Mapping[str, str], keeps: Mapping[str, int]
) -> set[str]:
    """Of the held ids, each with its resource, return those that a change takes from a GPU."""
    if gpu.devices or not gpu.problem:
        return {replica.id for replica in replicas_among(gpu, held) if not replica.is_kept(keeps)}
    # The GPU cannot name its devices, so it may have any id of its vendor that no other GPU has.
    placed = {replica.id for other in node.gpus for replica in replicas_among(other, held)}
    return {id for id in held.keys() - placed if gpu.vendor.name in held[id].partition("/")[0]}


def _offered_groups(gpu: Gpu) -> list[tuple[str, tuple[Device, ...]]]:
    """Return each id that is offered or replicated, with the devices that it stands for."""
    devices = tuple(target.device for target in gpu.probe_targets if target.device)
    if gpu.config.merged and devices:
        return [(gpu.uuid, devices)]
    return [(device.id, (device,)) for device in devices]


def _replica_prefix(gpu: Gpu, id: str) -> str:
    return _split(gpu, id)[0] + gpu.vendor.replica_mark


def _split(gpu: Gpu, id: str) -> tuple[str, int]:
    """Split an id into its stem and its replica number, which is 0 if it has none."""
    stem, mark, number = id.rpartition(gpu.vendor.replica_mark)
    return (stem, int(number)) if mark and number.isdecimal() else (id, 0)
