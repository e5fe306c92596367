"""Answers the kubelet's Allocate, PreStartContainer and GetPreferredAllocation calls.

They arrive between passes, and at any `await` within one. Each is answered from the devices that
the last pass has published.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from gpusteward.agent.devices import topology
from gpusteward.agent.devices.allocatable import PluginDecision, PluginDevice
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.injection import Injector
from gpusteward.agent.devices.prestart import PreStartGate
from gpusteward.agent.devices.replicas import replicas_among
from gpusteward.api.layouts import AllocationPolicy
from gpusteward.clock import Clock
from gpusteward.kubelet.types import AllocateResponse

# How long the kubelet may take to show a new allocation in its pod resources.
_ALLOCATION_LAG = 5.0
# The kubelet gives up after 30 seconds. After any error it leaves the container waiting, whatever
# the pod's restart policy, and calls again about ten seconds later.
PRE_START_TIMEOUT = 25.0


class Handover(Protocol):
    """What the agent does as devices pass to a pod, through the device plugin or a claim."""

    def yield_devices(self, ids: Sequence[str]) -> None:
        """Stop probing these devices. It starts no pass, as the kubelet's next call would wait."""

    async def clear_devices(self, ids: Sequence[str]) -> None:
        """Clear what earlier tenants have left on these devices."""


