from dataclasses import replace

import pytest

from gpusteward.api.conditions import condition
from gpusteward.api.meta import Metadata
from gpusteward.api.node import GPUNode, NodeStatus, ResourceStatus
from gpusteward.cli.render.nodes import summarise
from gpusteward.controller.cache.nodes import NodeRecord

READY = condition("GPUReady", True, "Proven", "fine")
REPORT = NodeStatus(
    boot_id="boot",
    resources=(ResourceStatus("amd.com/gpu", 8, 8),),
    conditions=(READY, condition("Settled", True, "Offered", "fine")),
)
NODE = NodeRecord(
    "n",
    boot_id="boot",
    labels={"gpusteward.io/state": "success"},
    conditions=(READY,),
    counts={"amd.com/gpu": ("8", "8")},
)
DEAD = condition("GPUReady", False, "AgentNotReady", "waiting for the pod")

CASES = {
    "all is well": (NODE, "success", True, ""),
    "nothing allocatable": (
        replace(NODE, counts={"amd.com/gpu": ("8", "0")}),
        "pending",
        False,
        "controller",
    ),
    "rebooted unnoticed": (replace(NODE, boot_id="next"), "pending", True, "controller"),
    "a dead agent": (
        replace(NODE, labels={}, conditions=(DEAD,)),
        "pending",
        False,
        "waiting for the pod",
    ),
}


@pytest.mark.parametrize(("node", "state", "ready", "words"), CASES.values(), ids=list(CASES))
def test_status_does_not_take_the_nodes_labels_on_trust(node, state, ready, words):
    summary = summarise(node, GPUNode(Metadata("n"), status=REPORT))
    assert (summary.state, summary.ready, bool(summary.problems)) == (state, ready, bool(words))
    assert words in "".join(summary.problems)
