"""NVIDIA's Multi-Instance GPU: what a rule asks for, and what a GPU has and can have."""

from typing import Annotated

from msgspec import field

from gpusteward.api.meta import Model, doc, schema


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
