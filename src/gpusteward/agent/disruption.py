"""Takes a node through a change, a pass at a time: ask, see the GPUs emptied, act."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.agent.ask import is_granted, withhold
from gpusteward.agent.checkpoint import AppliedConfig, Course, HealthRecord
from gpusteward.agent.devices import ready_files
from gpusteward.agent.devices.replicas import held_on, offered_slots, slots_among
from gpusteward.agent.executor import ON_HARDWARE, Actor, Closed, Outcome
from gpusteward.agent.health.probes import proof_of
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.agent.observe.processes import processes_on
from gpusteward.agent.plan.assign import Assignment, Tenancy
from gpusteward.agent.plan.observe_only import as_found
from gpusteward.agent.plan.planner import RESTORATIVE, operands_for, writing
from gpusteward.agent.plan.rollback import assign_with_rollback
from gpusteward.agent.turn import Occupancy, Wait, is_idle, turn
from gpusteward.api import names
from gpusteward.api.change import Step
from gpusteward.api.meta import clip
from gpusteward.api.node import NodeSpec
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.vendors.check_result import CheckResult, unchecked
from gpusteward.vendors.types import HostContext

_LONG_WAITS = ("Paused", "Queued", "HeldByProcess", names.REBOOTING)
# A repair that waits for one of these to work may never get its turn.
_PRELUDES = ("StopDaemon", "RemoveVGPUs", "ClearDriver")
_CARVING_TRIES = 3


@dataclass(frozen=True)
class Circumstances:
    """What the rest of the agent knows at the end of a pass."""

    kubelet: KubeletView = field(default_factory=KubeletView)
    # The resource of each device that a pod has, or is about to.
    held: Mapping[str, str] = field(default_factory=dict)
    confirmed: bool = True  # the kubelet has taken every list
    surveying: Collection[str] = ()  # vendors whose GPUs a survey has open
    rebooting: bool = False  # a reboot has been asked for, and has yet to happen
    stranded: Collection[str] = ()  # pods whose GPUs are long dead
    carvings: Sequence[Step] = ()  # these serve claims, so they wait for no grant and no pause


class Changer:
    """Call `begin_pass`, observe, `assign`, `withhold`, `advance`, save `course`, and `act`."""

    def __init__(
        self,
        context: HostContext,
        course: Course,
        wake: Callable[[], None],
        closed: Closed | None = None,
    ) -> None:
        self.course = course
        self.wait: Wait | None = None
        self.failure = ""
        self.next_try = ""
        self.warning = ""
        self.block = ""  # what a repair cannot get past
        self.outcomes: Sequence[Outcome] = ()  # of the steps that ended before this pass
        self.taken: Sequence[Step] = ()  # the steps of this pass
        self._context = context
        self._actor = Actor(context, wake, closed)
        self.tally = self._actor.tally
        self._was_acting = False
        self._to_take: list[Step] = []
        self._has_posted = False
        self._miscarved: dict[str, list[str]] = {}  # each GPU's failures in a row

    @property
    def in_progress(self) -> bool:
        return self.wait is not None and self.wait.reason not in _LONG_WAITS

    @property
    def wants_to_act(self) -> bool:
        return bool(self._to_take)

    @property
    def is_acting(self) -> bool:
        return self._was_acting

    @property
    def uncarved(self) -> dict[str, CheckResult]:
        """Return a finding for each GPU whose claims' partitions cannot be made or removed."""
        return {
            address: unchecked("driver", "CarvingFailed", failures[-1])
            for address, failures in self._miscarved.items()
            if len(failures) >= _CARVING_TRIES
        }

    def changing(self) -> set[str]:
        """Return the vendors whose hardware is being written to."""
        return {step.vendor for step in self._actor.under_way}

    def begin_pass(self, observer: HardwareObserver) -> None:
        self.outcomes = self._actor.collect()
        for step, error in self.outcomes:
            if step.action == "Restore" and not error:
                self.course = replace(self.course, claimed=self.course.claimed - {step.gpus[0]})
            if step.action == "Carve":
                earlier = self._miscarved.pop(step.gpus[0], [])[-_CARVING_TRIES:]
                if error:
                    self._miscarved[step.gpus[0]] = [*earlier, str(error)]
            if step.action in ("ReloadDriver", "Partition", "MendNodes", "ResetGPU"):
                observer.outdate(step.vendor)
        self._was_acting = bool(self._actor.under_way)

    def assign(self, found: NodeState, spec: NodeSpec, tenancy: Tenancy) -> Assignment:
        assignment = assign_with_rollback(found, spec, self.course, tenancy)
        if spec.observe_only:
            return as_found(assignment, self.course)
        self.course = assignment.course
        return assignment

    def halt_for(self, vendors: Collection[str]) -> None:
        """Take no further step of those under way, if any is on these vendors' GPUs."""
        if not self.changing().isdisjoint(vendors):
            self._actor.halt()

    def withhold(
        self,
        now: Assignment,
        spec: NodeSpec,
        proofs: Mapping[str, HealthRecord],
        held: Mapping[str, str],
    ) -> None:
        if spec.is_read_only:
            self._actor.halt()
            if not self._was_acting:
                self.course = replace(self.course, ask=None, withheld=frozenset())
        elif self._is_current(now):
            keeps, before = now.plan.keeps, self.course.keeps
            cards = _cards(now.picture, now.plan.disrupted)
            narrowed = {
                card.address
                for card in _cards(now.found, self.course.withheld)
                if any(keeps.get(each.id, 0) < before.get(each.id, 0) for each in card.gpu.devices)
            }
            ask, plan = self.course.ask, now.plan
            if plan.ahead and ask and not (ask.repair or ask.begun):
                self.course = replace(self.course, ask=None)
            elif self.course.ahead and plan.disrupted and not plan.ahead:
                self.finish()  # the change that waited must not go on in a repair's place
            busy = {address for address, ids in _in_the_way(now, held).items() if ids}
            if any(step.action == "Reboot" for step in plan.steps):
                busy = set(plan.disrupted)  # it disturbs far more than GPUs, so it always asks
            course = withhold(
                self.course,
                now.plan.disrupted,
                spec.grant,
                proven={card.address for card in cards if _loses_a_pass(card, proofs, keeps)},
                held=busy,
                narrowed=narrowed,
                may_ask=plan.refusal is None
                or any(s.action in RESTORATIVE for s in plan.steps)
                or plan.repair,
            )
            self.course = replace(course, keeps=keeps)

    async def advance(self, now: Assignment, spec: NodeSpec, around: Circumstances) -> None:
        """Work out what may be done now. The course then holds all that must be saved first."""
        self._to_take, self.taken = [], ()
        self._actor.configure(spec.rdma)
        if spec.observe_only:
            self._only_observe(now, around)
            return
        if spec.operands or self._has_posted:  # or the files may be another operator's
            self._has_posted = wanted = bool(spec.operands)
            self.warning = await asyncio.to_thread(
                ready_files.post, self._context.host, now.picture, wanted=wanted
            )
        if around.rebooting:
            self.failure, self.wait = "", Wait(names.REBOOTING, _going_down(now))
        if around.rebooting or not self._is_current(now):
            return
        plan, occupancy = now.plan, await self._occupancy(now, around)
        self._update_ask(now, spec, occupancy, around.stranded)
        ask, withheld = self.course.ask, self.course.withheld
        due, self.wait = turn(plan, spec, ask, withheld, occupancy, now.found.drivers)
        self._actor.review([*plan.steps, *around.carvings])
        carved = {step.gpus[0] for step in around.carvings}
        self._miscarved = {key: each for key, each in self._miscarved.items() if key in carved}
        self.failure = "; ".join(filter(None, map(self._actor.failure, plan.steps)))
        failing = filter(self._actor.failure, plan.steps)
        self.next_try = min(map(self._actor.next_try, failing), default="")
        preludes = (self._actor.failure(step) for step in plan.steps if step.action in _PRELUDES)
        held_up = self.wait.message if self.wait and self.wait.reason == "HeldByProcess" else ""
        self.block = next(filter(None, preludes), held_up)
        if now.found.stopped_services and not (due or self.course.withheld):
            # While it waits, a node runs as it did.
            due = [step for step in plan.steps if step.action == "StartServices"]
        due = [step for step in due if self._may_take(step, now, around)]
        self._to_take = [step for step in due if step.action in ON_HARDWARE] or [
            step for step in around.carvings if self._may_take(step, now, around)
        ]
        self.course, self.taken = _having_taken(self.course, now, due), due

    def _only_observe(self, now: Assignment, around: Circumstances) -> None:
        """Take no step, except to start the host's services that a change of ours has stopped."""
        self.wait, self.failure, self.next_try, self.warning, self.block = None, "", "", "", ""
        if self._is_current(now):
            self.finish()
            undoing = [step for step in now.plan.steps if step.action == "StartServices"]
            self._actor.review(undoing)
            if now.found.stopped_services:
                self._to_take = [step for step in undoing if self._may_take(step, now, around)]

    def operands(self, spec: NodeSpec) -> tuple[str, ...] | None:
        """Return the operands to ask for. An observing agent keeps what runs, and adds none."""
        asked = self.course.operands
        if not spec.observe_only:
            return asked
        return tuple(name for name in spec.deployed if asked is None or name in asked)

    def act(self, now: Assignment) -> None:
        if self._to_take:
            self._actor.start(self._to_take, now.found.cards)

    def expected(self, quarantined: frozenset[str], drained: frozenset[str]) -> frozenset[str]:
        """Return the changed GPUs that have to work for the change to count as good."""
        ask = self.course.ask
        if not (ask and ask.begun):
            self.course = replace(self.course, kept_out=quarantined if ask else frozenset())
        return self.course.changed - (self.course.kept_out & quarantined) - drained

    def finish(self) -> None:
        """Give the node's place in the budget back."""
        self.course = replace(self.course, ask=None, changed=frozenset(), ahead=False)

    def close(self) -> None:
        self._actor.close()

    def _is_current(self, now: Assignment) -> bool:
        """A plan is only followed if no write or survey can have outdated it."""
        return not (self._was_acting or now.found.stale)

    def _may_take(self, step: Step, now: Assignment, around: Circumstances) -> bool:
        if step.action == "Retire":  # or a claim's partition would be adopted as found
            carved = (each for each in around.carvings if not self._actor.failure(each))
            return not any(each.gpus == step.gpus for each in carved)
        if step.action not in ON_HARDWARE:
            return True
        if step.action == "SetVGPUs" and now.plan.targets[step.gpus[0]].vgpus is None:
            problems = (card.gpu.problem for card in _cards(now.found, step.gpus))
            why = next((each.message for each in problems if each), "it has not started")
            self.wait = Wait("AwaitingDriver", f"waiting for the vGPU driver's types: {why}")
            return False
        disturbed = step.vendor in around.surveying and step.action != "MendNodes"
        return not disturbed and self._actor.may_try(step)

    async def _occupancy(self, now: Assignment, around: Circumstances) -> Occupancy:
        plan, kubelet, ask = now.plan, around.kubelet, self.course.ask
        if not plan.disrupted:
            return Occupancy()
        keeps, listed = plan.keeps, kubelet.listed
        held = set().union(*_in_the_way(now, around.held).values())
        pods = sorted({kubelet.holders[each].pod for each in held & kubelet.holders.keys()})
        on_their_way = held - kubelet.holders.keys()
        shown = any(
            _overviews(now, card) & listed
            or not all(slot.is_kept(keeps) for slot in slots_among(card, listed))
            for card in _cards(now.found, plan.disrupted)
        )
        # The controller publishes the smaller counts on this word, so they must be confirmed.
        published = around.confirmed or ask is None or ask.withdrawn
        withdrawn = self.course.withheld == plan.disrupted and published
        withdrawn = withdrawn and not (kubelet.silent or shown or on_their_way)

        written = writing(plan.steps)
        processes = None
        if withdrawn and not pods and not any(step.vendor in around.surveying for step in written):
            cards = _cards(now.found, plan.written)
            kept = {device for step in written for device in step.keeps}
            leaving = [name for step in written for name in step.operands]
            processes = await asyncio.to_thread(
                processes_on, self._context.host, cards, leaving, kept
            )
        return Occupancy(withdrawn, pods, processes)

    def _update_ask(
        self, now: Assignment, spec: NodeSpec, occupancy: Occupancy, stranded: Collection[str]
    ) -> None:
        if ask := self.course.ask:
            shrinking = (
                card.resource(device)
                for card in _cards(now.picture, ask.gpus)
                for device in card.gpu.devices
                if self.course.keeps.get(device.id, 0) < card.share(device).replicas
            )
            cause = "; ".join(step.text for step in now.plan.steps if step.disruptive)
            granted = is_granted(ask, spec.grant)
            ask = replace(
                ask,
                cause=ask.cause if ask.begun and ask.cause else clip(cause),
                resources=tuple(sorted(set(shrinking))),
                pods=tuple(occupancy.pods),
                withdrawn=granted and occupancy.withdrawn,
                idle=granted and is_idle(now.plan, occupancy),
                repair=ask.repair if ask.begun else now.plan.repair,
                stranded=tuple(pod for pod in occupancy.pods if pod in stranded),
            )
            self.course = replace(self.course, ask=ask)


