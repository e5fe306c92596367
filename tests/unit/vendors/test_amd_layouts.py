"""AMD's partitions, planned and made without an agent."""

import asyncio
import errno

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig, PartitionRequest
from gpusteward.api.layouts import Partition, PartitionGroup
from gpusteward.api.node import GPUStatus, PciStatus
from gpusteward.api.profile import Rule, Selector
from gpusteward.api.refusal import RefusalError
from gpusteward.host.base import HostError
from gpusteward.vendors.amd import partition as amd_partition
from gpusteward.vendors.types import DiscoveredGpu
from gpusteward_lab.hardware.file_tree import File
from tests.support import until
from tests.unit.vendors.conftest import Rig

POD = "/kubepods/pod11111111-2222-3333-4444-555555555555"
MODULE = "/sys/module/amdgpu"
PAIRS = {"NPS1": ["SPX", "DPX", "QPX", "CPX"], "NPS2": ["DPX"], "NPS4": ["QPX", "CPX"]}


class KilledError(Exception):
    pass


def partition(text):
    compute, _, memory = text.partition("/")
    return Partition(compute or None, memory or None)


def config(*groups, **more):
    groups = tuple(PartitionGroup(partition(text), count) for text, count in groups)
    return DesiredConfig(profile="p", partitions=PartitionRequest("c", groups=groups, **more))


class Node(Rig):
    """Takes a layout for each GPU: `COMPUTE/MEMORY`, "" for an empty rule, or None for no rule."""

    async def statuses(self):
        by_address = {gpu.function.address: gpu for gpu in (await self.discover()).gpus}
        return [
            GPUStatus(
                function.address,
                "amd",
                index,
                function.device_hex,
                model=gpu.model,
                memory_mib=gpu.memory_mib,
                driver=function.driver or "",
                pci=PciStatus(lost=not function.reachable),
                width=gpu.width,
                partition=gpu.partition,
            )
            for index, function in enumerate(self.functions())
            for gpu in [by_address.get(function.address, DiscoveredGpu(function))]
        ]

    async def plan(self, *layouts, desired=None):
        gpus = await self.statuses()
        rules = {
            gpu.address: Rule(partition=partition(layout) if layout else None)
            for gpu, layout in zip(gpus, layouts or [""] * len(gpus), strict=True)
            if layout is not None
        }
        return self.vendor.partitioner.plan_layouts(
            gpus, rules, desired or DesiredConfig(profile="p")
        )

    async def reach(self, *layouts, desired=None):
        for _ in range(len(self.machine.gpus) + 3):
            if not (steps := (await self.plan(*layouts, desired=desired)).steps):
                return self.modes()
            await self.vendor.partitioner.partition(self.context, steps[0])
        pytest.fail(f"still to do: {steps}")

    async def killed(self, writes, *layouts):
        """Work towards the layouts, and die once so many writes have been made."""
        goal, host = len(self.machine.journal) + writes, self.host

        def check():
            if len(self.machine.journal) >= goal:
                raise KilledError

        def guarded(call):
            return lambda *args, **options: check() or call(*args, **options)

        for name in ("write", "put_file"):
            setattr(host, name, guarded(getattr(host, name)))
        execute = host.execute
        host.execute = lambda argv, **options: (guarded(execute) if len(argv) == 2 else execute)(
            argv, **options
        )
        try:
            await self.reach(*layouts)
        except KilledError:
            return True
        finally:
            del host.write, host.put_file, host.execute
        return False

    def modes(self):
        return [f"{gpu.partition}/{gpu.memory_mode}" for gpu in self.machine.gpus]

    def writes(self):
        return [write.data for write in self.machine.journal]


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(amd_partition, "BUSY_TIMEOUT", 0.05)
    monkeypatch.setattr(amd_partition, "_POLL_INTERVAL", 0.001)


