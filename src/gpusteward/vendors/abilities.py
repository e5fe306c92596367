"""What only some vendors can do. A change raises HostError, and is safe to repeat."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.layout import Naming, Share, Slice
from gpusteward.api.node import GPUStatus
from gpusteward.api.policy import Extras
from gpusteward.api.profile import Mode, Rule
from gpusteward.host.base import Host
from gpusteward.host.launch import Launcher
from gpusteward.host.pci import Function
from gpusteward.vendors.check_result import CheckResult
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
        """No I/O. Choose for a GPU that has these types, and of which nothing is asked."""

    def vgpu_misfit(self, gpu: GPUStatus, counts: Mapping[str, int]) -> str:
        """No I/O. Say why a GPU that has these types cannot have so many; empty if it can."""

    def only_adds_vgpus(self, gpu: GPUStatus, counts: Mapping[str, int]) -> bool:
        """No I/O. Whether it has vGPUs, and `set_vgpus` would leave all of them as they are."""


@dataclass(frozen=True)
class LayoutPlan:
    """The way to the partitions that are asked of one vendor's GPUs."""

    steps: tuple[Step, ...] = ()  # each is a ReloadDriver or a Partition
    # By address, the `resource_if_mixed` of the devices that each GPU ends up with.
    names: Mapping[str, Set[str]] = field(default_factory=dict)
    services: tuple[str, ...] = ()  # of the host, to stop while a disruptive step is left
    warnings: tuple[str, ...] = ()
    empty: Set[str] = frozenset()  # the addresses of GPUs that are asked to have no devices
    on_demand: Set[str] = frozenset()  # of those, the ones that claims are to divide


class Partitioner(Protocol):
    """Divides a GPU into devices for containers."""

    def plan_layouts(
        self, gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
    ) -> LayoutPlan:
        """No I/O. Raises RefusalError.

        `rules` has the profile's rule, or an empty one, for each GPU that is to serve containers.
        The others must not be changed. One that its driver has not described gets no step yet.
        """

    async def partition(self, context: HostContext, step: Step) -> None:
        """Take one of those steps, starting from whatever the hardware shows now."""


class DriverReloader(Protocol):
    """Has a kernel driver on which unbinding one GPU stops compute on all, until it is reloaded.

    `partition` takes every ReloadDriver step. One that names no modes keeps the GPUs' own.
    """

    module: str

    async def before_unbind(self, context: HostContext) -> None:
        """See that no process computes. Surveys then say `needs_reload`, until the next load."""


class DynamicPartitioner(Protocol):
    """Has GPUs with `shapes`."""

    async def set_partitions(
        self, context: HostContext, address: str, places: Sequence[Slice]
    ) -> None:
        """Bring a GPU to exactly these partitions. Those that it has already work on."""


@dataclass(frozen=True)
class AdvertisedDevice:
    """A device as containers are offered it."""

    gpu: DiscoveredGpu
    device: Device  # under the name that it has unless it is renamed
    resource: str
    share: Share


@dataclass(frozen=True)
class MonitorDevice:
    """One more thing to offer, which gives a view of other devices and leaves them free."""

    device: Device  # with only the access that it adds to theirs
    covers: tuple[str, ...]  # their ids


@dataclass(frozen=True)
class NodeLabels:
    labels: Mapping[str, str]  # in place of the survey's
    annotations: Mapping[str, str] = field(default_factory=dict)
    monitor_devices: tuple[MonitorDevice, ...] = ()


class Labeler(Protocol):
    """Tells Kubernetes things that depend on what is offered."""

    def present(
        self,
        discovery: Discovery,
        offerings: Sequence[AdvertisedDevice],
        naming: Naming,
        extras: Extras,
    ) -> NodeLabels:
        """No I/O. `naming` is the one in force, so with auto all devices are alike.

        A GPU that is lost, or not surveyed yet, has devices with only an id and their names.
        """


