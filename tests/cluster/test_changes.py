"""Changes across a small fleet: the real controller and agents, on light nodes."""

import json

import pytest

from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.workloads import vm
from tests.admin import Cluster
from tests.support import eventually

GPU, T4 = "nvidia.com/gpu", "nvidia.com/TU104GL_TESLA_T4"
MODE, PROFILE, STATE = (f"gpusteward.io/{key}" for key in ("mode", "profile", "state"))
TO_VMS = f"{MODE}=vm-passthrough"
NODES = {"a": "t4:2", "b": "t4:2", "c": "t4:2"}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    nodes = [parse_node(f"{name}={hardware}") for name, hardware in NODES.items()]
    started = Lab.up(tmp_path_factory.mktemp("lab"), nodes, light=True, tied=True)
    yield started
    started.down()


@pytest.fixture
def cluster(lab):
    cluster = Cluster(lab)
    spec = cluster.get("gpupolicy/default")["spec"]
    yield cluster
    cluster.kubectl("delete", "deployments,pods,pdb,events", "--all", "--grace-period=1")
    for node in lab.nodes.keys() - NODES:
        lab.remove_node(node)
    cluster.label(" ".join(NODES), f"{MODE}-", f"{PROFILE}-", "gpusteward.io/paused-")
    policy = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUPolicy", "spec": spec}
    cluster.kubectl("delete", "gpupolicies,gpuprofiles", "--all")
    cluster.create(policy | {"metadata": {"name": "default"}})
    for node in NODES:
        cluster.reaches(node, "container")
    cluster.settle()


def stages(cluster):
    found = cluster.get("gpunodes")["items"]
    return {item["metadata"]["name"]: item["spec"].get("grant", {}).get("stage") for item in found}


def writes(cluster, node):
    return cluster.lab.hardware(node).journal()


def profile(name, *rules):
    kind = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    return kind | {"metadata": {"name": name}, "spec": {"gpus": rules}}


def only_the_budget(cluster):
    cluster.set_policy({"disruption": {"canary": "Drivers"}})


def test_one_budget_holds_across_a_change_of_leader(cluster):
    only_the_budget(cluster)
    cluster.hold("bare", {GPU: 1}, "c")
    cluster.label("c", TO_VMS)
    cluster.awaits("c", "pod default/bare to end (it has no controller")
    cluster.label("a b", TO_VMS)
    waiting = {"a": "Queued", "b": "Queued", "c": "Granted"}
    eventually(lambda: stages(cluster), waiting)
    before = {node: writes(cluster, node) for node in NODES}

    cluster.restart("controller")
    cluster.set_policy({"disruption": {"maxUnavailable": "66%"}})  # still one of three
    for node in "ab":
        cluster.awaits(node, "disruption.maxUnavailable is 66%")
        assert cluster.offered(node) == {GPU: 2}
    assert (stages(cluster), {node: writes(cluster, node) for node in NODES}) == (waiting, before)

    def placed():
        count = sum(stage in ("Granted", "Cleared") for stage in stages(cluster).values())
        assert count <= 1
        return [cluster.offered(node) for node in NODES]

    cluster.set_policy({"disruption": {"force": True, "jobs": "Evict"}})
    eventually(placed, [{T4: 2}] * 3)
    assert "default/bare" in cluster.events("c", "GPUPodEvicted")[0]


def test_a_blocked_node_gives_up_its_place_and_serves_again(cluster):
    only_the_budget(cluster)
    holder = cluster.deploy("job", {GPU: 1}, "a")
    cluster.protect("job")
    cluster.label("a", TO_VMS)
    cluster.awaits("a", "The disruption budget keep-job")
    cluster.label("b", TO_VMS)
    cluster.awaits("b", "a place in the budget")
    cluster.set_policy({"disruption": {"timeout": "5s"}})
    eventually(lambda: cluster.offered("a"), {GPU: 2})
    cluster.reaches("b", "vm-passthrough")
    assert "keep-job" in cluster.events("a", "GPUChangeTimedOut")[0]
    assert cluster.running("job") == [holder]
    cluster.kubectl("delete", "pdb", "keep-job")
    cluster.reaches("a", "vm-passthrough")


