"""Repairs across a small fleet: the real controller and agents, on light nodes."""

import pytest

from tests.support import eventually, gpusteward

GPU = "nvidia.com/gpu"
TAINT = "gpusteward.io/not-ready"


def run(cluster, *args):
    return gpusteward(*args, "--timeout=90s", KUBECONFIG=cluster.lab.kubeconfig)


def holder_of(cluster, node, index):
    [pod] = eventually(lambda: cluster.report(node)["gpus"][index].get("holders"))
    return pod.partition("/")[2]


def test_an_error_is_told_to_its_pod_which_alone_makes_way_for_the_reset(cluster):
    cluster.join_settled("a=t4:2")
    cluster.kubectl("taint", "node", "a", "theirs=yes:PreferNoSchedule")
    for name in ("one", "two"):
        cluster.deploy(name, {GPU: 1}, "a")
    spared, victim = (holder_of(cluster, "a", index) for index in (0, 1))
    cluster.kubectl("cordon", "a")
    cluster.fault("a", "xid:13", 0)
    assert "XID 13" in eventually(lambda: cluster.events(spared, "GPUError"))[0]

    cluster.fault("a", "xid:119", 1)
    eventually(lambda: cluster.events("a", "GPURepaired"))
    eventually(lambda: (cluster.offered("a"), cluster.stage("a")), ({GPU: 2}, None))
    [told] = cluster.events(victim, "GPUFault")
    assert all(words in told for words in ("GPU 1", "XID 119", victim))
    assert cluster.events("a", "GPUFault") == [told]
    assert [victim in event for event in cluster.events("a", "GPUPodEvicted")] == [True]
    assert cluster.phase(spared) == "Running"
    assert cluster.taints("a") == {"theirs", "node.kubernetes.io/unschedulable"}

    cluster.kubectl("uncordon", "a")
    cluster.restart("controller")
    assert run(cluster, "revalidate", "a").returncode == 0  # so the new leader is at work
    assert cluster.events("a", "GPUFault") == [told]


def test_repairs_stop_at_the_budget_go_first_and_are_only_for_present_faults(cluster):
    cluster.set_policy({"healing": {"canary": False}})
    cluster.join_settled("a=t4", "b=t4", "c=t4", "d=t4")
    cluster.set_policy({"disruption": {"deadGPUs": "Wait", "jobs": "Evict"}})
    cluster.hold("bare", {GPU: 1}, "a")
    pods = {node: cluster.deploy(f"on-{node}", {GPU: 1}, node) for node in "bcd"}
    cluster.protect("on-c")
    cluster.fault("a", "xid:119")
    eventually(lambda: cluster.stage("a"), "Granted")
    cluster.label("b", "gpusteward.io/mode=vm-passthrough")
    eventually(lambda: cluster.stage("b"), "Queued")
    cluster.fault("c", "xid:119")
    cluster.fault("d", "compute-broken")
    assert run(cluster, "revalidate", "d").returncode == 0  # a held GPU gets no kernel
    cluster.fault("d", "xid:119")
    eventually(lambda: [cluster.stage(node) for node in "cd"], ["Queued", "Queued"])
    eventually(lambda: [cluster.offered(node) for node in "acd"], [{}, {}, {}])

    cluster.fault("d", "compute-broken", clear=True)
    cluster.fault("d", "xid:119", clear=True)
    assert run(cluster, "release", "d", "--gpu=0").returncode == 0
    eventually(lambda: (cluster.offered("d"), cluster.stage("d")), ({GPU: 1}, None))
    cluster.kubectl("delete", "pod", "bare", "--grace-period=1")
    eventually(lambda: [cluster.stage(node) for node in "abc"], [None, "Queued", "Granted"])
    assert cluster.running("on-d") == [pods["d"]]
    assert cluster.lab.hardware("d").journal() == []


def test_force_after_deletes_only_the_protected_pod_of_the_dead_gpu(cluster):
    cluster.join_settled("a=t4:2")
    for name in ("one", "two"):
        cluster.deploy(name, {GPU: 1}, "a")
        cluster.protect(name)
    spared, victim = (holder_of(cluster, "a", index) for index in (0, 1))
    cluster.fault("a", "xid:119", 1)
    cluster.awaits("a", "its eviction is refused")
    cluster.set_policy({"healing": {"forceAfter": "1s"}})
    eventually(lambda: cluster.events("a", "GPURepaired"))
    assert [victim in event for event in cluster.events("a", "GPUPodDeleted")] == [True]
    assert cluster.phase(spared) == "Running"


def test_a_reboot_is_retried_and_happens_once_although_the_controller_dies(cluster):
    cluster.set_policy({"healing": {"reboot": True, "backoff": "1s"}})
    cluster.join_settled("a=t4")
    boots = {cluster.node_info("a")["bootID"]}
    cluster.fault("a", "reboot-fails")
    cluster.fault("a", "xid:79")
    eventually(lambda: cluster.events("a", "GPURepairFailed"))
    eventually(lambda: cluster.stage("a") == "Cleared" or cluster.events("a", "GPURepaired"))
    cluster.restart("controller")

    def repaired():
        boots.add(cluster.node_info("a")["bootID"])
        return cluster.events("a", "GPURepaired") and cluster.stage("a") is None

    eventually(repaired)
    assert (len(boots), len(cluster.events("a", "GPURepair"))) == (2, 2)
    assert cluster.report("a")["gpus"][0]["repairs"]["attempts"] == {"Reboot": 2}


def test_the_taint_stands_while_no_gpu_is_usable_and_holds_up_no_operand(cluster):
    cluster.set_policy({"validation": {"taint": True}, "healing": {"deviceNodes": False}})
    cluster.set_policy({"healing": {"driverRestart": False}})
    cluster.join_settled("a=rtx-4090,driver=container")
    eventually(lambda: cluster.taints("a") == set())
    cluster.fault("a", "uvm-missing")
    eventually(lambda: cluster.taints("a"), {TAINT})
    cluster.restart("agent", "a")
    cluster.restart("nvidia-driver", "a")
    cluster.kubectl("wait", "--for=condition=GPUReady", "node/a", "--timeout=90s")
    eventually(lambda: cluster.taints("a") == set())


@pytest.mark.release
def test_a_gpu_is_drained_across_a_reboot_until_it_is_released(cluster):
    cluster.join_settled("a=t4:2")
    for name in ("one", "two"):
        cluster.deploy(name, {GPU: 1}, "a")
    spared, victim = (holder_of(cluster, "a", index) for index in (0, 1))
    drained = run(cluster, "drain", "a", "--gpu=1")
    assert drained.returncode == 0, drained
    assert [victim in event for event in cluster.events("a", "GPUPodEvicted")] == [True]
    assert cluster.phase(spared) == "Running"

    cluster.lab.reboot("a")
    cluster.lab.wait_settled(["a"])
    assert cluster.offered("a") == {GPU: 1}
    assert cluster.condition("a", "GPUDegraded")["reason"] == "Drained"
    assert run(cluster, "release", "a", "--gpu=1").returncode == 0
    eventually(lambda: cluster.offered("a"), {GPU: 2})