class SharingDaemon(Protocol):
    """Runs several pods' work on a whole GPU at once, through a daemon that an operand keeps."""

    daemon_operand: str
    daemon_processes: tuple[str, ...]  # the names of those that `stop_daemon` ends

    def most_clients(self, gpu: GPUStatus) -> int:
        """No I/O."""

    async def start_daemon(
        self, context: HostContext, gpu: DiscoveredGpu, shared: ContainerEdits, replicas: int
    ) -> None:
        """Set an idle GPU up, and order its daemon. Discoveries then show it as `daemon`."""

    async def stop_daemon(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        """See the daemon gone, and leave the GPU as it was before."""

    async def supervise(self, host: Host, launcher: Launcher, *, multi_user: bool) -> None:
        """Be the operand, until cancelled."""


@dataclass(frozen=True)
class Installation:
    """A vendor's driver on one node."""

    mode: Mode | None = None  # what the driver that is installed serves; None if there is none
    on_host: bool = False  # it is part of the host, so no driver container is wanted
    ready: bool = False  # it is loaded, and has finished starting
    in_the_way: tuple[str, ...] = ()  # modules and mounts that a new driver container would meet
    ready_files: Mapping[str, str] = field(
        default_factory=dict
    )  # files for the vendor's containers
    libraries: str = ""  # their folder on the host
    version: str = ""  # these three are as in DriverStatus
    digest: str = ""
    awaits: str = ""
    root: str = "/"  # in which its programs run
    env: Mapping[str, str] = field(default_factory=dict)  # which they need there


class DriverManager(Protocol):
    """Has a driver that is not part of the kernel, and that a container may bring."""

    ready_file_paths: tuple[str, ...]  # every file that `Installation.ready_files` can name
    releasing_processes: tuple[
        str, ...
    ]  # the names of processes that `release` makes let go of a GPU

    def installation(self, context: HostContext) -> Installation:
        """Read a few files. Called every poll, in a thread."""

    async def clear(self, context: HostContext) -> None:
        """Remove what is in the way, once no driver container runs."""

    async def release(self, context: HostContext, function: Function) -> None:
        """Make the driver and its daemons let go of a GPU that is about to be unbound."""

    async def adopt(self, context: HostContext, function: Function) -> None:
        """Make the device nodes of a GPU that has come back to the driver."""


# application: not the GPU's fault. recoverable: it needs a reset. fatal: that will not do.
# passing: the driver has dealt with it, which a new proof must show.
Severity = Literal["application", "passing", "recoverable", "fatal"]


@dataclass(frozen=True)
class HealthEvent:
    """Something that a driver has written to the kernel's log."""

    address: str
    severity: Severity
    reason: str  # one of `reasons`
    message: str  # names the code, and not the GPU
    code: int = field(default=0, compare=False)  # where the driver numbers its errors


class Repairer(Protocol):
    """Understands its driver's complaints, and has remedies."""

    async def mend_nodes(self, context: HostContext, functions: Sequence[Function]) -> None:
        """Load missing modules, and make the device nodes right. It harms no running workload."""

    async def reset(self, context: HostContext, gpu: DiscoveredGpu) -> None:
        """Reset an idle GPU, and with it those of `reset_with`. Leave it on its driver."""


class TenantIsolator(Protocol):
    """Has a driver that must be told to clear what one process leaves on a device for the next."""

    async def clear_device(self, host: Host, gpu: DiscoveredGpu, device: Device) -> None:
        """Clear a device between two tenants, within seconds. It changes no setting."""

    def isolate_processes(
        self, host: Host, gpu: DiscoveredGpu, shared: Collection[str]
    ) -> list[str]:
        """Have the driver clear the `shared` devices between any two processes. It blocks.

        The same goes for each that `clear_device` last failed on; return why it did.
        Called every poll, in a thread.
        """

    def end_isolation(self, host: Host, gpu: DiscoveredGpu) -> None:
        """Undo `isolate_processes`. It blocks."""


class Telemetry(Protocol):
    """Has sensors."""

    async def sample(
        self, context: HostContext, gpus: Sequence[DiscoveredGpu]
    ) -> dict[str, Reading]:
        """Read these GPUs, by address, and open no other. May raise TaskError."""


class Enumerator(Protocol):
    """Has a driver that lists its GPUs to any process, which the commands use in a container."""

    async def enumerate(self, context: HostContext) -> list[Function]:
        """Return the GPUs that this process may use, without sysfs. Raises HostError."""

    async def unprivileged(self, context: HostContext, discovery: Discovery) -> Discovery:
        """Complete a survey that a container or a plain user has taken."""

    def nodes_of(self, context: HostContext, function: Function) -> tuple[DeviceNode, ...]:
        """Return the nodes that the kernel module says are a GPU's own. It blocks."""

    def explain_node(self, node: DeviceNode, verdict: CheckResult) -> CheckResult:
        """No I/O. Say what a bad device node means on a host where no agent makes it."""
