"""The agent's model of a node and its GPUs. No I/O."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from gpusteward.api.labels import is_valid_label
from gpusteward.api.layouts import DEVICE_PLUGIN, DRA, AllocationMethod, NamingStrategy, Share
from gpusteward.api.node import Depth, DriverStatus, GPUStatus, LayoutCapabilities, PciStatus
from gpusteward.api.policy import Check
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.api.resources import GPU_CLASS, VM_CLASS
from gpusteward.vendors.abilities import Installation, MonitorDevice
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, DiscoveredGpu, Discovery

_UNSHARED = Share()
# Begins each fingerprint. Change it whenever the same hardware would get another fingerprint than
# in the last release, so that `verdicts` can tell an upgrade from a change of the hardware.
FINGERPRINT_VERSION = "v2:"


@dataclass(frozen=True)
class ProbeTarget:
    """What a verdict is about: a device, or a GPU that has none."""

    key: str  # the device's id, or else the GPU's address
    device: Device | None
    fingerprint: str  # of all that the verdict depends on; empty while a discovery is awaited
    problem: CheckResult | None = None  # known without a probe
    overall: bool = False  # it stands for a GPU whose devices come and go, and has their verdict


@dataclass(frozen=True)
class ServingConfig:
    """How a GPU is offered now. The default is that of a GPU which is left alone."""

    mode: Mode | None = None  # what it serves, or is being changed to serve
    in_service: bool = False  # it is set up for that mode, and is offered if it is proven
    left_alone: str = ""  # why it is not managed
    rebound: bool = False  # the agent has changed its driver binding, and will undo that
    allocation: AllocationMethod = DEVICE_PLUGIN
    on_demand: bool = False  # its partitions are made as they are claimed
    shares: Mapping[str, Share] = field(default_factory=dict)  # by device id
    naming: NamingStrategy = "auto"
    merged: bool = False  # its devices are offered as one
    mixed: bool = False  # its devices are named after their sizes
    alias: str = ""  # the policy's resource name for its model
    checks: tuple[Check, ...] = ()  # the administrator's own


@dataclass(frozen=True, kw_only=True)
class Gpu(DiscoveredGpu):
    """One GPU: what its vendor reports, what the node remembers of it, and how it is offered."""

    vendor: Driver
    index: int = 0  # among its vendor's GPUs, in address order
    pci: PciStatus = field(default_factory=PciStatus)
    discovery: Discovery = field(default_factory=Discovery)  # of all its vendor's GPUs
    installation: Installation = field(default_factory=Installation)  # of its vendor's driver
    vgpus: dict[str, int] = field(default_factory=dict)  # how many it has of each type
    # These three are remembered, so they are known while its driver cannot tell them.
    known_vgpu_types: dict[str, int] | None = None
    capabilities: LayoutCapabilities | None = None
    former_uuid: str | None = None  # as in Identity
    probe_targets: tuple[ProbeTarget, ...] = ()
    # Its targets if it is partitioned on demand. Their fingerprints do not depend on its layout.
    on_demand_targets: tuple[ProbeTarget, ...] = ()
    only_layout_changed: bool = False  # since its discovery
    config: ServingConfig = ServingConfig()

    @property
    def address(self) -> str:
        return self.function.address

    @property
    def title(self) -> str:
        return GPUStatus(self.address, self.vendor.name, self.index).title

    @property
    def log_fields(self) -> dict[str, str]:
        return {"vendor": self.vendor.name, "gpu": str(self.index), "address": self.address}

    @property
    def deepest(self) -> Depth:
        """Return the deepest check that a probe can make. Only a guest computes on a VM's GPU."""
        if self.driver_mode != CONTAINER:
            return "driver"
        return "compute" if self.discovery.computes else self.vendor.deepest

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    def edits(self, device: Device) -> ContainerEdits:
        """Return all that a pod is given with one of its devices."""
        return device.edits if device.vfio else self.discovery.common_edits + device.edits

    def share(self, device: Device) -> Share:
        return self.config.shares.get(device.id, _UNSHARED)

    def vendor_name(self, device: Device) -> str:
        """Return the resource name that the vendor's own plugin would give a device."""
        by_size = self.config.mixed and not self.config.merged
        return device.names[-1] if by_size else device.resource

    def resource(self, device: Device) -> str:
        """Return the resource name, or the DeviceClass, by which pods ask for a device."""
        if self.config.allocation == DRA:
            return VM_CLASS if device.vfio else GPU_CLASS
        return self.share(device).resource_name or self.config.alias or self.vendor_name(device)

    def to_status(self) -> GPUStatus:
        """Return its entry in the GPUNode's status, without its devices, verdict and holders."""
        config = self.config
        return GPUStatus(
            address=self.address,
            vendor=self.vendor.name,
            index=self.index,
            device_id=self.function.device_hex,
            uuid=self.uuid,
            former_uuid=self.former_uuid or "",
            model=self.model,
            memory_mib=self.memory_mib,
            unified_memory_mib=self.unified_memory_mib,
            numa_node=self.function.numa_node,
            driver=self.function.driver or "",
            driver_version=self.driver_version,
            pci=self.pci,
            mode=config.mode,
            in_service=config.in_service,
            allocation=config.allocation,
            on_demand=config.on_demand,
            claimed=config.rebound,
            left_alone=config.left_alone,
            layout=self.layout,
            width=self.width,
            slices=self.slices,
            mig=self.mig,
            partition=self.partition,
            daemon=self.daemon,
            recalled=None if capabilities_of(self) else self.capabilities,
            naming=config.naming,
            mixed=config.mixed,
            merged=config.merged,
            vgpus=self.vgpus,
            vgpu_types=self.known_vgpu_types,
            reset_with=self.reset_with,
        )


