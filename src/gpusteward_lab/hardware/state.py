"""All that a machine forgets when it restarts. The `kernel` package holds the rules of change."""

import hashlib
import itertools
import random
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import msgspec

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import CharDevice, Folder, Link
from gpusteward_lab.hardware.kmsg import KernelLog
from gpusteward_lab.hardware.mig_profiles import ComputeProfile, GpuInstanceProfile
from gpusteward_lab.hardware.models import AmdModel, Model, NvidiaModel, VgpuType
from gpusteward_lab.hardware.pci_topology import (
    PciFunction,
    build_topology,
    copy_topology,
    iommu_groups,
)
from gpusteward_lab.hardware.spec import MachineSpec, Place

if TYPE_CHECKING:
    from gpusteward_lab.hardware.abi import mps

NVIDIA_VERSION = "550.163.01"  # on the host, and in a driver container that names no other
_BAD_VERSIONS = ".99"  # how those end that load, and then compute wrongly
CUDA_VERSION = 12040
NVIDIACTL_MINOR = 255
MODESET_MINOR = 254
VFIO_MINOR, IOMMUFD_MINOR = 196, 120  # under the major `misc`
DRIVER_ROOT = "/run/nvidia/driver"
# The kernel's list of devices sets these aside for local use. The preload knows the same ranges.
_LOCAL_MAJORS = (*range(120, 128), *range(60, 64))
_FIRST_PID = 3_000_000  # far above those of a full node's real processes

T = TypeVar("T")
Flavour = Literal["compute", "vgpu"]  # NVIDIA's two host drivers


class DeviceNumber(NamedTuple):
    major: int
    minor: int


class Majors(NamedTuple):
    drm: int
    kfd: int
    nvidia: int
    uvm: int
    stale_uvm: int  # what nvidia-uvm had before it was last loaded
    misc: int
    vfio_group: int
    vfio_device: int
    caps: int
    mei: int


def choose_majors(taken: Collection[int] = ()) -> Majors:
    free = [major for major in _LOCAL_MAJORS if major not in taken][: len(Majors._fields)]
    if len(free) < len(Majors._fields):
        raise OSError("this machine's drivers leave too few device numbers for simulated GPUs")
    return Majors(*free)


class DrmDevice(msgspec.Struct, frozen=True):
    card: int
    render: int | None
    slot: int | None = None  # the number of an amdgpu_xcp platform device
    active: bool = True


class ComputeInstance(msgspec.Struct, frozen=True):
    id: int  # within its GPU instance
    profile: ComputeProfile
    start: int
    serial: int  # tells it from an earlier one with the same id


class GpuInstance(msgspec.Struct, frozen=True):
    id: int
    profile: GpuInstanceProfile
    start: int
    serial: int
    computes: tuple[ComputeInstance, ...] = ()


class Gpu(msgspec.Struct, frozen=True):
    """The truth about one GPU."""

    index: int  # among all the node's GPUs, in PCI address order
    address: str
    model: Model
    numa_node: int
    uuid: str  # in NVML's spelling
    unique_id: int  # AMD's serial number
    drm: tuple[DrmDevice, ...] = ()  # the GPU's own, then its partition slots
    minor: int | None = None  # of /dev/nvidiaN
    nvml_index: int | None = None
    driver: str | None = None  # the one that has it now
    mig: bool = False
    mig_pending: bool = False  # the mode after the next reset
    instances: tuple[GpuInstance, ...] = ()
    partition: str | None = None  # AMD's compute mode
    memory_mode: str = ""  # and its memory mode


class Vgpu(NamedTuple):
    type: VgpuType
    parent: str  # the address of the GPU or VF that it was made on
    gpu: str
    instance: int | None = None  # the id of the GPU instance that backs it


class Task(NamedTuple):
    """A process, as /proc shows it."""

    pid: int
    name: str
    cgroup: str
    started: float = 0.0  # on the monotonic clock
    environment: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class OpenFile:
    task: Task
    path: str  # as the process sees it
    number: DeviceNumber
    alive: Callable[[], bool] = lambda: True  # once false, the file counts as closed
    memory: int = 0  # the bytes that its process computes in, on the device that this is a node of


