"""What a vendor's `Driver` is given and what it reports: GPUs, devices and container edits."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gpusteward.api.layouts import MigStatus, PartitionStatus, Slice
from gpusteward.api.node import DaemonStatus
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.api.vendor_settings import IntelNodeSettings, RdmaSettings
from gpusteward.host.base import Host
from gpusteward.host.devices import Numbers
from gpusteward.host.pci import Function
from gpusteward.host.tasks import TaskError, TaskTimeoutError, View
from gpusteward.vendors.check_result import CheckResult, unchecked

# For a task or a driver's program. Without persistence mode, starting NVIDIA's driver takes
# several seconds for each GPU.
TASK_TIMEOUT = 90.0
_LOADER_FOLDERS = ("/usr/lib64", "-linux-gnu")  # how the folders that a loader searches end


@dataclass(frozen=True)
class DeviceNode:
    """A file in /dev that a container is given."""

    key: str  # its role in its device, such as render, which renumbering leaves alone
    path: str  # in the container
    source: str  # on the host
    numbers: Numbers | None = None  # None if the kernel has no such device
    # The permission bits that it must at least have. They are no part of a fingerprint.
    mode: int | None = field(default=None, repr=False)
    # These two matter only to injection: the group that may open it if not everyone may, and a
    # second path that the host has for it.
    group: int | None = field(default=None, repr=False, compare=False)
    alias: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Mount:
    """A file that a container is given. The fields are those of `DeviceNode`."""

    key: str
    path: str
    source: str
    read_only: bool = True


@dataclass(frozen=True)
class ContainerEdits:
    """What a container needs from the host to use a device, as in CDI's `containerEdits`."""

    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    # No vendor's runtime knows of these two, so they are given under every injection method.
    folders: tuple[Mount, ...] = ()  # their sources never change
    env: tuple[tuple[str, str], ...] = ()

    def __add__(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            self.nodes + other.nodes,
            self.mounts + other.mounts,
            self.folders + other.folders,
            self.env + other.env,
        )

    @property
    def items(self) -> tuple[DeviceNode | Mount, ...]:
        return self.nodes + self.mounts

    def view(self, **env: str) -> View:
        """Return these edits as a task's view, so that a probe sees what a pod would."""
        files = ((*mount.path.rsplit("/", 1), mount.source) for mount in self.mounts)
        libraries = {
            name: source for folder, name, source in files if folder.endswith(_LOADER_FOLDERS)
        }
        nodes = {node.path: node.source for node in self.nodes}
        folders = {folder.path: folder.source for folder in self.folders}
        return View(nodes, libraries, dict(self.env) | env, folders)


@dataclass(frozen=True)
class VfioDevice:
    """A device for a VM, as KubeVirt identifies it."""

    address: str  # a PCI address, or a mediated device's UUID
    selector: str  # such as 10DE:2236, or NVIDIA A10-12Q for a mediated device
    mediated: bool = False
    vgpu_type: str = ""  # such as A10-12Q


@dataclass(frozen=True)
class Device:
    """What a pod can ask for: a whole GPU or a partition of one."""

    id: str
    resource: str
    edits: ContainerEdits = ContainerEdits()
    resource_if_mixed: str = ""  # its name beside devices of another size; empty if it has none
    vfio: VfioDevice | None = None  # only if it is for a VM
    traits: Mapping[str, str] = field(default_factory=dict)  # for the vendor's own use
    memory_mib: int = 0  # if it is a partition

    @property
    def names(self) -> tuple[str, ...]:
        """Every resource name that the device can have."""
        return tuple(filter(None, (self.resource, self.resource_if_mixed)))


@dataclass(frozen=True)
class Placement:
    """A partition that can be made and removed while its neighbours work."""

    partition: Slice
    memory_mib: int
    counters: Mapping[str, int]  # what it takes of its GPU's shared counters


