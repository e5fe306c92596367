"""What shared code knows about AMD."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.vendors.amd.config_format import PARTITIONS
from gpusteward.vendors.amd.operands import METRICS_EXPORTER
from gpusteward.vendors.amd.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest


def _apply_policy(desired: DesiredConfig, policy: PolicySpec) -> DesiredConfig:
    return replace(desired, naming=desired.naming | {"amd": policy.amd.resource_naming})


MANIFEST = VendorManifest(
    name="amd",
    title="AMD",
    driver="gpusteward.vendors.amd.driver:Amd",
    resource_domains=("amd.com",),
    hardware_labels=(
        r"(beta\.)?amd\.com/gpu\..+",
        r"feature\.node\.kubernetes\.io/amd-(gpu|vgpu|gpu-mi210|gpu-mi300x)",
    ),
    converter="gpusteward.vendors.amd.convert:AmdConverter",
    vm_resources={
        r"amd\.com/gpu_pf": "an AMD GPU that is passed through",
        r"amd\.com/gpu_vf": "an AMD virtual function",
    },
    snapshot=SNAPSHOT_RULES,
    config_formats=(PARTITIONS,),
    apply_policy=_apply_policy,
    nfd_pci_pattern="((03..|1200)_)?1002",  # by default the PCI class comes before the vendor
    operands=(METRICS_EXPORTER,),
)
