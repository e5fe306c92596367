"""Killed anywhere, it resumes; and nothing is taken from under a workload."""

import pytest

from gpusteward_lab.workloads import SHELL, pod
from tests.support import eventually

GPU = "nvidia.com/gpu"


def test_a_full_node_stays_proven_when_its_agent_is_replaced(cluster):
    cluster.hold("train", {GPU: 8})
    eventually(lambda: all(gpu.get("holders") for gpu in cluster.report("a")["gpus"]))
    container, launches = cluster.container("train"), cluster.lab.hardware("a").launches()
    before = cluster.report("a")
    (agent,) = cluster.operator_pods("agent", "a")
    cluster.kubectl("delete", "pod", "--namespace=gpusteward", agent["metadata"]["name"])

    old_list = before["resources"][0]["confirmed"]
    eventually(lambda: cluster.report("a")["resources"][0].get("confirmed") not in (None, old_list))
    cluster.kubectl("wait", "--for=condition=GPUReady", "node/a", "--timeout=90s")
    after = cluster.report("a")
    assert [gpu["verdict"] for gpu in after["gpus"]] == [gpu["verdict"] for gpu in before["gpus"]]
    assert after["gpus"][0]["verdict"]["deferred"] == ["compute"]
    assert (cluster.container("train"), cluster.lab.hardware("a").launches()) == (
        container,
        launches,
    )


def test_a_dead_agent_turns_gpuready_false(cluster):
    told = len(cluster.events("c", "GPUNotReady"))
    cluster.signal(cluster.operator_pods("agent", "c")[0], "SIGKILL")
    eventually(
        lambda: any("agent pod" in event for event in cluster.events("c", "GPUNotReady")[told:])
    )
    cluster.kubectl("wait", "--for=condition=GPUReady", "node/c", "--timeout=90s")


@pytest.mark.release
def test_a_frozen_agent_turns_gpuready_false_and_its_labels_stay(cluster):
    (agent,) = cluster.operator_pods("agent", "b")
    cluster.signal(agent, "SIGSTOP")
    try:
        eventually(lambda: cluster.labels("b")["gpusteward.io/ready"], "false")
        assert cluster.condition("b", "GPUReady")["reason"] == "AgentNotReady"
        assert cluster.labels("b")["amd.com/gpu.vram"] == "192G"
    finally:
        cluster.signal(agent, "SIGCONT")


def test_a_restarted_kubelet_gets_the_same_devices_and_pods_run_on(cluster):
    cluster.hold("train", {GPU: 1})
    container, before = cluster.container("train")["containerID"], cluster.report("a")
    cluster.lab.restart_kubelet("a")
    old_list = before["resources"][0]["confirmed"]
    eventually(lambda: cluster.report("a")["resources"][0].get("confirmed") not in (None, old_list))
    cluster.start("add", {GPU: 7})
    assert cluster.output("add").count("GPU-") == 7

    def devices(report):
        found = (device for gpu in report["gpus"] for device in gpu["devices"])
        return [(item["id"], item["resource"], item["healthy"]) for item in found]

    assert devices(cluster.report("a")) == devices(before)
    assert (cluster.phase("train"), cluster.container("train")["containerID"]) == (
        "Running",
        container,
    )


def test_after_a_reboot_a_deployment_recovers_and_only_its_rejects_are_cleared(cluster):
    cluster.join("e=t4:2")
    cluster.hold("bare", {GPU: 1}, "e")
    template = pod("", SHELL, {GPU: 1}, command=["sleep", "3600"])["spec"]
    template |= {"restartPolicy": "Always", "nodeSelector": {"kubernetes.io/hostname": "e"}}
    labels = {"app": "serve"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": template},
    }
    cluster.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "serve"}, "spec": spec}
    )

    def phases():
        return {
            pod["status"]["phase"] for pod in cluster.get("pods", "--selector=app=serve")["items"]
        }

    eventually(phases, {"Running"})
    fingerprint = cluster.report("e")["gpus"][0]["verdict"]["fingerprint"]
    cluster.lab.reboot("e")
    eventually(phases, {"Failed", "Running"})
    cluster.lab.wait_settled(["e"])
    assert cluster.report("e")["gpus"][0]["verdict"]["fingerprint"] != fingerprint

    cluster.set_policy({"healing": {"deleteRejectedPods": True}})
    eventually(phases, {"Running"})
    assert cluster.phase("bare") == "Failed"


def test_a_restarted_container_gets_its_gpu_again(cluster):
    cluster.set_policy({"nvidia": {"injection": "native"}})
    cluster.settle()
    script = "vectoradd || exit 0; test -e /runs/one && exec sleep 3600; touch /runs/one; exit 1"
    mounts = [{"name": "runs", "mountPath": "/runs"}]
    manifest = pod(
        "again",
        "lab.local/vectoradd:1",
        {GPU: 1},
        command=["sh", "-c", script],
        volumeMounts=mounts,
    )
    manifest["spec"] |= {
        "restartPolicy": "OnFailure",
        "volumes": [{"name": "runs", "emptyDir": {}}],
    }
    cluster.create(manifest)
    eventually(lambda: cluster.phase("again"), "Running")
    eventually(
        lambda: (state := cluster.container("again"))["restartCount"] == 1 and state["ready"]
    )
    eventually(lambda: "Test PASSED" in cluster.kubectl("logs", "again"))


def test_a_node_without_gpus_is_looked_at_again_when_unlabelled(cluster):
    def agents_made():
        events = cluster.get(
            "events", "--namespace=gpusteward", "--field-selector=reason=Scheduled"
        )
        return sum(
            event["message"].endswith(" to d") and "agent" in event["message"]
            for event in events["items"]
        )

    before = agents_made()
    cluster.kubectl("label", "node", "d", "gpusteward.io/present-")
    eventually(lambda: cluster.labels("d").get("gpusteward.io/present"), "false")
    eventually(agents_made, before + 1)
    eventually(lambda: cluster.operator_pods("agent", "d"), [])


@pytest.mark.release
def test_a_node_without_gpus_is_untainted_and_looked_at_again_after_a_reboot(cluster):
    def looked_at_this_boot():
        node = cluster.get("node", "e")
        looked = node["metadata"].get("annotations", {}).get("gpusteward.io/absent-in-boot")
        return looked == node["status"]["nodeInfo"]["bootID"]

    cluster.join("e=none", taints=["gpusteward.io/not-ready:NoSchedule"])
    eventually(looked_at_this_boot)
    eventually(lambda: cluster.taints("e"), set())
    cluster.lab.reboot("e")
    eventually(looked_at_this_boot)
