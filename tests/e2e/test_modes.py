"""Switching a full node by label, with a real kubelet and the operands' real pod specs."""

import pytest

from gpusteward_lab.workloads import VM, pod
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)  # each test starts and stops many pods

GPU, A10, VGPU = "nvidia.com/gpu", "nvidia.com/GA102GL_A10", "nvidia.com/NVIDIA_A10-12Q"
LABEL = "nvidia.com/gpu.workload.config"
# For each mode: the GPU's driver, what is offered, and the operands.
EXPECTED = {
    "container": ("nvidia", {GPU: 1}, {"nvidia-driver", "dcgm-exporter"}),
    "vm-passthrough": ("vfio-pci", {A10: 1}, set()),
    "vm-vgpu": ("nvidia", {VGPU: 2}, {"nvidia-vgpu-manager"}),
}
VARIABLES = {
    "vm-passthrough": "PCI_RESOURCE_NVIDIA_COM_GA102GL_A10",
    "vm-vgpu": "MDEV_PCI_RESOURCE_NVIDIA_COM_NVIDIA_A10-12Q",
}


def join_a10(cluster):
    cluster.join("v=a10:1,driver=container")
    eventually(lambda: "node.kubernetes.io/not-ready" not in cluster.taints("v"))  # Kubernetes' own
    cluster.set_policy({"operands": {"dcgm-exporter": {"enabled": True}}})
    check(cluster, "container")


def check(cluster, mode):
    """Wait for a mode, see that nothing of another is left, and return the verdict."""
    cluster.reaches("v", mode)
    driver, offered, operands = EXPECTED[mode]
    [gpu] = cluster.report("v")["gpus"]
    link = f"{cluster.lab.host_root}/sys/bus/pci/devices/{gpu['address']}/driver"
    assert cluster.on("v", "readlink", link).strip().endswith(f"/{driver}")
    assert (cluster.offered("v"), cluster.taints("v")) == (offered, set())
    assert cluster.operands_on("v") <= operands
    eventually(lambda: cluster.operands_on("v") == operands)
    state = cluster.labels("v").get("nvidia.com/vgpu.config.state")
    assert state == ("success" if mode == "vm-vgpu" else None)
    return gpu["verdict"]["fingerprint"]


def test_all_six_transitions(cluster):
    join_a10(cluster)
    tour = ["vm-passthrough", "vm-vgpu", "container", "vm-vgpu", "vm-passthrough", "container"]
    verdict = check(cluster, "container")
    for number, mode in enumerate(tour):
        cluster.label("v", f"{LABEL}={mode}")
        verdict, before = check(cluster, mode), verdict
        assert verdict != before
        limits = dict.fromkeys(EXPECTED[mode][1], 1)
        if mode == "container":
            cluster.start(f"use-{number}", limits, node="v")
            cluster.output(f"use-{number}")
        else:  # it succeeds only if its VFIO nodes open
            cluster.create(pod(f"use-{number}", VM, limits))
            assert VARIABLES[mode] in cluster.output(f"use-{number}")


@pytest.mark.release
def test_vgpus_are_made_again_after_a_reboot(cluster):
    join_a10(cluster)
    cluster.label("v", f"{LABEL}=vm-vgpu")
    before = check(cluster, "vm-vgpu")
    cluster.lab.reboot("v")
    boot = cluster.get("node", "v")["status"]["nodeInfo"]["bootID"]
    eventually(lambda: cluster.report("v")["bootID"], boot)
    cluster.lab.wait_settled(["v"])
    assert check(cluster, "vm-vgpu") != before
    cluster.create(pod("vm", VM, {VGPU: 1}))
    assert VARIABLES["vm-vgpu"] in cluster.output("vm")


@pytest.mark.release
def test_a_switch_outlasts_a_disruption_budget_and_restarts_at_every_step(cluster):
    join_a10(cluster)
    holder = cluster.deploy("job", {GPU: 1}, "v")
    bystander = cluster.deploy("web", {}, "v")
    cluster.protect("job")
    cluster.label("v", f"{LABEL}=vm-vgpu")
    cluster.awaits("v", "The disruption budget keep-job")
    assert (cluster.running("job"), cluster.offered("v")) == ([holder], {})
    assert cluster.lab.hardware("v").journal() == []

    for target in (*cluster.operator_pods("agent", "v"), *cluster.operator_pods("controller")):
        cluster.signal(target, "KILL")
    cluster.kubectl("delete", "pdb", "keep-job")
    assert cluster.restart_at_every_step("v", "vm-vgpu") > 1
    check(cluster, "vm-vgpu")
    assert (cluster.running("job"), cluster.running("web")) == ([], [bystander])
    assert not cluster.get("pods", "--field-selector=status.phase=Failed")["items"]


def test_amd_and_intel_go_to_vms_and_back(cluster):
    cluster.join("w=mi210:2+flex-170")
    cluster.reaches("w", "container")
    cluster.label("w", "gpusteward.io/mode=vm-passthrough")
    cluster.reaches("w", "vm-passthrough")
    assert cluster.offered("w") == {"amd.com/gpu_pf": 2, "gpu.intel.com/pf": 1}
    for number, resource in enumerate(cluster.offered("w")):
        cluster.create(pod(f"vm-{number}", VM, {resource: 1}))
        assert "PCI_RESOURCE_" in cluster.output(f"vm-{number}")
    cluster.label("w", "gpusteward.io/mode-")
    cluster.reaches("w", "container")
    assert cluster.offered("w") == {"amd.com/gpu": 2, "gpu.intel.com/i915": 1}


@pytest.mark.release
def test_a_broken_operand_is_named_and_nvidias_vgpu_device_manager_still_does_its_job(cluster):
    def complaint():
        conditions = cluster.get("gpupolicy/default")["status"]["conditions"]
        return next(
            condition["message"] for condition in conditions if condition["type"] == "OperandsValid"
        )

    manager = {"enabled": True, "config": {"default": "A10-4Q"}}
    broken = {"enabled": True, "version": "not a tag"}
    cluster.set_policy({"operands": {"vgpu-device-manager": manager, "dcgm-exporter": broken}})
    cluster.join("v=a10:1,driver=container", labels={LABEL: "vm-vgpu"})
    cluster.reaches("v", "vm-vgpu")
    eventually(lambda: cluster.offered("v"), {"nvidia.com/NVIDIA_A10-4Q": 6})
    assert cluster.operands_on("v") == {"nvidia-vgpu-manager", "vgpu-device-manager"}
    assert complaint().startswith("dcgm-exporter: ")
    eventually(lambda: cluster.labels("v").get("nvidia.com/vgpu.config.state"), "success")
    cluster.label("v", f"{LABEL}=vm-passthrough")
    check(cluster, "vm-passthrough")
