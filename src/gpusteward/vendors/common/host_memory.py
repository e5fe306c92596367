"""Reads the host's memory use, for a GPU that computes in the host's memory."""

import re

from gpusteward.host.base import Host
from gpusteward.vendors.common.free_memory import MemoryUse


def host_memory(host: Host) -> MemoryUse | None:
    """Return the used and the available memory; None if /proc/meminfo does not say."""
    lines = re.findall(r"^(\w+): +(\d{1,20}) kB", host.text("/proc/meminfo") or "", re.MULTILINE)
    sizes = {name: int(kib) << 10 for name, kib in lines}
    if "MemTotal" not in sizes or "MemAvailable" not in sizes:
        return None
    return MemoryUse(sizes["MemTotal"] - sizes["MemAvailable"], sizes["MemAvailable"])
