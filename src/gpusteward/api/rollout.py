"""A staged rollout: what one node is trying, and what has been halted in the cluster."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.meta import PRESERVE_UNKNOWN_FIELDS, Message, Model, Time, doc, schema
from gpusteward.api.policy import Checks, ResourceNames
from gpusteward.api.vendor_settings import Injection, IntelNodeSettings, RdmaSettings

DriverRevisions = Annotated[dict[str, str], doc("The revision of each driver operand, by name.")]
LabelsDigest = Annotated[str, doc("A digest of the node's labels that ask for settings.")]


class Revision(Model, frozen=True):
    """The part of a node's request that can cost pods or capacity, and so is staged."""

    purpose: DesiredConfig = DesiredConfig()
    checks: Checks = ()
    resource_names: ResourceNames = ()
    injection: Annotated[Injection, doc("How containers are given NVIDIA GPUs.")] = "auto"
    rdma: RdmaSettings = RdmaSettings()
    extras: IntelNodeSettings = IntelNodeSettings()
    observe_only: Annotated[bool, doc("Check and report, and do nothing else.")] = False
    drivers: DriverRevisions = field(default_factory=dict)
    labels: LabelsDigest = ""


class LastGood(Model, frozen=True):
    """What the node returns to if its present revision proves harmful."""

    revision: Annotated[
        Revision,
        doc("Copies of the fields of the same names in a GPUNode's spec."),
        schema(**{PRESERVE_UNKNOWN_FIELDS: True}),
    ] = Revision()
    gpus: Annotated[tuple[str, ...], doc("The PCI addresses of the GPUs that it offered.")] = ()
    offered: Annotated[bool, doc("It offered any device.")] = False


class Rollback(Model, frozen=True):
    """The node was the canary of a harmful revision, and has been given its last good one."""

    id: Annotated[str, doc("The halt's id.")]
    gpus: Annotated[tuple[str, ...], doc("The GPUs that get no record for that revision.")] = ()


class NodeRollout(Model, frozen=True):
    """The node's part in rollouts."""

    labels: LabelsDigest = ""
    drivers: DriverRevisions = field(default_factory=dict)
    trial: Annotated[str, doc("The key of the revision that the node is the canary for.")] = ""
    last_good: LastGood | None = None
    awaits: Annotated[Message, doc("A newer revision exists, and the node waits for this.")] = ""
    halted: Annotated[bool, doc("That revision has been halted.")] = False
    rollback: Rollback | None = None


class Offering(Model, frozen=True):
    """What a rollout judges the node by."""

    hardware: Annotated[str, doc("Its GPUs' PCI ids and their numbers. Like nodes share it.")] = ""
    gpus: Annotated[tuple[str, ...], doc("The GPUs that offer a device, or whose VFs do.")] = ()
    failing: Annotated[
        dict[str, Message], doc("Why each GPU fails, unless the hardware itself reports a fault.")
    ] = field(default_factory=dict)
    pods: Annotated[int, doc("How many pods hold its GPUs.")] = 0
    unchecked: Annotated[bool, doc("Every GPU is busy, so its checks have been put off.")] = False
    refused: Annotated[bool, doc("The request is refused, and an earlier one is served.")] = False


class Halt(Model, frozen=True):
    """A revision or a remedy that spreads no further."""

    id: Annotated[str, doc("What `gpusteward rollout resume` names it by.")]
    kind: Annotated[Literal["Revision", "Selector", "Remedy"], doc("What has been halted.")]
    what: Annotated[Message, doc("The same, for people.")]
    cause: Annotated[Message, doc("What went wrong.")]
    since: Annotated[Time, doc("When it was halted.")]
    node: Annotated[str, doc("The node that it was tried on.")] = ""
    waiting: Annotated[int, doc("How many nodes it keeps from their request, or their repair.")] = 0
    as_asked: Annotated[bool, doc("Nothing failed: the request itself leaves no device.")] = False
    key: Annotated[
        str, doc("The revision and its hardware; for a remedy, the trouble's reason.")
    ] = ""
    changes: Annotated[dict[str, str], doc("A digest of each setting that was new.")] = field(
        default_factory=dict
    )
    returned_to: LastGood | None = None


class Trial(Model, frozen=True):
    """A revision or a remedy that is being tried on one node."""

    node: Annotated[str, doc("The canary.")]
    what: Annotated[Message, doc("What it tries.")]
    waiting: Annotated[int, doc("How many nodes wait for the result.")] = 0
