"""DRA on full nodes, with the real scheduler, kubelet and runtime."""

import contextlib

import pytest

from gpusteward_lab import workloads
from tests.claims import ON_DEMAND, needs_dra, remove_claims
from tests.support import CHECKOUT, eventually

pytestmark = needs_dra

LARGE = 'device.capacity["gpusteward.io"].memory.compareTo(quantity("40Gi")) >= 0'

claims = pytest.fixture(remove_claims, name="claims")


@contextlib.contextmanager
def extended_resource(cluster):
    """Have a DeviceClass provide a resource, as an administrator may."""
    selector = {"cel": {"expression": 'device.attributes["gpusteward.io"].mode == "container"'}}
    spec = {"extendedResourceName": "example.com/gpu", "selectors": [selector]}
    header = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass"}
    cluster.create(header | {"metadata": {"name": "extended"}, "spec": spec})
    try:
        yield spec["extendedResourceName"]
    finally:
        cluster.kubectl("delete", "deviceclass/extended")


def nudge(cluster, pod, mark):
    """After a failed prepare the kubelet waits over a minute, unless the pod changes."""
    cluster.kubectl("annotate", "pod", pod, f"nudge={mark}", "--overwrite")


def test_one_template_runs_on_nvidia_and_amd_and_a_faulted_gpu_leaves_and_returns(cluster, claims):
    claims.join("x=h100+t4+flex-170", {"allocation": "dra"})
    claims.join("y=mi300x:2", {"select": {"index": [1]}}, {"allocation": "dra"})
    assert (cluster.offered("x"), cluster.offered("y")) == ({}, {"amd.com/gpu": 1})
    claims.template("large", LARGE)
    for node, model in (("x", "H100"), ("y", "")):
        claims.start(node, "large", node)
        assert model in cluster.output(node)
        assert "Test PASSED" in cluster.output(node)
    claims.template("intel", device_class="intel.gpusteward.io")
    claims.start("intel", "intel", script="for each in /dev/dri/by-path/*; do test -c $each; done")
    cluster.output("intel")

    claims.template("hopper", 'gpu.architecture == "hopper"')
    victim, everything = claims.deploy("train", "hopper"), claims.devices("x")
    cluster.protect("train")
    cluster.fault("x", "xid:48", 0)
    eventually(lambda: sorted(e["model"][-2:] for e in claims.devices("x").values()), ["70", "T4"])
    cluster.awaits("x", f"pod default/{victim} to end")
    assert "48" in eventually(lambda: cluster.events(victim, "GPUFault"))[0]
    cluster.kubectl("delete", "pdb", "--all")
    eventually(lambda: claims.devices("x"), everything)
    assert victim in cluster.events("x", "GPUPodEvicted")[0]
    assert victim not in eventually(lambda: cluster.running("train"))


