"""Which pods a change waits for, and which leave a GPU that has failed."""

import time

import pytest

from gpusteward_lab.workloads import SHELL, pod, vm
from tests.support import eventually

GPU, T4 = "nvidia.com/gpu", "nvidia.com/TU104GL_TESLA_T4"
TO_VMS = "gpusteward.io/mode=vm-passthrough"


def start_job(cluster, name, node):
    spec = pod(name, SHELL, {GPU: 1}, command=["sleep", "3600"])["spec"]
    spec |= {"nodeSelector": {"kubernetes.io/hostname": node}}
    spec |= {"volumes": [{"name": "scratch", "emptyDir": {}}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}}
    cluster.create(job | {"spec": {"backoffLimit": 0, "template": template}})


def test_a_change_waits_for_a_job_past_its_timeout_and_no_queued_job_gets_the_gpu(cluster):
    cluster.set_policy({"disruption": {"timeout": "2s"}})
    cluster.join_settled("a=t4", "b=t4")
    start_job(cluster, "first", "a")
    [first] = eventually(lambda: cluster.running("first"))
    start_job(cluster, "next", "a")
    victim = cluster.deploy("victim", {GPU: 1}, "b")
    cluster.label("a", TO_VMS)
    cluster.awaits("a", "disruption.jobs is Wait")

    # The one place is taken, and a repair does not queue behind that.
    cluster.set_policy({"disruption": {"deadGPUs": "Wait"}})
    cluster.fault("b", "xid:48")
    eventually(lambda: cluster.events("b", "GPURepaired"))
    assert "to reset nvidia GPU 0" in cluster.events(victim, "GPUPodEvicted")[0]

    cluster.set_policy({"disruption": {"jobs": "Evict"}})
    cluster.awaits("a", "disruption.localData is Wait")
    cluster.restart("controller")  # which takes longer than the timeout
    cluster.set_policy({"disruption": {"gpuPods": "Wait"}})
    cluster.awaits("a", "disruption.gpuPods is Wait")
    assert (cluster.running("first"), cluster.offered("a")) == ([first], {})
    assert not cluster.events("a", "GPUChangeTimedOut")

    cluster.kubectl("delete", "job", "first", "--cascade=foreground")
    cluster.reaches("a", "vm-passthrough")
    assert cluster.running("next") == []


@pytest.mark.release
def test_a_repair_does_not_queue_behind_a_node_that_waits_for_a_vm(cluster):
    cluster.join("a=t4", labels=dict([TO_VMS.split("=")]))
    cluster.join_settled("b=t4")
    cluster.reaches("a", "vm-passthrough")
    cluster.create(vm("guest", {T4: 1}))
    eventually(lambda: cluster.phase("guest"), "Running")
    cluster.hold("bare", {GPU: 1}, "b")
    cluster.label("a", "gpusteward.io/mode=container")
    cluster.awaits("a", "it is a VM")
    cluster.fault("b", "xid:48")
    eventually(lambda: [cluster.stage(node) for node in "ab"], ["Granted", "Granted"])


def test_pods_leave_a_dead_gpu_whatever_a_change_would_wait_for(cluster):
    cluster.set_policy({"disruption": {"gpuPods": "Wait"}, "validation": {"interval": "2s"}})
    cluster.join_settled("a=a100:4")
    for name in ("one", "two", "three"):
        cluster.deploy(name, {GPU: 1}, "a")
    start_job(cluster, "four", "a")
    eventually(lambda: cluster.report("a")["offering"].get("pods"), 4)
    cluster.kubectl("cordon", "a")
    pods = [gpu["holders"][0].partition("/")[2] for gpu in cluster.report("a")["gpus"]]
    job = next(index for index, name in enumerate(pods) if name.startswith("four"))
    worn, repairable, spared = sorted({0, 1, 2, 3} - {job})

    cluster.fault("a", "remap-failed", worn)
    cluster.fault("a", "xid:79", job)
    cluster.fault("a", "xid:48", repairable)
    [told] = eventually(lambda: cluster.events(pods[job], "GPUPodEvicted"))
    assert f"GPU {job}" in told
    assert "fallen off" in told
    eventually(lambda: cluster.events("a", "GPURepaired"))
    assert cluster.events(pods[repairable], "GPUPodEvicted")
    eventually(lambda: cluster.report("a")["gpus"][worn]["verdict"]["reason"], "RowRemapFailed")
    assert [cluster.phase(pods[index]) for index in (worn, spared)] == ["Running"] * 2


@pytest.mark.release
def test_a_pod_that_meets_a_broken_gpu_between_tenants_is_moved_to_another(cluster):
    cluster.set_policy({"validation": {"interval": "1s"}, "healing": {"reset": False}})
    cluster.join_settled("a=t4")
    cluster.hold("first", {GPU: 1}, "a")
    proven_by = time.monotonic()  # A held GPU is not probed again.
    cluster.fault("a", "compute-broken")
    cluster.kubectl("create", "deployment", "next", f"--image={SHELL}", "--replicas=0")
    cluster.kubectl("set", "resources", "deployment/next", f"--limits={GPU}=1")
    cluster.kubectl("scale", "deployment/next", "--replicas=1")
    cluster.restart("controller")
    eventually(lambda: time.monotonic() - proven_by > 1)  # The proof is older than the interval.
    cluster.kubectl("delete", "pod", "first", "--grace-period=1")
    eventually(lambda: cluster.report("a")["gpus"][0]["verdict"]["reason"], "WrongResult")

    cluster.join_settled("b=t4")
    [moved] = eventually(lambda: cluster.running("next"))
    assert cluster.get("pod", moved)["spec"]["nodeName"] == "b"


def test_an_observer_evicts_nobody_and_sets_nothing_of_the_vendors(cluster):
    cluster.set_policy({"observeOnly": True, "validation": {"taint": True}})
    cluster.join("a=a100:2", labels={"nvidia.com/mig.config": "all-1g.10gb"})
    cluster.settle()
    cluster.awaits("a", "it would give nvidia GPU 0")
    for index in (0, 1):
        cluster.fault("a", "xid:48", index)
    eventually(lambda: cluster.condition("a", "GPUReady").get("reason"), "UncorrectableECC")
    assert [key for key in cluster.labels("a") if "nvidia.com" in key] == ["nvidia.com/mig.config"]
    assert (cluster.allocatable("a"), cluster.lab.hardware("a").journal()) == ({}, [])
    assert "gpusteward.io/not-ready" not in cluster.taints("a")

    cluster.set_policy({"observeOnly": False})
    eventually(lambda: cluster.offered("a"), {GPU: 14})
