"""The DRA driver: the kubelet's plugin, the ResourceSlices, and what the API server supports.

It is idle until a spec first asks for DRA, or the kubelet shows a claim.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from gpusteward.agent.checkpoint import Checkpoint
from gpusteward.agent.devices.allocator import Handover
from gpusteward.agent.dra.decision import DraDecision
from gpusteward.agent.dra.prepare import ClaimStore
from gpusteward.agent.dra.publisher import SlicePublisher, support_after_refusal
from gpusteward.agent.dra.slices import Pool
from gpusteward.agent.observed import DraObserved
from gpusteward.agent.plan.allocation_method import asks_for_dra, asks_on_demand
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node import DraSupport
from gpusteward.clock import Clock
from gpusteward.kube.api import ApiError
from gpusteward.kubelet.dra import DraPlugin
from gpusteward.kubelet.types import KubeletView
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

RESYNC_PERIOD = 30.0
_RETRY = RetryPolicy(0.2, RESYNC_PERIOD)
_TRIES = 5  # before an error of the server counts as a refusal


class DraDriver:
    """Does the I/O of DRA. `observe` gives a pass its input, and `publish` acts on it."""

    def __init__(
        self,
        registry_dir: Path,
        publisher: SlicePublisher,
        handover: Handover,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        self.claims = ClaimStore(publisher, handover, clock, wake)
        self.plugin = DraPlugin(registry_dir, self.claims, clock, wake)
        self._publisher = publisher
        self._wake = wake
        self._support: DraSupport | None = None
        self._desired = DesiredConfig()
        self._needed = asyncio.Event()
        self._kubelet = KubeletView(error="it has not been asked")
        self._published: tuple[Mapping[str, Pool], str] | None = None
        self._adopted = False
        # Once active it stays so, since no pod with a claim can end without the plugin.
        self._active = False

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take what an earlier agent knew. Call it before the first pass."""
        self._support = self._support or checkpoint.dra
        self.claims.prepared = dict(checkpoint.claims)
        self._active |= bool(checkpoint.claims or (self._support and not self._support.obstacle))
        if self._support:
            self._needed.set()

    def can_follow(self, desired: DesiredConfig) -> bool:
        """Whether a config can be planned for. One for DRA waits until its support is known."""
        self._desired = desired
        if asks_for_dra(desired):
            self._needed.set()
        return self._support is not None or not asks_for_dra(desired)

    def observe(self, kubelet: KubeletView, boot_id: str) -> DraObserved:
        self._kubelet = kubelet
        if not (self._adopted or kubelet.error) and boot_id:
            self._adopted = True
            self.claims.adopt(kubelet.uses, boot_id)
            if self.claims.prepared:
                self._active = True
                self._needed.set()
        return DraObserved(
            support=self._support,
            active=self._active,
            adopted=self._adopted,
            registered=self.plugin.registered,
            registration_error=self.plugin.error,
            prepared=dict(self.claims.prepared),
            pending=self.claims.pending,
            released=self.claims.take_released(),
            slices_synced=self._publisher.synced,
            shown=self._publisher.shown,
            published=self._published,
            confirmed=self._publisher.confirmed,
            publish_error=self._publisher.error,
        )

    async def publish(self, decision: DraDecision, owner: str, *, observe_only: bool) -> None:
        """Bring the slices and the plugin in step with a decision. `owner` is the GPUNode's UID."""
        if decision.pools is not None:
            self._publisher.publish(decision.pools, owner)
            if (decision.pools, owner) != self._published:
                self._published = decision.pools, owner
                self._wake()  # the API server may have them already, and then sends no event
        if decision.serves_claims:
            self.plugin.health.publish(decision.health)
            await self.plugin.keep_open()
        elif observe_only:  # It stays only for pods with claims, which cannot end without it.
            has_claims = self.claims.pending or self.claims.prepared
            await (self.plugin.keep_open() if has_claims else self.plugin.close())

    async def run(self) -> None:
        """Keep the slices, and ask the API server again while it lacks something."""
        await self._needed.wait()
        await self._ask_for_support()
        while not self._active:
            await asyncio.sleep(RESYNC_PERIOD)
            if self._lacks_something():
                await self._ask_for_support()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._publisher.keep_slices(self._wake))
            while True:
                await asyncio.sleep(RESYNC_PERIOD)
                if self._publisher.error or self._lacks_something():
                    await self._ask_for_support()
                if not self._kubelet.error:
                    await self.claims.sweep({use.claim for use in self._kubelet.uses})

    def _lacks_something(self) -> bool:
        """Whether the cluster lacks what the spec asks for. A settled node makes no dry runs."""
        support = self._support or DraSupport()
        if support.obstacle:
            return asks_for_dra(self._desired)
        return bool(support.on_demand_obstacle) and any(map(asks_on_demand, self._desired.rules))

    async def _ask_for_support(self) -> None:
        for failures in itertools.count(1):
            try:
                self._support = await self._publisher.support()
            except ApiError as error:
                log.warning("cannot ask about DRA: %s", error)
                if error.code and failures >= _TRIES and self._support is None:
                    self._support = support_after_refusal(
                        error
                    )  # or the node would serve nothing meanwhile
                    self._wake()
                await asyncio.sleep(_RETRY.delay(failures))
            else:
                self._active = self._active or not self._support.obstacle
                self._wake()
                return
