"""Dry-runs the controller's staged rollout, to find the canaries and their followers. No I/O."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from gpusteward.api.conditions import AGENT_NOT_READY, GPU_READY, find_condition
from gpusteward.api.meta import Model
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

# direct: the node needs no canary. waiting: no node can be its canary now. leaving: the policy's
# nodeSelector no longer matches it.
Stage = Literal["", "canary", "follower", "direct", "waiting", "halted", "leaving"]

_decode_record = msgspec.json.Decoder(GPUNodeRecord).decode


class Canary(Model, frozen=True, omit_defaults=False):
    """A node that would try a change first, and the nodes that would wait for it."""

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
class RolloutPreview:
    """How a change would spread over the cluster."""

    nodes: dict[str, NodeStage] = field(default_factory=dict)
    canaries: list[Canary] = field(default_factory=list)  # in the order of their turns
    halts: list[Halt] = field(default_factory=list)  # that would stand, or be made at once


def preview_rollout(before: ClusterView, after: ClusterView, now: float) -> RolloutPreview:
    """Say how the change from one view to the other would spread, if each canary works."""
    records = {
        name: _decode_record(msgspec.json.encode(gpu_node))
        for name, gpu_node in after.gpu_nodes.items()
        if name in after.nodes
    }
    policy = after.catalog.policy or PolicySpec()
    resumed, guard = (
        ResumedHalts.read(after.policy_annotations),
        _selector_guard(before, after, records, now),
    )
    result, members = RolloutPreview(halts=guard.halts()), dict[str, RolloutNode]()
    for name, record in records.items():
        node = after.nodes[name]
        if not node.is_selected_by(policy):
            stage: Stage = "halted" if guard.holds(name) else "leaving"
            result.nodes[name] = NodeStage(stage, "nodeSelector", "", guard.holds(name), True)
            node = dataclasses.replace(node, stays_selected=guard.holds(name))
        if member := _member(after, node, record, now):
            members[name] = member

    stored = [halt for halt in after.policy_status.halts if halt.kind == "Revision"]

    # The budget only paces the nodes that follow, and all of them are to be named.
    unpaced = replace(policy, disruption=replace(policy.disruption, max_unavailable="100%"))

    def decide(proven: list[str], members: Mapping[str, RolloutNode]) -> RevisionRollout:
        revisions = RevisionRollout(proven, stored)
        for name, member in members.items():
            revisions.set_node(name, member, now)
        revisions.advance(unpaced, resumed, {halt.id for halt in stored}, now)
        return revisions

    proven = list(after.policy_status.proven_revisions)
    revisions = decide(proven, members)
    result.halts += filter(is_blocking, revisions.halts())
    for name in members.keys() - result.nodes.keys():
        result.nodes[name] = _initial_stage(name, members[name], revisions)

    # Each kind of hardware has a canary of its own, and they take turns.
    members = {name: _as_if_healthy(member) for name, member in members.items()}
    while trials := {
        assignment.rollout.trial: trial
        for trial in revisions.trials()
        if (assignment := revisions.assignment(trial.node))
        if assignment.rollout.trial not in proven
    }:
        for trial in trials.values():
            _set_stage(result, trial.node, "canary")
        for key, trial in trials.items():
            proven.append(key)
            unproven, revisions = revisions, decide(proven, members)
            followers = sorted(
                name
                for name, node in result.nodes.items()
                if node.stage in ("waiting", "halted") and _is_unblocked(name, unproven, revisions)
            )
            for name in followers:
                _set_stage(result, name, "follower", f"the canary node {trial.node}")
            result.canaries.append(Canary(trial.node, trial.what, tuple(followers)))
    return result


def _as_if_healthy(member: RolloutNode) -> RolloutNode:
    """Forget a node's trial and any harm from it, since the preview assumes that canaries work."""
    outcome = dataclasses.replace(member.outcome, harm="")
    return dataclasses.replace(member, trial="", outcome=outcome)


def _is_unblocked(name: str, before: RevisionRollout, after: RevisionRollout) -> bool:
    """Whether a canary's success gives a node new settings, or lets it disrupt, with no trial."""
    old, new = before.assignment(name), after.assignment(name)
    if not (old and new) or new.rollout.trial:
        return False
    return new.revision != old.revision or (bool(old.grant_awaits) and not new.grant_awaits)


def _set_stage(result: RolloutPreview, name: str, stage: Stage, awaits: str = "") -> None:
    if not result.nodes[name].leaves:
        result.nodes[name] = result.nodes[name]._replace(stage=stage, awaits=awaits)


def _selector_guard(
    before: ClusterView, after: ClusterView, records: Mapping[str, GPUNodeRecord], now: float
) -> SelectorGuard:
    """Return the nodeSelector's guard once it has seen the cluster before and after the change."""
    guard = SelectorGuard(halt for halt in after.policy_status.halts if halt.kind == "Selector")
    for view in (before, after):
        policy = view.catalog.policy or PolicySpec()
        selector = digest(policy.node_selector, policy.node_selector_expressions)
        for name, record in records.items():
            offers = record.status is not None and record.status.offers
            in_use = policy.disruption.canary == "All" and (offers or guard.holds(name))
            selected = view.nodes[name].is_selected_by(policy)
            guard.set_node(name, selector, now, selected=selected, in_use=in_use)
    guard.advance(ResumedHalts.read(after.policy_annotations), now + 2 * GATHER_PERIOD)
    return guard


def _member(
    view: ClusterView, node: NodeRecord, record: GPUNodeRecord, now: float
) -> RolloutNode | None:
    """Return a node as the controller's rollout sees it. None if the node is not managed."""
    if role(node, record, view.catalog.policy) is not Role.MANAGED:
        return None
    assigned = record.spec.rollout.drivers
    drivers = {
        build.operand: revision
        for build in record.spec.builds
        if (revision := assigned.get(build.operand) or build.revision)
    }
    ready = find_condition(node.conditions, GPU_READY)
    agent_ready = not (ready and ready.reason == AGENT_NOT_READY)
    return rollout_node(node, record, view.catalog, drivers, now, agent_ready=agent_ready)


def _initial_stage(name: str, member: RolloutNode, revisions: RevisionRollout) -> NodeStage:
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
