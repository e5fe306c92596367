"""GPUProfile: what each GPU of a node is for."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api import placeholders
from gpusteward.api.conditions import Conditions
from gpusteward.api.layouts import (
    DRA,
    AllocationMethod,
    Mig,
    Partition,
    SharingStrategy,
    SriovReport,
)
from gpusteward.api.meta import Metadata, Model, doc, rule, schema

Mode = Literal["container", "vm-passthrough", "vm-vgpu"]
VendorName = Annotated[str, schema(enum=[placeholders.VENDOR_ENUM])]

CONTAINER: Mode = "container"
PASSTHROUGH: Mode = "vm-passthrough"
VGPU: Mode = "vm-vgpu"
MODES = (CONTAINER, PASSTHROUGH, VGPU)

MAX_REPLICAS = 256

_Address = Annotated[
    str, schema(maxLength=16, pattern=r"^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$")
]
_DeviceId = Annotated[str, schema(maxLength=6, pattern="^(0[xX])?[0-9a-fA-F]{4}$")]
_Word = Annotated[str, schema(minLength=1, maxLength=128)]
# An empty list would read as "any GPU", which is the opposite of what its author meant.
_NOT_EMPTY = schema(minItems=1, maxItems=256)


class Selector(Model, frozen=True):
    """A GPU must meet every field that is given. With none, every GPU does."""

    vendor: Annotated[VendorName | None, doc("The maker.")] = None
    index: Annotated[
        tuple[Annotated[int, schema(minimum=0)], ...],
        doc("Places among one vendor's physical GPUs, in PCI address order."),
        _NOT_EMPTY,
    ] = ()
    address: Annotated[tuple[_Address, ...], doc("PCI addresses."), _NOT_EMPTY] = ()
    uuid: Annotated[tuple[_Word, ...], doc("The vendor's unique ids."), _NOT_EMPTY] = ()
    model: Annotated[
        _Word, doc("The model as GPUNode shows it, in any letter case. * and ? are wildcards.")
    ] = ""
    device_id: Annotated[
        tuple[_DeviceId, ...], doc("PCI device ids, such as 1eb8."), _NOT_EMPTY
    ] = field(default=(), name="deviceID")


class Sriov(Model, frozen=True):
    """Intel's virtual functions."""

    vfs: Annotated[
        Annotated[int, schema(minimum=0, maximum=255)] | None,
        doc("How many the GPU gets. Absent: those that exist are kept."),
    ] = None
    report: Annotated[
        SriovReport | None, doc("What containers are offered, in place of intel.sriovReport.")
    ] = None
    vf_mode: Annotated[
        Literal["container", "vm-passthrough"] | None,
        doc("The mode of the virtual functions. If they go to VMs, report defaults to pf."),
    ] = None


class Rule(Model, frozen=True):
    """What the GPUs that it selects are for."""

    select: Selector = Selector()
    mode: Annotated[Mode | None, doc("Without one, the GPUs follow their node's mode.")] = None
    exclude: Annotated[bool, doc("Never write to these GPUs, and never offer them.")] = False
    vgpu: Annotated[
        dict[str, Annotated[int, schema(minimum=1, maximum=64)]],
        doc("In mode vm-vgpu, how many of each type every GPU gets, such as {A10-12Q: 2}."),
        schema(maxProperties=16),
    ] = field(default_factory=dict)
    mig: Mig | None = None
    partition: Partition | None = None
    sriov: Sriov | None = None
    replicas: Annotated[
        Annotated[int, schema(minimum=1, maximum=MAX_REPLICAS)] | None,
        doc("How many pods can share each GPU, partition or virtual function."),
    ] = None
    sharing: Annotated[SharingStrategy | None, doc("How they share it. Absent: time-slicing.")] = (
        None
    )
    resource_name: Annotated[
        str,
        doc(f"What containers ask for, under {placeholders.RESOURCE_DOMAINS}."),
        schema(maxLength=128, pattern=placeholders.RESOURCE_PATTERN),
    ] = ""
    fail_requests_greater_than_one: Annotated[
        bool | None, doc("Refuse a container that asks for several replicas. Absent: only for mps.")
    ] = None
    distinct_replicas: Annotated[
        bool, doc("Refuse a container that would get two replicas of one device.")
    ] = False
    allow_reset: Annotated[
        bool, doc("A repair may reset these GPUs even if they have the console, or VFs.")
    ] = False
    allocation: Annotated[
        AllocationMethod | None,
        doc(
            "How pods get these GPUs. Absent: dra with mig.onDemand, devicePlugin if they are "
            "shared or renamed, and otherwise as the policy says."
        ),
    ] = None