async def test_a_compute_change_concerns_one_gpu():
    node = Node("mi300x:2,partition=dpx")
    before, polled = await node.gpu(), node.poll()
    plan = await node.plan("", "QPX/NPS1")
    [step] = plan.steps
    assert (step.gpus, step.disruptive) == ((node.function(1).address,), True)
    assert [(part.start, part.size) for part in step.slices] == [(0, 2), (2, 2), (4, 2), (6, 2)]
    assert list(plan.names.values()) == [{"amd.com/dpx_nps1"}, {"amd.com/qpx_nps1"}]

    await node.reach("", "QPX/NPS1")
    first, second = (await node.discover()).gpus
    assert first == before
    assert [replace(part, device="") for part in second.slices] == list(step.slices)
    assert [part.device for part in second.slices] == [device.id for device in second.devices]
    assert node.poll().driver == polled.driver
    assert node.poll().layouts[first.function.address] == polled.layouts[first.function.address]


async def test_memory_comes_first_and_takes_every_gpu_on_the_driver():
    node = Node("mi300x:2+mi210")
    reload, *rest = (await node.plan("QPX/NPS4", "", "")).steps
    assert reload.gpus == tuple(gpu.address for gpu in node.machine.gpus)
    assert "every GPU on amdgpu" in reload.text
    assert [step.slices[0].profile for step in rest] == ["qpx_nps4", "cpx_nps4"]
    assert (await node.reach("QPX/NPS4", "", ""))[:2] == ["QPX/NPS4", "CPX/NPS4"]
    assert node.writes() == ["NPS4", "NPS4", "amdgpu", "amdgpu", "QPX"]


@pytest.mark.parametrize("writes", [1, 2, 3, 4, 8, 11])
async def test_compute_modes_that_nobody_names_outlast_a_reload_and_a_kill(writes):
    node = Node("mi300x:9,partition=qpx")
    layouts = ["/NPS4", *[""] * 8]
    assert await node.killed(writes, *layouts)
    assert await node.reach(*layouts) == ["QPX/NPS4"] * 8 + ["QPX/NPS1"]


async def test_hives_can_differ_in_their_memory_modes():
    node = Node("mi300x:9")
    assert await node.reach(*["/NPS4"] * 8, "/NPS2") == ["CPX/NPS4"] * 8 + ["DPX/NPS2"]


async def test_only_a_driver_that_we_unloaded_is_loaded():
    by_us, by_others = Node("mi300x"), Node("mi300x")
    await by_us.killed(2, "CPX/NPS4")
    assert by_us.function().driver is None
    assert await by_us.reach(None) == ["CPX/NPS4"]
    assert by_us.function().driver == "amdgpu"

    await by_others.reach("CPX/NPS4")
    await by_others.host.execute(["rmmod", "amdgpu"], deadline=10)
    assert (await by_others.plan("SPX/NPS1")).steps == ()


async def test_an_unload_that_outlives_its_agent_is_waited_for():
    node = Node("mi300x")
    await node.killed(1, "CPX/NPS4")
    node.machine.override(f"{MODULE}/initstate", "going\n")
    [step] = (await node.plan("")).steps
    reads, text = [], node.host.text
    node.host.text = lambda path: (path.endswith("initstate") and reads.append(path)) or text(path)
    running = asyncio.create_task(node.vendor.partitioner.partition(node.context, step))
    await until(lambda: len(reads) > 1)
    await node.host.execute(["rmmod", "amdgpu"], deadline=10)
    node.machine.restore(f"{MODULE}/initstate")
    await running
    assert node.function().driver == "amdgpu"