def test_slices_fill_an_empty_a100_and_the_whole_of_it_runs_once_they_are_gone(cluster, claims):
    claims.join("x=a100", ON_DEMAND)
    eventually(lambda: claims.instances("x"), 0)
    for size in "1237":
        claims.template(f"{size}g", f'gpu.profile.startsWith("{size}g.")')
    pods = {"small": "1g", "double": "2g", "half": "3g", "last": "1g"}
    for name, template in pods.items():
        claims.start(name, template, script="sleep 3600")
    eventually(lambda: {cluster.phase(pod) for pod in pods}, {"Running"})
    found = sorted(entry["profile"] for entry in cluster.report("x")["gpus"][0]["slices"])
    assert (claims.instances("x"), found) == (4, ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"])

    claims.start("whole", "7g")
    assert "cannot allocate" in eventually(lambda: cluster.events("whole", "FailedScheduling"))[0]
    cluster.kubectl("delete", "pods", *pods)
    assert "MIG-" in cluster.output("whole")
    eventually(lambda: claims.instances("x"), 0)
    assert cluster.events("x", "GPUNotReady") == []


@pytest.mark.release
def test_an_agent_killed_in_mid_prepare_leaks_no_instance(cluster, claims):
    claims.join("x=a100", ON_DEMAND)
    eventually(lambda: claims.instances("x"), 0)
    claims.template("half", 'gpu.profile == "3g.40gb"')

    # The instance has been made, and its proof does not end.
    cluster.fault("x", "compute-stalled", 0)
    for name in ("goes", "stays"):
        claims.start(name, "half", script="sleep 3600")
    eventually(lambda: claims.instances("x"), 2)
    cluster.signal(cluster.operator_pods("agent", "x")[0], "SIGKILL")
    eventually(lambda: cluster.events("stays", "FailedPrepareDynamicResources"))
    cluster.kubectl("delete", "pod", "goes", "--wait=false")
    cluster.fault("x", "compute-stalled", 0, clear=True)
    cluster.kubectl("wait", "--for=delete", "pod/goes", "--timeout=120s")
    eventually(lambda: claims.instances("x") < 2)

    nudge(cluster, "stays", "restarted")
    eventually(lambda: cluster.phase("stays"), "Running", timeout=120)
    eventually(lambda: claims.instances("x"), 1)
    cluster.kubectl("delete", "pod", "stays")
    eventually(lambda: claims.instances("x"), 0)


@pytest.mark.release
def test_a_claim_outlasts_restarts_of_the_agent_the_kubelet_and_the_node(cluster, claims):
    claims.join("x=h100", ON_DEMAND)
    claims.template("double", 'gpu.profile == "2g.20gb"')
    pod, devices = claims.deploy("train", "double"), claims.devices("x")
    container, [before] = cluster.container(pod), claims.slices("x")

    cluster.restart("agent", "x")
    eventually(lambda: cluster.condition("x", "GPUReady")["status"], "True")
    claims.start("second", "double")
    cluster.output("second")
    assert claims.slices("x") == [before]

    cluster.lab.restart_kubelet("x")
    eventually(lambda: claims.slices("x") not in ([], [before]))
    assert (claims.devices("x"), cluster.container(pod)) == (devices, container)

    cluster.lab.reboot("x")
    eventually(lambda: cluster.report("x")["bootID"], cluster.node_info("x")["bootID"])
    eventually(lambda: cluster.report("x")["state"], "success")
    nudge(cluster, pod, "rebooted")
    eventually(lambda: cluster.container(pod)["restartCount"], 1, timeout=150)
    assert "nvidia-cap" in cluster.kubectl("exec", pod, "--", "ls", "/dev/nvidia-caps")
    eventually(lambda: claims.instances("x"), 1)


@pytest.mark.release
def test_a_gpu_under_a_shared_claim_is_emptied_with_one_eviction_for_each_pod(cluster, claims):
    claims.join("x=a100", ON_DEMAND)
    cluster.kubectl("apply", "--filename", str(CHECKOUT / "examples/dra/shared-slice.yaml"))
    eventually(lambda: len(cluster.running("shared-slice")), 2)
    claims.profile("halves", {"mig": {"devices": {"3g.40gb": 2}}, "allocation": "dra"})
    cluster.label("x", "gpusteward.io/profile=halves")
    claims.applied("x", "halves")
    eventually(lambda: len(cluster.running("shared-slice")), 2)
    assert len(cluster.events("x", "GPUPodEvicted")) == 2


@pytest.mark.release
def test_a_vms_device_is_claimed_and_no_container_class_has_it(cluster, claims):
    claims.join("x=t4", {"mode": "vm-passthrough", "allocation": "dra"})
    claims.template("any")
    claims.start("container", "any")
    eventually(lambda: cluster.events("container", "FailedScheduling"))
    claims.template("vm", device_class="vm.gpusteward.io")
    shared = workloads.claim("shared")
    shared["spec"]["devices"]["requests"][0]["exactly"]["deviceClassName"] = "vm.gpusteward.io"
    cluster.create(shared)
    [gpu] = cluster.report("x")["gpus"]
    qemu = {"runAsUser": 107, "readOnlyRootFilesystem": True}  # as virt-launcher runs
    for source, argument in (("vm", "template=gpu/gpu"), ("shared", "claim=shared/gpu")):
        launcher = workloads.pod(source, workloads.VM, {}, args=[argument], securityContext=qemu)
        launcher["spec"] = workloads.claiming(launcher["spec"], source, shared=source == "shared")
        cluster.create(launcher)
        output = cluster.output(source).split()
        assert f"{argument}={gpu['address']}" in output
        assert {"/dev/vfio/vfio", f"/dev/vfio/{gpu['pci']['iommuGroup']}"} <= set(output)
    eventually(lambda: cluster.on("x", "ls", "/var/lib/gpusteward/metadata"), "")


@pytest.mark.release
def test_a_pod_that_has_a_claim_by_an_extended_resource_is_a_holder_and_is_evicted(cluster, claims):
    claims.join("x=t4", {"allocation": "dra"})
    with extended_resource(cluster) as resource:
        victim = cluster.deploy("train", {resource: 1}, "x")
        assert "extendedResourceClaimStatus" in cluster.get("pod", victim)["status"]
        eventually(lambda: cluster.report("x")["gpus"][0].get("holders"), [f"default/{victim}"])
        claims.profile("vms", {"mode": "vm-passthrough", "allocation": "dra"})
        cluster.label("x", "gpusteward.io/profile=vms")
        claims.applied("x", "vms")
        assert victim in cluster.events("x", "GPUPodEvicted")[0]


@pytest.mark.release
def test_an_extended_resources_pod_is_evicted_if_its_device_breaks_first(cluster, claims):
    claims.join("x=h100", ON_DEMAND)
    eventually(lambda: claims.instances("x"), 0)
    with extended_resource(cluster) as resource:
        cluster.fault("x", "compute-broken", 0)  # only the proof of the claim's instance finds it
        spec = workloads.pod("train", workloads.VECTORADD, {resource: 1})["spec"]
        header = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}}
        cluster.create(header | {"spec": {"template": {"spec": spec}, "backoffLimit": 0}})
        evictions = eventually(lambda: cluster.events("x", "GPUPodEvicted"))
        cluster.kubectl("delete", "job/train")
        assert "its claim's device is gone or broken" in evictions[0]


