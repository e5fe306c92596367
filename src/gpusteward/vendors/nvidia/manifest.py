"""What shared code knows about NVIDIA."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.vendors.manifest import VendorManifest
from gpusteward.vendors.nvidia.configs.formats import MIG, SHARING, VGPU
from gpusteward.vendors.nvidia.operands import NO_GPU_ENV, OPERANDS
from gpusteward.vendors.nvidia.snapshot import SNAPSHOT_RULES

WORKLOAD_CONFIG_LABEL = "nvidia.com/gpu.workload.config"


def _apply_policy(desired: DesiredConfig, policy: PolicySpec) -> DesiredConfig:
    return replace(desired, naming=desired.naming | {"nvidia": policy.nvidia.mig_strategy})


MANIFEST = VendorManifest(
    name="nvidia",
    title="NVIDIA",
    driver="gpusteward.vendors.nvidia.driver:Nvidia",
    resource_domains=("nvidia.com",),
    # NVIDIA keeps requests under the same prefixes, such as gpu.workload.config and mig.config.
    hardware_labels=(
        r"nvidia\.com/gpu\.(present|product|count|memory|replicas|sharing-strategy|family|machine)",
        r"nvidia\.com/gpu\.(mode|clique|compute\.(major|minor)|multiprocessors)",
        r"nvidia\.com/gpu\.(slices|engines)\..+",
        r"nvidia\.com/(mig\.strategy|mig-[0-9].+)",
        r"nvidia\.com/(cuda\..+|(mig|mps)\.capable|vgpu\.(present|host-driver-(version|branch)))",
    ),
    converter="gpusteward.vendors.nvidia.convert:NvidiaConverter",
    vm_resources={
        # The chip, then the board. GH200, GB200 and GB300 are products, and often name pools.
        r"nvidia\.com/(?!G[HB][23]00_)(G[A-Z]|TU|AD)\d{3}[A-Z]*_[A-Z0-9_]+": (
            "an NVIDIA GPU that is passed through"
        ),
        r"nvidia\.com/(NVIDIA|GRID)_.+-\d+[ABCQ]\w*": "an NVIDIA vGPU type",
    },
    snapshot=SNAPSHOT_RULES,
    mode_label=WORKLOAD_CONFIG_LABEL,
    config_formats=(VGPU, MIG, SHARING),
    apply_policy=_apply_policy,
    spec_fields=lambda policy: {"injection": policy.nvidia.injection, "rdma": policy.nvidia.rdma},
    setting_descriptions={
        "injection": "nvidia.injection",
        "rdma": "nvidia.rdma",
        "purpose.mps_opt_out": "the label that turns the MPS operand off",
    },
    nfd_pci_pattern="((03..|1200)_)?10de",  # by default the PCI class comes before the vendor
    operands=OPERANDS,
    os_tagged_images=("nvcr.io/nvidia/driver",),
    taints=("nvidia.com/gpu",),
    no_gpu_env=NO_GPU_ENV,
)
