"""Detects a vendor's own DRA driver, which hands out the same GPUs under names of its own."""

import os
from pathlib import Path

from gpusteward.clock import Clock
from gpusteward.kubelet import rpc
from gpusteward.kubelet.types import KubeletView
from gpusteward.vendors.driver_registry import DRIVERS

# The kubelet keeps a driver's ResourceSlices for 30 seconds, in case it is only restarting.
TAKEOVER_DELAY = 35.0


class VendorDraDrivers:
    """Looks for the vendors' DRA drivers in the kubelet's plugin registry."""

    def __init__(self, registry_dir: Path, clock: Clock) -> None:
        self._clock = clock
        self._folder = registry_dir
        self._seen_at: dict[str, float] = {}  # by vendor

    def detect(self, kubelet: KubeletView) -> dict[str, str]:
        """Return, by vendor, why its GPUs are left to its DRA driver.

        Where there is no such driver, this costs one listing of a folder.
        """
        now, files, causes = self._clock.monotonic(), self._file_names(), {}
        for vendor in DRIVERS.values():
            driver = vendor.dra_driver
            sockets = (self._folder / name for name in files if _is_socket_of(driver, name))
            if any(map(rpc.is_listening, sockets)):
                cause = "serves its vendor's GPUs; end its pods, and then stop it to hand over"
                self._seen_at[vendor.name] = now
            elif driver in kubelet.other_drivers:
                cause = "has stopped, but pods still have its claims, and cannot end without it"
                self._seen_at[vendor.name] = now
            elif vendor.name in self._seen_at and now - self._seen_at[vendor.name] < TAKEOVER_DELAY:
                cause = "has only just stopped, and may be restarting"
            else:
                continue
            causes[vendor.name] = f"the DRA driver {driver} {cause}"
        return causes

    def _file_names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []


def _is_socket_of(driver: str, name: str) -> bool:
    """Match DRIVER-reg.sock, DRIVER-UID-reg.sock of rolling updates, and the older DRIVER.sock."""
    return name == f"{driver}.sock" or (
        name.startswith(f"{driver}-") and name.endswith("-reg.sock")
    )