@dataclass(frozen=True)
class DiscoveredGpu:
    """One GPU or virtual function, as its vendor's code finds it."""

    function: Function
    uuid: str = ""
    model: str = ""
    memory_mib: int = 0
    driver_version: str = ""
    layout: str = ""  # differs whenever its partitions do
    devices: tuple[Device, ...] = ()
    # What else of the GPU a process can have open, even if the GPU has no devices.
    nodes: tuple[DeviceNode, ...] = ()
    links: Mapping[str, int] = field(default_factory=dict)  # NVLink or xGMI, by the peer's address
    problem: CheckResult | None = None  # known without a probe
    shortfall: str = ""  # a message, if the layout promises more devices than exist
    driver_mode: Mode = CONTAINER  # what its driver serves now
    vgpu_types: Mapping[str, int] = field(default_factory=dict)  # how many of each fit, by name
    width: int = 0  # these four are as in GPUStatus
    slices: tuple[Slice, ...] = ()
    mig: MigStatus | None = None
    partition: PartitionStatus | None = None
    daemon: DaemonStatus | None = None
    reset_with: tuple[str, ...] = ()  # the other GPUs that its reset takes with it
    reset_stops: tuple[str, ...] = ()  # GPUs that are not reset with it, but whose work stops
    cannot_reset: str = ""  # why it has no means of reset here
    architecture: str = ""
    placements: tuple[Placement, ...] = ()  # smallest first, and each size's best places first
    shared_counters: Mapping[str, int] = field(default_factory=dict)  # what the placements use up
    unified_memory_mib: int = 0  # the host's memory, if the GPU computes in that

    @property
    def usable_memory_mib(self) -> int:
        """The host's memory if the GPU uses that, or else its own. 0 with no driver."""
        return self.unified_memory_mib or self.memory_mib


@dataclass(frozen=True)
class Toolkit:
    """A vendor's container toolkit: its CDI kind, its hooks, and its runtime's variable."""

    cdi_kind: str
    hook_program: str | None  # on the host, if it is installed
    hook_name: str
    hooks: tuple[tuple[str, ...], ...]  # the arguments of each call
    list_variable: str  # tells the vendor's runtime which devices to add
    list_nothing: str  # that variable's value for no devices
    env_without_hooks: tuple[tuple[str, str], ...] = ()  # makes up for hooks that do not run


@dataclass(frozen=True)
class Discovery:
    """All that `Driver.discover` finds of one vendor on a node."""

    gpus: tuple[DiscoveredGpu, ...] = ()
    common_edits: ContainerEdits = ContainerEdits()  # needed once with any of the devices
    toolkit: Toolkit | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    computes: bool = False  # a runtime is installed with which a probe can compute
    needs_reload: bool = False  # these two are as in DriverStatus
    cannot_reload: str = ""


@dataclass(frozen=True)
class PollResult:
    """Cheap readings that change whenever a discovery is out of date.

    They go into stored fingerprints. So they hold only strings, numbers and plain tuples, and
    nothing whose text depends on the name of a class or a field.
    """

    driver: Hashable  # a change voids every verdict
    layouts: Mapping[str, str] = field(default_factory=dict)  # by address; voids that GPU's
    hints: Hashable = None  # a change only calls for a new discovery


@dataclass(frozen=True)
class HostContext:
    """The host, and the policy's settings that hardware code needs."""

    host: Host
    driver_root: str  # where a driver container mounts its root on the host
    extras: IntelNodeSettings = field(default_factory=IntelNodeSettings)
    rdma: RdmaSettings = field(default_factory=RdmaSettings)
    # Whether discovery may write, to query a driver or to clean up after an interrupted step.
    may_write: bool = False


def task_failure(what: str, error: TaskError) -> CheckResult:
    """Return the result of a check whose task hung or crashed."""
    reason = "DriverUnresponsive" if isinstance(error, TaskTimeoutError) else "ProbeCrashed"
    return unchecked("nodes", reason, f"{what}: {error}")
