"""What the dynamic loader needs before one of NVIDIA's programs can start."""

import posixpath
import re
from collections.abc import Mapping

from gpusteward.host.base import Host
from gpusteward_lab.hardware import driver_layouts
from gpusteward_lab.hardware.files import ld_cache
from gpusteward_lab.hardware.programs.invocation import ProgramExit

_NVML = "libnvidia-ml.so.1"


def failure(host: Host, program: str, root: str, env: Mapping[str, str]) -> ProgramExit | None:
    """Return how a program that is confined to `root` fails to start; None if it starts."""
    name = posixpath.basename(program)
    if not name.startswith("nvidia-"):
        return None
    if not host.locate(driver_layouts.LOADER, root):
        return ProgramExit(1, f"{name}: No such file or directory\n")
    cache = host.text(root.rstrip("/") + ld_cache.PATH) or ""
    cached = re.findall(rf"(/[^\0]+)/{re.escape(_NVML)}\0", cache)
    folders = (*env.get("LD_LIBRARY_PATH", "").split(":"), *cached, *driver_layouts.LOADER_FOLDERS)
    if name == "nvidia-smi" and not any(host.locate(f"{path}/{_NVML}", root) for path in folders):
        return ProgramExit(12, "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.\n")
    return None
