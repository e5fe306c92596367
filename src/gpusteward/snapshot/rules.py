"""The snapshot rules of all vendors, with those that hold for any GPU.

Each file to read is named, since sysfs cannot be read blindly: `rom` and `resource0` touch the
hardware, and `vpd` holds serial numbers and can hang.
"""

from gpusteward.vendors.registry import MANIFESTS
from gpusteward.vendors.snapshot_rules import IoctlPointer, SnapshotRules

_COMMON = SnapshotRules(
    host_files="""
        /etc/os-release /proc/devices /proc/meminfo /proc/1/mountinfo /proc/sys/kernel/osrelease
        /proc/sys/kernel/random/boot_id /sys/class/dmi/id/sys_vendor /sys/class/dmi/id/product_name
        /sys/devices/system/node/online /sys/class/misc/vfio/dev /sys/class/misc/iommu/dev
        /sys/class/vfio/*/dev /sys/bus/mdev/devices/*/mdev_type/name
        /run/gpusteward/*.json /run/gpusteward/stopped-services
    """,
    device_nodes="dri/* dri/by-path/* vfio/* vfio/devices/* iommu",
    modules="vfio* *_vfio_pci iommufd mdev",
    gpu_files="""
        driver_override reset_method sriov_* virtfn* physfn drm/*/dev vfio-dev/*/dev
        iommu_group/type iommu_group/devices/* aer_dev_* mdev_supported_types/*/name
    """,
    waking_gpu_files="current_link_speed current_link_width max_link_speed max_link_width",
    ioctl_pointers={0xC0406400: IoctlPointer(24, 16)},  # DRM_IOCTL_VERSION
    kept_files=(
        "/sys/.*",
        "/proc/(driver/.*|devices|sys/kernel/(osrelease|random/boot_id))",
        "/run/gpusteward/.*",
    ),
    module_aliases=("# .*",),
    log_prefixes=(r"vfio[-\w]*", r"\[drm[^ ]*"),
)

RULES = (_COMMON, *(manifest.snapshot for manifest in MANIFESTS))
LIBRARIES = {library.soname: library for rules in RULES for library in rules.libraries}
