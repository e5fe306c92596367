"""What shared code knows about AMD."""

from gpusteward.vendors.amd.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="amd",
    driver="gpusteward.vendors.amd.driver:Amd",
    snapshot=SNAPSHOT_RULES,
)
