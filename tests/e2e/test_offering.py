"""From hardware to a running pod."""

import json
import re

import pytest

from gpusteward_lab import operands
from tests.support import eventually, gpusteward

GPU = "nvidia.com/gpu"
NO_REFRESH = "; pods' linker caches are not refreshed"
LIST_NODES = "find /dev -name 'nvidia*' -o -name kfd -o -name 'card*' -o -name 'renderD*' | sort"


def test_each_vendor_is_offered_and_a_node_without_gpus_has_no_agent(cluster):
    assert [cluster.allocatable(node) for node in "abcd"] == [
        {GPU: 8},
        {"amd.com/gpu": 8},
        {"gpu.intel.com/i915": 1},
        {},
    ]
    for node in "abc":
        assert cluster.condition(node, "GPUReady")["status"] == "True"
        assert cluster.labels(node)["gpusteward.io/applied-mode"] == "container"
    assert cluster.labels("a")["nvidia.com/gpu.product"] == "NVIDIA-H100-80GB-HBM3"
    assert cluster.labels("b")["amd.com/gpu.vram"] == "192G"
    assert cluster.labels("c")["gpu.intel.com/product"] == "Flex_170"
    ours = {key: value for key, value in cluster.labels("d").items() if "gpusteward" in key}
    assert (ours, cluster.condition("d", "GPUReady")) == ({"gpusteward.io/present": "false"}, {})
    assert cluster.operator_pods("agent", "d") == []


def test_installing_changes_nothing_in_the_hardware(cluster):
    assert [cluster.lab.hardware(node).journal() for node in "abcd"] == [[]] * 4


@pytest.mark.parametrize(
    ("resource", "nodes"),
    [("amd.com/gpu", ["card", "renderD", "kfd"]), ("gpu.intel.com/i915", ["card", "renderD"])],
)
def test_a_pod_gets_one_working_amd_or_intel_gpu(cluster, resource, nodes):
    cluster.start("check", {resource: 1})
    assert "Test PASSED" in cluster.output("check")
    cluster.start("look", {resource: 1}, LIST_NODES)
    assert re.findall(r"/([a-zA-Z]+)\d*$", cluster.output("look"), re.MULTILINE) == nodes


@pytest.mark.parametrize(("injection", "used"), [("auto", "cdi"), ("native", "native")])
def test_a_pod_that_asks_for_one_gpu_sees_exactly_that_one(cluster, injection, used):
    cluster.set_policy({"nvidia": {"injection": injection}})
    cluster.settle()
    assert cluster.report("a")["injection"].startswith(used)
    cluster.start("add", {GPU: 1})
    cluster.start("look", {GPU: 1}, f"{LIST_NODES}; echo $NVIDIA_VISIBLE_DEVICES")
    added, looked = cluster.output("add"), cluster.output("look")
    assert (added.count("GPU-"), "Test PASSED" in added) == (1, True)
    assert len(re.findall(r"^/dev/nvidia\d+$", looked, re.MULTILINE)) == 1
    assert looked.endswith("void\n")


def test_envvar_leaves_the_libraries_to_nvidias_runtime(cluster):
    cluster.set_policy({"nvidia": {"injection": "envvar"}})
    cluster.settle()
    cluster.start(
        "look", {GPU: 2}, "echo $NVIDIA_VISIBLE_DEVICES; ls /usr/lib64/libcuda* 2>&1 || true"
    )
    named, *rest = cluster.output("look").splitlines()
    assert len(set(named.split(",")) & {gpu.uuid for gpu in cluster.lab.hardware("a").gpus()}) == 2
    assert "No such file" in rest[0]


def test_a_pod_that_asks_for_no_gpu_sees_none_whatever_its_environment(cluster):
    env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    for node in "abc":
        cluster.start(f"look-{node}", {}, LIST_NODES, node, env=env)
    cluster.start("add", {}, node="a", env=env)
    assert [cluster.output(f"look-{node}") for node in "abc"] == [""] * 3
    assert "PASSED" not in cluster.output("add", "Failed")


