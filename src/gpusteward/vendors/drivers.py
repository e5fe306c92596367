"""Each registered vendor's hardware code. The controller never imports this module."""

import pkgutil

from gpusteward.vendors.driver import Driver
from gpusteward.vendors.registry import MANIFESTS

DRIVERS: dict[str, Driver] = {
    manifest.name: pkgutil.resolve_name(manifest.driver)() for manifest in MANIFESTS
}
