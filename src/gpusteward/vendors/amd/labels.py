"""The labels of AMD's node labeller and of its Node Feature Discovery rules."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpusteward.host import vfio
from gpusteward.host.pci import Function
from gpusteward.vendors.amd.ioctls import DriverFacts
from gpusteward.vendors.amd.kfd import KfdNode

FAMILIES = {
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
# In a VM these look like any other function, so only the id tells.
_VIRTUAL_IDS = {
    "7410",
    "74b5",
    "74bd",
    "74b6",
    "74bc",
    "74b9",
    "75b0",
    "75b8",
    "75b3",
    "73ae",
    "7461",
}
_MODEL_FEATURES = {"740f": "amd-gpu-mi210", "74a1": "amd-gpu-mi300x"}


@dataclass(frozen=True)
class Described:
    """All that the labels say about one GPU."""

    function: Function
    product: str
    partitions: tuple[KfdNode, ...]
    layout: str
    can_partition: tuple[bool, bool]  # compute, memory
    facts: DriverFacts | None


def is_virtual(function: Function) -> bool:
    return function.virtual or function.device_hex in _VIRTUAL_IDS


def describe(
    functions: Sequence[Function], gpus: Sequence[Described], version: str, source_version: str
) -> dict[str, str]:
    ids = [function.device_hex for function in functions]
    features = {"amd-vgpu" if each in _VIRTUAL_IDS else "amd-gpu" for each in ids}
    features |= {_MODEL_FEATURES[each] for each in ids if each in _MODEL_FEATURES}
    labels = {f"feature.node.kubernetes.io/{feature}": "true" for feature in features}
    if not gpus:
        passed = (function.device_hex for function in functions if vfio.is_vfio(function.driver))
        return labels | _counted("device-id", passed)

    plain = {
        "driver-version": version,
        "driver-src-version": source_version,
        "compute-partitioning-supported": str(any(gpu.can_partition[0] for gpu in gpus)).lower(),
        "memory-partitioning-supported": str(any(gpu.can_partition[1] for gpu in gpus)).lower(),
    }
    layouts = {gpu.layout for gpu in gpus}
    if len(layouts) == 1 and gpus[0].layout:
        plain["compute-memory-partition"] = gpus[0].layout
    labels |= {f"amd.com/gpu.{kind}": value for kind, value in plain.items()}

    # Partitions count as devices, except under the PCI id, which they do not have.
    devices = [(gpu, node) for gpu in gpus for node in gpu.partitions]
    answered = [gpu.facts for gpu, _ in devices if gpu.facts]
    spelling = str.maketrans(" ", "_", "()")
    labels |= _counted("device-id", (gpu.function.device_hex for gpu in gpus))
    labels |= _counted("product-name", (gpu.product.translate(spelling) for gpu, _ in devices))
    labels |= _counted("family", (FAMILIES.get(facts.family) for facts in answered))
    labels |= _counted("cu-count", (node.cu_count for _, node in devices))
    labels |= _counted("simd-count", (node.simd_count for _, node in devices))
    labels |= _counted("vram", (_gibibytes(node.vram_bytes) for _, node in devices))
    firmware = Counter(
        f"beta.amd.com/gpu.firmware.{block}.{part}.{number}"
        for facts in answered
        for block, numbers in facts.firmware.items()
        for part, number in zip(("fw", "feat"), numbers, strict=True)
    )
    return labels | {key: str(count) for key, count in firmware.items()}


def _gibibytes(size: int) -> str:
    return f"{((size >> 20) + 512) // 1024}G" if size else ""


def _counted(kind: str, values: Iterable[str | int | None]) -> dict[str, str]:
    counts = Counter(str(value) for value in values if value)
    current, beta = f"amd.com/gpu.{kind}", f"beta.amd.com/gpu.{kind}"
    labels = {f"{beta}.{value}": str(count) for value, count in counts.items()}
    if len(counts) == 1:
        return labels | dict.fromkeys((current, beta), next(iter(counts)))
    return labels | {f"{current}.{value}": str(count) for value, count in counts.items()}
