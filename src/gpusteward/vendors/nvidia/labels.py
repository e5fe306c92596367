"""NVIDIA's `Labeler`: the node labels of gpu-feature-discovery. No I/O.

`hardware_labels` come from discovery. `present` then adds those that depend on what is advertised.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpusteward.api.labels import to_label_value
from gpusteward.api.layouts import NamingStrategy
from gpusteward.api.node import NodeSpec
from gpusteward.api.profile import CONTAINER
from gpusteward.host import pci
from gpusteward.vendors.abilities import AdvertisedDevice, NodeLabels
from gpusteward.vendors.nvidia.mig.profiles import PROFILE_TRAIT, WHOLE_GPU, dotted, resource_name
from gpusteward.vendors.nvidia.nvml import NvmlGpu, NvmlReport
from gpusteward.vendors.types import DiscoveredGpu, Discovery

_FAMILIES = {
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    7: "volta",
    8: "ampere",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}
_MODES: dict[int | None, str] = {pci.VGA: "graphics", pci.THREE_D: "compute"}
_MAX_VALUE_LENGTH = 63


def family(major: int, minor: int) -> str:
    """Return the name of the architecture that has this compute capability."""
    if major == 7 and minor >= 5:
        return "turing"
    if major == 8 and minor >= 9:
        return "ada-lovelace"
    return _FAMILIES.get(major, "undefined")


def hardware_labels(
    functions: Sequence[pci.Function],
    report: NvmlReport,
    driver_version: str,
    machine: str,
    pci_configs: Sequence[bytes],
) -> dict[str, str]:
    """Return the labels of a node whose GPUs are all whole and unshared."""
    labels = {"gpu.present": "true", **_vgpu_guest_labels(pci_configs)}
    gpus = {
        function: gpu
        for function in functions
        if (gpu := report.gpus.get(function.address)) and gpu.uuid
    }
    if gpus:
        classes = {function.class_id for function in gpus}
        labels |= _version_labels(driver_version, report.cuda_version) | _model_labels(gpus)
        labels |= {
            "gpu.machine": to_label_value(machine) or "unknown",
            "gpu.mode": _MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown",
            "mig.capable": str(any(gpu.mig is not None for gpu in gpus.values())).lower(),
            "mps.capable": "false",  # in the vendor's sense: until a GPU is shared by MPS
        }
        cliques = {gpu.clique for gpu in gpus.values() if gpu.clique}
        if len(cliques) == 1:
            labels["gpu.clique"] = cliques.pop()
    return {f"nvidia.com/{key}": value for key, value in labels.items()}


def present(
    discovery: Discovery,
    offerings: Sequence[AdvertisedDevice],
    naming: NamingStrategy,
    spec: NodeSpec,
) -> NodeLabels:
    """Return the discovery's labels, adjusted for sharing, MIG instances and the MIG strategy."""
    labels = dict(discovery.labels)
    if f"{WHOLE_GPU}.count" not in labels:  # NVML has described no GPU
        return NodeLabels(labels)
    mig_gpus = [gpu for gpu in discovery.gpus if _in_mig_mode(gpu) and gpu.driver_mode == CONTAINER]
    product = labels.get(f"{WHOLE_GPU}.product", "")
    whole = [
        offer for offer in offerings if offer.gpu.usable_memory_mib and not _in_mig_mode(offer.gpu)
    ]
    by_profile: dict[str, list[AdvertisedDevice]] = {}
    for offer in offerings:
        if PROFILE_TRAIT in offer.device.traits:
            by_profile.setdefault(offer.device.traits[PROFILE_TRAIT], []).append(offer)

    if any(offer.share.strategy == "mps" and offer.share.replicas > 1 for offer in offerings):
        labels["nvidia.com/mps.capable"] = "true"
    if of_product := [offer for offer in whole if to_label_value(offer.gpu.model) == product]:
        labels |= _sharing_labels(WHOLE_GPU, of_product, "")
    elif any(to_label_value(gpu.model) == product for gpu in mig_gpus):
        labels[f"{WHOLE_GPU}.replicas"] = "0"

    if naming == "auto":  # a node without MIG has no strategy to speak of
        naming = "single" if mig_gpus else "none"
    if naming == "mixed":
        for profile, offers in by_profile.items():
            labels |= _mig_labels(resource_name(profile), profile, offers)
    elif naming == "single" and mig_gpus:
        if len(by_profile) == 1 and not whole:
            labels |= _mig_labels(WHOLE_GPU, *by_profile.popitem())
        elif by_profile or not whole:
            labels |= _invalid_mig_labels(mig_gpus[0])
    if naming != "none":
        labels["nvidia.com/mig.strategy"] = naming
    return NodeLabels(labels)


