"""ioctl numbers in the generic Linux encoding (x86-64 and arm64), and the call all DRM shares."""

import ctypes

from gpusteward.host.tasks import DeviceFile

WRITE, READ = 1, 2
DRM_COMMAND_BASE = 0x40


def number(direction: int, group: str, index: int, argument: type[ctypes.Structure]) -> int:
    """Return the number that the kernel's _IOC macro gives."""
    return direction << 30 | ctypes.sizeof(argument) << 16 | ord(group) << 8 | index


class _DrmVersion(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int * 3),
        ("name_length", ctypes.c_size_t),
        ("name", ctypes.c_void_p),
        ("date_and_description", ctypes.c_size_t * 4),
    )


DRM_IOCTL_VERSION = number(READ | WRITE, "d", 0x00, _DrmVersion)


def drm_driver(device: DeviceFile) -> str:
    """Return the name of the driver behind a DRM node.

    Ask this first: each driver gives its own meaning to the ioctl numbers that follow.
    """
    name = ctypes.create_string_buffer(64)
    device.ioctl(DRM_IOCTL_VERSION, _DrmVersion(name_length=63, name=ctypes.addressof(name)))
    return name.value.decode(errors="replace")