@pytest.mark.parametrize(
    ("hardware", "layouts", "reason", "words"),
    [
        ("mi300x", ["SPX/NPS4"], "BadPartition", "QPX, CPX with NPS4"),
        ("mi300x", ["TPX"], "BadPartition", "SPX, DPX, QPX, CPX with NPS1"),
        ("mi300x", ["/NPS8"], "BadPartition", "cannot have NPS8; valid"),
        ("mi300x:2", ["SPX", "/NPS4"], "BadPartition", "cannot have SPX with NPS4"),
        ("mi300x:2", ["/NPS1", "/NPS4"], "MemoryModesConflict", "one of NPS1, NPS2, NPS4"),
        ("mi210", ["DPX"], "CannotPartition", "MI210 cannot be partitioned"),
        ("mi300x+mi210", ["/NPS4", None], "ReloadTooWide", "amd GPU 1"),
        ("mi300x:2,vfio=1", ["/NPS4", None], "HiveIncomplete", "amd GPU 1"),
    ],
)
async def test_an_impossible_layout_is_refused(hardware, layouts, reason, words):
    with pytest.raises(RefusalError, match=words) as refusal:
        await Node(hardware).plan(*layouts)
    assert refusal.value.reason == reason


async def test_a_gpu_without_partitions_is_whole_already():
    node = Node("mi210")
    assert (await node.plan("SPX/NPS1")).steps == ()
    assert [device.resource_if_mixed for device in (await node.gpu()).devices] == [""]


async def test_a_gpu_that_is_being_reset_gets_no_step_and_no_refusal():
    node = Node("mi300x:2")
    path = f"{node.function().path}/current_compute_partition"
    node.machine.override(path, File(error=errno.EPERM))
    assert [step.gpus for step in (await node.plan("DPX", "DPX")).steps] == [
        (node.function(1).address,)
    ]


async def test_the_console_is_unbound_only_if_a_rule_singles_it_out():
    node = Node("mi300x")
    gpus = [replace(gpu, pci=PciStatus(console=True)) for gpu in await node.statuses()]
    rule = Rule(partition=partition("/NPS4"))
    with pytest.raises(RefusalError, match="has the console"):
        node.vendor.partitioner.plan_layouts(gpus, {gpus[0].address: rule}, DesiredConfig())
    rules = {gpus[0].address: replace(rule, select=Selector(index=(0,)))}
    assert (
        node.vendor.partitioner.plan_layouts(gpus, rules, DesiredConfig()).steps[0].action
        == "ReloadDriver"
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda machine: machine.fault("module-missing"), "amdgpu not found"),
        (lambda machine: machine.override(f"{MODULE}/srcversion", "ABC"), "is not the one on"),
        (lambda machine: machine.override(f"{MODULE}/refcnt", None), "built into the kernel"),
    ],
)
async def test_a_driver_that_would_not_come_back_is_never_unloaded(damage, words):
    node = Node("mi300x")
    step = (await node.plan("/NPS4")).steps[0]
    damage(node.machine)
    with pytest.raises(RefusalError, match=words):
        await node.plan("/NPS4")
    with pytest.raises(HostError, match=words):
        await node.vendor.partitioner.partition(node.context, step)
    assert node.writes() == []
    assert await node.reach("CPX") == ["CPX/NPS1"]


@pytest.mark.parametrize("still_wanted", [True, False])
async def test_a_memory_mode_whose_unload_failed_comes_later_only_if_it_is_still_wanted(
    monkeypatch, still_wanted
):
    async def fail(*_):
        raise HostError("cannot unload amdgpu")

    node = Node("mi300x:2,partition=dpx")
    step = (await node.plan("/NPS4", "/NPS4")).steps[0]
    with monkeypatch.context() as patch:
        patch.setattr(amd_partition.modules, "unload", fail)
        with pytest.raises(HostError, match="cannot unload"):
            await node.vendor.partitioner.partition(node.context, step)
    repair = replace(step, partitions={})
    await node.vendor.partitioner.partition(node.context, step if still_wanted else repair)
    assert node.modes() == ["CPX/NPS4" if still_wanted else "DPX/NPS1"] * 2


