"""Goes through the GPUs' verdicts in each pass, and puts the repairs that are due into the plan."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.health import attempts as cases
from gpusteward.agent.health import reboots
from gpusteward.agent.health.editor import Ledger
from gpusteward.agent.health.errors import Screening
from gpusteward.agent.health.escalation import (
    PROBE_FAULTS,
    REPORTED,
    Escalation,
    allows,
    ladder,
    remedies,
)
from gpusteward.agent.health.overrides import quarantine_of
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.agent.health.symptoms import begins, stranded_pods, symptom
from gpusteward.agent.model import Gpu
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.plan.repairs import with_repairs
from gpusteward.api.change import DisruptionRequest, Step
from gpusteward.api.health import Repairs
from gpusteward.api.meta import clip, timestamp_at
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing, seconds
from gpusteward.vendors.check_result import CheckResult


class Medic:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._ladders: dict[str, Escalation] = {}  # by address, for the latest trouble
        self._blocked_since: float | None = None

    @property
    def rebooting(self) -> bool:
        return self._ledger.book.reboot_asked_at is not None

    def examine(
        self, seen: Screening, spec: NodeSpec, proofs: Mapping[str, HealthRecord], block: str
    ) -> None:
        """Move every case on. `block` is what keeps a repair from going ahead."""
        ledger, rules, now, clock = self._ledger, spec.healing, seen.now, time.time()
        if rules is None or not seen.bars:
            return
        asked_at = ledger.book.reboot_asked_at
        if asked_at is not None and not reboots.is_overdue(asked_at, rules, clock):
            return
        if asked_at is not None:
            ledger.reboot_failed(seen.cards, "the node has not gone down")
        ledger.book = replace(ledger.book, errands=reboots.open_errands(ledger.book.errands, now))

        stalled = any(each.stalled for each in spec.builds)
        blocked = (block or stalled) and not spec.paused
        self._blocked_since = (self._blocked_since or clock) if blocked else None
        stuck = clock - (self._blocked_since or clock) >= seconds(rules.stall_after)
        found = {
            card.address: symptom(
                card, seen.bars[card.address], proofs, at_once=bool(ledger.case(card).quarantine)
            )
            for card in seen.cards
        }
        holds = _holds(spec, clock)
        for card in seen.cards:
            case, serving = ledger.case(card), now.picture.serving_for(card)
            if not (card.mode or found[card.address]):  # only its VFs can show that it works
                shown = (found[each.address] for each in serving)
                found[card.address] = next((each for each in shown if each and each.passed), None)
            unwanted = not serving or card.address in ledger.book.drained
            parent = seen.bars.get(card.wiring.parent)  # whose case it is, if that has failed
            if (
                unwanted
                or (parent and parent.hereditary)
                or (case.order and not allows(rules, case.order))
                or (cases.disrupts(case.order) and case.reason in holds)
            ):
                ledger.set(card, replace(case, order=None))
            elif cases.starts_over(case, self._ladders.get(card.address), rules, clock):
                ledger.forgive(card, "starts over, after healing.retryAfter")
            elif stuck and block and case.order:
                self._blocked_since = None
                ledger.set(card, cases.attempted(case, clock, block))
            elif judged := _verdict(card, case, now, spec, found, stuck=stuck):
                verdict, self._ladders[card.address] = judged
                held = verdict.reason in holds
                ledger.set(card, cases.examined(case, verdict, judged[1], rules, clock, held=held))

    def with_quarantines(
        self, now: Assignment, proofs: Mapping[str, HealthRecord]
    ) -> dict[str, HealthRecord]:
        """Return the proofs to offer by. A GPU on probation is still probed, and is not offered."""
        ledger, result = self._ledger, dict(proofs)
        for card, subject in now.picture.subjects():
            case, proof = ledger.case(card), proofs.get(subject.key)
            if case.quarantine and proof and card.address not in ledger.book.drained:
                verdict = quarantine_of(card, case, ledger.node)
                since = timestamp_at(case.quarantined_at)
                result[subject.key] = replace(proof, verdict=verdict, since=since)
        return result

    def prescribe(
        self, now: Assignment, spec: NodeSpec, ask: DisruptionRequest | None
    ) -> Assignment:
        """Return the assignment with repairs and drains in its plan."""
        ledger, rules = self._ledger, spec.healing
        ordered = ((card.address, ledger.case(card).order) for card in now.picture.cards)
        orders = {address: order for address, order in ordered if order and rules}
        reboot_for = self._reboot_for(now, rules) if rules else ""
        begun = ask is not None and ask.begun and not ask.repair
        plan = with_repairs(now, orders, ledger.book.drained, reboot_for, change_begun=begun)
        return dataclasses.replace(now, plan=plan)

    def begin(self, now: Assignment, steps: Sequence[Step]) -> None:
        """Count these steps as tried. The book must be saved before they are taken."""
        ledger, clock = self._ledger, time.time()
        for card in now.picture.cards:
            case = ledger.case(card)
            if case.order and any(begins(step, card) == case.order for step in steps):
                unfinished = case.unfinished_resets + (case.order == "ResetGPU")
                case = replace(case, unfinished_resets=unfinished)
                ledger.set(card, cases.attempted(case, clock))
        if any(step.action == "Reboot" for step in steps):
            ledger.book = reboots.requested(ledger.book, clock)
            for card in now.picture.cards:
                if card.address in ledger.book.errands:
                    ledger.tell(card, "GPURepair", "needs a reboot for its new layout; rebooting")

    def quarantined(self, now: Assignment) -> frozenset[str]:
        cards = now.picture.cards
        return frozenset(card.address for card in cards if self._ledger.case(card).quarantine)

    def stranded(self, now: Assignment, spec: NodeSpec) -> list[str]:
        each = [(card, self._ledger.case(card)) for card in now.picture.cards]
        return stranded_pods(each, self._ledger.pods, spec.healing or Healing(), time.time())

    def repairs(self, now: Assignment, spec: NodeSpec) -> dict[str, Repairs]:
        """Return the status of each GPU that has a record, by address."""
        ledger = self._ledger
        return {
            card.address: self._status(card, spec, drained=card.address in ledger.book.drained)
            for card in now.picture.cards
            if ledger.case(card) != GpuRemediation() or card.address in ledger.book.drained
        }

    def _status(self, card: Gpu, spec: NodeSpec, *, drained: bool) -> Repairs:
        case, rules, clock = self._ledger.case(card), spec.healing or Healing(), time.time()
        steps, hold = self._ladders.get(card.address, ()), _holds(spec, clock).get(case.reason, "")
        # Other nodes wait for a remedy that is under way, and none is on a GPU that is left alone.
        tended = case.quarantine or not (drained or (card.left_alone and not card.wiring.vfs))
        stage = cases.stage(case, steps, rules, clock) if tended else None
        outlook = cases.outlook(case, steps, rules, clock, hold)
        if case.trouble and "ResetGPU" in remedies(case.trouble) and card.gpu.cannot_reset:
            outlook += f"; {card.gpu.cannot_reset}"
        if spec.is_read_only and case.order:
            why = "the policy has observeOnly" if spec.observe_only else "the node is paused"
            outlook = f"nothing is done, as {why}; the remedy would be to {cases.DEEDS[case.order]}"
        return Repairs(
            attempts=case.attempts,
            outlook="it stays out until it is released" if drained else clip(outlook),
            flaps=case.flaps,
            quarantined=bool(case.quarantine),
            drained=drained,
            reason=case.reason,
            since=timestamp_at(case.since) if case.since else "",
            recovered=case.trouble is None and bool(case.last_reason or case.flaps),
            reported=case.reason in REPORTED,
            stage=stage,
        )

    def _reboot_for(self, now: Assignment, rules: Healing) -> str:
        def needs(card: Gpu) -> bool:
            errand, case = self._ledger.book.errands.get(card.address), self._ledger.case(card)
            if self.rebooting:
                return errand is not None or bool(case.trouble and "Reboot" in case.attempts)
            due = errand is not None and reboots.is_due(errand, rules, time.time())
            return due and card.address in now.plan.touched

        titles = ", ".join(card.title for card in now.picture.cards if needs(card))
        return titles or ("its GPUs" if self.rebooting else "")


def _holds(spec: NodeSpec, now: float) -> dict[str, str]:
    """Return what each held trouble waits for. With no controller to renew it, a hold ends."""
    today = timestamp_at(now)
    return {hold.reason: hold.awaits for hold in spec.held_remedies if hold.until > today}


def _verdict(
    card: Gpu,
    case: GpuRemediation,
    now: Assignment,
    spec: NodeSpec,
    found: Mapping[str, CheckResult | None],
    *,
    stuck: bool,
) -> tuple[CheckResult, Escalation] | None:
    """Return the finding to go by, and what can be done about it. None: it is too soon to say."""
    verdict, vendor, trouble = found[card.address], card.vendor.name, case.trouble
    own = {step.action for step in now.plan.steps if step.vendor == vendor}
    swapping = not card.subjects and bool(own & {"StopDriver", "ClearDriver", "StartDriver"})
    if vendor in now.found.stale:
        return None
    swapping = swapping and not case.quarantine
    if swapping and trouble and trouble.result == "Fault" and "RestartDriver" in case.attempts:
        # If the driver does not come back, there will never be a verdict.
        last = spec.healing and spec.healing.reboot and "Reboot" in remedies(trouble)
        return (trouble, ("Reboot",) if last else ()) if stuck else None
    if verdict is None:
        return None
    if case.quarantine:
        return verdict, ()
    siblings = [
        found[e.address] for e in now.picture.cards if e.vendor is card.vendor and e.subjects
    ]
    alone = any(each and each.passed for each in siblings)
    if verdict.reason in PROBE_FAULTS and not (alone or all(siblings)):
        return None  # whether it is the driver's fault or the GPU's shows in the others
    failing = {address for address, each in found.items() if each and not each.passed}
    return verdict, ladder(verdict, card, now, spec, failing)
