"""Part of the public API."""

import re

from gpusteward.api.labels import MODE_LABEL, PAUSED_LABEL, PROFILE_LABEL
from gpusteward.api.resources import RESOURCE_PATTERN
from gpusteward.api.vendor_settings import (
    INTEL_REGISTER_ANNOTATION,
    MIG_CONFIG_LABEL,
    PARTITION_CONFIG_LABEL,
    PLUGIN_CONFIG_LABEL,
    VGPU_CONFIG_LABEL,
)

REQUEST_LABELS = frozenset(
    {
        MODE_LABEL,
        PROFILE_LABEL,
        PAUSED_LABEL,
        "nvidia.com/gpu.workload.config",
        VGPU_CONFIG_LABEL,
        MIG_CONFIG_LABEL,
        PLUGIN_CONFIG_LABEL,
        PARTITION_CONFIG_LABEL,
    }
)
AGENT_ANNOTATIONS = frozenset({INTEL_REGISTER_ANNOTATION})

# Only labels that describe hardware. The vendors keep requests under the same prefixes
# (nvidia.com/gpu.workload.config, nvidia.com/mig.config), and an agent must not make those.
_DESCRIPTIVE = re.compile(
    r"""
      gpusteward\.io/model\..+
    | nvidia\.com/gpu\.(present|product|count|memory|replicas|sharing-strategy|family|machine
                       |mode|clique|compute\.(major|minor)|multiprocessors|(slices|engines)\..+)
    | nvidia\.com/(mig\.strategy|mig-[0-9].+)
    | nvidia\.com/(cuda\..+|(mig|mps)\.capable|vgpu\.(present|host-driver-(version|branch)))
    | (beta\.)?amd\.com/gpu\..+
    | feature\.node\.kubernetes\.io/amd-(gpu|vgpu|gpu-mi210|gpu-mi300x)
    | gpu\.intel\.com/.+
    | intel\.feature\.node\.kubernetes\.io/gpu
    """,
    re.VERBOSE,
)


def is_hardware_label(key: str) -> bool:
    return _DESCRIPTIVE.fullmatch(key) is not None


def is_gpu_resource(name: str) -> bool:
    return re.fullmatch(RESOURCE_PATTERN, name) is not None
