"""An upgrade from the last release to the working tree, on full nodes that are at work.

The fixture `upgrade` installs the release, gives the nodes work, and upgrades once. The first tests
judge what it has recorded. The last ones go on to use the cluster, so their order matters.
Whatever happens, the objects, their histories and the logs stay in the fixture's `evidence` folder.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
import yaml

from gpusteward.kube import kinds
from gpusteward_lab import operands, workloads
from gpusteward_lab.cluster import readiness
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab
from gpusteward_lab.subprocesses import run
from tests import artifacts
from tests.admin import Cluster
from tests.claims import ON_DEMAND, Claims, needs_dra
from tests.support import CHECKOUT, eventually, gpusteward

pytestmark = [pytest.mark.release, needs_dra]

RELEASE = "842554a7bb5cee30ad8d68255ed38410243e55bf"
CHART = "charts/gpusteward"
NEW_IMAGE = f"{workloads.REPOSITORY}/gpusteward:dev"  # the lab makes it of the working tree
NAMESPACE = "--namespace=gpusteward"
WATCHED = (kinds.NODE, kinds.GPU_NODE, kinds.POD, kinds.RESOURCE_SLICE)

GPU, AMD = "nvidia.com/gpu", "amd.com/gpu"
HALF, SMALL, DOUBLE = (f"nvidia.com/mig-{size}" for size in ("3g.40gb", "1g.10gb", "2g.20gb"))

# On node a, GPU 0 has a MIG layout, 1 and 2 are partitioned on demand, and 3 and 4 are whole.
# The layout is there from the boot: the release needs a second try for each instance that it makes.
NODES = {"a": "a100:3+t4:2,mig=3g.40gb+1g.10gb:2", "b": "t4:2+mi210,driver=container"}
QUARANTINED = 4
OFFERED = {"a": {GPU: 1, HALF: 1, SMALL: 2}, "b": {GPU: 2, AMD: 1}}
VALUES = [
    "policy.validation.interval=1h",
    "policy.healing.maxFlaps=1",
    *operands.chart_values(drivers=True),
]
# The lab admits critical pods only under a quota, as GKE does, and the release's chart has none.
QUOTA = """
apiVersion: v1
kind: ResourceQuota
metadata: {name: lab}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
"""

# Each pod's node and resource. The last has a claim.
PODS = {
    "whole": ("a", GPU),
    "mig": ("a", HALF),
    "on-driver-container": ("b", GPU),
    "amd": ("b", AMD),
    "claimed": ("a", None),
}
# The container ends, and is seen to restart, if its device fails it even once.
WORK = "while vectoradd; do sleep 3; done"

PRINT_SOURCE_DIGEST = """
import gpusteward, hashlib, pathlib
files = sorted(pathlib.Path(gpusteward.__file__).parent.rglob("*.py"))
print(hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest())
"""


@dataclass
class Snapshot:
    """The cluster and its simulated hardware at one moment."""

    code: dict  # the source digests of the agents' and the controller's pods, by component
    crds: dict  # the schemas, by name
    pods: dict  # `identities` of the workloads
    drivers: dict  # likewise, of the driver's pods
    slices: dict  # the names of each ResourceSlice's devices
    writes: dict  # from here on by node: the simulator's journal
    modules: dict  # each with a number that is new at every load
    setups: dict  # each GPU's binding, resets and MIG instances
    offered: dict
    prepared: dict  # the claims in the agent's state file
    reports: dict  # the GPUNode's status


@dataclass
class Upgrade:
    """What was recorded of the upgrade."""

    cluster: Cluster
    release: Path  # the folder with its files
    before: Snapshot
    after: Snapshot
    history: dict  # by kind: every version of every object, in the API server's order

    def versions(self, kind, name):
        return [item for item in self.history[kind] if item["metadata"]["name"] == name]


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory, request):
    # First, so that a clone without the commit is an error even where full nodes would be skipped.
    release = artifacts.export_commit(RELEASE, tmp_path_factory.mktemp("release"))
    request.getfixturevalue("full_nodes")
    evidence = tmp_path_factory.mktemp("evidence")
    print(f"The evidence is in {evidence}")
    image, chart = artifacts.image_of_commit(RELEASE, release), release / CHART
    (chart / "templates/lab-quota.yaml").write_text(QUOTA)
    home = tmp_path_factory.mktemp("lab")
    lab = Lab.up(home, [], helm_values=VALUES, image=image, chart=chart, tied=True)
    with contextlib.ExitStack() as stack:
        stack.callback(lab.down)
        cluster = Cluster(lab)
        stack.callback(save_evidence, cluster, evidence / "end")
        put_to_work(cluster)
        before = take_snapshot(cluster, evidence / "before")
        with watching(lab, evidence) as history:
            upgrade_to_working_tree(cluster)
            after = take_snapshot(cluster, evidence / "after")
        yield Upgrade(cluster, release, before, after, history)


def put_to_work(cluster):
    """Give the release its nodes, a MIG layout, a quarantined GPU, a claim and running pods."""
    cluster.join(f"b={NODES['b']}")
    Claims(cluster).join(f"a={NODES['a']}", *rules({"3g.40gb": 1, "1g.10gb": 2}))
    cluster.lab.wait_settled()

    # The second failure is one more than maxFlaps. The GPU then works, so only its record bars it.
    cluster.fault("a", "xid:119", QUARANTINED)
    eventually(lambda: cluster.events("a", "GPURepaired"))
    cluster.fault("a", "xid:119", QUARANTINED)
    eventually(lambda: is_quarantined(cluster.report("a")))
    cluster.fault("a", "xid:119", QUARANTINED, clear=True)
    eventually(lambda: {node: cluster.offered(node) for node in NODES}, OFFERED)

    Claims(cluster).template("double", 'gpu.profile == "2g.20gb"')
    for name, (node, resource) in PODS.items():
        limits = {resource: 1} if resource else {}
        pod = workloads.pod(name, workloads.VECTORADD, limits, command=["sh", "-c", WORK])
        spec = pod["spec"] if resource else workloads.claiming(pod["spec"], "double")
        placement = {"restartPolicy": "Always", "nodeSelector": {"kubernetes.io/hostname": node}}
        cluster.create(pod | {"spec": spec | placement})
    eventually(lambda: {cluster.phase(name) for name in PODS}, {"Running"})
    eventually(lambda: holders(cluster.report(node) for node in NODES), set(PODS))
    cluster.lab.wait_settled()


def rules(devices):
    """Return the rules of node a's profile, with these MIG devices on GPU 0."""
    layout = {"select": {"index": [0]}, "mig": {"devices": devices}}
    return layout, {"select": {"index": [1, 2]}, **ON_DEMAND}


