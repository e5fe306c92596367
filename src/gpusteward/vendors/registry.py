"""The list of vendors. A new one needs a folder with a manifest, and a line here."""

import pkgutil

from gpusteward.vendors.manifest import VendorManifest

_FOLDERS = (
    "gpusteward.vendors.nvidia",
    "gpusteward.vendors.amd",
    "gpusteward.vendors.intel",
)

MANIFESTS: tuple[VendorManifest, ...] = tuple(
    pkgutil.resolve_name(f"{folder}.manifest:MANIFEST") for folder in _FOLDERS
)
