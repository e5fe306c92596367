"""A canary that returns to a request which names no layout gets its old layout back."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.profile import Rule, Sriov
from gpusteward.api.rollout import LastGood, NodeRollout, Revision

HALVES = Rule(mig=Mig(devices={"3g.40gb": 2}))
LAYOUTS = {
    "a whole GPU": ("a100", None, Rule(mig=Mig())),
    "adopted MIG instances": ("a100", HALVES, Rule(mig=Mig())),
    "AMD's partitions": ("mi300x", None, Rule(partition=Partition("CPX"))),
    "virtual functions": ("flex-170,vfs=2", None, Rule(sriov=Sriov(vfs=3))),
}
ON_TRIAL = NodeRollout(last_good=LastGood(Revision(DesiredConfig())))


def layout(node):
    return node.offered(), [(gpu.layout, gpu.pci.vfs) for gpu in node.status.gpus]


@pytest.mark.parametrize(("hardware", "before_trial", "tried"), LAYOUTS.values(), ids=LAYOUTS)
async def test_the_layout_from_before_the_trial_returns(bench, hardware, before_trial, tried):
    node = await bench(
        hardware, purpose=DesiredConfig(rules=(before_trial,) if before_trial else ())
    )
    await node.settled()
    await node.switch()
    before = layout(node)
    node.amend(purpose=DesiredConfig(rules=(tried,)), rollout=ON_TRIAL)
    await node.settled()
    assert layout(node) != before
    await node.restart()

    node.amend(purpose=DesiredConfig(), rollout=NodeRollout())
    assert (await node.settled()).state == "success"
    assert layout(node) == before


async def test_a_layout_that_has_passed_its_trial_is_left_as_found(bench):
    node = await bench("a100")
    await node.settled()
    node.amend(purpose=DesiredConfig(rules=(HALVES,)), rollout=ON_TRIAL)
    await node.settled()
    node.amend(rollout=NodeRollout())
    await node.settled()
    proven = layout(node)
    await node.switch()
    assert layout(node) == proven


async def test_taking_off_an_obeyed_label_that_left_no_device_restores_the_layout(bench):
    node = await bench("a100")
    await node.settled()
    before = layout(node)
    node.amend(purpose=DesiredConfig(rules=(Rule(mig=Mig()),)), rollout=ON_TRIAL)
    await node.settled()
    node.amend(rollout=NodeRollout())
    await node.restart()
    await node.switch()
    assert layout(node) == before
