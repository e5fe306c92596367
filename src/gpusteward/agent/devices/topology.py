"""Which devices a pod should get: those closest to each other, leaving the rest usable together."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusteward.api.layouts import AllocationPolicy
from gpusteward.host import pci
from gpusteward.vendors.types import DiscoveredGpu

# Sharing a GPU beats any link, and one more link beats any PCIe distance.
_OTHER_GPU, _PER_LINK = 10_000, 100
_MOST_TO_COMPARE = 256

_Pick = Counter[str]  # how many devices of each GPU, by address


def distance(a: DiscoveredGpu, b: DiscoveredGpu) -> int:
    if a.function.address == b.function.address:
        return 0
    links = a.links.get(b.function.address, 0)
    return _OTHER_GPU - _PER_LINK * links + pci.distance(a.function, b.function)


def prefer(available: Mapping[str, DiscoveredGpu], required: Sequence[str], size: int) -> list[str]:
    """Choose `size` device ids, given the GPU of each available one."""
    chosen = [each for each in required if each in available]
    free: dict[str, list[str]] = {}
    for device_id, gpu in available.items():
        if device_id not in chosen:
            free.setdefault(gpu.function.address, []).append(device_id)
    gpus = {gpu.function.address: gpu for gpu in available.values()}
    apart = {a: {b: distance(gpus[a], gpus[b]) for b in gpus} for a in gpus}
    given = Counter(available[each].function.address for each in chosen)
    room = Counter({address: len(ids) for address, ids in free.items()})

    def between(first: _Pick, second: _Pick) -> int:
        return sum(m * n * apart[a][b] for a, m in first.items() for b, n in second.items())

    def rank(pick: _Pick) -> tuple[int, int]:
        # Among equals, take those farthest from the rest: that breaks up the fewest good sets.
        return between(pick + given, pick + given), -between(pick, room - pick)

    more = max(0, min(size - len(chosen), room.total()))
    best = min(_candidates(room, given, more, apart), key=rank, default=Counter[str]())
    return chosen + [each for address, count in best.items() for each in free[address][:count]]


def _candidates(
    room: _Pick, given: _Pick, size: int, apart: Mapping[str, Mapping[str, int]]
) -> Iterator[_Pick]:
    if math.comb(room.total(), size) <= _MOST_TO_COMPARE:
        yield from map(Counter, itertools.combinations(room.elements(), size))
        return
    for first in room:  # from each GPU, grow by the nearest
        pick = Counter({first: min(size, room[first])})
        while missing := size - pick.total():
            nearest = min(
                room - pick,
                key=lambda other: (
                    sum(count * apart[other][each] for each, count in (pick + given).items()),
                    abs(room[other] - missing) + (room[other] < missing) * size,  # the best fit
                ),
            )
            pick[nearest] = min(missing, room[nearest])
        yield pick


class SharedDevice(NamedTuple):
    gpu: str
    device: str
    of: int  # how many the device has


def prefer_replicas(
    available: Mapping[str, SharedDevice],
    required: Sequence[str],
    size: int,
    policy: AllocationPolicy,
) -> list[str]:
    """Choose `size` ids of shared devices. `available` is in the kubelet's order."""
    chosen = [each for each in required if each in available]
    free: dict[SharedDevice, list[str]] = {}
    for id, replica in available.items():
        if id not in chosen:
            free.setdefault(replica, []).append(id)
    if policy != "none":
        for ids in free.values():  # these differ only in a last number, and may be thousands
            ids.sort()
            ids.sort(key=len)
        free = dict(sorted(free.items(), key=lambda item: _natural_key(item[1][0])))

    def rank(replica: SharedDevice) -> tuple[float, ...]:
        mine = [available[each] for each in chosen]
        of_device, of_gpu = mine.count(replica), sum(each.gpu == replica.gpu for each in mine)
        left = len(free[replica])
        return {
            "none": (of_device > 0,),
            "balanced": (-left,),
            "packed": (left / replica.of,),
            "auto": (of_device, of_gpu, -left / replica.of),
        }[policy]

    while len(chosen) < size and any(free.values()):
        chosen.append(free[min(filter(free.get, free), key=rank)].pop(0))
    return chosen


def _natural_key(id: str) -> tuple[str, ...]:
    return tuple(part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", id))