def upgrade_to_working_tree(cluster):
    """Upgrade as the manual says: the command that installed, with the new chart and image."""
    lab, wait = cluster.lab, "--timeout=180s"
    values = lab.logs / "values.yaml"
    values.write_text(lab.helm("get", "values", "gpusteward", NAMESPACE, "--output=yaml"))
    lab.helm(
        *("upgrade", "--install", "gpusteward", str(CHECKOUT / CHART), NAMESPACE),
        *("--create-namespace", f"--values={values}", "--set=image.version=dev"),
    )
    cluster.kubectl("wait", "--for=condition=Settled", "gpupolicy/default", wait)

    def images():
        pods = (*cluster.operator_pods("agent"), *cluster.operator_pods("controller"))
        return {pod["spec"]["containers"][0]["image"] for pod in pods}

    eventually(images, {NEW_IMAGE}, timeout=180)
    cluster.kubectl("rollout", "status", "daemonset/gpusteward-agent", NAMESPACE, wait)
    cluster.settle()


@contextlib.contextmanager
def watching(lab, folder):
    """Yield a dictionary that is filled, when the block ends, with each kind's history."""
    history = {}
    files = {kind: folder / f"{kind.plural}.jsonl" for kind in WATCHED}
    with contextlib.ExitStack() as stack:
        watches = []
        for kind, file in files.items():
            argv, env = lab.client("kubectl", ["get", f"--raw={kind.path()}?watch=true"])
            # The API server ends a kind's watches when its CRD is updated, so each starts again.
            command = ["sh", "-c", 'while "$@"; do :; done', "sh", *argv]
            output = stack.enter_context(file.open("w"))
            watch = subprocess.Popen(command, env=env, stdout=output, process_group=0)
            watches.append(stack.enter_context(watch))
            stack.callback(os.killpg, watch.pid, signal.SIGTERM)
        eventually(lambda: all(file.stat().st_size for file in files.values()))
        yield history
        assert [watch.poll() for watch in watches] == [None] * len(watches), "a watch has failed"
    for kind, file in files.items():
        *lines, _unfinished = file.read_text().split("\n")
        events = map(json.loads, lines)
        history[kind] = [event["object"] for event in events if event["type"] != "ERROR"]


