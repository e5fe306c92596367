"""What AMD's partition modes mean. No I/O.

The compute mode (SPX, DPX, TPX, QPX or CPX) groups a GPU's compute dies into partitions, and can be
switched on an idle GPU. The memory mode (NPS1, NPS2, ...) divides its memory, holds for a whole
xGMI hive, and takes effect only when amdgpu is reloaded. Not every pair of modes is valid.
"""

from collections.abc import Sequence
from typing import get_args

from gpusteward.api.layouts import ComputeMode, MemoryMode, Slice

COMPUTE: tuple[ComputeMode, ...] = get_args(ComputeMode)
MEMORY: tuple[MemoryMode, ...] = get_args(MemoryMode)

_PARTITION_COUNTS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}
# CPX makes one partition of each compute die, and KFD does not list those that it left out.
_DIES_BY_DEVICE_ID = {"74a0": 6}
_DIES_BY_DEVICE_ID |= dict.fromkeys(("74a2", "74a8"), 4)
_DIES_BY_DEVICE_ID |= dict.fromkeys(("74a1", "74a5", "74a9", "75a0", "75a3"), 8)
_COMPUTE_BY_DIES = {8: {"DPX", "QPX"}, 6: {"TPX"}, 4: {"DPX"}}  # beside SPX and CPX
_COMPUTE_BY_MEMORY: dict[str, set[str]] = {
    "NPS1": {*COMPUTE},
    "NPS2": {"DPX"},
    "NPS4": {"TPX", "QPX", "CPX"},
}
# MI350X and MI355X
_GFX950_COMPUTE_BY_MEMORY = _COMPUTE_BY_MEMORY | {"NPS2": {"DPX", "QPX", "CPX"}}


def count_dies(device_hex: str, compute: str, dies_per_partition: Sequence[int]) -> int:
    """Return a GPU's compute dies. Old kernels give 0 for those of each partition."""
    partitions = _PARTITION_COUNTS.get(compute, len(dies_per_partition))
    return _DIES_BY_DEVICE_ID.get(device_hex) or partitions * max([1, *dies_per_partition])


def expected_compute_modes(memory: str, dies: int, target: str) -> tuple[ComputeMode, ...]:
    """Return the compute modes that go with a memory mode, for a driver that has not said.

    These are the rules of Linux 6.12 and 7.2. `target` is the architecture, such as gfx942.
    """
    by_memory = _GFX950_COMPUTE_BY_MEMORY if target == "gfx950" else _COMPUTE_BY_MEMORY
    possible = {"SPX", "CPX", *_COMPUTE_BY_DIES.get(dies, ())} & by_memory.get(memory, {"CPX"})
    return tuple(mode for mode in COMPUTE if mode in possible)


def default_compute_mode(memory: str) -> ComputeMode:
    """Return the compute mode that amdgpu chooses by itself as it loads."""
    return "SPX" if memory == "NPS1" else "DPX" if memory == "NPS2" else "CPX"


def layout_name(compute: str, memory: str) -> str:
    """Return a name such as cpx_nps4, leaving out a mode that is unknown."""
    return "_".join(mode.lower() for mode in (compute, memory) if mode.isalnum())


def resource_name(layout: str) -> str:
    """Return the resource of a layout's partitions on a node whose GPUs differ in layout."""
    return layout and f"amd.com/{layout}"


def slices(
    compute: str, memory: str, dies: int, device_ids: Sequence[str] = ()
) -> tuple[Slice, ...]:
    """Return the partitions of a pair of modes, as ranges of dies.

    The last may have no device id: a kernel that runs short of DRM minors leaves those out.
    """
    count = dies if compute == "CPX" else _PARTITION_COUNTS.get(compute, 1)
    size, ids = max(dies // count, 1), [*device_ids, *[""] * count]
    name = layout_name(compute, memory)
    return tuple(Slice(name, index * size, size, ids[index]) for index in range(count))