def test_pods_are_awaited_as_the_policy_says(cluster):
    cluster.set_policy({"disruption": {"gpuPods": "Wait"}})
    plain = cluster.deploy("plain", {GPU: 1}, "a")
    marked = cluster.deploy("marked", {GPU: 1}, "a", **{"karpenter.sh/do-not-disrupt": "true"})
    cluster.label("a", TO_VMS)
    cluster.awaits("a", f"{plain} to end (disruption.gpuPods is Wait)")
    cluster.set_policy({"disruption": {"gpuPods": "Evict"}})
    eventually(lambda: not cluster.running("plain"))
    cluster.awaits("a", f"{marked} to end (it is marked karpenter.sh/do-not-disrupt")
    cluster.set_policy({"disruption": {"doNotDisrupt": "Evict"}})
    cluster.reaches("a", "vm-passthrough")

    cluster.create(vm("guest", {T4: 1}))
    eventually(lambda: cluster.phase("guest"), "Running")
    cluster.label("a", f"{MODE}=container")
    cluster.awaits("a", "default/guest to end (it is a VM")
    cluster.set_policy({"disruption": {"vms": "Evict"}})
    cluster.reaches("a", "container")


def test_a_profile_changes_one_gpu_and_leaves_the_pod_on_the_other(cluster):
    cluster.deploy("one", {GPU: 1}, "a")
    cluster.deploy("two", {GPU: 1}, "a")
    eventually(lambda: all(g.get("holders") for g in cluster.report("a")["gpus"]))
    gpus = cluster.report("a")["gpus"]
    cluster.create(profile("split", {"select": {"index": [1]}, "mode": "vm-passthrough"}))
    cluster.label("a", f"{PROFILE}=split")
    eventually(lambda: cluster.labels("a").get("gpusteward.io/applied-profile"), "split")
    assert cluster.offered("a") == {GPU: 1, T4: 1}
    left = cluster.running("one") + cluster.running("two")
    assert [f"default/{name}" for name in left] == gpus[0]["holders"]
    eventually(lambda: cluster.get("gpuprofile/split")["status"]["appliedNodes"], 1)

    before = writes(cluster, "a")
    cluster.kubectl("delete", "gpuprofile/split")  # which freezes the node
    cluster.awaits("a", "there is no such GPUProfile")
    assert (cluster.offered("a"), writes(cluster, "a")) == ({GPU: 1, T4: 1}, before)


@pytest.mark.parametrize(
    ("label", "words"),
    [
        (f"{MODE}=passthrough", "valid: vm-passthrough, container, vm-vgpu"),
        (f"{PROFILE}=splt", "no such GPUProfile; valid: split"),
    ],
)
def test_a_bad_label_fails_and_never_falls_back_on_the_default(cluster, label, words):
    cluster.create(profile("split"))
    cluster.label("a", TO_VMS)
    cluster.reaches("a", "vm-passthrough")
    before = writes(cluster, "a")
    cluster.label("a", label)
    eventually(lambda: cluster.labels("a")[STATE], "failed")
    assert words in cluster.waiting("a")
    assert "gpusteward.io/applied-mode" not in cluster.labels("a")
    assert (cluster.offered("a"), writes(cluster, "a")) == ({T4: 2}, before)


def test_deleting_the_policy_writes_nothing_and_evicts_nobody(cluster):
    cluster.set_policy({"defaultMode": "vm-passthrough", "disruption": {"maxUnavailable": 3}})
    for node in NODES:
        cluster.reaches(node, "vm-passthrough")
    holder = cluster.deploy("job", {T4: 1}, "a")
    cluster.protect("job")
    cluster.label("a", f"{MODE}=container")
    cluster.awaits("a", "keep-job")
    before = {node: writes(cluster, node) for node in NODES}

    cluster.kubectl("delete", "gpupolicy/default")
    cluster.awaits("a", "waiting for a GPUPolicy")
    cluster.kubectl("delete", "pdb", "keep-job")
    cluster.restart("controller")
    cluster.restart("agent")
    cluster.fault("b", "off-bus", 0)  # to see both at work again
    eventually(lambda: cluster.condition("b", "GPUDegraded")["status"], "True")
    cluster.fault("b", "off-bus", 0, clear=True)
    eventually(lambda: [cluster.offered(node) for node in NODES], [{T4: 2}] * 3)
    assert {node: writes(cluster, node) for node in NODES} == before
    assert cluster.running("job") == [holder]


def test_installing_onto_gpus_that_are_on_vfio_writes_nothing(cluster):
    cluster.join("v=t4:2,vfio=all")
    eventually(lambda: cluster.labels("v").get(STATE), "success")
    assert cluster.offered("v") == {}
    cluster.label("v", "nvidia.com/gpu.workload.config=vm-passthrough")
    cluster.reaches("v", "vm-passthrough")
    assert (cluster.offered("v"), writes(cluster, "v")) == ({T4: 2}, [])
    assert not cluster.events("v", "GPUPodEvicted")


