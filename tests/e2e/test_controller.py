"""The controller under its real RBAC."""

import json

import pytest

from gpusteward_lab.lab import LabError
from tests.support import eventually

WRITES = ("create", "update", "patch", "delete")


def requests(cluster):
    """Return what the operator's service accounts have asked of the API server."""
    *lines, _unfinished = cluster.lab.audit_log.read_text().split("\n")
    return [line for line in map(json.loads, lines) if "objectRef" in line]


def written(cluster):
    return [
        request["objectRef"]["resource"]
        for request in requests(cluster)
        if request["verb"] in WRITES
    ]


def test_quiet_when_settled(cluster):
    cluster.probe_often()

    def through_a_round_of_probes():
        before = cluster.lab.hardware("a").launches()
        eventually(
            lambda: all(n > before[gpu] for gpu, n in cluster.lab.hardware("a").launches().items())
        )

    through_a_round_of_probes()  # lets the previous test's last writes pass
    already = len(written(cluster))
    through_a_round_of_probes()
    eventually(lambda: written(cluster)[already:].count("leases") >= 3)
    assert set(written(cluster)[already:]) == {"leases"}


def test_capacity_is_published_ahead_of_the_kubelet(cluster):
    def writer_of(count):
        def owners():
            node = cluster.get("node", "b", "--show-managed-fields")
            return node["status"]["allocatable"]["amd.com/gpu"] == count and {
                entry["manager"]
                for entry in node["metadata"]["managedFields"]
                if "f:amd.com/gpu" in entry["fieldsV1"].get("f:status", {}).get("f:allocatable", {})
            }

        return eventually(owners)

    # The kubelet's tick may come first by chance, but not three times running.
    writers = set()
    for gpu in range(3):
        cluster.fault("b", "off-bus", gpu)
        writers |= writer_of(str(7 - gpu))
    assert "gpusteward" in writers


def test_what_is_edited_or_deleted_by_hand_is_put_back(cluster):
    def most_unavailable():
        found = cluster.get("daemonset/gpusteward-agent", "--namespace=gpusteward")
        return found["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"]

    edit = '{"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 7}}}}'
    cluster.kubectl("patch", "daemonset/gpusteward-agent", "--namespace=gpusteward", "-p", edit)
    cluster.kubectl("patch", "gpunode/a", "--type=merge", "-p", '{"spec": {"injection": "envvar"}}')
    cluster.kubectl("label", "node", "b", "amd.com/gpu.vram-")
    cluster.kubectl("delete", "gpunode/c")
    eventually(most_unavailable, "10%")
    eventually(lambda: cluster.get("gpunode/a")["spec"]["injection"], "auto")
    eventually(lambda: cluster.labels("b").get("amd.com/gpu.vram"), "192G")
    eventually(lambda: len(cluster.get("gpunodes")["items"]), 3)
    eventually(lambda: cluster.report("c").get("summary"), "1/1")


@pytest.mark.release
def test_a_deleted_policy_freezes_the_nodes_as_they_are(cluster):
    policy, specs = cluster.get("gpupolicy/default"), cluster.get("gpunode/a")["spec"]
    agents = [pod["metadata"]["uid"] for pod in cluster.operator_pods("agent")]
    cluster.kubectl("delete", "gpupolicy/default")
    try:
        cluster.fault("b", "off-bus", 0)  # nodes are still checked, and still published
        eventually(lambda: cluster.condition("b", "GPUDegraded")["status"], "True")
        assert (cluster.get("gpunode/a")["spec"], cluster.allocatable("a")["nvidia.com/gpu"]) == (
            specs,
            8,
        )
        assert [pod["metadata"]["uid"] for pod in cluster.operator_pods("agent")] == agents
    finally:
        cluster.create(policy | {"metadata": {"name": "default"}})


@pytest.mark.release
def test_a_new_leader_carries_on(cluster):
    def leader():
        return cluster.get("lease/gpusteward", "--namespace=gpusteward")["spec"].get(
            "holderIdentity"
        )

    old = leader()
    cluster.signal(cluster.operator_pods("controller")[0], "SIGKILL")
    cluster.fault("c", "off-bus")
    eventually(lambda: cluster.condition("c", "GPUReady")["reason"], "OffBus")
    assert leader() not in (old, None)


@pytest.mark.parametrize(
    ("who", "question"),
    [
        ("agent", "patch nodes"),
        ("agent", "update gpunodes"),
        ("agent", "list pods"),
        ("agent", "get secrets"),
        ("controller", "get secrets"),
        ("controller", "delete nodes"),
        ("controller", "create pods"),
        ("controller", "patch daemonsets/another --namespace=kube-system"),
    ],
)
def test_least_privilege(lab, who, question):
    user = f"--as=system:serviceaccount:gpusteward:gpusteward-{who}"
    assert lab.kubectl("auth", "can-i", "watch", "gpunodes", user).strip() == "yes"
    with pytest.raises(LabError, match="status 1"):
        lab.kubectl("auth", "can-i", *question.split(), user)


def test_nothing_that_the_operator_asked_was_forbidden(cluster):
    answers = {
        request["requestURI"]: request.get("responseStatus", {}).get("code")
        for request in requests(cluster)
    }
    assert 200 in answers.values()
    assert [uri for uri, code in answers.items() if code == 403] == []
