"""A driver container's life across a small fleet: new versions, and pods that stall."""

import pytest

from gpusteward_lab.operands import (
    DRIVER,
    NEW_VERSION,
    OLD_VERSION,
    PRECOMPILED_KERNEL,
    VGPU_MANAGER,
)
from gpusteward_lab.workloads import vm
from tests.support import eventually

GPU = "nvidia.com/gpu"
UBUNTU = f"os=ubuntu22.04,kernel={PRECOMPILED_KERNEL}"
IMPATIENT = {"stallAfter": "2s", "backoff": "1s"}


def want(cluster, version, operand=DRIVER, **more):
    cluster.set_policy({"operands": {operand: {"version": version, **more}}})


def versions(cluster, *nodes):
    """Return the driver that each node has proven, if it has."""

    def of(node):
        gpus = cluster.report(node).get("gpus", [])
        passing = (gpu for gpu in gpus if gpu.get("verdict", {}).get("result") == "Pass")
        return next((gpu.get("driverVersion") for gpu in passing), None)

    return [of(node) for node in nodes]


def state(cluster, node):
    return cluster.labels(node).get("gpusteward.io/state")


def images(cluster, node):
    pods = cluster.operator_pods(DRIVER, node)
    return [pod["spec"]["containers"][0]["image"].partition(":")[2] for pod in pods]


def load(cluster, node):
    return cluster.lab.hardware(node).modules()["nvidia"]


def test_a_version_rolls_from_a_canary_and_evicts_only_pods_with_a_gpu(cluster):
    want(cluster, OLD_VERSION, osSuffix=True)
    nodes = "a=t4,driver=container", "b=t4,driver=container,os=rhel9.4", "host=t4"
    cluster.join_settled(*nodes)
    notebooks = {node: cluster.deploy(f"idle-{node}", {GPU: 1}, node) for node in "ab"}
    bystanders = {node: cluster.deploy(f"cpu-{node}", {}, node) for node in "ab"}
    for node in "ab":
        cluster.protect(f"idle-{node}")
    first = {node: load(cluster, node) for node in "ab"}

    want(cluster, NEW_VERSION)
    [canary] = eventually(lambda: [node for node in "ab" if cluster.stage(node) == "Granted"])
    [other] = set("ab") - {canary}
    cluster.awaits(canary, notebooks[canary])
    cluster.awaits(other, f"the canary node {canary}")
    assert (cluster.offered(other), load(cluster, canary)) == ({GPU: 1}, first[canary])
    cluster.kubectl("delete", "pdb", f"keep-idle-{canary}")
    cluster.awaits(other, notebooks[other])
    assert versions(cluster, canary, other) == [NEW_VERSION, OLD_VERSION]
    assert cluster.policy_condition("Settled")["status"] == "False"
    assert cluster.policy_condition("Ready")["status"] == "True"

    cluster.kubectl("delete", "pdb", f"keep-idle-{other}")
    cluster.settle()
    assert versions(cluster, "a", "b") == [NEW_VERSION] * 2
    assert [images(cluster, node) for node in ("a", "b", "host")] == [
        [f"{NEW_VERSION}-debian12"],
        [f"{NEW_VERSION}-rhel9"],
        [],
    ]
    for node in "ab":
        assert [notebooks[node] in event for event in cluster.events(node, "GPUPodEvicted")] == [
            True
        ]
        assert cluster.running(f"cpu-{node}") == [bystanders[node]]
        assert load(cluster, node) != first[node]
    assert cluster.lab.hardware("host").journal() == []


def test_a_recreated_pod_adopts_the_module_under_a_workload(cluster):
    want(cluster, OLD_VERSION)
    cluster.join_settled("a=t4,driver=container")
    job = cluster.deploy("train", {GPU: 1}, "a")
    cluster.lab.hardware("a").start_process("train", 0)
    first = load(cluster, "a")
    cluster.restart(DRIVER, "a")
    eventually(lambda: cluster.events("a", "GPUNotReady"))
    cluster.settle()
    assert (cluster.running("train"), load(cluster, "a")) == ([job], first)
    assert cluster.offered("a") == {GPU: 1}


