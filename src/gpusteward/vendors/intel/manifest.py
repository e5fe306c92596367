"""What shared code knows about Intel."""

from gpusteward.vendors.intel.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="intel",
    driver="gpusteward.vendors.intel.driver:Intel",
    snapshot=SNAPSHOT_RULES,
)
