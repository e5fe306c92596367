"""Holds a new pod's container back until its devices are proven and searched for leaked processes.

The kubelet calls Allocate once for each container when it admits a pod, and PreStartContainer
before every start of one. Neither call names the pod. So the first PreStartContainer after an
Allocate is a new tenant's, and any later one is a restart, or follows the pod's init container.

An `id` is the kubelet's, which may be a replica's. A `device` is a device's own id. No I/O.
"""

from collections.abc import Collection, Iterable, Set

from gpusteward.agent.checkpoint import HealthRecord, Records, current_record
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.replicas import held_devices
from gpusteward.agent.model import NodeState
from gpusteward.vendors import reasons


def is_fresh(
    record: HealthRecord | None, asked_at: float, interval: float, *, beside_tenants: bool = False
) -> bool:
    """Whether a pod that has waited since `asked_at` may start on this record.

    If the GPU itself is too busy for a kernel, one try for that pod is all that can be done.
    """
    if record is None or not record.verdict.passed:
        return False
    if beside_tenants and record.lacks_only_checks:
        return record.checked_at > asked_at - interval
    longest_age = 0 if record.verdict.deferred else interval
    return not record.shallow and record.checked_at > asked_at - longest_age


def in_use(node: NodeState, held: Collection[str], unstarted: Set[str]) -> set[str]:
    """Return the devices on which a pod has started."""
    return held_devices(node, set(held) - unstarted)


def to_prove(
    node: NodeState, records: Records, allocations: Allocations, interval: float
) -> set[str]:
    """Return the devices that a container waits for, and that may and must have a kernel.

    A waiting pod has yet to take its share of a time-sliced device, so the probe can have that.
    Under MPS, a kernel that faults would end the work of the other tenants.
    """
    if not allocations.waiting_since:
        return set()
    used = in_use(node, allocations.held, allocations.unstarted)
    spared, current = used & _under_mps(node), _current_records(node, records)
    return {
        device
        for id, since in allocations.waiting_since.items()
        if id in allocations.held
        for device in held_devices(node, [id]) - spared
        if not is_fresh(current.get(device), since, interval, beside_tenants=device in used)
    }


class PreStartGate:
    """Follows the kubelet's calls between passes, and says what each container must wait for."""

    def __init__(self, unstarted: Collection[str]) -> None:
        # These three are as in Allocations.
        self.unstarted = set(unstarted)
        self.waiting_since: dict[str, float] = {}  # the first call, which a retry goes on from
        self.refused: set[str] = set()
        self._in_use: set[str] = set()  # devices that a container has been started on
        self._searched: set[str] = set()  # devices that no container has used since their search
        self._records: dict[str, HealthRecord | None] = {}
        self._shared: set[str] = set()
        self._under_mps: set[str] = set()
        self._interval: float | None = None
        self._updated_at = 0.0

    def allocated(self, ids: Collection[str]) -> None:
        self.unstarted.update(ids)
        self._stop_waiting(ids)

    def called(self, ids: Collection[str], now: float) -> None:
        for id in self.unstarted.intersection(ids):
            self.waiting_since.setdefault(id, now)

    def started(self, ids: Collection[str], devices: Collection[str]) -> None:
        self.unstarted.difference_update(ids)
        self._stop_waiting(ids)
        self._in_use.update(devices)
        self._searched.difference_update(devices)

    def to_search(self, node: NodeState, ids: Collection[str]) -> set[str]:
        """Return the devices of these ids that have changed hands without being seen free."""
        return held_devices(node, self.unstarted.intersection(ids)) - self._searched

    def update(
        self,
        node: NodeState,
        records: Records,
        held: Collection[str],
        searched: Collection[str],
        interval: float | None,
        now: float,
    ) -> None:
        """Take what a pass has found. Without an `interval`, no container is held back."""
        self._interval, self._updated_at = interval, now
        self._records = _current_records(node, records)
        shares = (item for gpu in node.gpus for item in gpu.config.shares.items())
        self._shared = {device for device, share in shares if share.replicas > 1}
        self._under_mps, self._in_use = _under_mps(node), in_use(node, held, self.unstarted)
        # Every pass searches the free devices, as far as their nodes are known.
        free = self._records.keys() - held_devices(node, held)
        known = {
            target.key
            for _, target in node.all_targets()
            if target.fingerprint and target.device and target.device.edits.nodes
        }
        self._searched = (self._searched | (known & free.union(searched))) - self._in_use

    def keep_only(self, ids: Collection[str]) -> None:
        """Drop the allocations of devices that no longer exist."""
        self.unstarted.intersection_update(ids)
        self.refused.intersection_update(ids)
        self._stop_waiting([id for id in self.waiting_since if id not in ids])

    def waits_for(self, id: str, devices: Collection[str]) -> str:
        """Say what the container that has this id must wait for. Empty if it can be answered."""
        since = self.waiting_since.get(id)
        if self._interval is None or since is None:
            return ""
        for device in devices:
            record = self._records.get(device)
            if record and not record.verdict.passed:
                # Such a process often ends in a moment, and a refusal would have the pod evicted.
                is_leak = record.verdict.reason == reasons.PROCESSES_LEFT_BEHIND
                return f"{id} cannot be used: {record.verdict.message}" if is_leak else ""
            if record and device not in self._shared and device not in self._searched:
                return f"{id} is being searched for the processes of earlier pods"
            # The other tenant may have ended since the last pass.
            has_other_tenant = device in self._in_use and self._updated_at > since
            if has_other_tenant and device in self._under_mps:
                continue
            if not is_fresh(record, since, self._interval, beside_tenants=has_other_tenant):
                return f"{id} is being checked before its next pod; the kubelet tries again"
        return ""

    def _stop_waiting(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.waiting_since.pop(id, None)


def _current_records(node: NodeState, records: Records) -> dict[str, HealthRecord | None]:
    return {target.key: current_record(target, records) for _, target in node.all_targets()}


def _under_mps(node: NodeState) -> set[str]:
    shares = (item for gpu in node.gpus for item in gpu.config.shares.items())
    return {device for device, share in shares if share.strategy == "mps"}
