"""Which taints a Node gets and loses, as a table."""

import pytest

from gpusteward.api.node import NodeSpec
from gpusteward.controller.node_status import DesiredNode, desired_taints

JOINED = {"key": "gpusteward.io/not-ready", "effect": "NoSchedule"}
OURS = JOINED | {"value": "no-usable-gpu"}
FOREIGN = {"key": "maintenance", "effect": "NoExecute"}
ON, OFF = NodeSpec(keep_tainted=True), NodeSpec()
BROKEN, BUSY = DesiredNode(unusable=True), DesiredNode()
SET_UP = DesiredNode(lift_startup_taint=True)

CASES = {
    "it is optional": ([], OFF, BROKEN, []),
    "no usable GPU sets it": ([FOREIGN], ON, BROKEN, [FOREIGN, OURS]),
    "it is not set twice": ([JOINED], ON, BROKEN, [JOINED]),
    "ours goes although a change is pending": ([OURS, FOREIGN], ON, BUSY, [FOREIGN]),
    "a new node's waits for its profile": ([JOINED], ON, BUSY, [JOINED]),
    "and then goes": ([JOINED, FOREIGN], OFF, SET_UP, [FOREIGN]),
    "turning it off lifts it": ([OURS], OFF, BROKEN, []),
    "it follows a new key": (
        [OURS],
        NodeSpec(keep_tainted=True, startup_taint="gpu"),
        BROKEN,
        [OURS | {"key": "gpu"}],
    ),
}


@pytest.mark.parametrize(("before", "spec", "shown", "after"), CASES.values(), ids=CASES)
def test_taints(before, spec, shown, after):
    assert desired_taints(before, spec, shown, changing=False) == after
