"""What shared code knows about Intel."""

from gpusteward.vendors.intel.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest

MANIFEST = VendorManifest(
    name="intel",
    title="Intel",
    driver="gpusteward.vendors.intel.driver:Intel",
    converter="gpusteward.vendors.intel.convert:IntelConverter",
    vm_resources={
        r"gpu\.intel\.com/pf": "an Intel GPU that is passed through",
        r"gpu\.intel\.com/vf": "an Intel virtual function",
    },
    snapshot=SNAPSHOT_RULES,
)
