"""Which partition is asked of each GPU, by its profile or by the vendor's config. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusteward.api.change import DesiredConfig
from gpusteward.api.configs import PartitionRequest
from gpusteward.api.node import GPUStatus
from gpusteward.api.partition import Partition
from gpusteward.api.profile import Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.host import services

_BAD_CONFIG = "BadPartitionConfig"


class Wish(NamedTuple):
    partition: Partition
    source: str  # who asks for it, for people


def wishes(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> tuple[dict[str, Wish], list[str]]:
    """Return the wishes by address, and warnings. Raises RefusalError."""
    request = desired.partitions
    assigned = _assigned(gpus, request) if rules else {}
    profile, config = f"profile {desired.profile}", f"partition config {request.config}"
    found, warnings = {}, []
    for gpu in gpus:
        if gpu.address not in rules:
            if assigned.get(gpu.address, Partition()) != Partition():
                warnings.append(f"{config} is not applied to {gpu.title}, which is not for pods")
            continue
        named = [(rules[gpu.address].partition, profile), (assigned.get(gpu.address), config)]
        ranked = [Wish(partition, source) for partition, source in named if partition is not None]
        if desired.yields_to(request):
            ranked.reverse()
        if ranked:
            found[gpu.address] = ranked[0]
        if len({each.partition for each in ranked}) > 1:
            warnings.append(f"{ranked[0].source} overrides {ranked[1].source}")
    return found, list(dict.fromkeys(warnings))


def _assigned(gpus: Sequence[GPUStatus], request: PartitionRequest) -> dict[str, Partition]:
    """Every physical GPU counts, lost or not, so that one's trouble does not shift the groups."""
    if request.problem:
        raise RefusalError(_BAD_CONFIG, request.problem)
    config = f"partition config {request.config}"
    for name in request.services:
        if flaw := services.why_unstoppable(name):
            raise RefusalError(_BAD_CONFIG, f"{config}: gpuClientSystemdServices: {flaw}")
    if not request.groups:
        return {}

    physical = sorted((gpu for gpu in gpus if not gpu.pci.parent), key=lambda gpu: gpu.index)
    if absent := set(request.skipped) - {gpu.index for gpu in physical}:
        message = f"{config}: skippedGPUs names GPU {min(absent)}, which this node lacks"
        raise RefusalError(_BAD_CONFIG, f"{message}; valid ids: 0 to {len(physical) - 1}")
    free = [gpu.address for gpu in physical if gpu.index not in request.skipped]
    counted = sum(group.count or 0 for group in request.groups)
    open_ended = sum(group.count is None for group in request.groups)
    if open_ended > 1:
        raise RefusalError(_BAD_CONFIG, f"{config}: only one group can omit numGPUsAssigned")
    if counted > len(free) or (counted < len(free) and not open_ended):
        skipped = len(physical) - len(free)
        message = (
            f"{config} assigns {counted} GPUs and skips {skipped}, but the node has "
            f"{len(physical)}; numGPUsAssigned must add up to {len(free)}"
        )
        raise RefusalError(_BAD_CONFIG, message)

    in_order = [
        group.partition
        for group in request.groups
        for _ in range(len(free) - counted if group.count is None else group.count)
    ]
    return {gpu.address: Partition() for gpu in physical} | dict(zip(free, in_order, strict=True))
