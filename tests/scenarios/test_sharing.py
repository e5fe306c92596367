"""Time-slicing: replicas of a GPU, and what changing them does to the pods on it."""

import pytest

from gpusteward.agent.devices.topology import SharedDevice, prefer_replicas
from gpusteward.api.desired_config import DesiredConfig, SharedResource, SharingRequest
from gpusteward.api.layouts import Partition
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector
from gpusteward_lab.light.devices import AdmissionError

GPU, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"


def profile(*rules):
    return DesiredConfig(profile="p", rules=rules)


async def reach(node, purpose):
    node.amend(purpose=purpose)
    assert (await node.settled()).state == "success", node.condition("Settled")


async def shared(bench, hardware, **rule):
    node = await bench(hardware, purpose=profile(Rule(**rule)))
    assert (await node.settled()).state == "success", node.condition("Settled")
    return node


@pytest.mark.parametrize(
    ("hardware", "resource", "last_id", "writes"),
    [
        ("t4", GPU, "{0.uuid}::2", []),
        ("mi210", "amd.com/gpu", "{0.address}::2", [("enforce_isolation", "1")]),
        ("flex-170", "gpu.intel.com/i915", "card1-2", []),
    ],
)
async def test_every_vendor_shares_under_its_own_ids(bench, hardware, resource, last_id, writes):
    node = await shared(bench, hardware, replicas=3)
    [gpu] = node.status.gpus
    assert node.offered() == {resource: 3}
    assert node.kubelet.healthy(resource)[-1] == last_id.format(gpu)
    answers = [(await node.kubelet.admit(f"x/{pod}", {resource: 1})).answer for pod in "abc"]
    assert answers[0].devices
    assert answers[0] == answers[1] == answers[2]
    await node.until(lambda: node.status.gpus[0].holders == ("x/a", "x/b", "x/c"))
    written = [(w.path.rpartition(f"/{gpu.address}/")[2], w.data) for w in node.machine.journal]
    assert (written, node.disruptions) == (writes, [])
    assert {len(listing.devices) for listing in node.kubelet.history} == {3}


async def test_partitions_are_shared_too(bench):
    node = await shared(bench, "mi300x:2", partition=Partition("QPX"), replicas=3)
    assert node.offered() == {"amd.com/gpu": 24}


async def test_each_gpu_has_its_own_count_and_name(bench):
    first = Rule(Selector(index=(0,)), replicas=5, resource_name=SHARED)
    node = await bench("t4:3", purpose=profile(first, Rule(Selector(index=(1,)), replicas=2)))
    await node.settled()
    assert node.offered() == {SHARED: 5, GPU: 3}
    await reach(node, DesiredConfig())  # with no label, sharing ends
    assert (node.offered(), node.kubelet.counts()[SHARED]) == ({GPU: 3}, (0, 0))


async def test_a_fault_takes_out_every_replica_of_its_gpu_and_no_other(bench):
    node = await shared(bench, "t4:2", replicas=4)
    node.machine.fault("off-bus", 1)
    await node.settled("1/2")
    assert node.kubelet.counts()[GPU] == (8, 4)
    assert {id.partition("::")[0] for id in node.kubelet.healthy(GPU)} == {node.status.gpus[0].uuid}


async def test_more_replicas_disturb_nobody_and_need_no_grant(bench):
    node = await shared(bench, "t4", replicas=4)
    await node.kubelet.admit("x/a", {GPU: 1})
    seen = len(node.kubelet.history)
    await reach(node, profile(Rule(replicas=8)))
    assert (node.offered(), node.disruptions) == ({GPU: 8}, [])
    assert [len(listing.devices) for listing in node.kubelet.history[seen:]] == [8]


async def test_fewer_replicas_empty_only_those_that_go(bench):
    node = await shared(bench, "t4", replicas=4)
    for pod in "abcd":
        await node.kubelet.admit(f"x/{pod}", {GPU: 1})
    node.amend(purpose=profile(Rule(replicas=3)))
    await node.waits("Emptying")
    assert (node.status.ask.pods, node.offered()) == (("x/d",), {GPU: 3})

    node.amend(purpose=profile(Rule(replicas=2)))  # the grant was not for this
    await node.until(lambda: node.status.ask.pods == ("x/c", "x/d") and node.status.ask.withdrawn)
    assert len(node.disruptions) == 2
    node.kubelet.release("x/c")
    node.kubelet.release("x/d")
    await node.settled()
    assert node.kubelet.counts()[GPU] == (2, 2)
    assert node.status.gpus[0].holders == ("x/a", "x/b")
    await node.kubelet.pre_start("x/a")


@pytest.mark.parametrize(
    ("hardware", "resource"), [("t4", GPU), ("flex-170", "gpu.intel.com/i915")]
)
async def test_a_gpu_that_a_pod_has_to_itself_is_not_shared_under_it(bench, hardware, resource):
    node = await bench(hardware)
    await node.settled()
    await node.kubelet.admit("x/alone", {resource: 1})
    node.granting = False
    node.amend(purpose=profile(Rule(replicas=4)))
    await node.waits("Queued")
    await node.stop()
    node.start()
    await node.waits("Queued")
    assert node.offered() == {resource: 1}
    node.granting = True
    assert "pod x/alone" in await node.waits("Emptying")
    node.kubelet.release("x/alone")
    await node.settled()
    assert node.offered() == {resource: 4}


