"""MIG instances that are made when they are claimed."""

import asyncio
import contextlib
import itertools

import pytest

from gpusteward.agent import executor, standalone
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.layouts import Mig
from gpusteward.api.node import DraSupport
from gpusteward.api.profile import Rule, Selector
from gpusteward.host.base import HostError
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.plugin import PluginError
from tests.healing import GPU, eager, resets

ON_DEMAND = Rule(Selector(index=(0,)), mig=Mig(on_demand=True))


@pytest.fixture
async def node(dra_bench):
    started = await dra_bench("a100:2", ON_DEMAND, allocation="devicePlugin", healing=eager())
    await started.until(lambda: not started.instances())
    return started


def place(node, ending):
    return next(name for name in node.api.shown if name.endswith(ending))


def first_fit(pool, profiles):
    """Allocate as the scheduler does. Return the names, or None if one does not fit."""
    counters = {
        name: int(counter["value"]) for name, counter in pool.counters[0]["counters"].items()
    }
    chosen = []
    for profile in profiles:
        for device in pool.devices:
            needs = {
                k: int(v["value"]) for k, v in device["consumesCounters"][0]["counters"].items()
            }
            fits = all(counters[name] >= count for name, count in needs.items())
            if fits and device["attributes"]["profile"]["string"] == profile:
                counters |= {name: counters[name] - count for name, count in needs.items()}
                chosen.append(device["name"])
                break
    return chosen if len(chosen) == len(profiles) else None


async def test_the_gpu_runs_a_kernel_before_every_possible_instance_is_listed(node):
    [pool] = node.api.pools.values()
    assert (len(pool.devices), node.offered()) == (25, {GPU: 1})
    assert node.api.history == [node.api.shown]
    assert (node.status.gpus[0].verdict.depth, node.status.summary) == ("compute", "2/2")
    sizes = [device["attributes"]["profile"]["string"] for device in pool.devices]
    assert (sizes[0], sizes[-1]) == ("1g.10gb", "7g.80gb")


async def test_the_counters_admit_what_the_gpu_does_and_fill_it_in_any_order(node):
    [pool] = node.api.pools.values()
    for mix in (["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"], ["3g.40gb", "2g.20gb", "2g.20gb"]):
        for order in itertools.permutations(mix):
            assert first_fit(pool, order)
            assert not first_fit(pool, [*order, "1g.10gb"])
    assert first_fit(pool, ["1g.10gb"] * 7)
    assert first_fit(pool, ["3g.40gb", "4g.40gb"])
    assert not first_fit(pool, ["1g.10gb+me"] * 2)
    assert not first_fit(pool, ["1g.10gb", "7g.80gb"])


async def test_suffixed_profiles_are_claimed_by_name_and_share_the_media_engines(dra_bench):
    node = await dra_bench("rtx-pro-6000", ON_DEMAND, allocation="devicePlugin")
    await node.until(lambda: not node.instances())
    [pool] = node.api.pools.values()
    assert len({device["name"] for device in pool.devices}) == len(pool.devices) == 30
    assert first_fit(pool, ["2g.48gb+me.all", "1g.24gb-me", "1g.24gb-me"])
    assert not first_fit(pool, ["2g.48gb+me.all", "1g.24gb+gfx"])
    wanted = ["1g.24gb+me", "1g.24gb-me", "2g.48gb+gfx"]
    for number, name in enumerate(first_fit(pool, wanted)):
        await node.prepare(f"pod-{number}", name)
    assert sorted(instance.profile.name for instance in node.instances()) == wanted


async def test_instances_come_and_go_with_claims_and_disturb_nothing(node):
    [pool] = node.api.pools.values()
    node.node.states.clear()
    signals, labels = len(node.signals), node.status.labels
    chosen = first_fit(pool, ["1g.10gb", "3g.40gb", "2g.20gb", "1g.10gb"])
    await asyncio.gather(*(node.prepare(f"pod-{n}", name) for n, name in enumerate(chosen)))
    assert len(node.instances()) == 4
    assert len({frozenset(node.view(f"pod-{n}").nodes) for n in range(4)}) == 4
    assert node.machine.launches[0] == 1 + 4

    view = node.view("pod-1")
    kept = [instance.serial for instance in node.instances() if instance.start == 4]
    for number in (0, 2, 3):
        await node.end(f"pod-{number}")
    await node.until(lambda: [instance.serial for instance in node.instances()] == kept)
    assert node.view("pod-1") == view
    await node.end("pod-1")
    await node.prepare("whole", place(node, "7g-80gb-0"))
    await node.end("whole")
    await node.until(lambda: not node.instances())
    assert (node.states, len(node.signals), node.disruptions) == ({"success"}, signals, [])
    assert (len(node.api.history), node.status.labels) == (1, labels)


@pytest.mark.parametrize("loses_checkpoint", [False, True])
async def test_the_next_claim_for_a_place_gets_a_new_instance(node, loses_checkpoint):
    name = place(node, "2g-20gb-0")
    await node.prepare("old", name)
    if loses_checkpoint:
        await node.stop()
        node.lose_every_record()
        node.start()
        await node.settled()
    [old] = (instance for instance in node.instances() if instance.start == 0)
    waiting = asyncio.create_task(node.prepare("new", name))
    await node.end("old")
    await waiting
    assert [
        instance.serial != old.serial for instance in node.instances() if instance.start == 0
    ] == [True]


