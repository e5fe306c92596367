"""The vendors' sections of the GPUPolicy, and the labels that their descriptions name.

They are typed fields of a CRD, and so are here. Only a vendor's own folder reads its section.
"""

from typing import Annotated, Literal

from gpusteward.api.layouts import AllocationPolicy, NamingStrategy, SriovReport
from gpusteward.api.meta import Model, doc, schema

VGPU_CONFIG_LABEL = "nvidia.com/vgpu.config"
MIG_CONFIG_LABEL = "nvidia.com/mig.config"
PLUGIN_CONFIG_LABEL = "nvidia.com/device-plugin.config"
PARTITION_CONFIG_LABEL = "dcm.amd.com/gpu-config-profile"
INTEL_REGISTER_ANNOTATION = "bytetrade.io/node-intel-register"

Injection = Literal["auto", "cdi", "native", "envvar"]

_MAX_LENGTH = schema(maxLength=253)


class VendorConfig(Model, frozen=True):
    """Named configs in the vendor's own format."""

    name: Annotated[str, doc("A ConfigMap in gpusteward's namespace."), _MAX_LENGTH] = ""
    default: Annotated[str, doc("The config of a node whose label names none."), _MAX_LENGTH] = ""


class RdmaSettings(Model, frozen=True):
    """GPUDirect RDMA. With it, a GPU is offered only if a network card can reach its memory."""

    enabled: Annotated[bool, doc("The driver waits for the network's, and RDMA is checked.")] = (
        False
    )
    use_host_mofed: Annotated[
        bool, doc("The network driver is installed on the host, and not brought by a container.")
    ] = False
    method: Annotated[
        Literal["auto", "peermem", "dmabuf"],
        doc("What must work: the nvidia-peermem module, DMA-BUF, or with auto either."),
    ] = "auto"


class NvidiaSettings(Model, frozen=True):
    """Settings for NVIDIA GPUs."""

    injection: Annotated[
        Injection,
        doc(
            "How a container is given its GPUs. auto takes cdi if the runtime has it and either "
            "nvidia-cdi-hook is installed or a device node has a group, and otherwise native. "
            "envvar needs NVIDIA's runtime."
        ),
    ] = "auto"
    vgpu_config: Annotated[
        VendorConfig, doc(f"vGPU layouts, which the label {VGPU_CONFIG_LABEL} chooses from.")
    ] = VendorConfig()
    mig_strategy: Annotated[
        NamingStrategy,
        doc(
            "single: every instance is an nvidia.com/gpu. mixed: each is named after its profile. "
            "auto: single where all are alike, else mixed. none: a pod gets all of a GPU's."
        ),
    ] = "auto"
    mig_config: Annotated[
        VendorConfig, doc(f"MIG layouts, which the label {MIG_CONFIG_LABEL} chooses from.")
    ] = VendorConfig()
    plugin_config: Annotated[
        VendorConfig, doc(f"Sharing configs, which the label {PLUGIN_CONFIG_LABEL} chooses from.")
    ] = VendorConfig()
    rdma: RdmaSettings = RdmaSettings()


class AmdSettings(Model, frozen=True):
    """Settings for AMD GPUs."""

    resource_naming: Annotated[
        Literal["auto", "single", "mixed"],
        doc(
            "single: every partition is an amd.com/gpu. mixed: each is named after its modes. "
            "auto: single where all are alike, else mixed."
        ),
    ] = "auto"
    partition_config: Annotated[
        VendorConfig,
        doc(
            f"Partition profiles, which the label {PARTITION_CONFIG_LABEL} chooses from. "
            "With no name: default-dcm-config, if it exists."
        ),
    ] = VendorConfig()


# The part of Intel's section that is copied to a GPUNode, as `spec.extras`.
class IntelNodeSettings(Model, frozen=True):
    """What goes with Intel GPUs, besides their device nodes."""

    by_path: Annotated[
        Literal["single", "all", "none"],
        doc("What a container gets of /dev/dri/by-path: its own entries, the folder, or nothing."),
    ] = "single"
    monitoring: Annotated[
        Literal["none", "single", "split"],
        doc("A resource that gives every card to a monitor: one in all, or one for each driver."),
    ] = "none"
    node_annotation: Annotated[
        bool, doc(f"Describe the offered cards in the annotation {INTEL_REGISTER_ANNOTATION}.")
    ] = False


class IntelSettings(IntelNodeSettings, frozen=True):
    """Settings for Intel GPUs."""

    sriov_report: Annotated[
        SriovReport, doc("Of a GPU that has virtual functions, offer these, itself, or all.")
    ] = "vfs"
    allocation_policy: Annotated[
        AllocationPolicy,
        doc(
            "Which replicas a pod gets. balanced: of the least used card. packed: of the fullest. "
            "none: in the kubelet's order. auto: as balanced, but of different cards if it can."
        ),
    ] = "auto"
