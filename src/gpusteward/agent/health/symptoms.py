"""Reads a GPU's verdicts, and a plan's steps, as a case sees them. No I/O."""

from collections.abc import Mapping, Sequence

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.devices.replicas import device_holders
from gpusteward.agent.health.escalation import NEEDING_RESET
from gpusteward.agent.health.overrides import Bars
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.agent.model import Gpu
from gpusteward.api.change import Step
from gpusteward.api.health import RepairAction
from gpusteward.api.policy import Healing, seconds
from gpusteward.vendors.check_result import CheckResult


def symptom(
    card: Gpu, bars: Bars, proofs: Mapping[str, HealthRecord], *, at_once: bool = False
) -> CheckResult | None:
    """Return the GPU's worst finding; None while that is not sure, unless `at_once`."""
    if not card.subjects:  # it is between two setups, and this may be why
        own = card.gpu.problem
        return bars.against(own if own and own.reason in NEEDING_RESET else None)
    found = [(each, proof_of(each, proofs)) for each in card.subjects]
    # One failed probe may only have met a driver that was going, and evicts nobody.
    failed = [
        proof.verdict
        for subject, proof in found
        if proof and not proof.verdict.passed and (at_once or subject.problem or proof.setbacks > 1)
    ]
    if failed:
        return min(failed, key=lambda each: each.result != "Fault")
    passes = [proof.verdict for _, proof in found if proof and proof.verdict.passed]
    return passes[0] if len(passes) == len(found) else None


def begins(step: Step, card: Gpu) -> RepairAction | None:
    """Return the remedy that this step is, or starts, for a GPU."""
    match step.action:
        case "StopDriver" if step.vendor == card.vendor.name:
            return "RestartDriver"
        case "ReloadDriver" if card.address in step.gpus:
            return "RestartDriver"
        case "MendNodes" | "ResetGPU" | "Reboot" if card.address in step.gpus:
            return None if card.address in step.bystanders else step.action
    return None


def stranded_pods(
    cases: Sequence[tuple[Gpu, GpuRemediation]], pods: Mapping[str, str], rules: Healing, now: float
) -> list[str]:
    """Return the pods of the GPUs that have been dead for healing.forceAfter."""
    if rules.force_after is None:
        return []
    latest = now - seconds(rules.force_after)
    dead = (
        card
        for card, case in cases
        if case.trouble and case.trouble.result == "Fault" and case.since <= latest
    )
    return sorted(
        {p for card in dead for each in device_holders(card, pods).values() for p in each}
    )
