"""Words the wares as the pools of ResourceSlices. No I/O.

A selector that names a missing attribute is an error, which keeps its pod off every node. So
every device has every attribute, empty if need be. Only the standard numaNode may be missing.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpusteward.agent.dra.devices import AllocatableDevice, dns_label, partition_of
from gpusteward.agent.model import Gpu
from gpusteward.api.node import LayoutCapabilities

Json = dict[str, Any]

_STANDARD = "resource.kubernetes.io"
_LONGEST_VALUE = 64  # bytes
_MOST_DEVICES, _MOST_WITH_COUNTERS = 128, 64
_COUNTER_SET = "gpu"


@dataclass(frozen=True)
class Pool:
    devices: list[Json] = field(default_factory=list)
    counters: list[Json] = field(default_factory=list)

    def contents(self, *, counters_apart: bool) -> list[Json]:
        """Return what each slice holds. Counters go with their devices up to Kubernetes 1.34."""
        counters = {"sharedCounters": self.counters} if self.counters else {}
        most = _MOST_WITH_COUNTERS if counters else _MOST_DEVICES
        slices = [
            {"devices": self.devices[start : start + most]}
            for start in range(0, len(self.devices), most)
        ]
        if counters and counters_apart:
            return [counters, *slices]
        return [counters | each for each in (slices[:1] if counters else slices)]


def pools(allocatables: Iterable[AllocatableDevice], gpus: Sequence[Gpu]) -> dict[str, Pool]:
    found: dict[str, Pool] = {}
    fabrics = _fabrics(gpus)
    for allocatable in allocatables:
        if allocatable.pool not in found:
            room = {"name": _COUNTER_SET, "counters": _counters(allocatable.gpu.shared_counters)}
            found[allocatable.pool] = Pool([], [room] if allocatable.placement else [])
        found[allocatable.pool].devices.append(_device(allocatable, fabrics))
    return found


def dry_run_pool() -> Pool:
    """Return the least that shows whether an API server keeps counters."""
    one = _counters({"part": 1})
    device = {"name": "part", "consumesCounters": [{"counterSet": _COUNTER_SET, "counters": one}]}
    return Pool([device], [{"name": _COUNTER_SET, "counters": one}])


def _device(allocatable: AllocatableDevice, fabrics: Mapping[str, str]) -> Json:
    gpu, function = allocatable.gpu, allocatable.gpu.function
    kind, profile, memory_mib = _nature(allocatable)
    parent = function.parent or gpu.address
    strings = {
        "vendor": gpu.vendor.name,
        "model": gpu.model,
        "architecture": gpu.architecture,
        "mode": gpu.config.mode or "",
        "kind": kind,
        "profile": profile,
        "parent": parent,
        "parentUUID": gpu.uuid,
        "fabric": fabrics.get(parent, parent),
        **address_attributes(allocatable),
        f"{_STANDARD}/pcieRoot": function.route[0] if function.route else "",
    }
    attributes: Json = {name: {"string": _clipped(value)} for name, value in strings.items()}
    attributes["numaNode"] = {"int": -1 if function.numa_node is None else function.numa_node}
    if function.numa_node is not None:  # Kubernetes forbids -1: such devices would match each other
        attributes[f"{_STANDARD}/numaNode"] = {"int": function.numa_node}
    attributes["driverVersion"] = {"version": _semantic(gpu.driver_version)}
    device = {"name": allocatable.name, "attributes": attributes}
    device["capacity"] = {"memory": {"value": _quantity(memory_mib)}}
    if allocatable.placement:
        needs = {"counterSet": _COUNTER_SET, "counters": _counters(allocatable.placement.counters)}
        return device | {"consumesCounters": [needs]}
    return device


def address_attributes(allocatable: AllocatableDevice) -> dict[str, str]:
    """Return the attributes by which KubeVirt finds a device."""
    guest = allocatable.device.vfio if allocatable.device else None
    pci_address = guest.address if guest and not guest.mediated else allocatable.gpu.address
    return {
        "mdevUUID": guest.address if guest and guest.mediated else "",
        f"{_STANDARD}/pciBusID": pci_address,
    }


def _nature(allocatable: AllocatableDevice) -> tuple[str, str, int]:
    """Return its kind, its profile, and its memory."""
    gpu, device = allocatable.gpu, allocatable.device
    if allocatable.placement:
        return (
            gpu.vendor.layout_field,
            allocatable.placement.partition.profile,
            allocatable.placement.memory_mib,
        )
    assert device
    # On VFIO a GPU cannot tell its memory.
    recalled = gpu.capabilities or LayoutCapabilities()
    memory = gpu.usable_memory_mib or recalled.unified_memory_mib or recalled.memory_mib
    if device.vfio and device.vfio.vgpu_type:
        return "vgpu", device.vfio.vgpu_type, 0
    if device.vfio:
        return "passthrough", "", memory
    if place := partition_of(gpu, device):
        return gpu.vendor.layout_field, place.profile, device.memory_mib
    return "vf" if gpu.function.virtual else "gpu", "", memory


def _fabrics(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Name each group of linked GPUs after its first. One with no links is a group by itself."""
    groups: list[set[str]] = []
    for gpu in gpus:
        own = {gpu.address, *gpu.links}
        apart = [each for each in groups if each.isdisjoint(own)]
        groups = [*apart, own.union(*(each for each in groups if each not in apart))]
    return {address: min(group) for group in groups for address in group}


def _counters(counts: Mapping[str, int]) -> Json:
    return {dns_label(name): {"value": str(count)} for name, count in counts.items()}


def _quantity(mib: int) -> str:
    """Spell it as the API server would, or every slice would seem to be out of date."""
    for unit in ("Mi", "Gi"):
        if mib % 1024:
            return f"{mib}{unit}"
        mib //= 1024
    return f"{mib}Ti" if mib else "0"


def _semantic(version: str) -> str:
    """535.104.05 is no semantic version, and a driver that is part of the kernel has none."""
    numbers = [int(each) for each in re.findall(r"\d{1,9}", version)[:3]]
    return ".".join(map(str, [*numbers, 0, 0, 0][:3]))


def _clipped(text: str) -> str:
    return text.encode(errors="replace")[:_LONGEST_VALUE].decode(errors="ignore")