def test_two_gpus_come_from_under_one_pcie_switch(cluster):
    cluster.hold("one", {GPU: 1})
    cluster.start("two", {GPU: 2})
    output = cluster.output("two")
    first, second = (gpu.index for gpu in cluster.lab.hardware("a").gpus() if gpu.uuid in output)
    assert first // 2 == second // 2


def test_cdi_needs_no_change_to_the_runtime_and_a_deleted_spec_returns(cluster):
    state = "sha256sum /etc/containerd/config.toml; pgrep -x containerd"
    before = cluster.on("a", "sh", "-c", state)
    assert cluster.lab.exec("a", ["touch", "/etc/anything"]).returncode != 0
    cluster.on("a", "sh", "-c", "rm /var/run/cdi/*")
    eventually(lambda: "gpusteward" in cluster.on("a", "ls", "/var/run/cdi"))
    cluster.start(
        "add", {GPU: 1}, command=["sh", "-c", "grep -c libcuda /etc/ld.so.cache && vectoradd"]
    )
    assert "Test PASSED" in cluster.output("add")
    assert cluster.on("a", "sh", "-c", state) == before


@pytest.mark.release
def test_auto_leaves_cdi_when_the_runtime_does_not_read_its_folder(cluster):
    cluster.set_policy({"hostPaths": {"cdi": "/var/run/unread"}})
    why = "native: the runtime (containerd://{}) does not read CDI specs in /var/run/unread"
    why += NO_REFRESH
    version = cluster.get("node", "a")["status"]["nodeInfo"]["containerRuntimeVersion"]
    eventually(
        lambda: cluster.report("a").get("injection"), why.format(version.partition("://")[2])
    )
    cluster.kubectl("rollout", "status", "daemonset/gpusteward-agent", "--namespace=gpusteward")
    cluster.start("add", {GPU: 1})
    assert "Test PASSED" in cluster.output("add")


@pytest.mark.release
def test_the_kubelets_and_the_drivers_paths_can_be_moved(cluster):
    # The driver operand cannot be moved, so this is a driver container of someone else's.
    cluster.join("e=t4,driver=container", labels={"gpusteward.io/deploy.nvidia-driver": "false"})
    cluster.set_policy({"operands": {name: {"enabled": False} for name in operands.DRIVERS}})
    cluster.on("e", "sh", "-c", "echo start compute >$HOST_ROOT/run/nvidia/.lab-driver")
    for node in "abce":
        cluster.on(node, "ln", "-sfn", "kubelet", "/var/lib/moved")
    cluster.on("e", "sh", "-c", "ln -s run/nvidia/driver $HOST_ROOT/gpu-driver")
    paths = {
        "kubeletRoot": "/var/lib/moved",
        "devicePlugins": "/var/lib/moved/device-plugins",
        "driverRoot": "/gpu-driver",
    }
    cluster.set_policy({"hostPaths": paths})
    eventually(
        lambda: (
            "/gpu-driver/dev" in cluster.lab.exec("e", ["grep", "-r", "", "/var/run/cdi"]).stdout
        )
    )
    cluster.kubectl("rollout", "status", "daemonset/gpusteward-agent", "--namespace=gpusteward")
    cluster.settle()
    cluster.start("add", {GPU: 1}, node="e")
    assert "Test PASSED" in cluster.output("add")


@pytest.mark.release
def test_a_wrong_kubelet_path_stops_at_the_first_node(cluster):
    def ready():
        return [cluster.condition(node, "GPUReady") for node in "abc"]

    def probed_in_vain():
        events = cluster.get(
            "events", "--namespace=gpusteward", "--field-selector=reason=Unhealthy"
        )
        unready = {
            pod["metadata"]["name"]
            for pod in cluster.operator_pods("agent")
            if "elsewhere" in json.dumps(pod["spec"])
        }
        return any(
            event["involvedObject"]["name"] in unready
            and "503" in event["message"]
            and event["count"] >= 3
            for event in events["items"]
        )

    cluster.set_policy({"hostPaths": {"kubeletRoot": "/var/lib/elsewhere"}})
    eventually(
        lambda: any("/var/lib/elsewhere/pod-resources" in item["message"] for item in ready())
    )
    eventually(probed_in_vain)
    assert sorted(item["reason"] for item in ready()) == ["KubeletUnreachable", "Proven", "Proven"]