async def test_a_pair_that_the_kernel_turned_down_is_not_tried_again():
    node = Node("mi300x")
    path = f"{node.function().path}/available_compute_partition"
    await node.reach("/NPS2")
    node.machine.override(path, "DPX\n")
    step = (await node.plan("/NPS1")).steps[0]
    await node.vendor.partitioner.partition(node.context, step)
    node.machine.restore(path)
    with pytest.raises(RefusalError, match="NPS1; DPX with NPS2"):
        await node.plan("CPX/NPS2")


async def test_groups_are_filled_in_order_around_skipped_gpus():
    desired = config(("CPX/NPS1", 1), ("DPX/NPS1", None), ("SPX/NPS1", 1), skipped=(1,))
    modes = await Node("mi300x:5,partition=qpx").reach(desired=desired)
    assert [mode[:3] for mode in modes] == ["CPX", "QPX", "DPX", "DPX", "SPX"]


@pytest.mark.parametrize(
    ("desired", "words"),
    [
        (config(("CPX", 1)), "must add up to 2"),
        (config(("CPX", 2), ("SPX", None), skipped=(0,)), "must add up to 1"),
        (config(("CPX", None), ("SPX", None)), "only one group"),
        (config(("CPX", None), skipped=(2,)), "valid ids: 0 to 1"),
        (config(("CPX", None), services=("kubelet",)), "never stopped"),
        (config(problem="no such profile"), "no such profile"),
    ],
)
async def test_a_config_that_does_not_fit_the_node_is_refused(desired, words):
    with pytest.raises(RefusalError, match=words):
        await Node("mi300x:2").plan(desired=desired)


@pytest.mark.parametrize(
    ("default", "first", "warning"),
    [
        (False, "DPX/NPS1", "profile p overrides partition config c"),
        (True, "CPX/NPS1", "partition config c overrides profile p"),
    ],
)
async def test_a_profile_wins_unless_only_the_config_is_labelled(default, first, warning):
    node = Node("mi300x:2")
    desired = replace(config(("CPX", None), labelled=True), profile_is_default=default)
    assert await node.reach("DPX", "", desired=desired) == [first, "CPX/NPS1"]
    assert (await node.plan("DPX", "", desired=desired)).warnings == (warning,)


async def test_a_lingering_ebusy_is_retried_within_the_step(monkeypatch):
    monkeypatch.setattr(amd_partition, "BUSY_TIMEOUT", 60)
    node = Node("mi300x")
    node.machine.fault("kfd-lingers")
    assert await node.reach("CPX") == ["CPX/NPS1"]
    assert node.writes() == ["CPX"] * 4


@pytest.mark.parametrize(
    ("option", "cgroup", "layout", "words"),
    [
        ("", "", "CPX", r"EBUSY: /dev/kfd is held open by process \d+ \(trainer\) on the host"),
        (
            ",kfd=old",
            POD,
            "CPX",
            r"for other GPUs by process \d+ \(trainer\) in pod .*older kernel",
        ),
        ("", "", "/NPS4", r"amdgpu is in use by process \d+ \(trainer\)"),
    ],
)
async def test_a_holder_that_stays_is_named(option, cgroup, layout, words):
    node = Node(f"mi300x:2{option}")
    node.machine.start_process("trainer", 0, cgroup=cgroup)
    with pytest.raises(HostError, match=words):
        await node.reach("", layout)
    assert "NPS4" not in node.writes()
    assert (await node.plan()).steps == ()


@st.composite
def requests(draw):
    memory = draw(st.sampled_from(list(PAIRS)))
    return [f"{draw(st.sampled_from(PAIRS[memory]))}/{memory}" for _ in range(2)]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(st.tuples(requests(), st.integers(0, 6), st.booleans()), max_size=4), requests())
def test_planning_converges_from_wherever_earlier_changes_were_cut_short(history, last):
    async def run():
        node = Node("mi300x:2")
        for layouts, writes, reboot in history:
            await node.killed(writes, *layouts)
            if reboot:
                node.machine.reboot()
        assert await node.reach(*last) == last
        assert [function.driver for function in node.functions()] == ["amdgpu"] * 2

    asyncio.run(run())
