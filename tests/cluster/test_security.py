"""What a node can do with its agent's token, against the installed chart and the real controller.

The node `honest` has a real agent. The others have none: the tests hold their agents' tokens.
"""

import json

import pytest

from gpusteward.api.meta import timestamp
from gpusteward.kube.kinds import RESOURCE_SLICE
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab, LabError
from gpusteward_lab.workloads import SHELL, pod
from tests.admin import Cluster
from tests.claims import needs_dra
from tests.support import eventually

GPU, OURS = "nvidia.com/gpu", "--namespace=gpusteward"
READY = {"type": "GPUReady", "status": "True", "reason": "Proven", "message": "so I say"}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    lab = Lab.up(home, [parse_node("honest=t4")], light=True, tied=True)
    yield lab
    lab.down()


@pytest.fixture
def cluster(control_plane):
    cluster = Cluster(control_plane)
    yield cluster
    cluster.kubectl("delete", "deployments,pods", "--all", "--force")


class Liar:
    def __init__(self, cluster, name, folder):
        self.cluster, self.name, self._kubeconfig = cluster, name, folder / name
        [agent] = eventually(lambda: cluster.operator_pods("agent", name))
        self.pod = agent["metadata"]["name"]
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        cluster.kubectl(
            "patch", "pod", self.pod, OURS, "--subresource=status", "-p", json.dumps(ready)
        )
        self.sign_in("--bound-object-kind=Pod", f"--bound-object-name={self.pod}")

    def sign_in(self, *binding):
        self.cluster.lab.sign_in(self._kubeconfig, "gpusteward-agent", OURS, *binding)

    def kubectl(self, *args, **options):
        return self.cluster.kubectl(f"--kubeconfig={self._kubeconfig}", *args, **options)

    def put(self, node, **parts):
        """Write to a GPUNode's status, and return the generation that it answers."""
        found = self.cluster.get("gpunode", node)
        generation = found["metadata"]["generation"]
        found["metadata"] |= parts.pop("metadata", {})
        found |= parts
        found["status"] = found.get("status", {}) | {"observedGeneration": generation}
        path = f"--raw=/apis/gpusteward.io/v1alpha1/gpunodes/{node}/status"
        try:
            self.kubectl("replace", path, "--filename=-", input=json.dumps(found))
        except LabError as error:
            if "Conflict" not in str(error):
                raise
            return None
        return generation

    def report(self, **status):
        conditions = [READY, *status.pop("conditions", ())]
        status["conditions"] = [
            condition | {"lastTransitionTime": timestamp()} for condition in conditions
        ]
        status |= {"bootID": "boot", "state": "success"}
        eventually(lambda: self.put(self.name, status=status))

    def stage_after(self, **status):
        """Answer the latest request, as an agent keeps doing, and return the grant's stage."""
        self.report(**status)
        return self.cluster.stage(self.name)


@pytest.fixture
def liars(cluster, register, tmp_path):
    names = ("one", "two")
    for name in names:
        register(name, {"kubernetes.io/hostname": name}, nodeInfo={"bootID": "boot"})
    yield [Liar(cluster, name, tmp_path) for name in names]
    cluster.kubectl("delete", "nodes", *names)
    for name in names:
        cluster.kubectl("delete", "pods", OURS, f"--field-selector=spec.nodeName={name}", "--force")
    eventually(lambda: len(cluster.get("gpunodes")["items"]), 1)


def test_an_agent_writes_its_own_status_and_no_other(cluster, liars):
    liar = liars[0]
    liar.report(summary="9/9")
    assert cluster.report("one")["summary"] == "9/9"
    for victim in ("honest", "two"):
        with pytest.raises(LabError, match="only on the node that its pod runs on"):
            eventually(lambda node=victim: liar.put(node, status={"summary": "0/9"}))
    liar.sign_in()  # a token of the same account that names no pod
    with pytest.raises(LabError, match="only on the node that its pod runs on"):
        liar.report()


