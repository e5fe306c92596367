"""Decides which of the kubelet's claims can be prepared, and what each other waits for. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward.agent.checkpoint import AllocatedDevice, Claim, Records, current_record
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.cdi import claim_device
from gpusteward.agent.devices.prestart import is_fresh
from gpusteward.agent.dra.devices import AllocatableDevice, device_name, fit, name_prefix
from gpusteward.agent.dra.metadata import metadata_device
from gpusteward.agent.health.escalation import STUCK
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import Observed, PendingClaim
from gpusteward.agent.state import ClaimProgress
from gpusteward.kubelet.types import ClaimUse, Holder, KubeletView, PreparedDevice
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult

# The kubelet gives up after 45 seconds, and may then take a minute to try again.
PREPARE_TIMEOUT = 40.0
# A device that cannot be checked for so long, as under a driver that does not come, is given up.
GIVE_UP_AFTER = 300.0


class ClaimReply(NamedTuple):
    """The answer to a pending claim. With neither `devices` nor `refused`, the claim waits."""

    pending: PendingClaim
    waits_for: str = ""
    refused: bool = False  # the kubelet is told now, and tries again
    hopeless: bool = False  # waiting will not help, so its pods are better off elsewhere
    record: Claim | None = None  # once it has been given its devices
    devices: Sequence[PreparedDevice] = ()


class _Obstacle(NamedTuple):
    message: str
    lasting: bool = False  # waiting will not help
    failing: bool = False  # a check has failed, and nothing is being done about it
    stuck: bool = False  # it is the device's own failure, and not a driver that is starting


@dataclass(frozen=True)
class ClaimableNode:
    """What one pass knows of the devices that claims can have."""

    node: NodeState
    records: Records
    devices: Mapping[str, AllocatableDevice]  # by name
    changing: Collection[str]  # the addresses of GPUs that steps are planned for
    is_current: bool  # as in Observed

    def with_ids(self, claim: Claim) -> Claim:
        """Return the claim with the id of each of its devices that exists."""
        devices = (
            replace(given, id=entry.device.id)
            if (entry := self.devices.get(given.name)) and entry.device
            else given
            for given in claim.devices
        )
        return replace(claim, devices=tuple(devices))

    def verdicts(self, name: str) -> list[CheckResult | None]:
        """Return what is known of a device. One that has gone has the verdicts of its GPU."""
        if device := self.devices.get(name):
            return [device.verdict, device.gpu_verdict]
        targets = gpu.probe_targets if (gpu := self.gpu_of(name)) else ()
        records = (current_record(target, self.records) for target in targets)
        return [record.verdict if record else None for record in records]

    def gpu_of(self, name: str) -> Gpu | None:
        return next((gpu for gpu in self.node.gpus if name.startswith(name_prefix(gpu))), None)

    def is_settled(self, gpu: Gpu | None) -> bool:
        """Whether no step is about to change a GPU. A missing VF may be about to be made."""
        return self.is_current and not (gpu.address in self.changing if gpu else self.changing)


class ClaimsDecision(NamedTuple):
    """What one pass makes of the claims."""

    replies: Sequence[ClaimReply]
    prepared: dict[str, Claim]  # as in Checkpoint.claims
    progress: ClaimProgress
    claimed: Set[str]  # the names of the devices that any claim is to have
    to_prove: Set[str]  # the ids of the devices that a claim needs a full probe of


def in_boot(prepared: Mapping[str, Claim], boot_id: str) -> list[Claim]:
    """Return the claims of this boot. After a reboot, the kubelet has each prepared again."""
    return [claim for claim in prepared.values() if claim.boot_id == boot_id]


def allocations_of(
    kubelet: KubeletView, prepared: Mapping[str, Claim], node: NodeState
) -> Allocations:
    """Return who has the node's devices: by the kubelet's word, and by the prepared claims."""
    claims = in_boot(prepared, node.boot_id)
    devices = [(gpu, device) for gpu in node.gpus for device in gpu.devices] if claims else []
    by_name = {device_name(gpu, device): device.id for gpu, device in devices if device.edits.nodes}
    remembered = {device.id for _, device in devices if not device.edits.nodes}
    holders: dict[str, list[Holder]] = {}
    claimed: dict[str, str] = {}
    for claim in claims:
        for given in claim.devices:
            if id := by_name.get(given.name) or (given.id if given.id in remembered else ""):
                claimed.setdefault(id, claim.key)
                for holder in _holders(claim, kubelet.uses):
                    holders.setdefault(id, []).append(holder._replace(admin=given.admin))
    return Allocations(kubelet, holders, claimed)


def decide(
    claimable: ClaimableNode, observed: Observed, progress: ClaimProgress, interval: float | None
) -> ClaimsDecision:
    """Reply to every pending claim. `interval` is how old a new claim's verdicts may be."""
    dra, now, boot_id = observed.dra, observed.now.monotonic, claimable.node.boot_id
    records = {uid: claimable.with_ids(claim) for uid, claim in dra.prepared.items()}
    prepared = in_boot(records, boot_id)
    keys = {claim.key for claim in prepared}
    released = _still_to_remove(claimable, progress.released | dra.released, prepared)
    obstacles = {
        pending.uid: _obstacle(
            claimable, pending.claim, released, prepared=pending.claim.key in keys
        )
        for pending in dra.pending
    }
    hopeless = {p.uid for p in dra.pending if _is_hopeless(obstacles[p.uid], now - p.since)}
    hopeful = [pending.claim for pending in dra.pending if pending.uid not in hopeless]
    claimed, awaited = _allot(prepared, hopeful, claimable.devices)

    replies, free_since, to_prove = [], {}, set[str]()
    for pending in dra.pending:
        claim, obstacle = claimable.with_ids(pending.claim), obstacles[pending.uid]
        waits_for = (
            obstacle.message
            if obstacle
            else observed.cdi_obstacle or observed.write_errors.cdi_specs
        )
        if other := awaited.get(claim.key):
            waits_for = f"ResourceClaim {other} has yet to give its devices back"
        if not waits_for and claim.key not in keys and interval is not None:
            since = free_since[pending.number] = progress.free_since.get(pending.number, now)
            stale = _lacking_fresh_verdicts(claimable, claim, since, interval)
            to_prove.update(device.id for device in stale)
            waits_for = f"{stale[0].name} is being checked before its next pod" if stale else ""
        if waits_for:
            gives_up = pending.uid in hopeless
            replies.append(ClaimReply(pending, waits_for, refused=gives_up, hopeless=gives_up))
            continue
        records.pop(claim.key, None)  # one that only the kubelet had told of
        records[pending.uid] = replace(claim, boot_id=boot_id)
        replies.append(_admit(pending, records[pending.uid], claimable, observed))
    progress = ClaimProgress(released, free_since)
    return ClaimsDecision(replies, records, progress, claimed.keys() - released, to_prove)


