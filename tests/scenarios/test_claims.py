"""GPUs that are offered through DRA: their slices, their claims, and moving them."""

import asyncio
import json
from fnmatch import fnmatch

import pytest
from msgspec.structs import replace

from gpusteward.agent.dra import claims
from gpusteward.api.desired_config import DesiredConfig, SharedResource, SharingRequest
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.node import DraSupport
from gpusteward.api.profile import PASSTHROUGH, VGPU, Rule, Selector, Sriov
from gpusteward.kube.api import ApiError
from gpusteward.kubelet.dra import DraPlugin
from gpusteward.snapshot import redact
from gpusteward_lab.light.injection import CreateError
from gpusteward_lab.light.plugin import PluginError
from tests.healing import GPU, OFF, eager, resets

FIRST, SECOND = (Selector(index=(index,)) for index in (0, 1))


def attributes(device):
    return {key: next(iter(value.values())) for key, value in device["attributes"].items()}


def names(node):
    return sorted(node.api.shown)


@pytest.mark.parametrize(
    ("hardware", "rule", "count", "expected"),
    [
        ("h100", Rule(), 1, "nvidia hopper gpu - 80Gi"),
        ("a100", Rule(mig=Mig(devices={"3g.40gb": 2})), 2, "nvidia ampere mig 3g.40gb 40192Mi"),
        ("mi210", Rule(), 1, "amd gfx90a gpu - 65520Mi"),
        ("mi300x", Rule(partition=Partition("DPX")), 2, "amd gfx942 partition dpx_nps1 98296Mi"),
        ("flex-170", Rule(sriov=Sriov(2)), 2, "intel xe-hpg vf - *"),
        ("t4", Rule(mode=PASSTHROUGH), 1, "nvidia * passthrough - *"),
        ("a10,driver=vgpu", Rule(mode=VGPU, vgpu={"A10-12Q": 2}), 2, "nvidia * vgpu A10-12Q 0"),
    ],
)
async def test_every_kind_of_device_is_described_alike_and_can_be_claimed(
    dra_bench, hardware, rule, count, expected
):
    node = await dra_bench(hardware, rule)
    devices = node.api.devices()
    assert (node.status.state, len(devices), node.offered()) == ("success", count, {})
    for device in devices.values():
        values = attributes(device)
        words = [values[key] or "-" for key in ("vendor", "architecture", "kind", "profile")]
        assert fnmatch(" ".join([*words, device["capacity"]["memory"]["value"]]), expected)
        assert len(values) == 14
        assert values["parent"] == values["fabric"] == node.machine.gpus[0].address
        assert values["resource.kubernetes.io/pcieRoot"].startswith("pci0000:")

    for number, name in enumerate(devices):
        await node.prepare(f"pod-{number}", name)
    given = [set(node.view(f"pod-{number}").nodes) for number in range(count)]
    assert all(nodes - set().union(*(e for e in given if e is not nodes)) for nodes in given)
    await node.until(lambda: sum(len(gpu.holders) for gpu in node.status.gpus) == count)


async def test_a_gpu_on_vfio_is_described_as_its_driver_last_did(dra_bench):
    node = await dra_bench("h100")
    await node.switch(PASSTHROUGH, default_allocation="dra")
    [device] = node.api.devices().values()
    assert (attributes(device)["architecture"], attributes(device)["mode"]) == (
        "hopper",
        PASSTHROUGH,
    )
    assert device["capacity"]["memory"]["value"] == "80Gi"


async def test_linked_gpus_share_a_fabric_and_others_do_not(dra_bench):
    node = await dra_bench("mi300x:2+t4:2")
    fabrics = [attributes(device)["fabric"] for _, device in sorted(node.api.devices().items())]
    assert fabrics[0] == fabrics[1]
    assert len(set(fabrics)) == 3


async def test_a_rule_overrides_the_policy_and_a_shared_gpu_stays_with_the_plugin(dra_bench):
    node = await dra_bench("t4:3", Rule(FIRST, allocation="devicePlugin"), Rule(SECOND, replicas=4))
    assert [gpu.allocation for gpu in node.status.gpus] == ["devicePlugin", "devicePlugin", "dra"]
    assert (node.offered(), len(names(node))) == ({GPU: 5}, 1)

    sharing = SharingRequest("two", resources=(SharedResource(GPU, Rule(replicas=2)),))
    await node.switch(
        rules=(Rule(FIRST, allocation="dra"),), sharing=sharing, default_allocation="dra"
    )
    assert (node.offered(), len(names(node))) == ({GPU: 4}, 1)
    assert "device plugin config two is ignored" in node.status.warnings[0]