def _model_labels(gpus: Mapping[pci.Function, NvmlGpu]) -> dict[str, str]:
    """Describe the node's main model, since these labels have room for only one.

    The main model is the largest that is advertised whole, and is not only the console's.
    """
    by_model: dict[tuple[str, int], list[pci.Function]] = {}
    for function, gpu in gpus.items():
        by_model.setdefault((gpu.name, gpu.memory_mib), []).append(function)

    def rank(model: tuple[str, int]) -> tuple[bool, bool, int, str]:
        whole = [function for function in by_model[model] if not gpus[function].mig_enabled]
        return bool(whole), not all(function.console for function in whole), model[1], model[0]

    name, memory = max(by_model, key=rank)
    labels = {
        "gpu.count": str(sum(gpu.name == name for gpu in gpus.values())),
        "gpu.replicas": "1",
        "gpu.sharing-strategy": "none",
    }
    if name:
        labels["gpu.product"] = to_label_value(name)
    if memory:
        labels["gpu.memory"] = str(memory)
    if capability := gpus[by_model[name, memory][0]].capability:
        labels["gpu.family"] = family(*capability)
        labels["gpu.compute.major"], labels["gpu.compute.minor"] = map(str, capability)
    return labels


def _version_labels(driver: str, cuda: int) -> dict[str, str]:
    labels: dict[str, str] = {}
    if driver:
        major, minor, revision, *_ = [*driver.split("."), "", ""]
        labels |= {"cuda.driver-version.full": driver, "cuda.driver-version.revision": revision}
        labels["cuda.driver.rev"] = revision
        for prefix in ("cuda.driver-version", "cuda.driver"):
            labels |= {f"{prefix}.major": major, f"{prefix}.minor": minor}
    if cuda:
        major, minor = str(cuda // 1000), str(cuda % 1000 // 10)
        labels["cuda.runtime-version.full"] = f"{major}.{minor}"
        for prefix in ("cuda.runtime-version", "cuda.runtime"):
            labels |= {f"{prefix}.major": major, f"{prefix}.minor": minor}
    return labels


def _vgpu_guest_labels(pci_configs: Sequence[bytes]) -> dict[str, str]:
    """Say whether this node is a VM with a vGPU, and which driver its host has.

    Inside a VM, a vGPU has a PCI capability signed "VF" whose record 0 names the host's driver.
    """
    capabilities = map(pci.vendor_capability, pci_configs)
    capability = next((content for content in capabilities if content[3:5] == b"VF"), None)
    labels = {"vgpu.present": str(capability is not None).lower()}
    records = capability[5:] if capability else b""
    while len(records) > 1 and records[0] != 0 and records[1] != 0:
        records = records[records[1] :]
    if len(records) >= 22 and records[0] == 0:
        for key, text in (("version", records[2:12]), ("branch", records[12:22])):
            labels[f"vgpu.host-driver-{key}"] = text.strip(b"\0").decode(errors="replace")
    return labels


def _in_mig_mode(gpu: DiscoveredGpu) -> bool:
    return gpu.mig is not None and gpu.mig.enabled


def _mig_labels(prefix: str, profile: str, offers: Sequence[AdvertisedDevice]) -> dict[str, str]:
    """Describe the MIG devices of one profile."""
    traits = offers[0].device.traits
    labels = {f"{prefix}.{key}": value for key, value in traits.items() if key != PROFILE_TRAIT}
    labels[f"{prefix}.count"] = str(len(offers))
    return labels | _sharing_labels(prefix, offers, f"-MIG-{dotted(profile)}")


def _sharing_labels(prefix: str, offers: Sequence[AdvertisedDevice], suffix: str) -> dict[str, str]:
    """Describe how devices of one kind are shared, and add `suffix` to their product.

    The labels have room for one way of sharing: the commonest among devices that keep their name.
    """
    unrenamed = [offer for offer in offers if offer.resource == offer.device.resource]
    shares = Counter(offer.share for offer in unrenamed or offers)
    share = max(shares, key=lambda share: (shares[share], share.replicas, share.strategy))
    shared = share.replicas > 1
    suffix += "-SHARED" if shared and unrenamed else ""
    labels = {
        "replicas": str(share.replicas),
        "sharing-strategy": share.strategy if shared else "none",
    }
    if offers[0].gpu.model:
        labels["product"] = _product(offers[0].gpu, suffix)
    return {f"{prefix}.{key}": value for key, value in labels.items()}


def _invalid_mig_labels(gpu: DiscoveredGpu) -> dict[str, str]:
    """Mark a node whose devices are not all alike, as the strategy `single` needs them to be."""
    labels = dict.fromkeys(("count", "replicas", "memory"), "0")
    labels |= {"product": _product(gpu, "-MIG-INVALID"), "sharing-strategy": ""}
    return {f"{WHOLE_GPU}.{key}": value for key, value in labels.items()}


def _product(gpu: DiscoveredGpu, suffix: str) -> str:
    return to_label_value(gpu.model)[: _MAX_VALUE_LENGTH - len(suffix)].rstrip("-_.") + suffix
