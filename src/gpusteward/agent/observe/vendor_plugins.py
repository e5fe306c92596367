"""Detects that a vendor's device plugin has stopped, so that `observeOnly` opens no GPU then.

An operator stops its plugin before it changes a MIG layout or unloads a driver. Both fail while
any process has the GPU open.
"""

from pathlib import Path

from gpusteward.clock import Clock
from gpusteward.kubelet.device_plugin import KUBELET_SOCKET, SOCKET_PREFIX
from gpusteward.kubelet.types import KubeletView
from gpusteward.vendors.driver_registry import DRIVERS

# A plugin that stays away for longer may be down because of a GPU, which then needs its verdict.
CHANGE_TIMEOUT = 900.0


class VendorPlugins:
    """Follows the sockets and the resources of the vendors' own device plugins."""

    def __init__(self, plugin_dir: Path, clock: Clock) -> None:
        self._clock = clock
        self._folder = plugin_dir
        self._sockets: dict[str, set[str]] = {}  # by vendor: all that were there while it served
        self._stopped_at: dict[str, float] = {}

    def stopped(self, kubelet: KubeletView) -> set[str]:
        """Return the vendors whose plugin has gone within CHANGE_TIMEOUT.

        A plugin that only lists its devices as unhealthy keeps its socket, and does not count.
        """
        now, sockets = self._clock.monotonic(), self._other_sockets()
        domains = [name.partition("/")[0] for name, ids in kubelet.allocatable.items() if ids]
        for vendor in (vendor.name for vendor in DRIVERS.values() if not kubelet.error):
            earlier = self._sockets.get(vendor, set())
            if any(vendor in domain for domain in domains):
                is_back = self._stopped_at.pop(vendor, None) is not None
                self._sockets[vendor] = sockets if is_back else earlier | sockets
            elif earlier - sockets:
                self._stopped_at.setdefault(vendor, now)
        return {vendor for vendor, at in self._stopped_at.items() if now - at < CHANGE_TIMEOUT}

    def _other_sockets(self) -> set[str]:
        names = (path.name for path in self._folder.glob("*") if path.is_socket())
        return {name for name in names if not name.startswith((KUBELET_SOCKET, SOCKET_PREFIX))}
