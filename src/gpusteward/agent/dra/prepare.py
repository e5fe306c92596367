"""Answers the kubelet's NodePrepareResources and NodeUnprepareResources calls.

A claim waits here until a pass of the loop has replied to it, and its record is on disk.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.agent.checkpoint import AllocatedDevice, Claim
from gpusteward.agent.devices.allocator import Handover
from gpusteward.agent.dra import claims
from gpusteward.agent.dra.claims import ClaimReply
from gpusteward.agent.dra.decision import DraDecision
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.observed import PendingClaim
from gpusteward.clock import Clock
from gpusteward.kube.api import ApiError
from gpusteward.kubelet.dra import PrepareError
from gpusteward.kubelet.types import ClaimRef, ClaimUse, PreparedDevice

log = logging.getLogger(__name__)


@dataclass
class _Waiting:
    """A pending claim, and the kubelet's calls that wait for it."""

    pending: PendingClaim
    calls: list[asyncio.Future[Sequence[PreparedDevice]]] = field(default_factory=list)
    waits_for: str = "the agent has yet to look at the GPUs"

    def open_calls(self) -> list[asyncio.Future[Sequence[PreparedDevice]]]:
        return [call for call in self.calls if not call.done()]

    def refuse(self, message: str) -> None:
        for call in self.open_calls():
            call.set_exception(PrepareError(message))


class ClaimStore:
    """The claims that are prepared, and those that the kubelet is waiting for."""

    def __init__(
        self, publisher: SlicePublisher, handover: Handover, clock: Clock, wake: Callable[[], None]
    ) -> None:
        # By UID, or by namespace/name if only the kubelet has reported the claim.
        self.prepared: dict[str, Claim] = {}
        self._publisher = publisher
        self._handover = handover
        self._clock = clock
        self._wake = wake
        self._waiting: dict[str, _Waiting] = {}  # by UID, oldest first
        self._numbers = itertools.count()
        self._released: set[str] = set()
        # By UID. A record is no sign of this, since its agent may have died before it cleared.
        self._cleared: set[str] = set()

    @property
    def pending(self) -> list[PendingClaim]:
        return [waiting.pending for waiting in self._waiting.values()]

    def take_released(self) -> frozenset[str]:
        """Return the names of the devices that have been given back since the last call."""
        released, self._released = frozenset(self._released), set()
        return released

    def adopt(self, uses: Sequence[ClaimUse], boot_id: str) -> None:
        """Take the kubelet's word for the claims whose records have been lost."""
        known = {claim.key for claim in self.prepared.values()}
        for use in uses:
            if use.devices and use.claim not in known:
                devices = tuple(AllocatedDevice("", *device) for device in sorted(use.devices))
                self.prepared[use.claim] = Claim(use.claim, devices, boot_id=boot_id)

    async def prepare(self, ref: ClaimRef) -> Sequence[PreparedDevice]:
        """Return a claim's devices once a pass has given them. Raises PrepareError."""
        claim = await self._fetch(ref)
        new = PendingClaim(next(self._numbers), ref.uid, claim, self._clock.monotonic())
        waiting = self._waiting.setdefault(ref.uid, _Waiting(new))
        waiting.pending = waiting.pending._replace(claim=claim)
        call: asyncio.Future[Sequence[PreparedDevice]] = asyncio.get_running_loop().create_future()
        waiting.calls.append(call)
        self._wake()
        try:
            async with asyncio.timeout(claims.PREPARE_TIMEOUT):
                devices = await call
        except TimeoutError:
            raise PrepareError(waiting.waits_for) from None
        finally:
            waiting.calls.remove(call)
        if ref.uid not in self._cleared and (record := self.prepared.get(ref.uid)):
            await self._handover.clear_devices([d.id for d in record.devices if not d.admin])
            self._cleared |= {ref.uid} & self.prepared.keys()
        return devices

    def unprepare(self, ref: ClaimRef) -> None:
        """Forget a claim. This never fails or waits.

        A dead GPU must not keep its pods from ending. And until it has our answer, the kubelet
        takes the claim for prepared, and would start a further pod on it.
        """
        self._forget(ref.uid)
        self._forget(f"{ref.namespace}/{ref.name}")

    def commit(self, seen: Mapping[str, Claim], decision: DraDecision) -> None:
        """Take a pass's records and give its replies. `seen` has the records that it began with.

        A claim that has been given back or asked for anew meanwhile is left to the next pass.
        """
        for id, record in decision.prepared.items():
            if id in seen and self.prepared.get(id) is seen[id]:
                self.prepared[id] = record
        for reply in decision.replies:
            waiting = self._waiting.get(reply.pending.uid)
            if waiting and waiting.pending == reply.pending:
                self._reply(waiting, reply, is_new=reply.record != seen.get(reply.pending.uid))

    async def sweep(self, shown: Collection[str]) -> None:
        """Read again the claims that the kubelet does not show, or that only it has told of."""
        for id, claim in self._known().items():
            if claim.key in shown and claim.pods:
                continue
            namespace, _, name = claim.key.partition("/")
            try:
                stored = await self._publisher.claim(
                    ClaimRef(namespace, name, "" if id == claim.key else id)
                )
            except ApiError:
                return
            if self._known().get(id) != claim:
                continue
            if stored is None or _allocation(stored) != _allocation(claim):
                if claim.key not in shown:
                    self._forget(id)
            elif id in self.prepared:
                admin = {device.name for device in stored.devices if device.admin}
                devices = tuple(replace(d, admin=d.name in admin) for d in claim.devices)
                self.prepared[id] = replace(claim, devices=devices, pods=stored.pods)

    def _reply(self, waiting: _Waiting, reply: ClaimReply, *, is_new: bool) -> None:
        uid, waiting.waits_for = reply.pending.uid, reply.waits_for
        if record := reply.record:
            if is_new:
                log.info("prepared %s: %s", record.key, ", ".join(d.name for d in record.devices))
            self.prepared.pop(record.key, None)
            self.prepared[uid] = record
            self._handover.yield_devices([device.id for device in record.devices])
        if reply.refused:
            waiting.refuse(reply.waits_for)
        elif reply.devices:
            del self._waiting[uid]
            for call in waiting.open_calls():
                call.set_result(reply.devices)

    def _known(self) -> dict[str, Claim]:
        return {pending.uid: pending.claim for pending in self.pending} | self.prepared

    def _forget(self, id: str) -> None:
        self._cleared.discard(id)
        if waiting := self._waiting.pop(id, None):
            waiting.refuse("the claim has been given back")
        if claim := self.prepared.pop(id, None):
            log.info("unprepared %s", claim.key)
            self._released |= {device.name for device in claim.devices if not device.admin}
        self._wake()

    async def _fetch(self, ref: ClaimRef) -> Claim:
        try:
            claim = await self._publisher.claim(ref)
        except ApiError as error:
            if known := self.prepared.get(ref.uid):
                return known
            raise PrepareError(f"the agent cannot read the claim: {error}") from error
        if claim is None:
            raise PrepareError("the claim is gone, or has been given no device of this driver")
        return claim


def _allocation(claim: Claim) -> set[tuple[str, str]]:
    return {(device.pool, device.name) for device in claim.devices}