def test_a_driver_container_and_mixed_models_serve_pods(cluster):
    cluster.set_policy({"resourceNames": [{"model": "*T4", "name": "nvidia.com/t4"}]})
    cluster.join("e=t4:2+l40s+arc-b60,driver=container")
    cluster.settle()
    assert cluster.allocatable("e") == {GPU: 1, "nvidia.com/t4": 2, "gpu.intel.com/xe": 1}
    assert cluster.labels("e")["gpusteward.io/model.Tesla-T4"] == "2"
    assert (
        cluster.report("e")["injection"] == f"native: nvidia-cdi-hook is not installed{NO_REFRESH}"
    )
    cluster.start("add", {"nvidia.com/t4": 1})
    cluster.start("xe", {"gpu.intel.com/xe": 1})
    assert "Tesla T4" in cluster.output("add")
    assert "Test PASSED" in cluster.output("xe")


def test_partitions_that_exist_are_offered(cluster):
    cluster.join("e=mi300x:2,partition=cpx")
    cluster.settle()
    assert cluster.allocatable("e") == {"amd.com/gpu": 16}
    cluster.start("check", {"amd.com/gpu": 3}, node="e")
    assert cluster.output("check").count("renderD") == 3


def test_status_shows_the_cluster(cluster):
    config = {"KUBECONFIG": cluster.lab.kubeconfig}
    cluster.hold("train", {GPU: 1})
    eventually(lambda: "is held by default/train" in gpusteward("status", "a", **config).stdout)
    done = gpusteward("status", "-o", "json", **config)
    nodes = [
        (node["name"], node["ready"], node["usable"]) for node in json.loads(done.stdout)["nodes"]
    ]
    assert (done.returncode, nodes) == (0, [("a", True, 8), ("b", True, 8), ("c", True, 1)])
    unknown = gpusteward("status", "aa", **config)
    assert (unknown.returncode, "did you mean a?" in unknown.stderr) == (2, True)


def test_validate_proves_a_host_with_no_cluster_involved(cluster):
    command = ["gpusteward", "validate", "--root", cluster.lab.host_root, "-o", "json"]
    verdicts = [gpu["verdict"] for gpu in json.loads(cluster.on("a", *command))["gpus"]]
    assert {(verdict["depth"], verdict["message"]) for verdict in verdicts} == {
        ("compute", "a CUDA kernel got all 1024 values right")
    }
    cluster.fault("c", "compute-broken")
    assert cluster.lab.exec("c", command).returncode == 1


def test_the_cross_check_agrees_in_real_namespaces(cluster):
    command = ["gpusteward", "validate", "--cross-check", "--root", cluster.lab.host_root, "-ojson"]
    answer = json.loads(cluster.on("a", *command))
    rows = [row for row in answer["crossCheck"]["comparisons"] if row["outcome"] == "Agrees"]
    seen = [row["theirs"] for row in rows if row["area"] == "pod view"]
    assert seen == [gpu["uuid"] for gpu in answer["gpus"]]
    assert sum(row["check"] == "power" for row in rows) == 8


@pytest.mark.release
def test_burn_in_loads_two_gpus_from_real_child_processes(cluster):
    cluster.join("l=t4:2")
    cluster.reaches("l", "container")
    command = ["gpusteward", "burn-in", "--root", cluster.lab.host_root, "-ojson"]
    results = json.loads(cluster.on("l", *command))["results"]
    assert [result["outcome"] for result in results] == ["Pass"] * 9
