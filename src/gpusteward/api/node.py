"""GPUNode: what is asked of one node, and what its agent sees."""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api import placeholders
from gpusteward.api.conditions import Conditions
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import (
    MAX_EVENTS,
    GpuEvent,
    MaintenanceRequest,
    RepairHold,
    RepairStatus,
    StrandedPod,
)
from gpusteward.api.labels import STARTUP_TAINT
from gpusteward.api.layouts import (
    DEVICE_PLUGIN,
    AllocationMethod,
    MigStatus,
    NamingStrategy,
    PartitionStatus,
    Share,
    Slice,
)
from gpusteward.api.meta import Message, Metadata, Model, Time, doc, keyed_by, schema
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.policy import Checks, Duration, Healing, ResourceNames, TaintKey, Validation
from gpusteward.api.profile import Mode
from gpusteward.api.rollout import NodeRollout, Offering
from gpusteward.api.steps import DisruptionGrant, DisruptionRequest, Step
from gpusteward.api.vendor_settings import Injection, IntelNodeSettings, RdmaSettings

Result = Literal["Pass", "Fault", "CouldNotCheck"]
Depth = Literal["bus", "nodes", "driver", "compute"]
State = Literal["pending", "success", "failed"]

MAX_WARNINGS = 32
MAX_ORPHANS = 256  # of a status's orphans, and of its stranded pods


# The fields of a NodeSpec that act without a step, each with its name in the policy.
STEPLESS_SETTINGS = {
    "checks": "validation.checks",
    "isolate_tenants": "validation.isolateTenants",
    "resource_names": "resourceNames",
    "injection": "nvidia.injection",
    "rdma": "nvidia.rdma",
    "extras": "intel",
}


class NodeSpec(Model, frozen=True):
    """The request for this node. The controller resolves it from the policy, and undoes edits."""

    injection: Annotated[Injection, doc("How containers are given NVIDIA GPUs.")] = "auto"
    runtime: Annotated[str, doc("The container runtime, as the Node reports it.")] = ""
    probe_interval: Annotated[Duration, doc("How often an idle GPU is proven again.")] = (
        Validation().interval
    )
    startup_taint: Annotated[TaintKey, doc("The taint to lift.")] = STARTUP_TAINT
    keep_tainted: Annotated[bool, doc("Set it whenever no GPU is usable.")] = False
    between_tenants: Annotated[bool, doc("Prove a GPU again before a new pod starts.")] = True
    isolate_tenants: Annotated[bool, doc("Have the driver clear what a process leaves.")] = True
    checks: Checks = ()
    healing: Healing | None = None
    held_remedies: Annotated[
        tuple[RepairHold, ...], doc("Troubles whose remedy is tried on another node first.")
    ] = ()
    orders: MaintenanceRequest = MaintenanceRequest()
    rdma: RdmaSettings = RdmaSettings()
    resource_names: ResourceNames = ()
    extras: IntelNodeSettings = IntelNodeSettings()
    purpose: DesiredConfig = DesiredConfig()
    refusal: Annotated[Message, doc("Why the node's labels cannot be followed.")] = ""
    notes: Annotated[tuple[Message, ...], doc("Labels that others have overridden.")] = ()
    paused: Annotated[bool, doc("Keep serving and checking, and change nothing.")] = False
    observe_only: Annotated[bool, doc("Check and report, and do nothing else.")] = False
    rollout: NodeRollout = NodeRollout()
    operands: Annotated[tuple[OperandUse, ...], doc("The operands that the node may run.")] = ()
    deployed: Annotated[
        tuple[str, ...], doc("Of those, the ones that have a pod here, or may soon have.")
    ] = ()
    builds: Annotated[tuple[Build, ...], doc("What runs of those that are drivers.")] = ()
    grant: DisruptionGrant | None = None

    @property
    def is_read_only(self) -> bool:
        """Whether nothing on the node may be changed or evicted."""
        return self.paused or self.observe_only


