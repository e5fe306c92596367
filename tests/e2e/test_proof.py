"""Proven before offered, and the GPU is the unit."""

import json
import subprocess

import pytest

from tests.support import PROGRAM, eventually, gpusteward

GPU = "nvidia.com/gpu"
STARTUP_TAINT = "gpusteward.io/not-ready"


def test_a_gpu_that_computes_wrongly_is_withdrawn_and_named(cluster):
    cluster.probe_often()
    eighth = cluster.lab.hardware("a").gpus()[7]
    cluster.fault("a", "compute-broken", 7)
    eventually(lambda: cluster.allocatable("a"), {GPU: 7})
    degraded = eventually(
        lambda: (found := cluster.condition("a", "GPUDegraded"))["status"] == "True" and found
    )
    assert degraded["reason"] == "WrongResult"
    assert f"nvidia GPU 7 ({eighth.address})" in degraded["message"]
    assert cluster.condition("a", "GPUReady")["status"] == "True"
    eventually(lambda: degraded["message"] in cluster.events("a", "GPUDegraded"))
    shown = gpusteward("status", KUBECONFIG=cluster.lab.kubeconfig)
    assert (shown.returncode, eighth.address in shown.stdout) == (1, True)

    cluster.start("add", {GPU: 7})
    output = cluster.output("add")
    assert (output.count("GPU-"), eighth.uuid in output) == (7, False)
    cluster.fault("a", "compute-broken", 7, clear=True)
    eventually(lambda: cluster.allocatable("a"), {GPU: 8})


def test_a_waiting_pod_does_not_start_until_the_probe_has_passed(cluster):
    cluster.start("early", {GPU: 1}, node="e")
    cluster.join("e=t4", faults=["compute-stalled"], taints=[f"{STARTUP_TAINT}:NoSchedule"])
    eventually(lambda: cluster.lab.hardware("e").launches()[0])
    eventually(lambda: cluster.condition("e", "GPUReady").get("reason"), "Proving")
    eventually(lambda: cluster.allocatable("e"), {GPU: 0})
    assert cluster.labels("e")["gpusteward.io/ready"] == "false"
    assert (cluster.phase("early"), STARTUP_TAINT in cluster.taints("e")) == ("Pending", True)

    cluster.fault("e", "compute-stalled", clear=True)
    assert "Test PASSED" in cluster.output("early")
    ready = cluster.condition("e", "GPUReady")
    assert (ready["status"], ready["reason"]) == ("True", "Proven")
    assert ready["lastTransitionTime"] <= cluster.get("pod", "early")["status"]["startTime"]
    assert (cluster.labels("e")["gpusteward.io/ready"], cluster.taints("e")) == ("true", set())


def test_a_gpu_that_breaks_behind_a_queue_starts_no_further_pod(cluster):
    cluster.probe_often()
    cluster.join("e=t4")
    cluster.hold("first", {GPU: 1}, "e")
    cluster.start("next", {GPU: 1}, "sleep 3600", "e")
    eventually(lambda: cluster.report("e")["gpus"][0].get("holders"))
    cluster.fault("e", "compute-broken")
    # Idle GPUs are probed once an interval, so after two more rounds e's proof is older than that.
    rounds = cluster.lab.hardware("a").launches()[0]
    eventually(lambda: cluster.lab.hardware("a").launches()[0] > rounds + 1)
    cluster.kubectl("delete", "pod", "first")
    eventually(lambda: cluster.report("e")["gpus"][0]["verdict"]["result"], "Fault")
    assert cluster.phase("next") != "Running"


@pytest.mark.release
def test_a_missing_library_is_could_not_check_and_harms_nothing(cluster):
    cluster.join("e=t4", faults=["library-missing"], taints=[f"{STARTUP_TAINT}:NoSchedule"])
    cluster.lab.wait_settled(["e"])
    verdict = cluster.report("e")["gpus"][0]["verdict"]
    assert (verdict["result"], verdict["reason"]) == ("CouldNotCheck", "LibraryMissing")
    assert "searched /usr/lib/" in cluster.condition("e", "GPUReady")["message"]
    assert (cluster.labels("e")["gpusteward.io/state"], cluster.taints("e")) == (
        "failed",
        {STARTUP_TAINT},
    )
    assert cluster.lab.hardware("e").journal() == []
    cluster.fault("e", "library-missing", clear=True)
    eventually(lambda: cluster.taints("e"), set())


@pytest.mark.release
def test_an_unreadable_id_costs_a_label_and_a_warning(cluster):
    label = "gpu.intel.com/device-id.0380-56c0.present"
    cluster.fault("c", "pci-id-unreadable")
    eventually(lambda: label not in cluster.labels("c"))
    eventually(lambda: any("PCI id" in event for event in cluster.events("c", "GPUWarning")))
    assert cluster.allocatable("c") == {"gpu.intel.com/i915": 1}
    cluster.fault("c", "pci-id-unreadable", clear=True)
    eventually(lambda: label in cluster.labels("c"))


def seven_pods_run(cluster, node):
    eventually(lambda: cluster.allocatable(node), {GPU: 7})
    names = [f"{node}-{number}" for number in range(8)]
    for name in names:
        cluster.start(name, {GPU: 1}, "sleep 3600", node)
    eventually(lambda: sorted(map(cluster.phase, names)), ["Pending"] + ["Running"] * 7)
    assert cluster.report(node)["summary"] == "7/8"


def test_a_gpu_lost_while_running_takes_out_only_itself(cluster):
    cluster.fault("a", "off-bus", 3)
    seven_pods_run(cluster, "a")


@pytest.mark.release
def test_a_gpu_lost_before_the_agent_starts_takes_out_only_itself(cluster):
    cluster.join("e=h100:8", faults=["off-bus@3"])
    seven_pods_run(cluster, "e")


def test_status_can_follow_a_change(cluster):
    command = [
        PROGRAM,
        "status",
        "c",
        "--watch",
        "-o",
        "json",
        f"--kubeconfig={cluster.lab.kubeconfig}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:

        def next_answer():
            return json.loads("".join(iter(watching.stdout.readline, "}\n")) + "}")["nodes"][0]

        try:
            assert next_answer()["ready"]
            cluster.fault("c", "off-bus")
            assert (
                eventually(lambda: (node := next_answer())["state"] == "failed" and node)["usable"]
                == 0
            )
        finally:
            watching.kill()
