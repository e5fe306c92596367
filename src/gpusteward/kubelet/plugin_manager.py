"""Keeps the kubelet in step with the device lists, and stands back for another device plugin.

The kubelet lets the last plugin to register win, and drops that one when an earlier one hangs up.
So beside another plugin we neither register nor disconnect: we only fall silent. A plugin that has
our devices under another resource's name displaces nobody, so there we withdraw them.

From 1.37 the kubelet falls back on us when the other plugin goes, but keeps that plugin's list. So
the list cannot tell whether the other plugin is still there. Only its socket can.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpusteward.clock import Clock
from gpusteward.kubelet import rpc
from gpusteward.kubelet.device_plugin import KUBELET_SOCKET, SOCKET_PREFIX, Allocator, DevicePlugin
from gpusteward.kubelet.types import KubeletView, ListedDevice, ListStatus
from gpusteward.vendors.names import is_gpu_resource

log = logging.getLogger(__name__)

# A kubelet that stays on one outdated list for this long has lost track of us.
_REREGISTER_AFTER = 10.0
# A plugin registers within this time of making its socket.
_REGISTRATION_LAG = 10.0


@dataclass(frozen=True)
class _Lag:
    """The kubelet shows another list than the one that it was last sent."""

    shown: frozenset[str]  # the healthy ids
    since: float  # when it was first seen to show these
    checked_at: float  # the last pass that saw them; the next one asks the kubelet after that


class DevicePluginManager:
    """Runs one device plugin for each resource."""

    def __init__(
        self,
        folder: Path,
        allocator: Allocator,
        vendor_sockets: Mapping[str, str],
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        """`vendor_sockets` has the socket of the vendors' own plugin for each resource."""
        self._folder = folder
        self._allocator = allocator
        self._vendor_sockets = vendor_sockets
        self._clock = clock
        self._wake = wake
        self._plugins: dict[str, DevicePlugin] = {}
        self._wanted: Collection[str] = ()  # the resources of the last `publish`
        self._stands_back = False  # from another plugin, with devices of our own to offer
        # The rest is by resource.
        self._lags: dict[str, _Lag | None] = {}  # once registered; None while it shows our list
        self._errors: dict[str, str] = {}  # of the last attempt to register
        self._confirmed_at: dict[str, float] = {}  # on the clock of file times
        # While the kubelet shows another plugin's list, the sockets that cannot be that plugin's.
        self._unrelated: dict[str, set[str]] = {}

    def statuses(self, kubelet: KubeletView) -> dict[str, ListStatus]:
        """Say how far each list that was last published has come."""
        return {
            resource: self._status(plugin, kubelet)
            for resource, plugin in self._plugins.items()
            if resource in self._wanted or plugin.connected
        }

    async def publish(
        self, lists: Mapping[str, tuple[ListedDevice, ...]], kubelet: KubeletView
    ) -> None:
        """Send these lists, and an empty one for every other resource. Register where needed."""
        others = await self._send(lists, kubelet)
        self._stands_back = any(lists.get(resource) for resource in others)

    async def withdraw(self, kubelet: KubeletView) -> bool:
        """Empty every list, and hang up once the kubelet has that. Return True while under way.

        Hanging up cuts off any plugin that has registered since we did, so it cannot be put off.
        """
        served = [status for status in self.statuses(kubelet).values() if not status.other_plugin]
        await self._send({}, kubelet)
        if self._stands_back or not served:
            return False
        if all(status.confirmed and not status.devices for status in served):
            await self.close()
        return True

    async def close(self) -> None:
        for plugin in self._plugins.values():
            await plugin.close()

    def _status(self, plugin: DevicePlugin, kubelet: KubeletView) -> ListStatus:
        resource, devices = plugin.resource, plugin.devices
        other = self._other_plugin(plugin, kubelet) or self._other_plugin_by_alias(
            resource, kubelet
        )
        if other:
            return ListStatus(resource, devices, other_plugin=other)
        if kubelet.error or not (plugin.connected and resource in self._lags):
            return ListStatus(
                resource, devices, error=kubelet.error or self._errors.get(resource, "")
            )
        shown = kubelet.allocatable.get(resource, frozenset())
        revision = plugin.revision if shown == _healthy(devices) else ""
        return ListStatus(resource, devices, revision, shown)

    async def _send(
        self, lists: Mapping[str, tuple[ListedDevice, ...]], kubelet: KubeletView
    ) -> set[str]:
        """Send the lists and register where needed. Return the resources of other plugins."""
        self._wanted, others = set(lists), set()
        for resource in lists.keys() - self._plugins.keys():
            self._plugins[resource] = DevicePlugin(
                resource, self._folder, self._allocator, self._wake
            )
        for resource, plugin in self._plugins.items():  # no waiting: withdrawals must not queue
            if self._other_plugin(plugin, kubelet):
                others.add(resource)
            elif self._other_plugin_by_alias(resource, kubelet):
                others.add(resource)
                plugin.publish(())
            else:
                plugin.publish(lists.get(resource, ()))
        for resource, plugin in sorted(self._plugins.items()):
            if resource in others:
                self._lags.pop(resource, None)
            elif (resource in lists or plugin.connected) and not kubelet.error:
                await self._keep_registered(plugin, kubelet.allocatable.get(resource, frozenset()))
        return others

    async def _keep_registered(self, plugin: DevicePlugin, shown: frozenset[str]) -> None:
        """Register a plugin that is not connected, or whose list the kubelet no longer follows."""
        resource, now = plugin.resource, self._clock.monotonic()
        if plugin.connected and resource in self._lags:
            if shown == _healthy(plugin.devices):
                self._lags[resource], self._confirmed_at[resource] = None, self._clock.wall()
                plugin.asked_for_foreign_ids = False
                return
            # Registering anew hangs up, and the kubelet fails every pod until it has a list again.
            # So neither a list that keeps changing nor a slow pass may count against it.
            lag = self._lags[resource]
            lag = lag if lag and lag.shown == shown else _Lag(shown, now, now)
            self._lags[resource] = _Lag(shown, lag.since, now)
            if lag.checked_at - lag.since < _REREGISTER_AFTER:
                return
        try:
            await rpc.call(plugin.register())
        except rpc.RpcError as error:
            self._errors[resource] = f"cannot register at {self._folder / KUBELET_SOCKET}: {error}"
            return
        log.info("registered %s", resource)
        self._lags[resource], self._errors[resource] = _Lag(shown, now, now), ""

    def _other_plugin(self, plugin: DevicePlugin, kubelet: KubeletView) -> str:
        """Name the socket of another plugin for the same resource.

        A socket does not tell what it serves, so this goes by its name or by the kubelet's list.
        """
        resource = plugin.resource
        known = self._vendor_sockets.get(resource)
        if known and rpc.is_listening(self._folder / known):
            return known
        if plugin.asked_for_foreign_ids or not self._foreign_ids(resource, kubelet):
            self._unrelated.pop(resource, None)
            return ""
        sockets = self._other_sockets()
        if resource not in self._unrelated:
            self._unrelated[resource] = _unrelated(sockets, self._confirmed_at.get(resource, 0.0))
        return _join_sockets(sockets.keys() - self._unrelated[resource])

    def _other_plugin_by_alias(self, resource: str, kubelet: KubeletView) -> str:
        """Name the socket of a plugin that offers this resource's devices as another resource."""
        others = filter(is_gpu_resource, kubelet.allocatable.keys() - {resource})
        foreign_ids = {id for other in others for id in self._foreign_ids(other, kubelet)}
        shared = foreign_ids and self._allocator.shares_devices(resource, foreign_ids)
        return _join_sockets(self._other_sockets()) if shared else ""

    def _foreign_ids(self, resource: str, kubelet: KubeletView) -> frozenset[str]:
        """Return the ids that the kubelet shows for a resource, but our plugin never listed."""
        shown, plugin = kubelet.allocatable.get(resource, frozenset()), self._plugins.get(resource)
        return shown - plugin.ever_listed if plugin and plugin.connected else shown

    def _other_sockets(self) -> dict[str, float]:
        """Return when each listening socket of another plugin was made, by its name."""
        sockets = {}
        for path in self._folder.glob("*"):
            is_other = path.name != KUBELET_SOCKET and not path.name.startswith(SOCKET_PREFIX)
            if is_other and rpc.is_listening(path):
                with contextlib.suppress(FileNotFoundError):
                    sockets[path.name] = path.stat().st_mtime
        return sockets


def _healthy(devices: Iterable[ListedDevice]) -> set[str]:
    return {device.id for device in devices if device.healthy}


def _unrelated(sockets: Mapping[str, float], confirmed_at: float) -> set[str]:
    """Return the sockets that were there long before the other plugin came, such as KubeVirt's.

    If all were, one of them has sent its list again, and it could be any.
    """
    older = {name for name, made in sockets.items() if made < confirmed_at - _REGISTRATION_LAG}
    return older if len(older) < len(sockets) else set()


def _join_sockets(sockets: Collection[str]) -> str:
    return " or ".join(sorted(sockets))
