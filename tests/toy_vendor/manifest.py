"""What shared code knows about the toy vendor. Every process imports this, so it stays light."""

from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="toy",
    driver=f"{__package__}.driver:Toy",
    resource_domains=("toy.example",),
    hardware_labels=(r"toy\.example/gpu\.count",),
    nfd_pci_pattern="(0302_)?70f0",
)
