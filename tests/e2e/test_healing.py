"""One RTX card, shared five ways under a driver container, with nobody at the keyboard."""

import pytest

from tests.support import eventually

GPU = "nvidia.com/gpu"
UVM = "/run/nvidia/driver/dev/nvidia-uvm"
FAULTS = {"uvm-missing": "DeviceNodeMissing", "uvm-stale": "DeviceNodeStale"}


@pytest.fixture
def site(cluster):
    kind = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
    cluster.create(kind | {"metadata": {"name": "five"}, "spec": {"gpus": [{"replicas": 5}]}})
    cluster.join("e=rtx-4090:1,driver=container", labels={"gpusteward.io/profile": "five"})
    eventually(lambda: cluster.offered("e"), {GPU: 5}, timeout=180)
    cluster.reaches("e", "container")
    yield cluster
    cluster.kubectl("delete", "events", "--all")


def works(site, name):
    site.kubectl("wait", "--for=condition=GPUReady", "node/e", "--timeout=90s")
    eventually(lambda: site.offered("e"), {GPU: 5})
    site.start(name, {GPU: 1}, node="e")
    return "GPU-" in site.output(name)


def fingerprint(site):
    return site.report("e")["gpus"][0].get("verdict", {}).get("fingerprint")


def test_broken_uvm_nodes_turn_the_signal_off_and_are_repaired(site):
    [driver] = site.operator_pods("nvidia-driver", "e")
    for count, (fault, reason) in enumerate(FAULTS.items(), 1):
        site.fault("e", fault)
        eventually(lambda: len(site.events("e", "GPURepaired")), count)
        assert all(words in site.events("e", "GPUFault")[-1] for words in (reason, "GPU 0", UVM))
        assert len(site.events("e", "GPUNotReady")) == count
        assert UVM in site.events("e", "GPUNotReady")[-1]
        assert works(site, fault)
    assert (
        site.operator_pods("nvidia-driver", "e")[0]["metadata"]["uid"] == driver["metadata"]["uid"]
    )

    # Every node that a pod is given has the link that systemd looks for.
    links = site.on("e", "sh", "-c", 'for each in "$HOST_ROOT"/dev/char/*; do readlink $each; done')
    assert {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"} <= {
        link.rpartition("/")[2] for link in links.split()
    }

    hardware = site.lab.hardware("e")
    site.lab.stop_api_server()
    try:
        site.fault("e", "uvm-missing")
        eventually(lambda: hardware.usable(0))
    finally:
        site.lab.start_api_server()
    eventually(lambda: len(site.events("e", "GPURepaired")), 3)
    assert works(site, "after-the-outage")


@pytest.mark.release
def test_with_healing_off_a_pod_stays_pending_until_the_driver_pod_is_replaced(site):
    site.set_policy({"healing": {"deviceNodes": False, "driverRestart": False, "reset": False}})
    site.settle()
    site.fault("e", "uvm-missing")
    eventually(lambda: site.condition("e", "GPUReady")["reason"], "DeviceNodeMissing")
    eventually(lambda: site.offered("e") == {})
    site.start("waiting", {GPU: 1}, node="e")
    eventually(lambda: any(GPU in event for event in site.events("waiting", "FailedScheduling")))
    assert (site.phase("waiting"), site.lab.hardware("e").usable(0)) == ("Pending", False)
    assert site.labels("e")["gpusteward.io/ready"] == "false"
    site.restart("nvidia-driver", "e")
    assert "GPU-" in site.output("waiting")

    # With no fault at all, another pod means another proof.
    before, dips = fingerprint(site), len(site.events("e", "GPUNotReady"))
    site.restart("nvidia-driver", "e")
    eventually(lambda: len(site.events("e", "GPUNotReady")) > dips)
    assert works(site, "after-the-new-pod")
    assert fingerprint(site) != before
