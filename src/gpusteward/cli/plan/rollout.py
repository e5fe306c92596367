"""Dry-runs the controller's staged rollout: who is the canary, and who follows. No I/O."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.meta import Model, find_condition
from gpusteward.api.policy import PolicySpec
from gpusteward.api.rollout import Halt
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Role, role
from gpusteward.controller.rollout.halts import ResumedHalts, is_blocking
from gpusteward.controller.rollout.node_state import RolloutNode, rollout_node
from gpusteward.controller.rollout.revisions import GATHER_PERIOD, RevisionRollout
from gpusteward.controller.rollout.selector_guard import SelectorGuard
from gpusteward.controller.rollout.settings import digest, settings_of

# direct: it needs no canary. waiting: no node can be its canary now. leaving: the selector.
Stage = Literal["", "canary", "follower", "direct", "waiting", "halted", "leaving"]

_records = msgspec.json.Decoder(GPUNodeRecord)


class Canary(Model, frozen=True, omit_defaults=False):
    node: str
    what: str
    followers: tuple[str, ...] = ()


class NodeStage(NamedTuple):
    """One node's part in the rollout."""

    stage: Stage = ""
    changes: str = ""  # the settings that are new to it, in words
    awaits: str = ""
    halted: bool = False  # some of its new settings are; with the stage `halted`, all of them
    leaves: bool = False  # it no longer matches the selector, whether that is halted or not


@dataclass
class Preview:
    nodes: dict[str, NodeStage] = field(default_factory=dict)
    canaries: list[Canary] = field(default_factory=list)  # in the order of their turns
    halts: list[Halt] = field(default_factory=list)  # that would stand, or be made at once


def preview(before: ClusterView, after: ClusterView) -> Preview:
    """Say how the change from one view to the other would spread, if each canary works."""
    records = {
        name: _records.decode(msgspec.json.encode(gpu_node))
        for name, gpu_node in after.gpu_nodes.items()
        if name in after.nodes
    }
    policy, now = after.catalog.policy or PolicySpec(), time.time()
    resumed, guard = ResumedHalts.read(after.annotations), _guard(before, after, records, now)
    result, members = Preview(halts=guard.halts()), dict[str, RolloutNode]()
    for name, record in records.items():
        node = after.nodes[name]
        if not node.is_selected_by(policy):
            stage: Stage = "halted" if guard.holds(name) else "leaving"
            result.nodes[name] = NodeStage(stage, "nodeSelector", "", guard.holds(name), True)
            node = dataclasses.replace(node, stays_selected=guard.holds(name))
        if member := _member(after, node, record):
            members[name] = member

    stored = [halt for halt in after.status.halts if halt.kind == "Revision"]

    # The budget only paces the nodes that follow, and all of them are to be named.
    unpaced = replace(policy, disruption=replace(policy.disruption, max_unavailable="100%"))

    def decided(proven: list[str], members: Mapping[str, RolloutNode]) -> RevisionRollout:
        revisions = RevisionRollout(proven, stored)
        for name, member in members.items():
            revisions.note(name, member, now)
        revisions.advance(unpaced, resumed, {halt.id for halt in stored}, now)
        return revisions

    proven = list(after.status.proven_revisions)
    revisions = decided(proven, members)
    result.halts += filter(is_blocking, revisions.halts())
    for name in members.keys() - result.nodes.keys():
        result.nodes[name] = _first_stage(name, members[name], revisions)

    # Each kind of hardware has a canary of its own, and they take turns.
    members = {name: _as_if_unharmed(member) for name, member in members.items()}
    while trials := {
        assignment.rollout.trial: trial
        for trial in revisions.trials()
        if (assignment := revisions.assignment(trial.node))
        if assignment.rollout.trial not in proven
    }:
        for trial in trials.values():
            _restage(result, trial.node, "canary")
        for key, trial in trials.items():
            proven.append(key)
            unproven, revisions = revisions, decided(proven, members)
            followers = sorted(
                name
                for name, node in result.nodes.items()
                if node.stage in ("waiting", "halted") and _moves_on(name, unproven, revisions)
            )
            for name in followers:
                _restage(result, name, "follower", f"the canary node {trial.node}")
            result.canaries.append(Canary(trial.node, trial.what, tuple(followers)))
    return result


def _as_if_unharmed(member: RolloutNode) -> RolloutNode:
    outcome = dataclasses.replace(member.outcome, harm="")
    return dataclasses.replace(member, trial="", outcome=outcome)


def _moves_on(name: str, before: RevisionRollout, after: RevisionRollout) -> bool:
    """Whether a proof gives a node new settings, or lets it disrupt, with no trial of its own."""
    old, new = before.assignment(name), after.assignment(name)
    if not (old and new) or new.rollout.trial:
        return False
    return new.revision != old.revision or (bool(old.grant_awaits) and not new.grant_awaits)


def _restage(result: Preview, name: str, stage: Stage, awaits: str = "") -> None:
    if not result.nodes[name].leaves:
        result.nodes[name] = result.nodes[name]._replace(stage=stage, awaits=awaits)


def _guard(
    before: ClusterView, after: ClusterView, records: Mapping[str, GPUNodeRecord], now: float
) -> SelectorGuard:
    """Show the selector's guard the cluster as it is, and then as it would be."""
    guard = SelectorGuard(halt for halt in after.status.halts if halt.kind == "Selector")
    for view in (before, after):
        policy = view.catalog.policy or PolicySpec()
        selector = digest(policy.node_selector, policy.node_selector_expressions)
        for name, record in records.items():
            offers = record.status is not None and record.status.offers
            in_use = policy.disruption.canary == "All" and (offers or guard.holds(name))
            selected = view.nodes[name].is_selected_by(policy)
            guard.note(name, selector, now, selected=selected, in_use=in_use)
    guard.advance(ResumedHalts.read(after.annotations), now + 2 * GATHER_PERIOD)
    return guard


def _member(view: ClusterView, node: NodeRecord, record: GPUNodeRecord) -> RolloutNode | None:
    if role(node, record, view.catalog.policy) is not Role.MANAGED:
        return None
    assigned = record.spec.rollout.drivers
    drivers = {
        build.operand: revision
        for build in record.spec.builds
        if (revision := assigned.get(build.operand) or build.revision)
    }
    ready = find_condition(node.conditions, names.GPU_READY)
    agent_ready = not (ready and ready.reason == names.NO_AGENT)
    return rollout_node(node, record, view.catalog, drivers, agent_ready=agent_ready)


def _first_stage(name: str, member: RolloutNode, revisions: RevisionRollout) -> NodeStage:
    """Return a node's stage before any canary has a result."""
    group, assignment = member.group, revisions.assignment(name)
    if not (assignment and group.current):
        return NodeStage()
    changes = group.wanted.describe(group.wanted.changes_from(group.current))
    rollout = assignment.rollout
    if settings_of(assignment.revision).id != group.current.id and not rollout.rollback:
        return NodeStage("direct", changes, halted=rollout.halted)
    if rollout.halted:
        return NodeStage("halted", changes, halted=True)
    return NodeStage("waiting" if rollout.awaits else "", changes, rollout.awaits)
