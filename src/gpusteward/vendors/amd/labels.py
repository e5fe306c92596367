"""Builds the labels that AMD's node labeller and its Node Feature Discovery rules would give."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpusteward.host import vfio
from gpusteward.host.pci import Function
from gpusteward.vendors.amd.discovery import VF_DEVICE_IDS, AmdGpu

# By the numbers of amdgpu_drm.h.
_FAMILIES = {
    110: "SI",
    120: "CI",
    125: "KV",
    130: "VI",
    135: "CZ",
    141: "AI",
    142: "RV",
    143: "NV",
    144: "VGH",
    145: "GC_11_0_0",
    146: "YC",
    148: "GC_11_0_1",
    149: "GC_10_3_6",
    150: "GC_11_5_0",
    151: "GC_10_3_7",
    152: "GC_12_0_0",
    154: "GC_11_5_4",
}
_MODEL_FEATURES = {"740f": "amd-gpu-mi210", "74a1": "amd-gpu-mi300x"}
_PRODUCT_SPELLING = str.maketrans(" ", "_", "()")


def node_labels(
    functions: Sequence[Function], gpus: Sequence[AmdGpu], version: str, source_version: str
) -> dict[str, str]:
    """Return the labels for AMD's PCI functions, of which `gpus` are those on amdgpu."""
    ids = [function.device_hex for function in functions]
    features = {"amd-vgpu" if device_id in VF_DEVICE_IDS else "amd-gpu" for device_id in ids}
    features |= {_MODEL_FEATURES[device_id] for device_id in ids if device_id in _MODEL_FEATURES}
    labels = {f"feature.node.kubernetes.io/{feature}": "true" for feature in features}
    if not gpus:
        on_vfio = (function.device_hex for function in functions if vfio.is_vfio(function.driver))
        return labels | _counted("device-id", on_vfio)

    node_wide = {
        "driver-version": version,
        "driver-src-version": source_version,
        "compute-partitioning-supported": str(any(gpu.has_compute_modes for gpu in gpus)).lower(),
        "memory-partitioning-supported": str(any(gpu.has_memory_modes for gpu in gpus)).lower(),
    }
    layouts = {gpu.layout for gpu in gpus}
    if len(layouts) == 1 and gpus[0].layout:
        node_wide["compute-memory-partition"] = gpus[0].layout
    labels |= {f"amd.com/gpu.{kind}": value for kind, value in node_wide.items()}

    # Partitions count as devices, except under the PCI id, which they do not have.
    devices = [(gpu, node) for gpu in gpus for node in gpu.kfd_nodes]
    chips = [gpu.chip for gpu, _ in devices if gpu.chip]
    products = (gpu.product.translate(_PRODUCT_SPELLING) for gpu, _ in devices)
    labels |= _counted("device-id", (amd_gpu.gpu.function.device_hex for amd_gpu in gpus))
    labels |= _counted("product-name", products)
    labels |= _counted("family", (_FAMILIES.get(chip.family) for chip in chips))
    labels |= _counted("cu-count", (node.cu_count for _, node in devices))
    labels |= _counted("simd-count", (node.simd_count for _, node in devices))
    labels |= _counted("vram", (_gibibytes(node.vram_bytes) for _, node in devices))
    firmware = Counter(
        f"beta.amd.com/gpu.firmware.{block}.{part}.{number}"
        for chip in chips
        for block, numbers in chip.firmware.items()
        for part, number in zip(("fw", "feat"), numbers, strict=True)
    )
    return labels | {key: str(count) for key, count in firmware.items()}


def warnings(gpus: Sequence[AmdGpu]) -> tuple[str, ...]:
    """Warn of each GPU that gets no family label."""
    return tuple(
        f"the family of the GPU at {amd_gpu.gpu.function.address} is unknown"
        for amd_gpu in gpus
        if not amd_gpu.chip or amd_gpu.chip.family not in _FAMILIES
    )


def _gibibytes(size: int) -> str:
    return f"{((size >> 20) + 512) // 1024}G" if size else ""


def _counted(kind: str, values: Iterable[str | int | None]) -> dict[str, str]:
    """Return one property's labels: how many devices have each value, or the value if all agree."""
    counts = Counter(str(value) for value in values if value)
    key, beta_key = f"amd.com/gpu.{kind}", f"beta.amd.com/gpu.{kind}"
    labels = {f"{beta_key}.{value}": str(count) for value, count in counts.items()}
    if len(counts) == 1:
        return labels | dict.fromkeys((key, beta_key), next(iter(counts)))
    return labels | {f"{key}.{value}": str(count) for value, count in counts.items()}
