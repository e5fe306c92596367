"""The state of a machine during one boot: all that it forgets when it restarts.

This module only holds the state. The rules for changing it are in `kernel/` and `userspace/`.
"""

import hashlib
import itertools
import random
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, TypeVar

import msgspec

from gpusteward_lab.hardware.device_numbers import DeviceNumber, Majors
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

NVIDIA_VERSION = "550.163.01"  # on the host, and in a driver container that names no other
_BAD_VERSION_SUFFIX = ".99"  # A driver of such a version loads, and then computes wrongly.
CUDA_VERSION = 12040
DRIVER_ROOT = "/run/nvidia/driver"
_FIRST_PID = 3_000_000  # far above those of a full node's real processes

T = TypeVar("T")
Flavour = Literal["compute", "vgpu"]  # NVIDIA's two host drivers


class DrmDevice(msgspec.Struct, frozen=True):
    """The minors of a DRM card node and its render node."""

    card: int
    render: int | None
    slot: int | None = None  # the number of an amdgpu_xcp platform device
    active: bool = True


class ComputeInstance(msgspec.Struct, frozen=True):
    """A MIG compute instance."""

    id: int  # within its GPU instance
    profile: ComputeProfile
    start: int
    serial: int  # differs from that of an earlier instance with the same id


class GpuInstance(msgspec.Struct, frozen=True):
    """A MIG GPU instance."""

    id: int
    profile: GpuInstanceProfile
    start: int
    serial: int
    computes: tuple[ComputeInstance, ...] = ()


class Gpu(msgspec.Struct, frozen=True):
    """The state of one GPU, or of one of its VFs."""

    index: int  # among all the node's GPUs, in PCI address order
    address: str
    model: Model
    numa_node: int
    uuid: str  # in NVML's spelling
    unique_id: int  # AMD's serial number
    drm: tuple[DrmDevice, ...] = ()  # the GPU's own, then its partition slots
    minor: int | None = None  # of /dev/nvidiaN
    nvml_index: int | None = None
    driver: str | None = None  # the driver that it is bound to
    mig: bool = False
    mig_pending: bool = False  # the mode after the next reset
    instances: tuple[GpuInstance, ...] = ()
    partition: str | None = None  # AMD's compute mode
    memory_mode: str = ""  # and its memory mode


class Vgpu(NamedTuple):
    """An NVIDIA vGPU: a mediated device, or a VF that has been given a type."""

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
    """A device node that a process has open."""

    task: Task
    path: str  # as the process sees it
    number: DeviceNumber
    alive: Callable[[], bool] = lambda: True  # once false, the file counts as closed
    memory: int = 0  # the bytes that its process computes in, on the device that this is a node of


class DevEntry(NamedTuple):
    """What a program has put at a path in a /dev."""

    node: CharDevice | Link | Folder | None  # None hides a node that the kernel made
    serial: int


class ComputeMode(IntEnum):
    """Which processes may have a CUDA context on an NVIDIA GPU, by NVML's numbers."""

    DEFAULT = 0
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


class CudaContext(NamedTuple):
    """A context, as far as the compute mode is concerned."""

    address: str  # of its GPU
    owner: object  # a process's libcuda, or an MPS server
    alive: Callable[[], bool]


@dataclass(eq=False)
class MpsServer:
    """An nvidia-cuda-mps-server, which has the contexts of its daemon's clients."""

    daemon: "MpsDaemon"
    pid: int
    uid: int
    threads: float  # the active thread percentage of each client
    memory: dict[str, int]  # bytes for each client, by UUID
    clients: list[Callable[[], bool]] = field(default_factory=list)  # whether each is alive

    def alive(self) -> bool:
        return self.daemon.alive() and self.daemon.server is self


@dataclass(eq=False)
class MpsDaemon:
    """An nvidia-cuda-mps-control daemon, with the defaults that its next server will take."""

    task: Task
    task_alive: Callable[[], bool]
    token: str  # in the names of its pipe and its shared memory
    gpus: list[Gpu]
    multi_user: bool
    threads: float = 100.0
    memory: dict[int, int] = field(default_factory=dict)  # in MiB, by ordinal
    server: MpsServer | None = None
    quit: bool = False

    def alive(self) -> bool:
        return not self.quit and self.task_alive()


