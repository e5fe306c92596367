"""Which claims have which devices, and whether another can be prepared. No I/O."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward.agent.checkpoint import AllocatedDevice, Claim, HealthRecord
from gpusteward.agent.devices.replicas import replica_id
from gpusteward.agent.dra.devices import AllocatableDevice, fit, name_of, prefix
from gpusteward.agent.health.escalation import STUCK
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.api.profile import MAX_REPLICAS
from gpusteward.kubelet.podresources import ClaimUse, Holder, KubeletView
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.types import Device


class Obstacle(NamedTuple):
    message: str
    lasting: bool = False  # waiting will not help
    failing: bool = False  # a check has failed, and nothing is being done about it
    checked: bool = False  # it is the device's own trouble, and not a driver that is starting


def shown_claims(uses: Sequence[ClaimUse], boot_id: str) -> list[Claim]:
    """Return as much as the kubelet knows of the claims that it has had prepared."""
    shown = {use.claim: sorted(use.devices) for use in uses if use.devices}
    return [
        Claim(key, tuple(AllocatedDevice("", *each) for each in devices), boot_id=boot_id)
        for key, devices in shown.items()
    ]


def holdings(
    claims: Sequence[Claim], kubelet: KubeletView, picture: NodeState
) -> tuple[dict[str, Holder], dict[str, str]]:
    """Return the holders as if a device plugin had served them, and each device's claim.

    The rest of the agent knows one holder for each id, so further ones hold replicas.
    """
    holders: dict[str, Holder] = {}
    claimed: dict[str, str] = {}
    for claim, pick, card, device in _claimed(claims, picture):
        claimed.setdefault(device.id, claim.key)
        ids = (replica_id(card, device.id, place) for place in range(1, MAX_REPLICAS))
        free = (
            id
            for id in itertools.chain([device.id], ids)
            if id not in holders and id not in kubelet.holders
        )
        for holder, id in zip(_holders(claim, kubelet.uses), free, strict=False):
            holders[id] = holder._replace(admin=pick.admin)
    return holders, claimed


def _claimed(
    claims: Sequence[Claim], picture: NodeState
) -> Iterator[tuple[Claim, AllocatedDevice, Gpu, Device]]:
    devices = [(card, each) for card in picture.cards for each in card.gpu.devices if claims]
    by_name = {name_of(card, each): (card, each) for card, each in devices if each.edits.nodes}
    remembered = {each.id: (card, each) for card, each in devices if not each.edits.nodes}
    for claim in claims:
        for pick in claim.picks:
            if found := by_name.get(pick.name) or remembered.get(pick.id):
                yield claim, pick, *found


def _holders(claim: Claim, uses: Sequence[ClaimUse]) -> list[Holder]:
    """The kubelet leaves out init containers, and pods that have ended."""
    resource = f"resourceclaim/{claim.key.partition('/')[2]}"
    shown = [Holder(resource, use.pod, use.container) for use in uses if use.claim == claim.key]
    return shown or [Holder(resource, pod) for pod in claim.pods.values()]


def allot(
    prepared: Sequence[Claim], waiting: Sequence[Claim], wares: Mapping[str, AllocatableDevice]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the claim that has each name, and for each claim that must wait, the one it awaits.

    The scheduler gives a device away as soon as its pod is deleted, which may be long before
    the kubelet has stopped it.
    """
    taken = {pick.name: each.key for each in prepared for pick in each.picks if not pick.admin}
    awaited: dict[str, str] = {}
    for claim in waiting:
        own = [wares[each.name] for each in claim.picks if each.name in wares and not each.admin]
        others = {name: key for name, key in taken.items() if key != claim.key and name in wares}
        if rival := next(_rivals(own, others, wares), None):
            awaited[claim.key] = rival
        elif not any(each.withheld for each in own):
            taken |= {each.name: claim.key for each in own}
    return taken, awaited


def _rivals(
    own: Sequence[AllocatableDevice],
    others: Mapping[str, str],
    wares: Mapping[str, AllocatableDevice],
) -> Iterator[str]:
    yield from (others[each.name] for each in own if each.name in others)
    for card in {each.pool: each.card for each in own if each.shape}.values():
        here = [each for each in (*own, *map(wares.get, others)) if each and each.card is card]
        if not fit(card, (each.shape for each in here if each.shape)):
            yield from (others[each.name] for each in here if each.name in others)


@dataclass(frozen=True)
class Shop:
    """What one pass knows of the devices."""

    picture: NodeState
    proofs: Mapping[str, HealthRecord]
    wares: Mapping[str, AllocatableDevice]
    changing: Collection[str]  # the addresses of GPUs that steps are planned for
    current: bool  # no write or survey can have outdated the picture
    spent: Collection[str] = ()  # the names of partitions that a claim has given back
    interval: float | None = None  # how old a new claim's proof may be. None: any age.

    def obstacle(self, claim: Claim, *, prepared: bool) -> Obstacle | None:
        found = [self._obstacle(pick, prepared=prepared) for pick in claim.picks]
        return max(filter(None, found), key=lambda each: each[1:], default=None)

    def with_ids(self, claim: Claim) -> Claim:
        wares = (self.wares.get(each.name) for each in claim.picks)
        picks = (
            replace(pick, id=ware.device.id) if ware and ware.device else pick
            for pick, ware in zip(claim.picks, wares, strict=True)
        )
        return replace(claim, picks=tuple(picks))

    def _obstacle(self, pick: AllocatedDevice, *, prepared: bool) -> Obstacle | None:
        ware, name = self.wares.get(pick.name), pick.name
        if ware is None or ware.pool != pick.pool:
            return self._missing(name)
        for verdict in (ware.verdict, ware.gpu_finding):
            if verdict and not verdict.passed:
                settled, message = self._is_settled(ware.card), verdict.message
                lasting = settled and _is_final(verdict)
                return Obstacle(
                    f"{name} cannot be used: {message}", lasting, settled, verdict.reason in STUCK
                )
        if ware.withheld and not prepared:
            return Obstacle(f"{name} cannot be used yet: {ware.withheld}")
        if ware.shape and pick.admin and not ware.device:
            return Obstacle(f"{name} does not exist, and admin access makes no partition", True)
        if ware.shape and (name in self.spent or not (ware.device and self.current)):
            return Obstacle(f"{name} is being made")
        return None if ware.usable else Obstacle(f"{name} is not proven yet")

    def _missing(self, name: str) -> Obstacle:
        card = next((each for each in self.picture.cards if name.startswith(prefix(each))), None)
        proofs = [proof_of(each, self.proofs) for each in (card.subjects if card else ())]
        failed = [each.verdict for each in proofs if each and not each.verdict.passed]
        settled = self._is_settled(card) and all(proofs)
        lasting = settled and all(map(_is_final, failed))
        why = f": {failed[0].message}" if failed else ""
        return Obstacle(f"the node does not offer {name} through DRA{why}", lasting, settled)

    def _is_settled(self, card: Gpu | None) -> bool:
        """A virtual function that is missing may be about to be made."""
        return self.current and not (card.address in self.changing if card else self.changing)


def _is_final(verdict: CheckResult) -> bool:
    return verdict.result == "Fault" or verdict.reason in (reasons.DRAINED, reasons.VACANT)
