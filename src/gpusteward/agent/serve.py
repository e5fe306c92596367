"""Offer: starts the probes that are due, and gives what is proven to its outlet."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpusteward.agent.checkpoint import Checkpoint, Course, HealthRecord, Request
from gpusteward.agent.devices import dev_char, files, isolation
from gpusteward.agent.devices.allocatable import Desk, listings, make_offers, with_rivals
from gpusteward.agent.devices.injection import (
    InjectionChoice,
    Injector,
    choose,
    has_groups,
    linkable,
)
from gpusteward.agent.devices.prestart import PreStartGate
from gpusteward.agent.devices.replicas import held_devices, open_devices
from gpusteward.agent.dra.claims import Shop
from gpusteward.agent.dra.devices import AllocatableDevice, allocatable_devices
from gpusteward.agent.dra.driver import DraOutlet
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.health.probes import Chore, Link, Probe, Situation, Write, plan
from gpusteward.agent.model import NodeState
from gpusteward.agent.options import AgentOptions
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.plan.observe_only import devices_in_use
from gpusteward.agent.plan.postpone import Rivals, without_rivals
from gpusteward.agent.status.gpus import Facts
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import seconds
from gpusteward.api.profile import CONTAINER
from gpusteward.host.base import Host
from gpusteward.kubelet.plugin_manager import DevicePluginManager
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.kubelet.runtime import CdiSupport
from gpusteward.vendors.drivers import DRIVERS


@dataclass(frozen=True)
class Moment:
    """What a pass knows by the time that it offers."""

    request: Request
    now: Assignment
    proofs: Mapping[str, HealthRecord]
    course: Course
    said: KubeletView  # with only the device plugins' holders
    kubelet: KubeletView  # with those of claims too
    current: bool  # no write or survey can have outdated the picture
    searched: Collection[str] = ()  # the held devices that it has searched for leftovers
    rivals: Rivals = field(default_factory=dict)


class Server:
    def __init__(
        self,
        options: AgentOptions,
        host: Host,
        cluster: SlicePublisher,
        memory: Checkpoint,
        on_handing_out: Callable[[Sequence[str]], None],
        wake: Callable[[], None],
    ) -> None:
        self._node = options.node
        self._host = host
        self._runtime = memory.request.spec.runtime if memory.request else ""
        self._cdi = CdiSupport(options.root, host.find, options.cdi_dir)
        self._injector = Injector(
            options.root_on_node, options.state_dir / "links", options.cdi_dir
        )
        self.listed = memory.listed  # resources that the kubelet may still count devices of
        self.gate = PreStartGate(memory.unstarted)
        self.awaited: set[str] = set()  # the devices that are being proven for a new pod
        self._picture, self._spec = NodeState(), NodeSpec()  # of the latest pass
        self.desk = Desk(self._injector, self.gate, on_handing_out, wake, self._clear)
        rivals = {
            name: socket
            for each in DRIVERS.values()
            for name, socket in each.plugin_sockets.items()
        }
        self._outlet = DevicePluginManager(options.plugin_dir, self.desk, rivals, wake)
        self._has_rival = False
        self._is_observing = False
        self._is_withdrawing = False
        self.dra = DraOutlet(options, cluster, memory, on_handing_out, wake, self._clear)

    @property
    def is_busy(self) -> bool:
        if self._is_observing:
            return self._is_withdrawing
        return bool(self.desk.just_allocated()) or self.dra.desk.is_busy

    def held(self, kubelet: KubeletView) -> dict[str, str]:
        holders = {device_id: each.resource for device_id, each in kubelet.holders.items()}
        return self.desk.just_allocated() | holders

    async def cdi_obstacle(self, found: NodeState, spec: NodeSpec) -> str:
        # A Node that is made anew names no runtime until its kubelet reports.
        self._runtime = spec.runtime or self._runtime
        matters = self.dra.support or any(card.discovery.toolkit for card in found.cards)
        return await self._cdi.obstacle(self._runtime) if matters else ""

    async def serve(
        self, moment: Moment, cdi_obstacle: str, start: Callable[[Sequence[Probe]], None]
    ) -> Facts:
        spec, picture, proofs = moment.request.spec, moment.now.picture, moment.proofs
        course, said, self._is_observing = moment.course, moment.said, False
        self._picture, self._spec = picture, spec
        wares = allocatable_devices(self._node, picture, proofs, course, said, moment.rivals)
        chores = [*await self._chores(moment, wares.values()), *_probes_beside_rivals(moment)]
        start([each for each in chores if isinstance(each, Probe)])
        writes = [each for each in chores if not isinstance(each, Probe)]
        failures = await asyncio.to_thread(files.write, writes) if writes else {}
        ours = without_rivals(picture, moment.rivals)
        unlinked = await asyncio.to_thread(dev_char.tend, self._host, ours, spec)
        cdi_obstacle = cdi_obstacle or failures.get(Write, "")

        choice: InjectionChoice | None = None
        for toolkit in {card.discovery.toolkit for card in picture.cards if card.discovery.toolkit}:
            choice = choose(spec.injection, toolkit, cdi_obstacle, groups=has_groups(picture))
        offers = make_offers(picture, proofs, self.held(said), course, self.dra.barred(picture))
        offers = with_rivals(offers, moment.rivals)
        interval = seconds(spec.probe_interval) if spec.between_tenants else None
        self.gate.update(picture, proofs, self.held(moment.kubelet), moment.searched, interval)
        if moment.current and not said.silent:
            self.gate.forget_others(offers.keys() | self.held(said))
        self.desk.allocation = spec.purpose.allocation
        self.desk.stock(offers, choice, linkable(self._runtime, links_written=Link not in failures))

        shop = Shop(picture, proofs, wares, moment.now.plan.touched, moment.current)
        shop = replace(shop, interval=interval)
        stock = await self.dra.sync(shop, moment.request.uid, cdi_obstacle)
        deliveries = await self._outlet.sync(
            dict.fromkeys(self.listed, ()) | listings(offers, self.held(said)), said
        )
        self.listed = frozenset(d.resource for d in deliveries if d.listings or not d.confirmed)
        self._has_rival = any(delivery.rival for delivery in deliveries)
        warnings, pods = [failures.get(Link, ""), unlinked], moment.kubelet.pods
        facts = Facts(picture, proofs, offers, pods, deliveries, choice, warnings, stock=stock)
        waiting = self.gate.unstarted | self.gate.refused
        return replace(facts, admin_ids=moment.kubelet.admin_ids, waiting_ids=waiting)

    async def observe(
        self, moment: Moment, hands_off: Collection[str], start: Callable[[Sequence[Probe]], None]
    ) -> Facts:
        """Only probe, and withdraw what was offered. No GPU of a `hands_off` vendor is opened."""
        picture, kubelet = moment.now.picture, moment.kubelet
        held = devices_in_use(picture, kubelet) | held_devices(picture, self.held(kubelet))
        # The kubelet does not show all of a rival's claims.
        held |= {s.key for card, s in picture.subjects() if card.vendor.name in moment.rivals}
        situation = Situation(picture, moment.proofs, held, now=time.monotonic(), spares_held=True)
        chores = plan(situation, (), seconds(moment.request.spec.probe_interval))
        probes = (chore for chore in chores if isinstance(chore, Probe))
        start([probe for probe in probes if probe.card.vendor.name not in hands_off])

        self.listed, self.awaited = frozenset(), set()
        self.gate.forget_others(())
        self.desk.stock({}, None, ())
        stock = await self.dra.withdraw(moment.request.uid)
        deliveries = await self._outlet.sync({}, moment.said)
        # Hanging up cuts off any plugin that has registered since we did, so it cannot be put off.
        # The empty lists of the first such pass have yet to be sent.
        self._is_withdrawing = bool(deliveries) and not self._has_rival
        if (
            self._is_withdrawing
            and self._is_observing
            and all(each.confirmed for each in deliveries)
        ):
            await self._outlet.close()
        self._is_observing = True
        warnings = [
            f"the device plugin of {vendor} has stopped, perhaps for a change by its operator, "
            "so its GPUs are not opened for now"
            for vendor in sorted(hands_off)
        ]
        if kubelet.silent:
            warnings.append(f"no kernel is run, as {kubelet.silent}")
        return Facts(
            picture, moment.proofs, {}, kubelet.pods, deliveries, None, warnings, stock=stock
        )

    async def close(self) -> None:
        await self._outlet.close()
        await self.dra.close()

    async def _clear(self, device_ids: Sequence[str]) -> None:
        await isolation.clear_for_tenant(self._host, self._picture, self._spec, device_ids)

    async def _chores(self, moment: Moment, wares: Collection[AllocatableDevice]) -> list[Chore]:
        now, course, injector = moment.now, moment.course, self._injector
        on_disk = await asyncio.to_thread(
            files.read, injector.links, injector.nodes, injector.specs()
        )
        picture, given = now.picture, self.held(moment.kubelet)
        held, clock = held_devices(picture, given), time.monotonic()
        # While a repair waits for a pod, the GPU may yet recover by itself.
        watched = {*course.keeps, *(held if now.plan.repair else ())}
        tenants = given.keys() - moment.kubelet.admin_ids
        taken = held_devices(picture, tenants)
        full = taken.difference(*(open_devices(card, tenants) for card in picture.cards))
        self.awaited = self.gate.to_prove(picture, moment.proofs, given)
        beside_tenants = self.awaited & self.gate.in_use(picture, given)
        self.awaited |= self.dra.desk.to_prove(picture, moment.proofs) - taken
        full -= self.awaited - beside_tenants
        wanted = injector.files(picture, on_disk, self._runtime)
        if picture.labels is not None:  # or the agent has only just started
            wanted += injector.claim_files(wares, on_disk, self._runtime)
        ours = without_rivals(picture, moment.rivals)
        situation = Situation(
            ours,
            moment.proofs,
            full,
            on_disk,
            clock,
            course.withheld,
            watched,
            self.awaited,
            beside_tenants=beside_tenants,
        )
        return plan(situation, wanted, seconds(moment.request.spec.probe_interval))


def _probes_beside_rivals(moment: Moment) -> list[Chore]:
    """Return the probes of GPUs that a rival's pods may have: no kernel, and no VM's device."""
    cards = tuple(
        card
        for card in moment.now.picture.cards
        if card.vendor.name in moment.rivals and card.gpu.driver_mode == CONTAINER
    )
    picture = NodeState(cards=cards)
    held = {subject.key for _, subject in picture.subjects()}
    situation = Situation(picture, moment.proofs, held, now=time.monotonic(), spares_held=True)
    return plan(situation, (), seconds(moment.request.spec.probe_interval))
