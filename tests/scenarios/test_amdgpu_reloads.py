"""An unbind or a reset of one AMD GPU stops compute on all, and only a reload unlocks /dev/kfd."""

import pytest

from gpusteward.api.desired_config import DesiredConfig, PartitionRequest
from gpusteward.api.layouts import Partition
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, Rule, Selector
from gpusteward.host.base import HostError
from gpusteward.vendors.amd import ioctls
from gpusteward.vendors.amd import partition as amd_partition
from gpusteward_lab.hardware.host import SimulatedHost
from tests.healing import eager
from tests.scenarios.test_amd_partitions import GPU, POD, die_after, modes, reach, writes
from tests.scenarios.test_plan_layouts import previewed

FOR_VMS = "amd.com/gpu_pf"
UNBIND = "/sys/bus/pci/drivers/amdgpu/unbind"
DRIVER = OperandUse("amd-driver", "Driver", ("amd",), (CONTAINER,))
ALL_TO_VMS = DesiredConfig(PASSTHROUGH)
HEALING = eager(stall_after="0s")


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(ioctls, "_KFD_LOCK_TIMEOUT", 0)
    monkeypatch.setattr(amd_partition, "BUSY_TIMEOUT", 0.5)


def to_vm(index):
    return Rule(Selector(index=(index,)), PASSTHROUGH)


def profile(*rules, **more):
    return DesiredConfig(profile="p", rules=rules, **more)


FIRST_TO_VM = profile(to_vm(0))


def programs(node):
    """Return the programs that have unloaded or loaded amdgpu."""
    return [write.path for write in node.machine.journal if write.data == "amdgpu"]


def usable(node):
    return [node.machine.usable(gpu.index) for gpu in node.machine.gpus]


async def start_job(node, index):
    """Start a pod that computes on this GPU and holds no other. Return its process."""
    pods = [f"team/job-{number}" for number in range(node.offered()[GPU])]
    for pod in pods:
        await node.kubelet.admit(pod, {GPU: 1})
    await node.until(lambda: sum(len(gpu.holders) for gpu in node.status.gpus) == len(pods))
    pod = node.status.gpus[index].holders[0]
    for other in set(pods) - {pod}:
        node.kubelet.release(other)
    await node.until(lambda: sum(len(gpu.holders) for gpu in node.status.gpus) == 1)
    return pod, node.machine.start_process("trainer", index, cgroup=POD)


def end_job(node, pod, pid):
    node.machine.end_process(pid)
    node.kubelet.release(pod)


async def assert_refused(node, purpose, reason, words):
    before, offered, disruptions = writes(node), node.offered(), len(node.disruptions)
    node.amend(purpose=purpose)
    await node.until(lambda: node.status.state == "failed")
    await node.more_passes()
    assert node.condition("Settled").reason == reason
    assert words in node.condition("Settled").message
    assert (writes(node), node.offered(), len(node.disruptions)) == (before, offered, disruptions)


async def test_one_gpu_goes_to_a_vm_only_once_the_others_pods_have_ended(bench):
    node = await bench("mi210:2")
    await node.settled("2/2")
    job = await start_job(node, 1)
    plan = previewed(node, to_vm(0))
    assert [step.action for step in plan.steps] == ["Bind", "ReloadDriver"]
    assert "every GPU that it serves must be emptied" in plan.scope[0]

    node.amend(purpose=FIRST_TO_VM)
    assert job[0] in await node.waits("Emptying")
    assert (node.status.ask.gpus, writes(node)) == (plan.disrupted, [])
    end_job(node, *job)
    await node.settled("2/2")
    assert (node.offered(), usable(node)) == ({GPU: 1, FOR_VMS: 1}, [True, True])
    assert (programs(node), len(node.disruptions)) == (["rmmod", "modprobe"], 1)


async def test_a_gpu_comes_back_beside_one_that_computes_without_disturbing_it(bench):
    node = await bench("mi210:2", purpose=FIRST_TO_VM)
    await node.settled("2/2")
    await start_job(node, 1)
    before = node.machine.ground_truth().gpus[1].setup
    await reach(node, DesiredConfig())
    assert (node.offered(), usable(node)) == ({GPU: 2}, [True, True])
    assert node.machine.ground_truth().gpus[1].setup == before


