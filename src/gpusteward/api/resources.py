"""Part of the public API."""

from gpusteward.api.labels import NAME_PATTERN

DRA_DRIVER = "gpusteward.io"
# The chart's DeviceClasses for any container's device, and for any VM's.
GPU_CLASS, VM_CLASS = "gpu.gpusteward.io", "vm.gpusteward.io"
RESOURCE_PATTERN = rf"^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/{NAME_PATTERN}$"
