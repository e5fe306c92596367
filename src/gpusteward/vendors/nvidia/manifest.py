"""What shared code knows about NVIDIA."""

from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="nvidia",
    driver="gpusteward.vendors.nvidia.driver:Nvidia",
)