@pytest.mark.release
def test_a_precompiled_pod_that_cannot_adopt_the_module_gets_the_gpu_emptied(cluster):
    cluster.set_policy({"healing": IMPATIENT})
    want(cluster, "580", usePrecompiled=True)
    cluster.join_settled(f"a=rtx-4090,driver=container,{UBUNTU}")
    assert images(cluster, "a") == [f"580-{PRECOMPILED_KERNEL}-ubuntu22.04"]
    job, hardware = cluster.deploy("train", {GPU: 1}, "a"), cluster.lab.hardware("a")
    process = hardware.start_process("train", 0)
    cluster.restart(DRIVER, "a")
    assert job in eventually(lambda: cluster.events("a", "GPUPodEvicted"))[0]
    assert cluster.events("a", "DriverPodRecreated")
    hardware.end_process(process)
    cluster.settle()
    assert (hardware.usable(0), cluster.offered("a")) == (True, {GPU: 1})

    # Another kernel has an image of its own. That this is missing concerns no other node.
    [before] = cluster.operator_pods(DRIVER, "a")
    cluster.join("b=t4,driver=container,os=ubuntu22.04,kernel=6.8.0-1-generic")
    eventually(lambda: state(cluster, "b"), "failed")
    cluster.awaits("b", "580-6.8.0-1-generic-ubuntu22.04 cannot be pulled")
    assert state(cluster, "a") == "success"
    assert cluster.operator_pods(DRIVER, "a")[0]["metadata"]["uid"] == before["metadata"]["uid"]


@pytest.mark.release
def test_a_pod_that_crash_loops_is_recreated(cluster):
    cluster.set_policy({"healing": IMPATIENT})
    cluster.join("a=t4,driver=container", faults=["driver-stalled"])
    assert "keeps failing" in eventually(lambda: cluster.events("a", "DriverPodRecreated"))[0]
    eventually(lambda: cluster.offered("a"), {GPU: 1})


@pytest.mark.release
def test_an_upgrade_passes_over_passthrough_vms_and_waits_for_those_with_a_vgpu(cluster):
    for operand in (DRIVER, VGPU_MANAGER):
        want(cluster, OLD_VERSION, operand)
    cluster.join("a=t4,driver=container")
    cluster.join("p=t4,driver=container", labels={"gpusteward.io/mode": "vm-passthrough"})
    labels = {"gpusteward.io/mode": "vm-vgpu", "nvidia.com/vgpu.config": "A10-12Q"}
    cluster.join("v=a10,driver=container", labels=labels)
    cluster.settle()
    for node in "pv":
        cluster.create(vm(f"on-{node}", dict.fromkeys(cluster.offered(node), 1)))
        eventually(lambda node=node: cluster.phase(f"on-{node}"), "Running")
    writes, vgpus = cluster.lab.hardware("p").journal(), cluster.offered("v")

    want(cluster, NEW_VERSION)
    cluster.settle()
    want(cluster, NEW_VERSION, VGPU_MANAGER)
    cluster.awaits("v", "on-v")
    assert cluster.phase("on-v") == "Running"
    cluster.kubectl("delete", "pod", "on-v")
    cluster.settle()
    assert (versions(cluster, "a", "v"), cluster.offered("v")) == ([NEW_VERSION] * 2, vgpus)
    assert (cluster.phase("on-p"), cluster.lab.hardware("p").journal()) == ("Running", writes)


def test_with_rdma_the_driver_waits_for_the_network_driver(cluster):
    cluster.set_policy({"nvidia": {"rdma": {"enabled": True, "method": "peermem"}}})
    cluster.join("a=a100,driver=container,rdma=container", faults=["network-driver-late"])
    eventually(lambda: cluster.get("gpunodes")["items"])
    cluster.awaits("a", "network driver")
    assert (cluster.offered("a"), cluster.lab.hardware("a").gpus()[0].driver) == ({}, None)
    cluster.fault("a", "network-driver-late", clear=True)
    eventually(lambda: cluster.offered("a"), {GPU: 1})
    cluster.fault("a", "network-driver-late")
    eventually(lambda: cluster.condition("a", "GPUReady")["reason"], "PeerMemoryMissing")
    cluster.fault("a", "network-driver-late", clear=True)
    eventually(lambda: cluster.offered("a"), {GPU: 1})
