"""Whether the agent fits on a node, by the scheduler's sums."""

import msgspec
import pytest

from gpusteward.api import names
from gpusteward.controller.records import NodeRecord
from gpusteward.controller.room import PodSpec, is_meant_for_gpus, shortages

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
    assert shortages(NODE, msgspec.convert([*pods, AGENT], list[PodSpec])) == lacking


def test_only_a_node_that_is_meant_for_gpus_is_worth_a_preemption():
    def meant(**fields):
        return is_meant_for_gpus(NodeRecord("n", **fields), names.STARTUP_TAINT)

    assert not meant(labels={names.PRESENT: "false"}, pairs=("kubernetes.io/os=linux",))
    assert meant(taints=({"key": names.STARTUP_TAINT},))
    assert meant(labels={names.MODE: "container"})
    assert meant(counts={"nvidia.com/gpu": ("1", "1")})
    assert meant(pairs=("cloud.google.com/gke-accelerator=nvidia-l4",))
