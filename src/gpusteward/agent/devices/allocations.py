"""Which pod has which device, through a device plugin or through a claim. No I/O.

An `id` is what the kubelet knows: a device's own id, or a replica's. A claim always has a device
by its own id.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpusteward.agent.devices.replicas import replicas_among
from gpusteward.agent.model import Gpu
from gpusteward.kubelet.types import Holder, KubeletView


@dataclass(frozen=True)
class Allocations:
    """The holders of the node's devices, and the pods that are on their way to them."""

    kubelet: KubeletView = field(default_factory=KubeletView)
    by_claim: Mapping[str, Sequence[Holder]] = field(default_factory=dict)  # by device id
    claims: Mapping[str, str] = field(default_factory=dict)  # each claimed device's claim
    # The resource of each id that Allocate has handed out, and that the kubelet does not show yet.
    recent: Mapping[str, str] = field(default_factory=dict)
    unstarted: frozenset[str] = frozenset()  # ids that no container of their new pod has used
    waiting_since: Mapping[str, float] = field(default_factory=dict)  # ids in PreStartContainer
    refused: frozenset[str] = frozenset()  # ids whose container was refused its latest start

    @cached_property
    def holders(self) -> dict[str, tuple[Holder, ...]]:
        """Return the containers that have each id."""
        holders: dict[str, tuple[Holder, ...]]
        holders = {id: (holder,) for id, holder in self.kubelet.holders.items()}
        for id, claimants in self.by_claim.items():
            holders[id] = (*holders.get(id, ()), *claimants)
        return holders

    @cached_property
    def held(self) -> dict[str, str]:
        """Return the resource of each id that a pod has, or is about to have."""
        return {**self.recent, **{id: holders[0].resource for id, holders in self.holders.items()}}

    @cached_property
    def held_by_plugin(self) -> dict[str, str]:
        """Return the part of `held` that is not from claims."""
        shown = {id: holder.resource for id, holder in self.kubelet.holders.items()}
        return {**self.recent, **shown}

    @cached_property
    def tenants(self) -> set[str]:
        """Return the ids of `held`, less those that are held only with admin access."""
        return self.held.keys() - {
            id for id in self.by_claim if all(holder.admin for holder in self.holders[id])
        }

    def pods_of(self, ids: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({holder.pod for id in ids for holder in self.holders.get(id, ())}))

    def holders_on(self, gpu: Gpu) -> dict[str, list[Holder]]:
        """Return the containers on each of a GPU's devices, whichever replica they have."""
        by_device: dict[str, list[Holder]] = {}
        for replica in replicas_among(gpu, self.holders):
            for device in replica.devices:
                by_device.setdefault(device.id, []).extend(self.holders[replica.id])
        return by_device

    def pods_on(self, gpu: Gpu) -> dict[str, tuple[str, ...]]:
        """Return the pods on each of a GPU's devices."""
        return {
            device: tuple(sorted({holder.pod for holder in holders}))
            for device, holders in self.holders_on(gpu).items()
        }

    def all_pods_on(self, gpu: Gpu) -> list[str]:
        return sorted({pod for pods in self.pods_on(gpu).values() for pod in pods})
