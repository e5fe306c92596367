"""The agent's own observing, changing and proving, for a host with no cluster."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpusteward.agent.checkpoint import Checkpoint, Course, Identity
from gpusteward.agent.devices.allocatable import make_offers
from gpusteward.agent.disruption import Changer, Circumstances
from gpusteward.agent.health.probes import Probe, Situation, plan, proof_of
from gpusteward.agent.health.verdicts import Verifier
from gpusteward.agent.inventory import assemble, remember
from gpusteward.agent.model import NodeState
from gpusteward.agent.observe import visibility
from gpusteward.agent.observe.hardware import HardwareObservation, HardwareObserver
from gpusteward.agent.observe.processes import processes_on
from gpusteward.agent.plan.assign import Assignment, Tenancy, assign
from gpusteward.agent.status.gpus import Facts
from gpusteward.api.change import DesiredConfig
from gpusteward.api.node import NodeSpec
from gpusteward.api.profile import CONTAINER, Rule, Selector
from gpusteward.vendors.drivers import DRIVERS
from gpusteward.vendors.types import HostContext

# The hardware may change during a survey, if only because NVML loads a module.
_TRIES = 3
_POLL = 0.5  # a process that ends sends no event


async def examine(context: HostContext, *, probe: bool) -> Facts:
    """Discover and make the cheap checks; with `probe`, also probe each device once.

    A device that is set up for a VM is shown as such, but never probed: it is someone else's.
    """
    found = await _discover_visible(context)
    now = assign(found, NodeSpec(purpose=_as_set_up(found)), Course())
    if probe or now.plan.refusal or now.plan.steps:
        now = assign(found, NodeSpec(), Course())
    return await prove(context, now.picture, probe=probe)


async def prove(context: HostContext, picture: NodeState, *, probe: bool = True) -> Facts:
    finished = asyncio.Event()
    with contextlib.closing(Verifier(context.host, Checkpoint(), finished.set)) as verifier:
        verifier.review(picture)
        steps = plan(Situation(picture, verifier.proofs), (), math.inf) if probe else []
        probes = [step for step in steps if isinstance(step, Probe)]
        while probes := [each for each in probes if not proof_of(each.subject, verifier.proofs)]:
            finished.clear()
            verifier.run(probes)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):  # a stuck probe gives up its turn without a word
                    await finished.wait()
    return Facts(picture, verifier.proofs, make_offers(picture, verifier.proofs, {}, Course()))


async def discover(context: HostContext) -> NodeState:
    with contextlib.closing(
        HardwareObserver(context, DRIVERS.values(), wake=lambda: None)
    ) as observer:
        return await _survey(observer, {})


async def preview(context: HostContext, desired: DesiredConfig) -> tuple[Assignment, list[str]]:
    """Return the plan, and the processes that it would wait for."""
    now = assign(await discover(context), NodeSpec(purpose=desired), Course())
    cards = [card for card in now.found.cards if card.address in now.plan.written]
    return now, list(await asyncio.to_thread(processes_on, context.host, cards, (), now.plan.keeps))


async def change(
    context: HostContext, desired: DesiredConfig, patience: float, tell: Callable[[str], None]
) -> tuple[NodeState, str]:
    """Take steps until none is left. Return the last picture, and why not if it fell short.

    No kubelet hands these GPUs out, so no grant is needed. A step that has begun is finished,
    even once `patience` has run out.
    """
    spec, woken, deadline = NodeSpec(purpose=desired), asyncio.Event(), time.monotonic() + patience
    identities: Mapping[str, Identity] = {}
    with (
        contextlib.closing(
            HardwareObserver(context, DRIVERS.values(), wake=lambda: None)
        ) as observer,
        contextlib.closing(Changer(context, Course(), woken.set)) as changer,
    ):
        while True:
            changer.begin_pass(observer)
            now = changer.assign(await _survey(observer, identities), spec, Tenancy())
            identities = remember(now.picture)
            if now.plan.refusal:
                return now.picture, now.plan.refusal.message
            if not (now.plan.steps or now.found.stale):
                return now.picture, ""
            changer.withhold(now, spec, {}, {})
            await changer.advance(now, spec, Circumstances(surveying=observer.surveying))
            if changer.failure:
                return now.picture, changer.failure
            doing = changer.wait.message if changer.wait else "waiting for the GPUs to settle"
            if time.monotonic() > deadline:
                return now.picture, f"not done within {patience:g}s: {doing}"
            tell(doing)
            woken.clear()
            changer.act(now)
            await (woken.wait() if changer.wants_to_act else asyncio.sleep(_POLL))


async def _survey(observer: HardwareObserver, identities: Mapping[str, Identity]) -> NodeState:
    return assemble(await _observe(observer), identities)


async def _discover_visible(context: HostContext) -> NodeState:
    """Like `discover`, but in a container too, and with no sysfs or privileges."""
    unlisted, warnings = await visibility.enumerate_without_sysfs(context)
    with contextlib.closing(
        HardwareObserver(context, DRIVERS.values(), lambda: None, unlisted)
    ) as observer:
        observation = await _observe(observer)
    picture = assemble(await visibility.as_visible(context, observation), {})
    return replace(picture, warnings=(*warnings, *picture.warnings))


async def _observe(observer: HardwareObserver) -> HardwareObservation:
    for _ in range(_TRIES):
        await observer.observe(math.inf)
        await observer.surveys_done()
        observation = await observer.observe(math.inf)
        if not any(each.now.outdates(each.surveyed) for each in observation.sightings):
            break
    return observation


def _as_set_up(found: NodeState) -> DesiredConfig:
    return DesiredConfig(
        rules=tuple(
            Rule(Selector(address=(card.address,)), card.gpu.driver_mode, vgpu=card.vgpus)
            for card in found.cards
            if card.gpu.driver_mode != CONTAINER and card.gpu.devices
        )
    )
