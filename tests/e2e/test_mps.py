"""MPS on a full node: the operand's real pod, its mounts, and pods that reach it."""

import pytest

from tests.support import eventually

pytestmark = pytest.mark.timeout(600)

OPERAND, GPU = "nvidia-mps-control-daemon", "nvidia.com/gpu"


def profile(name, *replicas):
    rules = [
        {"select": {"index": [index]}, "sharing": "mps", "replicas": count}
        for index, count in enumerate(replicas)
    ]
    header = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    return header | {"metadata": {"name": name}, "spec": {"gpus": rules}}


def apply(cluster, name):
    cluster.label("m", f"gpusteward.io/profile={name}")

    def progress():
        return cluster.labels("m").get("gpusteward.io/applied-profile") or cluster.waiting("m")

    eventually(progress, name, timeout=180)


def proofs(cluster):
    verdicts = (gpu.get("verdict", {}) for gpu in cluster.report("m")["gpus"])
    return {verdict["fingerprint"] for verdict in verdicts if verdict.get("result") == "Pass"}


def test_pods_share_gpus_through_the_operand_until_mps_ends(cluster):
    cluster.join("m=t4:2")
    cluster.set_policy({"operands": {OPERAND: {"enabled": True}}})
    cluster.reaches("m", "container")
    assert cluster.operands_on("m") == set()

    cluster.create(profile("shared", 2, 3))
    apply(cluster, "shared")
    assert (cluster.offered("m"), cluster.operands_on("m")) == ({GPU: 5}, {OPERAND})
    for gpu in cluster.report("m")["gpus"]:
        assert "through MPS" in gpu["verdict"]["message"]
    # The probe has left a server on each GPU, so only a client of that can have a context.
    # A share of a T4's 15360 MiB is a half or a third, whichever GPU the pod gets.
    for name, mib in (("client", 5000), ("greedy", 7700)):
        cluster.start(name, {GPU: 1}, node="m", env=[{"name": "RESERVE_MIB", "value": str(mib)}])
    assert "Test PASSED" in cluster.output("client")
    assert "cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY" in cluster.output("greedy", "Failed")
    astray = [{"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/nowhere"}]
    cluster.start("astray", {GPU: 1}, node="m", env=astray)
    assert "CUDA_ERROR_DEVICE_UNAVAILABLE" in cluster.output("astray", "Failed")

    before = proofs(cluster)
    cluster.restart(OPERAND, "m")
    eventually(lambda: len(proofs(cluster) - before), 2)
    eventually(lambda: cluster.offered("m"), {GPU: 5})
    cluster.start("user", {GPU: 1}, node="m", securityContext={"runAsUser": 65532})
    cluster.output("user")

    cluster.create(profile("whole"))
    apply(cluster, "whole")
    assert cluster.offered("m") == {GPU: 2}
    eventually(lambda: cluster.operands_on("m") == set())
    assert cluster.on("m", "ls", "-A", f"{cluster.lab.host_root}/run/gpusteward/mps") == ""
    cluster.start("alone", {GPU: 2}, node="m", env=[{"name": "RESERVE_MIB", "value": "7700"}])
    cluster.output("alone")
