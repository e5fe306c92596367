"""Pods on the clouds' host layouts, and pods that are not root."""

import fnmatch

import pytest

from gpusteward.vendors.nvidia.userspace import MULTIARCH
from gpusteward_lab import operands
from gpusteward_lab.full.boot_config import HOST_ROOT
from gpusteward_lab.hardware.driver_layouts import LAYOUTS
from tests.support import eventually

GPU = "nvidia.com/gpu"
EXPORTER = operands.DCGM_EXPORTER


@pytest.mark.release
@pytest.mark.parametrize("host", LAYOUTS)
def test_a_pod_computes_on_each_clouds_host(cluster, host):
    """Setting MIG mode takes the driver's own nvidia-smi, run by the agent."""
    cluster.join_settled(f"e=a100,host={host}")
    cluster.label("e", "nvidia.com/mig.config=all-3g.40gb")
    [resource] = eventually(
        lambda: [name for name, count in cluster.offered("e").items() if count == 2]
    )
    cluster.start("add", {resource: 1}, node="e")
    cluster.start("triton", {resource: 1}, 'ls "$TRITON_LIBCUDA_PATH/libcuda.so.1"; true', "e")
    assert "Test PASSED" in cluster.output("add")
    told = cluster.output("triton") == f"{MULTIARCH}/libcuda.so.1\n"
    assert told == cluster.report("e")["injection"].endswith("not refreshed")


@pytest.mark.release
def test_the_exporter_loads_nvml_from_gkes_folder(cluster):
    cluster.join_settled("e=t4,host=gke")
    cluster.set_policy({"operands": {EXPORTER: {"enabled": True}}})

    def ready():
        pods = cluster.get("pods", "--namespace=gpusteward", "--field-selector=spec.nodeName=e")
        statuses = (s for pod in pods["items"] for s in pod["status"].get("containerStatuses", []))
        return [status["ready"] for status in statuses if status["name"] == EXPORTER]

    eventually(ready, [True])


def test_a_pod_that_is_not_root_may_open_a_node_that_belongs_to_a_group(cluster):
    cluster.join_settled("e=t4")
    cluster.on("e", "chgrp", "44", f"{HOST_ROOT}/dev/dri/card1")
    eventually(lambda: "additionalGids" in cluster.on("e", "sh", "-c", "cat /var/run/cdi/*"))
    script = "for n in /dev/dri/card1 /dev/dri/by-path/*-card; do stat -c '%a %g' $n; done; id -G"
    user = {"runAsUser": 1000, "runAsGroup": 1000}
    for injection, mode, groups in (("cdi", "66? 44", "1000 44"), ("native", "666 0", "1000")):
        cluster.set_policy({"nvidia": {"injection": injection}})
        cluster.settle()
        cluster.start(injection, {GPU: 1}, script, "e", securityContext=user)
        *nodes, printed_groups = cluster.output(injection).splitlines()
        assert (len(fnmatch.filter(nodes, mode)), printed_groups) == (2, groups), nodes
