"""Repartitioning and sharing a full node by label, with nothing restarted."""

from tests.support import eventually

AMD, GPU, INTEL = "amd.com/gpu", "nvidia.com/gpu", "gpu.intel.com/i915"


def apply_profile(cluster, node, name, *rules):
    metadata, spec = {"name": name}, {"gpus": rules}
    header = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    cluster.create({**header, "metadata": metadata, "spec": spec})
    cluster.label(node, f"gpusteward.io/profile={name}")
    return when(cluster, node, "gpusteward.io/applied-profile", name)


def when(cluster, name, label, value):
    """Return the labels and counts of the very Node object that first shows a label's value."""
    seen = {}

    def shown():
        seen.update(cluster.get("node", name))
        return seen["metadata"]["labels"].get(label) or cluster.waiting(name)

    eventually(shown, value, timeout=180)
    counts = {key: int(n) for key, n in seen["status"]["allocatable"].items() if "/" in key}
    return seen["metadata"]["labels"], counts


def processes(cluster, node):
    [agent] = cluster.operator_pods("agent", node)
    started = agent["status"]["containerStatuses"][0]["containerID"]
    return started, cluster.on(node, "pgrep", "-x", "kubelet|containerd")


def test_amds_label_repartitions_and_success_means_visible(cluster):
    cluster.join("p=mi300x:8")
    cluster.reaches("p", "container")
    before, evicted = processes(cluster, "p"), cluster.deploy("train", {AMD: 1}, "p")

    cluster.label("p", "dcm.amd.com/gpu-config-profile=dpx-nps1")
    labels, counts = when(cluster, "p", "dcm.amd.com/gpu-config-profile-state", "success")
    assert counts == {AMD: 16}
    assert (labels["amd.com/gpu.vram"], labels["amd.com/gpu.cu-count"]) == ("96G", "152")
    assert evicted not in eventually(lambda: cluster.running("train"))

    rule = {"partition": {"compute": "CPX", "memory": "NPS4"}}
    labels, counts = apply_profile(cluster, "p", "dense", rule)
    assert (counts, labels["amd.com/gpu.compute-memory-partition"]) == ({AMD: 64}, "cpx_nps4")
    cluster.start("add", {AMD: 1}, node="p")
    cluster.output("add")
    assert processes(cluster, "p") == before


def test_a_mig_change_spares_the_other_gpu_and_the_instances_that_stay(cluster):
    half, small, double = (
        f"nvidia.com/mig-{profile}" for profile in ("3g.40gb", "1g.10gb", "2g.20gb")
    )
    cluster.join("m=a100:2")
    cluster.reaches("m", "container")
    before = processes(cluster, "m")

    def second_gpu(name, devices):
        rule = {"select": {"index": [1]}, "mig": {"devices": devices}}
        return apply_profile(cluster, "m", name, rule)[1]

    assert second_gpu("sevenths", {"1g.10gb": 7}) == {GPU: 1, small: 7}
    attempts = [write.path for write in cluster.lab.hardware("m").journal() if "nvml" in write.path]
    assert attempts == ["nvmlDeviceCreateGpuInstance", "nvmlGpuInstanceCreateComputeInstance"] * 7
    cluster.hold("whole", {GPU: 1}, "m")
    counts = second_gpu("some-small", {"3g.40gb": 1, "1g.10gb": 4})
    assert counts == {GPU: 1, half: 1, small: 4}
    cluster.hold("half", {half: 1}, "m")
    containers = [cluster.container(name) for name in ("whole", "half")]

    counts = second_gpu("doubles", {"3g.40gb": 1, "2g.20gb": 2})
    assert counts == {GPU: 1, half: 1, small: 0, double: 2}
    assert [cluster.container(name) for name in ("whole", "half")] == containers
    cluster.start("add", {double: 1}, node="m")
    cluster.output("add")
    assert (processes(cluster, "m"), cluster.events("m", "GPUPodEvicted")) == (before, [])

    fingerprint = cluster.report("m")["gpus"][1]["verdict"]["fingerprint"]
    cluster.kubectl("delete", "pods", "--all", "--force")
    cluster.lab.reboot("m")

    def proven_anew():
        verdict = cluster.report("m")["gpus"][1].get("verdict", {})
        return verdict.get("result") == "Pass" and verdict["fingerprint"] != fingerprint

    eventually(proven_anew, timeout=180)
    eventually(lambda: cluster.offered("m"), {GPU: 1, half: 1, double: 2})


def test_intels_functions_are_made_chosen_and_shared(cluster):
    cluster.join("s=flex-170:1")
    assert apply_profile(cluster, "s", "two", {"sriov": {"vfs": 2}})[1] == {INTEL: 2}
    for report, count in (("all", 3), ("pf", 1)):
        cluster.set_policy({"intel": {"sriovReport": report}})
        eventually(lambda: cluster.offered("s"), {INTEL: count})

    assert apply_profile(cluster, "s", "shared", {"replicas": 3})[1] == {INTEL: 3}
    cluster.hold("first", {INTEL: 1}, "s")
    for name in ("second", "third"):
        cluster.start(name, {INTEL: 1}, "ls /dev/dri", "s")
    assert cluster.output("second") == cluster.output("third")
    assert cluster.output("second").count("renderD") == 1
    assert cluster.report("s")["gpus"][0]["pci"]["vfs"] == 2
