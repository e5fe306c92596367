"""The vendors' own samples, converted, do in a cluster what they did under the vendors."""

import pytest
import yaml

from gpusteward_lab import operands
from tests.support import CHECKOUT, eventually, gpusteward, real_file

NVIDIAS = {operands.DRIVER, operands.TOOLKIT, operands.DCGM_EXPORTER}


def adopt(cluster, *files):
    done = gpusteward("convert", *files)
    assert done.returncode == 0, done.stderr
    cluster.kubectl("delete", "gpupolicy/default")
    cluster.apply(done.stdout)
    named = list(yaml.safe_load_all(done.stdout))[-1]["spec"].get("operands", {})
    stand_in = {"repository": "lab.local", "version": "dev", "osSuffix": None}
    cluster.set_policy({"operands": {name: stand_in | {"image": name} for name in named}})


@pytest.fixture
def cluster(cluster):
    yield cluster
    cluster.kubectl("delete", "gpuprofiles", "--all")


@pytest.mark.parametrize(
    "name",
    [
        "nvidia-clusterpolicy.yaml",
        pytest.param("nvidia-helm-values.yaml", marks=pytest.mark.release),
    ],
)
def test_nvidias_defaults(cluster, name):
    adopt(cluster, real_file(name), real_file("nvidia-mig-configmap.yaml"), "--no-profiles")
    cluster.join("a=a100:2,driver=container", labels={"nvidia.com/mig.config": "all-3g.40gb"})
    eventually(lambda: cluster.offered("a"), {"nvidia.com/gpu": 4})
    eventually(lambda: cluster.operands_on("a"), NVIDIAS)

    if "clusterpolicy" in name:  # which has sandbox workloads on
        cluster.join(
            "b=a10,driver=vgpu,vfs=32", labels={"nvidia.com/gpu.workload.config": "vm-vgpu"}
        )
        eventually(lambda: cluster.offered("b"), {"nvidia.com/NVIDIA_A10-12Q": 2})
        assert cluster.operands_on("b") == {operands.VGPU_DEVICE_MANAGER}


def test_amds_and_intels_samples_together(cluster):
    adopt(cluster, real_file("amd-deviceconfig.yaml"), real_file("intel-gpudeviceplugin.yaml"))
    cluster.join("a=mi300x", labels={"dcm.amd.com/gpu-config-profile": "cpx_nps4_all"})
    cluster.join("b=flex-170:2")
    eventually(lambda: cluster.offered("a"), {"amd.com/gpu": 8})
    shares = {"gpu.intel.com/i915": 20, "gpu.intel.com/monitoring": 1}
    eventually(lambda: cluster.offered("b"), shares)
    eventually(lambda: cluster.operands_on("a"), {operands.AMD_EXPORTER})


def test_a_profile_does_what_its_config_did(cluster):
    cluster.apply(gpusteward("convert", CHECKOUT / "examples/mig-configmap.yaml").stdout)
    cluster.join("a=a100", labels={"gpusteward.io/profile": "mig-halves"})
    eventually(lambda: cluster.offered("a"), {"nvidia.com/gpu": 2})
    assert cluster.report("a")["gpus"][0]["layout"] == "2 x 3g.40gb"
