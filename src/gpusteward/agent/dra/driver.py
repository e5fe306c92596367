"""Keeps the slices and the kubelet's plugin in step with each pass. It sleeps until first used."""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Checkpoint
from gpusteward.agent.dra import claims
from gpusteward.agent.dra.claims import Shop
from gpusteward.agent.dra.devices import DRAINING, prefix
from gpusteward.agent.dra.health import claimed_health
from gpusteward.agent.dra.metadata import MetadataFiles
from gpusteward.agent.dra.partitions import carvings, unclaimed
from gpusteward.agent.dra.prepare import ClaimDesk
from gpusteward.agent.dra.publisher import SlicePublisher, refused
from gpusteward.agent.dra.slices import pools
from gpusteward.agent.dra.stock import Stock
from gpusteward.agent.model import NodeState
from gpusteward.agent.options import AgentOptions
from gpusteward.agent.plan.allocation import asks_for_dra, asks_on_demand
from gpusteward.agent.turn import Wait
from gpusteward.api.change import DesiredConfig
from gpusteward.api.layout import PLUGIN
from gpusteward.api.names import KUBELET_UNREACHABLE
from gpusteward.api.node import DraSupport
from gpusteward.kube.api import ApiError
from gpusteward.kubelet.dra import DraPlugin
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

POLL = 30.0
_TRIES = 5  # before an error of the server counts as a refusal


