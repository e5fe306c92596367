"""What shared code knows about NVIDIA."""

from gpusteward.vendors.manifest import VendorManifest
from gpusteward.vendors.nvidia.snapshot import SNAPSHOT_RULES

MANIFEST = VendorManifest(
    name="nvidia",
    driver="gpusteward.vendors.nvidia.driver:Nvidia",
    snapshot=SNAPSHOT_RULES,
)