def test_a_pod_shows_the_health_of_its_claims_device(cluster, claims):
    def health():
        [container] = cluster.get("pod", victim)["status"]["containerStatuses"]
        statuses = container.get("allocatedResourcesStatus", [])
        return [device["health"] for status in statuses for device in status["resources"]]

    claims.join("x=t4", {"allocation": "dra"})
    # Kubelet 1.34 shows it only if the claim has the name that the pod calls it by.
    cluster.create(workloads.claim("gpu"))
    victim = claims.deploy("train", "gpu", shared=True)
    cluster.protect("train")
    eventually(health, ["Healthy"])
    cluster.fault("x", "xid:48", 0)
    eventually(health, ["Unhealthy"])


@pytest.mark.release
def test_a_runtime_that_does_not_read_the_specs_leaves_gpus_with_the_plugin(cluster, claims):
    cluster.set_policy({"hostPaths": {"cdi": "/var/run/unread"}})
    cluster.kubectl("rollout", "status", "daemonset/gpusteward-agent", "--namespace=gpusteward")
    claims.profile("x", {"select": {"index": [0]}, "allocation": "dra"})
    cluster.join("x=t4:2", labels={"gpusteward.io/profile": "x"})
    cluster.awaits("x", "allocation is dra, but the runtime (containerd://")
    eventually(lambda: cluster.offered("x"), {"nvidia.com/gpu": 2})
    assert claims.slices("x") == []
