"""Recognises the resource names that VMs ask for, as the vendors' KubeVirt plugins spell them."""

import re

from gpusteward.vendors.registry import MANIFESTS


def vm_resource_kind(name: str) -> str:
    """Say what a VM gets under this resource name. Empty if the name is no vendor's."""
    kinds = (item for manifest in MANIFESTS for item in manifest.vm_resources.items())
    return next((kind for pattern, kind in kinds if re.fullmatch(pattern, name)), "")