def take_snapshot(cluster, folder):
    """Return a Snapshot, and save it with the other evidence."""
    hardware = {node: cluster.lab.hardware(node) for node in NODES}

    def source_digests(component):
        pods = (pod["metadata"]["name"] for pod in cluster.operator_pods(component))
        command = ("--", "python3", "-c", PRINT_SOURCE_DIGEST)
        return [cluster.kubectl("exec", NAMESPACE, pod, *command) for pod in pods]

    def prepared(node):
        state = json.loads(cluster.on(node, "cat", "/var/lib/gpusteward/state.json"))
        claims = state["memory"].get("claims", {})
        return {uid: (claim["key"], claim["picks"]) for uid, claim in claims.items()}

    snapshot = Snapshot(
        code={component: source_digests(component) for component in ("agent", "controller")},
        crds=schemas(cluster.get("customresourcedefinitions")["items"]),
        pods=identities(cluster.get("pods")["items"]),
        drivers=identities(cluster.operator_pods("nvidia-driver")),
        writes={node: hardware[node].journal() for node in NODES},
        modules={node: hardware[node].modules() for node in NODES},
        setups={
            node: [(gpu.setup, gpu.instances) for gpu in hardware[node].ground_truth().gpus]
            for node in NODES
        },
        offered={node: cluster.offered(node) for node in NODES},
        slices=dict(map(listed_devices, cluster.get("resourceslices")["items"])),
        prepared={node: prepared(node) for node in NODES},
        reports={node: cluster.report(node) for node in NODES},
    )
    save_evidence(cluster, folder)
    (folder / "snapshot.json").write_bytes(msgspec.json.encode(snapshot))
    return snapshot


def save_evidence(cluster, folder):
    """Save the objects, and the logs of the operator's pods and of the lab's own processes."""
    shutil.copytree(cluster.lab.logs, folder)
    objects = "nodes,gpunodes,gpupolicies,pods,daemonsets,resourceclaims,resourceslices,events"
    commands = {"objects.yaml": ("get", objects, "--all-namespaces", "--output=yaml")}
    for pod in cluster.get("pods", NAMESPACE)["items"]:
        name = pod["metadata"]["name"]
        commands[f"{name}.log"] = ("logs", NAMESPACE, name, "--all-containers")
    for file, command in commands.items():
        with contextlib.suppress(LabError):  # a pod may not have started, or may be gone
            (folder / file).write_text(cluster.kubectl(*command))


def schemas(crds):
    return {
        crd["metadata"]["name"]: [version["schema"] for version in crd["spec"]["versions"]]
        for crd in crds
    }


def identities(pods):
    """Return, by each pod's name, all that changes when it is evicted, replaced or restarted."""
    return {
        pod["metadata"]["name"]: (
            pod["metadata"]["uid"],
            pod["metadata"].get("deletionTimestamp"),
            [
                (container["containerID"], container["restartCount"], list(container["state"]))
                for container in pod["status"]["containerStatuses"]
            ],
        )
        for pod in pods
    }


def listed_devices(resource_slice):
    devices = resource_slice["spec"].get("devices") or ()
    return resource_slice["metadata"]["name"], {device["name"] for device in devices}


def holders(reports):
    gpus = (gpu for report in reports for gpu in report["gpus"])
    return {pod.removeprefix("default/") for gpu in gpus for pod in gpu.get("holders", ())}


