"""Holds a new pod's container back until its devices are proven and searched for leftovers. No I/O.

The kubelet calls Allocate once for each container when it admits a pod, and PreStartContainer
before every start of one. Neither call names the pod. So the first PreStartContainer after an
Allocate is a new tenant's, and any later one is a restart, or follows the pod's init container.
"""

import time
from collections.abc import Collection, Mapping

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.devices.replicas import held_devices
from gpusteward.agent.health.probes import is_fresh, proof_of
from gpusteward.agent.model import NodeState
from gpusteward.vendors import reasons


class PreStartGate:
    """An `id` is the kubelet's, which may be a replica's. A `device` is a device's own id."""

    def __init__(self, unstarted: Collection[str]) -> None:
        self.unstarted = set(unstarted)  # ids that were allocated, and that no container has used
        self.refused: set[str] = set()  # ids whose container was refused its latest start
        self._called_at: dict[str, float] = {}  # by id: the first call, which a retry goes on from
        self._in_use: set[str] = set()  # devices that a container has been started on
        self._searched: set[str] = set()  # devices that no container has used since their search
        self._proofs: dict[str, HealthRecord | None] = {}
        self._shared: set[str] = set()
        self._under_mps: set[str] = set()
        self._interval: float | None = None
        self._updated_at = 0.0

    def allocated(self, ids: Collection[str]) -> None:
        self.unstarted.update(ids)
        self._called_at = {id: at for id, at in self._called_at.items() if id not in ids}

    def called(self, ids: Collection[str]) -> None:
        for id in self.unstarted.intersection(ids):
            self._called_at.setdefault(id, time.monotonic())

    def started(self, ids: Collection[str], devices: Collection[str]) -> None:
        self.unstarted.difference_update(ids)
        self._called_at = {id: at for id, at in self._called_at.items() if id not in ids}
        self._in_use.update(devices)
        self._searched.difference_update(devices)

    def to_search(self, picture: NodeState, unstarted: Collection[str]) -> set[str]:
        """Return the devices of these ids that have changed hands without being seen free."""
        return held_devices(picture, self.unstarted.intersection(unstarted)) - self._searched

    def in_use(self, picture: NodeState, held: Collection[str]) -> set[str]:
        """Return the devices on which a pod has started."""
        return held_devices(picture, set(held) - self.unstarted)

    def to_prove(
        self, picture: NodeState, proofs: Mapping[str, HealthRecord], held: Collection[str]
    ) -> set[str]:
        """Return the devices that a container waits for, and that may and must have a kernel.

        A waiting pod has yet to take its share of a time-sliced device, so the probe can have that.
        Under MPS, a kernel that faults would end the work of the other tenants.
        """
        if self._interval is None or not self._called_at:
            return set()
        in_use = self.in_use(picture, held)
        spared = in_use & _under_mps(picture)
        current = {subject.key: proof_of(subject, proofs) for _, subject in picture.subjects()}
        return {
            device
            for id, called_at in self._called_at.items()
            if id in held
            for device in held_devices(picture, [id]) - spared
            if not is_fresh(
                current.get(device), called_at, self._interval, beside_tenants=device in in_use
            )
        }

    def update(
        self,
        picture: NodeState,
        proofs: Mapping[str, HealthRecord],
        held: Collection[str],
        searched: Collection[str],
        interval: float | None,
    ) -> None:
        """Take what a pass has found. Without an `interval`, no container is held back."""
        self._interval, self._updated_at = interval, time.monotonic()
        self._proofs = {subject.key: proof_of(subject, proofs) for _, subject in picture.subjects()}
        self._shared = {
            device
            for card in picture.cards
            for device, share in card.shares.items()
            if share.replicas > 1
        }
        self._under_mps, self._in_use = _under_mps(picture), self.in_use(picture, held)
        # Every pass searches the free devices, as far as their nodes are known.
        free = self._proofs.keys() - held_devices(picture, held)
        known = {
            subject.key
            for _, subject in picture.subjects()
            if subject.fingerprint and subject.device and subject.device.edits.nodes
        }
        self._searched = (self._searched | (known & free.union(searched))) - self._in_use

    def forget_others(self, ids: Collection[str]) -> None:
        """Drop the allocations of devices that no longer exist."""
        self.unstarted.intersection_update(ids)
        self.refused.intersection_update(ids)
        self._called_at = {id: at for id, at in self._called_at.items() if id in ids}

    def waits_for(self, id: str, devices: Collection[str]) -> str:
        """Say what the container that has this id must wait for. Empty if it can be answered."""
        called_at = self._called_at.get(id)
        if self._interval is None or called_at is None:
            return ""
        for device in devices:
            proof = self._proofs.get(device)
            if proof and not proof.verdict.passed:
                # Such a process often ends in a moment, and a refusal would have the pod evicted.
                is_leftover = proof.verdict.reason == reasons.PROCESSES_LEFT_BEHIND
                return f"{id} cannot be used: {proof.verdict.message}" if is_leftover else ""
            if proof and device not in self._shared and device not in self._searched:
                return f"{id} is being searched for the processes of earlier pods"
            # The other tenant may have ended since the last pass.
            has_other_tenant = device in self._in_use and self._updated_at > called_at
            if has_other_tenant and device in self._under_mps:
                continue
            if not is_fresh(proof, called_at, self._interval, beside_tenants=has_other_tenant):
                return f"{id} is being checked before its next pod; the kubelet tries again"
        return ""


def _under_mps(picture: NodeState) -> set[str]:
    shares = (item for card in picture.cards for item in card.shares.items())
    return {device for device, share in shares if share.strategy == "mps"}
