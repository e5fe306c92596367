"""A node's desired configuration: `spec.purpose` of its GPUNode.

It has the mode, the profile's rules, and what the vendors' own labels and ConfigMaps ask for.
"""

from typing import Annotated

from msgspec import field

from gpusteward.api.layouts import (
    DEVICE_PLUGIN,
    AllocationMethod,
    AllocationPolicy,
    NamingStrategy,
    PartitionGroup,
    SriovReport,
)
from gpusteward.api.meta import Message, Model, doc
from gpusteward.api.profile import Mode, Rule

MAX_CONFIG_NAME = 253  # characters


class VendorRequest(Model, frozen=True):
    """The config, in a vendor's own format, that a node's label or the policy has chosen."""

    config: Annotated[str, doc("The config's name. Empty: none is asked for.")] = ""
    labelled: Annotated[bool, doc("The node's label names it, not the policy's default.")] = False
    problem: Annotated[Message, doc("Why the config cannot be used.")] = ""


class MigRequest(VendorRequest, frozen=True):
    """The MIG layout of each NVIDIA GPU whose profile names none."""

    rules: Annotated[
        tuple[Rule, ...] | None, doc("The config's entries. Absent for a built-in name.")
    ] = None


class PartitionRequest(VendorRequest, frozen=True):
    """The partitions of each AMD GPU whose profile names none."""

    groups: Annotated[
        tuple[PartitionGroup, ...], doc("Filled in order from the GPUs not skipped.")
    ] = ()
    skipped: Annotated[tuple[int, ...], doc("The indexes of GPUs that stay as they are.")] = ()
    services: Annotated[
        tuple[str, ...], doc("The host's systemd units to stop while any partition changes.")
    ] = ()
    reason: Annotated[str, doc("The problem, as the reason of AMD's event for it.")] = ""


class SharedResource(Model, frozen=True):
    """How the devices of one resource are shared, on the GPUs that the rule selects."""

    resource: Annotated[str, doc("The name that the devices would have unshared.")]
    rule: Rule


class SharingRequest(VendorRequest, frozen=True):
    """The sharing of each NVIDIA GPU whose profile names none."""

    vendor: Annotated[str, doc("Whose GPUs it is for.")] = "nvidia"
    resources: Annotated[tuple[SharedResource, ...], doc("The first match wins.")] = ()


class VgpuRequest(Model, frozen=True):
    """The vGPUs of each GPU whose profile names none."""

    config: Annotated[str, doc("The config's name. Without rules: default, or a vGPU type.")] = ""
    rules: Annotated[
        tuple[Rule, ...] | None, doc("The config's entries, if it is from a ConfigMap.")
    ] = None
    problem: Annotated[Message, doc("Why the config cannot be used.")] = ""
    labelled: Annotated[bool, doc("The node's label names it, not the policy's default.")] = False


class DesiredConfig(Model, frozen=True):
    """What a node's GPUs are for. Empty, it leaves them as they were found."""

    mode: Annotated[Mode | None, doc("For each GPU whose rule names none.")] = None
    vendor_modes: Annotated[dict[str, Mode], doc("In place of mode, for one vendor's GPUs.")] = (
        field(default_factory=dict)
    )
    profile: Annotated[str, doc("The GPUProfile that the rules are from.")] = ""
    rules: Annotated[tuple[Rule, ...], doc("The profile's rules.")] = ()
    vgpu: VgpuRequest = VgpuRequest()
    profile_is_default: Annotated[bool, doc("The policy names the profile, not a label.")] = False
    mig: MigRequest = MigRequest()
    partitions: PartitionRequest = PartitionRequest()
    sharing: SharingRequest = SharingRequest()
    naming: Annotated[
        dict[str, NamingStrategy], doc("How each vendor's partitions are named, unless it is auto.")
    ] = field(default_factory=dict)
    allocation: Annotated[
        dict[str, AllocationPolicy],
        doc("Which of a vendor's replicas a pod gets, unless it is auto."),
    ] = field(default_factory=dict)
    sriov_report: Annotated[SriovReport, doc("For each GPU whose rule names none.")] = "vfs"
    default_allocation: Annotated[AllocationMethod, doc("For each GPU whose rule names none.")] = (
        DEVICE_PLUGIN
    )
    mps_opt_out: Annotated[str, doc("The node's label that turns the MPS operand off.")] = ""

    def profile_yields_to(self, request: VendorRequest | VgpuRequest) -> bool:
        """Whether a vendor's config wins over the profile: only if a label names it alone."""
        return self.profile_is_default and request.labelled

    def override_warning(self, kind: str, config: str) -> str:
        """Return the agent's warning that the profile overrides a vendor's config.

        The controller looks for it, to keep that config's state label from saying success.
        """
        return f"profile {self.profile} overrides {kind} config {config}"
