"""Each registered vendor's hardware code. The controller never imports this module."""

import pkgutil

from gpusteward.host import platforms
from gpusteward.host.base import Host
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.registry import MANIFESTS

DRIVERS: dict[str, Driver] = {
    manifest.name: pkgutil.resolve_name(manifest.driver)() for manifest in MANIFESTS
}


def unsupported_gpu(host: Host) -> str:
    """Name a GPU that is there but is not a PCI device; empty if there is no sign of one."""
    for driver in DRIVERS.values():
        if message := driver.unsupported_board(host):
            return message
    if platforms.is_wsl(host):
        return "this is WSL, whose GPU (/dev/dxg) gpusteward does not support"
    return ""
