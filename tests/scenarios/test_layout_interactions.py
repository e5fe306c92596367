"""Where layouts meet modes, names, faults and each other."""

import pytest

from gpusteward.api.desired_config import DesiredConfig, MigRequest, SharedResource, SharingRequest
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, Rule, Selector
from tests.scenarios.test_mps import sharing  # noqa: F401

GPU, HALF = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb"
FIRST, SECOND = Selector(index=(0,)), Selector(index=(1,))
HALVES = Mig(devices={"3g.40gb": 2})


def profile(*rules, **others):
    return DesiredConfig(profile="p", rules=rules, **others)


def labelled(config, **others):
    return DesiredConfig(mig=MigRequest(config, labelled=True), **others)


async def succeeded(node):
    await node.until(lambda: node.status.state == "success")
    return node


async def stays_refused(node):
    """Wait until a refused node has nothing left to do, and see it stay so."""
    await node.until(lambda: node.status.state == "failed" and node.condition("GPUReady").holds)
    writes = len(node.machine.journal)
    await node.more_passes(20)
    assert (node.status.state, len(node.machine.journal)) == ("failed", writes)
    return node.condition("Settled").message


IMPOSSIBLE = {
    "a misspelt name": ("a100", labelled("all-9g.99gb", mode=CONTAINER), "valid: all-disabled"),
    "too many": ("a100", profile(Rule(mig=Mig(devices={"3g.40gb": 3})), mode=CONTAINER), "3g.40gb"),
    "a wrong pair": (
        "mi300x",
        profile(Rule(partition=Partition("SPX", "NPS4")), mode=CONTAINER),
        "cannot have SPX with NPS4",
    ),
}


@pytest.mark.parametrize(("hardware", "bad", "words"), IMPOSSIBLE.values(), ids=list(IMPOSSIBLE))
async def test_an_impossible_layout_takes_no_gpu_from_vms(bench, hardware, bad, words):
    node = await succeeded(await bench(hardware))
    await node.switch(PASSTHROUGH)
    before = len(node.machine.journal), len(node.disruptions), node.offered()
    node.amend(purpose=bad)
    assert words in await stays_refused(node)
    assert (len(node.machine.journal), len(node.disruptions), node.offered()) == before


async def test_a_flaw_that_only_the_driver_shows_is_tried_once(bench, monkeypatch):
    monkeypatch.setattr("gpusteward.agent.inventory.capabilities_of", lambda gpu: None)
    node = await succeeded(await bench("a100", purpose=DesiredConfig(PASSTHROUGH)))
    node.amend(purpose=labelled("all-9g.99gb", mode=CONTAINER))
    assert "valid: all-disabled" in await stays_refused(node)
    assert node.bindings() == ["vfio-pci"]
    node.amend(purpose=labelled("all-3g.40gb", mode=CONTAINER))
    assert (await succeeded(node)).offered() == {GPU: 2}


async def test_a_bad_request_while_the_driver_is_away_keeps_the_last_good_one(bench):
    node = await succeeded(await bench("a100,driver=container", purpose=labelled("all-3g.40gb")))
    await node.stop()
    node.machine.reboot()
    node.amend(purpose=labelled("all-3g.41gb"))
    node.start()
    await node.settled()
    node.machine.start_driver("compute")
    assert "did you mean all-3g.40gb" in await stays_refused(node)
    await node.until(lambda: node.offered() == {GPU: 2})


@pytest.mark.parametrize(
    ("hardware", "rule"),
    [
        ("mi300x:2", Rule(SECOND, partition=Partition("CPX"))),
        ("h100:2,mig=3g.40gb:2", Rule(SECOND, mig=Mig(enabled=False))),
    ],
)
async def test_a_new_node_offers_nothing_under_a_name_that_will_not_last(bench, hardware, rule):
    node = await succeeded(await bench(hardware, purpose=profile(rule)))
    final = {(name, id) for name, devices in node.kubelet.devices.items() for id in devices}
    assert {
        (listing.resource, id) for listing in node.kubelet.history for id in listing.devices
    } == final


