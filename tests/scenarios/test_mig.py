"""MIG, from a request to what the kubelet is offered."""

import pytest

from gpusteward.api.desired_config import DesiredConfig, MigRequest, VgpuRequest
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import VGPU, Rule, Selector
from gpusteward_lab.hardware.kernel import caps, mig
from tests.scenarios.deaths import until_despite_deaths

GPU = "nvidia.com/gpu"
SEVENTH, QUARTER, HALF = (f"nvidia.com/mig-{size}" for size in ("1g.10gb", "2g.20gb", "3g.40gb"))
A100 = "NVIDIA-A100-SXM4-80GB"


def config(name, naming="auto"):
    return DesiredConfig(mig=MigRequest(name, labelled=True), naming={"nvidia": naming})


def profile(devices, index=(), naming="auto", **fields):
    rule = Rule(Selector(index=index), mig=Mig(devices=devices), **fields)
    return DesiredConfig(profile="p", rules=(rule,), naming={"nvidia": naming})


async def reach(node, purpose):
    node.amend(purpose=purpose)
    return await node.until(lambda: node.status.state == "success")


async def refusal(node, purpose):
    writes, offered = node.machine.journal, node.offered()
    node.amend(purpose=purpose)
    await node.until(lambda: node.status.state == "failed")
    assert (node.machine.journal, node.offered(), node.status.ask) == (writes, offered, None)
    return node.condition("Settled").message


async def settled_condition(node, words):
    await node.until(lambda: words in node.condition("Settled").message)
    return node.condition("Settled").message


def labels(node, *keys):
    return [node.status.labels.get(f"nvidia.com/{key}") for key in keys]


def instances(node, index=0):
    existing = node.machine.gpus[index].instances
    return sorted((instance.profile.name, len(instance.computes)) for instance in existing)


def use(node, name, device_id):
    """Start a process that has an instance open, as CUDA would."""
    (device,) = (d for g in node.machine.gpus for d in mig.devices(g) if d.uuid == device_id)
    paths = (f"/dev/nvidia{device.gpu.minor}", *map(caps.node_path, device.minors))
    return node.machine.start_process(name, *paths)


async def test_a_node_that_joins_with_a_layout_never_lists_its_whole_gpus(bench):
    node = await bench("a100:2", purpose=config("all-1g.10gb"))
    status = await node.until(lambda: node.status.state == "success")
    final = {device.id for gpu in status.gpus for device in gpu.devices}
    assert node.offered() == {GPU: 14}
    assert {id for listing in node.kubelet.history for id in listing.devices} == final
    first = next(h for h in node.kubelet.history if any(d.healthy for d in h.devices.values()))
    assert first.devices.keys() == final


async def test_instances_that_are_found_are_adopted_without_a_write(bench):
    node = await bench("h100,mig=3g.40gb+1g.10gb:2")
    await node.settled()
    assert (node.offered(), node.machine.journal) == ({HALF: 1, SEVENTH: 2}, [])
    grant = await node.kubelet.admit("train", {HALF: 1})
    paths = [device.container_path for device in grant.answer.devices]
    assert len([path for path in paths if path.startswith("/dev/nvidia-caps/")]) == 2
    assert "/dev/nvidia0" in paths


async def test_counts_names_and_labels_are_in_step_at_each_success(bench):
    node = await bench("a100:2")
    await node.settled()
    keys = ("mig.strategy", "gpu.product", "gpu.count", "mig-1g.10gb.count")

    await reach(node, config("all-3g.40gb"))
    assert node.offered() == {GPU: 4}
    assert labels(node, *keys) == ["single", f"{A100}-MIG-3g.40gb", "4", None]

    await reach(node, config("all-balanced"))
    assert node.offered() == {SEVENTH: 4, QUARTER: 2, HALF: 2}
    assert labels(node, *keys) == ["mixed", A100, "2", "4"]
    assert node.kubelet.counts()[GPU] == (0, 0)

    await reach(node, config("all-disabled"))
    assert node.offered() == {GPU: 2}
    assert labels(node, *keys) == [None, A100, "2", None]
    assert {node.kubelet.counts()[name] for name in (SEVENTH, QUARTER, HALF)} == {(0, 0)}


async def test_the_mode_alone_is_a_success_that_offers_nothing(bench):
    node = await bench("h100")
    await node.settled()
    (gpu,) = (await reach(node, config("all-enabled"))).gpus
    assert (node.offered(), gpu.devices) == ({}, ())
    assert (gpu.verdict.result, gpu.verdict.reason) == ("CouldNotCheck", "MIGEnabled")
    await node.until(lambda: node.status.ask is None)
    assert not node.condition("GPUDegraded").holds


