"""An agent that finds the verdicts of a release whose fingerprints differ from its own."""

import json

import pytest

from gpusteward.agent.devices import files
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import PASSTHROUGH, Rule

GPU = "nvidia.com/gpu"


async def upgrade(node, meanwhile=lambda: None):
    await node.stop()
    for path in node.options.state_dir.glob("state*.json"):
        state = json.loads(path.read_bytes())
        for record in state["memory"]["proofs"].values():
            record["fingerprint"] = "0123456789abcdef"
        path.write_text(json.dumps(state))
    meanwhile()
    node.start()
    await node.until(lambda: node.status.labels is not None)
    await node.more_passes(25)


async def test_a_queued_change_still_waits_for_its_grant(bench):
    node = await bench("t4:2")
    await node.settled()
    node.granting = False
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    await node.waits("Queued")
    await upgrade(node)
    assert (node.condition("Settled").reason, node.bindings()) == ("Queued", ["nvidia"] * 2)


@pytest.mark.parametrize(
    ("hardware", "rule", "name"),
    [("t4:2", Rule(), ""), ("a100", Rule(mig=Mig(on_demand=True)), "1g-10gb-0")],
)
async def test_a_claim_keeps_its_cdi_spec_and_no_step_is_taken(
    dra_bench, monkeypatch, hardware, rule, name
):
    node = await dra_bench(hardware, rule)
    await node.until(lambda: not node.instances())
    await node.prepare("pod", next(shown for shown in node.api.shown if shown.endswith(name)))
    await node.more_passes()
    publications, written, write = len(node.api.history), [], files.write
    monkeypatch.setattr(files, "write", lambda wanted: written.extend(wanted) or write(wanted))
    await upgrade(node.node)
    assert (written, node.api.history[publications:], node.agent._executor.counts) == ([], [], {})


async def test_a_free_gpu_is_probed_again(bench):
    node = await bench("t4")
    await node.settled()
    await upgrade(node, lambda: node.machine.fault("compute-broken"))
    await node.finds("WrongResult")


async def test_a_verdict_from_before_a_reboot_is_not_taken_over(bench):
    node = await bench("t4")
    await node.settled()

    def reboot():
        node.machine.reboot()
        node.machine.fault("compute-stalled")

    await upgrade(node, reboot)
    assert node.kubelet.healthy(GPU) == []
