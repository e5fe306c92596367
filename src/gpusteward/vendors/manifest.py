"""What shared code knows about a vendor: data that is light enough for every process to import."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.config.formats import ConfigFormat
from gpusteward.vendors.common.operands import BuiltInOperand
from gpusteward.vendors.snapshot_rules import SnapshotRules


@dataclass(frozen=True, kw_only=True)
class VendorManifest:
    """One vendor. The fields without a default are all that a vendor of whole GPUs needs."""

    name: str
    title: str = ""  # how messages spell the vendor, if not as `name`
    # Its hardware code, as module:class. Only the agent and the commands for a host import it.
    driver: str
    resource_domains: tuple[str, ...]  # what its resource names have before the slash
    # Regular expressions for the labels that its agent may put on a Node; the controller drops all
    # others. They must match no label with which an administrator asks for something.
    hardware_labels: tuple[str, ...]
    node_annotations: tuple[str, ...] = ()  # the keys that its agent may annotate a Node with
    # Its `Converter`, as module:class, if it has one. Only `gpusteward convert` imports it.
    converter: str = ""
    # What a VM gets under each resource name of its KubeVirt plugin, by a regular expression.
    vm_resources: Mapping[str, str] = field(default_factory=dict)
    snapshot: SnapshotRules = field(default_factory=SnapshotRules)

    # What the controller asks of a node with its GPUs.
    mode_label: str = ""  # its own operator's label, which sets the mode of its GPUs alone
    config_formats: tuple[ConfigFormat, ...] = ()
    # These two copy its section of the policy into a DesiredConfig, and into fields of a NodeSpec.
    apply_policy: Callable[[DesiredConfig, PolicySpec], DesiredConfig] | None = None
    spec_fields: Callable[[PolicySpec], Mapping[str, Any]] | None = None
    # How a rollout's messages call those settings, by their names in `rollout.settings`.
    setting_descriptions: Mapping[str, str] = field(default_factory=dict)
    # Matches what follows `pci-` in Node Feature Discovery's label for one of its GPUs.
    nfd_pci_pattern: str = ""

    # The pods that the controller runs.
    operands: tuple[BuiltInOperand, ...] = ()
    os_tagged_images: tuple[str, ...] = ()  # driver images whose tags end in the node's OS
    taints: tuple[str, ...] = ()  # customary on its nodes, so every operand tolerates them
    # Keeps its container runtime from giving GPUs to a container that only has an image pulled.
    no_gpu_env: Mapping[str, str] = field(default_factory=dict)
