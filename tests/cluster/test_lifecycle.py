"""Coming, upgrading and leaving, under a running GPU pod: with Helm, and with kubectl alone."""

import json

import pytest
import yaml

from gpusteward_lab.lab import Lab
from tests.admin import Cluster
from tests.support import CHECKOUT, eventually

CHART = str(CHECKOUT / "charts/gpusteward")
RELEASE = ("gpusteward", CHART, "--namespace=gpusteward")
IMAGE = "--set=image.repository=lab.local,image.version=dev"
GPU, SLICE = "nvidia.com/gpu", "mig=3g.40gb:2"


@pytest.fixture
def cluster(tmp_path):
    lab = Lab.up(tmp_path, [], light=True, install=False, tied=True)
    try:
        cluster = Cluster(lab)
        cluster.apply((CHECKOUT / "examples/gitops/namespace.yaml").read_text())
        yield cluster
    finally:
        lab.down()


def marks(cluster, name):
    """Return all that a node has from anybody but Kubernetes."""
    node = cluster.get("node", name)
    keys = (*node["metadata"]["labels"], *node["metadata"].get("annotations", {}))
    conditions = (
        condition["type"]
        for condition in node["status"]["conditions"]
        if "GPU" in condition["type"]
    )
    found = {*keys, *cluster.taints(name), *conditions}
    return {item for item in found if "kubernetes.io/" not in item}


def age_the_crd(cluster):
    """Take a field away, as if an earlier release had installed it."""
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/resourceNames"
    patch = json.dumps([{"op": "remove", "path": field}])
    cluster.kubectl("patch", "crd/gpupolicies.gpusteward.io", "--type=json", "-p", patch)


def has_the_field(cluster):
    [version] = cluster.get("crd/gpupolicies.gpusteward.io")["spec"]["versions"]
    return (
        "resourceNames" in version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    )


def agent_args(cluster, node):
    pods = cluster.operator_pods("agent", node)
    return [arg for pod in pods for arg in pod["spec"]["containers"][0]["args"]]


def test_helm_moves_in_node_by_node_upgrades_and_leaves_no_mark(cluster):
    cluster.join(f"a=a100,{SLICE}", labels={"move": "yes", "nvidia.com/gpu.present": "true"})
    cluster.join("b=t4")
    own = {node: marks(cluster, node) for node in "ab"}
    helm = cluster.lab.helm
    theirs = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    cluster.create(theirs | {"metadata": {"name": "nvidia"}})
    values = "--set-string=policy.nodeSelector.move=yes", "--set=runtimeClass.create=true"
    helm("install", *RELEASE, IMAGE, *values)
    eventually(lambda: cluster.offered("a"), {GPU: 2})
    cluster.settle()
    assert (marks(cluster, "b"), cluster.operator_pods("agent", "b")) == (own["b"], [])
    cluster.hold("job", {GPU: 1}, "a")
    container = cluster.container("job")

    [agent] = cluster.operator_pods("agent", "a")
    cluster.label("b", "move=yes")
    eventually(lambda: cluster.offered("b"), {GPU: 1})
    cluster.label("b", "move-")
    eventually(lambda: marks(cluster, "b") == own["b"] and not cluster.operator_pods("agent", "b"))
    eventually(lambda: cluster.offered("b") == {})
    assert cluster.operator_pods("agent", "a")[0]["metadata"]["uid"] == agent["metadata"]["uid"]

    age_the_crd(cluster)
    new = "policy.resourceNames[0].model=none,policy.resourceNames[0].name=nvidia.com/none"
    helm("upgrade", *RELEASE, "--reuse-values", f"--set=logLevel=debug,{new}")
    assert cluster.get("gpupolicy/default")["spec"]["resourceNames"]
    eventually(lambda: "--log-level=debug" in agent_args(cluster, "a"))
    cluster.settle()

    cluster.set_policy({"validation": {"taint": True}})
    cluster.kubectl("taint", "node", "a", "example.com/mine:PreferNoSchedule")
    cluster.fault("a", "version-mismatch")
    eventually(lambda: len(cluster.taints("a")), 2)
    helm("uninstall", "gpusteward", "--namespace=gpusteward")
    eventually(lambda: not cluster.get("pods,daemonsets", "--namespace=gpusteward")["items"])
    assert marks(cluster, "a") == own["a"] | {"example.com/mine"}
    assert cluster.get("gpunodes")["items"] == []
    assert cluster.get("runtimeclass/nvidia")["handler"] == "nvidia"
    assert cluster.container("job") == container
    assert cluster.lab.hardware("a").journal() == []


@pytest.mark.release
def test_an_uninstall_leaves_a_driver_and_a_new_install_takes_it_back(cluster):
    driver = "enabled=true", "repository=lab.local", "image=nvidia-driver", "version=dev"
    values = (
        IMAGE,
        *(f"--set=policy.operands.nvidia-driver.{daemon_set}" for daemon_set in driver),
    )
    cluster.join("a=t4,driver=container")
    cluster.lab.helm("install", *RELEASE, *values)
    eventually(lambda: cluster.offered("a"), {GPU: 1})
    cluster.hold("job", {GPU: 1}, "a")
    [before], journal = cluster.operator_pods("nvidia-driver"), cluster.lab.hardware("a").journal()

    cluster.lab.helm("uninstall", "gpusteward", "--namespace=gpusteward")
    eventually(lambda: not cluster.operator_pods("agent"))
    assert {mark.partition(".nvidia")[0] for mark in marks(cluster, "a")} == {
        "gpusteward.io/deploy",
        "gpusteward.io/keep",
        "gpusteward.io/build",
    }
    cluster.lab.helm("install", *RELEASE, *values)
    cluster.reaches("a", "container")
    cluster.settle()
    [after] = cluster.operator_pods("nvidia-driver")
    assert (after["metadata"]["uid"], cluster.phase("job")) == (
        before["metadata"]["uid"],
        "Running",
    )
    assert cluster.lab.hardware("a").journal() == journal


@pytest.mark.release
def test_a_template_that_is_applied_installs_and_upgrades(cluster):
    def deliver(*values):
        rendered = cluster.lab.helm("template", *RELEASE, IMAGE, *values, "--kube-version=1.34.0")
        cluster.apply(rendered)
        jobs = [e["metadata"]["name"] for e in yaml.safe_load_all(rendered) if e["kind"] == "Job"]
        wait = ("wait", "--for=condition=Complete", "--namespace=gpusteward", "--timeout=90s")
        cluster.kubectl(*wait, *(f"job/{name}" for name in jobs))

    autoscaler = CHECKOUT / "examples/gitops/cluster-autoscaler.yaml"
    taint = yaml.safe_load(autoscaler.read_text())["policy"]["validation"]["taintKey"]
    cluster.join("a=t4", taints=[f"{taint}:NoSchedule"])
    cluster.kubectl("apply", "--server-side", "--filename", f"{CHART}/crds")
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    deliver(f"--values={autoscaler}")
    cluster.hold("job", {GPU: 1}, "a")
    container = cluster.container("job")

    age_the_crd(cluster)
    deliver(f"--values={autoscaler}", "--set=logLevel=debug,logFormat=text")
    eventually(lambda: "--log-level=debug" in agent_args(cluster, "a"))
    cluster.settle()
    assert has_the_field(cluster)
    assert (cluster.container("job"), cluster.offered("a")) == (container, {GPU: 1})
