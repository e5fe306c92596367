"""What a snapshot saves of amdgpu and KFD, and what it masks."""

from gpusteward.vendors.snapshot_rules import IoctlPointer, SnapshotRules

SNAPSHOT_RULES = SnapshotRules(
    host_files="""
        /sys/class/kfd/kfd/dev /sys/class/kfd/kfd/topology/nodes/*/properties
        /sys/class/kfd/kfd/topology/nodes/*/mem_banks/*/properties
    """,
    device_nodes="kfd",
    modules="amdgpu amdkcl gim",
    # Never debugfs's amdgpu_gpu_recover: reading it resets the GPU.
    gpu_files="enforce_isolation",
    waking_gpu_files="""
        product_name serial_number unique_id vbios_version mem_info_vram_total mem_info_vram_used
        current_*_partition available_*_partition
    """,
    ioctl_pointers={0x40206445: IoctlPointer(0, 8)},  # DRM_IOCTL_AMDGPU_INFO
    kept_files=(r".*/amdgpu\.ids",),
    log_prefixes=("amdgpu", "kfd", "gim"),
    # The ids of GPUs and hives. sysfs has them in hex, and KFD in decimal.
    decimal_ids=(r"(?<=^unique_id )\d+$", r"(?<=^hive_id )\d+$"),
    hex_id_prefixes=("GPU-", r"\bhive\W{1,16}(?:0x)?"),
    hex_id_files=("unique_id",),
)