async def test_each_strategy_names_the_same_instances_in_its_own_way(bench):
    node = await bench("a100,mig=3g.40gb:2")
    await reach(node, config("all-3g.40gb", "mixed"))
    assert (node.offered(), labels(node, "mig-3g.40gb.memory")) == ({HALF: 2}, ["40192"])
    await reach(node, config("all-3g.40gb", "single"))
    assert (node.offered(), labels(node, "gpu.memory")) == ({GPU: 2}, ["40192"])
    await reach(node, config("all-3g.40gb", "none"))
    assert (node.offered(), labels(node, "gpu.memory", "gpu.count")) == ({GPU: 1}, ["81920", "1"])
    grant = await node.kubelet.admit("train", {GPU: 1})
    assert len([device for device in grant.answer.devices if "caps" in device.container_path]) == 4
    assert node.machine.journal == []


async def test_instances_can_be_time_sliced(bench):
    node = await bench("h100")
    await reach(node, profile({"3g.40gb": 2}, replicas=3))
    assert node.offered() == {GPU: 6}
    assert labels(node, "gpu.count", "gpu.replicas") == ["2", "3"]
    assert labels(node, "gpu.product")[0].endswith("-MIG-3g.40gb-SHARED")


async def test_a_request_that_cannot_be_met_evicts_nobody(bench):
    node = await bench("a100,mig=3g.40gb:2")
    await node.settled()
    await node.kubelet.admit("train", {GPU: 1})
    assert "would overlap" in await refusal(node, profile({"3g.40gb": 2, "1g.10gb": 1}))
    assert "did you mean all-1g.10gb?" in await refusal(node, config("all-1g.10g"))
    assert "would differ" in await refusal(node, config("all-balanced", "single"))
    assert node.disruptions == []


@pytest.mark.parametrize("hardware", ["a100", "h100"])
async def test_an_agent_that_dies_at_each_write_still_reaches_each_layout(bench, hardware):
    node = await bench(hardware)
    await node.settled()
    node.die_at_each_write()
    for purpose, offered in (
        (config("all-balanced"), {SEVENTH: 2, QUARTER: 1, HALF: 1}),
        (profile({"1c.3g.40gb": 3}), {GPU: 3}),
        (config("all-disabled"), {GPU: 1}),
    ):
        node.amend(purpose=purpose)
        await until_despite_deaths(
            node, lambda o=offered: (node.status.state, node.offered()) == ("success", o)
        )
        assert all(computes for _, computes in instances(node))
    assert len(node.deaths) > 10


async def test_a_reset_without_effect_asks_for_a_reboot_and_resumes_after_it(bench):
    node = await bench("a100", faults=["mig-reset-ignored"], purpose=config("all-3g.40gb"))
    await settled_condition(node, "a reboot is needed")
    await node.stop()
    node.start()
    await settled_condition(node, "a reboot is needed")
    assert node.status.gpus[0].mig.pending
    assert len([write for write in node.machine.journal if write.data.endswith(" -r")]) == 1

    await node.stop()
    node.machine.reboot()
    node.start()
    await node.until(lambda: node.status.state == "success")
    assert node.offered() == {GPU: 2}


@pytest.mark.parametrize("hardware", ["a100", "h100"])
async def test_a_reboot_rebuilds_the_layout_first_and_a_restart_writes_nothing(bench, hardware):
    node = await bench(hardware, purpose=config("all-2g.20gb"))
    await node.until(lambda: node.status.state == "success")
    writes = node.machine.journal
    await node.restart()
    assert node.machine.journal == writes

    await node.stop()
    node.machine.reboot()
    assert instances(node) == []
    node.start()
    status = await node.until(lambda: node.status.state == "success")
    assert (node.offered(), instances(node)) == ({GPU: 3}, [("2g.20gb", 1)] * 3)
    assert all(status.gpus[0].uuid not in listing.devices for listing in node.kubelet.history)


async def test_dividing_one_gpu_leaves_the_pod_on_the_other_alone(bench):
    node = await bench("a100:2")
    first, second = (await node.settled()).gpus
    await node.kubelet.admit("a", {GPU: 1})
    await node.kubelet.admit("b", {GPU: 1})
    status = await node.until(lambda: all(gpu.holders for gpu in node.status.gpus))
    node.machine.start_process("python", 0)
    since = len(node.kubelet.history)

    node.amend(purpose=profile({"3g.40gb": 2}, index=(1,)))
    await node.until(lambda: node.status.ask and node.status.ask.withdrawn)
    assert (node.status.ask.gpus, node.status.ask.pods) == (
        (second.address,),
        status.gpus[1].holders,
    )
    assert node.machine.journal == []
    node.kubelet.release(status.gpus[1].holders[0])
    status = await node.until(lambda: node.status.state == "success")

    assert node.offered() == {GPU: 1, HALF: 2}
    assert status.gpus[0].verdict.fingerprint == first.verdict.fingerprint
    lists = [listing.devices for listing in node.kubelet.history[since:] if listing.resource == GPU]
    assert all(devices[first.uuid].healthy for devices in lists)
    assert not any(first.address in write.data for write in node.machine.journal)


