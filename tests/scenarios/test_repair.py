"""Broken GPUs are repaired, gentlest step first, and proven again."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector
from gpusteward_lab.hardware.host import SimulatedHost
from tests.healing import DRIVER, FIVE_WAYS, GPU, OFF, eager, listed_as, resets

UVM = "/run/nvidia/driver/dev/nvidia-uvm"
NODE_FAULTS = {
    "uvm-missing": "DeviceNodeMissing",
    "uvm-stale": "DeviceNodeStale",
    "node-closed": "DeviceNodePermissions",
    "module-unloaded": "DeviceNodeStale",
}


async def rtx(bench, healing, **spec):
    return await bench(
        "rtx-4090,driver=container", operands=(DRIVER,), purpose=FIVE_WAYS, healing=healing, **spec
    )


@pytest.mark.parametrize(("fault", "reason"), NODE_FAULTS.items())
async def test_a_bad_device_node_is_named_made_anew_and_proven(bench, fault, reason):
    node = await rtx(bench, Healing())
    await node.finds("Proven")
    kernels, node.signals = node.machine.launches[0], []
    node.machine.fault(fault)
    await node.until(lambda: node.events("GPURepaired") and node.status.state == "success")

    reported = next(condition for condition in node.signals if condition.reason == reason)
    assert not reported.holds
    assert "nvidia GPU 0" in reported.message
    assert "/run/nvidia/driver/dev/nvidia" in reported.message
    assert node.machine.usable(0)
    assert node.machine.launches[0] > kernels
    assert (node.offered(), node.disruptions, node.driver_starts) == ({GPU: 5}, [], 1)
    assert node.status.gpus[0].repairs is None


async def test_nodes_are_mended_under_running_pods_and_while_a_change_is_queued(bench):
    node = await bench("t4", healing=Healing())
    await node.settled()
    await node.kubelet.admit("job", {GPU: 1})
    node.granting = False
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    await node.waits("Queued")
    node.machine.fault("uvm-missing")
    await node.until(lambda: node.events("GPURepaired"))
    assert node.events("GPUFault")[0].pods == ("default/job",)
    assert node.machine.usable(0)


async def test_a_race_at_every_boot_is_repaired_at_every_boot(bench):
    node = await bench("t4", faults=["uvm-missing"], healing=Healing())
    for boot in range(1, 7):
        await node.until(lambda count=boot: len(node.events("GPURepaired")) == count)
        await node.finds("Proven")
        await node.reboot()


async def test_with_healing_off_nothing_is_offered_and_nothing_is_written(bench):
    node = await rtx(bench, OFF)
    await node.finds("Proven")
    node.machine.fault("uvm-stale")
    await node.finds("DeviceNodeStale")
    await node.more_passes(10)
    assert (node.offered(), node.machine.journal, node.driver_starts) == ({GPU: 0}, [], 1)
    assert "no remedy" in node.status.gpus[0].repairs.outlook
    node.machine.fault("uvm-stale", clear=True)
    await node.finds("Proven")


async def test_a_paused_node_withdraws_and_repairs_nothing(bench):
    node = await bench("t4", healing=eager(), paused=True)
    await node.finds("Proven")
    node.machine.fault("uvm-missing")
    await node.waits("Paused")
    assert (node.offered(), node.machine.journal) == ({GPU: 0}, [])
    node.amend(paused=False)
    await node.finds("Proven")


async def test_without_mending_the_driver_is_restarted_once_its_pods_have_gone(bench):
    node = await rtx(bench, eager(device_nodes=False))
    await node.finds("Proven")
    await node.kubelet.admit("job", {GPU: 1})
    node.machine.fault("uvm-missing")
    assert "to repair nvidia GPU 0" in await node.waits("Emptying")
    assert (node.status.ask.repair, node.driver_starts) == (True, 1)
    assert node.condition("GPUReady").reason == "DeviceNodeMissing"
    node.kubelet.release("job")
    await node.until(lambda: node.offered() == {GPU: 5} and not node.status.ask)
    assert node.machine.usable(0)
    assert node.status.gpus[0].repairs.attempts == {"RestartDriver": 1}


async def test_remedies_come_gentlest_first_and_then_the_gpu_stays_out(bench):
    node = await bench(
        "t4,driver=container", operands=(DRIVER,), healing=eager(attempts=1), probe_interval="1s"
    )
    await node.finds("Proven")
    node.machine.fault("compute-broken")
    await node.finds("Quarantined")
    tried = [event.message.partition("attempt 1 to ")[2] for event in node.events("GPURepair")]
    assert tried == ["restart the driver", "reset it"]
    assert (node.driver_starts, len(resets(node))) == (2, 1)
    await node.until(lambda: not node.status.ask)  # other nodes need the place


async def test_one_broken_gpu_never_costs_the_others_their_driver(bench):
    node = await bench(
        "t4:2,driver=container", operands=(DRIVER,), healing=eager(attempts=1), probe_interval="1s"
    )
    await node.finds("Proven", "Proven")
    node.kubelet.history.clear()
    node.machine.fault("compute-broken", 1)
    status = await node.finds("Proven", "Quarantined")
    assert node.driver_starts == 1
    assert listed_as(node, status.gpus[0].uuid) == {True}


async def test_an_applications_error_is_reported_and_costs_nothing(bench):
    node = await bench("t4", healing=eager())
    await node.settled()
    await node.kubelet.admit("team/buggy", {GPU: 1})
    await node.until(lambda: node.status.gpus[0].holders)
    node.kubelet.history.clear()
    for _ in range(3):
        node.machine.fault("xid:31")
    await node.until(lambda: node.events("GPUError"))
    await node.more_passes()
    [error] = node.events("GPUError")
    assert ("31" in error.message, error.pods) == (True, ("team/buggy",))
    assert (node.kubelet.history, node.machine.journal) == ([], [])


async def test_a_recoverable_error_takes_only_its_gpu_which_returns_after_a_reset(bench):
    node = await bench("t4:2", healing=eager())
    await node.settled()
    for pod in ("a", "b"):
        await node.kubelet.admit(pod, {GPU: 1})
    await node.until(lambda: all(gpu.holders for gpu in node.status.gpus))
    [victim] = node.status.gpus[1].holders
    node.machine.fault("xid:119", 1)
    await node.waits("Emptying")
    assert (node.status.ask.pods, node.offered(), resets(node)) == ((victim,), {GPU: 1}, [])
    [withdrawn] = node.events("GPUFault")
    assert ("GPU 1" in withdrawn.message, "119" in withdrawn.message) == (True, True)
    assert withdrawn.pods == (victim,)

    node.kubelet.release(victim)
    await node.until(lambda: node.offered() == {GPU: 2} and not node.status.ask)
    assert (len(resets(node)), node.machine.usable(1)) == (1, True)


async def test_an_idle_gpu_is_reset_ahead_of_a_change_that_waits_for_a_pod(bench):
    node = await bench("t4:2", healing=eager())
    await node.settled()
    await node.kubelet.admit("protected", {GPU: 1})
    await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))
    held, idle = sorted(node.status.gpus, key=lambda gpu: not gpu.holders)
    node.amend(purpose=DesiredConfig(rules=(Rule(Selector(address=(held.address,)), PASSTHROUGH),)))
    await node.waits("Emptying")
    node.machine.fault("xid:119", idle.index)
    await node.until(lambda: node.events("GPURepaired"))
    assert "pod default/protected" in await node.waits("Emptying")
    assert not node.status.ask.begun


async def test_clients_of_the_driver_are_paused_for_a_reset(bench):
    exporter = OperandUse("dcgm-exporter", "DriverClient", ("nvidia",))
    node = await bench("t4", healing=eager(), operands=(exporter,))
    await node.settled()
    record, running = node.machine.record, []
    node.machine.record = lambda *write: (
        running.extend(node.request.spec.deployed) or record(*write)
    )
    node.machine.fault("ecc")
    await node.until(lambda: node.events("GPURepaired") and node.status.state == "success")
    assert (len(resets(node)), running, node.status.operands) == (1, [], (exporter.name,))


@pytest.mark.parametrize(
    ("hardware", "fault"),
    [("mi210", "ecc"), ("flex-170", "wedged"), ("mi210", "module-unloaded"), ("h100", "ecc")],
)
async def test_every_vendors_gpu_is_repaired(bench, hardware, fault):
    node = await bench(hardware, healing=eager())
    await node.finds("Proven")
    node.machine.fault(fault)
    await node.until(lambda: node.events("GPURepaired") and node.status.state == "success")
    assert (node.machine.usable(0), node.status.summary) == (True, "1/1")


async def test_the_console_is_reset_only_if_a_rule_says_so(bench):
    node = await bench("arrow-lake", healing=eager())
    await node.finds("Proven")
    node.machine.fault("wedged")
    await node.until(lambda: node.events("GPUFault"))
    await node.more_passes(10)
    assert node.machine.journal == []
    node.amend(purpose=DesiredConfig(rules=(Rule(allow_reset=True),)))
    await node.until(lambda: node.events("GPURepaired"))


@pytest.mark.parametrize("fault", ["library-missing", "version-mismatch", "fabric-down"])
async def test_what_could_not_be_checked_is_never_reset_or_rebooted(bench, fault):
    node = await bench("h100:8", faults=[fault], healing=eager(reboot=True, stall_after="0s"))
    boot = (await node.settled("0/8")).boot_id
    await node.more_passes(10)
    assert {gpu.verdict.result for gpu in node.status.gpus} == {"CouldNotCheck"}
    assert (resets(node), node.status.boot_id, node.disruptions) == ([], boot, [])
    node.machine.fault(fault, clear=True)
    await node.settled("8/8")


async def test_a_process_that_blocks_a_reset_is_named_and_in_the_end_given_up_on(bench):
    node = await bench("t4", healing=eager(stall_after="1s", attempts=1))
    await node.finds("Proven")
    node.machine.start_process("gpu-burn", 0)
    node.machine.fault("xid:119")
    status = await node.finds("Quarantined")
    assert "gpu-burn" in status.gpus[0].repairs.outlook
    assert resets(node) == []


async def test_pods_are_stranded_only_on_a_gpu_that_has_long_been_dead(bench):
    node = await bench("t4", healing=eager(force_after="1h"))
    await node.settled()
    await node.kubelet.admit("protected", {GPU: 1})
    node.machine.fault("xid:119")
    await node.waits("Emptying")
    assert node.status.ask.stranded == ()
    node.amend(healing=eager(force_after="1s"))
    await node.until(lambda: node.status.ask.stranded == ("default/protected",))


async def test_links_exist_before_a_gpu_is_offered_and_come_back(bench):
    node = await rtx(bench, Healing())
    host = SimulatedHost(node.machine)
    await node.kubelet.until(lambda: node.offered() == {GPU: 5})
    links = {host.resolve(f"/dev/char/{name}"): name for name in host.names("/dev/char")}
    assert UVM in links
    host.make_link(f"/dev/char/{links[UVM]}", "/dev/null")
    await node.until(lambda: host.locate(f"/dev/char/{links[UVM]}") == UVM)


async def test_with_healing_off_a_missing_link_is_a_warning(bench):
    node = await rtx(bench, OFF)
    status = await node.finds("Proven")
    assert any("/dev/char/" in warning for warning in status.warnings)


async def test_no_repair_is_made_that_cannot_be_recorded(bench):
    node = await bench("t4", healing=eager(attempts=1))
    await node.finds("Proven")
    obstacle = node.options.state_dir / ".state.json.tmp"
    obstacle.mkdir()
    node.machine.fault("xid:119")
    assert "unrecorded" in await node.waits("StepFailed")
    assert node.machine.journal == []
    obstacle.rmdir()
    await node.finds("Proven")


async def test_a_time_sliced_gpu_is_probed_beside_its_tenants_until_it_is_full(bench):
    node = await rtx(bench, OFF, probe_interval="1s")
    await node.finds("Proven")
    await node.kubelet.admit("one", {GPU: 1})
    await node.until(lambda: node.status.gpus[0].holders)
    node.machine.fault("compute-broken")
    await node.finds("WrongResult")
    node.machine.fault("compute-broken", clear=True)
    assert (await node.finds("Proven")).gpus[0].verdict.deferred == ()
    node.amend(checks=(Check("picky", ("nvidia-smi", "-i", "0000:ff:00.0"), "driver"),))
    await node.finds("CheckFailed")
    node.amend(checks=())
    await node.finds("Proven")
    await node.kubelet.admit("rest", {GPU: 4})
    await node.until(lambda: node.status.gpus[0].verdict.deferred == ("compute",))


@pytest.mark.parametrize("fault", ["uvm-missing", "module-unloaded"])
async def test_no_attempt_is_spent_while_somebody_elses_driver_container_is_down(bench, fault):
    node = await bench("rtx-4090,driver=container", healing=eager())
    await node.finds("Proven")
    node.machine.stop_driver(killed=True)
    node.machine.fault(fault)
    await node.settled("0/1")
    await node.more_passes(20)
    assert node.events("GPURepair") == []
    node.machine.start_driver("compute")
    await node.finds("Proven")


async def test_a_module_that_does_not_load_is_tried_until_it_does(bench):
    node = await bench("mi210", healing=eager(attempts=1))
    await node.finds("Proven")
    node.machine.fault("module-missing")
    node.machine.fault("module-unloaded")
    await node.until(
        lambda: (
            (repairs := node.status.gpus[0].repairs) and repairs.attempts.get("MendNodes", 0) > 1
        )
    )
    node.machine.fault("module-missing", clear=True)
    await node.finds("Proven")


async def test_a_run_of_corrected_errors_asks_for_one_new_proof(bench):
    node = await bench("t4", healing=eager())
    await node.finds("Proven")
    kernels = node.machine.launches[0]
    for _ in range(3):
        node.machine.fault("xid:92")
        await node.more_passes()
        await node.finds("Proven")
    assert node.machine.launches[0] == kernels + 1


@pytest.mark.parametrize("allowed", [True, False])
async def test_the_vfs_of_a_wedged_gpu_are_withdrawn_until_that_gpu_is_reset(bench, allowed):
    purpose = DesiredConfig(rules=(Rule(allow_reset=allowed),))
    node = await bench("flex-170,vfs=2", healing=eager(), purpose=purpose)
    await node.settled("2/2")
    written = len(node.machine.journal)
    node.machine.fault("wedged")
    await node.until(lambda: any(condition.reason == "GPUWedged" for condition in node.signals))
    if allowed:
        await node.until(lambda: node.machine.usable(0) and node.status.state == "success")
        assert node.offered() == {"gpu.intel.com/i915": 2}
        attempts = [gpu.repairs and gpu.repairs.attempts for gpu in node.status.gpus]
        assert attempts == [{"ResetGPU": 1}, None, None]
        assert any("GPU 0" in event.message for event in node.events("GPURepaired"))
    else:
        await node.more_passes()
        assert node.offered() == {"gpu.intel.com/i915": 0}
        assert "its physical function 0000:" in node.condition("GPUReady").message
        assert len(node.machine.journal) == written


async def test_the_vfs_of_a_quarantined_gpu_stay_out_after_a_reboot(bench):
    purpose = DesiredConfig(rules=(Rule(allow_reset=True),))
    node = await bench("flex-170,vfs=2", healing=eager(), purpose=purpose)
    await node.settled("2/2")
    node.machine.fault("reset-fails")
    node.machine.fault("wedged")
    await node.until(lambda: node.events("GPUQuarantined"))
    await node.reboot()
    await node.finds(None, "Quarantined", "Quarantined")
    assert node.offered() == {"gpu.intel.com/i915": 0}
