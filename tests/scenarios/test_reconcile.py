"""`reconcile` is pure, on the inputs that whole scenarios give it."""

import builtins
import io
import os
import time

import pytest

from gpusteward.agent import loop
from gpusteward.agent.devices.files import Symlink
from gpusteward.agent.reconcile import reconcile
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector
from tests.healing import eager

_IO = (
    *((time, name) for name in ("time", "monotonic", "sleep")),
    *(
        (os, name)
        for name in ("open", "stat", "lstat", "listdir", "scandir", "readlink", "urandom")
    ),
    (builtins, "open"),
    (io, "open"),
)


@pytest.fixture
def passes(monkeypatch):
    """Record the inputs of each call, a printout of them from before it, and the decision."""
    recorded = []

    def recording(*inputs):
        printout = repr(inputs)
        recorded.append((inputs, printout, decision := reconcile(*inputs)))
        return decision

    monkeypatch.setattr(loop, "reconcile", recording)
    return recorded


async def test_the_same_inputs_give_the_same_decision_with_no_io(dra_bench, passes):
    node = await dra_bench("a100+mi210", healing=eager())
    await node.prepare("pod", min(node.api.devices()))
    await node.end("pod")
    mig = Rule(Selector(vendor="nvidia"), mig=Mig(devices={"3g.40gb": 2}))
    await node.switch(rules=(mig,))
    node.machine.fault("xid:119", 0)
    await node.until(lambda: node.machine.boot.resets)
    await node.until(lambda: all(gpu.usable for gpu in node.status.gpus))
    await node.switch(PASSTHROUGH)
    await node.stop()

    with pytest.MonkeyPatch.context() as patch:
        for module, name in _IO:
            patch.delattr(module, name)
        again = [reconcile(*inputs) for inputs, *_ in passes]
    actions = {step.action for decision in again for step in decision.steps}
    assert {"Partition", "ResetGPU", "Bind"} <= actions
    for (inputs, printout, decision), repeated in zip(passes, again, strict=True):
        assert repr(inputs) == printout
        assert repr(repeated) == repr(decision)


async def test_only_the_files_that_differ_are_written(bench, passes):
    node = await bench("t4", purpose=DesiredConfig())
    await node.settled()
    wrong = node.options.state_dir / "links/nvidia/libcuda.so"
    target = os.readlink(wrong)
    wrong.unlink()
    wrong.symlink_to("/old")
    passes.clear()
    node.an_hour_passes()
    await node.more_passes()
    assert [file for *_, decision in passes for file in decision.files] == [Symlink(wrong, target)]