def _admit(
    pending: PendingClaim, record: Claim, claimable: ClaimableNode, observed: Observed
) -> ClaimReply:
    """Give a claim its devices. The kubelet is told only once all that it needs is on disk."""
    entries = [(given, claimable.devices[given.name]) for given in record.devices]
    for_vm = any(entry.is_for_vm for _, entry in entries)
    if error := (observed.write_errors.claim_metadata if for_vm else "") or observed.save_error:
        return ClaimReply(pending, error, record=record)
    devices = []
    for given, entry in entries:
        # The device comes first, since a pod's status names it by its first CDI device.
        metadata = [metadata_device(record, given.request)] if entry.is_for_vm else []
        devices.append(
            PreparedDevice(given.request, given.pool, given.name, (claim_device(entry), *metadata))
        )
    return ClaimReply(pending, record=record, devices=devices)


def _holders(claim: Claim, uses: Sequence[ClaimUse]) -> list[Holder]:
    """Return a claim's containers. The kubelet leaves out init containers, and ended pods."""
    resource = f"resourceclaim/{claim.key.partition('/')[2]}"
    shown = [Holder(resource, use.pod, use.container) for use in uses if use.claim == claim.key]
    return shown or [Holder(resource, pod) for pod in claim.pods.values()]


def _still_to_remove(
    claimable: ClaimableNode, released: Set[str], prepared: Sequence[Claim]
) -> frozenset[str]:
    """Return the released partitions that may still exist. The next claim gets a new one."""
    existing = {
        name
        for name, device in claimable.devices.items()
        if device.placement and (device.device or not claimable.is_current)
    }
    # A claim from an earlier boot may be given back when its place has a new tenant.
    in_use = {given.name for claim in prepared for given in claim.devices if not given.admin}
    return frozenset((existing & released) - in_use)


