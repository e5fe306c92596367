"""The whole agent on simulated hardware, with a stand-in kubelet and no API server."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpusteward.agent import loop
from gpusteward.agent.checkpoint import Request
from gpusteward.agent.options import parse
from gpusteward.api.conditions import find_condition
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Disruption
from gpusteward.controller.disruption import grant as decide_grant
from gpusteward.controller.disruption import holds_slot
from gpusteward.host.pci import DEVICES
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.claims import ClaimManager
from gpusteward_lab.light.devices import DeviceManager
from tests.claims import FakeApiServer
from tests.support import until
from tests.virtual_time import LoopClock

DRIVERS = {"nvidia-driver": "compute", "nvidia-vgpu-manager": "vgpu"}
_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where fsync costs nothing


class Bench:
    """The agent between a simulated machine, a stand-in kubelet and the controller's grants."""

    def __init__(self, folder, hardware, faults, spec):
        self.clock, self._controller_clock = LoopClock(), LoopClock()
        self.machine = Machine(
            f"n={hardware}", faults=faults, clock=asyncio.get_running_loop().time
        )
        self.request = Request("uid", 1, spec)
        flags = ("state-dir", "cdi-dir", "plugin-dir", "pod-resources-dir", "registry-dir")
        self.options = parse(["--node=n", *(f"--{flag}={folder / flag}" for flag in flags)])
        self.api = FakeApiServer()
        self.claims = ClaimManager(self.options.registry_dir, lambda: asyncio.sleep(0))
        self.kubelet = DeviceManager(
            self.options.plugin_dir, self.options.pod_resources_dir, self.claims.resources
        )
        self.status = None
        self.stored_status = None  # the API server's, which outlasts the agent
        self.passes = 0
        self.states = set()
        self.signals = []  # every GPUReady that has been reported
        self.granting = True  # whether the budget has a slot for this node
        self.kills_drivers = True  # whether a driver pod that is stopped leaves a mess
        self.disruptions = []
        self.next_build = None  # what a driver is given once it has been stopped
        self.driver_starts = 0
        self.deaths = set()  # the writes that have ended an agent
        self.agent = self._task = None
        self._reported = asyncio.Event()

    def start(self):
        self.status = None
        self.agent = loop.Agent(self.options, SimulatedHost(self.machine), self.api, self.clock)
        self._task = asyncio.create_task(self._run(self.agent))

    async def _run(self, agent):
        background = asyncio.create_task(agent.dra.run())
        try:
            await agent.run(self)
        finally:
            background.cancel()

    async def stop(self):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def restart(self):
        await self.stop()
        self.start()
        return await self.settled()

    async def reboot(self):
        await self.stop()
        self.machine.reboot()
        for name in DRIVERS.keys() & set(self.request.spec.deployed):
            self.start_driver(name)
        self.start()

    def an_hour_passes(self):
        """Put the agent's clock forward, with no pass in between."""
        self.clock.ahead += 3600

    def lose_every_record(self):
        """Remove both state files, and the status that the API server has."""
        for path in self.options.state_dir.glob("state*.json"):
            path.unlink()
        self.stored_status = None

    def die_at_each_write(self):
        """End the agent as each write first lands, and start another at the next wait."""
        event_loop, record = asyncio.get_running_loop(), self.machine.record

        def fatal(path, data):
            record(path, data)
            if (path, data) not in self.deaths:
                self.deaths.add((path, data))
                event_loop.call_soon_threadsafe(self._task.cancel)

        self.machine.record = fatal

    def ask(self, **spec):
        self._request(NodeSpec(**spec))

    def amend(self, **changes):
        self._request(replace(self.request.spec, **changes))

    async def switch(self, mode=None, **purpose):
        self.amend(purpose=DesiredConfig(mode, **purpose))
        return await self.settled()

    def offered(self):
        """Return the healthy count of each resource that has any device listed."""
        return {name: counts[1] for name, counts in self.kubelet.counts().items() if counts[0]}

    def bindings(self):
        host = SimulatedHost(self.machine)
        return [host.link_name(f"{DEVICES}/{gpu.address}/driver") for gpu in self.machine.gpus]

    def _request(self, spec):
        self.request = Request(self.request.uid, self.request.generation + 1, spec)
        if self.agent:
            self.agent.wake()

    async def until(self, condition):
        """Wait for a status that answers the request, and for `condition`."""

        def holds():
            if self._task.cancelled() and self.deaths:
                self.start()
            elif self._task.done():
                self._task.result()
            current = self.status and self.status.observed_generation == self.request.generation
            return current and condition()

        try:
            await until(holds, also_at=self._reported)
        except TimeoutError:
            status = self.status
            outline = status and (self.condition("Settled"), status.steps, status.ask, status.gpus)
            pytest.fail(f"the agent's status stays {outline}", pytrace=False)
        return self.status

    async def settled(self, summary=None):
        return await self.until(
            lambda: self.status.state != "pending" and summary in (None, self.status.summary)
        )

    async def waits(self, reason):
        """Wait until the agent rests at this reason, and return its message."""
        for _ in range(2):
            await self.until(lambda: self.condition("Settled").reason == reason)
            message = self.condition("Settled").message
            await self.more_passes()
        return message

    async def more_passes(self, count=5):
        """Have the agent make some passes, with hardly any time between them."""
        for _ in range(count):
            await asyncio.sleep(0.02)
            self.agent.wake()
            await self.until(lambda before=self.passes: self.passes > before)

    def condition(self, type):
        return find_condition(self.status.conditions, type)

    def events(self, reason):
        return [event for event in self.status.news if event.reason == reason]

    def verdicts(self):
        return [gpu.verdict and gpu.verdict.reason for gpu in self.status.gpus]

    async def finds(self, *reasons):
        """Wait for each GPU's verdict to have this reason, and for the kubelet to know."""
        await self.until(
            lambda: (
                self.verdicts() == list(reasons)
                and all(resource.confirmed for resource in self.status.resources)
            )
        )
        return self.status

    def report(self, status):
        self._reported.set()
        self.status = self.stored_status = status
        self.passes += 1
        self.states.add(status.state)
        ready = find_condition(status.conditions, "GPUReady")
        if ready not in self.signals[-1:]:
            self.signals.append(ready)
        if self.request:
            self._answer(status)

    def _answer(self, status):
        """Do what the controller would: answer the request, and start and stop driver pods."""
        spec, grant = self.request.spec, self._grant(status.ask)
        if status.ask and status.ask.id not in self.disruptions:
            self.disruptions.append(status.ask.id)
        deployed = spec.deployed if status.operands is None else status.operands
        for _ in DRIVERS.keys() & set(spec.deployed) - set(deployed):
            self.machine.stop_driver(killed=self.kills_drivers)
        builds = spec.builds
        if self.next_build and self.next_build.operand not in deployed:
            builds = (self.next_build,)
        for name in DRIVERS.keys() & set(deployed) - set(spec.deployed):
            self.start_driver(name, builds)
        if (grant, deployed, builds) != (spec.grant, spec.deployed, spec.builds):
            self.amend(grant=grant, deployed=deployed, builds=builds)

    def _grant(self, request):
        """Return the controller's own decision, for a node on which it has no pod to evict."""
        current = self.request.spec.grant
        revoking = holds_slot(current) and not self.granting
        return decide_grant(
            request,
            current,
            None if revoking else Disruption(),
            has_slot=self.granting,
            pods=(),
            now=self._controller_clock.now(),
        ).grant

    def start_driver(self, name="nvidia-driver", builds=None):
        builds = self.request.spec.builds if builds is None else builds
        options = [{"version": b.version, "digest": b.digest} for b in builds if b.operand == name]
        self.driver_starts += 1
        self.machine.start_driver(DRIVERS[name], **(options[0] if options else {}))


@contextlib.asynccontextmanager
async def running_bench(hardware, faults=(), prepare=None, **spec):
    # Not tmp_path, which can be too long for a socket.
    # A thread of an agent that has been stopped may still be writing to it.
    with tempfile.TemporaryDirectory(dir=_MEMORY, ignore_cleanup_errors=True) as folder:
        bench = Bench(Path(folder), hardware, faults, NodeSpec(**spec))
        if bench.machine.spec.driver_container and "operands" not in spec:
            bench.machine.start_driver("compute")  # as somebody else's driver container
        async with bench.kubelet:
            if prepare:
                await prepare(bench)
            bench.start()
            try:
                yield bench
            finally:
                await bench.stop()
