"""What shared code knows about NVIDIA."""

from gpusteward.vendors.manifest import VendorManifest
from gpusteward.vendors.nvidia.snapshot import SNAPSHOT_RULES

MANIFEST = VendorManifest(
    name="nvidia",
    title="NVIDIA",
    driver="gpusteward.vendors.nvidia.driver:Nvidia",
    converter="gpusteward.vendors.nvidia.convert:NvidiaConverter",
    vm_resources={
        # The chip, then the board. GH200, GB200 and GB300 are products, and often name pools.
        r"nvidia\.com/(?!G[HB][23]00_)(G[A-Z]|TU|AD)\d{3}[A-Z]*_[A-Z0-9_]+": (
            "an NVIDIA GPU that is passed through"
        ),
        r"nvidia\.com/(NVIDIA|GRID)_.+-\d+[ABCQ]\w*": "an NVIDIA vGPU type",
    },
    snapshot=SNAPSHOT_RULES,
)