async def test_a_new_strategy_waits_for_its_turn_and_empties_only_what_it_renames(bench):
    rules = (Rule(Selector(model="*A100*"), mig=HALVES),)
    node = await succeeded(await bench("a100+mi210", purpose=profile(*rules)))
    await node.kubelet.admit("x/renamed", {GPU: 1})
    await node.kubelet.admit("x/spared", {"amd.com/gpu": 1})
    node.granting = False
    node.amend(purpose=profile(*rules, naming={"nvidia": "mixed", "amd": "mixed"}), paused=True)
    await node.waits("Paused")
    node.amend(paused=False)
    await node.waits("Queued")
    assert node.offered() == {GPU: 2, "amd.com/gpu": 1}
    node.granting = True
    await node.waits("Emptying")
    assert node.status.ask.pods == ("x/renamed",)
    node.kubelet.release("x/renamed")
    assert (await succeeded(node)).offered() == {HALF: 2, "amd.com/gpu": 1}


async def test_no_successor_gets_a_device_under_its_retired_name(bench):
    node = await succeeded(await bench("mi300x:2"))
    [held] = (await node.kubelet.admit("x/old", {"amd.com/gpu": 1})).ids["amd.com/gpu"]
    [other] = (gpu.address for gpu in node.status.gpus if gpu.address != held)
    node.amend(purpose=profile(Rule(Selector(address=(other,)), partition=Partition("DPX"))))
    assert "pod x/old" in await node.waits("Held")
    assert node.offered() == {"amd.com/gpu": 0, "amd.com/dpx_nps1": 2}
    await node.kubelet.pre_start("x/old")


@pytest.mark.parametrize("options", [{"sharing": "mps"}, {"fail_requests_greater_than_one": True}])
async def test_a_pod_that_asks_for_two_gets_the_gpus_that_allow_it(sharing, options):  # noqa: F811
    node = await succeeded(await sharing("t4:3", Rule(FIRST, replicas=4, **options)))
    given = (await node.kubelet.admit("two", {GPU: 2})).ids[GPU]
    assert sorted(given) == sorted(gpu.uuid for gpu in node.status.gpus[1:])


async def test_a_gpu_that_needs_a_reboot_holds_up_no_other(sharing):  # noqa: F811
    node = await succeeded(await sharing("a100:2"))
    node.machine.fault("mig-reset-ignored", 0)
    node.amend(purpose=profile(Rule(FIRST, mig=HALVES), Rule(replicas=2, sharing="mps")))
    await node.until(lambda: node.status.state == "failed" and node.offered() == {GPU: 2})
    assert "a reboot is needed" in node.condition("Settled").message


async def test_at_boot_a_process_holds_up_only_its_own_gpu(bench):
    async def prepare(node):
        node.machine.start_process("monitor", 0)

    amd, nvidia = Rule(Selector("amd"), partition=Partition("DPX")), Rule(mig=HALVES)
    node = await bench("mi300x+a100", prepare=prepare, purpose=profile(amd, nvidia))
    await node.until(lambda: node.offered() == {GPU: 2})
    assert "(monitor)" in await node.waits("HeldByProcess")


async def test_a_daemon_that_is_down_does_not_keep_another_gpus_place(sharing):  # noqa: F811
    by_mps = Rule(FIRST, replicas=2, sharing="mps")
    node = await succeeded(await sharing("h100:2", by_mps))
    node.pulls = False
    await node.waits("AwaitingOperands")
    node.amend(purpose=profile(by_mps, Rule(mig=HALVES)))
    await node.until(lambda: node.offered().get(HALF) == 2 and node.status.ask is None)
    assert len(node.disruptions) == 1


async def test_a_lost_gpu_does_not_make_its_label_a_mistake(bench):
    node = await succeeded(await bench("a100+t4", purpose=labelled("all-3g.40gb")))
    node.machine.fault("off-bus", 0)
    assert (await node.settled("1/2")).state == "success"


async def test_a_sharing_config_that_fits_nothing_is_a_warning(bench):
    entry = SharedResource("nvidia.com/mig-1g.5gb", Rule(replicas=4))
    purpose = DesiredConfig(sharing=SharingRequest("small", labelled=True, resources=(entry,)))
    node = await succeeded(await bench("a100,mig=1g.10gb:2", purpose=purpose))
    assert node.status.warnings == (
        "device plugin config small is for none of these devices: nvidia.com/mig-1g.5gb",
    )
