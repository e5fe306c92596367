"""The catalogue of GPU models, read from models.toml and mig.toml."""

import functools
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from gpusteward_lab.hardware.mig_profiles import MigSupport

MIB = 1 << 20
VGA = 0x030000  # a PCI class
_MAX_VGPUS = 32


class Sriov(msgspec.Struct, frozen=True):
    """A GPU's SR-IOV capability."""

    total: int
    offset: int  # from the GPU's routing id to its first VF's
    device_id: int | None = None  # where the VFs' is not the GPU's


class _Model(msgspec.Struct, frozen=True, kw_only=True, tag_field="driver"):
    vendor_id: ClassVar[int]

    name: str
    product: str
    device_id: int
    pci_class: int
    revision: int
    memory_mib: int
    audio_id: int | None = None  # of the card's second PCI function
    integrated: bool = False
    media_gt: bool = False  # Intel: the video engines are in a GT of their own
    sriov: Sriov | None = None

    @property
    def driver(self) -> str:
        return str(self.__struct_config__.tag)


class NvSwitch(msgspec.Struct, frozen=True):
    """The switches on a board of eight GPUs."""

    device_id: int
    count: int  # of those on the PCI bus


class VgpuType(NamedTuple):
    """An NVIDIA vGPU type, such as GRID T4-8Q."""

    id: int
    name: str
    gib: int
    max_instances: int  # on one GPU
    profile: int | None = None  # the id of the MIG profile that backs it

    @property
    def series(self) -> str:
        """The letter that ends the type's name: A, B, C or Q."""
        return self.name.removesuffix("ME")[-1]


class VgpuSupport(msgspec.Struct, frozen=True):
    """A card's time-sliced vGPU types."""

    interface: Literal["mdev", "mdev-on-vfs", "vfs"]
    board: str  # how every type's name begins
    gib: int
    ids: dict[str, str]  # the rest of the names, by the first of their consecutive ids
    backed_series: str = "C"  # of its MIG-backed types

    def types(self) -> list[VgpuType]:
        return [
            VgpuType(number, f"{self.board}-{name}", size, min(self.gib // size, _MAX_VGPUS))
            for first, names in self.ids.items()
            for number, name in enumerate(names.split(), int(first))
            for size in [int(name[:-1])]
        ]


class NvidiaModel(_Model, frozen=True, kw_only=True, tag="nvidia", dict=True):
    """A GPU that NVIDIA's driver takes."""

    vendor_id: ClassVar[int] = 0x10DE

    capability: tuple[int, int]
    mig: MigSupport | None = None
    nvlinks: int = 0
    nvswitch: NvSwitch | None = None
    unified_memory: bool = False  # its memory is the host's, and NVML gives no size for it
    fabric: bool = False  # whether it registers with a fabric manager
    vgpu: VgpuSupport | None = None

    @functools.cached_property
    def vgpu_types(self) -> Sequence[VgpuType]:
        """The time-sliced vGPU types, then the MIG-backed types."""
        if not self.vgpu or not self.mig:
            return self.vgpu.types() if self.vgpu else []
        backed = []
        for profile in self.mig.profiles:
            size, _, suffix = profile.name.partition(".")[2].partition("gb")
            series = self.vgpu.backed_series + ("ME" if suffix == "+me" else "")
            name = f"{self.vgpu.board}-{profile.slices}-{size}{series}"
            if profile.vgpu_id:
                capacity = self.mig.capacity(profile)
                backed.append(VgpuType(profile.vgpu_id, name, int(size), capacity, profile.id))
        return self.vgpu.types() + backed


class AmdModel(_Model, frozen=True, kw_only=True, tag="amdgpu"):
    """A GPU that amdgpu takes."""

    vendor_id: ClassVar[int] = 0x1002

    compute_units: int
    gfx_target: int
    hive_size: int  # how many GPUs one xGMI hive joins
    family: int = 141  # AMDGPU_FAMILY_AI, which every Instinct GPU reports
    firmware: dict[str, int]
    virtual: bool = False  # It is a VF, as the guest that was given it sees it.
    dies: int = 1
    compute_modes: dict[str, int] = {}  # partitions, by mode
    memory_modes: tuple[str, ...] = ()


class I915Model(_Model, frozen=True, kw_only=True, tag="i915"):
    """An Intel GPU that i915 takes."""

    vendor_id: ClassVar[int] = 0x8086


class XeModel(_Model, frozen=True, kw_only=True, tag="xe"):
    """An Intel GPU that xe takes."""

    vendor_id: ClassVar[int] = 0x8086


Model = NvidiaModel | AmdModel | I915Model | XeModel


@functools.cache
def catalogue() -> dict[str, Model]:
    """Return every model, by the name that a node's description gives it."""
    tables = _read_toml("models.toml")
    for name, mig in _read_toml("mig.toml").items():
        tables[name]["mig"] = mig
    named = {name: {"name": name, **table} for name, table in tables.items()}
    return msgspec.convert(named, dict[str, Model])


def _read_toml(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text())
