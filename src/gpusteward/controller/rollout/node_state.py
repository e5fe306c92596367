"""Derives from a Node and its GPUNode what the rollout of revisions must know. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import (
    AWAITING_ROLLOUT,
    GPU_DEGRADED,
    GPU_READY,
    HELD,
    ROLLED_BACK,
    ROLLOUT_HALTED,
    SETTLED,
    find_condition,
)
from gpusteward.api.labels import CANARY_LABEL
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import NodeSpec
from gpusteward.api.rollout import LastGood
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, requested_spec
from gpusteward.controller.operands.operating_systems import system_of
from gpusteward.controller.rollout.settings import (
    Settings,
    labels_digest,
    revision_of,
    settings_of,
)

# The agent is `pending` for these, although its hardware is as its present spec asks.
_DONE_BUT_PENDING = (AWAITING_ROLLOUT, ROLLOUT_HALTED, HELD)


@dataclass(frozen=True, slots=True)
class NodeGroup:
    """All that decides which revision a node gets. Equal nodes are decided for together."""

    hardware: str
    wanted: Settings
    current: Settings | None = None  # None: it has no GPUNode yet
    last_good: Settings | None = None  # until `current` has shown that it works
    at_stake: bool = False  # it has capacity or pods to lose
    requests_disruption: bool = False  # for a planned change that has not begun
    granted: bool = False  # it holds a slot in the budget
    eligible: bool = True  # it is not paused, and its agent is there
    idle: bool = True  # no pod holds its GPUs
    labelled: bool = False  # as a canary

    @property
    def is_settled(self) -> bool:
        return self.wanted == self.current and not (self.last_good or self.requests_disruption)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result, so far, of the revision that the node has."""

    done: bool = False  # it has been applied, for better or worse
    inconclusive: bool = False  # it is refused, or the node would offer nothing anyway
    refusal: str = ""
    offers: bool = False
    unchecked: bool = False  # the checks are new, and no GPU has been free for them
    harm: str = ""  # why it may be harmful
    as_asked: bool = False  # nothing has failed, and that harm is what the request says
    flawless: bool = False  # no GPU fails, unless its hardware reports a fault
    waiting: bool = False  # for a slot or for pods, with nothing changed yet
    blocked: bool = False  # and that may take long
    timed_out: bool = False  # it has released its slot for that
    begun: bool = False  # its GPUs have been drained
    starting: bool = False  # it offers nothing yet, as after a boot

    @property
    def works(self) -> bool:
        return self.done and self.offers and not (self.harm or self.unchecked or self.inconclusive)


@dataclass(frozen=True, slots=True)
class RolloutNode:
    """One node's state in the rollout of revisions."""

    group: NodeGroup
    outcome: Outcome = Outcome()
    trial: str = ""  # as in its GPUNode
    pods: int = 0
    healthy: bool = True
    paused: bool = False
    drivers: tuple[str, ...] = ()  # the driver operands that it runs, or is about to
    # What it would return to, if it were given another revision now.
    fallback: LastGood = field(default_factory=LastGood)

    def as_if_offering(self) -> "RolloutNode":
        """Return a copy that has capacity to lose, for a node that is starting up."""
        at_stake = not self.fallback.revision.observe_only
        fallback = structs.replace(self.fallback, offered=True)
        return replace(self, group=replace(self.group, at_stake=at_stake), fallback=fallback)


def rollout_node(
    node: NodeRecord,
    gpu_node: GPUNodeRecord | None,
    catalog: Catalog,
    drivers: Mapping[str, str],
    now: float,
    *,
    agent_ready: bool,
) -> RolloutNode | None:
    """Return a node's state; None without a policy. `drivers` has its drivers' revisions."""
    requested = requested_spec(node, gpu_node, catalog)
    if catalog.policy is None or requested is None:
        return None
    stored = gpu_node.spec if gpu_node else NodeSpec()
    report = (gpu_node and gpu_node.status) or AgentReport()
    enabled = {use.name for use in requested.operands if use.role == "Driver" and not use.retired}
    # Settings that cannot be rendered have no revision, and leave a driver as it is.
    newest = {name: catalog.drivers.get(name) or drivers.get(name) or "-" for name in enabled}
    labels = stored.rollout.labels if requested.refusal else labels_digest(node.labels)
    wanted = settings_of(revision_of(requested, newest, labels))
    if gpu_node is None:
        return RolloutNode(NodeGroup("", wanted), paused=requested.paused)

    running = {
        use.name: drivers.get(use.name) or newest.get(use.name) or "-"
        for use in stored.operands
        if use.role == "Driver" and not use.retired
    }
    current = settings_of(revision_of(stored, running, stored.rollout.labels))
    live = agent_ready and report.boot_id == node.boot_id
    answered = live and gpu_node.is_answered(node)
    outcome = _outcome(stored, report, running, now, answered=answered)
    last_good = None if outcome.works else stored.rollout.last_good
    offering, request, grant = report.offering, report.ask, stored.grant
    in_use = outcome.offers or offering.pods or request or (last_good and last_good.offered)
    changes = any(step.disruptive and step.action != "Drain" for step in report.steps)
    degraded = find_condition(report.conditions, GPU_DEGRADED)
    group = NodeGroup(
        hardware=" ".join((offering.hardware, *(system_of(node) if drivers else ()))),
        wanted=wanted,
        current=current,
        last_good=settings_of(last_good.revision) if last_good else None,
        at_stake=bool(in_use) and not stored.observe_only,
        requests_disruption=bool(request and changes and not (request.repair or request.begun)),
        granted=bool(grant and grant.stage != "Queued"),
        eligible=live and not requested.paused,
        idle=not offering.pods,
        labelled=node.labels.get(CANARY_LABEL) == "true",
    )
    return RolloutNode(
        group,
        outcome,
        trial=stored.rollout.trial,
        pods=offering.pods,
        healthy=outcome.offers and not (degraded and degraded.holds) and request is None,
        paused=requested.paused,
        drivers=tuple(drivers),
        fallback=last_good or LastGood(current.revision, offering.gpus, outcome.offers),
    )


