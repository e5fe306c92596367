"""The optional abilities of a `Driver`, each a protocol that an object or a module can meet.

A method that changes the host raises HostError, and is safe to repeat.
"""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import NamingStrategy, Share, Slice
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.profile import Mode, Rule
from gpusteward.api.steps import Step
from gpusteward.host.base import Host
from gpusteward.host.launch import Launcher
from gpusteward.host.pci import Function
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common.load_tests import LoadResult, LoadTest
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
)


class VgpuManager(Protocol):
    """Divides a GPU into typed vGPUs. Its VFs are a means to that, and not GPUs of their own."""

    async def set_vgpus(
        self, context: HostContext, gpu: DiscoveredGpu, counts: Mapping[str, int]
    ) -> None:
        """Bring an idle GPU to exactly these vGPUs. With none, its VFs go too."""

    def default_vgpus(self, types: Mapping[str, int]) -> dict[str, int]:
        """Choose the vGPUs of a GPU that has these types, if none are requested. No I/O."""

    def vgpu_misfit(self, gpu: GPUStatus, counts: Mapping[str, int]) -> str:
        """Say why a GPU that has these types cannot have so many; empty if it can. No I/O."""

    def only_adds_vgpus(self, gpu: GPUStatus, counts: Mapping[str, int]) -> bool:
        """Whether a GPU has vGPUs, and `set_vgpus` would leave them all as they are. No I/O."""


@dataclass(frozen=True)
class LayoutPlan:
    """The steps that bring one vendor's GPUs to their desired partitions, and the outcome."""

    steps: tuple[Step, ...] = ()  # each is a ReloadDriver or a Partition
    # By address, the `resource_if_mixed` of the devices that each GPU ends up with.
    names: Mapping[str, Set[str]] = field(default_factory=dict)
    services: tuple[str, ...] = ()  # of the host, to stop while a disruptive step is left
    warnings: tuple[str, ...] = ()
    empty: Set[str] = frozenset()  # the addresses of GPUs that are asked to have no devices
    on_demand: Set[str] = frozenset()  # those of `empty` that claims are to partition


class Partitioner(Protocol):
    """Divides a GPU into devices for containers."""

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
    ) -> LayoutPlan:
        """Plan the steps to the desired partitions, or raise RefusalError. No I/O.

        `rules` has the profile's rule, or an empty rule, for each GPU that is to serve containers.
        Other GPUs must not be changed. A GPU that its driver has not described gets no step yet.
        """

    async def partition(self, context: HostContext, step: Step) -> None:
        """Take one step of a `LayoutPlan`, starting from whatever the hardware shows now."""


class DriverReloader(Protocol):
    """Tracks a kernel module that must be reloaded after any GPU is unbound from it.

    Until then, compute is stopped on all its GPUs. `Partitioner.partition` takes every ReloadDriver
    step. A step that names no modes keeps the GPUs' own.
    """

    module: str

    async def before_unbind(self, context: HostContext) -> None:
        """Check that no process computes. Discovery then says `needs_reload`, until a reload."""


class DynamicPartitioner(Protocol):
    """Makes and removes single partitions for claims, on GPUs that report `placements`."""

    async def set_partitions(
        self, context: HostContext, address: str, places: Sequence[Slice]
    ) -> None:
        """Bring a GPU to exactly these partitions. Those that exist already keep running."""


@dataclass(frozen=True)
class AdvertisedDevice:
    """A device as it is advertised to the kubelet."""

    gpu: DiscoveredGpu
    device: Device  # under the name that it has unless it is renamed
    resource: str
    share: Share


@dataclass(frozen=True)
class MonitorDevice:
    """An extra device for monitoring pods. It gives access to other devices, and holds none."""

    device: Device  # with only the edits that it adds to theirs
    covers: tuple[str, ...]  # the ids of those devices


@dataclass(frozen=True)
class NodeLabels:
    """What a `Labeler` wants on the Node, and the monitoring devices that it adds."""

    labels: Mapping[str, str]  # in place of `Discovery.labels`
    annotations: Mapping[str, str] = field(default_factory=dict)
    monitor_devices: tuple[MonitorDevice, ...] = ()


class Labeler(Protocol):
    """Builds the labels and annotations that depend on which devices are advertised."""

    def present(
        self,
        discovery: Discovery,
        offerings: Sequence[AdvertisedDevice],
        naming: NamingStrategy,
        spec: NodeSpec,
    ) -> NodeLabels:
        """Return the vendor's labels for these advertised devices. No I/O.

        `naming` is the strategy in force, so with auto all devices are alike. A GPU that is lost,
        or not discovered yet, has devices with only an id and their names.
        """