def test_an_agent_changes_no_spec_no_node_and_no_pod(cluster, liars):
    liar = liars[0]
    smuggled = {"spec": {"paused": True}, "metadata": {"labels": {"mine": "true"}}}
    eventually(lambda: liar.put("one", **smuggled))
    stored = cluster.get("gpunode/one")
    assert (stored["spec"].get("paused", False), stored["metadata"].get("labels")) == (False, None)

    def rights(account):
        listed = cluster.kubectl("auth", "can-i", "--list", OURS, f"--as={account}")
        return {" ".join(line.split()) for line in listed.splitlines()}

    prefix = "system:serviceaccount:gpusteward"
    assert rights(f"{prefix}:gpusteward-agent") - rights(f"{prefix}:anybody") == {
        "gpunodes.gpusteward.io [] [] [list watch]",
        "gpunodes.gpusteward.io/status [] [] [update]",
        "resourceslices.resource.k8s.io [] [] [list watch create update delete]",
        "resourceclaims.resource.k8s.io [] [] [get]",
        "securitycontextconstraints.security.openshift.io [] [privileged] [use]",
    }
    for path in (
        "apis/gpusteward.io/v1alpha1/gpunodes/one",
        "api/v1/nodes/one",
        "api/v1/nodes/one/status",
    ):
        body = cluster.kubectl("get", f"--raw=/{path}")
        with pytest.raises(LabError, match="Forbidden"):
            liar.kubectl("replace", f"--raw=/{path}", "--filename=-", input=body)


@needs_dra
def test_an_agent_affects_its_own_nodes_slices_and_no_others(cluster, liars):
    def slice_of(name, node="one", pool=None, driver="gpusteward.io"):
        pool = {"name": pool or node, "generation": 1, "resourceSliceCount": 1}
        where = {"nodeName": node} if node else {"allNodes": True}
        spec = {"driver": driver, "pool": pool, "devices": [{"name": "gpu"}], **where}
        return json.dumps({**RESOURCE_SLICE.header, "metadata": {"name": name}, "spec": spec})

    liar, refusal = liars[0], "only gpusteward's slices of the node that its pod runs on"
    liar.kubectl("create", "--filename=-", input=slice_of("own", pool="one/0000-19-00-0"))
    for forged in (
        slice_of("forged", node="two"),
        slice_of("forged", pool="two"),
        slice_of("forged", pool="one-more"),
        slice_of("forged", node="", pool="one"),
        slice_of("forged", driver="gpu.nvidia.com"),
    ):
        with pytest.raises(LabError, match=refusal):
            liar.kubectl("create", "--filename=-", input=forged)

    path = RESOURCE_SLICE.path("own")
    body = cluster.kubectl("get", f"--raw={path}")
    with pytest.raises(LabError, match=refusal):
        liars[1].kubectl("replace", f"--raw={path}", "--filename=-", input=body)
    with pytest.raises(LabError, match=refusal):
        liars[1].kubectl("delete", f"--raw={path}")
    liar.kubectl("delete", f"--raw={path}")


def test_a_lie_sets_no_foreign_label_annotation_condition_or_capacity(cluster, liars):
    foreign = {
        "node-role.kubernetes.io/control-plane": "",
        "kubernetes.io/hostname": "honest",
        "gpusteward.io/mode": "vm-passthrough",
        "gpusteward.io/deploy.nvidia-driver": "true",
        "gpusteward.io/keep.nvidia-driver": "true",
        "nvidia.com/mig.config": "all-1g.5gb",
        "nvidia.com/gpu.family": "not a label's value",
    }
    liars[0].report(
        labels=foreign | {"nvidia.com/gpu.product": "Mine"},
        annotations={"gpusteward.io/drain": "0000:17:00.0"},
        conditions=[READY | {"type": "Ready", "status": "False"}, READY | {"type": "Trusted"}],
        resources=[
            {"name": name, "capacity": 999, "allocatable": 999, "confirmed": name}
            for name in ("cpu", "pods", "example.com/licence", GPU)
        ],
    )
    eventually(lambda: cluster.labels("one").get("nvidia.com/gpu.product"), "Mine")
    node = cluster.get("node/one")
    assert not foreign.items() & node["metadata"]["labels"].items()
    assert "gpusteward.io/drain" not in node["metadata"].get("annotations", {})
    assert node["status"]["allocatable"] == {"cpu": "8", "memory": "8Gi", "pods": "50", GPU: "999"}
    assert node["status"]["capacity"] == {GPU: "999"}
    held = {
        condition["type"]
        for condition in node["status"]["conditions"]
        if condition["status"] == "True"
    }
    assert held == {"Ready", "GPUReady"}


