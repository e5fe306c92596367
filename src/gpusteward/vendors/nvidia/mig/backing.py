"""The GPU instances that vGPUs of a MIG-backed type, such as A100-1-10C, run on. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from gpusteward.api.layout import Slice
from gpusteward.api.mig import MigProfile
from gpusteward.vendors.nvidia.mig import placement
from gpusteward.vendors.nvidia.mig.profiles import parse

_TYPE = re.compile(r".+-(\d)-(\d+)[A-Z](|ME|NOME|MEALL|GFX)")
_SUFFIXES = {"": "", "ME": "+me", "NOME": "-me", "MEALL": "+me.all", "GFX": "+gfx"}


def is_backed(vgpu_type: str) -> bool:
    return _TYPE.fullmatch(vgpu_type) is not None


def instances_for(
    counts: Mapping[str, int], capacities: Mapping[str, int], table: Sequence[MigProfile]
) -> Counter[str]:
    """Raises LookupError. From Blackwell on, several vGPUs of one type can share an instance."""
    needed = Counter[str]()
    for name, count in counts.items():
        profile = _profile(name, table)
        each = max(capacities[name] // max(profile.most, 1), 1)
        needed[profile.name] += -(-count // each)
    return needed


def misfit(
    counts: Mapping[str, int], capacities: Mapping[str, int], table: Sequence[MigProfile]
) -> str:
    """Say why a GPU cannot have these vGPUs, of which some are MIG-backed; empty if it can."""
    if not all(map(is_backed, counts)):
        return "one GPU cannot have both MIG-backed and time-sliced vGPUs"
    for name, count in counts.items():
        if count > capacities[name]:
            return f"it has room for {capacities[name]} x {name}"
    if not table:  # its driver does not hold it just now
        return ""
    try:
        needed = instances_for(counts, capacities, table)
    except LookupError as error:
        return str(error)
    return "" if placement.place(table, needed) else placement.obstacle(table, needed)


def around(
    existing: Sequence[Slice], needed: Mapping[str, int], table: Sequence[MigProfile]
) -> placement.Layout | None:
    """Return a layout that keeps every GPU instance, whatever a guest has made inside it."""
    whole = {Slice(parse(s.profile).instance, s.start, s.size, f"at {s.start}") for s in existing}
    layout = placement.place(table, needed, list(whole))
    return layout if layout is not None and whole <= set(layout) else None


def _profile(vgpu_type: str, table: Sequence[MigProfile]) -> MigProfile:
    """Take the driver's word: DC-1-24Q runs on a 1g.24gb+gfx, which its name does not show.

    Without that, go by the names. They can round differently, as GB200-3-95C and 3g.93gb do.
    """
    if named := next((profile for profile in table if vgpu_type in profile.vgpu_types), None):
        return named
    match = _TYPE.fullmatch(vgpu_type)
    assert match
    kind, gigabytes = (int(match[1]), _SUFFIXES[match[3]]), int(match[2])
    alike = [each for each in table if (parse(each.name).slices, parse(each.name).suffix) == kind]
    if not alike:
        raise LookupError(f"it has no MIG profile for {vgpu_type}")
    return min(alike, key=lambda each: abs(parse(each.name).gigabytes - gigabytes))
