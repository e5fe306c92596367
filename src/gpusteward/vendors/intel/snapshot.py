"""What a snapshot saves of the i915 and xe drivers."""

from gpusteward.vendors.snapshot_rules import IoctlPointer, SnapshotRules

SNAPSHOT_RULES = SnapshotRules(
    device_nodes="mei[0-9]*",
    modules="i915 xe",
    waking_gpu_files="drm/*/lmem_total_bytes",
    ioctl_pointers={
        0xC0286440: IoctlPointer(16, 12),  # DRM_IOCTL_XE_DEVICE_QUERY
        0xC0106479: IoctlPointer(16, 8, item_size=24),  # DRM_IOCTL_I915_QUERY
    },
    log_prefixes=("i915", "xe"),
)
