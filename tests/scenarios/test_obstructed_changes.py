"""Changes that meet a broken GPU, a slow driver, or somebody else's setup."""

import asyncio

import pytest
from msgspec.structs import replace

from gpusteward.agent import executor
from gpusteward.agent.plan.inputs import PlanInput
from gpusteward.agent.plan.planner import plan_change
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node import GPUStatus, PciStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU, Rule, Selector
from gpusteward.host.pci import DEVICES

GPU, T4 = "nvidia.com/gpu", "nvidia.com/TU104GL_TESLA_T4"
TO_VMS = DesiredConfig(PASSTHROUGH)
DRIVER = OperandUse("nvidia-driver", "Driver", ("nvidia",), (CONTAINER,))
MANAGER = OperandUse("nvidia-vgpu-manager", "Driver", ("nvidia",), (VGPU,))


async def test_an_awaited_pod_may_start_its_containers(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("protected", {GPU: 1})
    node.amend(purpose=TO_VMS)
    await node.waits("Emptying")
    await node.kubelet.pre_start("protected")
    assert node.offered() == {GPU: 0}


@pytest.mark.parametrize("killed", [False, True])
async def test_a_disabled_driver_gives_its_place_back(bench, killed):
    node = await bench("t4,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    node.kills_drivers = killed
    node.amend(operands=(replace(DRIVER, retired=True),))
    await node.until(lambda: node.status.operands == () and not node.status.ask)
    assert len(node.disruptions) == 1


@pytest.mark.parametrize("checkpoint", ["kept", "lost"])
async def test_vgpus_stay_under_a_vm_while_nvml_cannot_name_them(bench, checkpoint):
    node = await bench("l40s,driver=vgpu", purpose=DesiredConfig(VGPU))
    await node.settled("1/1")
    await node.kubelet.admit("vm", dict.fromkeys(node.offered(), 1))
    writes = node.machine.journal
    await node.stop()
    node.machine.fault("version-mismatch")
    if checkpoint == "lost":
        node.lose_every_record()
    else:
        node.start()
        assert ((await node.settled("0/1")).steps, node.disruptions) == ((), [])
        await node.stop()
    node.amend(purpose=TO_VMS)
    node.start()
    assert "pod default/vm" in await node.waits("Emptying")
    assert node.machine.journal == writes


async def test_a_driver_pod_stays_under_a_process_on_a_gpu_that_offers_nothing(bench):
    node = await bench("a100,driver=container,mig=on", operands=(DRIVER,))
    await node.settled()
    node.machine.start_process("trainer", 0)
    node.amend(purpose=TO_VMS)
    assert "trainer" in await node.waits("HeldByProcess")
    assert node.status.operands == (DRIVER.name,)


async def test_a_driver_pod_stays_under_a_pod_on_a_lost_gpu(bench):
    node = await bench("a10,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    await node.kubelet.admit("job", {GPU: 1})
    node.machine.fault("off-bus", 0)
    await node.settled("0/1")
    node.amend(purpose=TO_VMS)
    assert "pod default/job" in await node.waits("Emptying")
    assert node.status.operands == (DRIVER.name,)


async def test_installing_leaves_somebody_elses_override(bench):
    async def prepare(node):
        node.machine.write(f"{DEVICES}/{node.machine.gpus[0].address}/driver_override", b"vfio-pci")

    node = await bench("t4", prepare=prepare)
    await node.settled("1/1")
    assert len(node.machine.journal) == 1


async def test_an_excluded_vf_is_not_removed_with_its_parent(bench):
    node = await bench("flex-170,vfs=2")
    parent, vf, _ = (await node.settled()).gpus
    outright = Rule(Selector(address=(parent.address,)), PASSTHROUGH)
    await node.switch(rules=(Rule(Selector(address=(vf.address,)), exclude=True), outright))
    assert (node.condition("Settled").reason, node.machine.journal) == ("ExcludedGPU", [])
    await node.switch(rules=(outright,))
    assert node.offered() == {"gpu.intel.com/pf": 1}


async def test_an_excluded_gpu_keeps_its_driver(bench):
    node = await bench("a10:2,driver=container", operands=(DRIVER,))
    await node.settled("2/2")
    status = await node.switch(PASSTHROUGH, rules=(Rule(Selector(index=(1,)), exclude=True),))
    assert (node.bindings(), status.operands) == (["vfio-pci", "nvidia"], (DRIVER.name,))


@pytest.mark.parametrize("purpose", [DesiredConfig(rules=(Rule(exclude=True),)), TO_VMS])
async def test_somebody_elses_driver_container_is_not_cleared_away(bench, purpose):
    async def prepare(node):
        node.machine.start_driver("compute")

    node = await bench("a10,driver=container", operands=(MANAGER,), prepare=prepare)
    await node.settled("1/1")
    node.amend(purpose=purpose)
    assert (await node.settled()).drivers[0].ready


@pytest.mark.parametrize("driver", ["", "nvidia"])
def test_a_gpu_that_may_be_the_excluded_one_stays_off_vfio_until_it_has_a_uuid(driver):
    gpu = GPUStatus("0000:3b:00.0", "nvidia", 0, driver=driver, pci=PciStatus(iommu_group=1))
    purpose = DesiredConfig(PASSTHROUGH, rules=(Rule(Selector(uuid=("GPU-mine",)), exclude=True),))

    def actions(gpu):
        node = PlanInput([gpu], operands=[DRIVER], deployed=[DRIVER.name])
        return [step.action for step in plan_change(node, purpose).steps]

    assert actions(gpu) == ["StartDriver"]
    assert actions(replace(gpu, uuid="GPU-other")) == ["StopDriver", "Bind"]


@pytest.mark.real_time
async def test_a_pause_ends_a_change_after_the_step_that_has_begun(bench, monkeypatch):
    node = await bench("t4:2")
    await node.settled("2/2")
    perform, started, go = executor.perform, asyncio.Event(), asyncio.Event()

    async def slow(*args):
        started.set()
        await go.wait()
        await perform(*args)

    monkeypatch.setattr(executor, "perform", slow)
    node.amend(purpose=TO_VMS)
    await started.wait()
    node.amend(paused=True)
    await node.more_passes()
    assert node.status.ask
    go.set()
    await node.waits("Paused")
    assert (node.bindings(), node.status.ask) == (["vfio-pci", "nvidia"], None)


async def test_a_change_that_breaks_all_of_its_gpus_keeps_its_place(bench):
    node = await bench(
        "arrow-lake+a10:2", purpose=DesiredConfig(vendor_modes={"nvidia": PASSTHROUGH})
    )
    await node.settled("3/3")
    node.machine.fault("compute-broken", 1)
    node.machine.fault("compute-broken", 2)
    await node.switch(vendor_modes={"nvidia": CONTAINER})
    await node.more_passes()
    assert (node.status.summary, node.status.ask.begun) == ("1/3", True)
    assert "keeps its place" in node.status.warnings[0]
    node.machine.fault("compute-broken", 1, clear=True)
    await node.until(lambda: not node.status.ask)


async def test_an_unrelated_wait_keeps_no_place(bench):
    node = await bench("t4:2")
    await node.settled("2/2")
    await node.kubelet.admit("long-job", {GPU: 1})
    node.amend(resource_names=(ResourceName("*T4", "nvidia.com/t4"),))
    await node.waits("Held")
    [free] = [gpu for gpu in node.status.gpus if not gpu.holders]
    node.amend(purpose=DesiredConfig(rules=(Rule(Selector(index=(free.index,)), PASSTHROUGH),)))
    await node.until(lambda: node.offered().get(T4) == 1 and not node.status.ask)


async def test_a_change_that_has_begun_is_finished_if_its_profile_is_deleted(bench):
    node = await bench("a10,driver=container", operands=(DRIVER, MANAGER))
    await node.settled("1/1")
    start, node.machine.start_driver = node.machine.start_driver, lambda _: None
    node.amend(purpose=DesiredConfig(profile="p", rules=(Rule(mode=VGPU),)))
    await node.until(lambda: node.status.operands == (MANAGER.name,))
    node.amend(purpose=DesiredConfig(), refusal="no such profile")
    await node.more_passes()
    start("vgpu")
    wanted = "failed", {"nvidia.com/NVIDIA_A10-12Q": 2}
    await node.until(lambda: (node.status.state, node.offered()) == wanted)


async def test_a_driver_that_cannot_run_is_refused_before_the_old_one_stops(bench):
    broken = replace(MANAGER, fault="a bad image")
    node = await bench("a10,driver=container", operands=(DRIVER, broken))
    await node.settled("1/1")
    await node.switch(VGPU)
    assert "nvidia-vgpu-manager cannot run: a bad image" in node.condition("Settled").message
    assert (node.offered(), node.disruptions, node.machine.journal) == ({GPU: 1}, [], [])


async def test_a_second_driver_operand_runs_beside_the_first(bench):
    node = await bench("a10,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    node.amend(operands=(replace(DRIVER, name="gdrcopy"), DRIVER))
    assert (await node.settled("1/1")).operands == ("gdrcopy", DRIVER.name)
    assert (node.disruptions, node.machine.journal) == ([], [])


async def test_vfs_that_go_back_to_no_driver_are_left_alone_again(bench):
    node = await bench("mi300x,driver=gim,vfs=1", purpose=DesiredConfig(VGPU))
    await node.settled("1/1")
    status = await node.switch(None)
    assert (status.state, status.mode, status.ask, node.offered()) == ("success", None, None, {})


async def test_an_operand_of_passthrough_is_let_through_the_gate(bench):
    custom = OperandUse("mine", "DriverClient", ("nvidia",), (PASSTHROUGH,))
    node = await bench("a10,driver=container", operands=(custom, DRIVER), purpose=TO_VMS)
    assert (await node.settled()).operands == (custom.name,)
    assert node.machine.list_dir("/run/gpusteward/driver-ready") == ["nvidia"]


async def test_a_vgpu_maker_is_kept_from_excluded_gpus_and_paused_nodes(bench):
    vgpu_operand = OperandUse(
        "vgpu-device-manager", "DriverClient", (), (VGPU,), creates_vgpus=True
    )
    node = await bench("t4:2,driver=vgpu", purpose=DesiredConfig(VGPU))
    await node.settled("2/2")
    node.amend(operands=(vgpu_operand,), paused=True)
    await node.waits("Paused")
    assert node.status.operands == ()
    node.ask(
        operands=(vgpu_operand,),
        purpose=DesiredConfig(VGPU, rules=(Rule(Selector(index=(1,)), exclude=True),)),
    )
    assert "would divide it too" in await node.waits("ExcludedGPU")


async def test_a_process_is_told_only_the_gpu_that_it_holds(bench):
    node = await bench("t4+mi210")
    await node.settled("2/2")
    node.machine.start_process("trainer", 1)
    node.amend(purpose=TO_VMS)
    assert "(trainer) on the host to close amd GPU 0" in await node.waits("HeldByProcess")
