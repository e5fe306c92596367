"""The names under which pods ask for GPUs: extended resources, and DRA's DeviceClasses."""

import re
from collections.abc import Iterable

from gpusteward.api.labels import NAME_PATTERN

DRA_DRIVER = "gpusteward.io"
GPU_CLASS = "gpu.gpusteward.io"  # the chart's DeviceClass for any container's device
VM_CLASS = "vm.gpusteward.io"  # and for any VM's


def resource_pattern(domains: Iterable[str]) -> str:
    """Return a regular expression, for Python and for Go, of the resources under these domains."""
    return f"^({'|'.join(map(re.escape, domains))})/{NAME_PATTERN}$"
