"""Both releases of containerd, under the real kubelet."""

import pytest

GPU = "nvidia.com/gpu"


def runtime(cluster, node):
    return cluster.get("node", node)["status"]["nodeInfo"]["containerRuntimeVersion"]


@pytest.mark.parametrize(("node", "version"), [("a", "2."), ("b", "1.7."), ("c", "2.")])
def test_the_shared_cluster_has_both_releases(cluster, node, version):
    assert runtime(cluster, node).startswith(f"containerd://{version}")


def test_containerd_1_7_is_asked_about_cdi_and_runs_a_pod_from_the_spec(cluster):
    cluster.join("old=t4,containerd=1.7")
    cluster.settle()
    assert runtime(cluster, "old").startswith("containerd://1.7.")
    assert cluster.report("old")["injection"].startswith("cdi")
    cluster.start("add", {GPU: 1}, node="old")
    assert "Test PASSED" in cluster.output("add")
