"""Each example, applied as its own comments say, does what they promise."""

import re
import shlex

import pytest
import yaml

from tests.support import CHECKOUT, eventually, gpusteward

EXAMPLES = CHECKOUT / "examples"


def follow(cluster, example, node):
    """Run the commands in an example's opening comment."""
    commands = re.findall(r"^#   (\w.*)", (EXAMPLES / example).read_text(), re.MULTILINE)
    assert commands
    for line in commands:
        words = shlex.split(line.replace("NODE", node))
        program, *args = (re.sub("^examples", str(EXAMPLES), item) for item in words)
        if program == "kubectl":
            cluster.kubectl(*args)
        else:
            done = gpusteward(*args, KUBECONFIG=cluster.lab.kubeconfig)
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("example", "hardware", "offered"),
    [
        (
            "divided.yaml",
            "a100+t4+mi300x+flex-170",
            {
                "nvidia.com/mig-3g.40gb": 1,
                "nvidia.com/mig-2g.20gb": 1,
                "nvidia.com/mig-1g.10gb": 2,
                "nvidia.com/gpu.shared": 4,
                "amd.com/gpu": 8,
                "gpu.intel.com/i915": 1,
                "gpu.intel.com/vf": 2,
            },
        ),
        ("mixed-use.yaml", "t4:4", {"nvidia.com/gpu": 2, "nvidia.com/TU104GL_TESLA_T4": 1}),
        ("vgpu-profile.yaml", "a10:2,driver=vgpu", {"nvidia.com/NVIDIA_A10-12Q": 4}),
    ],
    ids=["divided", "mixed-use", "vgpu-profile"],
)
def test_a_profile(cluster, example, hardware, offered):
    cluster.join_settled(f"a={hardware}")
    follow(cluster, example, "a")
    eventually(lambda: cluster.offered("a"), offered)
    cluster.kubectl("delete", "--filename", str(EXAMPLES / example))


def test_the_vgpu_configmap(cluster):
    path = str(EXAMPLES / "vgpu-configmap.yaml")
    cluster.kubectl("apply", "--filename", path)
    cluster.set_policy({"nvidia": {"vgpuConfig": {"name": "vgpu-layouts"}}})
    cluster.join("a=a10,driver=vgpu", labels={"gpusteward.io/mode": "vm-vgpu"})
    eventually(lambda: cluster.labels("a").get("nvidia.com/vgpu.config.state"), "success")
    assert cluster.offered("a") == {"nvidia.com/NVIDIA_A10-24Q": 1}
    follow(cluster, "vgpu-configmap.yaml", "a")
    eventually(lambda: cluster.offered("a"), {"nvidia.com/NVIDIA_A10-4Q": 6})
    cluster.kubectl("delete", "--filename", path)


@pytest.mark.release
def test_with_the_edge_values_a_lone_node_reboots_for_a_gpu_that_is_off_the_bus(cluster):
    cluster.set_policy(yaml.safe_load((EXAMPLES / "values/edge.yaml").read_text())["policy"])
    cluster.join_settled("a=t4")

    def boot():
        return cluster.kubectl("get", "node/a", "--output=jsonpath={.status.nodeInfo.bootID}")

    before = boot()
    cluster.fault("a", "off-bus", 0)
    eventually(lambda: boot() != before, True)
    eventually(lambda: cluster.offered("a"), {"nvidia.com/gpu": 1})
