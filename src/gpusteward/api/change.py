"""What the controller and an agent tell each other while a node changes."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api.actions import ACTIONS, Action, Trait
from gpusteward.api.configs import MigRequest, PartitionRequest, SharingRequest, VendorRequest
from gpusteward.api.layout import PLUGIN, Allocation, Naming, Packing, Slice, SriovReport
from gpusteward.api.meta import Message, Model, Time, doc, schema
from gpusteward.api.mig import Mig
from gpusteward.api.partition import Partition
from gpusteward.api.profile import Mode, Rule, VendorName

Role = Literal["Driver", "DriverClient", "Independent"]
Stage = Literal["Queued", "Granted", "Cleared"]

MAX_WAITS = 16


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
        dict[str, Naming], doc("How each vendor's partitions are named, unless it is auto.")
    ] = field(default_factory=dict)
    allocation: Annotated[
        dict[str, Packing], doc("Which of a vendor's replicas a pod gets, unless it is auto.")
    ] = field(default_factory=dict)
    sriov_report: Annotated[SriovReport, doc("For each GPU whose rule names none.")] = "vfs"
    default_allocation: Annotated[Allocation, doc("For each GPU whose rule names none.")] = PLUGIN
    mps_opt_out: Annotated[str, doc("The node's label that turns the MPS operand off.")] = ""

    def yields_to(self, request: VendorRequest | VgpuRequest) -> bool:
        """A profile wins over a vendor's config, unless only the latter is named by a label."""
        return self.profile_is_default and request.labelled

    def override_warning(self, kind: str, config: str) -> str:
        """Return the agent's warning that the profile overrides a vendor's config.

        The controller looks for it, to keep that config's state label from saying success.
        """
        return f"profile {self.profile} overrides {kind} config {config}"


class OperandUse(Model, frozen=True):
    """An operand that a node may run, and when."""

    name: Annotated[str, doc("As in the policy and in the deploy label.")]
    role: Annotated[Role, doc("Whether it is the driver, needs the driver, or neither.")]
    vendors: Annotated[tuple[VendorName, ...], doc("Whose GPUs it is for. Empty: anyone's.")] = ()
    modes: Annotated[tuple[Mode, ...], doc("The modes that it belongs to. Empty: all.")] = ()
    creates_vgpus: Annotated[bool, doc("It makes the vGPUs, so the agent does not.")] = False
    runs_daemons: Annotated[bool, doc("It is only for nodes that share a GPU by MPS.")] = False
    retired: Annotated[bool, doc("It is disabled, and is to leave the node.")] = False
    fault: Annotated[Message, doc("Why it has no DaemonSet, and so cannot start.")] = ""
    opt_out: Annotated[str, doc("The node's label that turns it off.")] = ""
    pinned: Annotated[bool, doc("An administrator's label runs it, and the agent has no say.")] = (
        False
    )

    @property
    def carries_pods(self) -> bool:
        """Whether stopping it would break the pods that use the node's GPUs."""
        return self.role == "Driver" or self.runs_daemons

    def concerns(self, vendor: str) -> bool:
        """Whether the agent starts and stops it for this vendor's GPUs."""
        return not self.pinned and (not self.vendors or vendor in self.vendors)

    def fits(self, vendor: str, mode: Mode) -> bool:
        return not self.retired and self.concerns(vendor) and (not self.modes or mode in self.modes)


class Build(Model, frozen=True):
    """The build of a driver operand that a node runs, or that it gets when the operand starts."""

    operand: Annotated[str, doc("The operand's name.")]
    id: Annotated[str, doc("Tells its DaemonSet from the operand's others.")] = ""
    version: Annotated[
        str, doc("The driver's version, or its first parts, if the image's tag tells.")
    ] = ""
    digest: Annotated[str, doc("A module that was loaded under this digest need not go.")] = ""
    successor: Annotated[
        Message, doc("The node is to replace it now, by the build that this describes.")
    ] = ""
    awaits: Annotated[Message, doc("A newer build exists, and the node waits for this.")] = ""
    stalled: Annotated[Message, doc("Why its pod does not come up.")] = ""
    crashing: Annotated[bool, doc("That pod has its image, and its container fails.")] = False
    recreations: Annotated[int, doc("How often that pod has been recreated in vain.")] = 0
    recreated_at: Annotated[Time, doc("When it last was.")] = ""
    os: Annotated[str, doc("The node's operating system, as in the tags of images.")] = ""
    trial: Annotated[str, doc("The build that the node is a canary for, until it is proven.")] = ""
    revision: Annotated[str, doc("The revision of the operand's settings that it is of.")] = ""
    pull_error: Annotated[Message, doc("Why the image of the next build cannot be pulled.")] = ""

    def describes(self, version: str) -> bool:
        """Whether a loaded module of this version can be the build's."""
        return f"{version}.".startswith(f"{self.version}.") or not self.version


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
        Stage, doc("Granted: withdraw the GPUs. Cleared: change them; this is never taken back.")
    ]
    since: Annotated[Time, doc("When the node joins the queue, or was given its place.")]
    waiting_for: Annotated[
        tuple[Message, ...], doc("What stands in the way."), schema(maxItems=MAX_WAITS)
    ] = ()
    blocked_by: Annotated[
        Literal["Work", "Pods"] | None,
        doc("Pods that are not evicted. Work: jobs or local data, which have no timeout."),
    ] = None