class Verdict(Model, frozen=True):
    """The outcome of the checks. Absent while they are under way."""

    result: Annotated[Result, doc("Only Pass is offered. CouldNotCheck does not blame the GPU.")]
    depth: Annotated[Depth, doc("The deepest check reached: bus, nodes, driver or compute.")]
    reason: Annotated[str, doc("The cause, as one word.")]
    message: Annotated[Message, doc("The cause, for people.")]
    deferred: Annotated[tuple[Depth, ...], doc("Checks put off because the GPU is busy.")] = ()
    fingerprint: Annotated[str, doc("A digest of all that the verdict depends on.")] = ""
    since: Annotated[Time, doc("When this verdict was first reached.")] = ""


class DeviceStatus(Model, frozen=True):
    """A whole GPU or a partition, as the kubelet knows it."""

    id: Annotated[str, doc("The device id.")]
    resource: Annotated[str, doc("The resource that it is counted under, or its DeviceClass.")]
    healthy: Annotated[bool, doc("Whether it holds a passing verdict.")]
    selector: Annotated[str, doc("For a VM's device: its PCI ids, or its mdev type's name.")] = ""
    mediated: Annotated[bool, doc("A VM gets it as a mediated device, not as a PCI one.")] = False
    names: Annotated[
        tuple[str, ...], doc("The vendor's name for it, and then any that tells its size.")
    ] = ()
    share: Share = Share()
    holders: Annotated[tuple[str, ...], doc("The pods that hold it or a replica of it.")] = ()
    held_replicas: Annotated[
        dict[str, tuple[int, ...]], doc("If it is shared, the replicas that each of them has.")
    ] = field(default_factory=dict)
    claim: Annotated[str, doc("The ResourceClaim that has it, as namespace/name.")] = ""


class PciStatus(Model, frozen=True):
    """Where a GPU sits on the PCI bus."""

    lost: Annotated[bool, doc("It is off the bus.")] = False
    console: Annotated[bool, doc("The machine's console is on it.")] = False
    parent: Annotated[str, doc("For a virtual function, its physical one.")] = ""
    vfs: Annotated[int, doc("How many virtual functions are enabled.")] = 0
    max_vfs: Annotated[int, doc("How many it can have.")] = field(default=0, name="maxVFs")
    driver_override: Annotated[str, doc("The only driver that may take it.")] = ""
    iommu_group: Annotated[int | None, doc("Absent without an IOMMU.")] = None
    companions: Annotated[
        dict[str, str], doc("The card's other functions, such as audio, and their drivers.")
    ] = field(default_factory=dict)
    neighbours: Annotated[
        dict[str, str], doc("Other devices in its IOMMU group, and their drivers.")
    ] = field(default_factory=dict)


class DaemonStatus(Model, frozen=True):
    """The MPS control daemon that a GPU is shared through."""

    replicas: Annotated[int, doc("How many clients it is set up for. Absent: there is none.")] = 0
    problem: Annotated[Message, doc("Why it does not answer, or why there can be none.")] = ""
    stopping: Annotated[bool, doc("It has been told to stop.")] = False


UnifiedMemory = Annotated[int, doc("The host's memory, if it computes in that.")]


class LayoutCapabilities(Model, frozen=True):
    """What a GPU's own driver last said of its layouts. The fields are those of the GPU."""

    memory_mib: Annotated[int, doc("Its own memory.")] = field(default=0, name="memoryMiB")
    width: Annotated[int, doc("The room that its slices are placed in.")] = 0
    mig: MigStatus | None = None
    partition: PartitionStatus | None = None
    unified_memory_mib: UnifiedMemory = field(default=0, name="unifiedMemoryMiB")


