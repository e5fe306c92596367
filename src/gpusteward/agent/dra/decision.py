"""The DRA part of a pass: the ResourceSlices, the claims, and their partitions. No I/O."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from gpusteward.agent.checkpoint import Claim, DisruptionState, Records
from gpusteward.agent.dra import claims, slices
from gpusteward.agent.dra.claims import ClaimableNode, ClaimReply
from gpusteward.agent.dra.devices import DRAINING, AllocatableDevice, allocatable_devices
from gpusteward.agent.dra.partitions import partition_steps, unclaimed
from gpusteward.agent.dra.slices import Pool
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import DraObserved, Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.state import ClaimProgress, Reason
from gpusteward.api.conditions import HELD, KUBELET_UNREACHABLE
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import NodeSpec
from gpusteward.api.steps import Step
from gpusteward.kubelet.types import DeviceHealth


@dataclass(frozen=True)
class DraDecision:
    """What the node does through DRA. The defaults are those of a node that does not use it."""

    prepared: dict[str, Claim]  # as in Checkpoint.claims
    progress: ClaimProgress
    devices: Mapping[str, AllocatableDevice] = field(default_factory=dict)  # by name
    serves_claims: bool = False  # the plugin is open, and its claims' files are kept
    pools: Mapping[str, Pool] | None = None  # to publish. None: the slices stay as they are.
    replies: Sequence[ClaimReply] = ()
    health: Sequence[DeviceHealth] = ()  # of the devices that claims have
    steps: Sequence[Step] = ()  # they make and remove partitions
    to_prove: Set[str] = frozenset()  # the ids of the devices that a claim waits for a probe of
    listed: int = 0  # how many devices the slices are to have
    confirmed: bool = True  # the API server has exactly those
    serving: bool = False  # the scheduler can hand out a device that is proven now
    wait: Reason | None = None

    @property
    def orphans(self) -> dict[str, str]:
        """Return a sentence about each pod that cannot start, by its UID."""
        return {
            uid: f"pod {pod} cannot start: {reply.waits_for}"
            for reply in self.replies
            if reply.hopeless
            for uid, pod in sorted(reply.pending.claim.pods.items())
        }


def decide(
    node: NodeState,
    records: Records,
    plan: Plan,
    spec: NodeSpec,
    observed: Observed,
    disruption: DisruptionState,
    progress: ClaimProgress,
) -> DraDecision:
    """Return the slices to publish, the replies to the kubelet, and the partitions to change."""
    dra, kubelet = observed.dra, observed.allocations.kubelet
    unused = DraDecision(dict(dra.prepared), ClaimProgress(progress.released | dra.released))
    if spec.observe_only:
        why = "no claim is prepared, as the policy has observeOnly"
        return replace(
            unused,
            pools={} if dra.active and dra.slices_synced else None,
            replies=[ClaimReply(pending, why, refused=True) for pending in dra.pending],
            confirmed=not dra.shown,
        )
    devices = allocatable_devices(
        observed.node_name, node, records, disruption, kubelet, observed.vendor_dra
    )
    if dra.support is None or not dra.active:
        return replace(unused, devices=devices)
    if not dra.adopted:
        wait = Reason(KUBELET_UNREACHABLE, f"waiting for the kubelet: {kubelet.error}")
        return replace(unused, devices=devices, confirmed=False, wait=wait)

    claimable = ClaimableNode(node, records, devices, plan.touched, observed.is_current)
    interval = parse_duration(spec.probe_interval) if spec.between_tenants else None
    decided = claims.decide(claimable, observed, progress, interval)
    cdi_obstacle = observed.cdi_obstacle or observed.write_errors.cdi_specs
    listed = [
        device
        for device in devices.values()
        if device.listed and not (cdi_obstacle or dra.support.obstacle)
        if not (device.placement and dra.support.on_demand_obstacle)
    ]
    pools, confirmed = None, dra.confirmed
    # A restart must not empty the slices, and no pod may be sent to a plugin that is not there.
    if node.labels is not None and dra.slices_synced:
        pools = slices.pools(
            (d for d in listed if dra.registered or d.name in dra.shown), node.gpus
        )
        confirmed = confirmed and dra.published == (pools, observed.uid)
    accounted = {*decided.claimed, *decided.progress.released}
    return DraDecision(
        decided.prepared,
        decided.progress,
        devices,
        serves_claims=True,
        pools=pools,
        replies=decided.replies,
        health=_claimed_health(claims.in_boot(decided.prepared, node.boot_id), claimable),
        steps=() if kubelet.error else tuple(partition_steps(devices.values(), decided.claimed)),
        to_prove=decided.to_prove,
        listed=len(listed),
        confirmed=not dra.shown if dra.support.obstacle else confirmed,
        serving=dra.registered and any(device.name in dra.shown for device in listed),
        wait=_wait(dra, devices, accounted, cdi_obstacle, confirmed=confirmed),
    )


def _wait(
    dra: DraObserved,
    devices: Mapping[str, AllocatableDevice],
    accounted: Collection[str],
    cdi_obstacle: str,
    *,
    confirmed: bool,
) -> Reason | None:
    """Say what keeps the node's DRA devices from being on offer as they should be."""
    if not (devices or dra.shown):
        return None
    if cdi_obstacle:
        return Reason("Publishing", f"waiting for CDI to work: {cdi_obstacle}")
    if not dra.registered:
        why = dra.registration_error and f" ({dra.registration_error}; check hostPaths.kubeletRoot)"
        return Reason("Registering", f"waiting for the kubelet to register the DRA plugin{why}")
    if not confirmed:
        why = dra.publish_error and f": {dra.publish_error}"
        return Reason("Publishing", f"waiting for the API server to take ResourceSlices{why}")
    for device in devices.values():
        if device.withdrawn not in ("", DRAINING):
            message = f"waiting for {device.name} to be free for claims: {device.withdrawn}"
            return Reason(HELD, message)
    # A partition that a claim has just given back is routine, and leaves the node settled.
    if name := next(unclaimed(devices.values(), accounted), None):
        return Reason("Proving", f"waiting for {name}, which no claim has, to be removed")
    return None


def _claimed_health(prepared: Iterable[Claim], claimable: ClaimableNode) -> list[DeviceHealth]:
    """Return the health of the claimed devices, as their pods' status is to show it."""
    devices = {(device.pool, device.name) for claim in prepared for device in claim.devices}
    return [_health(pool, name, claimable) for pool, name in sorted(devices)]


def _health(pool: str, name: str, claimable: ClaimableNode) -> DeviceHealth:
    """Return a device's health. Only a fault makes it unhealthy, and not a drain for a change."""
    failures = [verdict for verdict in claimable.verdicts(name) if verdict and not verdict.passed]
    if fault := next((verdict for verdict in failures if verdict.result == "Fault"), None):
        return DeviceHealth(pool, name, False, fault.message)
    if failures:
        return DeviceHealth(pool, name, None, failures[0].message)
    if name in claimable.devices and claimable.devices[name].usable:
        return DeviceHealth(pool, name, True)
    return DeviceHealth(pool, name, None, "it is not proven yet")
