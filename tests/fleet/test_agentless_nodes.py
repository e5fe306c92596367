"""Nodes that cannot run the agent, or have no room for it, beside nodes that do run it."""

import pytest

from gpusteward.api.labels import MODE_LABEL, PRESENT_LABEL
from gpusteward_lab.workloads import SHELL, pod
from tests.support import eventually


@pytest.fixture
def register(cluster):
    """Add a Node that has no kubelet. Its taint keeps the controller off it."""
    added = []

    def add(name, labels=None, ready="True", pods="50"):
        added.append(name)
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux", **(labels or {})}}
        spec = {"taints": [{"key": "example.com/no-kubelet", "effect": "NoSchedule"}]}
        status = {
            "allocatable": {"pods": pods, "cpu": "8", "memory": "8Gi"},
            "conditions": [{"type": "Ready", "status": ready}],
        }
        node = {"metadata": metadata, "spec": spec, "status": status}
        cluster.create({"apiVersion": "v1", "kind": "Node", **node})

    yield add
    for name in added:
        cluster.kubectl("delete", "node", name)
        on_it = f"--field-selector=spec.nodeName={name}"
        cluster.kubectl("delete", "pods", "--all-namespaces", on_it, "--force", "--wait=false")


def test_fargate_and_dead_nodes_hold_up_neither_the_policy_nor_the_agents_update(cluster, register):
    cluster.join_settled("a=t4", "b=t4")
    register("fargate", {"eks.amazonaws.com/compute-type": "fargate"})
    register("dead", ready="Unknown")
    eventually(lambda: cluster.operator_pods("agent", "dead"))
    passed_over = (
        "every node has reached its request, but for 1 with no agent and no known GPU (dead)"
    )
    eventually(lambda: cluster.policy_condition("Settled")["message"], passed_over)
    assert cluster.policy_condition("Ready")["status"] == "True"
    assert PRESENT_LABEL not in cluster.labels("fargate")

    def updated():
        agents = cluster.operator_pods("agent")
        new = (agent for agent in agents if "round" in agent["metadata"]["annotations"])
        return {agent["spec"].get("nodeName") for agent in new}

    cluster.set_policy({"agent": {"annotations": {"round": "2"}}})
    eventually(updated, {"a", "b"})


def test_a_look_for_gpus_preempts_no_pod(cluster, register):
    cluster.join_settled("a=t4")
    tenant = pod("tenant", SHELL, {})
    tenant["spec"]["nodeName"] = "full"
    register("full", {"kubernetes.io/os": "not-yet"}, pods="1")
    cluster.create(tenant)
    cluster.label("full", "kubernetes.io/os=linux")
    [message] = eventually(lambda: cluster.events("full", "NoRoomForAgent"))
    assert "(pods)" in message
    assert PRESENT_LABEL not in cluster.labels("full")
    assert "deletionTimestamp" not in cluster.get("pod/tenant")["metadata"]

    cluster.label("full", f"{MODE_LABEL}=container")  # now it is meant for GPUs
    eventually(lambda: cluster.events("tenant", "Preempted"))


@pytest.mark.release
def test_the_policy_is_not_ready_while_admission_refuses_every_agent(cluster):
    enforce = "pod-security.kubernetes.io/enforce"
    cluster.kubectl("label", "namespace/gpusteward", f"{enforce}=restricted")
    try:
        cluster.join("a=t4")
        eventually(lambda: cluster.policy_condition("Ready").get("reason"), "NoAgentPods", 120)
    finally:
        cluster.kubectl("label", "namespace/gpusteward", f"{enforce}-")
    eventually(lambda: cluster.policy_condition("Ready")["status"], "True")