def _lacking_fresh_verdicts(
    claimable: ClaimableNode, claim: Claim, since: float, interval: float
) -> list[AllocatedDevice]:
    records = {t.key: current_record(t, claimable.records) for _, t in claimable.node.all_targets()}
    exclusive = (given for given in claim.devices if not given.admin)
    return [given for given in exclusive if not is_fresh(records.get(given.id), since, interval)]


def _allot(
    prepared: Sequence[Claim], waiting: Sequence[Claim], devices: Mapping[str, AllocatableDevice]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the claim that has each name, and for each claim that must wait, the one it awaits.

    The scheduler gives a device away as soon as its pod is deleted, which may be long before
    the kubelet has stopped it.
    """
    taken = {d.name: claim.key for claim in prepared for d in claim.devices if not d.admin}
    awaited: dict[str, str] = {}
    for claim in waiting:
        wanted = [devices[d.name] for d in claim.devices if d.name in devices and not d.admin]
        others = {name: key for name, key in taken.items() if key != claim.key and name in devices}
        if other := next(_conflicting_claims(wanted, others, devices), None):
            awaited[claim.key] = other
        elif not any(device.withdrawn for device in wanted):
            taken |= {device.name: claim.key for device in wanted}
    return taken, awaited


def _conflicting_claims(
    wanted: Sequence[AllocatableDevice],
    others: Mapping[str, str],
    devices: Mapping[str, AllocatableDevice],
) -> Iterator[str]:
    """Yield the claims that have one of the wanted devices, or a partition that overlaps one."""
    yield from (others[device.name] for device in wanted if device.name in others)
    for gpu in {device.pool: device.gpu for device in wanted if device.placement}.values():
        on_gpu = [d for d in (*wanted, *(devices[name] for name in others)) if d.gpu is gpu]
        if not fit(gpu, (device.placement for device in on_gpu if device.placement)):
            yield from (others[device.name] for device in on_gpu if device.name in others)


def _is_hopeless(obstacle: _Obstacle | None, waited: float) -> bool:
    if obstacle is None:
        return False
    limit = min(GIVE_UP_AFTER, PREPARE_TIMEOUT) if obstacle.stuck else GIVE_UP_AFTER
    return obstacle.lasting or (obstacle.failing and waited > limit)


def _obstacle(
    claimable: ClaimableNode, claim: Claim, released: Set[str], *, prepared: bool
) -> _Obstacle | None:
    """Return the worst of what keeps a claim from its devices."""
    obstacles = (_device_obstacle(claimable, d, released, prepared=prepared) for d in claim.devices)
    return max(filter(None, obstacles), key=lambda obstacle: obstacle[1:], default=None)


def _device_obstacle(
    claimable: ClaimableNode, given: AllocatedDevice, released: Set[str], *, prepared: bool
) -> _Obstacle | None:
    name, device = given.name, claimable.devices.get(given.name)
    if device is None or device.pool != given.pool:
        return _not_offered(claimable, name)
    for verdict in (device.verdict, device.gpu_verdict):
        if verdict and not verdict.passed:
            settled = claimable.is_settled(device.gpu)
            message = f"{name} cannot be used: {verdict.message}"
            lasting = settled and _is_final(verdict)
            return _Obstacle(message, lasting, failing=settled, stuck=verdict.reason in STUCK)
    if device.withdrawn and not prepared:
        return _Obstacle(f"{name} cannot be used yet: {device.withdrawn}")
    if device.placement and given.admin and not device.device:
        return _Obstacle(
            f"{name} does not exist, and admin access makes no partition", lasting=True
        )
    if device.placement and (name in released or not (device.device and claimable.is_current)):
        return _Obstacle(f"{name} is being made")
    return None if device.usable else _Obstacle(f"{name} is not proven yet")


def _not_offered(claimable: ClaimableNode, name: str) -> _Obstacle:
    gpu = claimable.gpu_of(name)
    records = [current_record(t, claimable.records) for t in (gpu.probe_targets if gpu else ())]
    failed = [record.verdict for record in records if record and not record.verdict.passed]
    settled = claimable.is_settled(gpu) and all(records)
    why = f": {failed[0].message}" if failed else ""
    lasting = settled and all(map(_is_final, failed))
    return _Obstacle(f"the node does not offer {name} through DRA{why}", lasting, settled)


def _is_final(verdict: CheckResult) -> bool:
    return verdict.result == "Fault" or verdict.reason in (reasons.DRAINED, reasons.VACANT)