def is_quarantined(report):
    gpu = report["gpus"][QUARANTINED]
    healthy = any(device.get("healthy") for device in gpu.get("devices", ()))
    return gpu.get("repairs", {}).get("quarantined", False) and not healthy


def counts(node, field):
    """Return a Node's `capacity` or `allocatable` of GPU resources, less those that are 0."""
    resources = node["status"][field].items()
    return {name: int(count) for name, count in resources if "/" in name and count != "0"}


def revision(item):
    """Return an object's resourceVersion. With one etcd, these order the writes to all kinds."""
    return int(item["metadata"]["resourceVersion"])


def works_on_its_device(cluster, pod):
    """Return whether a new process in the pod passes, on the device that the pod began with."""
    output = cluster.kubectl("exec", pod, "--", "vectoradd")
    return "Test PASSED" in output and cluster.kubectl("logs", pod).startswith(output)


def test_a_clone_without_the_release_is_an_error(tmp_path):
    run(["git", "init", tmp_path])
    with pytest.raises(LabError, match=f"cannot read commit {RELEASE}.*git fetch --unshallow"):
        artifacts.export_commit(RELEASE, tmp_path, repository=tmp_path)


def test_the_release_ran_before_and_the_working_tree_runs_after(upgrade):
    for snapshot, tree in ((upgrade.before, upgrade.release), (upgrade.after, CHECKOUT)):
        digest = run([sys.executable, "-c", PRINT_SOURCE_DIGEST], cwd=tree / "src")
        assert snapshot.code == {"agent": [digest] * len(NODES), "controller": [digest]}
        files = (tree / CHART / "crds").glob("*.yaml")
        assert snapshot.crds == schemas(yaml.safe_load(file.read_text()) for file in files)
    assert upgrade.before.code != upgrade.after.code


def test_no_pod_is_disturbed(upgrade):
    assert upgrade.before.pods.keys() == PODS.keys()
    assert upgrade.after.pods == upgrade.before.pods
    assert [pod for pod in PODS if not works_on_its_device(upgrade.cluster, pod)] == []
    assert holders(upgrade.after.reports.values()) == set(PODS)


def test_no_hardware_is_written_to(upgrade):
    before, after = upgrade.before, upgrade.after
    assert any("CreateGpuInstance" in write.path for write in before.writes["a"])
    new_writes = {node: after.writes[node][len(before.writes[node]) :] for node in NODES}
    assert new_writes == {"a": [], "b": []}
    assert after.setups == before.setups


def test_no_node_asks_to_be_disrupted_or_is_tainted(upgrade):
    for gpu_node in upgrade.history[kinds.GPU_NODE]:
        assert (gpu_node["status"].get("ask"), gpu_node["spec"].get("grant")) == (None, None)
    assert [node["spec"] for node in upgrade.history[kinds.NODE] if "taints" in node["spec"]] == []


def test_the_driver_is_not_rolled(upgrade):
    [driver] = upgrade.before.drivers
    assert upgrade.after.drivers == upgrade.before.drivers
    pods = (pod["metadata"] for pod in upgrade.history[kinds.POD])
    assert {pod["name"] for pod in pods if "nvidia-driver" in pod["name"]} == {driver}
    assert "nvidia" in upgrade.before.modules["b"]
    assert upgrade.after.modules == upgrade.before.modules


@pytest.mark.parametrize("name", NODES)
def test_allocatable_drops_only_while_the_nodes_agent_is_replaced(upgrade, name):
    """The kubelet counts no device of a plugin that has hung up, so that one dip is its own."""
    nodes = upgrade.versions(kinds.NODE, name)
    agents = [
        pod
        for pod in upgrade.history[kinds.POD]
        if pod["metadata"]["name"].startswith("gpusteward-agent-")
        if pod["spec"].get("nodeName") == name
    ]
    stopped_at = min(revision(pod) for pod in agents if "deletionTimestamp" in pod["metadata"])
    ready_at = min(
        revision(pod)
        for pod in agents
        if pod["spec"]["containers"][0]["image"] == NEW_IMAGE
        if readiness.condition(pod, "Ready").get("status") == "True"
    )
    settled_at = min(
        revision(node)
        for node in nodes
        if revision(node) > ready_at
        if node["metadata"]["labels"]["gpusteward.io/state"] == "success"
    )
    for node in nodes:
        allocatable = counts(node, "allocatable")
        assert counts(node, "capacity") == counts(nodes[0], "capacity")
        assert all(count <= OFFERED[name].get(key, 0) for key, count in allocatable.items())
        assert allocatable == OFFERED[name] or stopped_at < revision(node) < settled_at
    assert upgrade.after.offered[name] == OFFERED[name]