async def test_a_reload_leaves_a_vms_gpu_alone_and_restores_the_others_partitions(bench):
    node = await bench("mi300x:3,partition=qpx", purpose=FIRST_TO_VM)
    await node.settled("3/3")
    await node.kubelet.admit("team/vm", {FOR_VMS: 1})
    node.machine.start_process("qemu", 0, cgroup=POD)
    before = node.machine.ground_truth().gpus[0].setup
    await reach(node, profile(to_vm(0), to_vm(1)))
    assert (node.offered(), modes(node)[2]) == ({GPU: 4, FOR_VMS: 2}, "QPX/NPS1")
    assert (node.machine.ground_truth().gpus[0].setup, usable(node)) == (before, [True] * 3)


async def test_eight_gpus_leave_with_no_reload_and_return_with_one_and_all_partitions(bench):
    node = await bench("mi300x:8", purpose=ALL_TO_VMS)
    await node.settled("8/8")
    assert programs(node) == []
    await reach(node, profile(Rule(partition=Partition("CPX"))))
    assert (node.offered(), usable(node)) == ({GPU: 64}, [True] * 8)
    assert (programs(node), len(node.disruptions)) == (["rmmod", "modprobe"], 1)
    assert not any(write.path.endswith("drivers_probe") for write in node.machine.journal)


@pytest.mark.parametrize("purpose", [FIRST_TO_VM, ALL_TO_VMS], ids=["one", "all"])
async def test_a_switch_that_is_killed_at_each_write_ends_with_gpus_that_compute(bench, purpose):
    node = await bench("mi300x:2,partition=dpx")
    await node.settled("2/2")
    node.die_at_each_write()
    await reach(node, purpose)
    assert usable(node) == [True, True]
    assert purpose is ALL_TO_VMS or node.offered() == {GPU: 2, FOR_VMS: 1}
    node.deaths.intersection_update({next(iter(node.deaths))})  # so that it dies anew
    await reach(node, DesiredConfig(CONTAINER))
    assert (node.bindings(), usable(node)) == (["amdgpu"] * 2, [True, True])


async def test_an_agent_that_died_with_no_gpu_on_any_driver_loads_amdgpu(bench):
    node = await bench("mi210:2", purpose=ALL_TO_VMS)
    await node.settled("2/2")
    await die_after(node, DesiredConfig(), "rmmod")
    assert node.bindings() == [None, None]
    node.start()
    await node.until(lambda: node.offered() == {GPU: 2})
    assert usable(node) == [True, True]


async def test_a_new_memory_mode_and_an_unbind_share_one_reload(bench):
    node = await bench("mi210+mi300x")
    await node.settled("2/2")
    await reach(node, profile(to_vm(0), Rule(partition=Partition("QPX", "NPS4"))))
    assert (programs(node), modes(node)[1]) == (["rmmod", "modprobe"], "QPX/NPS4")


async def test_listed_services_are_stopped_for_the_reload(bench):
    node = await bench("mi210:2,services=gpuagent")
    await node.settled("2/2")
    await reach(node, profile(to_vm(0), partitions=PartitionRequest(services=("gpuagent",))))
    assert (usable(node), list(node.machine.boot.services)) == ([True, True], ["gpuagent"])


async def test_no_gpu_is_unbound_under_a_process_that_has_only_kfd_open(bench):
    node = await bench("mi210:2")
    await node.settled("2/2")
    pid = node.machine.start_process("profiler", "/dev/kfd")
    node.amend(purpose=FIRST_TO_VM)
    await node.until(lambda: f"stop process {pid} (profiler)" in node.condition("Settled").message)
    assert writes(node) == []


