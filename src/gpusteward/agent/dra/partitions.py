"""The partitions that each on-demand GPU is to have now. No I/O.

They follow from the claims that are prepared or being prepared, and from nothing else. So a
partition that no claim accounts for is removed, whatever left it there.
"""

from collections.abc import Collection, Iterator, Sequence

from gpusteward.agent.dra.devices import DRAINING, AllocatableDevice, fit
from gpusteward.agent.model import Gpu
from gpusteward.api.change import Step
from gpusteward.vendors import reasons
from gpusteward.vendors.types import Placement


def carvings(wares: Collection[AllocatableDevice], wanted: Collection[str]) -> Iterator[Step]:
    """`wanted` has the names that claims have."""
    pools: dict[str, list[AllocatableDevice]] = {}
    for ware in wares:
        if ware.shape:
            pools.setdefault(ware.pool, []).append(ware)
    for own in pools.values():
        card, problem = own[0].card, own[0].card.gpu.problem
        # Any other reason to withhold it means that another plugin's pods may be on it.
        if own[0].withheld not in ("", DRAINING) or (problem and problem.reason != reasons.VACANT):
            continue
        places = sorted(
            (each.partition for each in _shapes(own, wanted)), key=lambda each: each.start
        )
        present = [(each.profile, each.start, bool(each.device)) for each in card.gpu.slices]
        if present != [(each.profile, each.start, True) for each in places]:
            what = ", ".join(f"{each.profile} at {each.start}" for each in places)
            text = f"give {card.title} {what or 'no partitions'}"
            yield Step("Carve", text, card.vendor.name, (card.address,), slices=tuple(places))


def unclaimed(wares: Collection[AllocatableDevice], claimed: Collection[str]) -> Iterator[str]:
    """Yield the partitions of working GPUs that exist although no claim has them.

    Each is a trial partition that has served its purpose, or was left by a crash.
    """
    for ware in wares:
        verdict = ware.gpu_finding
        if ware.shape and ware.name not in claimed and verdict and verdict.passed:
            place = ware.shape.partition
            present = {(each.profile, each.start) for each in ware.card.gpu.slices}
            if (place.profile, place.start) in present:
                yield ware.name


def _shapes(own: Sequence[AllocatableDevice], wanted: Collection[str]) -> list[Placement]:
    card, verdict = own[0].card, own[0].gpu_finding
    may_make = not (own[0].withheld or card.subjects[0].problem)
    claimed = [each for each in own if each.name in wanted and (each.device or may_make)]
    shapes = [each.shape for each in claimed if each.shape]
    proven = verdict and verdict.passed and not verdict.deferred
    if may_make and not proven and all(each.usable for each in claimed):
        return [*shapes, *_trial(card, shapes)]
    return shapes


def _trial(card: Gpu, beside: Sequence[Placement]) -> list[Placement]:
    """A kernel can only run on a partition, so the largest that fits is made to prove the GPU."""
    return [each for each in card.gpu.placements if fit(card, [*beside, each])][-1:]
