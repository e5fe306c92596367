"""What a GPUNode's spec says about operands: which the node may run, and its driver builds."""

from typing import Annotated, Literal

from gpusteward.api.meta import Message, Model, Time, doc
from gpusteward.api.profile import Mode, VendorName

OperandRole = Literal["Driver", "DriverClient", "Independent"]


class OperandUse(Model, frozen=True):
    """An operand that a node may run, and when."""

    name: Annotated[str, doc("As in the policy and in the deploy label.")]
    role: Annotated[OperandRole, doc("Whether it is the driver, needs the driver, or neither.")]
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
    def is_needed_by_pods(self) -> bool:
        """Whether stopping the operand would break the pods that use the node's GPUs."""
        return self.role == "Driver" or self.runs_daemons

    def concerns(self, vendor: str) -> bool:
        """Whether the agent starts and stops the operand for this vendor's GPUs."""
        return not self.pinned and (not self.vendors or vendor in self.vendors)

    def fits(self, vendor: str, mode: Mode) -> bool:
        """Whether the operand is to run for a GPU of this vendor in this mode."""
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