async def test_a_switch_is_refused_if_amdgpu_could_not_be_loaded_again(bench):
    node = await bench("mi210:2", ["module-missing"])
    await node.settled("2/2")
    await assert_refused(node, FIRST_TO_VM, "CannotReload", "could not load amdgpu again")
    await reach(node, ALL_TO_VMS)
    await assert_refused(node, DesiredConfig(), "CannotReload", "or reboot the node")
    await node.reboot()
    await node.until(lambda: node.offered().get(GPU) == 2)


@pytest.mark.parametrize("count", [2, 3])
async def test_a_switch_that_would_stop_an_excluded_gpu_is_refused(bench, count):
    node = await bench(f"mi210:{count}")
    await node.settled()
    purpose = profile(to_vm(0), Rule(Selector(index=(1,)), exclude=True))
    await assert_refused(node, purpose, "ReloadTooWide", "would stop amd GPU 1")


async def with_console(bench, **spec):
    """Start a node with two GPUs, of which the second has the console."""

    async def prepare(node):
        address = node.machine.gpus[1].address
        node.machine.override(f"/sys/bus/pci/devices/{address}/boot_vga", "1\n")

    node = await bench("mi210:2", prepare=prepare, **spec)
    await node.settled("2/2")
    return node


async def test_the_console_is_reloaded_only_if_a_rule_singles_it_out(bench):
    node = await with_console(bench)
    await assert_refused(node, ALL_TO_VMS, "ReloadTooWide", "which has the console")
    await reach(node, profile(to_vm(0), Rule(Selector(index=(1,)))))
    assert usable(node) == [True, True]


async def test_an_excluded_console_keeps_its_driver_while_the_other_gpu_goes_to_a_vm(bench):
    node = await with_console(bench)
    purpose = profile(to_vm(0), Rule(exclude=True))
    await reach(node, purpose)
    assert (node.bindings(), programs(node)) == (["vfio-pci", "amdgpu"], [])


async def with_driver_operand(bench, hardware, **spec):
    """Start a node whose amdgpu is loaded and unloaded by an operand's pod, and not by the host."""

    async def prepare(node):
        amend = node.amend

        def run_pod(**changes):
            before = node.request.spec.deployed
            if (after := changes.get("deployed", before)) != before:
                node.driver_starts += bool(after)
                node.machine.fault("module-unloaded", clear=bool(after))
            amend(**changes)

        node.amend = run_pod

    faults = ["module-missing", "module-unloaded"]
    node = await bench(hardware, faults, prepare, operands=(DRIVER,), **spec)
    await node.settled("2/2")
    return node


async def test_a_driver_operand_is_restarted_in_place_of_a_reload(bench):
    halves = Rule(partition=Partition("DPX"))
    node = await with_driver_operand(bench, "mi300x:2", purpose=profile(halves))
    await reach(node, profile(to_vm(0), halves))
    assert (node.offered(), usable(node)) == ({GPU: 2, FOR_VMS: 1}, [True, True])
    assert (node.driver_starts, programs(node), len(node.disruptions)) == (2, [], 1)


async def test_a_driver_operand_is_not_restarted_under_partitions_that_nobody_names(bench):
    halves = Rule(partition=Partition("DPX"))
    node = await with_driver_operand(bench, "mi300x:2", purpose=profile(halves))
    await assert_refused(node, FIRST_TO_VM, "ReloadTooWide", "name its compute mode")


async def test_a_locked_kfd_restarts_a_driver_operand(bench):
    node = await with_driver_operand(bench, "mi210:2", healing=HEALING, probe_interval="1s")
    node.machine.fault("kfd-locked")
    await node.until(lambda: node.driver_starts == 2 and node.status.summary == "2/2")
    assert usable(node) == [True, True]


@pytest.mark.parametrize("hardware", ["mi300x:2,partition=dpx", "mi210:2,kfd=old"])
async def test_a_locked_kfd_is_repaired_by_a_reload_and_blamed_on_no_gpu(bench, hardware):
    node = await bench(hardware, ["kfd-locked"], healing=HEALING)
    before = modes(node)
    await node.until(lambda: node.events("GPURepaired") and node.status.summary == "2/2")
    assert (programs(node), usable(node), modes(node)) == (
        ["rmmod", "modprobe"],
        [True] * 2,
        before,
    )
    assert (node.events("GPUFault"), sum(node.machine.boot.resets.values())) == ([], 0)


