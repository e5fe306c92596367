"""Where the kubelet's claims wait. Each is answered by a pass of the loop, once it is on disk."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.agent.checkpoint import AllocatedDevice, Claim, HealthRecord
from gpusteward.agent.devices.cdi import claim_device
from gpusteward.agent.dra.claims import Shop, allot, shown_claims
from gpusteward.agent.dra.devices import AllocatableDevice
from gpusteward.agent.dra.metadata import is_for_vm, metadata_device
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.health.probes import is_fresh, proof_of
from gpusteward.agent.model import NodeState
from gpusteward.kube.api import ApiError
from gpusteward.kubelet.dra import ClaimRef, Prepared, PrepareError
from gpusteward.kubelet.podresources import ClaimUse

log = logging.getLogger(__name__)

# The kubelet gives up after 45 seconds, and may then take a minute to try again.
PREPARE_TIMEOUT = 40.0
# A device that cannot be checked for so long, as under a driver that does not come, is given up.
GIVE_UP_AFTER = 300.0


@dataclass
class _Request:
    """A claim that is not answered yet. It outlasts a call, as a proof may take several."""

    claim: Claim
    since: float = field(default_factory=time.monotonic)
    calls: list[asyncio.Future[Sequence[Prepared]]] = field(default_factory=list)
    waits_for: str = "the agent has yet to look at the GPUs"
    hopeless: bool = False
    ready: Sequence[Prepared] = ()
    free_since: float | None = None  # when it first lacked nothing but fresh proofs
    unproven: Collection[str] = ()  # the ids of the devices that lack one

    def refuse(self, message: str) -> None:
        for call in self.calls:
            if not call.done():
                call.set_exception(PrepareError(message))


class ClaimDesk:
    def __init__(
        self,
        cluster: SlicePublisher,
        on_prepare: Callable[[Sequence[str]], None],
        wake: Callable[[], None],
        clear: Callable[[Sequence[str]], Awaitable[None]],
    ) -> None:
        # By UID, or by name if only the kubelet has told of it.
        self.records: dict[str, Claim] = {}
        self.spent: set[str] = set()  # names that were given back, and are yet to be removed
        self._cluster = cluster
        self._on_prepare = on_prepare
        self._wake = wake
        self._clear = clear
        # By UID. A record is no sign of this, since its agent may have died before it cleared.
        self._cleared: set[str] = set()
        self._requests: dict[str, _Request] = {}  # by UID, oldest first
        self._unsearched: set[str] = set()  # names that were given back since the pass began
        self._interval = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self.spent)

    @property
    def has_claims(self) -> bool:
        """Whether the kubelet has a claim to give back."""
        return bool(self._requests or self.records)

    @property
    def orphans(self) -> dict[str, str]:
        """Return a sentence about each pod that cannot start, by its UID."""
        return {
            uid: f"pod {pod} cannot start: {each.waits_for}"
            for each in self._requests.values()
            if each.hopeless
            for uid, pod in sorted(each.claim.pods.items())
        }

    def prepared(self, boot_id: str) -> list[Claim]:
        """After a reboot, the kubelet has each claim prepared again."""
        return [each for each in self.records.values() if each.boot_id == boot_id]

    def begin_pass(self) -> None:
        """This pass sees the devices that were given back as free, and so searches them."""
        self._unsearched.clear()

    def to_prove(self, picture: NodeState, proofs: Mapping[str, HealthRecord]) -> set[str]:
        """Return the ids of the devices that a claim needs a full probe of."""
        return {
            subject.key
            for request in self._requests.values()
            if request.free_since is not None
            for _, subject in picture.subjects()
            if subject.key in request.unproven
            if not is_fresh(proof_of(subject, proofs), request.free_since, self._interval)
        }

    def adopt(self, uses: Sequence[ClaimUse], boot_id: str) -> None:
        """Take the kubelet's word for the claims whose records have been lost."""
        known = {each.key for each in self.records.values()}
        self.records |= {e.key: e for e in shown_claims(uses, boot_id) if e.key not in known}

    async def prepare(self, ref: ClaimRef) -> Sequence[Prepared]:
        claim = await self._fetch(ref)
        request = self._requests.setdefault(ref.uid, _Request(claim))
        request.claim, request.ready = claim, ()
        call: asyncio.Future[Sequence[Prepared]] = asyncio.get_running_loop().create_future()
        request.calls.append(call)
        self._wake()
        try:
            async with asyncio.timeout(PREPARE_TIMEOUT):
                prepared = await call
        except TimeoutError:
            raise PrepareError(request.waits_for) from None
        finally:
            request.calls.remove(call)
        if ref.uid not in self._cleared and (record := self.records.get(ref.uid)):
            await self._clear([pick.id for pick in record.picks if not pick.admin])
            self._cleared |= {ref.uid} & self.records.keys()
        return prepared

    def unprepare(self, ref: ClaimRef) -> None:
        """It never fails or waits.

        A dead GPU must not keep its pods from ending. And until it has our answer, the kubelet
        takes the claim for prepared, and would start a further pod on it.
        """
        self._forget(ref.uid)
        self._forget(f"{ref.namespace}/{ref.name}")

    async def sweep(self, shown: Collection[str]) -> None:
        """Read again the claims that the kubelet does not show, or that only it has told of."""
        for id, claim in self._known().items():
            if claim.key in shown and claim.pods:
                continue
            namespace, _, name = claim.key.partition("/")
            uid = "" if id == claim.key else id
            try:
                found = await self._cluster.claim(ClaimRef(namespace, name, uid))
            except ApiError:
                return
            if self._known().get(id) != claim:
                continue
            if found is None or _places(found) != _places(claim):
                if claim.key not in shown:
                    self._forget(id)
            elif id in self.records:
                admin = {each.name for each in found.picks if each.admin}
                picks = tuple(replace(each, admin=each.name in admin) for each in claim.picks)
                self.records[id] = replace(claim, picks=picks, pods=found.pods)

    def _known(self) -> dict[str, Claim]:
        return {uid: each.claim for uid, each in self._requests.items()} | self.records

    def consider(self, shop: Shop, obstacle: str) -> set[str]:
        """Record the claims that can be answered. Return the names that any claim is to have."""
        made = {name for name, each in shop.wares.items() if each.device or not shop.current}
        self.spent &= {name for name in made if shop.wares[name].shape}
        self.records = {id: shop.with_ids(each) for id, each in self.records.items()}
        prepared, requests = self.prepared(shop.picture.boot_id), self._requests
        # A claim from an earlier boot may be given back when its place has a new tenant.
        self.spent -= {pick.name for each in prepared for pick in each.picks if not pick.admin}
        keys, waits = {each.key for each in prepared}, {}
        for uid, request in requests.items():
            found = waits[uid] = shop.obstacle(request.claim, prepared=request.claim.key in keys)
            hope = min(GIVE_UP_AFTER, PREPARE_TIMEOUT) if found and found.checked else GIVE_UP_AFTER
            overdue = time.monotonic() - request.since > hope
            request.hopeless = bool(found and (found.lasting or (found.failing and overdue)))
        hopeful = [each.claim for each in requests.values() if not each.hopeless]
        taken, awaited = allot(prepared, hopeful, shop.wares)
        for uid, request in requests.items():
            found, rival = waits[uid], awaited.get(request.claim.key)
            turn = rival and f"ResourceClaim {rival} has yet to give its devices back"
            request.waits_for = turn or (found.message if found else obstacle)
            if request.waits_for or request.claim.key in keys:
                request.free_since, request.unproven = None, ()
            else:
                request.waits_for = self._between_tenants(request, shop)
            request.ready = () if request.waits_for else self._admit(uid, request.claim, shop)
            if request.hopeless:
                request.refuse(request.waits_for)
        return taken.keys() - self.spent

    def _between_tenants(self, request: _Request, shop: Shop) -> str:
        """Say what a new claim waits for, although its devices are free and have passed."""
        if shop.interval is None:
            request.free_since, request.unproven = None, ()
            return ""
        own = [pick for pick in shop.with_ids(request.claim).picks if not pick.admin]
        if name := next((pick.name for pick in own if pick.name in self._unsearched), ""):
            return f"{name} is being searched for the processes of earlier pods"
        if request.free_since is None:
            request.free_since = time.monotonic()
        self._interval = shop.interval
        proofs = {each.key: proof_of(each, shop.proofs) for _, each in shop.picture.subjects()}
        stale = {
            pick.id: pick.name
            for pick in own
            if not is_fresh(proofs.get(pick.id), request.free_since, shop.interval)
        }
        if stale.keys() - request.unproven:
            self._wake()  # for a pass that starts their probes
        request.unproven = set(stale)
        return next((f"{name} is being checked before its next pod" for name in stale.values()), "")

    def refuse_all(self, why: str) -> None:
        for request in self._requests.values():
            request.ready, request.waits_for, request.hopeless = (), why, False
            request.free_since = None
            request.refuse(why)

    def hold_back_vms(self, wares: Mapping[str, AllocatableDevice], why: str) -> None:
        """Answer no claim for a VM's device in this pass."""
        for request in self._requests.values():
            if request.ready and any(is_for_vm(wares[pick.name]) for pick in request.claim.picks):
                request.ready, request.waits_for = (), why

    def answer(self, unsaved: str) -> None:
        """`unsaved` says why the records are not on disk."""
        for uid, request in list(self._requests.items()):
            if request.ready and unsaved:
                request.waits_for = unsaved
            elif request.ready:
                del self._requests[uid]
                for call in request.calls:
                    if not call.done():
                        call.set_result(request.ready)

    def _admit(self, uid: str, claim: Claim, shop: Shop) -> list[Prepared]:
        record = replace(shop.with_ids(claim), boot_id=shop.picture.boot_id)
        if self.records.get(uid) != record:
            log.info("prepared %s: %s", record.key, ", ".join(each.name for each in record.picks))
        self.records.pop(record.key, None)
        self.records[uid] = record
        self._on_prepare([each.id for each in record.picks])
        return [_prepared(record, pick, shop.wares[pick.name]) for pick in record.picks]

    def _forget(self, id: str) -> None:
        self._cleared.discard(id)
        if request := self._requests.pop(id, None):
            request.refuse("the claim has been given back")
        if claim := self.records.pop(id, None):
            log.info("unprepared %s", claim.key)
            self.spent |= {each.name for each in claim.picks if not each.admin}
            self._unsearched |= {each.name for each in claim.picks}
        self._wake()

    async def _fetch(self, ref: ClaimRef) -> Claim:
        try:
            claim = await self._cluster.claim(ref)
        except ApiError as error:
            if known := self.records.get(ref.uid):
                return known
            raise PrepareError(f"the agent cannot read the claim: {error}") from error
        if claim is None:
            raise PrepareError("the claim is gone, or has been given no device of this driver")
        return claim


def _prepared(claim: Claim, pick: AllocatedDevice, ware: AllocatableDevice) -> Prepared:
    """The device comes first, since a pod's status names it by its first CDI device."""
    metadata = [metadata_device(claim, pick.request)] if is_for_vm(ware) else []
    return Prepared(pick.request, pick.pool, pick.name, (claim_device(ware), *metadata))


def _places(claim: Claim) -> set[tuple[str, str]]:
    return {(each.pool, each.name) for each in claim.picks}
