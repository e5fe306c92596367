"""Takes in what has happened since the last pass: errors, repairs that have ended, and orders."""

import asyncio
import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.agent.executor import Outcome
from gpusteward.agent.health import attempts, reboots
from gpusteward.agent.health.editor import Ledger
from gpusteward.agent.health.escalation import NEEDING_RESET, NODE_FAULTS, PROBE_FAULTS, REPORTED
from gpusteward.agent.health.kernel_log import KernelLogReader
from gpusteward.agent.health.overrides import Bars, barred, bars_of, inherited, named
from gpusteward.agent.health.state import GpuRemediation, PendingReboot
from gpusteward.agent.health.symptoms import begins
from gpusteward.agent.model import Gpu
from gpusteward.agent.observe.leaked_processes import LeakedProcessScanner
from gpusteward.agent.plan.assign import Assignment
from gpusteward.api import names
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing, seconds
from gpusteward.host.base import Host, HostError, RebootNeededError
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.check_result import fault
from gpusteward.vendors.drivers import DRIVERS


@dataclass
class Screening:
    now: Assignment  # in the end, with the bars laid over its picture
    bars: Mapping[str, Bars] = field(default_factory=dict)  # by address
    void: list[Gpu] = field(default_factory=list)  # GPUs that need a new proof
    resurvey: set[str] = field(default_factory=set)  # vendors
    warnings: list[str] = field(default_factory=list)

    @property
    def cards(self) -> tuple[Gpu, ...]:
        return self.now.picture.cards

    def afresh(self, card: Gpu) -> None:
        self.void.append(card)
        self.resurvey.add(card.vendor.name)