async def test_a_gpu_that_somebody_else_unbound_is_bound_and_then_amdgpu_is_reloaded(bench):
    node = await bench("mi210:2", healing=HEALING)
    await node.settled("2/2")
    await SimulatedHost(node.machine).set(UNBIND, node.machine.gpus[0].address)
    await node.until(lambda: programs(node) and node.status.summary == "2/2")
    assert (usable(node), node.events("GPUFault")) == ([True, True], [])


async def test_a_locked_kfd_is_repaired_although_a_held_gpu_still_has_its_proof(bench):
    node = await bench("mi210:2,runtime=yes", healing=HEALING, probe_interval="1s")
    await node.settled("2/2")
    job = await start_job(node, 1)
    node.machine.fault("kfd-locked")
    await node.until(lambda: node.status.ask and node.status.ask.pods == job[:1])
    assert (node.status.ask.repair, writes(node)) == (True, [])
    end_job(node, *job)
    await node.until(lambda: programs(node) and node.status.summary == "2/2")


@pytest.mark.parametrize(
    ("faults", "healing"),
    [([], eager()), (["module-missing"], HEALING), ([], eager(driver_restart=False))],
    ids=["too early", "impossible", "disabled"],
)
async def test_without_a_reload_a_locked_kfd_only_withdraws_the_gpus(bench, faults, healing):
    node = await bench("mi210:2", ["kfd-locked", *faults], healing=healing, probe_interval="1s")
    await node.finds("KFDLocked", "KFDLocked")
    await node.until(lambda: all(gpu.repairs for gpu in node.status.gpus))
    await node.more_passes()
    assert {gpu.verdict.result for gpu in node.status.gpus} == {"CouldNotCheck"}
    assert (writes(node), node.disruptions, node.offered()) == ([], [], {GPU: 0})
    node.machine.fault("kfd-locked", clear=True)
    await node.finds("Proven", "Proven")


async def test_a_vf_in_a_guest_is_repaired_by_a_reload_once_every_gpu_is_empty(bench):
    node = await bench("mi300x-vf:2", healing=eager())
    await node.settled("2/2")
    job = await start_job(node, 1)
    node.machine.fault("ecc", 0)
    assert job[0] in await node.waits("Emptying")
    end_job(node, *job)
    await node.until(lambda: node.events("GPURepaired") and node.status.summary == "2/2")
    assert (programs(node), usable(node)) == (["rmmod", "modprobe"], [True, True])


@pytest.mark.parametrize(
    ("hardware", "faults", "words"),
    [("mi300x-vf:2", ["module-missing"], "is a reload of amdgpu"), ("mi210:2", [], "debugfs")],
)
async def test_no_pod_is_evicted_for_a_reset_that_cannot_be_made(bench, hardware, faults, words):
    async def prepare(node):
        node.machine.override("/sys/kernel/debug", None)

    node = await bench(hardware, faults, prepare, healing=eager())
    await node.settled("2/2")
    node.machine.fault("ecc", 0)
    await node.until(lambda: (repairs := node.status.gpus[0].repairs) and words in repairs.outlook)
    await node.more_passes()
    assert (writes(node), node.disruptions, node.offered()) == ([], [], {GPU: 1})


async def test_a_reset_waits_for_the_pods_of_gpus_outside_its_hive_and_resets_none(bench):
    node = await bench("mi210+mi300x", healing=eager())
    await node.settled("2/2")
    job = await start_job(node, 1)
    node.machine.fault("ecc", 0)
    assert "which stops compute on amd GPU 1" in await node.waits("Emptying")
    assert not node.machine.boot.resets
    end_job(node, *job)
    await node.until(lambda: node.events("GPURepaired") and node.status.summary == "2/2")
    assert list(node.machine.boot.resets) == [node.machine.gpus[0].address]
    assert node.status.gpus[1].repairs is None


