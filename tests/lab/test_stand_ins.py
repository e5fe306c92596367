"""The stand-in images, in the operator's own pods, on both kinds of node."""

import json

import pytest

from gpusteward_lab import operands
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab, LabError
from gpusteward_lab.workloads import VM, pod, vm
from tests.admin import Cluster
from tests.support import eventually, gpusteward

pytestmark = pytest.mark.release

CLIENTS = (operands.TOOLKIT, operands.DCGM_EXPORTER, operands.AMD_EXPORTER)
VGPU = "nvidia.com/NVIDIA_A10-12Q"


@pytest.fixture(scope="module", params=["light", "full"])
def cluster(request, tmp_path_factory):
    if request.param == "full":
        request.getfixturevalue("full_nodes")
    nodes = [
        parse_node("a=a10,driver=container,rdma=container"),
        parse_node("b=t4:2+mi210,vfio=0,rdma=host,os=rhel9.4,kernel=5.14.0-427.el9.x86_64"),
    ]
    values = [
        f"policy.operands.{name}.enabled=true" for name in (*CLIENTS, operands.VGPU_DEVICE_MANAGER)
    ]
    values += ["policy.nvidia.rdma.enabled=true", "policy.nvidia.rdma.method=peermem"]
    home, light = tmp_path_factory.mktemp("lab"), request.param == "light"
    lab = Lab.up(home, nodes, light=light, helm_values=values, tied=True)
    yield Cluster(lab)
    lab.down()


def ready_operands(cluster, node):
    return {
        name
        for name in cluster.operands_on(node)
        for pod in cluster.operator_pods(name, node)
        if condition(pod, "Ready").get("status") == "True"
    }


def output(cluster, name, phase="Succeeded"):
    """A light node has no logs, and gives a program's output as its termination message."""
    if not cluster.lab.light:
        return cluster.output(name, phase)
    eventually(lambda: cluster.phase(name), phase)
    return cluster.container(name)["state"]["terminated"]["message"]


def restarts(cluster):
    return {
        pod["metadata"]["name"]: status["lastState"]
        for pod in cluster.get("pods", "--namespace=gpusteward")["items"]
        for status in pod["status"].get("containerStatuses", [])
        if status["restartCount"]
    }


def test_every_operand_finds_what_it_needs(cluster):
    on_a = {operands.DRIVER, operands.TOOLKIT, operands.DCGM_EXPORTER}
    eventually(lambda: ready_operands(cluster, "a"), on_a)
    eventually(lambda: ready_operands(cluster, "b"), set(CLIENTS))
    assert restarts(cluster) == {}
    if not cluster.lab.light:
        eventually(lambda: cluster.report("a")["injection"].startswith("cdi"))
    cluster.start("add", {"nvidia.com/gpu": 1}, node="a")
    assert "Test PASSED" in output(cluster, "add")


def test_a_node_reports_its_system(cluster):
    assert cluster.node_info("a")["osImage"] == "Debian GNU/Linux 12"
    assert cluster.node_info("b")["osImage"] == "Red Hat Enterprise Linux 9.4"
    if cluster.lab.light:  # A real kubelet asks the real kernel.
        assert cluster.node_info("b")["kernelVersion"] == "5.14.0-427.el9.x86_64"


def test_a_driver_image_with_an_unknown_tag_is_not_pulled(cluster):
    cluster.create(pod("unknown", operands.image(operands.DRIVER, "1.2.3"), {}))

    def reason():
        statuses = cluster.get("pod", "unknown")["status"].get("containerStatuses", [])
        return statuses and statuses[0]["state"]["waiting"]["reason"]

    eventually(lambda: reason() in ("ErrImagePull", "ImagePullBackOff"))
    if cluster.lab.light:  # A real kubelet takes its time.
        eventually(reason, "ImagePullBackOff")
    cluster.kubectl("delete", "pod", "unknown")


def test_the_sidecar_loads_peer_memory_again_after_a_new_network_driver(cluster):
    cluster.set_policy({"healing": {"deviceNodes": False}})  # or the agent would be quicker
    eventually(lambda: cluster.get("gpunode/a")["spec"]["healing"].get("deviceNodes") is False)
    cluster.fault("a", "network-driver-late")
    cluster.fault("a", "network-driver-late", clear=True)
    [name] = eventually(lambda: restarts(cluster))
    assert name.startswith(f"gpusteward-{operands.DRIVER}")
    eventually(lambda: operands.DRIVER in ready_operands(cluster, "a"))
    cluster.set_policy({"healing": {"deviceNodes": True}})


