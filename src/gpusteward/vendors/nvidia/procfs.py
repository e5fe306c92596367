"""The module still knows who a GPU is when NVML cannot say."""

import re

from gpusteward.host.base import Host
from gpusteward.vendors.nvidia.nvml import NvmlGpu

GPUS = "/proc/driver/nvidia/gpus"


def describe(host: Host, address: str) -> NvmlGpu:
    text = host.text(f"{GPUS}/{address}/information") or ""
    fields = dict(re.findall(r"^(.+?):\s+(.*?)\s*$", text, re.MULTILINE))
    uuid, minor, name = (fields.get(key, "") for key in ("GPU UUID", "Device Minor", "Model"))
    return NvmlGpu(
        uuid=uuid if re.fullmatch(r"GPU-[0-9a-f-]{36}", uuid) else "",  # question marks until used
        minor=int(minor) if minor.isdecimal() else None,
        name="" if name == "Unknown" else name,
    )
