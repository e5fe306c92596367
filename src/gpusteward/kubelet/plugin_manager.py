"""Keeps the kubelet in step with the device lists, and stands back for another plugin.

The kubelet lets the last plugin to register win, and drops that one when an earlier one hangs
up. So beside a rival we neither register nor disconnect: we only fall silent. A rival that has
our devices under another resource's name displaces nobody, so there we withdraw them.

From 1.37 the kubelet falls back on us when the rival goes, but keeps the rival's list. So the
list cannot tell whether a rival is still there. Only its socket can.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpusteward.api.names import is_gpu_resource
from gpusteward.kubelet import rpc
from gpusteward.kubelet.device_plugin import (
    KUBELET_SOCKET,
    SOCKET_PREFIX,
    Allocator,
    DevicePlugin,
    ListedDevice,
)
from gpusteward.kubelet.podresources import KubeletView

log = logging.getLogger(__name__)

# A kubelet that stays on one outdated list for this long has lost track of us.
_PATIENCE = 10.0
# A plugin registers within this time of making its socket.
_REGISTRATION_LAG = 10.0


@dataclass(frozen=True)
class ListStatus:
    """How far one resource's list has come."""

    resource: str
    listings: tuple[ListedDevice, ...]
    confirmed: str = ""  # the list's revision, once the kubelet shows the same devices
    serving: bool = False  # the kubelet can hand out a device that is healthy now
    rival: str = ""  # the sockets of another plugin
    error: str = ""


@dataclass(frozen=True)
class _Lag:
    """The kubelet shows another list than the one that it was last sent."""

    shown: frozenset[str]  # the healthy ids
    since: float  # when it was first seen to show these
    checked_at: float  # the last pass that saw them; the next one asks the kubelet after that


class DevicePluginManager:
    def __init__(
        self,
        folder: Path,
        allocator: Allocator,
        known_rivals: Mapping[str, str],
        wake: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._allocator = allocator
        self._known_rivals = known_rivals
        self._wake = wake
        self._endpoints: dict[str, DevicePlugin] = {}
        # For each registered resource; None while the kubelet shows our list.
        self._lags: dict[str, _Lag | None] = {}
        # For each resource, when the kubelet last showed our list, on the clock of file times.
        self._confirmed_at: dict[str, float] = {}
        # For each resource that shows a rival's list, the sockets that cannot be the rival's.
        self._unrelated: dict[str, set[str]] = {}

    async def sync(
        self, wanted: Mapping[str, tuple[ListedDevice, ...]], kubelet: KubeletView
    ) -> list[ListStatus]:
        # A retired resource gets an empty list; merely hanging up leaves its capacity for minutes.
        lists = dict.fromkeys(self._endpoints, ()) | dict(wanted)
        rivals = {}
        for resource, listings in lists.items():  # no waiting here: withdrawals must not queue
            if resource not in self._endpoints:
                endpoint = DevicePlugin(resource, self._folder, self._allocator, self._wake)
                self._endpoints[resource] = endpoint
            endpoint = self._endpoints[resource]
            rivals[resource] = self._rival(endpoint, kubelet)
            if not rivals[resource]:
                rivals[resource] = self._rival_by_another_name(resource, kubelet)
                endpoint.publish(() if rivals[resource] else listings)

        deliveries = []
        for resource, listings in sorted(lists.items()):
            if rivals[resource]:
                self._lags.pop(resource, None)
                deliveries += [ListStatus(resource, listings, rival=rivals[resource])] * bool(
                    listings
                )
            elif resource in wanted or self._endpoints[resource].connected:
                deliveries.append(await self._deliver(self._endpoints[resource], kubelet))
        return deliveries

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()

    async def _deliver(self, endpoint: DevicePlugin, kubelet: KubeletView) -> ListStatus:
        resource, listings, now = endpoint.resource, endpoint.listings, time.monotonic()
        if kubelet.silent:
            return ListStatus(resource, listings, error=kubelet.silent)
        healthy = {each.id for each in listings if each.healthy}
        shown = kubelet.allocatable.get(resource, frozenset())
        if endpoint.connected and resource in self._lags:
            if shown == healthy:
                self._lags[resource] = None
                self._confirmed_at[resource] = time.time()
                endpoint.asked_for_foreign_ids = False
                return ListStatus(resource, listings, endpoint.revision, serving=bool(healthy))
            # Registering anew hangs up, and the kubelet fails every pod until it has a list again.
            # So neither a list that keeps changing nor a slow pass may count against it.
            lag = self._lags[resource]
            lag = lag if lag and lag.shown == shown else _Lag(shown, now, now)
            self._lags[resource] = _Lag(shown, lag.since, now)
            if lag.checked_at - lag.since < _PATIENCE:
                return ListStatus(resource, listings, serving=bool(shown & healthy))
        try:
            await rpc.call(endpoint.register())
        except rpc.RpcError as error:
            cause = f"cannot register at {self._folder / KUBELET_SOCKET}: {error}"
            return ListStatus(resource, listings, error=cause)
        log.info("registered %s", resource)
        self._lags[resource] = _Lag(shown, now, now)
        return ListStatus(resource, listings)

    def _rival(self, endpoint: DevicePlugin, kubelet: KubeletView) -> str:
        """A socket does not tell what it serves, so go by its name or by the kubelet's list."""
        resource = endpoint.resource
        known = self._known_rivals.get(resource)
        if known and rpc.is_listening(self._folder / known):
            return known
        if endpoint.asked_for_foreign_ids or not self._not_ours(resource, kubelet):
            self._unrelated.pop(resource, None)
            return ""
        sockets = self._other_sockets()
        if resource not in self._unrelated:
            self._unrelated[resource] = _unrelated(sockets, self._confirmed_at.get(resource, 0.0))
        return _either(sockets.keys() - self._unrelated[resource])

    def _rival_by_another_name(self, resource: str, kubelet: KubeletView) -> str:
        others = filter(is_gpu_resource, kubelet.allocatable.keys() - {resource})
        theirs = {id for other in others for id in self._not_ours(other, kubelet)}
        shared = theirs and self._allocator.shares_devices(resource, theirs)
        return _either(self._other_sockets()) if shared else ""

    def _not_ours(self, resource: str, kubelet: KubeletView) -> frozenset[str]:
        shown, endpoint = (
            kubelet.allocatable.get(resource, frozenset()),
            self._endpoints.get(resource),
        )
        return shown - endpoint.ever_listed if endpoint and endpoint.connected else shown

    def _other_sockets(self) -> dict[str, float]:
        """Return when each listening socket of another plugin was made, by its name."""
        sockets = {}
        for path in self._folder.glob("*"):
            is_other = path.name != KUBELET_SOCKET and not path.name.startswith(SOCKET_PREFIX)
            if is_other and rpc.is_listening(path):
                with contextlib.suppress(FileNotFoundError):
                    sockets[path.name] = path.stat().st_mtime
        return sockets


def _unrelated(sockets: Mapping[str, float], confirmed_at: float) -> set[str]:
    """Return the sockets that were there long before the rival came, such as KubeVirt's.

    If all were, one of them has sent its list again, and it could be any.
    """
    older = {name for name, made in sockets.items() if made < confirmed_at - _REGISTRATION_LAG}
    return older if len(older) < len(sockets) else set()


def _either(sockets: Collection[str]) -> str:
    return " or ".join(sorted(sockets))