async def test_a_claim_that_overlaps_one_that_is_not_over_waits(node):
    await node.prepare("old", place(node, "1g-10gb-3"))
    await node.is_refused_with("default/old has yet to give", "new", place(node, "4g-40gb-0"))
    assert (len(node.instances()), node.status.warnings) == (1, ())


@pytest.mark.parametrize("pod_stays", [True, False])
async def test_an_agent_killed_at_each_write_of_a_prepare_leaks_no_instance(node, pod_stays):
    node.die_at_each_write()
    node.api.allocate("pod", place(node, "3g-40gb-4"))

    async def insist():
        while True:
            with contextlib.suppress(PluginError):
                return await node.prepare("pod")
            if not pod_stays:
                return None

    trying = asyncio.create_task(insist())
    await node.until(trying.done)
    assert node.deaths
    await node.until(lambda: (node.status.state, len(node.instances())) == ("success", pod_stays))
    await node.more_passes()
    assert (len(node.instances()), node.records()) == (pod_stays, {"pod"} if pod_stays else set())


async def test_success_waits_until_the_trial_instance_is_gone(dra_bench):
    beside_success = set()

    async def watch(node):
        report = node.report

        def watched(status):
            if status.state == "success":
                beside_success.add(len(node.machine.gpus[0].instances))
            report(status)

        node.report = watched

    node = await dra_bench("a100", ON_DEMAND, prepare=watch)
    assert (beside_success, node.machine.launches[0]) == ({0}, 1)


async def test_an_agent_killed_as_it_removes_the_last_instance_needs_no_new_trial(node):
    await node.prepare("pod", place(node, "3g-40gb-4"))
    writes = len(node.machine.journal)
    node.die_at_each_write()
    await node.end("pod")
    await node.until(lambda: node.deaths and not node.instances())
    await node.more_passes()
    await node.settled()
    assert not [write for write in node.machine.journal[writes:] if "Create" in write.path]


async def test_an_instance_that_is_only_half_made_is_finished(node):
    node.machine.fault("mig-create-fails", 0)
    await node.prepare("pod", place(node, "3g-40gb-4"))
    assert len(node.instances()) == 1


@pytest.mark.parametrize("loses_checkpoint", [False, True])
async def test_a_restart_keeps_the_instances_of_running_claims(node, loses_checkpoint):
    await node.prepare("pod", place(node, "3g-40gb-4"))
    writes, [kept] = len(node.machine.journal), node.instances()
    await node.stop()
    if loses_checkpoint:
        node.lose_every_record()
    node.start()
    status = await node.settled()
    assert (status.state, status.gpus[0].holders) == ("success", ("default/pod",))
    await node.until(lambda: [instance.serial for instance in node.instances()] == [kept.serial])
    assert len(node.api.shown) == 25
    assert loses_checkpoint or len(node.machine.journal) == writes  # or it makes a trial instance
    await node.end("pod")
    await node.until(lambda: not node.instances())


@pytest.mark.parametrize("hardware", ["a100", "h100"])
async def test_after_a_reboot_a_claim_gets_its_place_again(dra_bench, hardware):
    node = await dra_bench(hardware, ON_DEMAND)
    await node.prepare("pod", place(node, "3g-40gb-4"))
    node.claims.restart()
    await node.reboot()
    await node.prepare("pod")
    await node.until(lambda: [instance.start for instance in node.instances()] == [4])
    assert node.view("pod").nodes


async def test_an_instance_that_fails_its_proof_takes_the_gpu_out_until_a_trial_passes(node):
    node.amend(healing=eager(reset=False, driver_restart=False))
    node.machine.fault("compute-broken", 0)
    with pytest.raises(PluginError, match="cannot be used"):
        await node.prepare("pod", place(node, "1g-10gb-0"))
    await node.until(lambda: node.events("GPUFault"))
    assert (node.api.shown, node.status.orphans) == (set(), ("uid-pod",))
    await node.end("pod")
    assert (node.offered(), node.status.summary) == ({GPU: 1}, "1/2")

    node.machine.fault("compute-broken", 0, clear=True)
    await node.until(lambda: len(node.api.shown) == 25 and not node.instances())


async def test_a_gpu_that_needs_a_reset_is_emptied_of_claims_and_proven_again(node):
    await node.prepare("pod", place(node, "3g-40gb-4"))
    node.machine.fault("xid:48", 0)
    assert "pod default/pod to end" in await node.waits("Emptying")
    assert node.api.shown == set()
    launches = node.machine.launches[0]
    await node.end("pod")
    await node.until(lambda: len(node.api.shown) == 25 and not node.instances())
    assert (len(resets(node)), node.machine.launches[0] > launches) == (1, True)


