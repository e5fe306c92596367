"""The list of vendors. A new vendor needs its folder, a line here, and `make generate`."""

import pkgutil
from typing import get_args

from gpusteward.api.node_operands import OperandRole
from gpusteward.vendors.manifest import VendorManifest

_FOLDERS = (
    "gpusteward.vendors.nvidia",
    "gpusteward.vendors.amd",
    "gpusteward.vendors.intel",
)

MANIFESTS: tuple[VendorManifest, ...] = tuple(
    pkgutil.resolve_name(f"{folder}.manifest:MANIFEST") for folder in _FOLDERS
)

# In the order in which the CRD and messages list them: by role, with the drivers first.
BUILT_IN_OPERANDS = {
    operand.use.name: operand
    for operand in sorted(
        (operand for manifest in MANIFESTS for operand in manifest.operands),
        key=lambda operand: (
            get_args(OperandRole).index(operand.use.role),
            operand.use.creates_vgpus,
        ),
    )
}
# Formats with one file come first. The sections of the others are too common to tell text by.
CONFIG_FORMATS = tuple(
    sorted(
        (format for manifest in MANIFESTS for format in manifest.config_formats),
        key=lambda format: not format.key,
    )
)
