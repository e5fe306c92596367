"""Every instance that a GPU can have, and what each takes from the others. No I/O."""

from collections.abc import Sequence

from gpusteward.api.layout import Slice
from gpusteward.api.mig import MigProfile
from gpusteward.vendors.nvidia.mig import profiles
from gpusteward.vendors.types import Placement

_ENGINES = ("decoders", "encoders", "jpeg-decoders", "optical-flow-engines")


def shapes(table: Sequence[MigProfile]) -> tuple[Placement, ...]:
    """The scheduler takes the first that fits, so the order decides what room is left.

    The last memory slice has no cores beside it. A profile that has more memory than cores is
    best put there, and then all of the cores can be used whichever claim comes first.
    """
    smallest = min(table, key=lambda each: each.size, default=None)
    with_cores = smallest.starts if smallest else ()

    def cores_covered(profile: MigProfile, start: int) -> int:
        return sum(start <= each < start + profile.size for each in with_cores)

    return tuple(
        Placement(Slice(each.name, start, each.size), each.memory_mib, _needs(each, start))
        for each in sorted(table, key=_greed)
        for start in sorted(each.starts, key=lambda start: (cores_covered(each, start), start))
    )


def room(table: Sequence[MigProfile]) -> dict[str, int]:
    """The largest instance has all that there is of each part."""
    totals: dict[str, int] = {}
    for shape in shapes(table):
        totals |= {name: max(count, totals.get(name, 0)) for name, count in shape.counters.items()}
    return totals | {each.name: each.most for each in table if _is_rationed(each)}


def _greed(profile: MigProfile) -> tuple[int, int, bool]:
    name = profiles.parse(profile.name)
    return name.slices, profile.size, bool(name.suffix)


def _needs(profile: MigProfile, start: int) -> dict[str, int]:
    needs = {"compute-slices": profiles.parse(profile.name).slices}
    needs |= {f"memory-slice-{each}": 1 for each in range(start, start + profile.size)}
    needs |= {name: count for name, count in zip(_ENGINES, profile.media, strict=False) if count}
    return needs | ({profile.name: 1} if _is_rationed(profile) else {})


def _is_rationed(profile: MigProfile) -> bool:
    return profile.most < len(profile.starts)
