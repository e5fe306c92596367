"""The one picture of a node's GPUs, from which all else is derived. No I/O."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from gpusteward.api import names
from gpusteward.api.layout import DRA, PLUGIN, Allocation, Naming, Share
from gpusteward.api.node import Depth, DriverStatus, GPUStatus, LayoutCapabilities, PciStatus
from gpusteward.api.policy import Check
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.vendors.abilities import Installation, MonitorDevice
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu, Discovery

_UNSHARED = Share()


@dataclass(frozen=True)
class ProbeTarget:
    """What a verdict is about: a device, or a GPU that has none."""

    key: str
    device: Device | None
    fingerprint: str  # empty while a survey is awaited
    problem: CheckResult | None = None  # known without a probe
    overall: bool = False  # it stands for a GPU whose devices come and go, and has their verdict


@dataclass(frozen=True)
class Gpu:
    vendor: Driver
    index: int
    gpu: DiscoveredGpu
    discovery: Discovery
    subjects: tuple[ProbeTarget, ...] = ()
    wiring: PciStatus = field(default_factory=PciStatus)
    vgpus: dict[str, int] = field(default_factory=dict)
    vgpu_types: dict[str, int] | None = None
    description: LayoutCapabilities | None = None  # the latest, which outlasts its driver
    driver_root: str = "/"
    former_uuid: str | None = None  # as in Identity
    driver_env: Mapping[str, str] = field(default_factory=dict)
    # Its subjects if it is divided on demand. No fingerprint among them depends on its layout.
    steady: tuple[ProbeTarget, ...] = ()
    shifted: bool = False  # its layout is all that has changed since the survey
    # The rest depends on the request, and is filled in by `assign`.
    mode: Mode | None = None
    in_service: bool = False
    claimed: bool = False
    left_alone: str = ""
    allocation: Allocation = PLUGIN
    on_demand: bool = False
    shares: Mapping[str, Share] = field(default_factory=dict)  # by device id
    naming: Naming = "auto"
    merged: bool = False  # its devices are offered as one
    mixed: bool = False  # they are named after their sizes
    alias: str = ""  # the policy's resource name for its model
    checks: tuple[Check, ...] = ()

    @property
    def address(self) -> str:
        return self.gpu.function.address

    @property
    def title(self) -> str:
        return GPUStatus(self.address, self.vendor.name, self.index).title

    @property
    def log_fields(self) -> dict[str, str]:
        return {"vendor": self.vendor.name, "gpu": str(self.index), "address": self.address}

    @property
    def deepest(self) -> Depth:
        """Only a guest's own driver can run anything on a device that is for a VM."""
        if self.gpu.driver_mode != CONTAINER:
            return "driver"
        return "compute" if self.discovery.computes else self.vendor.deepest

    def access(self, device: Device) -> ContainerEdits:
        return device.edits if device.vfio else self.discovery.common_edits + device.edits

    def share(self, device: Device) -> Share:
        return self.shares.get(device.id, _UNSHARED)

    def own_name(self, device: Device) -> str:
        return device.names[-1] if self.mixed and not self.merged else device.resource

    def resource(self, device: Device) -> str:
        if self.allocation == DRA:
            return names.VM_CLASS if device.vfio else names.GPU_CLASS
        return self.share(device).resource_name or self.alias or self.own_name(device)

    def described(self) -> GPUStatus:
        """Return its status, less what the checks and the kubelet say."""
        gpu, function = self.gpu, self.gpu.function
        return GPUStatus(
            address=function.address,
            vendor=self.vendor.name,
            index=self.index,
            device_id=function.device_hex,
            uuid=gpu.uuid,
            former_uuid=self.former_uuid or "",
            model=gpu.model,
            memory_mib=gpu.memory_mib,
            unified_memory_mib=gpu.unified_memory_mib,
            numa_node=function.numa_node,
            driver=function.driver or "",
            driver_version=gpu.driver_version,
            pci=self.wiring,
            mode=self.mode,
            in_service=self.in_service,
            allocation=self.allocation,
            on_demand=self.on_demand,
            claimed=self.claimed,
            left_alone=self.left_alone,
            layout=gpu.layout,
            width=gpu.width,
            slices=gpu.slices,
            mig=gpu.mig,
            partition=gpu.partition,
            daemon=gpu.daemon,
            recalled=None if capabilities_of(gpu) else self.description,
            naming=self.naming,
            mixed=self.mixed,
            merged=self.merged,
            vgpus=self.vgpus,
            vgpu_types=self.vgpu_types,
            reset_with=gpu.reset_with,
        )


@dataclass(frozen=True)
class NodeState:
    boot_id: str = ""
    cards: tuple[Gpu, ...] = ()
    labels: Mapping[str, str] | None = None  # None until every vendor has been surveyed
    warnings: tuple[str, ...] = ()
    installations: Mapping[str, Installation] = field(default_factory=dict)  # by vendor
    stale: frozenset[str] = frozenset()  # vendors whose survey is behind their hardware
    stopped_services: tuple[str, ...] = ()
    unsure_services: tuple[str, ...] = ()
    unsupported: str = ""  # as in Observation
    # These two depend on what is offered. Each overview comes with a GPU of its vendor.
    annotations: Mapping[str, str] = field(default_factory=dict)
    overviews: tuple[tuple[Gpu, MonitorDevice], ...] = ()

    @property
    def drivers(self) -> tuple[DriverStatus, ...]:
        surveys = {card.vendor.name: card.discovery for card in self.cards}
        return tuple(
            DriverStatus(
                vendor,
                each.mode,
                each.on_host,
                each.ready,
                each.in_the_way,
                each.version,
                each.digest,
                each.awaits,
                needs_reload=surveys.get(vendor, Discovery()).needs_reload,
                cannot_reload=surveys.get(vendor, Discovery()).cannot_reload,
            )
            for vendor, each in self.installations.items()
        )

    @property
    def unsure(self) -> frozenset[str]:
        """Return the stale vendors, less those that are so because a claim has come or gone."""
        carved = (card.vendor.name for card in self.cards if card.on_demand and card.shifted)
        return self.stale.difference(carved)

    def subjects(self) -> Iterator[tuple[Gpu, ProbeTarget]]:
        return ((card, subject) for card in self.cards for subject in card.subjects)

    def serving_for(self, card: Gpu) -> list[Gpu]:
        """Return the managed GPUs that stand on this one's hardware: itself, and its VFs."""
        own = (each for each in self.cards if card.address in (each.address, each.wiring.parent))
        return [each for each in own if each.mode]


def with_labels(picture: NodeState, labels: Mapping[str, str]) -> NodeState:
    valid = {
        key: value for key, value in sorted(labels.items()) if names.is_valid_label(key, value)
    }
    bad = (f"{key}={labels[key]} is not a valid label" for key in sorted(labels.keys() - valid))
    return replace(picture, labels=valid, warnings=tuple(dict.fromkeys((*picture.warnings, *bad))))


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def capabilities_of(gpu: DiscoveredGpu) -> LayoutCapabilities | None:
    if gpu.usable_memory_mib or gpu.mig or gpu.partition:
        return LayoutCapabilities(
            gpu.memory_mib, gpu.width, gpu.mig, gpu.partition, gpu.unified_memory_mib
        )
    return None
