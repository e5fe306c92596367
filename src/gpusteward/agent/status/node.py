"""Words the picture as a GPUNode status. No I/O."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpusteward.agent.model import NodeState
from gpusteward.agent.status.gpus import Facts, gpu_statuses, is_as_asked
from gpusteward.agent.status.offering import offering, stranded
from gpusteward.agent.status.progress import SHORTFALL, Headway, progress_of
from gpusteward.api import names
from gpusteward.api.layout import DRA
from gpusteward.api.meta import Condition, clip, condition
from gpusteward.api.node import (
    MAX_ORPHANS,
    MAX_WARNINGS,
    GPUStatus,
    NodeStatus,
    ResourceStatus,
)
from gpusteward.api.profile import PASSTHROUGH


def node_status(facts: Facts, generation: int) -> NodeStatus:
    picture, choice = facts.picture, facts.choice
    gpus = gpu_statuses(facts)
    managed = [gpu for gpu in gpus if gpu.mode]
    flaws = _flaws(facts, gpus)
    usable = sum(gpu.usable for gpu in managed)
    tally = f"{usable} of {len(managed)} GPUs usable"
    progress = progress_of(facts, managed, flaws, tally)

    steps = (*facts.plan.steps, *facts.postponed_steps)
    observing = facts.spec.observe_only
    serving = facts.stock.serving or any(each.serving for each in facts.deliveries)
    if serving or (observing and usable):
        ready = condition(names.GPU_READY, True, "Proven", tally)
    else:
        ready = condition(names.GPU_READY, False, *_why_not_ready(progress, managed, flaws))
    return NodeStatus(
        boot_id=picture.boot_id,
        observed_generation=generation,
        state=progress.state,
        mode=None if observing else facts.plan.mode,
        summary=f"{usable}/{len(managed)}",
        injection=clip(str(choice)) if choice else "",
        gpus=gpus,
        drivers=picture.drivers,
        steps=tuple(replace(step, text=clip(step.text)) for step in steps),
        resources=tuple(
            ResourceStatus(
                name=each.resource,
                capacity=len(each.listings),
                allocatable=sum(listing.healthy for listing in each.listings),
                confirmed=each.confirmed,
            )
            for each in facts.deliveries
            if not each.rival
        ),
        dra=facts.dra,
        claimable=facts.stock.listed,
        orphans=tuple(facts.stock.orphans)[:MAX_ORPHANS],
        stranded=() if observing else tuple(stranded(facts, gpus))[:MAX_ORPHANS],
        offering=offering(facts, gpus),
        labels=None if picture.labels is None else dict(picture.labels),
        annotations=dict(picture.annotations),
        stopped_services=picture.stopped_services,
        warnings=tuple(map(clip, (*facts.warnings, *picture.warnings)))[:MAX_WARNINGS],
        conditions=(
            ready,
            _degraded(flaws, tally),
            condition(names.SETTLED, progress.state == "success", *progress[1:]),
            _driver_ready(picture),
            *_dra_ready(facts),
        ),
    )


def _why_not_ready(
    progress: Headway, managed: Sequence[GPUStatus], flaws: Sequence[tuple[str, str]]
) -> tuple[str, str]:
    """If every GPU has failed, that is the reason, whatever is being done about it."""
    all_failed = flaws and all(gpu.verdict and not gpu.usable for gpu in managed)
    if all_failed and progress.state != "failed" and progress.reason != names.KUBELET_UNREACHABLE:
        return flaws[0]
    return progress.reason, progress.message


def is_at_rest(status: NodeStatus) -> bool:
    """Whether nothing is awaited, tried again or counted down."""
    troubled = any(gpu.repairs or (gpu.mode and not gpu.usable) for gpu in status.gpus)
    return status.state == "success" and not (troubled or status.ask)


def _flaws(facts: Facts, gpus: Sequence[GPUStatus]) -> list[tuple[str, str]]:
    """Return a reason and a message for each flaw. GPUs with the same flaw share one."""
    sufferers: dict[tuple[str, str], list[str]] = {}
    for card, gpu in zip(facts.picture.cards, gpus, strict=True):
        if gpu.verdict and not is_as_asked(facts, gpu):
            sufferers.setdefault((gpu.verdict.reason, gpu.verdict.message), []).append(gpu.title)
        elif gpu.mode and card.gpu.shortfall:
            sufferers.setdefault((SHORTFALL, card.gpu.shortfall), []).append(gpu.title)
    return [
        (reason, f"{', '.join(titles)}: {text}") for (reason, text), titles in sufferers.items()
    ]


def _degraded(flaws: Sequence[tuple[str, str]], tally: str) -> Condition:
    if not flaws:
        return condition(names.GPU_DEGRADED, False, "NoFlawFound", "no managed GPU has a flaw")
    message = "; ".join([tally, *(message for _, message in flaws)])
    return condition(names.GPU_DEGRADED, True, flaws[0][0], message)


def _driver_ready(picture: NodeState) -> Condition:
    cards = (card for card in picture.cards if card.mode and card.gpu.driver_mode != PASSTHROUGH)
    needed = {card.vendor.name for card in cards}
    if not needed:
        return condition(names.DRIVER_READY, False, "NotNeeded", "no GPU needs a vendor's driver")
    if missing := needed - {each.vendor for each in picture.drivers if each.ready}:
        message = f"waiting for the driver of {', '.join(sorted(missing))}"
        return condition(names.DRIVER_READY, False, "NotLoaded", message)
    return condition(names.DRIVER_READY, True, "Loaded", f"loaded: {', '.join(sorted(needed))}")


def _dra_ready(facts: Facts) -> Iterator[Condition]:
    unmet = facts.unmet if facts.unmet and facts.unmet.reason != "NoMPSOperand" else None
    if trouble := unmet or facts.stock.wait:
        yield condition(names.DRA_READY, False, *trouble)
    elif any(card.allocation == DRA for card in facts.picture.cards):
        message = f"devices in the node's ResourceSlices: {facts.stock.listed}"
        yield condition(names.DRA_READY, True, "Published", message)
