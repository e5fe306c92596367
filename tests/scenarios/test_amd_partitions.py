"""AMD's partitions, from a request to what the kubelet is offered."""

import asyncio
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusteward.api.desired_config import DesiredConfig, PartitionRequest
from gpusteward.api.layouts import Partition, PartitionGroup
from gpusteward.api.node import NodeSpec
from gpusteward.api.profile import Rule, Selector
from gpusteward.vendors.amd import partition as amd_partition
from gpusteward_lab.hardware.host import SimulatedHost
from tests.bench import Bench
from tests.support import until
from tests.virtual_time import VirtualTimeLoop

GPU = "amd.com/gpu"
SPX, DPX, CPX = (f"amd.com/{mode}_nps1" for mode in ("spx", "dpx", "cpx"))
POD = "/kubepods/pod0c1d2e3f-1111-2222-3333-444455556666/c"
STOP, START = (f"{verb} -- gpuagent.service" for verb in ("stop", "start"))


def partition(text):
    compute, _, memory = text.partition("/")
    return Partition(compute or None, memory or None)


def profile(*layouts, **more):
    """Each layout is a GPU's `COMPUTE/MEMORY`, or empty. A single one is for all GPUs."""
    rules = tuple(
        Rule(Selector(index=(index,) * (len(layouts) > 1)), partition=partition(layout_text))
        for index, layout_text in enumerate(layouts)
        if layout_text
    )
    return DesiredConfig(profile="p", rules=rules, **more)


def config(layout_text, count=None, services=()):
    groups = (PartitionGroup(partition(layout_text), count),)
    return DesiredConfig(partitions=PartitionRequest("c", True, groups=groups, services=services))


async def reach(node, purpose):
    node.amend(purpose=purpose)
    return await node.until(lambda: node.status.state == "success")


async def reach_through_deaths(node, purpose):
    node.die_at_each_write()
    await reach(node, purpose)
    await node.more_passes()
    await node.until(lambda: node.status.state == "success")


async def die_after(node, purpose, program):
    """Ask for a change, and end the agent before it learns that this program has run."""
    execute = SimulatedHost.execute

    async def fatal(host, argv, **options):
        output = await execute(host, argv, **options)
        if any(write.path == program for write in node.machine.journal):
            await asyncio.Future()
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedHost, "execute", fatal)
        node.amend(purpose=purpose)
        await until(lambda: any(write.path == program for write in node.machine.journal))
        await node.stop()


def modes(node):
    return [f"{gpu.partition}/{gpu.memory_mode}" for gpu in node.machine.gpus]


def writes(node):
    return [write.data for write in node.machine.journal]


def healthy_lists(listings):
    """Return each list that has a healthy device, as its resource and its length."""
    return {
        (listing.resource, len(listing.devices))
        for listing in listings
        if any(device.healthy for device in listing.devices.values())
    }


async def hold_first_gpu(node):
    await node.settled()
    await node.kubelet.admit("team/trainer", {next(iter(node.offered())): 1})
    await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))
    index = next(gpu.index for gpu in node.status.gpus if gpu.holders)
    return index, node.machine.start_process("trainer", index, cgroup=POD)


async def test_counts_and_labels_are_right_by_the_time_of_success(bench):
    node = await bench("mi300x:8")
    await node.settled()
    status = await reach(node, config("DPX/NPS1"))
    assert node.offered() == {GPU: 16}
    shown = [status.labels[f"{GPU}.{kind}"] for kind in ("vram", "cu-count")]
    assert shown == ["96G", "152"]
    assert writes(node) == ["DPX"] * 8


async def test_names_follow_the_layouts_and_retired_ones_read_zero(bench):
    node = await bench("mi300x:2")
    await node.settled()
    for purpose, counts, layout in [
        (profile("CPX"), {GPU: 16}, "cpx_nps1"),
        (profile("SPX", "CPX"), {GPU: 0, SPX: 1, CPX: 8}, None),
        (profile("SPX"), {GPU: 2, SPX: 0, CPX: 0}, "spx_nps1"),
        (profile("SPX", naming={"amd": "mixed"}), {GPU: 0, SPX: 2, CPX: 0}, "spx_nps1"),
    ]:
        status = await reach(node, purpose)
        assert node.kubelet.counts() == {name: (count, count) for name, count in counts.items()}
        assert status.labels.get(f"{GPU}.compute-memory-partition") == layout