class GPUStatus(Model, frozen=True):
    """One GPU."""

    address: Annotated[str, doc("The PCI address.")]
    vendor: Annotated[str, doc(f"{placeholders.VENDOR_NAMES}.")]
    index: Annotated[int, doc("Its place among this vendor's GPUs, in address order.")]
    device_id: Annotated[str, doc("The PCI device id.")] = field(default="", name="deviceID")
    uuid: Annotated[str, doc("The vendor's unique id.")] = ""
    former_uuid: Annotated[
        str, doc("The id of a partition that it once went by. Rules and annotations may name it.")
    ] = field(default="", name="formerUUID")
    model: Annotated[str, doc("The product name.")] = ""
    memory_mib: Annotated[int, doc("Its own memory.")] = field(default=0, name="memoryMiB")
    unified_memory_mib: UnifiedMemory = field(default=0, name="unifiedMemoryMiB")
    numa_node: Annotated[int | None, doc("The nearest NUMA node.")] = None
    driver: Annotated[str, doc("The kernel driver that holds it.")] = ""
    driver_version: Annotated[str, doc("That driver's version.")] = ""
    pci: PciStatus = PciStatus()
    mode: Annotated[
        Mode | None, doc("What it serves, or is being made to. Absent if it is left alone.")
    ] = None
    in_service: Annotated[bool, doc("It is set up for that mode, and is offered if proven.")] = (
        False
    )
    allocation: Annotated[AllocationMethod, doc("How pods get it. Absent: devicePlugin.")] = (
        DEVICE_PLUGIN
    )
    on_demand: Annotated[bool, doc("Its partitions are made as they are claimed.")] = False
    claimed: Annotated[bool, doc("gpusteward changed its binding, and will undo that.")] = False
    left_alone: Annotated[Message, doc("Why the GPU is not managed.")] = ""
    layout: Annotated[str, doc("How it is partitioned, if it can be.")] = ""
    width: Annotated[int, doc("The room that its slices are placed in.")] = 0
    slices: Annotated[tuple[Slice, ...], doc("Its hardware partitions.")] = ()
    mig: MigStatus | None = None
    partition: PartitionStatus | None = None
    recalled: LayoutCapabilities | None = None
    naming: Annotated[NamingStrategy, doc("The strategy that its devices are named by.")] = "auto"
    mixed: Annotated[bool, doc("By that, they are named after their sizes.")] = False
    merged: Annotated[bool, doc("Its devices are offered as one, under its UUID.")] = False
    daemon: DaemonStatus | None = None
    vgpus: Annotated[dict[str, int], doc("Its vGPUs, by type.")] = field(default_factory=dict)
    vgpu_types: Annotated[
        dict[str, int] | None, doc("How many of each type fit, once a vGPU driver has said.")
    ] = None
    reset_with: Annotated[
        tuple[str, ...], doc("The other GPUs that a reset of this one takes with it.")
    ] = ()
    verdict: Verdict | None = None
    repairs: RepairStatus | None = None
    devices: Annotated[tuple[DeviceStatus, ...], doc("What it offers.")] = ()
    holders: Annotated[tuple[str, ...], doc("The pods that hold it, as namespace/name.")] = ()
    monitors: Annotated[tuple[str, ...], doc("The pods that monitor its vendor's GPUs.")] = ()

    @property
    def uuids(self) -> set[str]:
        """The GPU's present and former UUIDs, in lower case."""
        return {uuid.lower() for uuid in (self.uuid, self.former_uuid) if uuid}

    @property
    def title(self) -> str:
        """The GPU as messages name it."""
        return f"{self.vendor} GPU {self.index} ({self.address})"

    @property
    def usable(self) -> bool:
        """Whether the GPU has passed its checks."""
        return self.verdict is not None and self.verdict.result == "Pass"


class DriverStatus(Model, frozen=True):
    """One vendor's driver."""

    vendor: Annotated[str, doc(f"{placeholders.VENDOR_NAMES}.")]
    mode: Annotated[Mode | None, doc("What it serves. Absent if none is installed.")] = None
    on_host: Annotated[bool, doc("It is part of the host, so no operand brings one.")] = False
    ready: Annotated[bool, doc("It is loaded, and has finished starting.")] = False
    in_the_way: Annotated[
        tuple[str, ...], doc("Modules and mounts that a new driver container would meet.")
    ] = ()
    version: Annotated[str, doc("The loaded module's, if a container may bring it.")] = ""
    digest: Annotated[str, doc("The digest of the build that loaded it, if a container did.")] = ""
    awaits: Annotated[Message, doc("What a driver container cannot start without.")] = ""
    needs_reload: Annotated[
        bool, doc("gpusteward has unbound one of its GPUs, so none computes until it is reloaded.")
    ] = False
    cannot_reload: Annotated[Message, doc("Why its module cannot be reloaded from the host.")] = ""