async def test_a_pod_that_had_the_gpu_before_the_agent_came_keeps_it_to_itself(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("x/alone", {GPU: 1})
    await node.stop()
    node.lose_every_record()
    node.amend(purpose=profile(Rule(replicas=4)))
    node.start()
    assert "pod x/alone" in await node.waits("Held")
    assert node.offered() == {GPU: 0}
    await node.kubelet.pre_start("x/alone")
    node.kubelet.release("x/alone")
    await node.settled()
    assert node.kubelet.counts()[GPU] == (4, 4)


async def test_every_replica_is_emptied_before_the_gpu_goes_to_a_vm(bench):
    node = await shared(bench, "t4", replicas=4)
    for pod in "ab":
        await node.kubelet.admit(f"x/{pod}", {GPU: 1})
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    await node.waits("Emptying")
    assert (node.status.ask.pods, node.machine.journal) == (("x/a", "x/b"), [])


async def test_a_paused_node_keeps_its_replicas(bench):
    node = await shared(bench, "t4", replicas=4)
    node.amend(purpose=profile(Rule(replicas=8)), paused=True)
    await node.waits("Paused")
    assert node.offered() == {GPU: 4}


async def test_two_replicas_are_of_different_gpus_and_each_gpu_is_given_once(bench):
    purpose = profile(Rule(replicas=4))
    node = await bench("t4:2", purpose=purpose, injection="envvar")
    uuids = sorted(gpu.uuid for gpu in (await node.settled()).gpus)
    for pod, count in (("two", 2), ("many", 6)):
        answer = (await node.kubelet.admit(pod, {GPU: count})).answer
        assert sorted(answer.envs["NVIDIA_VISIBLE_DEVICES"].split(",")) == uuids


@pytest.mark.parametrize(
    ("option", "most", "words"),
    [
        ("fail_requests_greater_than_one", 1, "may ask for only 1, not 2"),
        ("distinct_replicas", 2, "no 3 replicas of nvidia.com/gpu free on different devices"),
    ],
)
async def test_a_strict_option_refuses_a_container(bench, option, most, words):
    node = await shared(bench, "t4:2", replicas=4, **{option: True})
    await node.kubelet.admit("fits", {GPU: most})
    with pytest.raises(AdmissionError, match=words):
        await node.kubelet.admit("greedy", {GPU: most + 1})


async def test_a_profile_wins_over_the_plugin_config_unless_it_is_only_the_default(bench):
    config = SharingRequest("four", True, resources=(SharedResource(GPU, Rule(replicas=4)),))
    rules = (Rule(Selector(index=(0,)), replicas=2),)
    node = await bench(
        "t4:2+mi210", purpose=DesiredConfig(profile="p", rules=rules, sharing=config)
    )
    status = await node.settled()
    assert node.offered() == {GPU: 6, "amd.com/gpu": 2}
    assert "profile p overrides device plugin config four" in status.warnings
    await reach(
        node, DesiredConfig(profile="p", rules=rules, sharing=config, profile_is_default=True)
    )
    assert node.offered() == {GPU: 8, "amd.com/gpu": 2}


async def test_a_broken_plugin_config_keeps_the_last_good_sharing(bench):
    node = await shared(bench, "t4", replicas=4)
    node.amend(
        purpose=DesiredConfig(sharing=SharingRequest("gone", True, "there is no such config"))
    )
    assert (await node.settled()).state == "failed"
    assert node.condition("Settled").message == "there is no such config"
    assert node.offered() == {GPU: 4}


async def test_another_vendors_layout_is_refused(bench):
    node = await bench("t4+mi300x", purpose=profile(Rule(partition=Partition("DPX"))))
    assert (await node.settled()).state == "failed"
    assert "add select.vendor" in node.condition("Settled").message
    assert node.machine.journal == []


# Card 2 has one replica in use, and card 10 has three. The kubelet's order is arbitrary.
FREE = ["card10-3", "card2-1", "card2-2", "card2-3", *(f"card3-{index}" for index in range(4))]


@pytest.mark.parametrize(
    ("policy", "required", "expected"),
    [
        ("auto", [], ["card3-0", "card2-1", "card10-3"]),
        ("auto", ["card3-2"], ["card3-2", "card2-1", "card10-3"]),
        ("balanced", [], ["card3-0", "card2-1", "card3-1"]),
        ("packed", [], ["card10-3", "card2-1", "card2-2"]),
        ("none", [], ["card10-3", "card2-1", "card3-0"]),
    ],
)
def test_which_replicas_a_pod_gets(policy, required, expected):
    available = {id: SharedDevice(id[:-2], id[:-2], 4) for id in FREE}
    assert prefer_replicas(available, required, 3, policy) == expected
