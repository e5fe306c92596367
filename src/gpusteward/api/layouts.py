"""How a GPU is divided and shared.

`Slice` and `Share` fit every vendor. The others are typed fields of the CRDs, for NVIDIA's MIG and
for AMD's partition modes: what a rule asks for, and what a GPU has and can have.
"""

from typing import Annotated, Literal

from msgspec import field

from gpusteward.api.meta import Message, Model, doc, schema

SharingStrategy = Literal["time-slicing", "mps"]
NamingStrategy = Literal["auto", "none", "single", "mixed"]
AllocationPolicy = Literal["auto", "none", "balanced", "packed"]
AllocationMethod = Literal["devicePlugin", "dra"]
SriovReport = Literal["vfs", "pf", "all"]

DEVICE_PLUGIN: AllocationMethod = "devicePlugin"
DRA: AllocationMethod = "dra"


class Slice(Model, frozen=True):
    """One hardware partition. Those that have the same start share their memory."""

    profile: Annotated[str, doc("Its kind, such as 3g.40gb or dpx_nps1.")]
    start: Annotated[int, doc("Where it begins, in the units of the GPU's width.")] = 0
    size: Annotated[int, doc("How many of those units it takes.")] = 1
    device: Annotated[str, doc("Its device id. Absent if it cannot be used, or is to come.")] = ""


class Share(Model, frozen=True):
    """How many pods can have one device at a time, and by what means."""

    replicas: Annotated[int, doc("How many times the device is offered.")] = 1
    strategy: Annotated[SharingStrategy, doc("How the pods take turns.")] = "time-slicing"
    resource_name: Annotated[str, doc("In place of the vendor's name for it.")] = ""
    one_only: Annotated[bool, doc("A container that asks for several is refused.")] = False
    distinct: Annotated[bool, doc("A container that would get two of them is refused.")] = False


class Mig(Model, frozen=True):
    """NVIDIA's MIG mode, and exactly these instances."""

    enabled: Annotated[bool, doc("With false, the GPU is whole.")] = True
    devices: Annotated[
        dict[str, Annotated[int, schema(minimum=1, maximum=8)]],
        doc("How many of each profile every GPU gets, such as {3g.40gb: 2}."),
        schema(maxProperties=8),
    ] = field(default_factory=dict)
    on_demand: Annotated[
        bool, doc("Offer every possible instance through DRA, and make each when it is claimed.")
    ] = False


class MigProfile(Model, frozen=True):
    """A kind of GPU instance, and where the GPU can put one."""

    name: Annotated[str, doc("Such as 3g.40gb.")]
    most: Annotated[int, doc("How many one GPU can have.")]
    size: Annotated[int, doc("How many memory slices one takes.")]
    starts: Annotated[tuple[int, ...], doc("The memory slices at which one can begin.")]
    media: Annotated[
        tuple[int, ...], doc("The decoders, encoders, JPEG and optical flow engines that it takes.")
    ] = ()
    memory_mib: Annotated[int, doc("The memory of one.")] = field(default=0, name="memoryMiB")
    vgpu_types: Annotated[tuple[str, ...], doc("The vGPU types that run on one.")] = ()


class MigStatus(Model, frozen=True):
    """The MIG mode of a GPU that has one."""

    enabled: Annotated[bool, doc("The mode is on.")] = False
    pending: Annotated[bool, doc("The other mode is set, and awaits a reset or a reboot.")] = False
    profiles: Annotated[
        tuple[MigProfile, ...], doc("What it can be divided into. Absent if that is not known.")
    ] = ()


ComputeMode = Literal["SPX", "DPX", "TPX", "QPX", "CPX"]
MemoryMode = Literal["NPS1", "NPS2", "NPS3", "NPS4", "NPS6", "NPS8"]


class Partition(Model, frozen=True):
    """AMD's partition modes. One that is not given stays as it is."""

    compute: Annotated[ComputeMode | None, doc("How the compute units are divided.")] = None
    memory: Annotated[
        MemoryMode | None, doc("How the memory is divided. A change reloads the driver.")
    ] = None


class PartitionGroup(Model, frozen=True):
    """Some GPUs of a device config manager's profile."""

    partition: Partition
    count: Annotated[int | None, doc("How many. Absent: all that no other group takes.")] = None


class PartitionStatus(Model, frozen=True):
    """The partition modes of a GPU that has them. Empty while its driver cannot tell them."""

    compute: Annotated[str, doc("The compute mode.")] = ""
    memory: Annotated[str, doc("The memory mode.")] = ""
    modes: Annotated[
        dict[str, tuple[ComputeMode, ...]], doc("The compute modes that go with each memory mode.")
    ] = field(default_factory=dict)
    hive: Annotated[str, doc("Its xGMI hive, whose GPUs share one memory mode.")] = ""
    cannot_reload: Annotated[Message, doc("Why the memory mode cannot be changed here.")] = ""
    reloading: Annotated[bool, doc("gpusteward has begun to reload its driver.")] = False
    earlier: Annotated[str, doc("The compute mode from before that reload.")] = ""
