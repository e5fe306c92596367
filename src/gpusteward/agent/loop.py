"""The loop. Each pass starts from the hardware, and all that Kubernetes sees is derived from it."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from gpusteward.agent import recovery
from gpusteward.agent.checkpoint import Checkpoint, HealthRecord, Request
from gpusteward.agent.checkpoint_store import CheckpointStore
from gpusteward.agent.disruption import Changer, Circumstances
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.health.editor import Ledger
from gpusteward.agent.health.errors import Intake
from gpusteward.agent.health.remediation import Medic
from gpusteward.agent.health.verdicts import Verifier
from gpusteward.agent.inventory import assemble, remember
from gpusteward.agent.metrics.exporter import Exporter
from gpusteward.agent.metrics.page import Scene, Tallies
from gpusteward.agent.metrics.telemetry import Sampler
from gpusteward.agent.model import NodeState
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.agent.observe.vendor_dra import VendorDraDrivers
from gpusteward.agent.observe.vendor_plugins import VendorPlugins
from gpusteward.agent.options import AgentOptions
from gpusteward.agent.plan import postpone
from gpusteward.agent.plan.assign import Assignment, Tenancy
from gpusteward.agent.plan.pause import in_force
from gpusteward.agent.serve import Moment, Server
from gpusteward.agent.status.gpus import Facts
from gpusteward.agent.status.node import is_at_rest, node_status
from gpusteward.agent.status.progress import is_over, kept_place
from gpusteward.api.change import Step
from gpusteward.api.node import NodeSpec, NodeStatus
from gpusteward.api.policy import seconds
from gpusteward.host.base import Host
from gpusteward.host.devices import boot_id
from gpusteward.host.holders import live_pod_names
from gpusteward.kubelet.checkpoint import DeviceCheckpoint
from gpusteward.kubelet.device_plugin import KUBELET_SOCKET
from gpusteward.kubelet.podresources import KubeletView, PodResources
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.drivers import DRIVERS
from gpusteward.vendors.types import HostContext

POLL = 2.0
_CHANGING_POLL = 0.5  # a pod that ends, or a driver that loads, sends no event
_LOG_POLL = 0.5
REST = 30.0  # the longest time between two passes


class Agent:
    def __init__(self, options: AgentOptions, host: Host, cluster: SlicePublisher) -> None:
        self.last_pass_at = time.monotonic()
        self.paths_work = False
        self._options = options
        self._host = host
        self._has_warnings = False  # of its own work, which each pass tries again
        self._woken = asyncio.Event()
        self.wake = self._woken.set

        self._store = CheckpointStore(options.state_dir)
        self._memory, self._memory_warning = self._store.load()

        context = HostContext(host, options.driver_root, may_write=True)
        self._observer = HardwareObserver(context, DRIVERS.values(), self.wake)
        self._sampler: Sampler = Sampler(context, lambda: self._changer.changing())
        self._changer = Changer(context, self._memory.course, self.wake, self._sampler.finished)
        self._verifier = Verifier(host, self._memory, self.wake)
        self._ledger = Ledger(self._memory.book, options.node)
        self._intake = Intake(host, self._ledger)
        self._medic = Medic(self._ledger)
        tallies = Tallies(
            probes=self._verifier.tally,
            repairs=self._ledger.tally,
            errors=self._intake.tally,
            last_errors=self._intake.last_codes,
            steps=self._changer.tally,
        )
        self.exporter = Exporter(self._sampler, tallies)
        self._kubelet = PodResources(
            options.pod_resources_dir,
            DeviceCheckpoint(options.plugin_dir).entries,
            lambda: live_pod_names(host),
        )
        self._kubelet_said = KubeletView()
        self._vendor_plugins = VendorPlugins(options.plugin_dir)
        self._vendor_dra = VendorDraDrivers(options.registry_dir)
        self._rivals: postpone.Rivals = {}
        self._server = Server(options, host, cluster, self._memory, self._yield_devices, self.wake)
        self.dra = self._server.dra

    async def run(
        self,
        requested: Callable[[], Request | None],
        report: Callable[[NodeStatus], None],
        reported: Callable[[], NodeStatus | None],
    ) -> None:
        """Serve the latest request, or the stored one while the API server is away.

        `reported` returns the status that the API server has.
        """
        unconfirmed_passes = 0
        try:
            while True:
                self._woken.clear()
                latest, rest = requested(), 0.0
                if latest and not self.dra.can_follow(latest.spec.purpose):
                    latest = None
                if latest and self._memory.request is None and (last_status := reported()):
                    self._recover(last_status, latest)
                if request := latest or self._memory.request:
                    status = await self._pass(request)
                    if latest == requested():
                        report(status)
                    confirmed = all(each.confirmed for each in status.resources)
                    unconfirmed_passes = 0 if confirmed else unconfirmed_passes + 1
                    if is_at_rest(status) and self._is_quiet():
                        rest = min(REST, seconds(request.spec.probe_interval) / 4)
                self.last_pass_at = time.monotonic()
                # The kubelet sends no word when it has taken a list, so ask again soon.
                poll = min(POLL, _CHANGING_POLL) if self._changer.in_progress else POLL
                pause = (
                    RetryPolicy(0.02, poll).delay(unconfirmed_passes)
                    if unconfirmed_passes
                    else poll
                )
                await self._wait(pause, rest)
        finally:
            self._observer.close()
            self._sampler.close()
            self._changer.close()
            self._verifier.close()
            self._kubelet.close()
            await self._server.close()

    def _recover(self, status: NodeStatus, request: Request) -> None:
        """Take the lost state from the last status. With no stored request, no pass has run yet."""
        if state := recovery.recover(status, request, boot_id(self._host)):
            self._memory, self._ledger.book = state, state.book
            self._changer.course = state.course
            self._verifier.faults = dict(state.faults)
            self.dra.restore(state)

    def _is_quiet(self) -> bool:
        busy = self._observer.surveying or self._server.is_busy
        return self._verifier.is_quiet and not (busy or self._has_warnings)

    async def _wait(self, pause: float, rest: float) -> None:
        """Return after a pause. Within `rest` seconds, pause again if a glance shows no change."""
        until = time.monotonic() + rest - pause
        while await self._sleep(pause) and time.monotonic() < until and self._is_quiet():
            if await self._kubelet.read() != self._kubelet_said:
                return
            if self._vendor_dra.detect(self._kubelet_said) != self._rivals:
                return
            if not await asyncio.to_thread(self._observer.sees_no_change):
                return

    async def _sleep(self, duration: float) -> bool:
        """Return False as soon as an event comes, or the kernel logs a GPU's error."""
        end = time.monotonic() + duration
        while (left := end - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, _LOG_POLL)):
                    await self._woken.wait()
            if self._woken.is_set() or self._intake.has_news():
                return False
        return True

    async def _pass(self, request: Request) -> NodeStatus:
        request, postponed = in_force(request, self._memory.request)
        spec, changer, medic = request.spec, self._changer, self._medic
        asked_at, unstarted = time.monotonic(), set(self._server.gate.unstarted)
        kubelet = self._kubelet_said = await self._kubelet.read()
        if not kubelet.silent:
            self._server.desk.shown(kubelet.holders, asked_at)
        changer.begin_pass(self._observer)
        hands_off = self._vendor_plugins.stopped(kubelet) if spec.observe_only else set()
        found = await self._observe(request, changer.changing() | hands_off)
        if found.boot_id and not kubelet.silent and not self.paths_work:
            self.paths_work = (self._options.plugin_dir / KUBELET_SOCKET).exists()
        rivals = self._follow_rivals(found, kubelet, spec)
        kubelet = self.dra.with_claims(kubelet, found)
        cdi_obstacle = await self._server.cdi_obstacle(found, spec)
        tenancy = Tenancy(kubelet.pods, self.dra.claimed, self.dra.support_with(cdi_obstacle))
        searches = spec.between_tenants and not kubelet.silent
        searched = self._server.gate.to_search(found, unstarted) if searches else set()
        now, proofs, cautions = await self._judge(found, spec, tenancy, kubelet, searched)
        now, postponed_steps = self._with_repairs(now, spec, rivals)

        changer.withhold(now, spec, proofs, self._server.held(kubelet))
        closed = {card.address for card in found.cards if card.vendor.name in hands_off}
        self._sampler.follow(found, proofs, changer.course.withheld | closed)
        current = not (changer.is_acting or found.stale)
        moment = Moment(
            request,
            now,
            proofs,
            changer.course,
            self._kubelet_said,
            kubelet,
            current,
            searched,
            self._rivals,
        )
        if spec.observe_only:
            facts = await self._server.observe(moment, hands_off, self._verifier.run)
        else:
            facts = await self._server.serve(moment, cdi_obstacle, self._verifier.run)

        around = Circumstances(
            kubelet,
            self._server.held(kubelet),
            confirmed=facts.delivered,
            surveying=self._observer.surveying,
            rebooting=medic.rebooting,
            stranded=medic.stranded(now, spec),
            carvings=facts.stock.carvings,
        )
        await changer.advance(now, spec, around)
        facts = dataclasses.replace(
            facts,
            plan=now.plan,
            dra=tenancy.dra,
            wait=changer.wait or postponed,
            failure=changer.failure,
            next_try=changer.next_try,
            spec=spec,
            rival_gpus=postpone.rival_gpus(found, rivals),
            postponed_steps=postponed_steps,
        )
        expected = changer.expected(medic.quarantined(now), self._ledger.book.drained)
        ask = changer.course.ask
        if ask and is_over(facts, changer.course.changed, expected, repair=ask.repair):
            changer.finish()

        unsaved = await self._record_and_act(request, now, facts)
        if unsaved and changer.wants_to_act:
            facts = dataclasses.replace(facts, failure=f"no change is made unrecorded: {unsaved}")
        flaws = (
            *spec.notes,
            kept_place(facts, expected & changer.course.changed),
            self._memory_warning,
            unsaved,
            changer.warning,
            *facts.stock.orphans.values(),
            *cautions,
            *facts.warnings,
        )
        warnings = [each for each in flaws if each]
        self._has_warnings = bool(warnings)
        repairs = postpone.postpone_repairs(medic.repairs(now, spec), facts.rival_gpus)
        facts = dataclasses.replace(facts, warnings=warnings, repairs=repairs)
        course, news = changer.course, self._ledger.book.news
        status = node_status(facts, request.generation)
        self.exporter.scene = Scene(
            self._options.node,
            facts.picture.cards,
            status.gpus,
            kubelet.holders,
            spec.deployed,
            spec.observe_only,
        )
        return replace(
            status,
            ask=course.ask,
            operands=changer.operands(spec),
            news=news,
            checkpoint=recovery.encode(self._memory),
        )

    async def _judge(
        self,
        found: NodeState,
        spec: NodeSpec,
        tenancy: Tenancy,
        kubelet: KubeletView,
        to_search: Collection[str],
    ) -> tuple[Assignment, dict[str, HealthRecord], list[str]]:
        """Return what is to be done, the proofs that stand, and some warnings."""
        changer = self._changer
        now = changer.assign(found, spec, tenancy)
        seen = await self._intake.screen(now, spec, kubelet, changer.outcomes, to_search)
        self._verifier.void({subject.key for card in seen.void for subject in card.subjects})
        self._verifier.review(seen.now.picture, changer.uncarved)
        # Only these are offered. A probe that ends meanwhile counts after the next look.
        proofs = dict(self._verifier.proofs)
        for vendor in seen.resurvey:
            self._observer.outdate(vendor)
            self.wake()
        if not changer.is_acting:
            self._medic.examine(seen, spec, proofs, changer.block)
        proofs = self._medic.with_quarantines(seen.now, proofs)
        return seen.now, proofs, seen.warnings

    def _follow_rivals(
        self, found: NodeState, kubelet: KubeletView, spec: NodeSpec
    ) -> postpone.Rivals:
        """Return the vendors' DRA drivers to stand back for. An observing agent does so anyway."""
        before, self._rivals = self._rivals, self._vendor_dra.detect(kubelet)
        self._changer.halt_for(self._rivals)
        if gone := before.keys() - self._rivals.keys():  # their pods may have left processes
            cards = (card for card in found.cards if card.vendor.name in gone)
            self._intake.handed_out([device.id for card in cards for device in card.gpu.devices])
        return {} if spec.observe_only else self._rivals

    def _with_repairs(
        self, now: Assignment, spec: NodeSpec, rivals: postpone.Rivals
    ) -> tuple[Assignment, Sequence[Step]]:
        """Return the assignment with the repairs that are due, and the steps left for later."""
        if self._medic.rebooting:  # it cannot be called off
            rivals = {}
        ours = dataclasses.replace(now, picture=postpone.without_rivals(now.picture, rivals))
        plan = self._medic.prescribe(ours, spec, self._changer.course.ask).plan
        plan, postponed = postpone.postpone_steps(now, plan, rivals)
        return dataclasses.replace(now, plan=plan), postponed

    async def _record_and_act(self, request: Request, now: Assignment, facts: Facts) -> str:
        """Return why the memory cannot be saved, in which case no hardware is touched."""
        changer, untried = self._changer, self._ledger.book
        self._medic.begin(now, changer.taken)
        self._memory = Checkpoint(
            request,
            remember(now.picture),
            dict(facts.proofs),
            dict(self._verifier.faults),
            changer.course,
            self._server.listed,
            self._ledger.book,
            self.dra.support,
            dict(self.dra.desk.records),
            frozenset(self._server.gate.unstarted),
        )
        unsaved = await self._save()
        self.dra.desk.answer(unsaved)
        if not unsaved:
            changer.act(now)
        elif changer.wants_to_act:
            self._ledger.book = untried
        return unsaved

    async def _observe(self, request: Request, hands_off: Collection[str]) -> NodeState:
        spec = request.spec
        self._observer.configure(spec.extras, spec.rdma, observe_only=spec.observe_only)
        observation = await self._observer.observe(seconds(spec.probe_interval), hands_off)
        identities, before = self._memory.identities, self._memory.request
        if before and before.uid != request.uid:
            # Deleting the GPUNode is how an administrator says that a missing GPU is gone for good.
            present = {each.address for one in observation.sightings for each in one.now.functions}
            identities = {
                address: replace(identities[address], vgpu_types=None, description=None)
                for address in present & identities.keys()
            }
        return assemble(observation, identities)

    def _yield_devices(self, ids: Sequence[str]) -> None:
        """This starts no pass, since the kubelet's next call would have to wait for it."""
        self._verifier.stop(set(ids) - self._server.awaited)  # another replica's pod needs those
        self._intake.handed_out(ids)

    async def _save(self) -> str:
        if not self._store.is_saved(self._memory):
            try:
                await asyncio.to_thread(self._store.save, self._memory)
            except OSError as error:
                return f"cannot write {self._store.path}: {error.strerror}"
        return ""