class Intake:
    def __init__(self, host: Host, ledger: Ledger) -> None:
        self.tally: Counter[tuple[str, str]] = Counter()  # of errors, by address and severity
        self.last_codes: dict[str, int] = {}
        self._host = host
        self._ledger = ledger
        self._log = KernelLogReader(host, DRIVERS.values())
        self.has_news = self._log.look_ahead
        self._leftovers = LeakedProcessScanner()
        self.handed_out = self._leftovers.handed_out
        self._calm_at: dict[str, float] = {}  # when a passing error next voids a GPU's proof

    async def screen(
        self,
        now: Assignment,
        spec: NodeSpec,
        kubelet: KubeletView,
        outcomes: Sequence[Outcome],
        unstarted: Collection[str],
    ) -> Screening:
        """`unstarted` has the devices to search for leftovers before their new pods start."""
        ledger, picture, result, pods = self._ledger, now.picture, Screening(now), kubelet.pods
        if not (picture.boot_id and picture.cards):
            return result
        if picture.boot_id != ledger.book.boot_id:
            ledger.book = reboots.after_boot(ledger.book, picture.boot_id)
        ledger.follow(picture.cards, pods)
        incidents, cursor = await asyncio.to_thread(
            self._log.read, picture.boot_id, ledger.book.log_cursor
        )
        ledger.book = replace(ledger.book, log_cursor=cursor)
        result.warnings.append(self._log.warning)
        for incident in incidents:
            self._take_incident(incident, result, spec)
        for outcome in outcomes:
            self._take_outcome(outcome, result)
        self._take_orders(spec.orders, result)
        self._follow_drivers(spec, result)
        self._follow_checks(spec, result)
        self._follow_rollback(spec, result)

        leftovers = await asyncio.to_thread(
            self._leftovers.check, self._host, picture, pods, kubelet.live_pods, unstarted
        )
        drained = ledger.book.drained
        result.bars = {
            card.address: bars_of(
                card, ledger.case(card), picture, spec, ledger.node, drained=card.address in drained
            )
            for card in picture.cards
        }
        result.bars = inherited(result.bars, picture)
        result.now = dataclasses.replace(now, picture=barred(picture, result.bars, leftovers, spec))
        return result

    def _take_incident(self, incident: HealthEvent, result: Screening, spec: NodeSpec) -> None:
        card = next((each for each in result.cards if each.address == incident.address), None)
        if card is None or not (serving := result.now.picture.serving_for(card)):
            return
        known = self._ledger.case(card).incident
        if known and known.reason == incident.reason == reasons.OFF_BUS:
            return  # the driver logs one fall in two lines
        self.tally[card.address, incident.severity] += 1
        if incident.code:
            self.last_codes[card.address] = incident.code
        self._ledger.tell(card, "GPUError", f"has logged an error: {incident.message}")
        if incident.reason == reasons.DRIVER_RESET:
            self._take_reset(card, result, spec.healing or Healing())
        case = self._ledger.case(card)
        if incident.severity == "passing":
            result.resurvey.add(card.vendor.name)
            # A run of corrected errors must not keep a GPU that works off the list.
            if time.monotonic() >= self._calm_at.get(card.address, 0):
                self._calm_at[card.address] = time.monotonic() + seconds(spec.probe_interval)
                result.void += serving
        elif incident.severity != "application" and not _is_fatal(case):
            result.resurvey.add(card.vendor.name)
            # The first error is the cause of those that follow, unless one of them is worse.
            if case.incident is None or incident.severity == "fatal":
                verdict = fault("driver", incident.reason, incident.message)
                self._ledger.set(card, replace(case, incident=verdict))

    def _take_reset(self, card: Gpu, result: Screening, rules: Healing) -> None:
        """A reset that the driver has made by itself ends the errors before it, as ours would."""
        if card.vendor:
            with contextlib.suppress(HostError):  # then the counts ask for a reset of ours
                card.vendor.forget_errors(self._host, card.address)
        case = self._ledger.case(card)
        if _is_fatal(case):
            return
        if case.incident:
            # It is a failure all the same, so a GPU that keeps having them is quarantined.
            case = _cured(attempts.examined(case, case.incident, (), rules, time.time()))
            result.afresh(card)
        if case.order == "ResetGPU" and case.trouble and case.trouble.reason in NEEDING_RESET:
            case = replace(case, order=None)
        self._ledger.set(card, case)

    def _take_outcome(self, outcome: Outcome, result: Screening) -> None:
        ledger, step, error = self._ledger, outcome.step, str(outcome.error or "")
        if isinstance(outcome.error, RebootNeededError) and step.action != "ResetGPU":
            errands = {step.gpus[0]: PendingReboot()} | ledger.book.errands
            ledger.book = replace(ledger.book, errands=errands)
        if step.action == "Reboot" and error:
            ledger.reboot_failed(result.cards, error)
        for card in result.cards:
            case, remedy = ledger.case(card), begins(step, card)
            tried = step.action in ("MendNodes", "ReloadDriver") and remedy in case.attempts
            if remedy == "ResetGPU" and case.unfinished_resets:
                case = replace(case, unfinished_resets=case.unfinished_resets - 1)
            if remedy == "ResetGPU" or tried:
                result.afresh(card)
                case = _cured(case) if remedy == "ResetGPU" and not error else case
                ledger.set(card, replace(case, error=error if case.trouble else ""))

    def _take_orders(self, orders: MaintenanceRequest, result: Screening) -> None:
        ledger, cards, before = self._ledger, result.cards, self._ledger.book
        drained = {card.address for id in orders.drain for card in named(cards, id)}
        released = before.released
        if result.now.picture.labels is None:  # UUIDs may be missing still
            drained |= before.drained
        else:
            released = orders.release
            result.warnings += (
                f"{names.DRAIN} names {id}, which is not one GPU of this node"
                for id in orders.drain
                if not named(cards, id)
            )
        fresh = (each.partition("@")[0] for each in released if each not in before.released)
        forgiven = {card.address for id in fresh for card in named(cards, id)}
        for card in cards:
            if card.address in forgiven:
                ledger.forgive(card, "is released")
                self._leftovers.forget(card)
            elif card.address in before.drained - drained:
                ledger.tell(card, "GPUReleased", "is no longer drained")
            if card.address in drained - before.drained:
                ledger.tell(card, "GPUDrained", "is taken out for maintenance")
            if card.address in forgiven or orders.revalidate not in ("", before.revalidate):
                result.afresh(card)
        ledger.book = replace(
            ledger.book, drained=frozenset(drained), released=released, revalidate=orders.revalidate
        )

    def _follow_drivers(self, spec: NodeSpec, result: Screening) -> None:
        ledger = self._ledger
        builds = {each.operand: each.id for each in spec.builds if each.operand in spec.deployed}
        rebuilt = any(ledger.book.builds.get(name, id) != id for name, id in builds.items())
        ledger.book = replace(ledger.book, builds=ledger.book.builds | builds)
        for card in result.cards:
            case = ledger.case(card)
            if rebuilt and _may_be_the_drivers(case):
                ledger.forgive(card, "starts over with another build of the driver")
            elif case.incident and not (card.gpu.function.driver or card.wiring.lost):
                ledger.set(card, _cured(case))  # the next driver starts it from cold

    def _follow_checks(self, spec: NodeSpec, result: Screening) -> None:
        """Clear the records that a check has made, once the checks have been edited."""
        ledger, before = self._ledger, self._ledger.book.checks
        ledger.book = replace(ledger.book, checks=spec.checks)
        for card in result.cards if before not in (None, spec.checks) else ():
            case = ledger.case(card)
            if case.reason == reasons.CHECK_FAILED and not case.incident:
                ledger.forgive(card, "starts over, as the checks have been edited")

    def _follow_rollback(self, spec: NodeSpec, result: Screening) -> None:
        """Clear the records that a harmful revision has made, as its undoing begins and ends."""
        ledger, rollback, now = self._ledger, spec.rollout.rollback, result.now
        if rollback is None or now.found.stale:
            return
        under_way, done = f"{rollback.id} under way", rollback.id
        if ledger.book.rollback in (done, under_way if now.plan.steps else done):
            return
        ledger.book = replace(ledger.book, rollback=under_way if now.plan.steps else done)
        for card in result.cards:
            case = ledger.case(card)
            concerned = (card.wiring.parent or card.address) in rollback.gpus
            if (
                concerned
                and case != GpuRemediation()
                and case.reason not in REPORTED
                and not case.incident
            ):
                ledger.forgive(card, "starts over, as the revision that it failed on is undone")
                result.void.append(card)


def _is_fatal(case: GpuRemediation) -> bool:
    fatal = (reasons.FATAL_XID, reasons.OFF_BUS, reasons.REMAP_FAILED, reasons.BAD_PAGE_LIMIT)
    return case.incident is not None and case.incident.reason in fatal


def _cured(case: GpuRemediation) -> GpuRemediation:
    return case if _is_fatal(case) else replace(case, incident=None)


def _may_be_the_drivers(case: GpuRemediation) -> bool:
    trouble = case.trouble
    return trouble is not None and (
        trouble.result != "Fault" or trouble.reason in (*NODE_FAULTS, *PROBE_FAULTS)
    )