async def test_claims_are_served_while_the_node_is_paused_or_waits_for_another_change(node):
    node.node.granting = False
    other = Rule(Selector(index=(1,)), mig=Mig(devices={"7g.80gb": 1}))
    node.amend(purpose=DesiredConfig(rules=(ON_DEMAND, other)))
    await node.waits("Queued")
    await node.prepare("one", place(node, "1g-10gb-0"))
    node.amend(paused=True)
    await node.waits("Paused")
    await node.prepare("two", place(node, "1g-10gb-1"))
    assert len(node.instances()) == 2


async def test_going_to_and_from_a_static_layout_empties_the_gpu(dra_bench):
    static = DesiredConfig(rules=(Rule(mig=Mig(devices={"3g.40gb": 2}), allocation="dra"),))
    node = await dra_bench("a100", purpose=static)
    await node.prepare("old", place(node, "3g-40gb-4"))
    node.amend(purpose=DesiredConfig(rules=(ON_DEMAND,)))
    assert "pod default/old to end" in await node.waits("Emptying")
    await node.end("old")
    await node.until(lambda: len(node.api.shown) == 25 and not node.instances())

    await node.prepare("new", place(node, "1g-10gb-0"))
    node.amend(purpose=DesiredConfig())
    assert "pod default/new to end" in await node.waits("Emptying")
    await node.end("new")
    await node.finds("MIGEnabled")
    assert (node.instances(), node.api.shown) == ((), set())


async def test_without_the_feature_status_says_so_and_static_layouts_work(dra_bench):
    async def lacking(node):
        node.api.supported = DraSupport(on_demand_obstacle="the gate is off")

    static = Rule(Selector(index=(1,)), mig=Mig(devices={"3g.40gb": 2}))
    node = await dra_bench("a100:2", ON_DEMAND, static, prepare=lacking)
    settled = node.condition("Settled")
    assert (node.status.state, settled.reason) == ("failed", "OnDemandUnavailable")
    assert "the gate is off" in settled.message
    await node.until(lambda: len(node.api.shown) == 3)
    await node.prepare("pod", place(node, "3g-40gb-0"))


async def test_a_gpu_without_mig_is_refused(dra_bench):
    node = await dra_bench("t4", ON_DEMAND)
    assert node.condition("Settled").reason == "NoMIG"


async def test_a_proof_that_outlasts_the_kubelets_call_is_not_begun_again(node):
    node.machine.fault("compute-stalled", 0)
    await node.is_refused_with("is not proven yet", "pod", place(node, "3g-40gb-4"))
    [first] = node.instances()
    await node.more_passes(20)
    node.machine.fault("compute-stalled", 0, clear=True)
    await node.prepare("pod")
    assert [instance.serial for instance in node.instances()] == [first.serial]


async def test_a_gpu_whose_instance_cannot_be_destroyed_is_out_until_it_can(node, monkeypatch):
    async def refuse(*_):
        raise HostError("it is held by dcgm")

    await node.prepare("pod", place(node, "1g-10gb-0"))
    with monkeypatch.context() as patch:
        patch.setattr(executor, "perform", refuse)
        await node.end("pod")
        await node.finds("CarvingFailed", "Proven")
        assert "held by dcgm" in node.condition("GPUDegraded").message
        assert node.api.shown == set()
    await node.until(lambda: len(node.api.shown) == 25 and not node.instances())


async def test_a_gpu_that_is_proven_anew_beside_a_claim_runs_a_kernel_in_its_free_room(node):
    await node.prepare("pod", place(node, "3g-40gb-4"))
    launches = node.machine.launches[0]
    node.amend(orders=MaintenanceRequest(revalidate="now"))
    await node.until(lambda: node.machine.launches[0] > launches)
    await node.until(lambda: [instance.start for instance in node.instances()] == [4])
    assert node.status.gpus[0].verdict.depth == "compute"


async def test_a_lack_that_is_new_changes_no_hardware_and_takes_no_place(node):
    writes = len(node.machine.journal)
    node.amend(runtime="containerd://1.6.0")
    assert "takes no new claim" in await node.waits("DRAUnavailable")
    assert (node.api.shown, node.disruptions, len(node.machine.journal)) == (set(), [], writes)
    node.amend(runtime="containerd://2.0.4")
    await node.until(lambda: len(node.api.shown) == 25)


async def test_with_no_cluster_it_is_refused_and_the_instances_stay():
    machine = Machine("n=a100,mig=3g.40gb:2")
    context = HostContext(SimulatedHost(machine), "/run/nvidia/driver")
    _, failure = await standalone.apply(context, DesiredConfig(rules=(ON_DEMAND,)), 10, print)
    assert ("needs a cluster" in failure, len(machine.gpus[0].instances)) == (True, 2)


async def test_giving_back_a_claim_from_before_a_reboot_spares_the_places_next_tenant(node):
    name = place(node, "1g-10gb-0")
    await node.prepare("old", name)
    await node.reboot()
    await node.settled()
    await node.prepare("new", name)
    await node.until(lambda: len(node.instances()) == 1)
    writes = len(node.machine.journal)
    await node.end("old")
    await node.more_passes(20)
    assert len(node.machine.journal) == writes
