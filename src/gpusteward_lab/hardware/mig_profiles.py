"""The shapes of MIG instances, and where on a GPU each may lie. The data is in mig.toml."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

_COMPUTE_SLICES = (1, 2, 3, 4, 7)  # of a compute instance, by its profile's constant and id


class GpuInstanceProfile(msgspec.Struct, frozen=True, array_like=True):
    """Of a GPU instance."""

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
        return int(self.name.partition("g")[0])


class ComputeProfile(msgspec.Struct, frozen=True):
    name: str
    id: int
    slices: int
    multiprocessors: int
    starts: tuple[int, ...]  # in the GPU instance's compute slices


class Placement(NamedTuple):
    profile: GpuInstanceProfile
    start: int


class MigSupport(msgspec.Struct, frozen=True):
    profiles: tuple[GpuInstanceProfile, ...]  # from the smallest to the whole GPU
    # Ampere keeps the mode in its InfoROM and needs a reset. Later GPUs keep it in the driver.
    needs_reset: bool = False

    @property
    def whole(self) -> GpuInstanceProfile:
        return self.profiles[-1]

    def starts(self, profile: GpuInstanceProfile) -> range:
        """An instance is aligned to its size, and the last memory slice may have no compute."""
        return range(0, self.whole.slices - profile.slices + 1, profile.size)

    def free_starts(self, profile: GpuInstanceProfile, taken: Sequence[Placement]) -> list[int]:
        if not self._engine_room(profile, taken):
            return []
        spans = [(each.start, each.profile.size) for each in taken]
        return unoccupied(self.starts(profile), profile.size, spans)

    def capacity(self, profile: GpuInstanceProfile, taken: Sequence[Placement] = ()) -> int:
        return min(len(self.free_starts(profile, taken)), self._engine_room(profile, taken))

    def _engine_room(self, profile: GpuInstanceProfile, taken: Sequence[Placement]) -> int:
        """Return how many more instances of a profile the media engines that are left allow."""
        room = self.whole.size
        for kind, needed in enumerate(profile.media_engines):
            used = sum(placed.profile.media_engines[kind] for placed in taken)
            if needed:
                room = min(room, (self.whole.media_engines[kind] - used) // needed)
        return room

    def instance_id(self, profile: GpuInstanceProfile, start: int) -> int:
        """Ids number the halves of the memory, then its quarters and so on; the whole is 0."""
        return (self.whole.size + start) // profile.size - 1

    def arrange(
        self, names: Sequence[str], taken: Sequence[Placement] = ()
    ) -> list[Placement] | None:
        """Find room for instances of these profiles, if there is any."""
        if not names:
            return list(taken)
        for profile in (each for each in self.profiles if each.name == names[0]):
            for start in self.free_starts(profile, taken):
                if found := self.arrange(names[1:], [*taken, Placement(profile, start)]):
                    return found
        return None

    def fits(self, instances: Sequence[tuple[str, int]]) -> list[Placement] | None:
        """Return instances of these profiles at these starts, if they can all be there."""
        taken: list[Placement] = []
        for name, start in instances:
            profile = next((each for each in self.profiles if each.name == name), None)
            if profile is None or start not in self.free_starts(profile, taken):
                return None
            taken.append(Placement(profile, start))
        return taken

    def compute_profiles(self, parent: GpuInstanceProfile) -> list[ComputeProfile]:
        """A compute instance takes all of its GPU instance, or up to half, rounded up."""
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
