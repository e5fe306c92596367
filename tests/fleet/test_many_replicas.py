"""The largest offer that a node can make, asked for in one edit while pods wait."""

import json

import pytest

from gpusteward_lab.workloads import SHELL, pod
from tests.support import eventually

SHARED = "nvidia.com/slice"


@pytest.mark.release
def test_no_waiting_pod_fails_admission_while_112_instances_get_256_replicas_each(cluster):
    cluster.join_settled("a=h100:16")
    pods = (pod(f"p{n}", SHELL, {SHARED: 1}, command=["sleep", "3600"]) for n in range(100))
    cluster.apply("".join(map(json.dumps, pods)))
    rule = {"mig": {"devices": {"1g.10gb": 7}}, "replicas": 256, "resourceName": SHARED}
    kind = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    cluster.create(kind | {"metadata": {"name": "dense"}, "spec": {"gpus": [rule]}})
    cluster.label("a", "gpusteward.io/profile=dense")

    def phases():
        found = {pod["status"]["phase"] for pod in cluster.get("pods")["items"]}
        assert "Failed" not in found
        return found

    eventually(phases, {"Running"}, timeout=300)
    eventually(lambda: cluster.offered("a"), {SHARED: 16 * 7 * 256})