class BootState:
    """The tables of the kernel and its drivers. Hold the machine's lock to use them."""

    def __init__(
        self,
        spec: MachineSpec,
        majors: Majors,
        shuffle: int | None,
        wait: Callable[["BootState", Callable[[], object]], None],
        clock: Callable[[], float],
    ) -> None:
        """Begin with no driver loaded. `wait` implements `wait_while`."""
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
        self.serials = itertools.count(1)  # each tells a load, a bind or a file from earlier ones
        self.pids = itertools.count(_FIRST_PID)

        self.modules: dict[str, int] = {}  # the serial of each load
        self.open_files: tuple[OpenFile, ...] = ()
        self.files: dict[str, bytes] = {}  # ordinary ones, under /run
        self.services: dict[str, Task] = {}  # the systemd units that run, by name
        self.dev: dict[str, DevEntry] = {}  # what programs did to a /dev, by path
        self.log = KernelLog(clock)
        self.faults = dict.fromkeys(Fault, frozenset[int]())  # the indices of the GPUs with each
        self.recoveries: dict[int, int] = {}  # by index, how often its driver has reset a GPU
        self.recovered_errors = Counter[int]()  # uncorrectable, by the serial of amdgpu's bind
        self.resets = Counter[str]()  # by address, those that a program asked for
        self.kfd_stops = 0  # how often KFD has stopped the queues of all its processes
        self.xcp_devices = 0  # the partition devices that this load of amdgpu has taken
        self.reboot_requests = 0  # that the init system has accepted

        # By PCI address.
        self.functions = {function.address: function for function in self.topology.functions}
        self.gpu_functions = {gpu.address: gpu for gpu in self._identify()}  # and enabled VFs
        self.drivers: dict[str, str] = {}  # of the functions that are bound
        self.bindings: dict[str, int] = {}  # the serial of each bind
        self.driver_overrides: dict[str, str] = {}
        self.unbinding: set[str] = set()  # functions whose unbind waits for a user
        self.no_autoprobe: set[str] = set()
        self.unbind_locks: set[str] = set()
        self.nps_requests: dict[str, tuple[str, int]] = {}  # the mode, and amdgpu's serial then
        self.counters: dict[str, tuple[float, float, float]] = {}  # when, joules, idle seconds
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
        self.iommu_groups = iommu_groups(self.topology, spec.group) if spec.iommu else {}
        self.vfio_devices: dict[str, int] = {}  # the N of vfioN
        self.vgpus: dict[str, Vgpu] = {}

        self.flavour: Flavour | None = None  # of the nvidia module that is loaded
        self.nvidia_version = spec.nvidia_version or NVIDIA_VERSION  # of that module
        self.library_version = self.nvidia_version  # of the files under `nvidia_root`
        self.driver_starts = 0  # of the compute driver, by the host or by a container
        self.container_flavour: Flavour | None = None  # whose root is mounted at DRIVER_ROOT
        self.container_mount = 0  # the serial of that mount
        self.stalled_pod: str | None = None  # the pod that the fault `driver-stalled` makes fail
        self.container_pid: int | None = None  # of its script, while that runs
        self.container_log = ""
        self.nvidia_daemon: Task | None = None  # nvidia-persistenced or nvidia-vgpu-mgr
        self.compute_modes: dict[tuple[str, int], ComputeMode] = {}  # by address and bind serial
        self.cuda_contexts: list[CudaContext] = []
        self.mps_daemons: list[MpsDaemon] = []

    @property
    def gpus(self) -> list[Gpu]:
        """Every physical GPU, even one that has been removed from the bus."""
        return list(self.gpu_functions.values())[: len(self.spec.models)]

    @property
    def console(self) -> PciFunction | None:
        """The BMC's display function, which has card0."""
        return next((self.functions[a] for a, name in self.drivers.items() if name == "ast"), None)

    @property
    def nvidia_root(self) -> str:
        """The root of NVIDIA's driver files: the driver container's, or "" for the host's."""
        return DRIVER_ROOT if self.spec.driver_container else ""

    def has(self, fault: Fault, gpu: Gpu | None = None) -> bool:
        """Return whether `gpu` has the fault or, with no GPU given, whether any GPU has it."""
        if self.flavour and (not gpu or isinstance(gpu.model, NvidiaModel)):
            if fault is Fault.COMPUTE_BROKEN and self.nvidia_version.endswith(_BAD_VERSION_SUFFIX):
                return True
            if fault is Fault.VERSION_MISMATCH and self.nvidia_version != self.library_version:
                return True
        return gpu.index in self.faults[fault] if gpu else bool(self.faults[fault])

    def driven_by(self, driver: str) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.driver == driver]

    def vfs(self, address: str) -> list[str]:
        """Return the addresses of a GPU's enabled VFs."""
        return [vf for vf, function in self.functions.items() if function.physfn == address]

    def installed(self, root: str) -> Flavour | None:
        """Return the NVIDIA driver whose files are under a root; the host's is ""."""
        if root:
            return self.container_flavour if root == DRIVER_ROOT else None
        if self.spec.driver_container or not self.topology.driven_by("nvidia"):
            return None
        return "vgpu" if self.spec.driver == "vgpu" else "compute"

    def is_open(self, number: DeviceNumber) -> bool:
        return any(file.number == number for file in self.open_files)

    def allocations(self, *numbers: DeviceNumber) -> dict[Task, int]:
        """Return the bytes of each process that computes on the device behind these nodes."""
        files = (file for file in self.open_files if file.memory and file.number in numbers)
        return {file.task: file.memory for file in files}

    def close(self, matches: Callable[[OpenFile], bool]) -> None:
        """Close every open file that `matches` accepts."""
        self.open_files = tuple(file for file in self.open_files if not matches(file))

    def wait_while(self, blocked: Callable[[], object]) -> None:
        """Sleep with the lock released while `blocked` is true. Any state may change meanwhile."""
        self._wait(self, blocked)

    def shuffled(self, items: Sequence[T], purpose: str) -> list[T]:
        """Return the items in a seeded order.

        The default order is never PCI order, so that code which relies on PCI order fails.
        """
        order = random.Random(f"{purpose} {self._shuffle}").sample(items, len(items))
        return order[::-1] if self._shuffle is None and order == list(items) else order

    def _identify(self) -> Iterable[Gpu]:
        """Yield the GPUs as they are at power-on, with their serial numbers."""
        spec = self.spec
        gpus = [
            (function, function.model) for function in self.topology.functions if function.model
        ]
        nvidia = [index for index, (_, model) in enumerate(gpus) if isinstance(model, NvidiaModel)]
        nvml_order = {index: n for n, index in enumerate(self.shuffled(nvidia, "nvml"))}
        for index, (function, model) in enumerate(gpus):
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
    """Return the lowest number that is not taken, as the kernel's IDA does."""
    used = set(taken)
    return next(number for number in itertools.count() if number not in used)