def _outcome(
    spec: NodeSpec, report: AgentReport, drivers: Mapping[str, str], now: float, *, answered: bool
) -> Outcome:
    offering, request = report.offering, report.ask
    grant, last_good = spec.grant, spec.rollout.last_good
    settled = find_condition(report.conditions, SETTLED)
    ready = find_condition(report.conditions, GPU_READY)
    reason, message = (settled.reason, settled.message) if settled else ("", "")
    runs_its_drivers = all(
        build.revision == drivers.get(build.operand) and not build.successor
        for build in spec.builds
        if build.operand in spec.deployed and build.operand in drivers
    )
    finished = report.state in ("success", "failed") or reason in _DONE_BUT_PENDING
    done = answered and finished and (runs_its_drivers or offering.refused)
    offers = report.offers or (reason == HELD and bool(offering.gpus))  # under its old name
    offered_before = last_good is None or last_good.offered
    drained = ready is not None and ready.reason == "Drained"
    no_evidence = reason == "AnotherPlugin" or (not offers and (drained or not offered_before))
    inconclusive = done and (offering.refused or no_evidence)

    harm = next((build.pull_error for build in spec.builds if build.pull_error), "")
    as_asked = False
    if done and not inconclusive:
        harm, as_asked = _loss(spec, report, drivers, last_good) if last_good else ("", False)
        if not offers:
            as_asked = report.state != "failed" or reason == ROLLED_BACK
            harm = "it leaves the node with no device to offer" if as_asked else message or "?"
    waiting = bool(request and not request.begun)
    queued = bool(grant and grant.stage == "Queued")
    return Outcome(
        done=done,
        inconclusive=inconclusive,
        refusal=message if done and offering.refused else "",
        offers=offers,
        unchecked=bool(
            offering.unchecked and last_good and last_good.revision.checks != spec.checks
        ),
        harm=harm,
        as_asked=as_asked,
        flawless=not (offering.failing or (offering.unchecked and spec.checks)),
        waiting=waiting,
        blocked=waiting and bool(grant and grant.blocked_by),
        starting=report.state == "pending" and not (finished or offers or request),
        timed_out=bool(queued and grant and grant.since > timestamp_at(now)),
        begun=bool(request and request.begun) or bool(grant and grant.stage == "Cleared"),
    )


def _loss(
    spec: NodeSpec, report: AgentReport, drivers: Mapping[str, str], last_good: LastGood
) -> tuple[str, bool]:
    """Say how GPUs that were offered have been lost, and whether the request asks for that."""
    offering, before = report.offering, last_good.revision
    if why := next((why for gpu, why in offering.failing.items() if gpu in last_good.gpus), ""):
        return why, False
    offered = [gpu for gpu in report.gpus if gpu.address in last_good.gpus and gpu.mode]
    lost = [gpu for gpu in offered if gpu.address not in offering.gpus]
    for gpu in lost:
        title, repairs = f"{gpu.vendor} GPU {gpu.index} ({gpu.address})", gpu.repairs
        faulty = repairs is not None and not repairs.recovered
        if repairs and faulty and not repairs.drained and before.drivers != drivers:
            return f"{title} has {repairs.reason}", False  # a driver can cause any fault
        others = (other for other in report.gpus if other.vendor == gpu.vendor)
        emptied = not any(other.address in offering.gpus for other in others)
        if emptied and not faulty and before.purpose != spec.purpose:
            return f"it leaves the node with no {gpu.vendor} device to offer", True
    return "", False
