"""What AMD's partition modes mean. No I/O."""

from collections.abc import Sequence
from typing import get_args

from gpusteward.api.layout import Slice
from gpusteward.api.partition import Compute, Memory

COMPUTE: tuple[Compute, ...] = get_args(Compute)
MEMORY: tuple[Memory, ...] = get_args(Memory)

_PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}
# CPX makes one partition of each compute die, and KFD does not list those that it left out.
_DIES = {"74a0": 6}
_DIES |= dict.fromkeys(("74a2", "74a8"), 4)
_DIES |= dict.fromkeys(("74a1", "74a5", "74a9", "75a0", "75a3"), 8)
_BY_DIES = {8: {"DPX", "QPX"}, 6: {"TPX"}, 4: {"DPX"}}  # beside SPX and CPX
_BY_MEMORY: dict[str, set[str]] = {
    "NPS1": {*COMPUTE},
    "NPS2": {"DPX"},
    "NPS4": {"TPX", "QPX", "CPX"},
}
_GFX950_BY_MEMORY = _BY_MEMORY | {"NPS2": {"DPX", "QPX", "CPX"}}  # MI350X and MI355X


def dies(device_hex: str, compute: str, dies_of_each: Sequence[int]) -> int:
    """Return a GPU's compute dies. Old kernels give 0 for those of each partition."""
    partitions = _PARTITIONS.get(compute, len(dies_of_each))
    return _DIES.get(device_hex) or partitions * max([1, *dies_of_each])


def count(compute: str, dies: int) -> int:
    return dies if compute == "CPX" else _PARTITIONS.get(compute, 1)


def expected_with(memory: str, dies: int, target: str) -> tuple[Compute, ...]:
    """Return the compute modes that go with a memory mode, for a driver that has not said.

    These are the rules of Linux 6.12 and 7.2. `target` is the architecture, such as gfx942.
    """
    by_memory = _GFX950_BY_MEMORY if target == "gfx950" else _BY_MEMORY
    possible = {"SPX", "CPX", *_BY_DIES.get(dies, ())} & by_memory.get(memory, {"CPX"})
    return tuple(mode for mode in COMPUTE if mode in possible)


def after_load(memory: str) -> Compute:
    """Return the compute mode that the driver chooses by itself."""
    return "SPX" if memory == "NPS1" else "DPX" if memory == "NPS2" else "CPX"


def layout(compute: str, memory: str) -> str:
    return "_".join(mode.lower() for mode in (compute, memory) if mode.isalnum())


def resource(layout: str) -> str:
    return layout and f"amd.com/{layout}"


def slices(compute: str, memory: str, dies: int, devices: Sequence[str] = ()) -> tuple[Slice, ...]:
    """A kernel that runs short of DRM minors leaves out the last partitions."""
    total = count(compute, dies)
    size, ids = max(dies // total, 1), [*devices, *[""] * total]
    return tuple(Slice(layout(compute, memory), n * size, size, ids[n]) for n in range(total))
