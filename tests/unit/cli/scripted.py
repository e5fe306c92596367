"""The controller's scripted fleet, as a command sees it."""

import msgspec
from msgspec import structs

from gpusteward.agent.status.progress import awaiting_rollout
from gpusteward.api.conditions import SETTLED, condition
from gpusteward.api.labels import (
    APPLIED_MODE_LABEL,
    APPLIED_PROFILE_LABEL,
    PRESENT_LABEL,
    STATE_LABEL,
)
from gpusteward.api.meta import Metadata
from gpusteward.api.node import GPUNode, NodeStatus
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog
from tests.unit.cli.test_decisions import GPU, READY


def view_of(fleet):
    nodes, gpu_nodes = {}, {}
    for name, node in fleet.nodes.items():
        labels = {PRESENT_LABEL: "true", **node.labels}
        if stored := node.stored:
            status = _status(stored, node.repairs)
            metadata = Metadata(name, generation=stored.metadata.generation)
            gpu_nodes[name] = GPUNode(metadata, stored.spec, status)
            labels |= {STATE_LABEL: status.state, APPLIED_MODE_LABEL: "container"}
            labels[APPLIED_PROFILE_LABEL] = stored.spec.purpose.profile
        pairs = tuple(map("=".join, labels.items()))
        nodes[name] = NodeRecord(name, labels=labels, pairs=pairs, conditions=(READY,))
    policy = fleet.policy
    catalog = Catalog(policy.spec, dict(fleet.profiles))
    annotations = policy.metadata.annotations
    return ClusterView(
        nodes, gpu_nodes, catalog, policy_status=policy.status, policy_annotations=annotations
    )


def _status(stored, repairs):
    report = stored.status
    done = report.state == "success" and awaiting_rollout(stored.spec)
    state, reason, message = done or (report.state, "Offered", "as the agent says")
    gpu = structs.replace(GPU, repairs=report.gpus[0].repairs if repairs else None)
    return NodeStatus(
        observed_generation=report.observed_generation,
        state=state,
        gpus=(gpu,),
        claimable=report.claimable,
        offering=report.offering,
        ask=report.ask,
        labels={},
        conditions=(condition(SETTLED, state == "success", reason, message),),
    )


def edited(policy, **spec):
    return msgspec.convert(msgspec.to_builtins(policy) | spec, type(policy))
