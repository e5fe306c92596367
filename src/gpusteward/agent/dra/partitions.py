"""The partitions that each on-demand GPU is to have now. No I/O.

They follow from the claims that are prepared or being prepared, and from nothing else. So a
partition that no claim accounts for is removed, whatever left it there.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from gpusteward.agent.dra.devices import DRAINING, AllocatableDevice, fit
from gpusteward.api.steps import Step
from gpusteward.vendors import reasons
from gpusteward.vendors.types import Placement


def partition_steps(
    devices: Iterable[AllocatableDevice], claimed: Collection[str]
) -> Iterator[Step]:
    """Yield a step for each GPU whose partitions are not those with the `claimed` names."""
    pools: dict[str, list[AllocatableDevice]] = {}
    for device in devices:
        if device.placement:
            pools.setdefault(device.pool, []).append(device)
    for pool in pools.values():
        gpu = pool[0].gpu
        # Any other reason to withdraw it means that another plugin's pods may be on it.
        if pool[0].withdrawn not in ("", DRAINING):
            continue
        if gpu.problem and gpu.problem.reason != reasons.VACANT:
            continue
        wanted = sorted((p.partition for p in _placements(pool, claimed)), key=lambda p: p.start)
        present = [(part.profile, part.start, bool(part.device)) for part in gpu.slices]
        if present != [(part.profile, part.start, True) for part in wanted]:
            what = ", ".join(f"{part.profile} at {part.start}" for part in wanted)
            text = f"give {gpu.title} {what or 'no partitions'}"
            yield Step("Carve", text, gpu.vendor.name, (gpu.address,), slices=tuple(wanted))


def unclaimed(devices: Iterable[AllocatableDevice], claimed: Collection[str]) -> Iterator[str]:
    """Yield the partitions of working GPUs that exist although no claim has them.

    Each is a trial partition that has served its purpose, or was left by a crash.
    """
    for device in devices:
        works = device.gpu_verdict and device.gpu_verdict.passed
        if device.placement and works and device.name not in claimed:
            wanted = device.placement.partition
            if any(
                (s.profile, s.start) == (wanted.profile, wanted.start) for s in device.gpu.slices
            ):
                yield device.name


def _placements(pool: Sequence[AllocatableDevice], claimed: Collection[str]) -> list[Placement]:
    """Return one GPU's claimed placements, and a trial partition while the GPU is not proven.

    A kernel can only run on a partition, so the largest that fits is made to prove the GPU.
    """
    gpu, verdict = pool[0].gpu, pool[0].gpu_verdict
    may_make = not (pool[0].withdrawn or gpu.probe_targets[0].problem)
    kept = [device for device in pool if device.name in claimed and (device.device or may_make)]
    placements = [device.placement for device in kept if device.placement]
    proven = verdict and verdict.passed and not verdict.deferred
    if may_make and not proven and all(device.usable for device in kept):
        placements += [trial for trial in gpu.placements if fit(gpu, [*placements, trial])][-1:]
    return placements
