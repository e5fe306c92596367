"""What keeps a GPU out, and what puts it back."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.layouts import Mig
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import Rule
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.machine import Machine
from tests.healing import GPU, OFF, eager, listed_as, resets


async def flap(node, times):
    for _ in range(times):
        node.machine.fault("off-bus", 0)
        await node.finds("OffBus")
        node.machine.fault("off-bus", 0, clear=True)
        await node.finds("Proven")


async def quarantined(bench, **settings):
    node = await bench("t4", healing=eager(max_flaps=2, **settings))
    await node.finds("Proven")
    await flap(node, 2)
    node.machine.fault("off-bus", 0)
    await node.finds("Quarantined")
    node.machine.fault("off-bus", 0, clear=True)
    return node


async def test_a_gpu_that_flaps_stays_out_across_a_reboot_until_it_is_released(bench):
    node = await quarantined(bench)
    await node.reboot()
    [gpu] = (await node.finds("Quarantined")).gpus
    assert f"release n --gpu {gpu.uuid}" in node.condition("GPUReady").message
    assert (gpu.repairs.quarantined, node.offered()) == (True, {GPU: 0})
    node.amend(orders=MaintenanceRequest(release=(f"{gpu.uuid}@1",)))
    assert (await node.finds("Proven")).gpus[0].repairs is None

    await flap(node, 2)  # an entry acts once
    node.machine.fault("off-bus", 0)
    await node.finds("Quarantined")


async def test_a_replacement_card_starts_clean(bench):
    node = await quarantined(bench)
    old = node.status.gpus[0]
    await node.stop()
    node.machine = Machine("other=t4")
    node.start()
    [new] = (await node.finds("Proven")).gpus
    assert (new.address == old.address, new.uuid == old.uuid) == (True, False)


async def test_retry_after_starts_over(bench):
    node = await quarantined(bench, retry_after="1s")
    await node.finds("Proven")
    assert "retryAfter" in node.events("GPUReleased")[0].message


async def test_a_stable_period_cleans_the_record(bench):
    node = await bench("t4", healing=eager(max_flaps=1, stable_after="0s"))
    await node.finds("Proven")
    await flap(node, 3)


async def test_attempts_back_off_and_are_not_forgotten_by_a_restart(bench):
    node = await bench("t4", faults=["reset-fails"], healing=Healing(backoff="1h"))
    await node.finds("Proven")
    node.machine.fault("xid:119")
    await node.until(lambda: node.events("GPURepairFailed"))
    await node.restart()
    await node.more_passes(10)
    assert len(resets(node)) == 1
    assert "the last attempt failed" in node.status.gpus[0].repairs.outlook


@pytest.mark.parametrize("fault", ["ecc", "xid:119"])
@pytest.mark.parametrize("seen", [True, False])
async def test_a_real_fault_is_in_the_first_list_after_a_restart(bench, fault, seen):
    node = await bench("t4", healing=OFF)
    await node.finds("Proven")
    if seen:
        node.machine.fault(fault)
        await node.until(lambda: node.events("GPUFault"))
    await node.stop()
    if not seen:
        node.machine.fault(fault)
    node.kubelet.history.clear()
    node.start()
    [gpu] = (await node.settled("0/1")).gpus
    assert listed_as(node, gpu.uuid) == {False}


async def test_a_torn_state_file_is_survived_and_the_hardware_tells_the_fault(bench):
    node = await bench("t4:2", healing=OFF)
    await node.finds("Proven", "Proven")
    node.machine.fault("ecc", 1)
    broken = (await node.settled("1/2")).gpus[1].uuid
    await node.stop()
    state = node.options.state_dir / "state.json"
    torn = state.read_bytes()[:200]
    node.lose_every_record()
    state.write_bytes(torn)
    kernels = node.machine.launches[0]
    node.kubelet.history.clear()
    node.start()
    status = await node.settled("1/2")
    assert "could not be used" in status.warnings[0]
    assert node.machine.launches[0] > kernels
    assert listed_as(node, broken) == {False}


async def test_installing_does_not_act_on_errors_of_the_past(bench):
    async def long_ago(node):
        node.machine.fault("xid:119")
        with node.machine.changing():
            node.machine.reset_gpu(node.machine.gpus[0])

    node = await bench("t4", prepare=long_ago, healing=eager())
    status = await node.finds("Proven")
    assert (status.news, node.machine.journal) == ((), [])


async def test_a_drained_gpu_is_emptied_and_stays_out_across_a_reboot(bench):
    node = await bench("t4:2", healing=eager())
    await node.settled()
    for pod in ("a", "b"):
        await node.kubelet.admit(pod, {GPU: 1})
    await node.until(lambda: all(gpu.holders for gpu in node.status.gpus))
    gpu = node.status.gpus[1]
    node.amend(orders=MaintenanceRequest(drain=(gpu.uuid.upper(),)))
    await node.waits("Emptying")
    assert (node.status.ask.pods, node.offered()) == (gpu.holders, {GPU: 1})
    node.kubelet.release(gpu.holders[0])
    await node.until(lambda: node.status.state == "success" and not node.status.ask)

    node.kubelet.history.clear()
    await node.reboot()
    node.machine.fault("xid:119", 1)
    status = await node.finds("Busy", "Drained")
    assert (status.gpus[1].repairs.drained, node.machine.journal) == (True, [])
    assert listed_as(node, gpu.uuid) == {False}
    node.amend(orders=MaintenanceRequest())
    await node.finds("Busy", "Proven")


async def test_a_drain_of_an_unknown_gpu_is_a_warning(bench):
    node = await bench("t4", orders=MaintenanceRequest(drain=("GPU-typo",)))
    status = await node.finds("Proven")
    assert any("names GPU-typo" in warning for warning in status.warnings)


async def test_revalidating_voids_every_verdict_once(bench):
    node = await bench("t4:2")
    await node.finds("Proven", "Proven")
    node.machine.fault("compute-broken", 1)
    node.amend(orders=MaintenanceRequest(revalidate="1"))
    await node.finds("Proven", "WrongResult")
    await node.restart()
    assert node.machine.launches[0] == 2


async def test_a_freed_gpu_is_withdrawn_while_its_pods_process_lives_on(bench):
    node = await bench("mi210", healing=eager())
    await node.settled()
    uid = "0c1d2e3f-1111-2222-3333-444455556666"
    node.machine.override(f"/var/log/pods/team_killed_{uid}", Folder())
    await node.kubelet.admit("team/killed", {"amd.com/gpu": 1})
    await node.until(lambda: node.status.gpus[0].holders)
    pid = node.machine.start_process("python", 0, cgroup=f"/kubepods/besteffort/pod{uid}/c")
    node.kubelet.release("team/killed")
    [gpu] = (await node.finds("ProcessesLeftBehind")).gpus
    assert (f"{pid} (python)" in gpu.verdict.message, node.offered()) == (True, {"amd.com/gpu": 0})
    node.machine.end_process(pid)
    await node.finds("Proven")
    assert node.machine.journal == []


async def test_an_administrators_checks_join_the_gate(bench):
    asks = Check("asks", ("nvidia-smi", "-i", "$(GPU_ADDRESS)"), "driver")
    node = await bench("t4,driver=container", healing=eager(), checks=(asks,))
    assert "check asks passed" in (await node.finds("Proven")).gpus[0].verdict.message

    node.amend(checks=(asks, Check("picky", ("nvidia-smi", "-i", "0000:ff:00.0"), "driver")))
    await node.finds("CheckFailed")
    assert "check picky" in node.condition("GPUReady").message
    node.amend(checks=(Check("absent", ("burn-in",)),))
    await node.finds("CheckNotRun")
    assert (node.offered(), resets(node)) == ({GPU: 0}, [])
    node.amend(checks=(Check("absent", ("burn-in",), vendors=("amd",)),))
    await node.finds("Proven")


async def test_checks_wait_until_a_held_gpu_is_idle(bench):
    node = await bench("t4", probe_interval="1s")
    await node.settled()
    await node.kubelet.admit("job", {GPU: 1})
    node.amend(checks=(Check("absent", ("burn-in",)),))
    assert "check absent must wait" in (await node.finds("Busy")).gpus[0].verdict.message
    node.kubelet.release("job")
    await node.finds("CheckNotRun")


@pytest.mark.parametrize("why", ["Drained", "Quarantined"])
async def test_a_change_to_a_gpu_that_is_kept_out_gives_its_place_back(bench, why):
    node = await bench("a100", healing=eager(max_flaps=1))
    await node.finds("Proven")
    await node.kubelet.admit("job", {GPU: 1})
    await node.until(lambda: node.status.gpus[0].holders)
    if why == "Drained":
        node.amend(orders=MaintenanceRequest(drain=("0",)))
    else:
        node.machine.fault("off-bus", 0)
        await node.finds("OffBus")
        node.machine.fault("off-bus", 0, clear=True)
        await node.until(lambda: node.status.summary == "1/1")
        node.machine.fault("off-bus", 0)
        await node.finds(why)
        node.machine.fault("off-bus", 0, clear=True)
    node.amend(purpose=DesiredConfig(rules=(Rule(mig=Mig(devices={"3g.40gb": 2})),)))
    await node.waits("Emptying")
    node.kubelet.release("job")
    await node.until(lambda: len(node.status.gpus[0].devices) == 2 and not node.status.ask)
    assert (node.verdicts(), node.status.warnings) == ([why], ())
