"""What shared code knows about AMD."""

from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="amd",
    driver="gpusteward.vendors.amd.driver:Amd",
)
