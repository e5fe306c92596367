"""Decides where on a GPU each MIG instance goes, and what to destroy and create for it. No I/O.

Left to itself the driver takes the first free placement, and can then have none for a later
instance. So `place` searches for a whole layout, and keeps the instances that are there already.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpusteward.api.layouts import MigProfile, Slice
from gpusteward.vendors.nvidia.mig.profiles import ProfileName, parse
from gpusteward.vendors.nvidia.mig.task import (
    ComputeInstance,
    GpuInstance,
    InstanceChanges,
    MigReport,
    NewInstance,
)
from gpusteward.vendors.types import Placement

# One Slice for each compute instance. Its `device` is empty if it has yet to be created.
Layout = tuple[Slice, ...]

# The engines of `MigProfile.media`, as messages name them and as DRA counters.
_ENGINE_NAMES = ("video decoders", "video encoders", "JPEG decoders", "optical flow engines")
_ENGINE_COUNTERS = ("decoders", "encoders", "jpeg-decoders", "optical-flow-engines")


# Finding a layout.


def place(
    table: Sequence[MigProfile],
    wanted: Mapping[str, int],
    existing: Sequence[Slice] = (),
    held: Collection[str] = (),
) -> Layout | None:
    """Return a layout with exactly the `wanted` devices, or None if there is none.

    It keeps as many of the `held` devices as any layout can, and then as many of the others.
    """
    reusable = _sorted(part for part in existing if part.device and part.profile in wanted)
    return _search(tuple(table), tuple(sorted(wanted.items())), reusable, frozenset(held))


def why_no_fit(table: Sequence[MigProfile], wanted: Mapping[str, int]) -> str:
    """Say why `place` finds no layout."""
    by_name, compute_slices = {profile.name: profile for profile in table}, Counter[str]()
    for name, count in wanted.items():
        compute_slices[parse(name).instance] += count * parse(name).compute
    fewest = Counter(
        {name: math.ceil(used / parse(name).slices) for name, used in compute_slices.items()}
    )
    places = "; ".join(
        f"{name} takes {by_name[name].size} from {'/'.join(map(str, by_name[name].starts))}"
        for name in sorted(fewest)
    )
    return _exceeded_limit(by_name, fewest) or f"their memory slices would overlap ({places})"


def _sorted(slices: Iterable[Slice]) -> Layout:
    return tuple(sorted(slices, key=lambda part: (part.start, part.profile, part.device)))


def _can_join(present: Sequence[ProfileName], new: ProfileName) -> bool:
    """Whether a new compute instance can be added to a GPU instance that has these.

    Compute instances are made largest first, as small ones can leave no gap for a large one.
    """
    fits = sum(name.compute for name in present) + new.compute <= new.slices
    return fits and all(
        name.instance == new.instance and name.compute >= new.compute for name in present
    )


@functools.lru_cache(maxsize=64)  # the agent plans on every pass
def _search(
    table: tuple[MigProfile, ...],
    wanted: tuple[tuple[str, int], ...],
    existing: Layout,
    held: frozenset[str],
) -> Layout | None:
    """Try each subset of the existing devices to keep, from the best to the worst."""
    by_name, counts = {profile.name: profile for profile in table}, Counter(dict(wanted))
    if any(parse(name).instance not in by_name for name in counts):
        return None
    subsets = [
        kept
        for size in range(len(existing), -1, -1)
        for kept in itertools.combinations(existing, size)
        if Counter(part.profile for part in kept) <= counts
    ]
    for kept in sorted(subsets, key=lambda kept: -sum(part.device in held for part in kept)):
        missing = map(parse, (counts - Counter(part.profile for part in kept)).elements())
        rest = sorted(missing, key=lambda name: (-by_name[name.instance].size, -name.compute, name))
        if (layout := _extend(by_name, kept, rest)) is not None:
            return _sorted(layout)
    return None


def _extend(
    by_name: Mapping[str, MigProfile], placed: Layout, rest: Sequence[ProfileName]
) -> Layout | None:
    """Add the remaining devices to a partial layout, by backtracking. None if they do not fit."""
    if not rest:
        return placed
    name, profile = rest[0], by_name[rest[0].instance]
    by_start: dict[int, list[ProfileName]] = {}
    for part in placed:
        by_start.setdefault(part.start, []).append(parse(part.profile))
    starts = [start for start in sorted(by_start, reverse=True) if _can_join(by_start[start], name)]
    instances = Counter([name.instance, *(names[0].instance for names in by_start.values())])
    if not _exceeded_limit(by_name, instances):
        # From the top, which leaves slice 0 free: the largest profiles can begin nowhere else.
        starts += (
            start
            for start in sorted(profile.starts, reverse=True)
            if all(
                start + profile.size <= part.start or part.start + part.size <= start
                for part in placed
            )
        )
    if placed and not placed[-1].device and placed[-1].profile == str(name):
        # New devices of one profile are interchangeable, so only one order of them is tried.
        starts = [start for start in starts if start <= placed[-1].start]
    for start in starts:
        if layout := _extend(by_name, (*placed, Slice(str(name), start, profile.size)), rest[1:]):
            return layout
    return None


def _exceeded_limit(by_name: Mapping[str, MigProfile], instances: Counter[str]) -> str:
    """Name a limit that these GPU instances exceed, wherever they are put; empty if none."""
    for name, count in sorted(instances.items()):
        if count > by_name[name].most:
            return f"it has room for {by_name[name].most} x {name}"
    units = {name: _units_used(profile) for name, profile in by_name.items()}
    for unit in ("compute slices", *_ENGINE_NAMES):
        needed = sum(count * units[name].get(unit, 0) for name, count in instances.items())
        if needed > (total := max(used.get(unit, 0) for used in units.values())):
            return f"they need {needed} {unit}, and it has {total}"
    return ""


@functools.cache
def _units_used(profile: MigProfile) -> dict[str, int]:
    engines = dict(zip(_ENGINE_NAMES, profile.media, strict=False))
    return {"compute slices": parse(profile.name).slices, **engines}


# From the instances that exist to a layout.


def current_layout(report: MigReport) -> Layout:
    """Return a GPU's instances as a layout.

    A GPU instance that has no compute instance takes room, so it is a Slice with no device.
    """
    slices = []
    for instance in report.instances:
        devices = [(compute.profile, compute.uuid) for compute in instance.computes]
        for profile, uuid in devices or [(instance.profile, "")]:
            slices.append(Slice(profile, instance.start, instance.size, uuid))
    return _sorted(slices)


def changes(existing: Sequence[GpuInstance], layout: Sequence[Slice]) -> InstanceChanges:
    """Return what to destroy and create to get from the existing instances to a layout."""
    # Both are keyed by the GPU instance's profile, start and size.
    wanted = {
        (parse(group[0].profile).instance, start, group[0].size): group
        for start, parts in itertools.groupby(_sorted(layout), lambda part: part.start)
        if (group := list(parts))
    }
    present = {(instance.profile, instance.start, instance.size): instance for instance in existing}
    unwanted = [instance for key, instance in present.items() if key not in wanted]
    computes = [(instance.id, compute) for instance in unwanted for compute in instance.computes]
    create = []
    for key, slices in wanted.items():
        instance = present.get(key)
        kept = _kept_computes(instance.computes, slices) if instance else []
        if instance:
            computes += ((instance.id, old) for old in instance.computes if old not in kept)
        missing = Counter(part.profile for part in slices) - Counter(old.profile for old in kept)
        if sizes := sorted((parse(name).compute for name in missing.elements()), reverse=True):
            create.append(NewInstance(*key, tuple(sizes), instance.id if instance else None))
    return InstanceChanges(tuple(computes), tuple(unwanted), tuple(create))


def _kept_computes(
    present: Sequence[ComputeInstance], slices: Sequence[Slice]
) -> list[ComputeInstance]:
    """Return the compute instances that the layout keeps, or that an earlier try made for it."""
    wanted = Counter(part.profile for part in slices)
    made = Counter(compute.profile for compute in present)
    names = [parse(compute.profile) for compute in present]
    if made <= wanted and all(_can_join(names, parse(name)) for name in wanted - made):
        return list(present)
    kept = {part.device for part in slices if part.device}
    return [compute for compute in present if compute.uuid in kept]


# For DRA, where the scheduler chooses the placements.


def all_placements(table: Sequence[MigProfile]) -> tuple[Placement, ...]:
    """Return every GPU instance that a GPU can have, smallest first, with the counters it takes.

    The scheduler takes the first that fits, so the order decides what room is left. The last memory
    slice has no cores beside it. A profile that has more memory than cores is best put there, and
    then all of the cores can be used whichever claim comes first.
    """
    smallest = min(table, key=lambda profile: profile.size, default=None)
    with_cores = smallest.starts if smallest else ()

    def size_order(profile: MigProfile) -> tuple[int, int, bool]:
        name = parse(profile.name)
        return name.slices, profile.size, bool(name.suffix)

    def cores_covered(profile: MigProfile, start: int) -> int:
        return sum(start <= index < start + profile.size for index in with_cores)

    return tuple(
        Placement(
            Slice(profile.name, start, profile.size), profile.memory_mib, _counters(profile, start)
        )
        for profile in sorted(table, key=size_order)
        for start in sorted(profile.starts, key=lambda at: (cores_covered(profile, at), at))
    )


def shared_counters(table: Sequence[MigProfile]) -> dict[str, int]:
    """Return a GPU's total of each counter. The largest instance takes all that there is."""
    totals: dict[str, int] = {}
    for placement in all_placements(table):
        for name, count in placement.counters.items():
            totals[name] = max(count, totals.get(name, 0))
    return totals | {profile.name: profile.most for profile in table if _has_own_limit(profile)}


def _counters(profile: MigProfile, start: int) -> dict[str, int]:
    counters = {"compute-slices": parse(profile.name).slices}
    counters |= {f"memory-slice-{index}": 1 for index in range(start, start + profile.size)}
    engines = zip(_ENGINE_COUNTERS, profile.media, strict=False)
    counters |= {name: count for name, count in engines if count}
    return counters | ({profile.name: 1} if _has_own_limit(profile) else {})


def _has_own_limit(profile: MigProfile) -> bool:
    """Whether fewer instances of a profile fit than it has placements."""
    return profile.most < len(profile.starts)
