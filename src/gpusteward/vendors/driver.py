"""What the agent needs from a vendor's hardware code."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from gpusteward.api.node import Depth
from gpusteward.host.base import Host
from gpusteward.host.pci import Function
from gpusteward.vendors.abilities import (
    DriverManager,
    DriverReloader,
    DynamicPartitioner,
    Enumerator,
    HealthEvent,
    Labeler,
    LoadTester,
    Partitioner,
    Repairer,
    SharingDaemon,
    Telemetry,
    TenantIsolator,
    VgpuManager,
)
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.common.telemetry import Measured, Series
from gpusteward.vendors.common.tools import Tool
from gpusteward.vendors.types import (
    ContainerEdits,
    Device,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    HostContext,
    PollResult,
)


class Driver(ABC):
    """Finds, describes and probes one vendor's GPUs.

    Only the abstract methods are required. The others have defaults that suit a plain GPU, and
    each optional ability is None unless the vendor has it.
    """

    name: str
    pci_id: int  # the PCI vendor id
    pci_classes: tuple[int, ...]
    drivers: tuple[str, ...]  # the kernel drivers that serve containers
    # Other kernel drivers that take a GPU by default, and not by anyone's choice.
    unfit_drivers: tuple[str, ...] = ()
    deepest: Depth  # the deepest check that a probe can make with no runtime on the host
    whole_gpu_resource: str  # the resource name of an undivided GPU
    plugin_sockets: Mapping[str, str] = {}  # those of the vendor's own device plugin, by resource
    dra_driver: str = ""  # the name of the vendor's own DRA driver for GPUs
    control_device: str = ""  # a device file that shows the driver even where there is no /sys
    compute_device: str = ""  # a device file that compute needs besides the GPUs' DRM nodes
    uevent_subsystems: tuple[str, ...] = ()  # its driver's own, whose events may concern GPUs
    layout_field: str = ""  # the field of a profile's rule that divides its GPUs
    sets_vfs: bool = False  # the agent creates its GPUs' VFs as a rule's `sriov` asks
    stops_services: bool = False  # a change of its layouts may stop services of the host
    # How its device plugin's resources for GPUs begin, after the domain.
    resource_prefixes: tuple[str, ...] = ("gpu",)
    replica_mark: str = "::"  # stands before the number in a replica's id
    exporter: str = ""  # the operand of the vendor's own metrics exporter

    partitioner: Partitioner | None = None
    dynamic_partitioner: DynamicPartitioner | None = None
    vgpu_manager: VgpuManager | None = None
    sharing_daemon: SharingDaemon | None = None
    driver_manager: DriverManager | None = None
    reloader: DriverReloader | None = None
    repairer: Repairer | None = None
    isolator: TenantIsolator | None = None
    labeler: Labeler | None = None
    telemetry: Telemetry | None = None
    load_tester: LoadTester | None = None
    enumerator: Enumerator | None = None

    @abstractmethod
    def poll(self, context: HostContext, functions: Sequence[Function]) -> PollResult:
        """Read the few files that show when a discovery is outdated. It runs in a thread."""

    @abstractmethod
    async def discover(self, context: HostContext, functions: Sequence[Function]) -> Discovery:
        """Describe those of `functions` that are reachable and bound to one of `drivers`."""

    @abstractmethod
    async def probe(
        self, host: Host, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, depth: Depth
    ) -> CheckResult:
        """Check one device, with exactly the edits that a pod would get. May raise TaskError."""

    @abstractmethod
    def model_name(self, host: Host, function: Function) -> str:
        """Return a GPU's model without its driver's help. Empty if that cannot be done."""

    @abstractmethod
    def passthrough_names(self, host: Host, function: Function, group: int) -> tuple[str, str]:
        """Return the device id and the resource name of a function that is bound to VFIO."""

    def unsupported_board(self, host: Host) -> str:
        """Say so if the host has a GPU of this vendor that is not a PCI device. It blocks."""
        return ""

    def parse_log_line(self, line: str) -> HealthEvent | None:
        """Return the GPU error that one message of the kernel's log reports. No I/O."""
        return None

    def forget_errors(self, host: Host, address: str) -> None:
        """Stop counting the errors so far against a GPU that its driver has reset by itself.

        It is for error counts that outlast a reset, and asks no hardware.
        """
        return

    def makes_vfs(self, host: Host, function: Function) -> bool:
        """Whether the driver can make the VFs that `sriov_totalvfs` promises. It blocks."""
        return True

    def dev_char_links(self, host: Host, nodes: Sequence[DeviceNode], *, write: bool) -> list[str]:
        """Check the /dev/char links of nodes that udev does not know; with `write`, correct them.

        Return a sentence for each link that stays wrong. It blocks, and runs in every pass.
        """
        return []

    async def memory_shortage(self, host: Host, gpu: DiscoveredGpu, device: Device) -> str:
        """Say why no check may run beside a device's present users. Empty if a check may.

        The agent asks only on hosts where the probe runs no compute kernel. Elsewhere the probe
        finds this out itself.
        """
        return ""

    def memory_users(self, host: Host, device: Device) -> set[int]:
        """Return the pids that have memory on a device, even with its node closed. It blocks."""
        return set()

    def compat_metrics(self, measured: Measured) -> Iterable[Series]:
        """Return a GPU's readings under the names of the vendor's own exporter. No I/O."""
        return ()

    def tool(self, context: HostContext) -> Tool | None:
        """Find the vendor's own command-line tool, for `validate --cross-check`. It blocks."""
        return None


def working(vendor: Driver, functions: Sequence[Function]) -> list[Function]:
    """Return the functions that are reachable and bound to one of the vendor's own drivers."""
    return [
        function
        for function in functions
        if function.reachable and function.driver in vendor.drivers
    ]