def test_the_quarantine_stands(upgrade):
    assert upgrade.cluster.lab.hardware("a").usable(QUARANTINED)
    reports = [gpu_node["status"] for gpu_node in upgrade.versions(kinds.GPU_NODE, "a")]
    assert upgrade.after.reports["a"] in reports, "the watch has missed the upgrade"
    for report in reports:
        assert is_quarantined(report), report["gpus"][QUARANTINED]
    assert upgrade.after.reports["a"]["gpus"][QUARANTINED]["verdict"]["reason"] == "Quarantined"


def test_the_claim_stays_prepared(upgrade):
    before, after = upgrade.before, upgrade.after
    assert len(before.prepared["a"]) == 1
    assert after.prepared == before.prepared


def test_no_device_leaves_its_resource_slice(upgrade):
    slices = upgrade.before.slices
    assert any(slices.values())
    assert upgrade.after.slices == slices
    for name, devices in map(listed_devices, upgrade.history[kinds.RESOURCE_SLICE]):
        assert devices == slices.get(name)


def test_afterwards_the_old_pods_containers_can_restart(upgrade):
    """The kubelet gives a restarted container the devices and files that the release named."""
    cluster = upgrade.cluster
    outputs = {pod: cluster.kubectl("exec", pod, "--", "vectoradd") for pod in PODS}
    for pod in PODS:
        cluster.signal(cluster.get("pod", pod), "SIGKILL")

    def restarts():
        containers = map(cluster.container, PODS)
        return {(container["restartCount"], container["ready"]) for container in containers}

    eventually(restarts, {(1, True)})
    assert {pod: cluster.kubectl("exec", pod, "--", "vectoradd") for pod in PODS} == outputs


def test_afterwards_new_pods_run(upgrade):
    cluster = upgrade.cluster
    cluster.start("new-mig", {SMALL: 1})
    cluster.start("new-on-driver-container", {GPU: 1}, node="b")
    Claims(cluster).start("new-claimed", "double")
    for pod in ("new-mig", "new-on-driver-container", "new-claimed"):
        assert "Test PASSED" in cluster.output(pod)


def test_afterwards_a_relabel_changes_the_layout_and_spares_the_old_pods(upgrade):
    cluster = upgrade.cluster
    containers = [cluster.container(pod) for pod in PODS]
    Claims(cluster).profile("double", *rules({"3g.40gb": 1, "2g.20gb": 1}))
    cluster.label("a", "gpusteward.io/profile=double")
    Claims(cluster).applied("a", "double")
    assert cluster.offered("a") == {GPU: 1, HALF: 1, DOUBLE: 1}
    cluster.start("new-double", {DOUBLE: 1})
    assert "Test PASSED" in cluster.output("new-double")
    assert [cluster.container(pod) for pod in PODS] == containers


def test_afterwards_the_old_claim_and_the_quarantine_can_end(upgrade):
    cluster = upgrade.cluster
    cluster.kubectl("delete", "pod", "claimed")
    eventually(lambda: [Claims(cluster).instances("a", gpu) for gpu in (1, 2)], [0, 0])

    release = gpusteward("release", "a", f"--gpu={QUARANTINED}", KUBECONFIG=cluster.lab.kubeconfig)
    assert release.returncode == 0, release.stderr
    eventually(lambda: cluster.offered("a")[GPU], 2)
    assert identities(cluster.operator_pods("nvidia-driver")) == upgrade.before.drivers
