"""What shared code knows about Intel."""

from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="intel",
    driver="gpusteward.vendors.intel.driver:Intel",
)