async def test_a_gpu_without_partitions_keeps_its_name_beside_mixed_ones(bench):
    node = await bench("mi300x:2+mi210", purpose=profile("SPX", "DPX"))
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 1, SPX: 1, DPX: 2})


async def test_a_memory_mode_is_set_and_set_back_under_one_grant_each(bench):
    node = await bench("mi300x:2")
    await node.settled()
    status = await reach(node, profile("QPX/NPS4"))
    assert (node.offered(), status.labels[f"{GPU}.vram"]) == ({GPU: 8}, "48G")
    assert writes(node) == ["NPS4", "NPS4", "amdgpu", "amdgpu", "QPX", "QPX"]
    await reach(node, profile("SPX/NPS1"))
    assert (node.offered(), modes(node), len(node.disruptions)) == ({GPU: 2}, ["SPX/NPS1"] * 2, 2)
    assert (GPU, 16) not in healthy_lists(node.kubelet.history)  # the driver's own choice


async def test_a_reload_waits_for_the_pods_of_every_gpu_on_the_driver(bench):
    node = await bench("mi300x+mi210")
    await node.settled()
    await node.kubelet.admit("team/both", {GPU: 2})
    node.amend(purpose=profile("CPX/NPS4", ""))
    assert "every GPU on amdgpu" in await node.waits("Emptying")
    assert (len(node.status.ask.gpus), writes(node)) == (2, [])
    node.kubelet.release("team/both")
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 9})


async def test_64_partitions_are_offered_and_a_missing_one_is_reported(bench):
    node = await bench("mi300x:8", purpose=profile("CPX"))
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 64})
    grant = await node.kubelet.admit("team/all", {GPU: 64})
    assert len({device.container_path for device in grant.answer.devices}) == 2 * 64 + 1
    node.kubelet.release("team/all")

    node.machine.fault("partition-missing", 7)
    status = await node.until(lambda: node.status.state == "failed" and node.offered() == {GPU: 63})
    assert (
        "CPX should give 8 partitions, but the kernel made 7" in node.condition("Settled").message
    )
    assert [bool(part.device) for part in status.gpus[7].slices] == [True] * 7 + [False]
    assert writes(node) == ["CPX"] * 8


@pytest.mark.parametrize(
    ("purpose", "end", "count"),
    [
        (profile("DPX"), "DPX/NPS1", 4),
        (profile("/NPS4"), "QPX/NPS4", 8),
        (config("QPX/NPS4", services=("gpuagent",)), "QPX/NPS4", 8),
    ],
    ids=["compute", "memory", "services"],
)
async def test_a_repartition_that_is_killed_at_each_write_resumes(bench, purpose, end, count):
    services = purpose.partitions.services
    node = await bench("mi300x:2,partition=qpx" + ",services=gpuagent" * len(services))
    await node.settled()
    await reach_through_deaths(node, purpose)
    assert len(node.deaths) >= 2
    assert (modes(node), node.offered()) == ([end] * 2, {GPU: count})
    assert tuple(node.machine.boot.services) == services


@pytest.mark.parametrize("purpose", [DesiredConfig(), profile("SPX/NPS1"), profile("SPX/NPS4")])
async def test_an_unloaded_driver_is_loaded_again_whatever_is_asked_meanwhile(bench, purpose):
    node = await bench("mi300x:2")
    await node.settled()
    await die_after(node, profile("CPX/NPS4"), "rmmod")
    assert node.bindings() == [None] * 2
    node.amend(purpose=purpose)
    node.start()
    await node.settled("2/2")
    assert node.bindings() == ["amdgpu"] * 2


