"""The agent's side of a driver's life: recreated pods, adoption, and new versions."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig, VgpuRequest
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.profile import PASSTHROUGH, VGPU, Rule, Selector
from gpusteward.api.vendor_settings import RdmaSettings
from tests.healing import DRIVER, FIVE_WAYS, GPU, eager

OLD = Build(DRIVER.name, "old", "570.10.01", "d-old")
NEW = Build(DRIVER.name, "new", "580.20.02", "d-new")
BAD = Build(DRIVER.name, "bad", "580.20.99", "d-bad")


async def running(bench, hardware="t4", **spec):
    spec = {"operands": (DRIVER,), "builds": (OLD,), "healing": eager()} | spec
    node = await bench(f"{hardware},driver=container", **spec)
    await node.until(lambda: node.status.state == "success")
    return node


def roll_out(node, build):
    node.next_build = build
    node.amend(builds=(replace(node.request.spec.builds[0], successor=build.version),))


def unloads(node):
    return [write.data for write in node.machine.journal if "rmmod" in write.path + write.data]


async def reaches(node, build):
    def done():
        versions = {gpu.driver_version for gpu in node.status.gpus if gpu.driver == "nvidia"}
        return (node.status.state, versions, node.status.ask) == ("success", {build.version}, None)

    return await node.until(done)


async def test_a_recreated_pod_voids_the_verdict_although_the_modules_stay(bench):
    node = await running(bench)
    await node.kubelet.admit("job", {GPU: 1})
    node.machine.start_process("train", 0)
    before = node.status.gpus[0].verdict.fingerprint
    node.machine.stop_driver(killed=True)
    await node.finds("DriverNotReady")
    assert (node.condition("GPUReady").holds, node.offered()) == (False, {GPU: 0})
    node.start_driver()
    assert (await node.finds("Busy")).gpus[0].verdict.fingerprint != before
    assert (node.disruptions, node.machine.journal) == ([], [])


async def test_the_free_replicas_of_a_held_gpu_wait_for_a_kernel_on_the_new_driver(bench):
    node = await running(bench, purpose=FIVE_WAYS)
    await node.kubelet.admit("job", {GPU: 1})
    node.machine.start_process("train", 0)
    node.machine.stop_driver(killed=True)
    await node.finds("DriverNotReady")
    node.machine.fault("compute-broken")
    node.granting = False
    node.start_driver()
    await node.finds("WrongResult")
    assert node.offered() == {GPU: 0}


async def test_a_pod_that_is_recreated_between_two_looks_voids_it_too(bench):
    node = await running(bench)
    await node.stop()
    node.machine.stop_driver(killed=True)
    node.start_driver()
    node.start()
    await node.finds("Proven")
    assert node.machine.launches[0] == 2


async def test_modules_of_the_wanted_build_are_adopted_with_no_unload(bench):
    async def left_by_an_earlier_pod(node):
        node.start_driver()
        node.machine.start_process("train", 0)
        node.machine.stop_driver(killed=True)

    node = await running(bench, prepare=left_by_an_earlier_pod)
    assert (unloads(node), node.disruptions) == ([], [])


async def test_a_new_version_waits_for_its_place_and_for_an_idle_pod(bench):
    node = await running(bench)
    await node.kubelet.admit("notebook", {GPU: 1})
    node.granting = False
    roll_out(node, NEW)
    assert NEW.version in await node.waits("Queued")
    assert (node.offered(), node.condition("GPUReady").holds) == ({GPU: 1}, True)
    node.granting = True
    assert "pod default/notebook" in await node.waits("Emptying")
    assert (node.machine.journal, node.driver_starts) == ([], 1)
    node.kubelet.release("notebook")
    await reaches(node, NEW)
    assert [write.split()[-1] for write in unloads(node)][-1] == "nvidia"
    assert node.driver_starts == 2


async def test_a_node_that_waits_for_the_canary_serves_and_says_so(bench):
    node = await running(bench)
    node.amend(builds=(replace(OLD, awaits="canary node a to prove 580.20.02"),))
    assert await node.waits("AwaitingRollout") == "waiting for canary node a to prove 580.20.02"
    assert (node.offered(), node.disruptions) == ({GPU: 1}, [])


async def test_a_bad_version_keeps_its_place_and_reverting_recovers_the_node(bench):
    node = await running(bench, healing=eager(attempts=1), probe_interval="1s")
    roll_out(node, BAD)
    await node.finds("Quarantined")
    await node.more_passes()
    assert node.request.spec.grant.stage == "Cleared"
    roll_out(node, OLD)
    await reaches(node, OLD)
    assert node.offered() == {GPU: 1}


async def test_another_version_than_the_wanted_one_is_never_offered(bench):
    node = await running(bench)
    node.amend(builds=(replace(OLD, version="580"),))
    status = await node.finds("WrongDriverVersion")
    assert (status.state, node.offered()) == ("failed", {GPU: 0})
    assert "570.10.01 is loaded, and 580 is wanted" in node.condition("GPUReady").message


async def test_a_vm_on_a_passthrough_gpu_runs_on_through_an_upgrade(bench):
    purpose = DesiredConfig(rules=(Rule(Selector(index=(1,)), PASSTHROUGH),))
    node = await running(bench, "t4:2", purpose=purpose)
    await node.kubelet.admit("vm", {node.status.gpus[1].devices[0].resource: 1})
    node.machine.start_process("qemu-kvm", 1)
    roll_out(node, NEW)
    assert (await reaches(node, NEW)).gpus[1].holders == ("default/vm",)


async def test_a_vgpu_manager_is_upgraded_and_its_vgpus_return(bench):
    manager = OperandUse("nvidia-vgpu-manager", "Driver", ("nvidia",), (VGPU,))
    old, new = (replace(build, operand=manager.name) for build in (OLD, NEW))
    purpose = DesiredConfig(VGPU, vgpu=VgpuRequest("A10-12Q"))
    node = await running(bench, "a10", operands=(manager,), builds=(old,), purpose=purpose)
    roll_out(node, new)
    assert (await reaches(node, new)).gpus[0].vgpus == {"A10-12Q": 2}


async def test_a_stalled_pod_is_named_and_gets_a_full_restart_if_recreating_it_was_futile(bench):
    node = await running(bench, healing=eager(stall_after="0s"))
    node.machine.stop_driver(killed=True)
    node.amend(builds=(replace(OLD, stalled="its image cannot be pulled", recreations=2),))
    assert "cannot be pulled" in await node.waits("DriverStalled")
    await node.more_passes()
    stalled = replace(OLD, stalled="its container keeps crashing", crashing=True)
    node.amend(builds=(stalled,))
    await node.until(lambda: "keeps crashing" in node.condition("GPUReady").message)
    await node.more_passes()
    assert (node.status.state, node.disruptions, unloads(node)) == ("failed", [], [])
    node.next_build = OLD
    node.amend(builds=(replace(stalled, recreations=1),))
    await reaches(node, OLD)
    assert unloads(node)


async def test_with_rdma_the_driver_waits_by_name_and_peer_memory_is_loaded(bench):
    node = await bench(
        "a100,driver=container,rdma=container",
        faults=["network-driver-late"],
        operands=(DRIVER,),
        healing=eager(),
        rdma=RdmaSettings(enabled=True, method="peermem"),
    )
    await node.finds("PeerMemoryMissing")
    node.machine.fault("network-driver-late", clear=True)
    await node.finds("Proven")
