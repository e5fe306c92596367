"""The agent's loop: observe, call `reconcile`, carry out its Decision, report, and wait.

The order of a pass keeps three promises:

- A device is refused to new pods before the pass's first `await`, and the held devices are read in
  that same synchronous stretch. The kubelet's Allocate can arrive at any `await`.
- A device is advertised only after its CDI spec and its links are written.
- No step starts, and no claim is answered, before the checkpoint is saved.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from gpusteward.agent import status_backup
from gpusteward.agent.checkpoint import CheckpointStore, Request
from gpusteward.agent.devices import isolation
from gpusteward.agent.devices.allocator import Allocator
from gpusteward.agent.devices.injection import Injector
from gpusteward.agent.dra.driver import DraDriver
from gpusteward.agent.dra.metadata import MetadataFiles
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.executor import Executor
from gpusteward.agent.health import transition_log
from gpusteward.agent.health.decision import Health
from gpusteward.agent.health.probe_runner import ProbeRunner
from gpusteward.agent.host_writer import HostWriter
from gpusteward.agent.metrics.exporter import Exporter
from gpusteward.agent.metrics.telemetry import Sampler
from gpusteward.agent.observe.node import NodeObserver
from gpusteward.agent.observe.processes import processes_on
from gpusteward.agent.observed import Observed
from gpusteward.agent.options import AgentOptions
from gpusteward.agent.reconcile import Decision, reconcile
from gpusteward.agent.state import AgentState
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import NodeSpec, NodeStatus
from gpusteward.clock import Clock
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import boot_id
from gpusteward.kubelet.plugin_manager import DevicePluginManager
from gpusteward.vendors import reasons
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.types import HostContext

_NO_SPEC_INTERVAL = 2.0
_LOG_POLL_INTERVAL = 0.5
_MAX_ROUNDS = 4  # of one pass; a disk that fails now and then must not hold the pass up


class SpecSource(Protocol):
    """Where the spec comes from, and where the status goes: the node's GPUNode."""

    @property
    def request(self) -> Request | None:
        """Return the latest spec. None while the API server is away, or has none."""

    @property
    def stored_status(self) -> NodeStatus | None:
        """Return the status that the API server has."""

    def report(self, status: NodeStatus) -> None: ...