async def test_one_gpus_reset_does_not_count_as_that_of_a_broken_neighbour(bench):
    node = await bench("mi210+mi300x", healing=eager())
    await node.settled("2/2")
    node.machine.fault("ecc")
    await node.until(lambda: len(node.events("GPURepaired")) == 2)
    assert list(node.machine.boot.resets.values()) == [1, 1]
    assert [gpu.repairs.attempts for gpu in node.status.gpus] == [{"ResetGPU": 1}] * 2


async def test_modes_are_neither_believed_nor_written_while_a_hive_is_being_reset(bench):
    node = await bench("mi300x:2", purpose=profile(Rule(partition=Partition("DPX"))))
    await node.settled("2/2")
    before = writes(node)
    node.machine.fault("resetting", 0)
    await node.finds("DriverNotReady", "DriverNotReady")
    await node.more_passes()
    with pytest.raises(HostError, match="is resetting"):
        await amd_partition.set_compute(
            SimulatedHost(node.machine), node.machine.gpus[1].address, "CPX"
        )
    node.machine.fault("resetting", 0, clear=True)
    await node.finds("Proven", "Proven")
    assert (writes(node), node.disruptions, node.offered()) == (before, [], {GPU: 4})


async def test_a_modprobe_that_takes_six_minutes_is_not_cut_short(bench, monkeypatch):
    execute = SimulatedHost.execute

    async def slow(host, argv, *, deadline, **options):
        if argv == ["modprobe", "amdgpu"] and deadline < 360:
            raise HostError(f"modprobe did not finish within {deadline:g}s")
        return await execute(host, argv, deadline=deadline, **options)

    monkeypatch.setattr(SimulatedHost, "execute", slow)
    node = await bench("mi300x", purpose=profile(Rule(partition=Partition("CPX", "NPS4"))))
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 8})


async def test_one_gpus_fatal_error_is_blamed_on_no_other(bench):
    node = await bench("mi210+mi300x", healing=eager(), probe_interval="1s")
    await node.settled("2/2")
    node.granting = False
    await node.kubelet.admit("team/job", {GPU: 2})
    node.machine.fault("ecc", 0)
    node.machine.fault("resetting", 0)
    await node.until(lambda: node.status.gpus[1].repairs)
    verdict = node.status.gpus[1].verdict
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", "KFDLocked")
    assert "uncorrectable error" in verdict.message

    node.machine.fault("gpu-reset", 0)
    node.machine.fault("resetting", 0, clear=True)
    await node.finds("Proven", "Proven")
    assert (node.status.gpus[1].repairs, node.machine.boot.resets.total()) == (None, 0)


async def test_partitions_are_made_although_somebody_else_has_locked_kfd(bench):
    """GPUs that await their partitions are not probed, so no probe finds the lock."""
    halves = profile(Rule(partition=Partition("DPX")))
    node = await bench("mi300x:2", ["kfd-locked"], purpose=halves)
    await node.until(lambda: node.offered() == {GPU: 4})
    assert (programs(node), usable(node)) == (["rmmod", "modprobe"], [True, True])


async def test_a_repartition_names_a_lock_that_no_reload_can_end(bench):
    halves = profile(Rule(partition=Partition("DPX")))
    node = await bench("mi300x", ["kfd-locked", "module-missing"], purpose=halves)
    await node.until(lambda: "/dev/kfd is locked" in node.condition("Settled").message)
    assert programs(node) == []


async def test_a_repartition_waits_out_the_lock_of_another_hives_reset(bench):
    node = await bench("mi355x+mi300x")
    await node.settled("2/2")
    node.machine.fault("resetting", 0)
    node.amend(purpose=profile(Rule(Selector(index=(1,)), partition=Partition("DPX"))))
    await node.until(lambda: "is resetting" in node.condition("Settled").message)
    node.machine.fault("resetting", 0, clear=True)
    await node.until(lambda: node.status.state == "success")
    assert (modes(node)[1], programs(node)) == ("DPX/NPS1", [])
