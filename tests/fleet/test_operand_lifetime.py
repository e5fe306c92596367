"""What the GPUs' pods stand on, a driver or the MPS daemon, never goes from under them."""

import json

import pytest

from gpusteward.api.operand import MPS_DAEMON
from gpusteward_lab.operands import DRIVER, NEW_VERSION, OLD_VERSION
from tests.fleet.test_drivers import images, load, want
from tests.fleet.test_one_mistake_costs_one_node import PROFILE, set_profile
from tests.support import eventually

GPU = "nvidia.com/gpu"
DEPLOY = "gpusteward.io/deploy."


def serving_pods(cluster, operand, node):
    """Return the uids of the operand's pods that have not been told to end."""
    pods = (pod["metadata"] for pod in cluster.operator_pods(operand, node))
    return [pod["uid"] for pod in pods if "deletionTimestamp" not in pod]


def listed(cluster, node, operand):
    operands = cluster.get("gpunode", node)["spec"].get("operands", ())
    return next((use for use in operands if use["name"] == operand), {})


def answered(cluster, node):
    found = cluster.get("gpunode", node)
    return found["status"]["observedGeneration"] == found["metadata"]["generation"]


def test_a_driver_that_a_label_turns_off_leaves_as_a_planned_change_of_one_node(cluster):
    cluster.join_settled("a=t4,driver=container", "b=t4,driver=container")
    pods = {node: cluster.deploy(f"on-{node}", {GPU: 1}, node) for node in "ab"}
    drivers = {node: serving_pods(cluster, DRIVER, node) for node in "ab"}
    cluster.protect("on-a")

    cluster.label("a", f"{DEPLOY}{DRIVER}=false")
    cluster.awaits("a", "keep-on-a")
    assert f"{DEPLOY}{DRIVER}=false" in cluster.waiting("a")
    assert (cluster.offered("a"), serving_pods(cluster, DRIVER, "a")) == ({}, drivers["a"])

    for value in ("=true", "-"):  # either way of taking it back costs nothing
        cluster.label("a", f"{DEPLOY}{DRIVER}{value}")
        eventually(
            lambda v=value: listed(cluster, "a", DRIVER).get("pinned", False) == (v == "=true")
        )
        eventually(lambda: answered(cluster, "a") and cluster.offered("a"), {GPU: 1})
    cluster.settle()
    assert (cluster.running("on-a"), serving_pods(cluster, DRIVER, "a")) == (
        [pods["a"]],
        drivers["a"],
    )

    cluster.kubectl("delete", "pdb", "keep-on-a")
    cluster.label("a", f"{DEPLOY}{DRIVER}=false")
    eventually(lambda: not cluster.operands_on("a"))
    [eviction] = cluster.events("a", "GPUPodEvicted")
    assert pods["a"] in eviction
    eventually(lambda: f"{DEPLOY}{DRIVER}=false" in str(cluster.report("a").get("warnings")))

    cluster.label("b", f"{DEPLOY}{DRIVER}=false")
    assert "node a" in cluster.halted()
    assert (cluster.running("on-b"), serving_pods(cluster, DRIVER, "b")) == (
        [pods["b"]],
        drivers["b"],
    )
    cluster.label("a b", f"{DEPLOY}{DRIVER}-")
    cluster.settle()
    assert (cluster.offered("a"), serving_pods(cluster, DRIVER, "b")) == ({GPU: 1}, drivers["b"])


@pytest.mark.release
def test_the_mps_daemon_outlasts_its_clients_whether_it_is_disabled_or_labelled_off(cluster):
    def enable(enabled):
        cluster.set_policy({"operands": {MPS_DAEMON: {"enabled": enabled}}})

    enable(True)
    set_profile(cluster, "mps", {"sharing": "mps", "replicas": 2})
    cluster.join("a=t4", labels={PROFILE: "mps"})
    cluster.settle()
    client, daemon = cluster.deploy("client", {GPU: 1}, "a"), serving_pods(cluster, MPS_DAEMON, "a")
    cluster.protect("client")

    enable(False)
    cluster.awaits("a", f"operand {MPS_DAEMON} is disabled")
    assert (cluster.offered("a"), serving_pods(cluster, MPS_DAEMON, "a")) == ({GPU: 2}, daemon)
    enable(True)
    cluster.settle()

    label = f"{DEPLOY}{MPS_DAEMON}=false"
    cluster.label("a", label)
    cluster.awaits("a", "keep-client")
    assert (cluster.running("client"), serving_pods(cluster, MPS_DAEMON, "a")) == ([client], daemon)
    cluster.kubectl("delete", "pdb", "keep-client")
    eventually(lambda: not cluster.operands_on("a"))
    eventually(lambda: cluster.labels("a")["gpusteward.io/state"], "failed")
    assert label in cluster.waiting("a")
    assert client in cluster.events("a", "GPUPodEvicted")[0]

    cluster.label("a", f"{DEPLOY}{MPS_DAEMON}-")
    eventually(lambda: cluster.running("client"))
    enable(False)
    cluster.label("a", f"{PROFILE}-")
    eventually(lambda: MPS_DAEMON not in str(cluster.get("daemonsets", "--namespace=gpusteward")))
    eventually(lambda: cluster.offered("a"), {GPU: 1})


def test_a_node_that_is_made_anew_gets_its_build_back_under_its_pods(cluster):
    want(cluster, OLD_VERSION)
    cluster.join_settled("a=t4,driver=container")
    job, hardware = cluster.deploy("train", {GPU: 1}, "a"), cluster.lab.hardware("a")
    hardware.start_process("train", 0)
    cluster.protect("train")
    module = load(cluster, "a")
    want(cluster, NEW_VERSION)
    cluster.awaits("a", "keep-train")

    node, [before] = cluster.get("node/a"), serving_pods(cluster, DRIVER, "a")
    labels = {key: value for key, value in node["metadata"]["labels"].items() if "netes.io/" in key}
    anew = node | {"metadata": {"name": "a", "labels": labels}, "spec": {}}
    cluster.kubectl("delete", "node", "a")
    cluster.kubectl("create", "--filename=-", input=json.dumps(anew))

    eventually(lambda: "keep-train" in cluster.settled_condition("a"))
    eventually(lambda: answered(cluster, "a") and cluster.report("a")["drivers"][0].get("ready"))
    assert serving_pods(cluster, DRIVER, "a") not in ([], [before])
    assert (images(cluster, "a"), load(cluster, "a")) == ([OLD_VERSION], module)
    assert cluster.running("train") == [job]


def test_a_disabled_driver_stays_on_an_excluded_node_until_its_gpu_pods_have_ended(cluster):
    cluster.join_settled("a=t4,driver=container")
    job, driver = cluster.deploy("train", {GPU: 1}, "a"), serving_pods(cluster, DRIVER, "a")
    cluster.label("a", "gpusteward.io/present=false")
    eventually(lambda: not cluster.operator_pods("agent", "a"))

    cluster.set_policy({"operands": {DRIVER: {"enabled": False}}})
    assert job in eventually(lambda: cluster.events("a", "OperandAwaitsPods"))[0]
    assert (cluster.running("train"), serving_pods(cluster, DRIVER, "a")) == ([job], driver)
    cluster.kubectl("delete", "deployment", "train")
    eventually(lambda: not cluster.operands_on("a"))
    assert [key for key in cluster.labels("a") if "gpusteward" in key] == ["gpusteward.io/present"]
