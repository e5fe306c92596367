"""The kubelet's device manager, with its quirks, and with no need for an API server."""

import asyncio
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward_lab.light.plugin import Device, Plugin, PluginError
from gpusteward_lab.light.services import Claimed, Listener, PodResources, Registration

__all__ = ["AdmissionError", "Allocation", "Device", "DeviceManager", "Listing", "PluginError"]

_GRACE_PERIOD = 300  # how long a resource outlasts its plugin
_CHECKPOINT = "kubelet_internal_checkpoint"


class AdmissionError(Exception):
    """A pod cannot have its devices: the kubelet's UnexpectedAdmissionError."""


class Listing(NamedTuple):
    """One message of a plugin's ListAndWatch."""

    resource: str
    devices: dict[str, Device]


@dataclass
class Allocation:
    """The devices of one container, and the plugins' merged answers to Allocate."""

    ids: dict[str, list[str]] = field(default_factory=dict)  # by resource
    answer: ContainerAllocateResponse = field(default_factory=ContainerAllocateResponse)
    init: bool = False


class DeviceManager:
    """Registers device plugins, follows their lists and allocates their devices to pods.

    Pods are named `namespace/name`, or just `name` in the default namespace.
    """

    def __init__(self, plugin_dir: Path, pod_resources_dir: Path, claimed: Claimed = dict) -> None:
        self.devices: dict[str, dict[str, Device]] = {}  # by resource, then by id
        self.history: list[Listing] = []
        self.on_listing: Callable[[Listing], None] = lambda _: None
        # Kubernetes 1.37 keeps every plugin of a resource, and falls back on one that remains.
        self.keeps_endpoints = False
        self._claimed = claimed
        self._plugin_dir = plugin_dir
        self._pod_resources_dir = pod_resources_dir
        self._plugins: dict[str, Plugin] = {}
        self._endpoints: dict[str, dict[str, Plugin]] = {}  # by resource, then by socket
        self._stopped_at: dict[str, float] = {}
        self._pods: dict[str, dict[str, Allocation]] = {}
        self.uids: dict[str, str] = {}  # of the pods that are admitted, by namespace/name
        self._listeners: list[Listener] = []
        self._watches: set[asyncio.Task[None]] = set()
        self._admitting = asyncio.Lock()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self, known: Iterable[str] = ()) -> None:
        """Start serving. Resources seen before, or `known` from an earlier boot, start empty."""
        self.devices = {resource: {} for resource in (*self.devices, *known)}
        self._stopped_at = dict.fromkeys(self.devices, asyncio.get_running_loop().time())
        self._plugin_dir.mkdir(parents=True, exist_ok=True)
        for path in self._plugin_dir.iterdir():
            if path.is_socket():
                path.unlink(missing_ok=True)
        pod_resources = PodResources(self._held, self._allocatable, self._claimed)
        await self._listen(self._pod_resources_dir, pod_resources)
        await self._listen(self._plugin_dir, Registration(self._connect))
        self._changed.set()

    async def stop(self) -> None:
        """Stop serving as a kubelet does: the sockets stay behind, and pods keep their devices."""
        while self._listeners:
            self._listeners.pop().stop()
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)
        self._plugins.clear()
        self._endpoints.clear()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def healthy(self, resource: str) -> list[str]:
        """Return the IDs of a resource's healthy devices."""
        return sorted(
            device_id
            for device_id, device in self.devices.get(resource, {}).items()
            if device.healthy
        )

    def counts(self) -> dict[str, tuple[int, int]]:
        """Return each resource's capacity and allocatable, as they would go to the Node."""
        expired = asyncio.get_running_loop().time() - _GRACE_PERIOD
        return {
            resource: (
                len(devices) if self._stopped_at.get(resource, expired) >= expired else 0,
                len(self.healthy(resource)),
            )
            for resource, devices in self.devices.items()
        }

    async def until(self, condition: Callable[[], object], timeout: float = 10) -> None:
        """Wait for something to be true of the devices. Raises TimeoutError."""
        async with asyncio.timeout(timeout):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def admit(
        self, pod: str, limits: Mapping[str, int], container: str = "main", *, init: bool = False
    ) -> Allocation:
        """Allocate one container's devices. A refusal frees those of the whole pod."""
        async with self._admitting:
            allocations = self._pods.setdefault(_key(pod), {})
            self.uids.setdefault(_key(pod), str(uuid.uuid4()))
            allocation = Allocation(init=init)
            try:
                for resource, count in limits.items():
                    if resource in self.devices and count:
                        allocation.ids[resource] = await self._choose_devices(
                            resource, count, allocations.values()
                        )
                        response = await self._plugin(resource).allocate(allocation.ids[resource])
                        allocation.answer.MergeFrom(response)
            except PluginError as error:
                self.release(pod)
                message = f"Allocate failed due to {error}, which is unexpected"
                raise AdmissionError(message) from error
            allocations[container] = allocation
            if allocation.ids:
                self._write_checkpoint()
            return allocation

    async def pre_start(self, pod: str, container: str = "main") -> None:
        """Call PreStartContainer, as before each start of a container. Raises PluginError."""
        for resource, ids in self._pods[_key(pod)][container].ids.items():
            await self._plugin(resource).pre_start(ids)

    def release(self, pod: str) -> None:
        """Free a pod's devices."""
        self._pods.pop(_key(pod), None)
        self.uids.pop(_key(pod), None)

    def _write_checkpoint(self) -> None:
        """Write the allocations, init containers' too. The end of a pod causes no write."""
        entries = [
            {
                "PodUID": self.uids[pod],
                "ContainerName": container,
                "ResourceName": resource,
                "DeviceIDs": {"-1": ids},
            }
            for pod, allocations in self._pods.items()
            for container, allocation in allocations.items()
            for resource, ids in allocation.ids.items()
        ]
        content = json.dumps({"Data": {"PodDeviceEntries": entries or None}})
        (self._plugin_dir / _CHECKPOINT).write_text(content)

    async def _choose_devices(
        self, resource: str, count: int, siblings: Iterable[Allocation]
    ) -> list[str]:
        """Choose a container's devices: its init containers' first, then the plugin's choice."""
        if not (healthy := self.healthy(resource)):
            raise PluginError(
                f"no healthy devices present; cannot allocate unhealthy devices {resource}"
            )
        # Init containers have ended by the time the next one starts, so theirs are used again.
        reusable: set[str] = set()
        for allocation in siblings:
            ids = allocation.ids.get(resource, ())
            reusable = reusable.union(ids) if allocation.init else reusable.difference(ids)
        kept = sorted(reusable)[:count]
        if (needed := count - len(kept)) == 0:
            return kept
        allocations = [allocation for pod in self._pods.values() for allocation in pod.values()]
        used = {
            device_id
            for allocation in allocations
            for device_id in allocation.ids.get(resource, ())
        }
        free = [device_id for device_id in healthy if device_id not in used]
        if len(free) < needed:
            raise PluginError(
                f"requested number of devices unavailable for {resource}. "
                f"Requested: {needed}, Available: {len(free)}"
            )
        preferred = await self._plugin(resource).prefer(kept + free, kept, count)
        return kept + sorted(free, key=lambda device_id: device_id not in preferred)[:needed]

    def _plugin(self, resource: str) -> Plugin:
        if resource not in self._plugins:
            raise PluginError(f"no plugin is connected for {resource}")
        return self._plugins[resource]

    async def _listen(self, folder: Path, service: Registration | PodResources) -> None:
        listener = Listener(folder / "kubelet.sock", service)
        await listener.start()
        self._listeners.append(listener)

    async def _connect(self, resource: str, endpoint: str) -> None:
        """Connect to a plugin that registers, and start following its lists."""
        endpoints = self._endpoints.setdefault(resource, {})
        if self.keeps_endpoints and endpoint in endpoints:
            raise PluginError(f"device plugin already connected: {endpoint}")
        plugin = Plugin(self._plugin_dir / endpoint)
        try:
            await plugin.connect()
        except BaseException:
            plugin.close()
            raise
        self._plugins[resource] = endpoints[endpoint] = plugin
        self._stopped_at.pop(resource, None)
        self._watches.add(watch := asyncio.create_task(self._watch(resource, endpoint, plugin)))
        watch.add_done_callback(self._watches.discard)
        watch.add_done_callback(lambda _: plugin.close())

    async def _watch(self, resource: str, endpoint: str, plugin: Plugin) -> None:
        """Follow a plugin's lists, and mark its devices unhealthy when the stream ends."""

        def on_list(devices: dict[str, Device]) -> None:
            self.devices[resource] = devices
            self.history.append(Listing(resource, devices))
            self.on_listing(self.history[-1])
            self._changed.set()

        with suppress(PluginError):
            await plugin.watch(on_list)
        remaining = self._endpoints[resource]
        remaining.pop(endpoint, None)
        if self.keeps_endpoints and remaining:
            # The devices stay as they were last listed, even by the plugin that has gone.
            self._plugins[resource] = next(iter(remaining.values()))
        # Older kubelets disconnect by resource name, so an old stream's end cuts off a newer one.
        elif current := self._plugins.pop(resource, None):
            current.close()
            self._stopped_at[resource] = asyncio.get_running_loop().time()
            last = self.devices.get(resource, {})
            self.devices[resource] = {
                device_id: device._replace(healthy=False) for device_id, device in last.items()
            }
            self._changed.set()

    def _allocatable(self) -> dict[str, list[str]]:
        return {resource: self.healthy(resource) for resource in self.devices}

    def _held(self) -> dict[str, dict[str, dict[str, list[str]]]]:
        return {
            pod: {
                container: allocation.ids
                for container, allocation in allocations.items()
                if not allocation.init
            }
            for pod, allocations in self._pods.items()
        }


def _key(pod: str) -> str:
    return pod if "/" in pod else f"default/{pod}"
