"""Chooses a container's devices, for GetPreferredAllocation. No I/O.

Unshared devices are chosen close together, so that the rest stay usable together too. Replicas of
shared devices are chosen by the packing policy.
"""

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
_MAX_COMBINATIONS = 256  # beyond which the search is greedy
_Counts = Counter[str]  # how many devices of each GPU, by address


def distance(a: DiscoveredGpu, b: DiscoveredGpu) -> int:
    """Return the cost of giving one container devices of both GPUs."""
    if a.function.address == b.function.address:
        return 0
    links = a.links.get(b.function.address, 0)
    return _OTHER_GPU - _PER_LINK * links + pci.distance(a.function, b.function)


def prefer(available: Mapping[str, DiscoveredGpu], required: Sequence[str], size: int) -> list[str]:
    """Choose `size` ids of unshared devices, given the GPU of each available id."""
    chosen = [id for id in required if id in available]
    free_ids: dict[str, list[str]] = {}
    for id, gpu in available.items():
        if id not in chosen:
            free_ids.setdefault(gpu.function.address, []).append(id)
    gpus = {gpu.function.address: gpu for gpu in available.values()}
    distances = {a: {b: distance(gpus[a], gpus[b]) for b in gpus} for a in gpus}
    fixed = Counter(available[id].function.address for id in chosen)
    free = Counter({address: len(ids) for address, ids in free_ids.items()})

    def between(first: _Counts, second: _Counts) -> int:
        return sum(m * n * distances[a][b] for a, m in first.items() for b, n in second.items())

    def rank(added: _Counts) -> tuple[int, int]:
        # Among equals, take those farthest from the rest: that breaks up the fewest good sets.
        return between(added + fixed, added + fixed), -between(added, free - added)

    missing = max(0, min(size - len(chosen), free.total()))
    best = min(_candidates(free, fixed, missing, distances), key=rank, default=Counter[str]())
    return chosen + [id for address, count in best.items() for id in free_ids[address][:count]]


def _candidates(
    free: _Counts, fixed: _Counts, size: int, distances: Mapping[str, Mapping[str, int]]
) -> Iterator[_Counts]:
    """Yield ways to take `size` free devices: all, if they are few, or else one from each GPU."""
    if math.comb(free.total(), size) <= _MAX_COMBINATIONS:
        yield from map(Counter, itertools.combinations(free.elements(), size))
        return
    for first in free:  # from each GPU, grow by the nearest
        added = Counter({first: min(size, free[first])})
        while missing := size - added.total():
            nearest = min(
                free - added,
                key=lambda other: (
                    sum(count * distances[other][gpu] for gpu, count in (added + fixed).items()),
                    abs(free[other] - missing) + (free[other] < missing) * size,  # the best fit
                ),
            )
            added[nearest] = min(missing, free[nearest])
        yield added


class SharedDevice(NamedTuple):
    """The device behind a replica's id."""

    gpu: str  # its GPU's address
    id: str
    replicas: int


def prefer_replicas(
    available: Mapping[str, SharedDevice],
    required: Sequence[str],
    size: int,
    policy: AllocationPolicy,
) -> list[str]:
    """Choose `size` ids of shared devices. `available` is in the kubelet's order."""
    chosen = [id for id in required if id in available]
    free: dict[SharedDevice, list[str]] = {}
    for id, device in available.items():
        if id not in chosen:
            free.setdefault(device, []).append(id)
    if policy != "none":
        for ids in free.values():  # these differ only in a last number, and may be thousands
            ids.sort()
            ids.sort(key=len)
        free = dict(sorted(free.items(), key=lambda item: _natural_key(item[1][0])))

    def rank(device: SharedDevice) -> tuple[float, ...]:
        taken = [available[id] for id in chosen]
        on_device, on_gpu = taken.count(device), sum(other.gpu == device.gpu for other in taken)
        left = len(free[device])
        return {
            "none": (on_device > 0,),
            "balanced": (-left,),
            "packed": (left / device.replicas,),
            "auto": (on_device, on_gpu, -left / device.replicas),
        }[policy]

    while len(chosen) < size and any(free.values()):
        chosen.append(free[min(filter(free.get, free), key=rank)].pop(0))
    return chosen


def _natural_key(id: str) -> tuple[str, ...]:
    """Return a key that sorts card9 before card10."""
    return tuple(part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", id))
