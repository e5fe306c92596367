"""The labels of gpu-feature-discovery that depend on what is offered, and how. No I/O."""

from collections import Counter
from collections.abc import Sequence

from gpusteward.api.layout import Naming, Share
from gpusteward.api.names import label_words
from gpusteward.vendors.abilities import AdvertisedDevice
from gpusteward.vendors.nvidia.mig.discovery import PROFILE
from gpusteward.vendors.nvidia.mig.profiles import WHOLE, dotted, resource
from gpusteward.vendors.types import DiscoveredGpu, Discovery

_LONGEST_VALUE = 63


def labels(
    discovery: Discovery, offerings: Sequence[AdvertisedDevice], naming: Naming
) -> dict[str, str]:
    found = dict(discovery.labels)
    if f"{WHOLE}.count" not in found:  # NVML has described no GPU
        return found
    divided = [gpu for gpu in discovery.gpus if _is_divided(gpu) and gpu.driver_mode == "container"]
    product = found.get(f"{WHOLE}.product", "")
    wholes = [
        each for each in offerings if each.gpu.usable_memory_mib and not _is_divided(each.gpu)
    ]
    instances: dict[str, list[AdvertisedDevice]] = {}
    for each in offerings:
        if PROFILE in each.device.traits:
            instances.setdefault(each.device.traits[PROFILE], []).append(each)

    if any(each.share.strategy == "mps" and each.share.replicas > 1 for each in offerings):
        found["nvidia.com/mps.capable"] = "true"
    if main := [each for each in wholes if label_words(each.gpu.model) == product]:
        found |= _sharing(WHOLE, main, "")
    elif any(label_words(gpu.model) == product for gpu in divided):
        found[f"{WHOLE}.replicas"] = "0"

    if naming == "auto":  # a node without MIG has no strategy to speak of
        naming = "single" if divided else "none"
    if naming == "mixed":
        for profile, alike in instances.items():
            found |= _of_instances(resource(profile), profile, alike)
    elif naming == "single" and divided:
        if len(instances) == 1 and not wholes:
            found |= _of_instances(WHOLE, *instances.popitem())
        elif instances or not wholes:
            found |= _invalid(divided[0])
    if naming != "none":
        found["nvidia.com/mig.strategy"] = naming
    return found


def _is_divided(gpu: DiscoveredGpu) -> bool:
    return gpu.mig is not None and gpu.mig.enabled


def _of_instances(prefix: str, profile: str, alike: Sequence[AdvertisedDevice]) -> dict[str, str]:
    traits = {key: value for key, value in alike[0].device.traits.items() if key != PROFILE}
    found = {f"{prefix}.{key}": value for key, value in traits.items()}
    found[f"{prefix}.count"] = str(len(alike))
    return found | _sharing(prefix, alike, f"-MIG-{dotted(profile)}")


def _sharing(prefix: str, alike: Sequence[AdvertisedDevice], suffix: str) -> dict[str, str]:
    """There is room for one way of sharing: the commonest, among those that keep their name."""
    unrenamed = [each for each in alike if each.resource == each.device.resource]
    shares = Counter(each.share for each in unrenamed or alike)
    share: Share = max(shares, key=lambda each: (shares[each], each.replicas, each.strategy))
    shared = share.replicas > 1
    suffix += "-SHARED" if shared and unrenamed else ""
    found = {"replicas": str(share.replicas), "sharing-strategy": "none"}
    if shared:
        found["sharing-strategy"] = share.strategy
    if alike[0].gpu.model:
        found["product"] = _product(alike[0].gpu, suffix)
    return {f"{prefix}.{key}": value for key, value in found.items()}


def _invalid(gpu: DiscoveredGpu) -> dict[str, str]:
    found = dict.fromkeys(("count", "replicas", "memory"), "0")
    found |= {"product": _product(gpu, "-MIG-INVALID"), "sharing-strategy": ""}
    return {f"{WHOLE}.{key}": value for key, value in found.items()}


def _product(gpu: DiscoveredGpu, suffix: str) -> str:
    return label_words(gpu.model)[: _LONGEST_VALUE - len(suffix)].rstrip("-_.") + suffix