async def test_moving_a_gpu_waits_for_its_pod_and_never_offers_it_both_ways(dra_bench):
    node, both = await dra_bench("t4", allocation="devicePlugin"), []
    node.kubelet.on_listing = lambda _: both.append(node.kubelet.healthy(GPU) and node.api.shown)
    publish = node.api.publish

    def watched(*args):
        publish(*args)
        both.append(node.kubelet.healthy(GPU) and node.api.shown)

    node.api.publish = watched
    await node.kubelet.admit("old", {GPU: 1})
    node.amend(purpose=DesiredConfig(default_allocation="dra"))
    assert "pod default/old to end, to offer nvidia GPU 0" in await node.waits("Emptying")
    assert not names(node)
    node.kubelet.release("old")
    await node.settled()
    await node.prepare("new", *names(node))

    node.amend(purpose=DesiredConfig())
    assert "pod default/new to end" in await node.waits("Emptying")
    assert (names(node), node.offered()) == ([], {})
    assert node.view("new").nodes  # its container may still restart
    await node.end("new")
    await node.settled()
    assert (node.offered(), any(both), len(node.disruptions)) == ({GPU: 1}, False, 2)
    assert not [write for write in node.machine.journal if "dev/char" not in write.path]


async def test_a_gpu_is_not_moved_while_its_slice_cannot_be_withdrawn(dra_bench):
    node = await dra_bench("t4")
    node.api.reachable = False
    node.amend(purpose=DesiredConfig())
    await node.waits("Withdrawing")
    assert node.offered() == {}
    node.api.reachable = True
    await node.until(lambda: node.offered() == {GPU: 1})


async def test_a_gpu_that_a_pod_has_from_a_plugin_is_not_listed_by_a_new_agent(dra_bench):
    node = await dra_bench("t4:2", allocation="devicePlugin")
    await node.kubelet.admit("old", {GPU: 1})
    await node.stop()
    node.lose_every_record()
    node.amend(purpose=DesiredConfig(default_allocation="dra"))
    node.start()
    assert "pod default/old has it from a device plugin" in await node.waits("Held")
    assert len(names(node)) == 1


async def test_a_claim_is_shared_and_prepared_once_and_every_pod_is_a_holder(dra_bench):
    node = await dra_bench("t4:2")
    await node.prepare("one", names(node)[1], claim="both")
    await node.prepare("two", claim="both")
    await node.until(lambda: node.status.gpus[1].holders == ("default/one", "default/two"))
    assert node.view("one") == node.view("two")
    assert node.status.gpus[1].devices[0].claim == "default/both"
    page = await node.agent.exporter.render()
    assert all(f'pod="{pod}",resource="resourceclaim/both"' in str(page) for pod in ("one", "two"))

    await node.end("one")
    await node.until(lambda: node.status.gpus[1].holders == ("default/two",))
    await node.end("two")
    await node.until(lambda: not node.status.gpus[1].holders)
    assert node.records() == set()


@pytest.mark.parametrize("loses_checkpoint", [False, True])
async def test_a_restart_changes_nothing_and_prepares_the_same_again(dra_bench, loses_checkpoint):
    node = await dra_bench("t4:2")
    await node.prepare("pod", names(node)[0])
    view, changes = node.view("pod"), len(node.api.history)
    assert node.records() == {"pod"}
    await node.stop()
    if loses_checkpoint:
        node.lose_every_record()
    node.claims.restart()
    node.start()
    await node.until(lambda: node.status.gpus and node.status.gpus[0].holders == ("default/pod",))
    await node.settled()
    await node.prepare("pod")
    assert node.view("pod") == view
    assert loses_checkpoint or len(node.api.history) == changes


async def test_after_a_reboot_a_claims_partition_is_rebuilt_and_runs_a_kernel_first(dra_bench):
    node = await dra_bench("h100", Rule(mig=Mig(devices={"3g.40gb": 2})))
    await node.prepare("pod", names(node)[1])
    node.claims.restart()
    await node.reboot()
    await node.prepare("pod")
    status = await node.settled()
    assert (status.gpus[0].verdict.depth, node.disruptions) == ("compute", [])
    await node.until(lambda: node.status.gpus[0].holders == ("default/pod",))


