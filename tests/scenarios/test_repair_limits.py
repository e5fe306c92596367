"""Act no further than the evidence: what is held, what is forgotten, and which pods must leave."""

import pytest

from gpusteward.agent.health import attempts
from gpusteward.agent.health.reboots import after_boot
from gpusteward.agent.health.state import GpuRemediation, RemediationState
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest, RepairHold
from gpusteward.api.meta import timestamp
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector
from gpusteward.api.rollout import NodeRollout, Rollback
from gpusteward.vendors.check_result import CheckResult, fault
from tests.healing import GPU, OFF, eager, listed_as, resets

WRONG = fault("compute", "WrongResult", "1 + 1 is 3")
PASS = CheckResult("Pass", "compute", "Proven", "it computes")


def failing_check(number):
    return Check("picky", ("nvidia-smi", "-i", f"0000:f{number}:00.0"), "driver")


async def with_tenants(bench, hardware, *pods, **spec):
    node = await bench(hardware, **spec)
    await node.settled()
    for pod in pods:
        await node.kubelet.admit(pod, {GPU: 1})
    await node.until(lambda: node.status.offering.pods == len(pods))
    return node


async def test_repairs_that_worked_use_up_no_attempts(bench):
    node = await bench("t4", healing=eager())
    await node.finds("Proven")
    for count in (1, 2, 3):
        node.machine.fault("xid:119")
        await node.until(lambda count=count: len(node.events("GPURepaired")) == count)
    [gpu] = (await node.finds("Proven")).gpus
    assert (len(resets(node)), gpu.repairs.stage, gpu.repairs.recovered) == (3, "Helped", True)

    node.machine.fault("xid:119")
    [gpu] = (await node.finds("Quarantined")).gpus
    assert "failed 4 times in a row" in gpu.verdict.message


async def test_a_held_remedy_is_not_begun_and_device_nodes_are_still_mended(bench):
    holds = tuple(
        RepairHold(reason, "node a to try it", timestamp(later_by=600))
        for reason in ("WrongResult", "DeviceNodeMissing")
    )
    node = await bench("t4", healing=eager(), probe_interval="1s", held_remedies=holds)
    await node.finds("Proven")
    node.machine.fault("uvm-missing")
    await node.until(lambda: node.events("GPURepaired"))
    node.machine.fault("compute-broken")
    await node.until(lambda: (repairs := node.status.gpus[0].repairs) and repairs.stage)
    await node.more_passes(10)
    repairs = node.status.gpus[0].repairs
    assert (repairs.stage, repairs.reason, resets(node)) == ("Pending", "WrongResult", [])
    assert "waits for node a to try it" in repairs.outlook

    # Nobody renews it, as when the API server is away.
    node.amend(held_remedies=(RepairHold("WrongResult", "", timestamp(later_by=-1)),))
    [gpu] = (await node.finds("Quarantined")).gpus
    assert (gpu.repairs.stage, len(resets(node))) == ("Failed", 2)


async def test_editing_a_check_forgets_its_failures(bench):
    node = await bench("t4,driver=container", healing=eager(max_flaps=1), probe_interval="1s")
    for number in range(3):
        node.amend(checks=(failing_check(number),))
        await node.until(lambda count=number + 1: len(node.events("GPUFault")) == count)
        node.amend(checks=())
        assert (await node.finds("Proven")).gpus[0].repairs is None
    assert node.events("GPUQuarantined") == []


async def test_a_gpu_kept_out_on_a_probes_word_returns_once_it_passes_steadily(bench):
    node = await bench("t4", healing=eager(attempts=1, stable_after="1h"), probe_interval="1s")
    await node.finds("Proven")
    node.machine.fault("compute-broken")
    [gpu] = (await node.finds("Quarantined")).gpus
    node.kubelet.history.clear()
    node.machine.fault("compute-broken", clear=True)
    await node.until(lambda: "if it keeps passing" in node.status.gpus[0].repairs.outlook)
    await node.restart()
    assert (node.verdicts(), listed_as(node, gpu.uuid)) == (["Quarantined"], {False})

    node.amend(healing=eager(stable_after="1s"))
    await node.finds("Proven")
    assert "passed its checks steadily" in node.events("GPUReleased")[0].message


def test_probation_doubles_with_each_relapse():
    rules = Healing(stable_after="10m")
    record = GpuRemediation(failure=WRONG, quarantine="why", quarantines=1)

    def after(*verdicts):
        result = record
        for now, verdict in verdicts:
            result = attempts.after_verdict(result, verdict, (), rules, now)
        return bool(result.quarantine)

    assert (after((0, PASS), (599, PASS)), after((0, PASS), (600, PASS))) == (True, False)
    relapsed = (0, PASS), (1, WRONG), (2, WRONG), (100, PASS)
    assert (after(*relapsed, (1299, PASS)), after(*relapsed, (1300, PASS))) == (True, False)


