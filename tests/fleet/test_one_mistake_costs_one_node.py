"""Bad edits and false alarms across a small fleet: the real controller and agents."""

import json

import pytest

from gpusteward_lab.operands import BAD_VERSION, DRIVER, NEW_VERSION, OLD_VERSION
from tests.support import eventually

GPU = "nvidia.com/gpu"
PROFILE = "gpusteward.io/profile"
IMPATIENT = {"healing": {"stallAfter": "2s", "backoff": "1s"}}


def set_profile(cluster, name, *rules):
    kind = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    cluster.apply(json.dumps(kind | {"metadata": {"name": name}, "spec": {"gpus": rules}}))


def evicting(cluster, nodes):
    return [node for node in nodes if cluster.events(node, "GPUPodEvicted")]


def records(cluster, node):
    return [gpu.get("repairs") for gpu in cluster.report(node)["gpus"]]


def test_a_profile_that_forgets_its_devices_empties_one_node_which_returns(cluster):
    set_profile(cluster, "standard")
    cluster.set_policy({"defaultProfile": "standard", "disruption": {"maxUnavailable": "100%"}})
    cluster.join_settled("a=a100:2", "b=a100:2", "c=a100:2")
    for name, node in ("a1", "a"), ("a2", "a"), ("b1", "b"), ("c1", "c"), ("c2", "c"):
        cluster.deploy(name, {GPU: 1}, node)
    eventually(lambda: [cluster.report(n)["offering"].get("pods") for n in "abc"], [2, 1, 2])

    set_profile(cluster, "standard", {"mig": {"enabled": True}})
    halted = cluster.halted()
    assert all(words in halted for words in ("GPUProfile standard", "node b", "no device"))
    cluster.rolled_back("b")
    eventually(lambda: cluster.running("b1"))
    assert (evicting(cluster, "abc"), cluster.offered("a")) == (["b"], {GPU: 2})
    assert cluster.events("b", "RolledBack")
    cluster.awaits("a", "is halted")
    shown = [cluster.policy_condition(type)["status"] for type in ("Ready", "Settled")]
    assert shown == ["True", "False"]

    set_profile(cluster, "standard")
    cluster.settle()
    assert cluster.policy_condition("Halted")["status"] == "False"
    assert evicting(cluster, "abc") == ["b"]


@pytest.mark.release
def test_a_check_with_no_program_and_a_selector_with_no_node_cost_no_second_node(cluster):
    cluster.set_policy(IMPATIENT)
    cluster.join_settled("a=t4", "b=t4")
    cluster.label("b", "gpusteward.io/canary=true")
    since = cluster.condition("a", "GPUReady")["lastTransitionTime"]

    cluster.set_policy({"validation": {"checks": [{"name": "dcgm", "command": ["dcgmi"]}]}})
    assert all(words in cluster.halted() for words in ("validation.checks", "node b", "dcgmi"))
    cluster.rolled_back("b")
    assert (cluster.offered("b"), records(cluster, "b")) == ({GPU: 1}, [None])
    cluster.set_policy({"validation": {"checks": []}})
    cluster.settle()

    cluster.set_policy({"nodeSelector": {"pool": "gpus"}})
    assert "nodeSelector" in cluster.halted()
    cluster.restart("controller")
    cluster.label("a", "pool=gpus")
    eventually(lambda: cluster.labels("a")["gpusteward.io/state"], "success")
    assert cluster.offered("b") == {GPU: 1}
    cluster.resume("accept")
    eventually(lambda: not cluster.operator_pods("agent", "b"))
    assert cluster.condition("a", "GPUReady")["lastTransitionTime"] == since
    assert not cluster.events("a", "GPUNotReady")