def test_only_our_own_marks_are_lifted(cluster):
    cluster.kubectl("cordon", "a")
    cluster.kubectl("taint", "node", "a", "theirs:NoSchedule")
    try:
        cluster.fault("a", "off-bus", 0)
        eventually(lambda: cluster.offered("a"), {GPU: 1})
        cluster.fault("a", "off-bus", 0, clear=True)
        cluster.label("a", TO_VMS)
        cluster.reaches("a", "vm-passthrough")
        cluster.restart("controller")
        # As if the last leader had died with its taint standing.
        cluster.kubectl("taint", "node", "a", "gpusteward.io/changing:NoSchedule")
        eventually(lambda: cluster.taints("a"), {"theirs", "node.kubernetes.io/unschedulable"})
        assert cluster.get("node/a")["spec"]["unschedulable"]
    finally:
        cluster.kubectl("uncordon", "a")
        cluster.kubectl("taint", "node", "a", "theirs-")


def test_a_blip_in_discovery_labels_stops_nothing_and_an_opt_out_is_respected(cluster):
    opt_out = "gpusteward.io/deploy.dcgm-exporter"
    discovered = "feature.node.kubernetes.io/pci-10de.present"
    cluster.join("v=t4,driver=container", labels={opt_out: "false", discovered: "true"})
    cluster.set_policy({"operands": {"dcgm-exporter": {"enabled": True}}})
    cluster.reaches("v", "container")
    eventually(lambda: cluster.operands_on("a"), {"dcgm-exporter"})
    holder = cluster.deploy("job", {GPU: 1}, "v")
    [driver] = cluster.operator_pods("nvidia-driver")

    cluster.label("v", f"{discovered}-", "nvidia.com/gpu.present-", "gpusteward.io/present-")
    eventually(lambda: cluster.labels("v").get("nvidia.com/gpu.present"), "true")
    cluster.kubectl("delete", "gpunode/v")
    cluster.restart("controller")
    cluster.settle()
    [still] = cluster.operator_pods("nvidia-driver")
    assert (still["metadata"]["uid"], cluster.running("job")) == (
        driver["metadata"]["uid"],
        [holder],
    )
    assert (cluster.labels("v")[opt_out], cluster.operands_on("v")) == ("false", {"nvidia-driver"})
    assert (cluster.offered("v"), writes(cluster, "v")) == ({GPU: 1}, [])

    cluster.protect("job")  # a disabled driver leaves through the budget
    cluster.set_policy({"operands": {"nvidia-driver": {"enabled": False}}})
    cluster.awaits("v", "keep-job")
    assert cluster.operands_on("v") == {"nvidia-driver"}
    cluster.kubectl("delete", "pdb", "keep-job")
    assert "disabling operand nvidia-driver" in cluster.halted()  # the host has no driver
    cluster.rolled_back("v")
    cluster.resume("accept")
    eventually(
        lambda: "nvidia-driver" not in cluster.kubectl("get", "ds", "--namespace=gpusteward")
    )


def test_a_vgpu_config_map_applies_by_default_and_by_label(cluster):
    def entries(kind, count):
        return [{"devices": "all", "vgpu-devices": {kind: count}}]

    configs = {"small": entries("T4-4Q", 4), "whole": entries("T4-16Q", 1)}
    text = json.dumps({"version": "v1", "vgpu-configs": configs})
    source = f"--from-literal=config.yaml={text}"
    cluster.kubectl("create", "configmap", "vgpus", "--namespace=gpusteward", source)
    cluster.set_policy({"nvidia": {"vgpuConfig": {"name": "vgpus", "default": "small"}}})
    cluster.join("v=t4,driver=vgpu", labels={MODE: "vm-vgpu"})
    cluster.reaches("v", "vm-vgpu")
    assert cluster.offered("v") == {"nvidia.com/GRID_T4-4Q": 4}

    def state():
        return cluster.labels("v")["nvidia.com/vgpu.config.state"], cluster.offered("v")

    cluster.label("v", "nvidia.com/vgpu.config=hole")
    eventually(state, ("failed", {"nvidia.com/GRID_T4-4Q": 4}))
    assert "valid: whole, small" in cluster.waiting("v")
    cluster.label("v", "nvidia.com/vgpu.config=whole")
    eventually(state, ("success", {"nvidia.com/GRID_T4-16Q": 1}))