class SharingDaemon(Protocol):
    """Runs several pods' work on a whole GPU at once, through a daemon in an operand's pod."""

    daemon_operand: str
    daemon_processes: tuple[str, ...]  # the names of the processes that `stop_daemon` ends

    def most_clients(self, gpu: GPUStatus) -> int:
        """Return the most replicas that the daemon can serve on a GPU. No I/O."""

    async def start_daemon(
        self, context: HostContext, gpu: DiscoveredGpu, shared: ContainerEdits, replicas: int
    ) -> None:
        """Set an idle GPU up, and request its daemon. Discovery then shows that as `daemon`."""

    async def stop_daemon(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        """Stop a GPU's daemon, wait until it is gone, and leave the GPU as it was before."""

    async def supervise(self, host: Host, launcher: Launcher, *, multi_user: bool) -> None:
        """Run the requested daemons until cancelled. This is the operand's main function."""


@dataclass(frozen=True)
class Installation:
    """The state of a vendor's driver on one node."""

    mode: Mode | None = None  # what the driver that is installed serves; None if there is none
    on_host: bool = False  # it is part of the host, so no driver container is wanted
    ready: bool = False  # it is loaded, and has finished starting
    in_the_way: tuple[str, ...] = ()  # modules and mounts that block a new driver container
    # The contents, by path, of the files that tell the vendor's containers that it is ready.
    ready_files: Mapping[str, str] = field(default_factory=dict)
    libraries: str = ""  # the folder of its libraries on the host
    version: str = ""  # these three are as in DriverStatus
    digest: str = ""
    awaits: str = ""
    root: str = "/"  # in which its programs run
    env: Mapping[str, str] = field(default_factory=dict)  # which they need there


class DriverManager(Protocol):
    """Detects and unloads a driver that is not part of the kernel, and that a pod may install."""

    ready_file_paths: tuple[str, ...]  # every file that `Installation.ready_files` can name
    # The names of the processes that `release` makes let go of a GPU.
    releasing_processes: tuple[str, ...]

    def installation(self, context: HostContext) -> Installation:
        """Return the driver's state. It reads a few files, and runs in a thread at every poll."""

    async def clear(self, context: HostContext) -> None:
        """Remove what `Installation.in_the_way` lists, once no driver container runs."""

    async def release(self, context: HostContext, function: Function) -> None:
        """Make the driver and its daemons let go of a GPU that is about to be unbound."""

    async def adopt(self, context: HostContext, function: Function) -> None:
        """Make the device nodes of a GPU that has come back to the driver."""


# application: not the GPU's fault. recoverable: it needs a reset. fatal: that will not do.
# passing: the driver has dealt with it, which a new probe must confirm.
Severity = Literal["application", "passing", "recoverable", "fatal"]


@dataclass(frozen=True)
class HealthEvent:
    """A GPU error or reset that a driver has written to the kernel's log."""

    address: str
    severity: Severity
    reason: str  # one of `reasons`
    message: str  # names the code, and not the GPU
    code: int = field(default=0, compare=False)  # where the driver numbers its errors


class Repairer(Protocol):
    """Repairs device nodes, and resets GPUs."""

    async def mend_nodes(self, context: HostContext, functions: Sequence[Function]) -> None:
        """Load missing modules, and make the device nodes right. It harms no running workload."""

    async def reset(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        """Reset an idle GPU, and with it those of `reset_with`. Leave it on its driver."""


class TenantIsolator(Protocol):
    """Has the driver clear what one process leaves on a device, before the next can read it."""

    async def clear_device(self, host: Host, gpu: DiscoveredGpu, device: Device) -> None:
        """Clear a device between two tenants, within seconds. It changes no setting."""

    def isolate_processes(
        self, host: Host, gpu: DiscoveredGpu, shared: Collection[str]
    ) -> list[str]:
        """Have the driver clear the `shared` devices between any two processes. It blocks.

        The same goes for each device that `clear_device` last failed on; return why it failed.
        It runs in a thread at every poll.
        """

    def end_isolation(self, host: Host, gpu: DiscoveredGpu) -> None:
        """Undo `isolate_processes`. It blocks."""


class Telemetry(Protocol):
    """Reads the GPUs' sensors."""

    async def sample(
        self, context: HostContext, gpus: Sequence[DiscoveredGpu]
    ) -> dict[str, Reading]:
        """Return these GPUs' readings by address, opening no other GPU. May raise TaskError."""


class LoadTester(Protocol):
    """Runs the load tests of a burn-in."""

    async def load_test(
        self,
        host: Host,
        test: LoadTest,
        seed: int,
        gpu: DiscoveredGpu,
        devices: Sequence[Device],
        edits: ContainerEdits,
    ) -> LoadResult:
        """Test an idle device of `gpu`; PeerCopy has another GPU's too. May raise TaskError."""


class Enumerator(Protocol):
    """Lists GPUs through their driver, for commands that run in a container or without root."""

    async def enumerate(self, context: HostContext) -> list[Function]:
        """Return the GPUs that this process may use, without sysfs. Raises HostError."""

    async def unprivileged(self, context: HostContext, discovery: Discovery) -> Discovery:
        """Complete a discovery that was made in a container, or by a plain user."""

    def nodes_of(self, context: HostContext, function: Function) -> tuple[DeviceNode, ...]:
        """Return the nodes that the kernel module says are a GPU's own. It blocks."""

    def explain_node(self, node: DeviceNode, verdict: CheckResult) -> CheckResult:
        """Say what a bad device node means on a host where no agent makes it. No I/O."""
