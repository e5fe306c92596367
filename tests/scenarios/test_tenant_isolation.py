"""What a tenant leaves on a GPU does not reach the next, and a probe leaves tenants room."""

import asyncio

import pytest

from gpusteward.agent.devices import isolation
from gpusteward.agent.model import NodeState
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import Rule, Selector
from gpusteward.vendors.amd import isolation as amd_isolation
from gpusteward_lab.hardware.host import SimulatedHost
from tests.healing import FIVE_WAYS, GPU

AMD = "amd.com/gpu"


def attribute(node, name, index=0):
    return f"/sys/bus/pci/devices/{node.machine.gpus[index].address}/{name}"


def modes(node, index=0):
    return SimulatedHost(node.machine).text(attribute(node, "enforce_isolation", index))


def cleanings(node):
    return {
        partition: count for (_, partition), count in node.machine.boot.cleaner_shader_runs.items()
    }


async def hand_over(node, partition=0):
    state = NodeState(gpus=node.agent.exporter.snapshot.gpus)
    ids = [state.gpus[0].devices[partition].id]
    await isolation.clear_for_tenant(SimulatedHost(node.machine), state, node.request.spec, ids)


async def test_a_partition_is_cleared_for_its_next_tenant_and_no_setting_changes(bench):
    node = await bench("mi300x,partition=qpx")
    await node.settled()
    neighbour = node.agent.exporter.snapshot.gpus[0].devices[0].edits.nodes[-1].path
    node.machine.start_process("tenant", neighbour, memory=1 << 30)
    await hand_over(node, 2)
    assert (cleanings(node), modes(node), node.machine.journal) == ({2: 1}, "0 0 0 0", [])


@pytest.mark.parametrize("obstacle", ["still computes", "Permission denied"])
async def test_a_gpu_that_cannot_be_cleared_is_isolated_until_it_can(bench, monkeypatch, obstacle):
    monkeypatch.setattr(amd_isolation, "CLEAR_TIMEOUT", 0.2 if "computes" in obstacle else 20)
    node = await bench("mi210")
    await node.settled()
    pid = node.machine.start_process("daemon", 0, memory=int("computes" in obstacle))
    if "denied" in obstacle:
        node.machine.override(attribute(node, "run_cleaner_shader"), "")
    await hand_over(node)
    assert (cleanings(node), modes(node)) == ({}, "1")
    status = await node.restart()
    assert (modes(node), [obstacle in warning for warning in status.warnings]) == ("1", [True])

    monkeypatch.setattr(amd_isolation, "CLEAR_TIMEOUT", 20)
    node.machine.end_process(pid)
    node.machine.restore(attribute(node, "run_cleaner_shader"))
    await hand_over(node)
    assert (cleanings(node), modes(node)) == ({0: 1}, "0")
    await node.until(lambda: not node.status.warnings)


async def test_only_a_time_sliced_gpu_is_isolated_and_before_it_is_offered(bench):
    purpose = DesiredConfig(rules=(Rule(Selector(index=(0,)), replicas=2),))
    node = await bench("mi300x:2,partition=dpx", purpose=purpose)
    await node.kubelet.until(lambda: node.offered() == {AMD: 6})
    assert (modes(node, 0), modes(node, 1)) == ("1 1", "0 0")
    await node.restart()
    await hand_over(node)
    assert (len(node.machine.journal), cleanings(node)) == (1, {})


@pytest.mark.parametrize("paused", [False, True])
async def test_isolation_is_set_again_after_a_reboot(bench, paused):
    node = await bench("mi210", purpose=FIVE_WAYS)
    await node.settled()
    node.amend(paused=paused)
    await node.settled()
    await node.reboot()
    assert modes(node) == "0"
    await node.settled("1/1")
    assert modes(node) == "1"


@pytest.mark.parametrize("isolated", [False, True])
async def test_an_edit_of_the_isolation_waits_for_the_pause_to_end(bench, isolated):
    node = await bench("mi210", purpose=FIVE_WAYS, isolate_tenants=isolated)
    await node.settled()
    before = modes(node)
    node.amend(paused=True, isolate_tenants=not isolated)
    assert "validation.isolateTenants" in await node.waits("Paused")
    assert modes(node) == before
    node.amend(paused=False)
    await node.until(lambda: modes(node) != before)


@pytest.mark.parametrize("host_mode", "012")
@pytest.mark.parametrize("change", [{"purpose": DesiredConfig()}, {"isolate_tenants": False}])
async def test_the_hosts_own_mode_comes_back_when_isolation_ends(bench, host_mode, change):
    async def prepare(node):
        SimulatedHost(node.machine).write(attribute(node, "enforce_isolation"), host_mode)

    node = await bench("mi210", prepare=prepare, purpose=FIVE_WAYS)
    await node.settled()
    assert modes(node) == "1"
    await node.restart()
    node.amend(**change)
    await node.settled()
    await node.more_passes()
    assert modes(node) == host_mode