def _going_down(now: Assignment) -> str:
    goal = next((step.text for step in now.plan.steps if step.action == "Reboot"), "reboot")
    return f"waiting for the host to {goal}"


def _having_taken(course: Course, now: Assignment, steps: Sequence[Step]) -> Course:
    node = now.inventory
    operands = {each.name for each in node.operands if node.keeps(each)}
    if not steps and not course.withheld:  # while it waits, a node runs as it did
        modes = {card.address: card.mode for card in now.picture.cards if card.in_service}
        harmless = (
            e for e in operands_for(node, modes) if e.role != "Driver" and not e.creates_vgpus
        )
        operands |= {each.name for each in harmless}
    for step in steps:
        stops = step.action in ("StopOperands", "StopDriver")
        operands = operands - set(step.operands) if stops else operands | set(step.operands)

    taken = {address for step in steps if step.disruptive for address in step.gpus}
    rebound = {step.gpus[0] for step in steps if step.action in ("Bind", "Restore")}
    stopped = {name for step in steps if step.action == "StopDriver" for name in step.operands}
    started = {name for step in steps if step.action == "StartDriver" for name in step.operands}
    set_up_anew = any(step.disruptive and step.action not in RESTORATIVE for step in steps)
    first = bool(taken) and course.ask is not None and not course.ask.begun
    ahead = now.plan.ahead if first else course.ahead and course.ask is not None
    return replace(
        course,
        spoilt=(course.spoilt | stopped if now.plan.repair else course.spoilt) - started,
        served=_served_after(course.served, now, steps),
        begun=now.plan.purpose if set_up_anew else course.begun,
        claimed=course.claimed | rebound,
        changed=course.changed | taken if course.ask else frozenset(),
        ahead=ahead,
        ask=replace(course.ask, begun=True) if course.ask and taken else course.ask,
        operands=tuple(sorted(operands)),
    )