class Agent:
    """Does the I/O around `reconcile`."""

    def __init__(
        self, options: AgentOptions, host: Host, publisher: SlicePublisher, clock: Clock
    ) -> None:
        self.last_pass_at = clock.monotonic()
        self._host = host
        self._clock = clock
        self._woken = asyncio.Event()
        self.wake = self._woken.set

        self._store = CheckpointStore(options.state_dir)
        checkpoint, self._checkpoint_warning = self._store.load()
        self._state = AgentState(checkpoint)
        self._decision: Decision | None = None  # the latest, for calls that come between passes
        self._is_withdrawing = False

        context = HostContext(host, options.driver_root, may_write=True)
        injector = Injector(options.root_on_node, options.state_dir / "links", options.cdi_dir)
        self.probes = ProbeRunner(host, clock, self.wake)
        self.sampler: Sampler = Sampler(context, clock, lambda: self._executor.vendors)
        self._executor = Executor(context, clock, self.wake, self.sampler.finished)
        self._allocator = Allocator(injector, checkpoint.unstarted, self, clock, self.wake)
        sockets = {name: s for d in DRIVERS.values() for name, s in d.plugin_sockets.items()}
        self._plugins = DevicePluginManager(
            options.plugin_dir, self._allocator, sockets, clock, self.wake
        )
        self.dra = DraDriver(options.registry_dir, publisher, self, clock, self.wake)
        self.dra.restore(checkpoint)
        self._writer = HostWriter(
            host, MetadataFiles(options.state_dir / "metadata", options.cdi_dir)
        )
        self.observer = NodeObserver(
            options, context, injector, self._executor, self._allocator, self.dra, clock, self.wake
        )
        self.exporter = Exporter(
            options.node, self.sampler, self.probes.counts, self._executor.counts
        )

    async def run(self, source: SpecSource) -> None:
        """Serve the latest spec, or the stored one while the API server is away."""
        try:
            while True:
                self._woken.clear()
                latest = source.request
                if latest and not self.dra.can_follow(latest.spec.purpose):
                    latest = None
                if latest and self._state.checkpoint.request is None and source.stored_status:
                    self._recover(source.stored_status, latest)
                requeue_after, idle_for = _NO_SPEC_INTERVAL, 0.0
                if request := latest or self._state.checkpoint.request:
                    decision = await self._pass(request)
                    requeue_after, idle_for = decision.requeue_after, decision.idle_for
                    if latest == source.request:
                        source.report(decision.status)
                self.last_pass_at = self._clock.monotonic()
                await self._wait(requeue_after, idle_for)
        finally:
            for part in (self.observer, self.sampler, self._executor, self.probes):
                part.close()
            await self._plugins.close()
            await self.dra.plugin.close()

    async def _pass(self, request: Request) -> Decision:
        observed = await self.observer.observe(request, self._state.checkpoint)
        observed = replace(
            observed,
            probe_results=self.probes.take_results(),
            lists=self._plugins.statuses(observed.allocations.kubelet),
            write_errors=self._writer.errors,
            checkpoint_warning=self._checkpoint_warning,
        )
        observed, decision = await self._decide(request.spec, observed)
        await self._publish(decision, observed)
        self._forget_errors(decision.health)
        checkpoint = decision.state.checkpoint
        if not self._store.is_saved(checkpoint) and (
            error := await asyncio.to_thread(self._store.save, checkpoint)
        ):
            decision = reconcile(request.spec, replace(observed, save_error=error), self._state)
        self._commit(decision, observed)
        return decision

    async def _decide(self, spec: NodeSpec, observed: Observed) -> tuple[Observed, Decision]:
        """Return a decision whose files are written.

        A decision may depend on how its writes turn out, and on which processes have a GPU open.
        If either has changed, the same state is reconciled again with the answer.
        """
        for _ in range(_MAX_ROUNDS):
            allocations = self._allocator.with_latest_calls(observed.allocations)
            observed = replace(observed, allocations=allocations)
            decision = self._decision = reconcile(spec, observed, self._state)
            self._withdraw(decision)

            errors = await asyncio.to_thread(self._writer.write, decision)
            if decision.scan and decision.scan != observed.scan:
                if errors == observed.write_errors:  # a scan can take seconds
                    await self._publish(decision, observed)
                processes = await asyncio.to_thread(
                    processes_on, self._host, observed.node, decision.scan
                )
                observed = replace(observed, scan=decision.scan, processes=processes)
            elif errors == observed.write_errors:
                break
            observed = replace(observed, write_errors=errors)
        return observed, decision

    def _withdraw(self, decision: Decision) -> None:
        """Stop at once whatever a decision no longer allows."""
        health = decision.health
        self._allocator.withdraw(decision.plugin)
        self.probes.void(health.void)
        self.probes.run(decision.probes, health.records)
        closed = (
            gpu.address for gpu in health.node.gpus if gpu.vendor.name in self.observer.hands_off
        )
        self.sampler.follow(
            health.node,
            health.effective,
            decision.state.checkpoint.disruption.withdrawn.union(closed),
        )
        if decision.halt:
            self._executor.halt()

    async def _publish(self, decision: Decision, observed: Observed) -> None:
        """Advertise a decision's devices to the kubelet and to the scheduler."""
        spec, health, gate = decision.spec, decision.health, self._allocator.gate
        allocations = self._allocator.with_latest_calls(observed.allocations)
        interval = parse_duration(spec.probe_interval) if spec.between_tenants else None
        searched, now = self.observer.searched, observed.now.monotonic
        gate.update(health.node, health.effective, allocations.held, searched, interval, now)
        if spec.observe_only:
            gate.keep_only(())
        elif observed.is_current and not allocations.kubelet.error:
            gate.keep_only(decision.plugin.devices.keys() | allocations.held_by_plugin)
        self._allocator.publish(decision.plugin, spec.purpose.allocation)
        await self.dra.publish(decision.dra, observed.uid, observe_only=spec.observe_only)
        if spec.observe_only:
            self._is_withdrawing = await self._plugins.withdraw(allocations.kubelet)
        else:
            self._is_withdrawing = False
            await self._plugins.publish(decision.plugin.lists, allocations.kubelet)

    def _forget_errors(self, health: Health) -> None:
        """Write off the errors of GPUs that their driver has reset, before the cursor is saved."""
        addresses = {e.address for e in health.logged_errors if e.reason == reasons.DRIVER_RESET}
        for gpu in health.node.at(addresses):
            with contextlib.suppress(HostError):  # then the counts ask for a reset of ours
                gpu.vendor.forget_errors(self._host, gpu.address)

    def _commit(self, decision: Decision, observed: Observed) -> None:
        """Take a decision's state as the agent's own, answer its claims, and start its steps."""
        health, before = decision.health, self._state.checkpoint
        self._state, self._decision = decision.state, decision
        self.dra.claims.commit(observed.dra.prepared, decision.dra)
        self._executor.start(decision.steps, health.node.gpus, decision.spec)
        self.observer.leaks.forget(health.released)
        if health.rediscover:
            self.observer.hardware.invalidate(health.rediscover)
            self.wake()
        transition_log.log_changes(health.node, before, decision.state.checkpoint)
        self.exporter.follow(decision, observed.allocations, before.remediation)

    def yield_devices(self, ids: Sequence[str]) -> None:
        awaited = self._decision.awaited if self._decision else set()
        self.probes.stop(set(ids) - awaited)  # another replica's pod needs those
        self.observer.leaks.handed_out(ids)

    async def clear_devices(self, ids: Sequence[str]) -> None:
        if decision := self._decision:
            await isolation.clear_for_tenant(self._host, decision.health.node, decision.spec, ids)

    def _recover(self, status: NodeStatus, request: Request) -> None:
        """Take a lost checkpoint from the last status, before the first pass."""
        if checkpoint := status_backup.recover(status, request, boot_id(self._host)):
            self._state = AgentState(checkpoint)
            self.dra.restore(checkpoint)

    async def _wait(self, interval: float, idle_for: float) -> None:
        """Return after an interval. Within `idle_for`, wait on while a poll shows no change."""
        until = self._clock.monotonic() + idle_for - interval
        while await self._sleep(interval) and self._clock.monotonic() < until and self._is_idle():
            if await self.observer.sees_change():
                return

    def _is_idle(self) -> bool:
        refuses_claims = self._decision is not None and self._decision.spec.observe_only
        claims = self.dra.claims.pending and not refuses_claims
        serving = self._allocator.recent() or claims or self._is_withdrawing
        return not (serving or self.probes.is_busy or self.observer.hardware.discovering)

    async def _sleep(self, duration: float) -> bool:
        """Return False as soon as the loop is woken, or the kernel logs a GPU's error."""
        end = self._clock.monotonic() + duration
        while (left := end - self._clock.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, _LOG_POLL_INTERVAL)):
                    await self._woken.wait()
            if self._woken.is_set() or self.observer.kernel_log.look_ahead():
                return False
        return True
