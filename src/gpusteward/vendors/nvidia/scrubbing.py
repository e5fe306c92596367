"""Finds the module parameters with which the driver hands one process's memory to the next."""

import re

from gpusteward.host.base import Host
from gpusteward.vendors.nvidia.permissions import PARAMS

# The driver drops spaces, ignores the key's case, and reads the value as strtoul does.
_NO_SCRUB = re.compile(
    r'^RegistryDwords(PerDevice)?:"(.*;)?RMDisableScrubOnFree=(0x0*[1-9a-f]|0*[1-9])',
    re.IGNORECASE | re.MULTILINE,
)
_NO_ZEROING = re.compile(r"^InitializeSystemMemoryAllocations:0$", re.MULTILINE)


def warnings(host: Host) -> tuple[str, ...]:
    """Name each such parameter. Only a new load of the module can change one."""
    params = (host.text(PARAMS) or "").replace(" ", "")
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
