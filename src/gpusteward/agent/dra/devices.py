"""The devices as claims know them. No I/O.

An allocation outlasts a reboot, and a device id may not. So a name tells a place: the GPU's
address, and where on it a partition lies. It changes whenever what is there does.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from gpusteward.agent.checkpoint import Course, HealthRecord
from gpusteward.agent.devices.replicas import Slot, device_holders, slots_among
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.agent.plan.postpone import Rivals
from gpusteward.api.layout import DRA, Slice
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.types import Device, Placement

DRAINING = "it is being emptied for a change"


@dataclass(frozen=True)
class AllocatableDevice:
    """One entry of a ResourceSlice."""

    pool: str
    name: str
    card: Gpu
    device: Device | None  # None for a shape that has not been made
    verdict: CheckResult | None  # the device's own; None while it is not proven
    shape: Placement | None = None  # only if it is made on demand
    gpu_finding: CheckResult | None = None  # and then this is what it is listed on
    withheld: str = ""  # why no further claim may have it

    @property
    def usable(self) -> bool:
        return bool(self.verdict and self.verdict.passed)

    @property
    def listed(self) -> bool:
        """A GPU's shapes go together: the scheduler counts only what listed devices take."""
        verdict = self.gpu_finding if self.shape else self.verdict
        return bool(verdict and verdict.passed and not self.withheld)


def allocatable_devices(
    node: str,
    picture: NodeState,
    proofs: Mapping[str, HealthRecord],
    course: Course,
    plugins: KubeletView,
    rivals: Rivals,
) -> dict[str, AllocatableDevice]:
    """Return them by name. `plugins` has what device plugins list and have handed out."""
    wares: dict[str, AllocatableDevice] = {}
    for card in picture.cards:
        if card.allocation == DRA and card.subjects:
            rival = rivals.get(card.vendor.name, "")
            for ware in _wares_of(node, card, proofs, course, plugins, rival):
                twin = wares.get(ware.name)  # the GPUs of one IOMMU group are one device
                wares[ware.name] = (
                    replace(twin, withheld=twin.withheld or ware.withheld) if twin else ware
                )
    return wares


def _wares_of(
    node: str,
    card: Gpu,
    proofs: Mapping[str, HealthRecord],
    course: Course,
    plugins: KubeletView,
    rival: str,
) -> Iterator[AllocatableDevice]:
    on_a_list = bool(slots_among(card, plugins.listed))
    holders = device_holders(card, plugins.pods)

    def verdict(subject: ProbeTarget | None) -> CheckResult | None:
        proof = subject and proof_of(subject, proofs)
        return proof.verdict if proof else None

    def withheld(*devices: Device) -> str:
        if rival:
            return rival
        kept = devices and Slot("", devices).is_kept(course.keeps)
        if card.address in course.withheld and not kept:
            return DRAINING
        if on_a_list:
            return "a device plugin offers it"
        pods = (pod for each in devices for pod in holders.get(each.id, ()))
        return next((f"pod {pod} has it from a device plugin" for pod in pods), "")

    subjects = {name_of(card, each.device): each for each in card.subjects if _is_there(each)}
    if not card.on_demand:
        for name, each in subjects.items():
            assert each.device
            why = withheld(each.device)
            yield AllocatableDevice(node, name, card, each.device, verdict(each), withheld=why)
    elif card.subjects[0].overall:
        pool, why = f"{node}/{label(card.address)}", withheld(*card.gpu.devices)
        for shape in card.gpu.placements:
            made = subjects.get(name := _place_name(card, shape.partition))
            device, overall = made.device if made else None, verdict(card.subjects[0])
            yield AllocatableDevice(pool, name, card, device, verdict(made), shape, overall, why)


def _is_there(subject: ProbeTarget) -> bool:
    """A device that is only remembered has no nodes, and no known place."""
    return bool(subject.device and subject.device.edits.nodes)


def name_of(card: Gpu, device: Device | None) -> str:
    assert device
    if (guest := device.vfio) and guest.vgpu_type:
        own = guest.address[:8] if guest.mediated else guest.address[-4:]
        return f"{prefix(card)}-{label(guest.vgpu_type)[:20]}-{label(own)}"
    if guest:
        return f"{card.vendor.name}-{label(guest.address)}-vfio"
    if place := place_of(card, device):
        alike = [each for each in card.gpu.slices if each.start == place.start]
        return _place_name(card, place) + (f"-{n}" if (n := alike.index(place)) else "")
    return prefix(card)


def place_of(card: Gpu, device: Device) -> Slice | None:
    """Return None for a device that is all of a GPU, and is not a partition by name either."""
    divided = len(card.gpu.slices) > 1 or card.gpu.placements
    return next((each for each in card.gpu.slices if divided and each.device == device.id), None)


def _place_name(card: Gpu, place: Slice) -> str:
    return f"{prefix(card)}-{label(place.profile)}-{place.start}"


def prefix(card: Gpu) -> str:
    """The names of all of a GPU's devices begin with this."""
    return f"{card.vendor.name}-{label(card.address)}"


def label(text: str) -> str:
    """Spell it for a DNS label. 1g.10gb+me and 1g.10gb-me are different profiles."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower().replace("+", "-with-")).strip("-")


def fit(card: Gpu, shapes: Iterable[Placement]) -> bool:
    needs = sum((Counter(each.counters) for each in shapes), Counter[str]())
    return needs <= Counter(card.gpu.shared_counters)
