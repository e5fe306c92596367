"""How far a node has come, and whether its change is over. No I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpusteward.agent.status.gpus import Facts, gpu_statuses, is_as_asked
from gpusteward.api import names
from gpusteward.api.meta import clip
from gpusteward.api.node import (
    GPUStatus,
    NodeSpec,
    State,
)
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons

SHORTFALL = "PartitionsMissing"


class Headway(NamedTuple):
    state: State
    reason: str
    message: str


def is_over(
    facts: Facts, changed: Collection[str], expected: Collection[str], *, repair: bool
) -> bool:
    """A change that left no `expected` GPU usable is not over, so that it spreads no further.

    A repair that has failed is over: its GPUs were dead before, and other nodes need the place.
    """
    picture = facts.picture
    steps = facts.plan.steps
    if picture.stale or (facts.wait and not steps):
        return False
    if any(each.disruptive or not each.gpus or set(each.gpus) & set(changed) for each in steps):
        return False
    driverless = {each.vendor for each in picture.drivers if not each.ready}
    gpus = [
        gpu
        for gpu in gpu_statuses(facts)
        if gpu.address in expected and gpu.mode and not gpu.pci.lost
        if gpu.address not in facts.rival_gpus
        if is_vfio(gpu.driver) or gpu.vendor not in driverless  # which is what was asked for
    ]
    proven = all(gpu.verdict for gpu in gpus) and (
        repair or any(is_as_asked(facts, g) for g in gpus)
    )
    return facts.delivered and (proven or not gpus)


def kept_place(facts: Facts, changed: Collection[str]) -> str:
    """Warn of a change that is not over although nothing is left to do."""
    gpus = [gpu for gpu in gpu_statuses(facts) if gpu.address in changed] if changed else []
    if gpus and all(gpu.verdict and not is_as_asked(facts, gpu) for gpu in gpus):
        return (
            "the last change left none of its GPUs usable, so the node keeps its place in the "
            "disruption budget; repair one, relabel the node or pause it"
        )
    return ""


def progress_of(
    facts: Facts, managed: Sequence[GPUStatus], flaws: Sequence[tuple[str, str]], tally: str
) -> Headway:
    headway = _on_present_request(facts, managed, flaws, tally)
    done = headway.state == "success" and headway.reason != names.NO_GPU
    return (done and _rollout(facts.spec)) or headway


def _on_present_request(
    facts: Facts, managed: Sequence[GPUStatus], flaws: Sequence[tuple[str, str]], tally: str
) -> Headway:
    if not facts.picture.boot_id:
        message = "the host's /proc cannot be read; check hostPaths.rootFS in the GPUPolicy"
        return Headway("pending", names.HOST_UNREADABLE, message)
    if not facts.picture.cards:
        return Headway("success", names.NO_GPU, facts.picture.unsupported or "the node has no GPU")
    if facts.spec.observe_only:
        return _observing(facts, managed, tally)
    if change := _change(facts):
        return change
    ours = [gpu for gpu in managed if gpu.address not in facts.rival_gpus]
    stands_back = len(ours) < len(managed) or bool(facts.postponed_steps)
    awaited = _awaited(facts, ours)
    if awaited and not (stands_back and awaited[0] == names.HELD):
        return Headway("pending", *awaited)

    if stands_back:
        causes = "; ".join(sorted(set(facts.rival_gpus.values())))
        return Headway("failed", "AnotherPlugin", f"standing back: {causes}")
    for each in facts.deliveries:
        if each.rival:
            message = (
                f"standing back: another plugin ({each.rival}) serves the GPUs of {each.resource}"
            )
            return Headway("failed", "AnotherPlugin", f"{message}; stop it to hand over")
    if facts.choice and facts.choice.refused:
        message = f"nvidia.injection is cdi, but {facts.choice.why}; using native meanwhile"
        return Headway("failed", "InjectionUnavailable", f"{message}, which auto would choose too")
    if facts.unmet:
        return Headway("failed", *facts.unmet)
    if not managed:
        return Headway("success", names.NO_MANAGED_GPU, "every GPU is left alone")
    offering = facts.stock.listed or any(each.healthy for each in facts.offers.values())
    for reason, message in flaws:
        if reason == SHORTFALL or not (offering or reason == reasons.DRAINED):
            return Headway("failed", reason, message)
    return Headway("success", "Offered", tally)


def _observing(facts: Facts, managed: Sequence[GPUStatus], tally: str) -> Headway:
    """An observing agent has done its work once the GPUs have verdicts."""
    if facts.picture.labels is None or facts.picture.unsure:
        return _discovering()
    if proving := _proving(managed):
        return Headway("pending", *proving)
    if refusal := facts.plan.refusal or facts.unmet:
        would = f"refuse the request: {refusal.message}"
    else:
        would = "; ".join(step.text for step in facts.plan.steps) or "change nothing"
    return Headway(
        "success", names.OBSERVING, clip(f"{tally}; without observeOnly it would {would}")
    )


def _discovering() -> Headway:
    return Headway("pending", "Discovering", "waiting for the drivers to describe the GPUs")


def _proving(managed: Sequence[GPUStatus]) -> tuple[str, str] | None:
    unproven = [gpu.title for gpu in managed if gpu.verdict is None]
    return ("Proving", f"waiting for the checks of {', '.join(unproven)}") if unproven else None


def _rollout(spec: NodeSpec) -> Headway | None:
    """Say why the node has not been given its newest request, if it has not."""
    rollout = spec.rollout
    if rollout.rollback:
        return Headway("failed", names.ROLLED_BACK, rollout.awaits)
    if rollout.halted:
        return Headway("pending", names.ROLLOUT_HALTED, rollout.awaits)
    if awaits := rollout.awaits or next((b.awaits for b in spec.builds if b.awaits), ""):
        return Headway("pending", names.AWAITING_ROLLOUT, clip(f"waiting for {awaits}"))
    return None


def _change(facts: Facts) -> Headway | None:
    picture, refusal = facts.picture, facts.plan.refusal
    if picture.labels is None:
        return _discovering()
    if refusal:
        return Headway("failed", refusal.reason, refusal.message)
    if facts.failure:
        when = f" at {facts.next_try}" if facts.next_try else ""
        return Headway(
            "failed", "StepFailed", f"{clip(facts.failure, 960)}; it is tried again{when}"
        )
    if facts.wait:
        stalled = facts.wait.reason == reasons.STALLED
        return Headway("failed" if stalled else "pending", *facts.wait)
    return _discovering() if picture.unsure or facts.plan.steps else None


def _awaited(facts: Facts, managed: Sequence[GPUStatus]) -> tuple[str, str] | None:
    if proving := _proving(managed):
        return proving
    for each in facts.deliveries:
        if each.error:
            hint = "it must run, and hostPaths in the GPUPolicy must match it"
            return names.KUBELET_UNREACHABLE, f"waiting for the kubelet ({hint}): {each.error}"
        if not (each.confirmed or each.rival):
            return "Offering", f"waiting for the kubelet to list {each.resource}"
    if facts.stock.wait and not facts.unmet:
        return facts.stock.wait
    for device_id, claim in facts.stock.claimed.items():
        if device_id in facts.offers:
            return names.HELD, f"waiting for ResourceClaim {claim} to give {device_id} back"
    rivalled = any(each.rival for each in facts.deliveries)  # which is the first thing to mend
    for device_id, offer in facts.offers.items():
        if offer.resource != offer.wanted_resource and not rivalled:
            pod = f"pod {facts.pods[device_id]}" if device_id in facts.pods else "a new pod"
            how = f"as {offer.wanted_resource}" if offer.wanted_resource else "as it is shared now"
            return names.HELD, f"waiting for {pod} to end, to offer {device_id} {how}"
    return None