async def test_a_driver_that_somebody_else_unloaded_stays_so(bench):
    node = await bench("mi300x", purpose=profile("CPX/NPS4"))
    await node.settled("1/1")
    await node.stop()
    await SimulatedHost(node.machine).execute(["rmmod", "amdgpu"], deadline=10)
    before = writes(node)
    node.start()
    await node.settled("0/1")
    await node.more_passes()
    assert writes(node) == before


@pytest.mark.parametrize("layout_text", ["QPX/NPS1", "QPX/NPS4"])
async def test_a_reboot_rebuilds_before_offering_and_a_restart_writes_nothing(bench, layout_text):
    node = await bench("mi300x:2", purpose=profile(layout_text))
    boot = (await node.settled("2/2")).boot_id
    first = writes(node)
    await node.restart()
    await node.more_passes()
    assert writes(node) == first

    await node.stop()
    node.machine.reboot()
    node.start()
    await node.until(lambda: node.status.boot_id != boot and node.status.state == "success")
    assert (modes(node), writes(node), node.disruptions) == ([layout_text] * 2, first * 2, [])
    assert healthy_lists(node.kubelet.history) == {(GPU, 8)}


async def test_a_pod_on_another_gpu_stays_and_its_device_never_leaves_the_list(bench):
    node = await bench("mi300x:2", purpose=DesiredConfig(naming={"amd": "mixed"}))
    index, _ = await hold_first_gpu(node)
    before, seen = node.status.gpus[index], len(node.kubelet.history)
    layouts = ["CPX", "CPX"]
    layouts[index] = ""
    status = await reach(node, profile(*layouts, naming={"amd": "mixed"}))
    assert (status.gpus[index], node.offered()) == (before, {SPX: 1, CPX: 8})
    lists = [listing for listing in node.kubelet.history[seen:] if listing.resource == SPX]
    assert lists
    assert all(listed.devices[before.address].healthy for listed in lists)


async def test_an_older_kernels_refusal_names_the_pod_on_the_other_gpu(bench, monkeypatch):
    monkeypatch.setattr(amd_partition, "BUSY_TIMEOUT", 0)
    node = await bench("mi300x:2,kfd=old")
    index, pid = await hold_first_gpu(node)
    layouts = ["DPX", "DPX"]
    layouts[index] = ""
    node.amend(purpose=profile(*layouts))
    await node.until(lambda: "an older kernel" in node.condition("Settled").message)
    assert f"process {pid} (trainer) in pod" in node.condition("Settled").message
    node.machine.end_process(pid)
    node.kubelet.release("team/trainer")
    await node.until(lambda: node.status.state == "success")
    assert node.offered() == {SPX: 1, DPX: 2}


async def test_a_lingering_ebusy_is_no_failure(bench):
    node = await bench("mi300x", ["kfd-lingers"], purpose=profile("DPX"))
    await node.settled("1/1")
    assert (node.offered(), "failed" in node.states) == ({GPU: 2}, False)


async def test_listed_services_are_stopped_only_for_the_writes(bench):
    node = await bench("mi300x,services=gpuagent")
    await node.settled()
    node.granting = False
    node.amend(purpose=config("DPX", services=("gpuagent", "amd-metrics-exporter")))
    await node.waits("Queued")
    assert writes(node) == []
    node.granting = True
    status = await node.settled()
    assert (status.state, status.stopped_services) == ("success", ())
    assert writes(node) == [STOP, "DPX", START]


async def test_a_service_that_is_not_listed_is_named_and_left_running(bench):
    node = await bench("mi300x,services=gpuagent")
    await node.settled()
    node.amend(purpose=config("DPX"))
    assert "(gpuagent) on the host" in await node.waits("HeldByProcess")
    assert writes(node) == []


@pytest.mark.parametrize("killed", [False, True])
async def test_services_are_restored_when_the_request_is_withdrawn(bench, killed):
    node = await bench("mi300x,services=gpuagent+other")
    await node.settled()
    purpose = config("DPX", services=("gpuagent",))
    if killed:
        await die_after(node, purpose, "systemctl")
        node.amend(purpose=DesiredConfig())
        node.start()
    else:
        node.amend(purpose=purpose)
        await node.waits("HeldByProcess")
        assert node.status.stopped_services == ("gpuagent",)
    await reach(node, DesiredConfig())
    assert (writes(node), node.offered()) == ([STOP, START], {GPU: 1})