@dataclass(frozen=True)
class NodeState:
    """A node's GPUs, their drivers and the host's services, at one moment."""

    boot_id: str = ""  # empty if the host cannot be read at all
    gpus: tuple[Gpu, ...] = ()
    labels: Mapping[str, str] | None = None  # None until every vendor has been discovered
    warnings: tuple[str, ...] = ()
    installations: Mapping[str, Installation] = field(default_factory=dict)  # by vendor
    stale: frozenset[str] = frozenset()  # vendors whose discovery is behind their hardware
    stopped_services: tuple[str, ...] = ()
    unsure_services: tuple[str, ...] = ()  # of those, the ones that may be running
    unsupported: str = ""  # names a GPU that is not a PCI device, if there is no other
    # These two depend on what is offered. Each monitor device comes with a GPU of its vendor.
    annotations: Mapping[str, str] = field(default_factory=dict)
    monitor_devices: tuple[tuple[Gpu, MonitorDevice], ...] = ()

    @property
    def drivers(self) -> tuple[DriverStatus, ...]:
        discoveries = {gpu.vendor.name: gpu.discovery for gpu in self.gpus}
        return tuple(
            DriverStatus(
                vendor,
                driver.mode,
                driver.on_host,
                driver.ready,
                driver.in_the_way,
                driver.version,
                driver.digest,
                driver.awaits,
                needs_reload=discoveries.get(vendor, Discovery()).needs_reload,
                cannot_reload=discoveries.get(vendor, Discovery()).cannot_reload,
            )
            for vendor, driver in self.installations.items()
        )

    @property
    def unsure(self) -> frozenset[str]:
        """Return the stale vendors, less those that are stale only from a claim's partition."""
        return self.stale.difference(
            gpu.vendor.name for gpu in self.gpus if gpu.config.on_demand and gpu.only_layout_changed
        )

    def at(self, addresses: Collection[str]) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.address in addresses]

    def without_vendors(self, vendors: Collection[str]) -> Self:
        return replace(self, gpus=tuple(gpu for gpu in self.gpus if gpu.vendor.name not in vendors))

    def all_targets(self) -> Iterator[tuple[Gpu, ProbeTarget]]:
        return ((gpu, target) for gpu in self.gpus for target in gpu.probe_targets)

    def managed_on(self, gpu: Gpu) -> list[Gpu]:
        """Return the managed GPUs that run on this one's hardware: itself, and its VFs."""
        family = (other for other in self.gpus if gpu.address in (other.address, other.pci.parent))
        return [other for other in family if other.config.mode]

    def with_labels(self, labels: Mapping[str, str]) -> Self:
        """Return the node with those labels that are valid, and a warning for each other."""
        valid = {k: v for k, v in sorted(labels.items()) if is_valid_label(k, v)}
        bad = (f"{k}={labels[k]} is not a valid label" for k in sorted(labels.keys() - valid))
        return replace(self, labels=valid, warnings=tuple(dict.fromkeys((*self.warnings, *bad))))


def capabilities_of(gpu: DiscoveredGpu) -> LayoutCapabilities | None:
    """Return what a GPU's driver says of its layouts now. None if it has no such driver."""
    if gpu.usable_memory_mib or gpu.mig or gpu.partition:
        return LayoutCapabilities(
            gpu.memory_mib, gpu.width, gpu.mig, gpu.partition, gpu.unified_memory_mib
        )
    return None


def fingerprint(*facts: object) -> str:
    """Return a digest of what a verdict depends on.

    Fingerprints are stored, so the encoding has only values, and no class's or field's name.
    """
    digest = hashlib.sha256(msgspec.json.encode(_values(facts))).hexdigest()
    return f"{FINGERPRINT_VERSION}{digest[:16]}"


def _values(fact: object) -> object:
    match fact:
        case None | str() | int() | float():
            return fact
        case tuple() | list():
            return [_values(item) for item in fact]
        case DeviceNode():
            return [fact.key, fact.path, fact.source, fact.numbers]
        case CheckResult():
            return [fact.result, fact.depth, fact.reason, fact.message, fact.deferred]
        case Check():
            return fact  # an API type, whose wire names are fixed
    raise TypeError(f"a fingerprint cannot hold {fact!r}")