def test_a_partition_that_is_gone_gets_its_mode_back_when_it_returns():
    assert amd_isolation.plan_modes([1], {0: 0, 1: 0}, ()) == ([0], {1: 0})
    assert amd_isolation.plan_modes([0, 1], {1: 0}, ()) == ([0, 0], {})


@pytest.mark.parametrize("setting", ["paused", "observe_only"])
async def test_a_read_only_node_gets_back_only_its_isolation_and_only_if_paused(bench, setting):
    node = await bench("mi210+t4", purpose=FIVE_WAYS, healing=Healing())
    await node.settled()
    node.amend(**{setting: True})
    await node.more_passes()
    host = SimulatedHost(node.machine)
    host.write(attribute(node, "enforce_isolation"), "0")
    link = f"/dev/char/{node.machine.boot.majors.nvidia}:0"
    host.make_link(link, "/nowhere")
    await node.more_passes()
    assert (modes(node), host.read_link(link)) == ("1" if setting == "paused" else "0", "/nowhere")
    assert any("/dev/char" in warning for warning in node.status.warnings) == (setting == "paused")


async def test_with_isolation_off_nothing_is_cleared(bench):
    node = await bench("mi210", isolate_tenants=False)
    await node.settled()
    await hand_over(node)
    assert cleanings(node) == {}


async def test_a_gpu_without_a_cleaner_shader_is_not_slowed_in_vain(bench):
    node = await bench("mi355x", purpose=FIVE_WAYS)
    status = await node.settled()
    await hand_over(node)
    assert (modes(node), status.warnings) == ("0", ())


@pytest.mark.parametrize("lacking", ["kernel", "firmware"])
async def test_an_old_driver_or_firmware_is_warned_of(bench, lacking):
    async def prepare(node):
        if lacking == "kernel":
            node.machine.override(attribute(node, "run_cleaner_shader"), None)
        else:
            path = "/sys/class/kfd/kfd/topology/nodes/1/properties"
            text = SimulatedHost(node.machine).text(path)
            node.machine.override(path, text.replace("fw_version 92", "fw_version 87"))

    node = await bench("mi210", prepare=prepare, purpose=FIVE_WAYS)
    [warning] = (await node.settled()).warnings
    assert ("no cleaner shader for 1 of" in warning, modes(node)) == (True, "0")


async def test_a_time_sliced_gpu_that_is_nearly_full_stays_on_offer_without_a_kernel(bench):
    node = await bench("t4", purpose=FIVE_WAYS, probe_interval="1s")
    await node.finds("Proven")
    await node.kubelet.admit("one", {GPU: 1})
    pid = node.machine.start_process("tenant", 0, memory=13 << 30)
    status = await node.finds("Busy")
    assert (status.gpus[0].verdict.deferred, node.offered()) == (("compute",), {GPU: 5})
    node.machine.end_process(pid)
    await node.finds("Proven")


async def test_a_gpu_is_cleared_before_each_new_pod_and_not_for_a_restart(bench):
    node = await bench("mi210")
    await node.settled()
    for count, pod in enumerate(("first", "second"), 1):
        await node.kubelet.admit(pod, {AMD: 1})
        for _ in range(2):
            await node.kubelet.pre_start(pod)
            assert cleanings(node) == {0: count}
        node.kubelet.release(pod)


async def test_a_gpu_is_cleared_before_each_new_claim(dra_bench):
    node = await dra_bench("mi210")
    [name] = node.api.devices()
    for count, pod in enumerate(("first", "second"), 1):
        await node.prepare(pod, name)
        assert cleanings(node) == {0: count}
        await node.end(pod)


async def test_a_claims_gpu_is_cleared_if_the_agent_dies_once_it_has_recorded_the_claim(dra_bench):
    async def hang(*_):
        await asyncio.Event().wait()

    node = await dra_bench("mi210")
    [name] = node.api.devices()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolation, "clear_for_tenant", hang)
        call = asyncio.create_task(node.prepare("pod", name))
        await node.until(node.records)
        await node.stop()
        call.cancel()
        await asyncio.wait([call])
    node.start()
    await node.settled()
    await node.until(lambda: node.agent.dra.plugin.registered)
    await node.prepare("pod")
    assert cleanings(node) == {0: 1}


@pytest.mark.parametrize(("hardware", "gib"), [("mi210", 60), ("arc-b60", 20)])
async def test_with_no_runtime_a_check_leaves_tenants_their_memory_too(bench, hardware, gib):
    node = await bench(hardware, purpose=FIVE_WAYS, probe_interval="1s")
    await node.settled()
    pid = node.machine.start_process("tenant", 0, memory=gib << 30)
    node.amend(checks=(Check("absent", ("burn-in",)),))
    await node.until(lambda: (v := node.status.gpus[0].verdict) and "check absent" in v.message)
    assert node.status.gpus[0].verdict.deferred == ("compute",)
    node.machine.end_process(pid)
    await node.finds("CheckNotRun")
