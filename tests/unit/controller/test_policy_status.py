"""Which nodes count for the policy's conditions, and for the pace of the agents' update."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import condition
from gpusteward.api.labels import PRESENT_LABEL, PRESENT_UNKNOWN, STATE_LABEL
from gpusteward.api.meta import AnnotatedMetadata, timestamp_at
from gpusteward.api.policy import PolicySpec
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, node_record
from gpusteward.controller.node_spec import Catalog, Role, requested_spec, role
from gpusteward.controller.operands.render import with_unavailable_nodes
from gpusteward.controller.policy_status import FIRST_REPORT_TIMEOUT, FleetCounts
from gpusteward.controller.rollout.coordinator import RolloutSummary

NOW = 2_000_000_000
CATALOG = Catalog(PolicySpec())
READY = condition("Ready", True, "Valid", "")
VALID = condition("OperandsValid", True, "Valid", "")


def add(fleet, name, state):
    node = NodeRecord(name, labels={STATE_LABEL: state, PRESENT_LABEL: "true"})
    gpu_node = GPUNodeRecord(status=msgspec.convert({"state": state, "gpus": [{}]}, AgentReport))
    fleet.update(
        name, node, replace(gpu_node, spec=requested_spec(node, gpu_node, CATALOG)), CATALOG, NOW
    )


def conditions(fleet, rollouts=""):
    policy = GPUPolicy(AnnotatedMetadata("default"))
    status = fleet.policy_status(policy, READY, VALID, rollouts, RolloutSummary(), NOW)
    return {shown.type: shown for shown in status.conditions}


def test_a_failed_node_or_a_rollout_unsettles_the_policy_and_leaves_it_ready():
    fleet = FleetCounts()
    add(fleet, "a", "success")
    assert conditions(fleet)["Settled"].holds
    rolling = conditions(fleet, "nvidia-driver: 1 of 2")
    add(fleet, "b", "failed")
    for shown, reason in ((rolling, "DriverRollout"), (conditions(fleet), "NodesFailed")):
        assert shown["Ready"].holds
        assert (shown["Settled"].holds, shown["Settled"].reason) == (False, reason)


def add_agentless(fleet, name, waited=0, present=PRESENT_UNKNOWN, ready="True"):
    node = NodeRecord(name, ready=ready, labels={PRESENT_LABEL: present} if present else {})
    created = {"metadata": {"creationTimestamp": timestamp_at(NOW - waited)}}
    fleet.update(
        name, node, msgspec.convert(created, GPUNodeRecord), CATALOG, NOW, agent_ready=False
    )


LONG = FIRST_REPORT_TIMEOUT + 5
# The node; whether the policy is settled beside it; whether the agents' update allows for it.
AGENTLESS = {
    "a new node is awaited": ({}, False, 0),
    "so is one whose network is not up yet": ({"ready": "False"}, False, 1),
    "one that never reports is passed over": ({"waited": LONG}, True, 1),
    "a dead one is passed over at once": ({"ready": "Unknown"}, True, 1),
    "a full one has no pod to allow for": ({"waited": LONG, "present": ""}, True, 0),
    "a dead GPU node is missed": ({"ready": "Unknown", "present": "true"}, False, 1),
    "a bad agent on a GPU node stops the update": ({"waited": LONG, "present": "true"}, False, 0),
}


@pytest.mark.parametrize(("node", "settled", "allowed_for"), AGENTLESS.values(), ids=AGENTLESS)
def test_a_node_without_an_agent(node, settled, allowed_for):
    fleet = FleetCounts()
    add(fleet, "works", "success")
    add_agentless(fleet, "odd-one", **node)
    shown = conditions(fleet)["Settled"]
    assert (shown.holds, fleet.nodes_without_agent) == (settled, allowed_for)
    assert "odd-one" in shown.message
    add(fleet, "odd-one", "success")
    assert (fleet.ignored_nodes, fleet.nodes_without_agent) == (set(), 0)


def test_nothing_is_passed_over_while_no_agent_has_ever_worked():
    fleet = FleetCounts()
    add_agentless(fleet, "a", waited=LONG)
    assert conditions(fleet)["Settled"].reason == "NodesPending"


@pytest.mark.parametrize(
    ("pace", "nodes", "unable", "written"),
    [("10%", 50, 0, "10%"), ("10%", 3, 1, 2), ("10%", 100, 80, 82), (3, 9, 2, 5), ("x", 9, 2, "x")],
)
def test_the_working_nodes_keep_the_pace_of_the_agents_update(pace, nodes, unable, written):
    def daemon_set(most):
        return {"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": most}}}}

    assert with_unavailable_nodes(daemon_set(pace), nodes, unable) == daemon_set(written)


def role_of(labels, **policy):
    node = {"metadata": {"name": "n", "labels": {"kubernetes.io/os": "linux"} | labels}}
    return role(node_record(json.dumps(node).encode()), None, msgspec.convert(policy, PolicySpec))


def test_virtual_nodes_are_left_out():
    assert role_of({"eks.amazonaws.com/compute-type": "fargate"}) is Role.EXCLUDED
    assert role_of({"type": "virtual-kubelet"}) is Role.EXCLUDED
    assert role_of({"eks.amazonaws.com/compute-type": "hybrid"}) is Role.MANAGED


@pytest.mark.parametrize(
    ("operator", "values", "selected"),
    [
        ("In", ["a", ""], ["a", ""]),
        ("NotIn", ["a"], ["b", "", None]),
        ("Exists", [], ["a", "b", ""]),
        ("DoesNotExist", [], [None]),
    ],
)
def test_a_node_must_match_the_selector_and_its_expressions(operator, values, selected):
    policy = {
        "nodeSelector": {"site": "x"},
        "nodeSelectorExpressions": [{"key": "pool", "operator": operator, "values": values}],
    }
    for pool in ("a", "b", "", None):
        labels = {} if pool is None else {"pool": pool}
        assert (role_of(labels | {"site": "x"}, **policy) is Role.MANAGED) == (pool in selected)
        assert role_of(labels, **policy) is Role.UNSELECTED