Count = Annotated[int, schema(minimum=0, maximum=65536)]


class ResourceStatus(Model, frozen=True):
    """One device list that the kubelet has been sent."""

    name: Annotated[str, doc("The resource name.")]
    capacity: Annotated[Count, doc("Devices in the list.")]
    allocatable: Annotated[Count, doc("Healthy devices in the list.")]
    confirmed: Annotated[str, doc("Identifies the list, once the kubelet has confirmed it.")] = ""


class DraSupport(Model, frozen=True):
    """What the cluster and the node lack for DRA. Absent until a GPU is asked to use it."""

    obstacle: Annotated[Message, doc("Why no GPU can be offered through it.")] = ""
    on_demand_obstacle: Annotated[Message, doc("Why none can be divided on demand.")] = ""


class NodeStatus(Model, frozen=True):
    """What the agent last saw. The Node's conditions also tell whether the agent is alive."""

    boot_id: Annotated[str, doc("The boot that this status is from.")] = field(
        default="", name="bootID"
    )
    observed_generation: Annotated[int, doc("The generation that this status answers.")] = 0
    state: Annotated[State | None, doc("Whether the node has reached its request.")] = None
    mode: Annotated[Mode | None, doc("The mode that the node is in, or is going to.")] = None
    summary: Annotated[str, doc("Usable GPUs out of those expected, such as 7/8.")] = ""
    injection: Annotated[Message, doc("The NVIDIA injection in use, and why.")] = ""
    gpus: Annotated[tuple[GPUStatus, ...], doc("Every GPU, lost ones included.")] = ()
    drivers: Annotated[tuple[DriverStatus, ...], doc("The drivers of those GPUs.")] = ()
    steps: Annotated[tuple[Step, ...], doc("What is left to do, in order.")] = ()
    ask: DisruptionRequest | None = None
    operands: Annotated[
        tuple[str, ...] | None, doc("The operands to run now. Absent until that is known.")
    ] = None
    resources: Annotated[
        tuple[ResourceStatus, ...], doc("What is offered."), keyed_by("name"), schema(maxItems=128)
    ] = ()
    dra: DraSupport | None = None
    claimable: Annotated[int, doc("How many devices its ResourceSlices list.")] = 0
    orphans: Annotated[
        tuple[str, ...],
        doc("The UIDs of pods that cannot start, as their claim's device is gone or broken."),
        schema(maxItems=MAX_ORPHANS),
    ] = ()
    stranded: Annotated[
        tuple[StrandedPod, ...],
        doc("The pods that hold a device which has failed, or on which they cannot start."),
        schema(maxItems=MAX_ORPHANS),
    ] = ()
    offering: Offering = Offering()
    labels: Annotated[
        dict[str, str] | None,
        doc("The labels that describe the GPUs. Absent until they are known."),
        schema(maxProperties=512),
    ] = None
    annotations: Annotated[
        dict[str, Annotated[str, schema(maxLength=32768)]],
        doc("The annotations that describe them. They are known when the labels are."),
        schema(maxProperties=8),
    ] = field(default_factory=dict)
    stopped_services: Annotated[
        tuple[str, ...], doc("The host's services that are held stopped for a change.")
    ] = ()
    warnings: Annotated[
        tuple[Message, ...], doc("Flaws that cost no GPU."), schema(maxItems=MAX_WARNINGS)
    ] = ()
    news: Annotated[
        tuple[GpuEvent, ...], doc("The latest faults and repairs."), schema(maxItems=MAX_EVENTS)
    ] = ()
    checkpoint: Annotated[
        str,
        doc(
            "The agent's own copy of its records, requests and claims, for when its disk has none."
        ),
    ] = ""
    conditions: Conditions = ()


class GPUNode(Model, frozen=True):
    """The GPUs of the Node of the same name."""

    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus | None = None
