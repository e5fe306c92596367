"""Whether the agent fits on a node, by the scheduler's sums."""

import msgspec
import pytest

from gpusteward.api.labels import MODE_LABEL, PRESENT_LABEL, STARTUP_TAINT
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.preemption import PodRequests, is_meant_for_gpus, shortages

NODE = (("cpu", "1930m"), ("memory", "1048576Ki"), ("pods", "3"))


def asking(**requests):
    return {"resources": {"requests": requests}}


AGENT = {"containers": [asking(cpu="20m", memory="96Mi")]}
SIDECAR = asking(cpu="1") | {"restartPolicy": "Always"}
CASES = {
    "an exact fit": ([{"containers": [asking(cpu="1910m", memory="928Mi")]}], []),
    "memory": ([{"containers": [asking(memory="500M"), asking(memory="5e8")]}], ["memory"]),
    "pods": ([{}, {}, {}], ["pods"]),
    "a limit alone is the request": (
        [{"containers": [{"resources": {"limits": {"cpu": 2}}}]}],
        ["cpu"],
    ),
    "an init container ends first": (
        [{"initContainers": [asking(cpu="1")], "containers": [asking(cpu="1")]}],
        [],
    ),
    "a sidecar does not": (
        [{"initContainers": [SIDECAR], "containers": [asking(cpu="1")]}],
        ["cpu"],
    ),
    "the pod's own request and overhead": ([asking(cpu="1") | {"overhead": {"cpu": "1"}}], ["cpu"]),
}


@pytest.mark.parametrize(("pods", "lacking"), CASES.values(), ids=CASES)
def test_what_a_node_lacks_for_the_agent(pods, lacking):
    assert shortages(NODE, msgspec.convert([*pods, AGENT], list[PodRequests])) == lacking


def test_only_a_node_that_is_meant_for_gpus_is_worth_a_preemption():
    def meant(**fields):
        return is_meant_for_gpus(NodeRecord("n", **fields), STARTUP_TAINT)

    assert not meant(labels={PRESENT_LABEL: "false"}, pairs=("kubernetes.io/os=linux",))
    assert meant(taints=({"key": STARTUP_TAINT},))
    assert meant(labels={MODE_LABEL: "container"})
    assert meant(counts={"nvidia.com/gpu": ("1", "1")})
    assert meant(pairs=("cloud.google.com/gke-accelerator=nvidia-l4",))


@pytest.mark.parametrize(
    ("label", "meant"),
    [
        ("k8s.amazonaws.com/accelerator=nvidia-tesla-t4", True),
        ("karpenter.k8s.aws/instance-gpu-count=8", True),
        ("eks.amazonaws.com/instance-gpu-count=1", True),
        ("kubernetes.azure.com/accelerator=nvidia", True),
        ("feature.node.kubernetes.io/pci-10de.present=true", True),
        ("feature.node.kubernetes.io/pci-0302_10de.present=true", True),
        ("feature.node.kubernetes.io/pci-1200_1002.present=true", True),
        ("feature.node.kubernetes.io/pci-0380_8086.present=true", True),
        ("feature.node.kubernetes.io/pci-8086.present=true", False),
        ("feature.node.kubernetes.io/pci-0300_1a03.present=true", False),  # a server's BMC
    ],
)
def test_the_labels_that_show_a_gpu(label, meant):
    assert is_meant_for_gpus(NodeRecord("n", pairs=(label,)), STARTUP_TAINT) == meant