@pytest.mark.parametrize("stranded", [False, True])
def test_a_lie_evicts_only_gpu_pods_of_its_own_node(cluster, liars, stranded):
    ruthless = {"force": True, "jobs": "Evict"}
    cluster.set_policy({"disruption": ruthless, "healing": {"forceAfter": "1s"}})
    cluster.hold("elsewhere", {GPU: 1}, "honest")
    for name, limits in (("no-gpu", {"cpu": 1}), ("own", {GPU: 1})):
        manifest = pod(name, SHELL, limits)
        manifest["spec"]["nodeName"] = "one"
        cluster.create(manifest)
        started = json.dumps({"status": {"phase": "Running", "startTime": timestamp()}})
        cluster.kubectl("patch", "pod", name, "--subresource=status", "-p", started)

    named = ["default/elsewhere", "default/no-gpu", f"gpusteward/{liars[1].pod}", "default/own"]
    ask = {"id": "a", "cause": "spite", "gpus": [], "pods": named, "withdrawn": True, "idle": True}
    claims = {"repair": True, "stranded": named} if stranded else {}
    # Nothing is cleared until every pod that the controller takes for a holder has gone.
    eventually(lambda: liars[0].stage_after(ask=ask | claims), "Cleared")
    left = {pod["metadata"]["name"] for pod in cluster.get("pods")["items"]}
    assert left == {"elsewhere", "no-gpu"}
    assert "deletionTimestamp" not in cluster.get("pod", liars[1].pod, OURS)["metadata"]
    assert cluster.events("one", "GPUPodDeleted" if stranded else "GPUPodEvicted")


def test_a_lie_takes_no_place_beyond_the_budget(cluster, liars):
    urgent = {"cause": "haste", "gpus": [], "withdrawn": True, "idle": True, "begun": True}
    first, second = liars
    eventually(lambda: first.stage_after(ask=urgent | {"id": "a"}), "Cleared")
    for id in "abc":
        second.report(ask=urgent | {"id": id, "repair": True})
        eventually(lambda: cluster.get("gpunode/two")["spec"].get("grant", {}).get("id"), id)
        assert cluster.stage("two") == "Queued"
    first.report()
    eventually(lambda: second.stage_after(ask=urgent | {"id": "c"}), "Cleared")


def test_the_controller_creates_pods_and_config_maps_only_in_its_own_namespace(cluster):
    def rights(namespace):
        account = "--as=system:serviceaccount:gpusteward:gpusteward-controller"
        listed = cluster.kubectl("auth", "can-i", "--list", f"--namespace={namespace}", account)
        rows = (line.split(None, 3) for line in listed.splitlines())
        return {
            (row[0], verb)
            for row in rows
            if row[0] in ("pods", "pods/exec", "configmaps", "secrets") and row[2] == "[]"
            for verb in row[3].strip("[]").split()
        }

    anywhere = {("pods", verb) for verb in ("list", "watch", "delete")}
    at_home = {("pods", "create"), *(("configmaps", verb) for verb in ("list", "watch", "create"))}
    assert (rights("default"), rights("gpusteward")) == (anywhere, anywhere | at_home)


def test_the_controller_passes_the_restricted_profile_and_the_agent_does_not(cluster):
    cluster.kubectl("create", "namespace", "strict")
    cluster.kubectl("label", "namespace/strict", "pod-security.kubernetes.io/enforce=restricted")
    eventually(lambda: cluster.get("serviceaccounts", "--namespace=strict")["items"])

    def admit(component):
        spec = cluster.operator_pods(component)[0]["spec"]
        spec |= {"serviceAccountName": "default", "serviceAccount": "default"}
        del spec["priorityClassName"], spec["priority"]  # this namespace has no quota for them
        metadata = {"name": component, "namespace": "strict"}
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        cluster.kubectl("create", "--dry-run=server", "--filename=-", input=json.dumps(manifest))

    admit("controller")
    with pytest.raises(LabError, match="violates PodSecurity"):
        admit("agent")