def test_a_false_alarm_takes_the_pods_of_one_node_and_the_fleet_returns_by_itself(cluster):
    set_profile(cluster, "shared", {"replicas": 2})
    healing = {"backoff": "2s", "attempts": 1, "stableAfter": "3s"}
    cluster.set_policy({"defaultProfile": "shared", "validation": {"interval": "2s"}})
    cluster.set_policy({"healing": healing, "disruption": {"maxUnavailable": "100%"}})
    cluster.join_settled("a=t4", "b=t4", "c=t4")
    pods = {node: cluster.deploy(f"on-{node}", {GPU: 1}, node) for node in "abc"}
    for node in "abc":
        cluster.fault(node, "compute-broken")

    assert "WrongResult" in cluster.halted()
    [canary] = evicting(cluster, "abc")
    for node in set("abc") - {canary}:
        eventually(lambda node=node: cluster.offered(node), {})
        assert cluster.running(f"on-{node}") == [pods[node]]
        assert cluster.lab.hardware(node).journal() == []

    for node in "abc":
        cluster.fault(node, "compute-broken", clear=True)
    eventually(lambda: [cluster.offered(node) for node in "abc"], [{GPU: 2}] * 3)
    eventually(lambda: cluster.policy_condition("Halted")["status"], "False")
    assert evicting(cluster, "abc") == [canary]


@pytest.mark.release
def test_a_remedy_that_helps_reaches_every_node_as_often_as_it_is_needed(cluster):
    cluster.set_policy({"healing": {"backoff": "1s", "deviceNodes": False}})
    cluster.join_settled("a=t4,driver=container", "b=t4,driver=container")
    for round, fault in enumerate(("uvm-missing", "xid:119", "xid:119", "xid:119"), 1):
        for node in "ab":
            cluster.fault(node, fault)
        eventually(lambda: [len(cluster.events(node, "GPURepaired")) for node in "ab"], [round] * 2)
    eventually(lambda: [cluster.offered(node) for node in "ab"], [{GPU: 1}] * 2)


@pytest.mark.release
def test_on_one_node_a_missing_image_costs_nothing_and_a_bad_driver_is_undone(cluster):
    def want(version):
        cluster.set_policy({"operands": {DRIVER: {"version": version}}})

    cluster.set_policy(IMPATIENT)
    want(OLD_VERSION)
    cluster.join_settled("a=t4,driver=container")
    job, [driver] = cluster.deploy("job", {GPU: 1}, "a"), cluster.operator_pods(DRIVER, "a")

    want("590.1.1")
    assert "590.1.1 cannot be pulled" in cluster.halted()
    cluster.rolled_back("a")
    [still] = cluster.operator_pods(DRIVER, "a")
    assert (cluster.running("job"), still["metadata"]["uid"]) == ([job], driver["metadata"]["uid"])
    eventually(lambda: cluster.operands_on("a"), {DRIVER})

    want(BAD_VERSION)
    eventually(lambda: "GPU 0" in cluster.policy_condition("Halted")["message"])
    cluster.rolled_back("a")
    [gpu] = cluster.report("a")["gpus"]
    assert (gpu["driverVersion"], gpu.get("repairs")) == (OLD_VERSION, None)
    eventually(lambda: cluster.running("job"))


@pytest.mark.release
def test_a_dead_gpu_makes_no_canary_and_does_not_stop_a_good_driver(cluster):
    cluster.set_policy({"operands": {DRIVER: {"version": OLD_VERSION}}})
    cluster.join_settled("a=t4:2,driver=container", "b=t4:2,driver=container")
    cluster.fault("a", "off-bus", 1)
    eventually(lambda: cluster.offered("a"), {GPU: 1})
    cluster.deploy("job", {GPU: 1}, "a")
    cluster.protect("job")

    cluster.set_policy({"operands": {DRIVER: {"version": NEW_VERSION}}})
    cluster.awaits("a", "keep-job")
    assert cluster.report("b")["gpus"][0]["driverVersion"] == NEW_VERSION
    assert "trial" not in cluster.get("gpunode/a")["spec"]["rollout"]
    cluster.kubectl("delete", "pdb", "keep-job")
    cluster.settle()
    assert [cluster.report(node)["gpus"][0]["driverVersion"] for node in "ab"] == [NEW_VERSION] * 2
