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

BUILT_IN_OPERANDS = {
    operand.use.name: operand for manifest in MANIFESTS for operand in manifest.operands
}
# Formats with one file come first. The sections of the others are too common to tell text by.
CONFIG_FORMATS = tuple(
    sorted(
        (format for manifest in MANIFESTS for format in manifest.config_formats),
        key=lambda format: not format.key,
    )
)
