"""The steps that an agent plans, and its request to disrupt GPUs with the controller's grant."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api.actions import ACTIONS, Action, Trait
from gpusteward.api.layouts import Mig, Partition, Slice
from gpusteward.api.meta import Message, Model, Time, doc, schema

GrantStage = Literal["Queued", "Granted", "Cleared"]

MAX_WAITS = 16  # entries in a grant's `waiting_for`


class Step(Model, frozen=True):
    """One thing that is left to do."""

    action: Annotated[Action, doc("What kind of thing.")]
    text: Annotated[Message, doc("The same, for people.")]
    vendor: Annotated[str, doc("Whose GPUs or driver it concerns.")] = ""
    gpus: Annotated[tuple[str, ...], doc("The PCI addresses of the GPUs that it concerns.")] = ()
    disruptive: Annotated[bool, doc("Those GPUs must be emptied first.")] = False
    bystanders: Annotated[
        tuple[str, ...], doc("Those of the GPUs that it does not change, but whose work it stops.")
    ] = ()
    operands: Annotated[tuple[str, ...], doc("The operands that it stops or starts.")] = ()
    vgpus: Annotated[dict[str, int], doc("The vGPUs to end up with.")] = field(default_factory=dict)
    vfs: Annotated[int, doc("The virtual functions to end up with.")] = 0
    replicas: Annotated[int, doc("The clients that its daemon is for.")] = 0
    mig: Mig | None = None
    partition: Partition | None = None
    partitions: Annotated[
        dict[str, Partition], doc("The modes that a reload sets, by PCI address.")
    ] = field(default_factory=dict)
    slices: Annotated[
        tuple[Slice, ...], doc("The partitions that its first GPU ends up with.")
    ] = ()
    services: Annotated[tuple[str, ...], doc("The host's services that it stops or starts.")] = ()
    keeps: Annotated[
        dict[str, int], doc("The devices that serve on, and how many replicas of each.")
    ] = field(default_factory=dict)

    def has(self, trait: Trait) -> bool:
        """Whether the step's action has this trait in the table of actions."""
        return trait in ACTIONS[self.action]


class DisruptionRequest(Model, frozen=True):
    """The agent asks to take GPUs out of service."""

    id: Annotated[str, doc("New whenever the GPUs would have to be emptied afresh.")]
    cause: Annotated[Message, doc("What for.")]
    gpus: Annotated[tuple[str, ...], doc("Their PCI addresses.")]
    resources: Annotated[tuple[str, ...], doc("The resources that shrink.")] = ()
    pods: Annotated[tuple[str, ...], doc("The pods that hold the GPUs, as namespace/name.")] = ()
    withdrawn: Annotated[bool, doc("The kubelet can no longer hand the GPUs out.")] = False
    idle: Annotated[bool, doc("As far as the agent sees, nothing uses them.")] = False
    begun: Annotated[bool, doc("Something has been changed, so there is no simple undo.")] = False
    repair: Annotated[bool, doc("It is for a repair, which goes first.")] = False
    stranded: Annotated[
        tuple[str, ...], doc("Those of the pods whose GPU has been dead for healing.forceAfter.")
    ] = ()


class DisruptionGrant(Model, frozen=True):
    """The controller's answer to an ask. Unless it is Queued, it fills a place in the budget."""

    id: Annotated[str, doc("The ask that it answers.")]
    stage: Annotated[
        GrantStage,
        doc("Granted: withdraw the GPUs. Cleared: change them; this is never taken back."),
    ]
    since: Annotated[Time, doc("When the node joins the queue, or was given its place.")]
    waiting_for: Annotated[
        tuple[Message, ...], doc("What stands in the way."), schema(maxItems=MAX_WAITS)
    ] = ()
    blocked_by: Annotated[
        Literal["Work", "Pods"] | None,
        doc("Pods that are not evicted. Work: jobs or local data, which have no timeout."),
    ] = None