class Allocator:
    """Serves every resource's device plugin."""

    def __init__(
        self,
        injector: Injector,
        unstarted: Collection[str],
        handover: Handover,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        self.gate = PreStartGate(unstarted)
        self._injector = injector
        self._handover = handover
        self._clock = clock
        self._wake = wake
        self._decision = PluginDecision()
        self._devices: Mapping[str, PluginDevice] = {}
        self._withdrawn: Collection[str] = ()  # by a decision that is yet to be published
        self._packing: Mapping[str, AllocationPolicy] = {}  # by vendor
        self._allocated: dict[str, tuple[str, float]] = {}  # each id's resource, and when
        self._shown: Collection[str] = ()
        self._published = asyncio.Event()

    def withdraw(self, decision: PluginDecision) -> None:
        """Refuse at once what a decision takes away. What it adds waits for `publish`."""
        self._withdrawn = {
            id
            for id, old in self._devices.items()
            if not (
                (new := decision.devices.get(id)) and new.healthy and new.resource == old.resource
            )
        }

    def publish(self, decision: PluginDecision, packing: Mapping[str, AllocationPolicy]) -> None:
        """Answer from a decision's devices. Their CDI specs and links must be on disk by now."""
        self._decision, self._devices, self._packing = decision, decision.devices, packing
        self._withdrawn = ()
        self._published.set()
        self._published.clear()

    def note_shown(self, ids: Collection[str], asked_at: float) -> None:
        """Note what the kubelet shows as held. From then on, its own word on those counts."""
        self._shown = ids
        self._allocated = {
            id: (resource, at)
            for id, (resource, at) in self._allocated.items()
            if id not in ids or at > asked_at
        }

    def recent(self) -> dict[str, str]:
        """Return the resource of each id that was handed out a moment ago."""
        since = self._clock.monotonic() - _ALLOCATION_LAG
        return {id: resource for id, (resource, at) in self._allocated.items() if at > since}

    def with_latest_calls(self, allocations: Allocations) -> Allocations:
        """Add what the kubelet's calls have shown up to this very moment."""
        return replace(
            allocations,
            recent=self.recent(),
            unstarted=frozenset(self.gate.unstarted),
            waiting_since=dict(self.gate.waiting_since),
            refused=frozenset(self.gate.refused),
        )

    def objection(self, resource: str, ids: Sequence[str], *, held: bool) -> str:
        """Say why a pod may not be given these devices now or, if `held`, use them."""
        for id in ids:
            device = self._devices.get(id)
            if device is None or device.resource != resource:
                return f"{id} is not a {resource} of this node"
            if device.objection:
                return f"{id} cannot be used: {device.objection}"
            if device.vendor_dra and (not held or id in self.gate.unstarted):
                return f"{id} cannot be used: {device.vendor_dra}"
            if (device.withdrawn or id in self._withdrawn) and not held:
                return f"{id} is being emptied for a change"
        return "" if held else _too_many(resource, [self._devices[id] for id in ids])

    def allocate(self, ids: Sequence[str]) -> AllocateResponse:
        """Hand these ids out, and return the response for their container."""
        chosen = [self._devices[id] for id in ids]
        resource = chosen[0].resource
        self._allocated |= dict.fromkeys(ids, (resource, self._clock.monotonic()))
        # Replicas of one device give it once.
        devices = {device.id: (entry.gpu, device) for entry in chosen for device in entry.devices}
        self.gate.allocated(ids)
        self._handover.yield_devices(() if chosen[0].monitor else list(devices))
        if for_vm := [device for _, device in devices.values() if device.vfio]:
            return self._injector.vm_response(resource, for_vm)
        decision = self._decision
        return self._injector.response(list(devices.values()), decision.injection, decision.linked)

    async def pre_start(self, resource: str, ids: Sequence[str]) -> str:
        """Say why a container may not start. A new pod's first waits for its devices' probes.

        A probe that takes longer than the kubelet waits goes on, for the next call.
        """
        self.gate.called(ids, self._clock.monotonic())
        if self._awaited(resource, ids):
            self._wake()
        try:
            async with asyncio.timeout(PRE_START_TIMEOUT):
                while awaited := self._awaited(resource, ids):
                    await self._published.wait()
        except TimeoutError:
            return awaited
        if objection := self.objection(resource, ids, held=True):
            self.gate.refused.update(ids)
            return objection
        self.gate.refused.difference_update(ids)
        if new := self.gate.unstarted.intersection(ids):
            devices = [device for id in new for device in self._device_ids(id)]
            self._handover.yield_devices(devices)
            await self._handover.clear_devices(devices)
            self.gate.started(new, devices)
            # What only an init container has shows no sooner than its pod's sandbox.
            unseen = new.difference(self._shown)
            self._allocated |= dict.fromkeys(unseen, (resource, self._clock.monotonic()))
            self._wake()
        return ""

    def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Choose `size` of the available ids, with the `required` ids among them."""
        # The kubelet's list may be a moment behind, so a device in it can be gone or withdrawn.
        asked = dict.fromkeys(id for id in (*required, *available) if id not in self._withdrawn)
        usable = {
            id: device for id in asked if (device := self._devices.get(id)) and device.healthy
        }
        if size > 1:
            usable = _combinable(usable, required, size)
        if all(device.share.replicas == 1 for device in usable.values()):
            gpus = {id: device.gpu for id, device in self._devices.items() if id in usable}
            return topology.prefer(gpus, required, size)
        shared = {
            id: topology.SharedDevice(
                device.gpu.address, device.devices[0].id, device.share.replicas
            )
            for id, device in usable.items()
        }
        packing = self._packing.get(next(iter(usable.values())).gpu.vendor.name, "auto")
        if any(device.share.distinct for device in usable.values()):
            packing = "auto"
        elif size > 1 and any(device.share.strategy == "mps" for device in usable.values()):
            packing = "packed"
        return topology.prefer_replicas(shared, required, size, packing)

    def shares_devices(self, resource: str, ids: Collection[str]) -> bool:
        """Whether any of another plugin's ids means a device that is offered as this resource."""
        entries = [entry for entry in self._devices.values() if entry.resource == resource]
        offered = {device.id for entry in entries if not entry.monitor for device in entry.devices}
        gpus = {entry.gpu.address: entry.gpu for entry in entries}
        replicas = (replica for gpu in gpus.values() for replica in replicas_among(gpu, ids))
        return any(device.id in offered for replica in replicas for device in replica.devices)

    def _awaited(self, resource: str, ids: Sequence[str]) -> str:
        """Say what a container waits for. One that is to be refused waits for nothing."""
        entries = map(self._devices.get, ids)
        if any(not entry or entry.resource != resource or entry.vendor_dra for entry in entries):
            return ""
        return next(filter(None, (self.gate.waits_for(id, self._device_ids(id)) for id in ids)), "")

    def _device_ids(self, id: str) -> list[str]:
        entry = self._devices[id]
        return [] if entry.monitor else [device.id for device in entry.devices]


def _combinable(
    usable: dict[str, PluginDevice], required: Sequence[str], size: int
) -> dict[str, PluginDevice]:
    """Keep to the devices that one container may have several of, if there are enough."""
    several = {id: d for id, d in usable.items() if id in required or not d.share.one_only}
    without_mps = {
        id: d for id, d in several.items() if id in required or d.share.strategy != "mps"
    }
    return next((devices for devices in (without_mps, several) if len(devices) >= size), usable)


def _too_many(resource: str, chosen: Sequence[PluginDevice]) -> str:
    """Say why one container may not have all these shared devices. Empty if it may."""
    if len(chosen) > 1 and any(entry.share.one_only for entry in chosen):
        return f"{resource} is shared, and a container may ask for only 1, not {len(chosen)}"
    several_gpus = len({entry.gpu.address for entry in chosen}) > 1
    if several_gpus and any(entry.share.strategy == "mps" for entry in chosen):
        return f"{resource} is shared by mps, and a container can reach only one GPU's daemon"
    distinct = [entry.devices[0].id for entry in chosen if entry.share.distinct]
    if len(set(distinct)) < len(distinct):
        return f"the node has no {len(chosen)} replicas of {resource} free on different devices"
    return ""
