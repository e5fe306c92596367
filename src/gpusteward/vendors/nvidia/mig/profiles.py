"""Parses and formats MIG profile names, and lists a board's if its driver will not. No I/O."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusteward.api.layouts import MigProfile

WHOLE_GPU = "nvidia.com/gpu"
PROFILE_TRAIT = "profile"  # the key in `Device.traits` that marks a MIG device; the rest are labels
A30 = 0x20B7

_NAME = re.compile(r"(?:(\d)c\.)?((\d)g\.(\d+)gb([+-][a-z.]+)?)")
_OPTICAL_FLOW = (0, 0, 0, 1)  # a GPU has one such engine, and every +me profile takes it

# Compute slices, eighths of the memory, suffix, and how many fit.
_SEVEN_SLICES = (
    *((1, 1, "", 7), (1, 1, "+me", 1), (1, 2, "", 4), (2, 2, "", 3)),
    *((3, 4, "", 2), (4, 4, "", 1), (7, 8, "", 1)),
)
_FOUR_SLICES = ((1, 2, "", 4), (1, 2, "+me", 1), (2, 4, "", 2), (2, 4, "+me", 1), (4, 8, "", 1))


class ProfileName(NamedTuple):
    """A device's profile. 1c.3g.40gb is one of the three compute slices of a 3g.40gb instance."""

    instance: str  # the profile of the GPU instance
    compute: int  # the compute slices of the device
    slices: int  # those of the GPU instance
    gigabytes: int
    suffix: str

    def __str__(self) -> str:
        return self.instance if self.compute == self.slices else f"{self.compute}c.{self.instance}"


def parse(name: str) -> ProfileName:
    """Split a profile's name into its parts. Raises ValueError."""
    match = _NAME.fullmatch(name.lower())
    if not match:
        raise ValueError(f"{name} is not a MIG profile")
    compute, instance, slices, gigabytes, suffix = match.groups("")
    return ProfileName(instance, int(compute or slices), int(slices), int(gigabytes), suffix)


def compute_profile(instance: str, compute_slices: int) -> str:
    """Return the name of a compute instance of this size in a GPU instance of this profile."""
    return str(parse(instance)._replace(compute=compute_slices))


def partial_compute_profiles(instance: str) -> list[str]:
    """Return the compute instances, other than the full one, that a GPU instance can hold."""
    slices = parse(instance).slices
    return [compute_profile(instance, size) for size in range(1, slices) if 2 * size <= slices + 1]


def dotted(name: str) -> str:
    """Replace a profile's plus sign, which Kubernetes does not allow in a name, with a dot."""
    return name.replace("+", ".")


def resource_name(name: str) -> str:
    """Return the resource name of a profile under the MIG strategy `mixed`."""
    return f"nvidia.com/mig-{dotted(name)}"


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "2 x 1g.10gb, 1 x 3g.40gb"."""
    return ", ".join(f"{count} x {name}" for name, count in sorted(counts.items()))


def memory_slice_count(table: Sequence[MigProfile]) -> int:
    """Return how many memory slices the GPU with these profiles has."""
    return max((start + profile.size for profile in table for start in profile.starts), default=0)


def memory_eighths(memory_mib: int, total_mib: int) -> int:
    """Return how many eighths of a GPU's memory an instance takes."""
    return min(math.ceil(8 * memory_mib / total_mib), 8)


def instance_name(slices: int, eighths: int, suffix: str, total_mib: int) -> str:
    """Return the name of a GPU instance's profile.

    It rounds as NVIDIA's device plugin does, since the resource is named after the result.
    """
    return f"{slices}g.{(eighths * math.ceil(total_mib / 1024) + 4) // 8}gb{suffix}"


def default_placements(slices: int, eighths: int, all_slices: int) -> tuple[int, tuple[int, ...]]:
    """Return a profile's size and possible starts, in memory slices, without asking the driver.

    An instance is aligned to its size, and needs compute slices beside it.
    """
    memory_slices = 8 if all_slices == 7 else all_slices
    size = max(eighths * memory_slices // 8, 1)
    return size, tuple(range(0, all_slices - slices + 1, size))


def documented_profiles(device_id: int, generation: int, total_mib: int) -> tuple[MigProfile, ...]:
    """Return the profiles that NVIDIA documents for a board.

    Drivers as old as R535 list no profiles while MIG mode is off.
    """
    if not total_mib or generation not in (8, 9, 10):
        return ()
    rows = _FOUR_SLICES if device_id == A30 else _SEVEN_SLICES
    return tuple(
        MigProfile(
            instance_name(slices, eighths, suffix, total_mib),
            most,
            *default_placements(slices, eighths, rows[-1][0]),
            _OPTICAL_FLOW if suffix else (),
        )
        for slices, eighths, suffix, most in rows
    )
