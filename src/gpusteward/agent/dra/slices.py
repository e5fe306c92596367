"""Builds ResourceSlice pools from allocatable devices. No I/O.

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

_STANDARD_DOMAIN = "resource.kubernetes.io"
_MAX_VALUE_LENGTH = 64  # bytes
_MAX_DEVICES, _MAX_DEVICES_WITH_COUNTERS = 128, 64  # in one slice
_COUNTER_SET = "gpu"


@dataclass(frozen=True)
class Pool:
    """One pool's devices and shared counters, as the JSON of ResourceSlices."""

    devices: list[Json] = field(default_factory=list)
    counters: list[Json] = field(default_factory=list)

    def contents(self, *, counters_apart: bool) -> list[Json]:
        """Return what each slice holds. Counters go with their devices up to Kubernetes 1.34."""
        counters = {"sharedCounters": self.counters} if self.counters else {}
        limit = _MAX_DEVICES_WITH_COUNTERS if counters else _MAX_DEVICES
        slices = [
            {"devices": self.devices[start : start + limit]}
            for start in range(0, len(self.devices), limit)
        ]
        if counters and counters_apart:
            return [counters, *slices]
        return [counters | content for content in (slices[:1] if counters else slices)]


def pools(allocatables: Iterable[AllocatableDevice], gpus: Sequence[Gpu]) -> dict[str, Pool]:
    """Return the pools of these devices, by name. `gpus` are all of the node's."""
    by_name: dict[str, Pool] = {}
    fabrics = _fabrics(gpus)
    for allocatable in allocatables:
        if allocatable.pool not in by_name:
            counters = _counters_json(allocatable.gpu.shared_counters)
            counter_set = {"name": _COUNTER_SET, "counters": counters}
            by_name[allocatable.pool] = Pool([], [counter_set] if allocatable.placement else [])
        by_name[allocatable.pool].devices.append(_device_json(allocatable, fabrics))
    return by_name


def dry_run_pool() -> Pool:
    """Return the smallest pool that shows whether an API server keeps counters."""
    counters = _counters_json({"part": 1})
    device = {
        "name": "part",
        "consumesCounters": [{"counterSet": _COUNTER_SET, "counters": counters}],
    }
    return Pool([device], [{"name": _COUNTER_SET, "counters": counters}])


def _device_json(allocatable: AllocatableDevice, fabrics: Mapping[str, str]) -> Json:
    """Return a device's entry in a ResourceSlice."""
    gpu, function = allocatable.gpu, allocatable.gpu.function
    kind, profile, memory_mib = _kind_profile_and_memory(allocatable)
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
        f"{_STANDARD_DOMAIN}/pcieRoot": function.route[0] if function.route else "",
    }
    attributes: Json = {name: {"string": _clipped(value)} for name, value in strings.items()}
    attributes["numaNode"] = {"int": -1 if function.numa_node is None else function.numa_node}
    if function.numa_node is not None:  # Kubernetes forbids -1: such devices would match each other
        attributes[f"{_STANDARD_DOMAIN}/numaNode"] = {"int": function.numa_node}
    attributes["driverVersion"] = {"version": _semantic_version(gpu.driver_version)}
    device = {"name": allocatable.name, "attributes": attributes}
    device["capacity"] = {"memory": {"value": _quantity(memory_mib)}}
    if allocatable.placement:
        needs = {
            "counterSet": _COUNTER_SET,
            "counters": _counters_json(allocatable.placement.counters),
        }
        return device | {"consumesCounters": [needs]}
    return device


def address_attributes(allocatable: AllocatableDevice) -> dict[str, str]:
    """Return the attributes by which KubeVirt finds a device."""
    vfio = allocatable.device.vfio if allocatable.device else None
    pci_address = vfio.address if vfio and not vfio.mediated else allocatable.gpu.address
    return {
        "mdevUUID": vfio.address if vfio and vfio.mediated else "",
        f"{_STANDARD_DOMAIN}/pciBusID": pci_address,
    }


def _kind_profile_and_memory(allocatable: AllocatableDevice) -> tuple[str, str, int]:
    """Return a device's `kind` and `profile` attributes, and its memory in MiB."""
    gpu, device = allocatable.gpu, allocatable.device
    if placement := allocatable.placement:
        return gpu.vendor.layout_field, placement.partition.profile, placement.memory_mib
    assert device
    # On VFIO a GPU cannot tell its memory.
    remembered = gpu.capabilities or LayoutCapabilities()
    memory = gpu.usable_memory_mib or remembered.unified_memory_mib or remembered.memory_mib
    if device.vfio and device.vfio.vgpu_type:
        return "vgpu", device.vfio.vgpu_type, 0
    if device.vfio:
        return "passthrough", "", memory
    if partition := partition_of(gpu, device):
        return gpu.vendor.layout_field, partition.profile, device.memory_mib
    return "vf" if gpu.function.virtual else "gpu", "", memory


def _fabrics(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return, by address, the lowest address in each GPU's group of linked GPUs."""
    groups: list[set[str]] = []
    for gpu in gpus:
        linked = {gpu.address, *gpu.links}
        separate = [group for group in groups if group.isdisjoint(linked)]
        groups = [*separate, linked.union(*(group for group in groups if group not in separate))]
    return {address: min(group) for group in groups for address in group}


def _counters_json(counts: Mapping[str, int]) -> Json:
    return {dns_label(name): {"value": str(count)} for name, count in counts.items()}


def _quantity(mib: int) -> str:
    """Spell a size as the API server would, or every slice would seem to be out of date."""
    for unit in ("Mi", "Gi"):
        if mib % 1024:
            return f"{mib}{unit}"
        mib //= 1024
    return f"{mib}Ti" if mib else "0"


def _semantic_version(version: str) -> str:
    """Turn a driver's version into a semantic version.

    535.104.05 is not one, and a driver that is part of the kernel has no version.
    """
    numbers = [int(digits) for digits in re.findall(r"\d{1,9}", version)[:3]]
    return ".".join(map(str, [*numbers, 0, 0, 0][:3]))


def _clipped(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_VALUE_LENGTH].decode(errors="ignore")
