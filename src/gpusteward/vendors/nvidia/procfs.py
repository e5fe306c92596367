"""Reads what the nvidia kernel module publishes about itself and its GPUs, without NVML.

A MIG *capability* is a file under /proc that stands for one permission, such as the use of one
instance. It names a device node, which a process must open to have that permission.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpusteward.host.base import Host, HostError

GPUS = "/proc/driver/nvidia/gpus"
OPEN_TO_ALL = 0o666

_PARAMS = "/proc/driver/nvidia/params"
_CAPABILITIES = "/proc/driver/nvidia/capabilities"
_GLOBAL_CAPABILITIES = (f"{_CAPABILITIES}/mig/config", f"{_CAPABILITIES}/mig/monitor")
_MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# The driver drops spaces, ignores the key's case, and reads the value as strtoul does.
_NO_SCRUB = re.compile(
    r'^RegistryDwords(PerDevice)?:"(.*;)?RMDisableScrubOnFree=(0x0*[1-9a-f]|0*[1-9])',
    re.IGNORECASE | re.MULTILINE,
)
_NO_ZEROING = re.compile(r"^InitializeSystemMemoryAllocations:0$", re.MULTILINE)


class GpuInformation(NamedTuple):
    """A GPU's identity, which the module knows even when NVML does not answer."""

    uuid: str
    minor: int | None
    name: str


@dataclass(frozen=True)
class NodePermissions:
    """The mode and owner that the module wants a device node to have."""

    mode: int = OPEN_TO_ALL
    owner: tuple[int, int] = (0, 0)
    managed: bool = True  # if not, the administrator makes the nodes

    @property
    def required_mode(self) -> int | None:
        """The bits that the node must at least have; None if they are up to the administrator."""
        return self.mode if self.managed else None


def module_version(host: Host) -> str:
    """Return the version of the loaded module; empty if none is loaded."""
    return host.text("/sys/module/nvidia/version") or ""


def gpu_information(host: Host, address: str) -> GpuInformation:
    text = host.text(f"{GPUS}/{address}/information") or ""
    fields = dict(re.findall(r"^(.+?):\s+(.*?)\s*$", text, re.MULTILINE))
    uuid, minor, name = (fields.get(key, "") for key in ("GPU UUID", "Device Minor", "Model"))
    return GpuInformation(
        uuid=uuid if re.fullmatch(r"GPU-[0-9a-f-]{36}", uuid) else "",  # question marks until used
        minor=int(minor) if minor.isdecimal() else None,
        name="" if name == "Unknown" else name,
    )


def require_minor(host: Host, address: str) -> int:
    """Return the minor of a GPU's node, which a reset can change. Raises HostError."""
    minor = gpu_information(host, address).minor
    if minor is None:
        raise HostError(f"the nvidia module does not hold {address}")
    return minor


def node_permissions(host: Host, path: str = _PARAMS) -> NodePermissions:
    """Read the module's parameters, or the file of one capability. Their numbers are decimal."""
    lines = re.findall(r"^(\w+): (\d+)$", host.text(path) or "", re.MULTILINE)
    values = {name: int(value) for name, value in lines}
    return NodePermissions(
        mode=values.get("DeviceFileMode", OPEN_TO_ALL) & 0o777,
        owner=(values.get("DeviceFileUID", 0), values.get("DeviceFileGID", 0)),
        managed=values.get("ModifyDeviceFiles", values.get("DeviceFileModify", 1)) == 1,
    )


def scrubbing_warnings(host: Host) -> tuple[str, ...]:
    """Warn of each module parameter with which one process's memory reaches the next uncleared.

    Only a new load of the module can change such a parameter.
    """
    params = (host.text(_PARAMS) or "").replace(" ", "")
    causes = (
        (_NO_SCRUB, "RMDisableScrubOnFree", "GPU memory"),
        (_NO_ZEROING, "NVreg_InitializeSystemMemoryAllocations=0", "host memory"),
    )
    return tuple(
        f"the nvidia module is loaded with {setting}, so a pod can read what others have left in "
        f"{memory}; remove that parameter, and load the module again"
        for pattern, setting, memory in causes
        if pattern.search(params)
    )


def capability_path(gpu_minor: int, instance_id: int, compute_id: int | None = None) -> str:
    """Return the capability of a GPU instance, or of a compute instance inside it."""
    compute = "" if compute_id is None else f"/ci{compute_id}"
    return f"{_CAPABILITIES}/gpu{gpu_minor}/mig/gi{instance_id}{compute}/access"


def capability_minor(host: Host, capability: str) -> int | None:
    """Return the minor of a capability's device node; None if there is no such capability."""
    match = re.search(r"^DeviceFileMinor: (\d+)$", host.text(capability) or "", re.MULTILINE)
    return int(match[1]) if match else None


def gpus_with_capabilities(host: Host) -> list[int]:
    """Return the minors of the GPUs that have a folder of capabilities."""
    return _numbered(host, _CAPABILITIES, "gpu")


def instance_capabilities(host: Host, gpu_minor: int) -> list[str]:
    """Return the capabilities of a GPU's instances. They exist exactly while the instances do."""
    folder = f"{_CAPABILITIES}/gpu{gpu_minor}/mig"
    return [
        capability_path(gpu_minor, instance_id, compute_id)
        for instance_id in _numbered(host, folder, "gi")
        for compute_id in (None, *_numbered(host, f"{folder}/gi{instance_id}", "ci"))
    ]


def management_capabilities(host: Host, gpu_minors: Iterable[int]) -> list[str]:
    """Return the capabilities that it takes to list and change the instances of these GPUs."""
    of_instances = (path for minor in gpu_minors for path in instance_capabilities(host, minor))
    return [*_GLOBAL_CAPABILITIES, *of_instances]


def reserved_instance_minors(host: Host, gpu_minor: int) -> list[int]:
    """Return the node minor of each GPU instance that a GPU could be given, and does not have.

    The driver sets a minor aside for every possible instance, so its node can be made first.
    """
    existing, table = instance_capabilities(host, gpu_minor), host.text(_MIG_MINORS) or ""
    return [
        int(minor)
        for instance_id, minor in re.findall(rf"^gpu{gpu_minor}/gi(\d+)/access (\d+)$", table, re.M)
        if capability_path(gpu_minor, int(instance_id)) not in existing
    ]


def mig_fingerprints(host: Host, addresses: Iterable[str]) -> dict[str, str]:
    """Return, for each of these GPUs that has MIG instances, text that changes when they do.

    The names of the capabilities are enough, since an instance's id follows from its placement.
    """
    by_minor = {
        minor: " ".join(capabilities)
        for minor in gpus_with_capabilities(host)
        if (capabilities := instance_capabilities(host, minor))
    }
    if not by_minor:
        return {}
    minors = ((address, gpu_information(host, address).minor) for address in addresses)
    return {address: by_minor[minor] for address, minor in minors if minor in by_minor}


def _numbered(host: Host, folder: str, prefix: str) -> list[int]:
    """Return N for each entry of a folder that is called `prefix`N."""
    matches = (re.fullmatch(rf"{prefix}(\d+)", name) for name in host.names(folder))
    return [int(match[1]) for match in matches if match]