async def test_a_pod_on_an_instance_that_is_kept_runs_on_while_its_neighbour_goes(bench):
    node = await bench("a100", purpose=config("all-balanced"))
    await node.until(lambda: node.status.state == "success")
    (kept,) = (await node.kubelet.admit("stays", {HALF: 1})).ids[HALF]
    await node.kubelet.admit("goes", {QUARTER: 1})
    await node.until(lambda: len(node.status.gpus[0].holders) == 2)
    use(node, "python", kept)

    node.amend(purpose=profile({"3g.40gb": 1, "1g.10gb": 4}))
    await node.until(lambda: node.status.ask and node.status.ask.withdrawn)
    assert node.status.ask.pods == ("default/goes",)
    node.kubelet.release("goes")
    await node.until(lambda: node.status.state == "success")
    assert (node.offered(), node.kubelet.healthy(HALF)) == ({HALF: 1, SEVENTH: 4}, [kept])
    await node.kubelet.pre_start("stays")


async def test_more_instances_in_free_room_need_no_grant(bench):
    node = await bench("a100,mig=3g.40gb")
    await node.settled()
    (held,) = (await node.kubelet.admit("train", {GPU: 1})).ids[GPU]
    use(node, "python", held)
    await reach(node, config("all-3g.40gb"))
    assert (node.offered(), node.disruptions) == ({GPU: 2}, [])


@pytest.mark.parametrize("fault", ["mig-create-fails", "mig-destroy-busy"])
async def test_a_passing_failure_is_retried_and_leaves_no_orphan(bench, fault):
    node = await bench("a100,mig=7g.80gb")
    await node.settled()
    node.machine.fault(fault)
    await reach(node, config("all-3g.40gb"))
    assert instances(node) == [("3g.40gb", 1)] * 2


async def test_a_process_that_pins_an_instance_is_named_until_it_ends(bench):
    node = await bench("a100,mig=7g.80gb")
    (gpu,) = (await node.settled()).gpus
    pid = use(node, "nv-hostengine", gpu.devices[0].id)
    node.amend(purpose=config("all-3g.40gb"))
    await settled_condition(node, f"process {pid} (nv-hostengine)")
    node.machine.end_process(pid)
    await node.until(lambda: node.status.state == "success")
    assert node.offered() == {GPU: 2}


def vgpus(counts):
    return DesiredConfig(VGPU, profile="p", rules=(Rule(vgpu=counts),))


@pytest.mark.parametrize(("model", "board"), [("a100", "A100DX"), ("h100", "H100XM")])
async def test_mig_backed_vgpus_are_offered_and_the_default_stays_time_sliced(bench, model, board):
    node = await bench(f"{model},driver=vgpu")
    await node.settled()
    node.die_at_each_write()
    for purpose, counts, made in (
        (DesiredConfig(VGPU, vgpu=VgpuRequest(f"{board}-2-20C")), {f"{board}-2-20C": 3}, 3),
        (DesiredConfig(VGPU), {f"{board}-40C": 2}, 0),
    ):
        node.amend(purpose=purpose)
        await until_despite_deaths(
            node, lambda c=counts: (node.status.state, node.status.gpus[0].vgpus) == ("success", c)
        )
        assert list(node.offered().values()) == list(counts.values())
        assert (len(instances(node)), node.machine.gpus[0].mig) == (made, bool(made))


async def test_mig_backed_vgpus_are_fitted_before_any_vm_is_disturbed(bench):
    node = await bench("a100,driver=vgpu")
    await reach(node, vgpus({"A100DX-3-40C": 1}))
    disruptions = len(node.disruptions)
    assert "would overlap" in await refusal(node, vgpus({"A100DX-3-40C": 2, "A100DX-1-10C": 1}))
    await reach(node, vgpus({"A100DX-3-40C": 1, "A100DX-1-10C": 1}))
    assert len(node.disruptions) == disruptions
    await reach(node, vgpus({"A100DX-3-40C": 1, "A100DX-1-10C": 1, "A100DX-2-20C": 1}))
    assert len(node.disruptions) == disruptions


async def test_more_mig_backed_vgpus_ask_for_the_gpu_if_the_others_must_move(bench):
    node = await bench("a100,driver=vgpu")
    await reach(node, vgpus({"A100DX-2-20C": 1}))
    disruptions = len(node.disruptions)
    await reach(node, vgpus({"A100DX-2-20C": 2, "A100DX-3-40C": 1}))
    assert (len(node.disruptions), sum(node.offered().values())) == (disruptions + 1, 3)


async def test_a_bad_request_that_a_lost_gpu_could_not_refuse_is_no_last_good_one(bench):
    node = await bench("h100:2", purpose=profile({"3g.40gb": 2}, index=(0,)))
    await node.settled("2/2")
    node.amend(purpose=profile({"7g.80gb": 2}, index=(0,)))
    node.machine.fault("off-bus", 0)
    await node.until(lambda: node.status.summary == "1/2")
    await node.more_passes()
    await node.reboot()
    assert (await node.settled("2/2")).state == "failed"
    await node.until(lambda: node.offered() == {HALF: 2, GPU: 1})


async def test_fabric_manager_is_not_waited_for_as_a_tenant(bench):
    node = await bench("a100:2")
    await node.settled("2/2")
    node.machine.start_process("nv-fabricmanager", 0, 1)
    await reach(node, config("all-3g.40gb"))
    assert node.offered() == {GPU: 4}