@pytest.mark.parametrize(
    ("failure", "rules"),
    [(fault("bus", "OffBus", ""), Healing()), (WRONG, Healing(probation=False))],
)
def test_other_quarantines_outlast_any_run_of_passes(failure, rules):
    record = GpuRemediation(failure=failure, quarantine="why", passing_since=0)
    assert attempts.after_verdict(record, PASS, (), rules, 1e9) == record


async def test_a_rollback_leaves_no_record_on_the_gpus_that_worked_before(bench):
    node = await bench("t4:2", healing=eager(attempts=1), probe_interval="1s")
    first = (await node.finds("Proven", "Proven")).gpus[0]
    node.machine.fault("compute-broken")
    node.machine.fault("compute-broken", 1)
    await node.finds("Quarantined", "Quarantined")
    node.machine.fault("compute-broken", clear=True)
    node.amend(rollout=NodeRollout(awaits="why", rollback=Rollback("id", (first.address,))))
    status = await node.finds("Proven", "Quarantined")
    assert (status.gpus[0].repairs, node.condition("Settled").reason) == (None, "RolledBack")


@pytest.mark.parametrize(
    ("fault", "dead"),
    [("xid:79", True), ("xid:48", True), ("off-bus", True), ("remap-failed", False)],
)
async def test_the_pods_of_a_failed_gpu_are_named_with_no_remedy_enabled(bench, fault, dead):
    node = await with_tenants(bench, "a100:2", "a", "b", healing=OFF, probe_interval="1s")
    holders = node.status.gpus[1].holders
    node.machine.fault(fault, 1)
    [pod] = (await node.until(lambda: node.status.stranded)).stranded
    assert ((pod.pod,), pod.dead, pod.resource) == (holders, dead, GPU)
    assert "nvidia GPU 1" in pod.cause
    assert node.status.offering.failing == {}


async def test_one_fall_off_the_bus_is_one_error_and_names_the_reboot(bench):
    node = await bench("t4", healing=eager())
    await node.finds("Proven")
    node.machine.fault("xid:79")
    await node.until(lambda: node.events("GPUFault"))
    await node.more_passes()
    assert len(node.events("GPUError")) == 1
    assert "healing.reboot" in node.status.gpus[0].repairs.outlook


async def test_a_drain_does_not_hide_that_a_gpu_needs_replacing(bench):
    node = await bench("a100", faults=["remap-failed"], healing=eager())
    await node.finds("RowRemapFailed")
    node.amend(orders=MaintenanceRequest(drain=("nvidia/0",)))
    await node.until(lambda: node.status.gpus[0].repairs.drained)
    await node.more_passes()
    assert node.verdicts() == ["RowRemapFailed"]


async def test_a_paused_node_promises_no_repair(bench):
    node = await bench("t4", healing=eager(), paused=True)
    await node.finds("Proven")
    node.machine.fault("xid:119")
    await node.waits("Paused")
    assert "the node is paused" in node.status.gpus[0].repairs.outlook


async def test_a_busy_gpu_is_reset_ahead_of_a_change_that_waits_for_another_pod(bench):
    node = await with_tenants(bench, "t4:2", "a", "b", healing=eager())
    changing, broken = node.status.gpus
    node.amend(purpose=DesiredConfig(rules=(Rule(Selector(index=(0,)), PASSTHROUGH),)))
    await node.waits("Emptying")
    node.machine.fault("xid:119", 1)
    await node.until(lambda: node.status.ask and node.status.ask.pods == broken.holders)
    assert node.status.ask.repair
    node.kubelet.release(broken.holders[0])
    await node.until(lambda: node.events("GPURepaired"))
    await node.waits("Emptying")
    ask = node.status.ask
    assert (ask.pods, ask.begun, ask.repair) == (changing.holders, False, False)


def test_a_repair_that_worked_delays_none_at_the_next_boot():
    worked = {"RestartDriver": 9}
    state = RemediationState(
        "first", gpus={"gpu": GpuRemediation(attempts=worked, worked=worked, tried_at=1000)}
    )
    record, rules = after_boot(state, "second").gpus["gpu"], Healing(canary=False)
    missing = fault("nodes", "DeviceNodeMissing", "")
    assert (
        attempts.after_verdict(record, missing, ("RestartDriver",), rules, 1001).pending_action
        == "RestartDriver"
    )