class DraOutlet:
    """In each pass, call `with_claims`, then `sync`, save the desk's records, and `answer`."""

    def __init__(
        self,
        options: AgentOptions,
        cluster: SlicePublisher,
        memory: Checkpoint,
        on_prepare: Callable[[Sequence[str]], None],
        wake: Callable[[], None],
        clear: Callable[[Sequence[str]], Awaitable[None]],
    ) -> None:
        self.support: DraSupport | None = None  # the API server's; None until it has been asked
        self.desk = ClaimDesk(cluster, on_prepare, wake, clear)
        self.claimed: Mapping[str, str] = {}
        self._cluster = cluster
        self._wake = wake
        self._plugin = DraPlugin(options.registry_dir, self.desk, wake)
        self._metadata = MetadataFiles(options.state_dir / "metadata", options.cdi_dir)
        self._purpose = DesiredConfig()
        self._needed = asyncio.Event()
        self._kubelet = KubeletView(silent="it has not been asked")
        self._has_adopted = False
        # Once in use it stays so, since no pod with a claim can end without the plugin.
        self._in_use = False
        self.restore(memory)

    def restore(self, memory: Checkpoint) -> None:
        """Take what an earlier agent knew. Call it before the first pass."""
        self.support = self.support or memory.dra
        self.desk.records = dict(memory.claims)
        self._in_use |= bool(memory.claims or (self.support and not self.support.obstacle))
        if self.support:
            self._needed.set()

    def can_follow(self, desired: DesiredConfig) -> bool:
        """A request for DRA waits until it is known what the API server supports."""
        self._purpose = desired
        if asks_for_dra(desired):
            self._needed.set()
        return self.support is not None or not asks_for_dra(desired)

    async def run(self) -> None:
        await self._needed.wait()
        await self._ask()
        while not self._in_use:
            await asyncio.sleep(POLL)
            if self._lacks_something():
                await self._ask()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._cluster.keep_slices(self._wake))
            while True:
                await asyncio.sleep(POLL)
                if self._cluster.error or self._lacks_something():
                    await self._ask()
                if not self._kubelet.silent:
                    await self.desk.sweep({each.claim for each in self._kubelet.uses})

    async def close(self) -> None:
        await self._plugin.close()

    def with_claims(self, kubelet: KubeletView, found: NodeState) -> KubeletView:
        """Return the kubelet's view, with the pods that have claims among its holders."""
        self._kubelet = kubelet
        self.desk.begin_pass()
        if not (self._has_adopted or kubelet.silent) and found.boot_id:
            self._has_adopted = True
            self.desk.adopt(kubelet.uses, found.boot_id)
            if self.desk.records:
                self._in_use = True
                self._needed.set()
        holders, self.claimed = claims.holdings(self.desk.prepared(found.boot_id), kubelet, found)
        return dataclasses.replace(kubelet, holders={**kubelet.holders, **holders})

    def barred(self, picture: NodeState) -> set[str]:
        """Return the ids that the device plugin must not offer, since claims may get them."""
        names = self._cluster.shown
        cards = (card for card in picture.cards if card.allocation == PLUGIN)
        shown = (card for card in cards if any(each.startswith(prefix(card)) for each in names))
        return {*self.claimed, *(device.id for card in shown for device in card.gpu.devices)}

    async def sync(self, shop: Shop, owner: str, obstacle: str) -> Stock:
        """`obstacle` says why a container would not get its devices now."""
        if self.support is None or not self._in_use:
            return Stock(claimed=self.claimed)
        if not self._has_adopted:
            wait = Wait(KUBELET_UNREACHABLE, f"waiting for the kubelet: {self._kubelet.silent}")
            return Stock(confirmed=False, wait=wait, claimed=self.claimed)
        await self._plugin.keep_open()
        wanted = self.desk.consider(dataclasses.replace(shop, spent=self.desk.spent), obstacle)
        self._plugin.health.publish(claimed_health(self.desk.prepared(shop.picture.boot_id), shop))
        shut, no_shapes = obstacle or self.support.obstacle, self.support.on_demand_obstacle
        listed = [
            each
            for each in shop.wares.values()
            if each.listed and not (shut or (each.shape and no_shapes))
        ]
        # A restart must not empty the slices, and no pod may be sent to a plugin that is not there.
        if shop.picture.labels is not None and self._cluster.synced:
            cluster, ready = self._cluster, self._plugin.registered
            shown = cluster.shown
            going_on = (each for each in listed if ready or each.name in shown)
            cluster.publish(pools(going_on, shop.picture.cards), owner)
        steps = () if self._kubelet.silent else tuple(carvings(shop.wares.values(), wanted))
        shown = self._cluster.shown
        stock = Stock(
            len(listed),
            not shown if self.support.obstacle else self._cluster.confirmed,
            self._wait(shop, obstacle, wanted) if shop.wares or shown else None,
            steps,
            self.desk.orphans,
            self.claimed,
            serving=self._plugin.registered and any(each.name in shown for each in listed),
        )
        records = dict(self.desk.records)
        if failure := await asyncio.to_thread(self._metadata.sync, records, shop.wares):
            self.desk.hold_back_vms(shop.wares, failure)
        return stock

    async def withdraw(self, owner: str) -> Stock:
        """List no device. The plugin stays only for pods with claims, which cannot end without."""
        self.desk.refuse_all("no claim is prepared, as the policy has observeOnly")
        if self._in_use and self._cluster.synced:
            self._cluster.publish({}, owner)
        await (self._plugin.keep_open() if self.desk.has_claims else self._plugin.close())
        return Stock(confirmed=not self._cluster.shown, claimed=self.claimed)

    def _wait(self, shop: Shop, obstacle: str, wanted: Collection[str]) -> Wait | None:
        if obstacle:
            return Wait("Publishing", f"waiting for CDI to work: {obstacle}")
        if not self._plugin.registered:
            why = self._plugin.error and f" ({self._plugin.error}; check hostPaths.kubeletRoot)"
            return Wait("Registering", f"waiting for the kubelet to register the DRA plugin{why}")
        if not self._cluster.confirmed:
            why = self._cluster.error and f": {self._cluster.error}"
            return Wait("Publishing", f"waiting for the API server to take ResourceSlices{why}")
        for ware in shop.wares.values():
            if ware.withheld not in ("", DRAINING):
                return Wait(
                    "Held", f"waiting for {ware.name} to be free for claims: {ware.withheld}"
                )
        # A partition that a claim has just given back is routine, and leaves the node settled.
        if name := next(unclaimed(shop.wares.values(), {*wanted, *self.desk.spent}), None):
            return Wait("Proving", f"waiting for {name}, which no claim has, to be removed")
        return None

    def _lacks_something(self) -> bool:
        """Only what is asked for counts, or a settled node would go on making dry runs."""
        support, desired = self.support or DraSupport(), self._purpose
        if support.obstacle:
            return asks_for_dra(desired)
        return bool(support.on_demand_obstacle) and any(map(asks_on_demand, desired.rules))

    def support_with(self, cdi_obstacle: str) -> DraSupport | None:
        """Add what the node lacks to what the cluster does."""
        support = self.support
        return support and replace(support, obstacle=support.obstacle or cdi_obstacle)

    async def _ask(self) -> None:
        for failures in itertools.count(1):
            try:
                self.support = await self._cluster.support()
            except ApiError as error:
                log.warning("cannot ask about DRA: %s", error)
                if error.code and failures >= _TRIES and self.support is None:
                    self.support = refused(error)  # or the node would serve nothing meanwhile
                    self._wake()
                await asyncio.sleep(RetryPolicy(0.2, POLL).delay(failures))
            else:
                self._in_use = self._in_use or not self.support.obstacle
                self._wake()
                return
