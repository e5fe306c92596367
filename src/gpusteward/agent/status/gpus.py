"""What a pass has found and done, and each GPU's status by that. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.devices.allocatable import PluginDevice, objection
from gpusteward.agent.devices.injection import InjectionChoice
from gpusteward.agent.devices.replicas import device_holders, held_replicas, open_devices
from gpusteward.agent.dra.stock import Stock
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.plan.allocation import Unmet
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.turn import Wait
from gpusteward.api.change import Step
from gpusteward.api.health import Repairs
from gpusteward.api.meta import clip
from gpusteward.api.node import (
    DeviceStatus,
    DraSupport,
    GPUStatus,
    NodeSpec,
    Verdict,
)
from gpusteward.kubelet.plugin_manager import ListStatus
from gpusteward.vendors.types import Device


@dataclass(frozen=True)
class Facts:
    picture: NodeState
    proofs: Mapping[str, HealthRecord]
    offers: Mapping[str, PluginDevice]
    pods: Mapping[str, str] = field(default_factory=dict)  # by the id that each holds
    deliveries: Sequence[ListStatus] = ()
    choice: InjectionChoice | None = None
    warnings: Sequence[str] = ()
    plan: Plan = field(default_factory=lambda: Plan({}))
    wait: Wait | None = None  # what the plan waits for
    failure: str = ""  # why one of its steps does not work
    next_try: str = ""
    repairs: Mapping[str, Repairs] = field(default_factory=dict)  # by address
    spec: NodeSpec = field(default_factory=NodeSpec)
    stock: Stock = field(default_factory=Stock)
    dra: DraSupport | None = None
    # Why each GPU, by its address, is left to its vendor's DRA driver, and the steps that wait.
    rival_gpus: Mapping[str, str] = field(default_factory=dict)
    postponed_steps: Sequence[Step] = ()
    # Of the ids in `pods`: those held with admin access, and those whose container waits.
    admin_ids: Collection[str] = ()
    waiting_ids: Collection[str] = ()

    @property
    def delivered(self) -> bool:
        """Whether the kubelet and the API server have all that is offered, and no more."""
        lists = all(each.confirmed or each.rival for each in self.deliveries)
        return lists and self.stock.confirmed

    @property
    def unmet(self) -> Unmet | None:
        return next((each.unmet for each in self.plan.targets.values() if each.unmet), None)


def is_as_asked(facts: Facts, gpu: GPUStatus) -> bool:
    """A GPU that is to have no devices has nothing to prove."""
    target = facts.plan.targets.get(gpu.address)
    blameless = gpu.verdict is not None and gpu.verdict.result != "Fault"
    return gpu.usable or bool(target and target.empty and blameless and not gpu.devices)


def gpu_statuses(facts: Facts) -> tuple[GPUStatus, ...]:
    return tuple(_gpu_status(card, facts) for card in facts.picture.cards)


def _gpu_status(card: Gpu, facts: Facts) -> GPUStatus:
    holders = _holders(card, facts.pods)
    devices = tuple(
        _device_status(
            card, each.device, facts, holders.get(each.key, ()), objection(each, facts.proofs)
        )
        for each in card.subjects
        if each.device
    )
    pods = {pod for each in devices for pod in each.holders}
    tenants = holders
    if facts.admin_ids:
        own = {id: pod for id, pod in facts.pods.items() if id not in facts.admin_ids}
        tenants = _holders(card, own)
    taken = {each.id for each in devices if each.id in tenants}
    views = {view.device.id for own, view in facts.picture.overviews if own.vendor is card.vendor}
    return replace(
        card.described(),
        verdict=_verdict(card, facts.proofs, held=bool(taken - open_devices(card, facts.pods))),
        repairs=facts.repairs.get(card.address),
        devices=devices,
        holders=tuple(sorted(pods)),
        monitors=tuple(sorted({facts.pods[id] for id in views & facts.pods.keys()})),
    )


def _holders(card: Gpu, pods: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """GPUs that share an IOMMU group all show the one device that they are offered as."""
    return {id: (pod,) for id, pod in pods.items()} | device_holders(card, pods)


def _device_status(
    card: Gpu, device: Device, facts: Facts, holders: tuple[str, ...], why: str
) -> DeviceStatus:
    offer, guest = facts.offers.get(device.id), device.vfio
    resource = offer.resource if offer else card.resource(device)
    claim = facts.stock.claimed.get(device.id, "")
    status = DeviceStatus(device.id, resource, not why, holders=holders, claim=claim)
    if guest:
        return replace(status, selector=guest.selector, mediated=guest.mediated)
    replicas = held_replicas(card, device, facts.pods)
    return replace(status, names=device.names, share=card.share(device), held_replicas=replicas)


def _verdict(card: Gpu, proofs: Mapping[str, HealthRecord], *, held: bool) -> Verdict | None:
    """A partitioned GPU shows its worst device."""
    subjects = [each for each in card.subjects if each.overall] or card.subjects
    found = {each.key: proof for each in subjects if (proof := proof_of(each, proofs))}
    if not found or len(found) < len(subjects):
        return None
    order = ("Fault", "CouldNotCheck", "Pass")
    key, proof = min(found.items(), key=lambda item: order.index(item[1].verdict.result))
    verdict = proof.verdict
    one_of_many = any(each.verdict != verdict for each in found.values()) and not verdict.passed
    put_off = held and verdict.passed and card.deepest == "compute"
    return Verdict(
        result=verdict.result,
        depth=verdict.depth,
        reason=verdict.reason,
        message=clip(f"partition {key}: {verdict.message}" if one_of_many else verdict.message),
        deferred=("compute",) if put_off else verdict.deferred,
        fingerprint=proof.fingerprint,
        since=proof.since,
    )
