"""What a GPUNode says about faults, repairs and maintenance."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api.meta import Message, Model, Time, doc, schema

# In the order of escalation.
RepairAction = Literal["MendNodes", "RestartDriver", "ResetGPU", "Reboot"]
RepairStage = Literal["Pending", "Trying", "Helped", "Failed"]
EventReason = Literal[
    "GPUFault",
    "GPUError",
    "GPURepair",
    "GPURepairFailed",
    "GPURepaired",
    "GPUQuarantined",
    "GPUDrained",
    "GPUReleased",
]

MAX_EVENTS = 32
MAX_EVENT_PODS = 64

# The limits on what is taken from an annotation.
_MAX_ENTRIES = 256
_MAX_ENTRY_LENGTH = 128


class RepairStatus(Model, frozen=True):
    """What has been done about the GPU. Absent once it has been well for healing.stableAfter."""

    attempts: Annotated[dict[str, int], doc("How often each remedy has been tried.")] = field(
        default_factory=dict
    )
    outlook: Annotated[Message, doc("What happens next, or why nothing does.")] = ""
    flaps: Annotated[int, doc("How often it has failed, other than by its device nodes.")] = 0
    quarantined: Annotated[bool, doc("It is kept out, and no remedy is tried.")] = False
    drained: Annotated[bool, doc("An administrator has taken it out.")] = False
    reason: Annotated[str, doc("The reason of its trouble, or of the last that was repaired.")] = ""
    since: Annotated[Time, doc("When that trouble began, or when it ended.")] = ""
    recovered: Annotated[bool, doc("It has passed its checks since.")] = False
    reported: Annotated[bool, doc("The hardware or its driver reported it, not a probe.")] = False
    stage: Annotated[
        RepairStage | None, doc("How far the remedies that disrupt have come, if it has any.")
    ] = None


class RepairHold(Model, frozen=True):
    """No remedy that disrupts is begun for this trouble. Device nodes are still mended."""

    reason: Annotated[str, doc("The trouble's reason.")]
    awaits: Annotated[Message, doc("What the remedy waits for.")]
    until: Annotated[Time, doc("When the hold ends, unless the controller renews it.")]


class StrandedPod(Model, frozen=True):
    """A pod that holds a device which has failed, or on which it cannot start."""

    pod: Annotated[str, doc("As namespace/name.")]
    cause: Annotated[Message, doc("The GPU and its fault.")]
    resource: Annotated[str, doc("The resource that the pod has the device as.")] = ""
    dead: Annotated[bool, doc("The GPU is known to be dead, so even a running pod leaves.")] = False


class GpuEvent(Model, frozen=True):
    """Something that has happened to a GPU. The controller makes events of it."""

    id: Annotated[str, doc("Tells it from all others."), schema(pattern="^[0-9a-f]{1,20}$")]
    time: Annotated[Time, doc("When it happened.")]
    reason: Annotated[EventReason, doc("The event's reason.")]
    message: Annotated[Message, doc("The event's message.")]
    pods: Annotated[
        tuple[str, ...], doc("The pods that had the GPU."), schema(maxItems=MAX_EVENT_PODS)
    ] = ()


class MaintenanceRequest(Model, frozen=True):
    """What an administrator asks for in the Node's annotations."""

    drain: Annotated[tuple[str, ...], doc("The GPUs to keep out: UUIDs or PCI addresses.")] = ()
    release: Annotated[
        tuple[str, ...], doc("The GPUs to give a fresh start, as ID@TOKEN. Each entry acts once.")
    ] = ()
    revalidate: Annotated[str, doc("Each new value voids every verdict.")] = ""

    @classmethod
    def parse(cls, drain: str, release: str, revalidate: str) -> "MaintenanceRequest":
        """Read the values of the three annotations."""
        return cls(_entries(drain), _entries(release), revalidate.strip()[:_MAX_ENTRY_LENGTH])


def _entries(text: str) -> tuple[str, ...]:
    """Split an annotation at commas and spaces, and drop repeats."""
    words = (word[:_MAX_ENTRY_LENGTH] for word in text.replace(",", " ").split())
    return tuple(dict.fromkeys(words))[:_MAX_ENTRIES]
