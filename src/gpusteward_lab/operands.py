"""The stand-ins for the vendors' images, and the chart values that make the operands use them."""

from typing import NamedTuple

from gpusteward_lab.hardware.state import Flavour
from gpusteward_lab.workloads import REPOSITORY

DRIVER = "nvidia-driver"
VGPU_MANAGER = "nvidia-vgpu-manager"
VGPU_DEVICE_MANAGER = "vgpu-device-manager"
TOOLKIT = "nvidia-container-toolkit"
DCGM_EXPORTER = "dcgm-exporter"
AMD_EXPORTER = "amd-metrics-exporter"

ALL = (DRIVER, VGPU_MANAGER, VGPU_DEVICE_MANAGER, TOOLKIT, DCGM_EXPORTER, AMD_EXPORTER)
DRIVERS: dict[str, Flavour] = {DRIVER: "compute", VGPU_MANAGER: "vgpu"}

OLD_VERSION, NEW_VERSION = "570.172.08", "580.82.07"
BAD_VERSION = "580.82.99"  # It loads, and CUDA fails.
SYSTEMS = ("debian12", "ubuntu22.04", "rhel9")  # The first is a node's by default.
PRECOMPILED_KERNEL = "5.15.0-119-generic"

_VERSION = "dev"


class DriverBuild(NamedTuple):
    """What one tag of a stand-in driver image loads."""

    flavour: Flavour
    version: str  # empty: the simulator's own
    fast_path: bool  # it keeps loaded modules of its own DRIVER_CONFIG_DIGEST


def image(operand: str, tag: str = _VERSION) -> str:
    """Return the reference of an operand's stand-in image."""
    return f"{REPOSITORY}/{operand}:{tag}"


_DRIVER_TAGS = {
    _VERSION: "",
    **{
        f"{version}{suffix}": version
        for version in (OLD_VERSION, NEW_VERSION, BAD_VERSION)
        for suffix in ("", *(f"-{system}" for system in SYSTEMS))
    },
    f"{NEW_VERSION.partition('.')[0]}-{PRECOMPILED_KERNEL}-ubuntu22.04": NEW_VERSION,
}
DRIVER_IMAGES = {
    image(name, tag): DriverBuild(flavour, version, PRECOMPILED_KERNEL not in tag)
    for name, flavour in DRIVERS.items()
    for tag, version in _DRIVER_TAGS.items()
}


def is_missing(reference: str) -> bool:
    """Return whether a reference names a stand-in driver by a tag or digest that it lacks."""
    name = reference.partition("@")[0].partition(":")[0]
    return (
        name in (f"{REPOSITORY}/{driver}" for driver in DRIVERS) and reference not in DRIVER_IMAGES
    )


def chart_values(*, drivers: bool) -> list[str]:
    """Return values that give every operand its stand-in, and enable the drivers if asked."""
    return [
        *(
            f"policy.operands.{name}.{key}={value}"
            for name in ALL
            for key, value in (("repository", REPOSITORY), ("image", name), ("version", _VERSION))
        ),
        *(f"policy.operands.{name}.enabled=true" for name in DRIVERS if drivers),
    ]
