"""Passthrough of one AMD GPU beside another, on a full node."""

import pytest

from gpusteward_lab.workloads import VM, pod
from tests.e2e.test_layouts import AMD, apply_profile
from tests.support import eventually

FOR_VMS = "amd.com/gpu_pf"


@pytest.mark.release
def test_one_of_two_amd_gpus_goes_to_a_vm_and_back_and_both_then_compute(cluster):
    cluster.join("k=mi210:2,runtime=yes")
    cluster.reaches("k", "container")
    cluster.deploy("job", {AMD: 2}, "k")
    to_vm = {"select": {"index": [0]}, "mode": "vm-passthrough"}
    assert apply_profile(cluster, "k", "one-vm", to_vm)[1] == {AMD: 1, FOR_VMS: 1}
    assert cluster.running("job") == []
    cluster.kubectl("delete", "deployment", "job")

    cluster.create(pod("vm", VM, {FOR_VMS: 1}))
    cluster.start("beside", {AMD: 1}, node="k")
    assert "PCI_RESOURCE_AMD_COM_GPU_PF" in cluster.output("vm")
    assert "Test PASSED" in cluster.output("beside")

    cluster.label("k", "gpusteward.io/profile-")
    eventually(lambda: cluster.offered("k"), {AMD: 2})
    cluster.start("both", {AMD: 2}, node="k")
    assert cluster.output("both").count("amdgpu device 740f") == 2
    verdicts = [gpu["verdict"] for gpu in cluster.report("k")["gpus"]]
    assert [(verdict["result"], verdict["depth"]) for verdict in verdicts] == [
        ("Pass", "compute")
    ] * 2
    hardware = cluster.lab.hardware("k")
    assert (hardware.usable(0), hardware.usable(1)) == (True, True)