async def test_a_broken_gpu_leaves_its_slice_and_its_spec_and_returns_after_its_repair(dra_bench):
    node = await dra_bench("t4:2", healing=eager())
    first, second = names(node)
    await node.prepare("pod", first)
    node.machine.fault("xid:48", 0)
    assert "pod default/pod to end" in await node.waits("Emptying")
    assert (names(node), resets(node)) == ([second], [])
    assert node.events("GPUFault")[0].pods == ("default/pod",)
    with pytest.raises(CreateError, match="unresolvable"):
        node.view("pod")

    await node.end("pod")
    await node.until(lambda: names(node) == [first, second])
    assert len(resets(node)) == 1
    assert all(second in shown for shown in node.api.history[2:])


async def test_a_claim_whose_device_is_gone_or_broken_is_refused_and_its_pod_named(dra_bench):
    node = await dra_bench("t4")
    with pytest.raises(PluginError, match="does not offer nvidia-0000-00-00-0 through DRA"):
        await node.prepare("gone", "nvidia-0000-00-00-0", pool="n")
    node.api.allocate("broken", *names(node))
    node.machine.fault("off-bus", 0)
    await node.finds("OffBus")
    with pytest.raises(PluginError, match="fallen off the PCI bus"):
        await node.prepare("broken")
    await node.until(lambda: node.status.orphans == ("uid-gone", "uid-broken"))
    assert "pod default/broken cannot start" in node.status.warnings[1]
    await node.end("gone")
    await node.until(lambda: node.status.orphans == ("uid-broken",))
    assert node.records() == set()


