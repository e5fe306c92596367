"""MIG profiles, and the rules for placing their instances on a GPU. The data is in mig.toml."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

_COMPUTE_SLICES = (1, 2, 3, 4, 7)  # of a compute instance, by its profile's constant and id


class GpuInstanceProfile(msgspec.Struct, frozen=True, array_like=True):
    """The size and the engines of a GPU instance, such as 3g.40gb."""

    name: str
    constant: int  # NVML_GPU_INSTANCE_PROFILE_*, by which a client asks for the id
    id: int
    size: int  # in memory slices, the unit of a placement
    memory_mib: int
    multiprocessors: int
    copy_engines: int
    decoders: int
    jpeg: int
    ofa: int
    vgpu_id: int = 0
    encoders: int = 0

    @property
    def media_engines(self) -> tuple[int, int, int, int]:
        return self.decoders, self.encoders, self.jpeg, self.ofa

    @property
    def slices(self) -> int:
        """The number of compute slices."""
        return int(self.name.partition("g")[0])


class ComputeProfile(msgspec.Struct, frozen=True):
    """The size of a compute instance, such as 1c.3g.40gb."""

    name: str
    id: int
    slices: int
    multiprocessors: int
    starts: tuple[int, ...]  # in the GPU instance's compute slices


class Placement(NamedTuple):
    """A profile, and the memory slice at which its instance starts."""

    profile: GpuInstanceProfile
    start: int


class MigSupport(msgspec.Struct, frozen=True):
    """The MIG profiles of one GPU model."""

    profiles: tuple[GpuInstanceProfile, ...]  # from the smallest to the whole GPU
    # Ampere keeps the mode in its InfoROM and needs a reset. Later GPUs keep it in the driver.
    needs_reset: bool = False

    @property
    def whole(self) -> GpuInstanceProfile:
        """The profile that takes the whole GPU."""
        return self.profiles[-1]

    def starts(self, profile: GpuInstanceProfile) -> range:
        """Return the memory slices at which an instance may start on an empty GPU.

        An instance is aligned to its size, and the last memory slice may have no compute.
        """
        return range(0, self.whole.slices - profile.slices + 1, profile.size)

    def free_starts(self, profile: GpuInstanceProfile, taken: Sequence[Placement]) -> list[int]:
        """Return the memory slices at which an instance may start beside those `taken`."""
        if not self._engine_capacity(profile, taken):
            return []
        spans = [(other.start, other.profile.size) for other in taken]
        return unoccupied(self.starts(profile), profile.size, spans)

    def capacity(self, profile: GpuInstanceProfile, taken: Sequence[Placement] = ()) -> int:
        """Return how many more instances of a profile fit beside those `taken`."""
        return min(len(self.free_starts(profile, taken)), self._engine_capacity(profile, taken))

    def _engine_capacity(self, profile: GpuInstanceProfile, taken: Sequence[Placement]) -> int:
        """Return how many more instances of a profile the remaining media engines allow."""
        capacity = self.whole.size
        for engine, needed in enumerate(profile.media_engines):
            used = sum(placed.profile.media_engines[engine] for placed in taken)
            if needed:
                capacity = min(capacity, (self.whole.media_engines[engine] - used) // needed)
        return capacity

    def instance_id(self, profile: GpuInstanceProfile, start: int) -> int:
        """Return the id that the driver gives an instance at this place.

        Ids number the halves of the memory, then its quarters and so on; the whole GPU is 0.
        """
        return (self.whole.size + start) // profile.size - 1

    def arrange(
        self, names: Sequence[str], taken: Sequence[Placement] = ()
    ) -> list[Placement] | None:
        """Return placements for instances of these profiles, or None if they do not fit."""
        if not names:
            return list(taken)
        for profile in (known for known in self.profiles if known.name == names[0]):
            for start in self.free_starts(profile, taken):
                if placements := self.arrange(names[1:], [*taken, Placement(profile, start)]):
                    return placements
        return None

    def fits(self, instances: Sequence[tuple[str, int]]) -> list[Placement] | None:
        """Return placements for these profiles at these starts, or None if they do not fit."""
        taken: list[Placement] = []
        for name, start in instances:
            profile = next((known for known in self.profiles if known.name == name), None)
            if profile is None or start not in self.free_starts(profile, taken):
                return None
            taken.append(Placement(profile, start))
        return taken

    def compute_profiles(self, parent: GpuInstanceProfile) -> list[ComputeProfile]:
        """Return a GPU instance's compute profiles: all its slices, or up to half, rounded up."""
        whole = parent.slices
        return [
            ComputeProfile(
                parent.name if slices == whole else f"{slices}c.{parent.name}",
                number,
                slices,
                parent.multiprocessors
                if slices == whole
                else slices * self.profiles[0].multiprocessors,
                tuple(range(0, whole - slices + 1, 1 << (slices - 1).bit_length())),
            )
            for number, slices in enumerate(_COMPUTE_SLICES)
            if slices == whole or 2 * slices <= whole + 1
        ]


def unoccupied(starts: Iterable[int], size: int, spans: Sequence[tuple[int, int]]) -> list[int]:
    """Return the starts at which `size` slices overlap none of the spans, each a start and size."""
    return [
        start
        for start in starts
        if all(start + size <= other or other + length <= start for other, length in spans)
    ]
