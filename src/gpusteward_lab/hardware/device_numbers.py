"""The major and minor numbers of the simulated character devices."""

from collections.abc import Collection
from typing import NamedTuple

NVIDIACTL_MINOR = 255
MODESET_MINOR = 254
VFIO_MINOR, IOMMUFD_MINOR = 196, 120  # under the major `misc`
# The kernel's list of devices sets these aside for local use. The preload knows the same ranges.
_LOCAL_MAJORS = (*range(120, 128), *range(60, 64))


class DeviceNumber(NamedTuple):
    """The number of a character device."""

    major: int
    minor: int


class Majors(NamedTuple):
    """The major number of each simulated driver."""

    drm: int
    kfd: int
    nvidia: int
    uvm: int
    stale_uvm: int  # what nvidia-uvm had before it was last loaded
    misc: int
    vfio_group: int
    vfio_device: int
    caps: int
    mei: int


def choose_majors(taken: Collection[int] = ()) -> Majors:
    """Return majors for the simulated drivers that avoid the real machine's, which are `taken`."""
    free = [major for major in _LOCAL_MAJORS if major not in taken][: len(Majors._fields)]
    if len(free) < len(Majors._fields):
        raise OSError("this machine's drivers leave too few device numbers for simulated GPUs")
    return Majors(*free)