async def test_a_device_waits_for_its_last_claim_unless_it_is_for_an_administrator(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("old", *names(node))
    await node.prepare("monitor", *names(node), admin=True)
    await node.is_refused_with("default/old has yet to give its devices back", "new", *names(node))
    waiting = asyncio.create_task(node.prepare("new"))
    await node.end("old")
    await waiting
    assert node.records() == {"monitor", "new"}


@pytest.mark.parametrize("moves", [False, True])
async def test_a_claim_that_the_kubelet_has_forgotten_is_dropped_once_it_is_over(dra_bench, moves):
    node = await dra_bench("t4")
    await node.prepare("pod", *names(node))
    node.kubelet.release("pod")
    await node.agent.dra.claims.sweep(shown=())
    await node.more_passes()
    assert node.status.gpus[0].holders == ("default/pod",)
    del node.api.claims["pod"]
    if moves:
        node.api.allocate("pod", *names(node), pool="another-node")
    await node.agent.dra.claims.sweep(shown=())
    await node.until(lambda: not node.status.gpus[0].holders)


async def test_no_claim_is_answered_that_cannot_be_recorded(dra_bench):
    node = await dra_bench("t4")
    (node.options.state_dir / ".state.json.tmp").mkdir()
    await node.is_refused_with("cannot write", "pod", *names(node))


@pytest.mark.parametrize(
    ("support", "runtime", "cause"),
    [
        (DraSupport("there is no such API"), "containerd://2.0.4", "there is no such API"),
        (DraSupport(), "containerd://1.6.0", "not known to read CDI specs"),
    ],
)
async def test_without_dra_or_cdi_the_plugin_serves_and_status_says_why(
    dra_bench, support, runtime, cause
):
    async def lacking(node):
        node.api.supported = support

    rule = Rule(FIRST, allocation="dra")
    node = await dra_bench(
        "t4:2", rule, allocation="devicePlugin", runtime=runtime, prepare=lacking
    )
    assert (node.status.state, node.offered(), names(node)) == ("failed", {GPU: 2}, [])
    for condition in map(node.condition, ("Settled", "DRAReady")):
        assert (condition.holds, condition.reason) == (False, "DRAUnavailable")
        assert cause in condition.message
    assert node.condition("GPUReady").holds


async def test_a_lack_that_is_new_evicts_no_claim(dra_bench):
    node = await dra_bench("t4:2")
    await node.prepare("pod", names(node)[0])
    node.amend(runtime="containerd://1.6.0")
    await node.until(lambda: node.offered() == {GPU: 1} and node.status.state == "failed")
    assert [gpu.allocation for gpu in node.status.gpus] == ["dra", "devicePlugin"]
    assert (names(node), node.status.gpus[0].holders) == ([], ("default/pod",))


async def test_a_node_that_is_never_asked_for_dra_does_not_touch_it(dra_bench):
    node = await dra_bench("t4", allocation="devicePlugin")
    assert (node.status.dra, node.condition("DRAReady"), node.claims.driver) == (None, None, "")


async def test_gpus_of_one_iommu_group_cannot_go_different_ways(dra_bench):
    node = await dra_bench("t4:2,group=pairs", Rule(mode=PASSTHROUGH))
    assert len(names(node)) == 1
    rules = (Rule(FIRST, PASSTHROUGH, allocation="devicePlugin"), Rule(mode=PASSTHROUGH))
    node.amend(purpose=replace(node.request.spec.purpose, rules=rules))
    assert "give both the same allocation" in await node.waits("GroupShared")


async def test_a_device_that_cannot_be_checked_is_given_up_in_the_end_and_may_return(
    dra_bench, monkeypatch
):
    node = await dra_bench("t4")
    node.api.allocate("pod", *names(node))
    node.machine.fault("library-missing")
    await node.finds("LibraryMissing")
    waiting = asyncio.create_task(node.prepare("pod"))
    await node.more_passes(20)
    assert (waiting.done(), node.status.orphans) == (False, ())
    monkeypatch.setattr(claims, "GIVE_UP_AFTER", 0)
    with pytest.raises(PluginError, match="libcuda"):
        await waiting
    await node.until(lambda: node.status.orphans)
    node.machine.fault("library-missing", clear=True)
    await node.until(lambda: not node.status.orphans)


async def test_claims_that_only_the_kubelet_remembers_are_known_in_full_again(dra_bench):
    node = await dra_bench("t4:2")
    first, second = names(node)
    await node.prepare("pod", first)
    await node.prepare("monitor", second, admin=True)
    await node.stop()
    node.lose_every_record()
    node.start()
    await node.settled()
    await node.agent.dra.claims.sweep(shown=("default/pod", "default/monitor"))
    await node.prepare("job", second)
    node.machine.fault("off-bus", 0)
    await node.until(lambda: node.verdicts()[0] == "OffBus")
    assert node.status.gpus[0].holders == ("default/pod",)
    await node.end("pod")
    await node.until(lambda: not node.status.gpus[0].holders)


async def test_a_server_that_fails_every_dry_run_leaves_the_plugin_at_work(dra_bench, monkeypatch):
    async def failing(node):
        node.api.supported = ApiError(500, "the webhook is down")

    node = await dra_bench("t4", prepare=failing)
    assert node.offered() == {GPU: 1}
    assert "the webhook is down" in node.condition("DRAReady").message
    node.api.supported = DraSupport()
    await node.until(lambda: names(node) and node.status.state == "success")


async def test_claims_can_end_and_slices_go_when_the_server_begins_to_refuse(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("pod", *names(node))
    node.api.supported = DraSupport("it is forbidden")
    for _ in range(2):  # the second start remembers the refusal
        await node.restart()
        await node.until(lambda: node.status.state == "failed" and not names(node))
    assert node.offered() == {}
    await node.until(lambda: node.agent.dra.plugin.registered)
    await node.end("pod")
    await node.until(lambda: node.offered() == {GPU: 1})


async def test_a_snapshot_names_no_pod_and_no_claim(dra_bench):
    node = await dra_bench("t4", healing=OFF)
    await node.prepare("secret-pod", *names(node), claim="secret-claim")
    await node.until(lambda: node.status.gpus[0].holders)
    node.machine.fault("xid:48", 0)
    await node.until(lambda: node.events("GPUFault"))
    state = (node.options.state_dir / "state.json").read_text()
    assert all(text in state for text in ("held by default/secret-pod", "secret-claim"))
    assert "secret" not in str(redact.agent_state(json.loads(state)))


async def test_a_restart_leaves_the_slices_until_it_has_seen_them(dra_bench, monkeypatch):
    node = await dra_bench("t4")
    await node.stop()
    monkeypatch.setattr(DraPlugin, "keep_open", lambda _: asyncio.sleep(0))  # a slow kubelet
    node.api.synced = False
    node.start()
    await node.waits("Registering")
    node.api.synced = True
    await node.more_passes()
    assert len(names(node)) == 1


async def test_a_lack_is_asked_about_only_while_it_matters(dra_bench, monkeypatch):
    async def lacking(node):
        node.api.supported = DraSupport("there is no such API")

    node = await dra_bench("t4", prepare=lacking)
    await node.until(lambda: node.api.questions > 2)
    await node.switch()
    asked = node.api.questions
    await node.more_passes(10)
    assert (node.status.state, node.api.questions) == ("success", asked)


@pytest.mark.parametrize(("hardware", "expected"), [("t4", [None]), ("t4:8", [0] * 4 + [1] * 4)])
async def test_the_standard_numa_attribute_is_there_only_where_the_machine_tells(
    dra_bench, hardware, expected
):
    node = await dra_bench(hardware)
    devices = [attributes(device) for _, device in sorted(node.api.devices().items())]
    assert [device.get("resource.kubernetes.io/numaNode") for device in devices] == expected
