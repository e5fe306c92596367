"""What a snapshot saves of NVIDIA's driver and of NVML's answers, and what it masks."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from gpusteward.vendors.snapshot_rules import FunctionCall, RecordedLibrary, SnapshotRules

# What discovery does not ask, but a reader of the snapshot or a later release may.
_SYSTEM_QUERIES = ("nvmlSystemGetDriverVersion", "nvmlSystemGetNVMLVersion", "nvmlDeviceGetCount")
_GPU_QUERIES = """Index PciInfo Serial VbiosVersion Architecture Brand PersistenceMode ComputeMode
    VirtualizationMode HostVgpuMode EccMode UtilizationRates PowerUsage EnforcedPowerLimit
    CurrPcieLinkGeneration CurrPcieLinkWidth MaxPcieLinkGeneration MaxPcieLinkWidth"""
_NVSWITCH_CLASS = 0x0680


class _NeverHits(dict[str, Any]):
    def __contains__(self, _: object) -> bool:
        return False


def _disable_function_cache() -> None:
    """Stop pynvml from keeping the first library's functions, as one process may use several."""
    if pynvml := sys.modules.get("pynvml"):
        vars(pynvml)["_nvmlGetFunctionPointer_cache"] = _NeverHits()


def _query_more(calls: Sequence[FunctionCall]) -> None:
    """Ask NVML about the system, and about each GPU whose handle the task has got."""
    pynvml = sys.modules["pynvml"]
    handles = [args[-1]._obj for name, args in calls if name.startswith("nvmlDeviceGetHandleBy")]
    queries: list[FunctionCall] = [(name, ()) for name in _SYSTEM_QUERIES]
    for handle in handles:
        queries += [(f"nvmlDeviceGet{name}", (handle,)) for name in _GPU_QUERIES.split()]
    for name, args in queries:
        with contextlib.suppress(pynvml.NVMLError):
            getattr(pynvml, name)(*args)


_NVML = RecordedLibrary(
    soname="libnvidia-ml.so.1",
    binding="pynvml",
    on_load=_disable_function_cache,
    not_supported=3,  # NVML_ERROR_NOT_SUPPORTED
    insufficient_size=7,  # NVML_ERROR_INSUFFICIENT_SIZE
    shutdown="nvmlShutdown",
    query_more=_query_more,
    raw_uuids={"nvmlDeviceGetGpuFabricInfo": (1, 0), "nvmlDeviceGetGpuFabricInfoV": (1, 4)},
    serial_functions=".*GetSerial",
)

SNAPSHOT_RULES = SnapshotRules(
    host_files="""
        /proc/driver/nvidia/version /proc/driver/nvidia/params
        /proc/driver/nvidia/gpus/*/information /run/gpusteward/mps/*.json /run/nvidia/*.pid
        /run/nvidia/validations/.driver-* /run/mellanox/drivers/.driver-ready
    """,
    device_nodes="nvidia* nvidia-caps/*",
    modules="nvidia* nouveau nova* gdrdrv mlx5_core ib_core",
    waking_gpu_files="nvidia/current_vgpu_type",
    pci_classes=(_NVSWITCH_CLASS,),
    libraries=(_NVML,),
    kept_files=(
        r"/run/nvidia/(validations/)?[^/]+",
        r"/run/mellanox/drivers/[^/]+",
        r".*/nvidia-vgpu-mgr\.pid",
    ),
    module_aliases=("alias char-major-195-.*",),  # 195 is the major number of NVIDIA's nodes
    log_prefixes=("NVRM", r"nvidia[-\w]*", "nouveau", r"nova\w*"),
    daemons=("nvidia-", "nv-fabric"),  # A driver container is judged by its daemons.
    hex_id_prefixes=(r"\bPDI\W{1,16}(?:0x)?",),
)
