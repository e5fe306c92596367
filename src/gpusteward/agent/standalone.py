"""Runs `reconcile` on a host with no cluster, for `inspect`, `validate` and `apply`.

No kubelet hands these GPUs out, so no step waits for a grant, and nothing is stored.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from gpusteward.agent import inventory
from gpusteward.agent.checkpoint import current_record
from gpusteward.agent.executor import Executor, to_rediscover
from gpusteward.agent.health.probe_runner import ProbeRunner
from gpusteward.agent.model import NodeState
from gpusteward.agent.observe import visibility
from gpusteward.agent.observe.hardware import HardwareObservation, HardwareObserver
from gpusteward.agent.observe.processes import processes_on
from gpusteward.agent.observed import Observed, ProbeResult, ProcessScan
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.reconcile import Decision, reconcile
from gpusteward.agent.state import AgentState
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node import NodeSpec
from gpusteward.api.profile import CONTAINER, Rule, Selector
from gpusteward.clock import Clock
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.types import HostContext

# The hardware may change during a discovery, if only because NVML loads a module.
_DISCOVERY_TRIES = 3
_POLL_INTERVAL = 0.5  # a process that ends sends no event, and nor does a probe that is stuck


async def discover(context: HostContext) -> NodeState:
    """Return the host's GPUs as they are."""
    with contextlib.closing(HardwareObserver(context, DRIVERS.values(), Clock())) as observer:
        return inventory.build(await _observe(observer), {})


async def examine(context: HostContext, *, probe: bool) -> Decision:
    """Discover and make the cheap checks; with `probe`, also probe each device once.

    A device that is set up for a VM is shown as such, but never probed: it is someone else's.
    """
    observed = Observed(Clock().now(), await _discover_visible(context))
    decision = reconcile(NodeSpec(purpose=_as_set_up(observed.node)), observed, AgentState())
    if probe or decision.plan.refusal or decision.plan.steps:
        decision = reconcile(NodeSpec(), observed, AgentState())
    return await _prove(context, decision.spec, observed, AgentState()) if probe else decision


async def preview(context: HostContext, desired: DesiredConfig) -> tuple[Plan, list[str]]:
    """Return the plan, and the processes that it would wait for."""
    node = await discover(context)
    plan = reconcile(NodeSpec(purpose=desired), Observed(Clock().now(), node), AgentState()).plan
    scan = ProcessScan(plan.written, frozenset(), frozenset(plan.keeps))
    return plan, list(await asyncio.to_thread(processes_on, context.host, node, scan))


async def apply(
    context: HostContext, desired: DesiredConfig, timeout: float, report: Callable[[str], None]
) -> tuple[Decision, str]:
    """Take steps until none is left, and probe the GPUs. Also return why not, if it fell short.

    A step that has begun is finished, even once the timeout is over.
    """
    spec, state, clock, woken = NodeSpec(purpose=desired), AgentState(), Clock(), asyncio.Event()
    deadline = clock.monotonic() + timeout
    with (
        contextlib.closing(HardwareObserver(context, DRIVERS.values(), clock)) as observer,
        contextlib.closing(Executor(context, clock, woken.set)) as executor,
    ):
        while True:
            results = executor.take_results()
            observer.invalidate(to_rediscover(results))
            node = inventory.build(await _observe(observer), state.checkpoint.identities)
            observed = Observed(
                clock.now(), node, discovering=observer.discovering, step_results=results
            )
            decision = reconcile(spec, observed, state)
            if scan := decision.scan:
                processes = await asyncio.to_thread(processes_on, context.host, node, scan)
                decision = reconcile(spec, replace(observed, scan=scan, processes=processes), state)
            plan, progress = decision.plan, decision.state.progress
            if not (plan.refusal or plan.steps or node.stale):
                report("proving the GPUs")
                return await _prove(context, spec, observed, state), ""
            if failure := plan.refusal.message if plan.refusal else progress.failure:
                return decision, failure
            doing = progress.wait.message if progress.wait else "waiting for the GPUs to settle"
            if clock.monotonic() > deadline:
                return decision, f"not done within {timeout:g}s: {doing}"
            report(doing)
            state = decision.state
            woken.clear()
            executor.start(decision.steps, node.gpus, spec)
            await (woken.wait() if decision.steps else asyncio.sleep(_POLL_INTERVAL))


async def _prove(
    context: HostContext, spec: NodeSpec, observed: Observed, state: AgentState
) -> Decision:
    """Probe each device that has no verdict, and return the decision that knows the results."""
    finished, results = asyncio.Event(), list[ProbeResult]()
    with contextlib.closing(ProbeRunner(context.host, Clock(), finished.set)) as runner:
        while True:
            results += runner.take_results()
            decision = reconcile(spec, replace(observed, probe_results=results), state)
            records = decision.health.records
            probes = [
                probe for probe in decision.probes if not current_record(probe.target, records)
            ]
            if not probes:
                return decision
            finished.clear()
            runner.run(probes, records)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await finished.wait()


async def _discover_visible(context: HostContext) -> NodeState:
    """Like `discover`, but in a container too, and with no sysfs or privileges."""
    unlisted, warnings = await visibility.enumerate_without_sysfs(context)
    observer = HardwareObserver(context, DRIVERS.values(), Clock(), unlisted=unlisted)
    with contextlib.closing(observer):
        observation = await _observe(observer)
    node = inventory.build(await visibility.as_visible(context, observation), {})
    return replace(node, warnings=(*warnings, *node.warnings))


async def _observe(observer: HardwareObserver) -> HardwareObservation:
    """Return an observation whose discoveries are up to date, if the hardware holds still."""
    for _ in range(_DISCOVERY_TRIES):
        await observer.observe(math.inf)
        await observer.discoveries_done()
        observation = await observer.observe(math.inf)
        if not any(seen.polled.outdates(seen.discovered_at) for seen in observation.vendors):
            break
    return observation


def _as_set_up(node: NodeState) -> DesiredConfig:
    """Return the config under which the GPUs that are set up for VMs stay so."""
    for_vms = (gpu for gpu in node.gpus if gpu.driver_mode != CONTAINER and gpu.devices)
    rules = (Rule(Selector(address=(g.address,)), g.driver_mode, vgpu=g.vgpus) for g in for_vms)
    return DesiredConfig(rules=tuple(rules))