def test_a_stalled_driver_crashes_until_its_pod_is_recreated(cluster):
    def crashes():
        pods = cluster.operator_pods(operands.DRIVER, "a")
        statuses = [status for p in pods for status in p["status"].get("containerStatuses", [])]
        return any(status["restartCount"] and not status["ready"] for status in statuses)

    cluster.fault("a", "driver-stalled")
    cluster.restart(operands.DRIVER, "a")
    eventually(crashes)
    cluster.restart(operands.DRIVER, "a")
    eventually(lambda: operands.DRIVER in ready_operands(cluster, "a"))


def test_a_new_driver_pod_takes_over_a_driver_that_is_in_use(cluster):
    hardware = cluster.lab.hardware("a")
    cluster.hold("train", {"nvidia.com/gpu": 1}, "a")
    pid = hardware.start_process("train", 0)
    cluster.restart(operands.DRIVER, "a")
    eventually(lambda: operands.DRIVER in ready_operands(cluster, "a"))
    assert (hardware.usable(0), cluster.phase("train")) == (True, "Running")
    hardware.end_process(pid)
    cluster.kubectl("delete", "pod", "train")


def test_a_vm_fails_without_its_variable_or_its_nodes(cluster):
    address = cluster.lab.hardware("b").gpus()[0].address
    cluster.create(pod("nameless", VM, {}))
    nodeless = pod("nodeless", VM, {}, env=[{"name": "PCI_RESOURCE_X", "value": address}])
    nodeless["spec"]["nodeName"] = "b"
    cluster.create(nodeless)
    assert "variable names a device" in output(cluster, "nameless", "Failed")
    assert "/dev/vfio/vfio" in output(cluster, "nodeless", "Failed")


def test_the_device_manager_makes_vgpus_that_a_vm_can_hold(cluster):
    cluster.label("a", "gpusteward.io/mode=vm-vgpu")
    cluster.reaches("a", "vm-vgpu")
    assert cluster.operands_on("a") == {operands.VGPU_MANAGER, operands.VGPU_DEVICE_MANAGER}
    assert cluster.offered("a") == {VGPU: 2}
    eventually(lambda: cluster.labels("a").get("nvidia.com/vgpu.config.state"), "success")

    cluster.create(vm("guest", {VGPU: 1}))
    eventually(lambda: cluster.phase("guest"), "Running")
    cluster.create(pod("second", VM, {VGPU: 1}))
    assert "MDEV_PCI_RESOURCE_NVIDIA_COM_NVIDIA_A10-12Q=" in output(cluster, "second")
    cluster.kubectl("delete", "pod", "guest", "--timeout=20s")  # less than its grace period

    cluster.label("a", "nvidia.com/vgpu.config=A10-8Q")
    eventually(lambda: cluster.offered("a"), {"nvidia.com/NVIDIA_A10-8Q": 3})
    home = cluster.lab.kubeconfig.parent
    journal = json.loads(gpusteward("lab", "journal", "a", "-ojson", GPUSTEWARD_LAB=home).stdout)
    assert sum(write["path"].endswith("/create") for write in journal) == 2 + 3


def test_the_driver_pod_brings_the_driver_back_after_a_reboot(cluster):
    cluster.label("a", "gpusteward.io/mode=container", "nvidia.com/vgpu.config-")
    cluster.reaches("a", "container")
    cluster.lab.reboot("a")
    cluster.lab.wait_settled(["a"])
    assert cluster.offered("a") == {"nvidia.com/gpu": 1}
    cluster.start("again", {"nvidia.com/gpu": 1}, node="a")
    assert "Test PASSED" in output(cluster, "again")


def test_a_node_reboots_when_its_agent_asks(cluster):
    before, hardware = cluster.node_info("a")["bootID"], cluster.lab.hardware("a")
    cluster.set_policy({"healing": {"reboot": True}})
    home = cluster.lab.kubeconfig.parent
    assert not gpusteward("lab", "fault", "a", "xid:79", "--gpu=0", GPUSTEWARD_LAB=home).returncode
    eventually(lambda: cluster.node_info("a")["bootID"] != before)
    cluster.lab.wait_settled(["a"])
    assert hardware.usable(0)
    assert [write.data for write in hardware.journal()].count("reboot") == 1  # the disk is kept


def test_the_api_server_stops_and_starts(cluster):
    cluster.lab.stop_api_server()
    with pytest.raises(LabError):
        cluster.get("nodes")
    cluster.lab.start_api_server()
    assert cluster.node_info("b")