def _served_after(
    served: Mapping[str, AppliedConfig], now: Assignment, steps: Sequence[Step]
) -> dict[str, AppliedConfig]:
    after = dict(served)
    for step in steps:
        if step.action == "Share":
            [card] = _cards(now.found, step.gpus)
            terms = now.plan.targets[card.address].terms
            after[card.address] = replace(
                after[card.address],
                shares={each.id: terms.share(each.names) for each in card.gpu.devices},
                naming=terms.naming,
                merged=terms.merges(card.gpu.slices),
            )
        elif step.disruptive and not (step.keeps or step.action in RESTORATIVE):
            after = {address: each for address, each in after.items() if address not in step.gpus}
    return after


def _cards(picture: NodeState, addresses: Collection[str]) -> list[Gpu]:
    return [card for card in picture.cards if card.address in addresses]


def _in_the_way(now: Assignment, held: Mapping[str, str]) -> dict[str, set[str]]:
    """Return, for each GPU that the plan disrupts, the held ids that it must be emptied of."""
    keeps, written = now.plan.keeps, now.plan.written
    return {
        card.address: held_on(now.found, card, held, keeps)
        | (_overviews(now, card) & held.keys() if card.address in written else set())
        for card in _cards(now.found, now.plan.disrupted)
    }


def _overviews(now: Assignment, card: Gpu) -> set[str]:
    return {id for id, vendor in now.course.overviews.items() if vendor == card.vendor.name}


def _loses_a_pass(card: Gpu, proofs: Mapping[str, HealthRecord], keeps: Mapping[str, int]) -> bool:
    found = {subject.key: proof_of(subject, proofs) for subject in card.subjects}
    if card.on_demand and card.subjects:  # it is on offer even without a device
        return bool((proof := found[card.subjects[0].key]) and proof.verdict.passed)
    going = (slot for slot in offered_slots(card) if not slot.is_kept(keeps))
    return any(
        (proof := found[each.id]) and proof.verdict.passed
        for slot in going
        for each in slot.devices
    )
