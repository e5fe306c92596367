"""What shared code knows about AMD."""

from gpusteward.vendors.amd.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="amd",
    title="AMD",
    driver="gpusteward.vendors.amd.driver:Amd",
    converter="gpusteward.vendors.amd.convert:AmdConverter",
    vm_resources={
        r"amd\.com/gpu_pf": "an AMD GPU that is passed through",
        r"amd\.com/gpu_vf": "an AMD virtual function",
    },
    snapshot=SNAPSHOT_RULES,
)