class DevEntry(NamedTuple):
    node: CharDevice | Link | Folder | None  # None hides one that the kernel made
    serial: int


class BootState:
    def __init__(
        self,
        spec: MachineSpec,
        majors: Majors,
        shuffle: int | None,
        wait: Callable[["BootState", Callable[[], object]], None],
        clock: Callable[[], float],
    ) -> None:
        """Begin with no driver loaded. `wait` is how `wait_while` lets other threads in."""
        self.id = str(uuid.uuid4())
        self.spec = spec
        self.majors = majors
        self.clock = clock
        if spec.places:
            self.topology = copy_topology(spec.models, spec.places)
        else:
            self.topology = build_topology(spec.models, gpu_console=spec.gpu_console)
        self._shuffle = shuffle
        self._wait = wait
        self.serials = itertools.count(1)
        self.pids = itertools.count(_FIRST_PID)

        self.modules: dict[str, int] = {}  # the serial of each load
        self.open_files: tuple[OpenFile, ...] = ()
        self.files: dict[str, bytes] = {}  # ordinary ones, under /run
        self.services: dict[str, Task] = {}  # the systemd units that run, by name
        self.dev: dict[str, DevEntry] = {}  # what programs did to a /dev, by path
        self.log = KernelLog(clock)
        self.faults = dict.fromkeys(Fault, frozenset[int]())  # the indices of the GPUs with each
        self.recoveries: dict[int, int] = {}  # by index, how often its driver has reset a GPU
        self.resets = Counter[str]()  # by address, those that a program asked for
        self.kfd_stops = 0  # how often KFD has stopped the queues of all its processes
        self.xcp_devices = 0  # the partition devices that this load of amdgpu has taken
        self.reboot_requests = 0  # that the init system has accepted

        # By PCI address.
        self.functions = {function.address: function for function in self.topology.functions}
        self.gpu_functions = {
            gpu.address: gpu for gpu in self._identify()
        }  # VFs join while enabled
        self.drivers: dict[str, str] = {}
        self.bindings: dict[str, int] = {}  # the serial of each bind
        self.overrides: dict[str, str] = {}
        self.leaving: set[str] = set()  # whose unbind waits for a user
        self.no_autoprobe: set[str] = set()
        self.unbind_locks: set[str] = set()
        self.nps_requests: dict[str, tuple[str, int]] = {}  # the mode, and amdgpu's serial then
        self.meters: dict[str, tuple[float, float, float]] = {}  # when, joules, idle seconds
        self.xcp_configs: dict[str, str] = {}  # the compute mode that amdgpu was last asked about
        self.bad_page_users: dict[str, set[Task]] = {}  # whose buffers may lie on the bad page
        self.sleeping_reads = Counter[str]()  # of the RAS counters, while the GPU had no power
        self.kfd_serials: dict[str, int] = {}  # of when KFD last made the GPU's nodes
        self.kfd_refusals: dict[str, int] = {}  # switches refused for a process that has ended
        self.isolation: dict[str, list[int]] = {}  # amdgpu's enforce_isolation, for each partition
        self.cleaner_shader_runs = Counter[
            tuple[str, int]
        ]()  # of a partition, by amdgpu's cleaner shader

        self.mei: dict[int, tuple[str, str]] = {}  # by minor, a card's address and the interface

        # By PCI address, or by the UUID of a mediated device.
        self.groups = iommu_groups(self.topology, spec.group) if spec.iommu else {}
        self.vfio_devices: dict[str, int] = {}  # the N of vfioN
        self.vgpus: dict[str, Vgpu] = {}

        self.flavour: Flavour | None = None  # of the nvidia module that is loaded
        self.nvidia_version = spec.nvidia_version or NVIDIA_VERSION  # of that module
        self.library_version = self.nvidia_version  # of the files under `nvidia_root`
        self.driver_starts = 0  # of the compute driver, by the host or by a container
        self.container: Flavour | None = None  # whose root is mounted at DRIVER_ROOT
        self.container_mount = 0  # the serial of that mount
        self.stalled_pod: str | None = None  # the one that `driver-stalled` has struck
        self.container_pid: int | None = None  # of its script, while that runs
        self.container_log = ""
        self.nvidia_daemon: Task | None = None  # nvidia-persistenced or nvidia-vgpu-mgr
        self.mps: mps.State | None = None

    @property
    def gpus(self) -> list[Gpu]:
        """Every physical GPU, whatever has become of it."""
        return list(self.gpu_functions.values())[: len(self.spec.models)]

    @property
    def console(self) -> PciFunction | None:
        """The BMC, which has card0."""
        return next((self.functions[a] for a, name in self.drivers.items() if name == "ast"), None)

    @property
    def nvidia_root(self) -> str:
        return DRIVER_ROOT if self.spec.driver_container else ""

    def has(self, fault: Fault, gpu: Gpu | None = None) -> bool:
        """Say whether this GPU has the fault, or with none given, whether any has."""
        if self.flavour and (not gpu or isinstance(gpu.model, NvidiaModel)):
            if fault is Fault.COMPUTE_BROKEN and self.nvidia_version.endswith(_BAD_VERSIONS):
                return True
            if fault is Fault.VERSION_MISMATCH and self.nvidia_version != self.library_version:
                return True
        return gpu.index in self.faults[fault] if gpu else bool(self.faults[fault])

    def driven_by(self, driver: str) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.driver == driver]

    def vfs(self, address: str) -> list[str]:
        return [each for each, function in self.functions.items() if function.physical == address]

    def installed(self, root: str) -> Flavour | None:
        """Return the NVIDIA driver whose files are under a root; the host's is ""."""
        if root:
            return self.container if root == DRIVER_ROOT else None
        if self.spec.driver_container or not self.topology.driven_by("nvidia"):
            return None
        return "vgpu" if self.spec.driver == "vgpu" else "compute"

    def is_open(self, number: DeviceNumber) -> bool:
        return any(file.number == number for file in self.open_files)

    def allocations(self, *numbers: DeviceNumber) -> dict[Task, int]:
        """Return the bytes of each process that computes on the device behind these nodes."""
        files = (file for file in self.open_files if file.memory and file.number in numbers)
        return {file.task: file.memory for file in files}

    def close(self, chosen: Callable[[OpenFile], bool]) -> None:
        self.open_files = tuple(file for file in self.open_files if not chosen(file))

    def wait_while(self, blocked: Callable[[], object]) -> None:
        """Sleep as a kernel thread does. Anything may have changed by the time this returns."""
        self._wait(self, blocked)

    def reorder(self, items: Sequence[T], purpose: str) -> list[T]:
        """Return a seeded order. The default one is never PCI order, so relying on that fails."""
        order = random.Random(f"{purpose} {self._shuffle}").sample(items, len(items))
        return order[::-1] if self._shuffle is None and order == list(items) else order

    def _identify(self) -> Iterable[Gpu]:
        spec = self.spec
        found = [
            (function, function.model) for function in self.topology.functions if function.model
        ]
        nvidia = [index for index, (_, model) in enumerate(found) if isinstance(model, NvidiaModel)]
        nvml_order = {index: n for n, index in enumerate(self.reorder(nvidia, "nvml"))}
        for index, (function, model) in enumerate(found):
            serial = digest(spec.name, function.address, model.name)
            partitioned = isinstance(model, AmdModel) and bool(model.compute_modes)
            place = spec.places[index] if spec.places else Place((), 0, console=False, mig=spec.mig)
            yield Gpu(
                index,
                function.address,
                model,
                function.numa_node,
                uuid=f"GPU-{uuid.UUID(bytes=serial)}",
                unique_id=int.from_bytes(serial[:8]),
                nvml_index=nvml_order.get(index),
                mig=place.mig and isinstance(model, NvidiaModel) and bool(model.mig),
                partition="SPX" if partitioned else None,
                memory_mode=place.memory or (spec.firmware_nps if partitioned else ""),
            )


def digest(*parts: object) -> bytes:
    """Return 16 bytes that depend on nothing but the parts."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def lowest_free(taken: Iterable[int | None]) -> int:
    used = set(taken)
    return next(number for number in itertools.count() if number not in used)
