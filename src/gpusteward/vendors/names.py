"""The labels, annotations and resource names of gpusteward and of all vendors together.

The controller lets only these through from an agent's report to its Node.
"""

import re

from gpusteward.api import labels
from gpusteward.api.meta import GROUP
from gpusteward.api.placeholders import VendorLists
from gpusteward.api.resources import resource_pattern
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, CONFIG_FORMATS, MANIFESTS

# The labels with which an administrator asks something of a node.
REQUEST_LABELS = frozenset(
    {labels.MODE_LABEL, labels.PROFILE_LABEL, labels.PAUSED_LABEL}
    | {vendor.mode_label for vendor in MANIFESTS if vendor.mode_label}
    | {format.label for format in CONFIG_FORMATS}
)
# The labels in which the controller says how far a node has come.
STATE_LABELS = frozenset(
    {labels.PRESENT_LABEL, labels.READY_LABEL, labels.STATE_LABEL}
    | {labels.APPLIED_MODE_LABEL, labels.APPLIED_PROFILE_LABEL}
    | {format.state_label.key for format in CONFIG_FORMATS if format.state_label}
)
AGENT_ANNOTATIONS = frozenset(key for vendor in MANIFESTS for key in vendor.node_annotations)

_RESOURCE_DOMAINS = (*(domain for vendor in MANIFESTS for domain in vendor.resource_domains), GROUP)
_GPU_RESOURCE = re.compile(resource_pattern(_RESOURCE_DOMAINS))
_VENDOR_LABELS = [pattern for vendor in MANIFESTS for pattern in vendor.hardware_labels]
_HARDWARE_LABEL = re.compile("|".join([f"{re.escape(labels.MODEL_PREFIX)}.+", *_VENDOR_LABELS]))

VENDOR_LISTS = VendorLists(
    vendors=tuple(vendor.name for vendor in MANIFESTS),
    resource_domains=_RESOURCE_DOMAINS,
    state_labels=STATE_LABELS,
    built_in_operands=tuple(BUILT_IN_OPERANDS),
    built_in_drivers=tuple(
        name for name, operand in BUILT_IN_OPERANDS.items() if operand.use.role == "Driver"
    ),
)


def is_hardware_label(key: str) -> bool:
    """Whether a label describes a node's GPUs, so that its agent may ask for the label."""
    return _HARDWARE_LABEL.fullmatch(key) is not None


def is_gpu_resource(name: str) -> bool:
    """Whether a resource's name is under one of the vendors' domains, or under gpusteward's."""
    return _GPU_RESOURCE.fullmatch(name) is not None