_CONTAINER_FIELDS = ("mig", "partition", "replicas", "resourceName")
_HAS_CONTAINER_FIELD = " || ".join(f"has(self.{name})" for name in _CONTAINER_FIELDS)
_IS_ON_DEMAND = "has(self.mig) && has(self.mig.onDemand) && self.mig.onDemand"

# A rule with the combinations of fields that are refused, each in CEL and in Python.
_CheckedRule = Annotated[
    Rule,
    rule(
        "!(has(self.exclude) && self.exclude && (has(self.mode) || has(self.vgpu)))",
        "exclude cannot be combined with mode or vgpu",
        lambda self: not (self.get("exclude") and self.keys() & {"mode", "vgpu"}),
    ),
    rule(
        "!has(self.vgpu) || !has(self.mode) || self.mode == 'vm-vgpu'",
        "vgpu needs mode vm-vgpu",
        lambda self: "vgpu" not in self or self.get("mode", VGPU) == VGPU,
    ),
    rule(
        f"!(has(self.exclude) && self.exclude && ({_HAS_CONTAINER_FIELD} || has(self.sriov)))",
        "exclude cannot be combined with a layout or with sharing",
        lambda self: not (self.get("exclude") and self.keys() & {*_CONTAINER_FIELDS, "sriov"}),
    ),
    rule(
        f"!has(self.mode) || self.mode == 'container' || !({_HAS_CONTAINER_FIELD})",
        "mig, partition, replicas and resourceName need mode container",
        lambda self: (
            self.get("mode", CONTAINER) == CONTAINER or not self.keys() & _CONTAINER_FIELDS
        ),
    ),
    rule(
        "[has(self.mig), has(self.partition), has(self.sriov)].filter(x, x).size() < 2",
        "mig, partition and sriov are for different vendors: give each its own rule",
        lambda self: len(self.keys() & {"mig", "partition", "sriov"}) < 2,
    ),
    rule(
        "!has(self.mig) || !has(self.mig.devices) || size(self.mig.devices) == 0"
        " || !has(self.mig.enabled) || self.mig.enabled",
        "mig.devices needs mig.enabled",
        lambda self: not self.get("mig", {}).get("devices") or self["mig"].get("enabled", True),
    ),
    rule(
        "has(self.replicas) && self.replicas > 1 || !(has(self.sharing)"
        " || has(self.failRequestsGreaterThanOne)"
        " || has(self.distinctReplicas) && self.distinctReplicas)",
        "sharing, failRequestsGreaterThanOne and distinctReplicas need replicas > 1",
        lambda self: (
            self.get("replicas", 1) > 1
            or not (
                self.keys() & {"sharing", "failRequestsGreaterThanOne"}
                or self.get("distinctReplicas")
            )
        ),
    ),
    rule(
        f"!({_IS_ON_DEMAND}) || (!has(self.mig.enabled) || self.mig.enabled)"
        " && (!has(self.mig.devices) || size(self.mig.devices) == 0)"
        " && (!has(self.allocation) || self.allocation == 'dra')",
        "mig.onDemand needs mig.enabled and allocation dra, and takes no mig.devices",
        lambda self: (
            not (mig := self.get("mig", {})).get("onDemand")
            or (
                mig.get("enabled", True)
                and not mig.get("devices")
                and self.get("allocation", DRA) == DRA
            )
        ),
    ),
    rule(
        f"!(has(self.allocation) && self.allocation == 'dra' || {_IS_ON_DEMAND})"
        " || !(has(self.replicas) && self.replicas > 1 || has(self.resourceName))",
        "replicas and resourceName need the device plugin; with dra, share a claim",
        lambda self: (
            not (self.get("allocation") == DRA or self.get("mig", {}).get("onDemand"))
            or (self.get("replicas", 1) == 1 and "resourceName" not in self)
        ),
    ),
]


class ProfileSpec(Model, frozen=True):
    """The rules."""

    gpus: Annotated[
        tuple[_CheckedRule, ...],
        doc("The first rule that selects a GPU wins. A GPU that none selects follows its node."),
        schema(maxItems=64),
    ] = ()


class ProfileStatus(Model, frozen=True, omit_defaults=False):
    """How far the nodes that use it have come."""

    observed_generation: Annotated[int, doc("The generation that this status answers.")] = 0
    nodes: Annotated[int, doc("Nodes that ask for this profile.")] = 0
    applied_nodes: Annotated[int, doc("Of those, the ones that have reached this generation.")] = 0
    conditions: Conditions = ()


class GPUProfile(Model, frozen=True):
    """A plan for the GPUs of each node that is labelled gpusteward.io/profile=<its name>."""

    metadata: Metadata
    spec: ProfileSpec = ProfileSpec()
    status: ProfileStatus = ProfileStatus()