async def test_services_are_restored_when_a_first_request_turns_bad(bench):
    node = await bench("mi300x,services=gpuagent+other", purpose=config("DPX", None, ("gpuagent",)))
    await node.waits("HeldByProcess")
    node.amend(refusal="no such profile")
    await node.until(lambda: writes(node) == [STOP, START])


PAIRS = {"NPS1": ["SPX", "DPX", "QPX", "CPX"], "NPS2": ["DPX"], "NPS4": ["QPX", "CPX"]}
LAYOUTS = st.sampled_from(list(PAIRS)).flatmap(
    lambda memory: st.lists(
        st.sampled_from([f"{compute}/{memory}" for compute in PAIRS[memory]]),
        min_size=2,
        max_size=2,
    )
)


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.lists(st.tuples(LAYOUTS, st.integers(1, 7)), min_size=1, max_size=3), LAYOUTS)
def test_the_last_request_is_reached_from_wherever_earlier_ones_were_killed(history, last):
    def purpose(layouts):
        return profile(*layouts, partitions=PartitionRequest(services=("gpuagent",)))

    async def cut_short(node, layouts, count):
        goal = len(writes(node)) + count
        node.amend(purpose=purpose(layouts))
        node.start()
        await until(lambda: len(writes(node)) >= goal or modes(node) == layouts)
        await node.stop()

    async def run(folder):
        node = Bench(folder, "mi300x:2,services=gpuagent", (), NodeSpec())
        async with node.kubelet:
            for layouts, count in history:
                await cut_short(node, layouts, count)
            node.start()
            try:
                await reach(node, purpose(last))
                assert (modes(node), list(node.machine.boot.services)) == (last, ["gpuagent"])
                sizes = {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8}
                assert sum(node.offered().values()) == sum(sizes[layout[:3]] for layout in last)
            finally:
                await node.stop()

    with (
        tempfile.TemporaryDirectory() as folder,
        asyncio.Runner(loop_factory=VirtualTimeLoop) as runner,
    ):
        runner.run(run(Path(folder)))


REFUSED = {
    "a bad pair": ("mi300x:2", profile("SPX/NPS4"), "QPX, CPX with NPS4"),
    "a split hive": ("mi300x:2", profile("CPX/NPS4", "CPX/NPS1"), "one xGMI hive"),
    "no partitions": ("mi210:2", profile("DPX"), "cannot be partitioned"),
    "a wrong count": ("mi300x:2", config("DPX", count=8), "must add up to 2"),
    "one name": ("mi300x:2", profile("SPX", "DPX", naming={"amd": "single"}), "would differ"),
    "an excluded GPU": (
        "mi300x+mi210",
        DesiredConfig(rules=(*profile("/NPS4", "").rules, Rule(exclude=True))),
        "would stop amd GPU 1",
    ),
    "a hive member for a VM": (
        "mi300x:2",
        DesiredConfig(rules=(*profile("/NPS4", "").rules, Rule(mode="vm-passthrough"))),
        "hive would not start",
    ),
}


@pytest.mark.parametrize(("hardware", "purpose", "words"), REFUSED.values(), ids=REFUSED)
async def test_a_refused_layout_writes_nothing_and_withdraws_nothing(
    bench, hardware, purpose, words
):
    node = await bench(hardware)
    await node.settled()
    node.amend(purpose=purpose)
    await node.until(lambda: node.status.state == "failed")
    await node.more_passes()
    assert words in node.condition("Settled").message
    assert (writes(node), node.disruptions, node.offered()) == ([], [], {GPU: 2})


async def test_nobody_is_evicted_for_a_driver_that_could_not_be_loaded_back(bench):
    node = await bench("mi300x", ["module-missing"])
    await node.settled()
    node.amend(purpose=profile("CPX/NPS4"))
    await node.until(lambda: node.status.state == "failed")
    assert "could not load amdgpu again" in node.condition("Settled").message
    assert (writes(node), node.disruptions, node.offered()) == ([], [], {GPU: 1})
