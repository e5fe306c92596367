"""Nothing is taken from under a workload: the agent's side."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER, PASSTHROUGH
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.host import SimulatedHost

GPU = "nvidia.com/gpu"
TO_VMS = DesiredConfig(PASSTHROUGH)
EXPORTER = OperandUse("dcgm-exporter", "DriverClient", ("nvidia",))
DRIVER = OperandUse("nvidia-driver", "Driver", ("nvidia",), (CONTAINER,))


async def test_gpus_on_offer_stay_so_until_the_change_is_granted(bench):
    node = await bench("t4:2")
    await node.settled()
    node.granting = False
    node.amend(purpose=TO_VMS)
    await node.waits("Queued")
    await node.stop()
    node.start()
    await node.waits("Queued")
    await node.kubelet.until(lambda: node.offered() == {GPU: 2})
    assert (node.machine.journal, len(node.disruptions)) == ([], 1)
    node.granting = True
    assert (await node.settled()).mode == PASSTHROUGH


async def test_gpus_that_were_never_offered_need_no_grant(bench):
    node = await bench("t4:2", purpose=TO_VMS)
    assert ((await node.settled()).summary, node.disruptions) == ("2/2", [])
    assert GPU not in {listing.resource for listing in node.kubelet.history}


async def test_a_pod_is_named_and_awaited_and_an_expired_grant_offers_the_gpus_again(bench):
    node = await bench("t4:2")
    await node.settled()
    await node.kubelet.admit("team/idle", {GPU: 1})
    node.amend(purpose=TO_VMS)
    assert "pod team/idle" in await node.waits("Emptying")
    assert (node.status.ask.pods, node.offered()) == (("team/idle",), {GPU: 0})

    node.granting = False
    await node.waits("Queued")
    assert (node.offered(), node.machine.journal) == ({GPU: 2}, [])
    node.granting = True
    node.kubelet.release("team/idle")
    assert (await node.settled()).state == "success"


async def test_a_process_is_named_with_its_pod_and_no_unbind_is_written(bench):
    node = await bench("t4", operands=(EXPORTER,))
    await node.settled()
    uid = "0c1d2e3f-1111-2222-3333-444455556666"
    node.machine.override(f"/var/log/pods/monitoring_scraper_{uid}", Folder())
    pid = node.machine.start_process("scraper", 0, cgroup=f"/kubepods/besteffort/pod{uid}/c")
    node.amend(purpose=TO_VMS)
    message = await node.waits("HeldByProcess")
    assert f"process {pid} (scraper) in pod monitoring/scraper to close nvidia GPU 0" in message
    assert (node.machine.journal, node.status.operands) == ([], ())

    node.granting = False  # the exporter was paused for the change, and now need not be
    await node.waits("Queued")
    assert node.status.operands == (EXPORTER.name,)
    node.granting = True
    node.machine.end_process(pid)
    status = await node.settled()
    assert (status.state, status.operands) == ("success", (EXPORTER.name,))


async def test_a_paused_node_serves_and_changes_nothing(bench):
    node = await bench("t4")
    await node.settled()
    node.amend(purpose=TO_VMS, paused=True)
    assert "gpusteward.io/paused" in await node.waits("Paused")
    node.machine.fault("off-bus", 0)
    await node.kubelet.until(lambda: node.offered() == {GPU: 0})
    node.machine.fault("off-bus", 0, clear=True)
    await node.kubelet.until(lambda: node.offered() == {GPU: 1})
    assert (node.machine.journal, node.disruptions) == ([], [])
    node.amend(paused=False)
    assert (await node.settled()).gpus[0].driver == "vfio-pci"


async def test_a_disabled_driver_leaves_only_once_its_gpus_are_empty(bench):
    node = await bench("t4,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    host = SimulatedHost(node.machine)
    assert "IS_HOST_DRIVER=false" in host.text("/run/nvidia/validations/driver-ready")
    await node.kubelet.admit("job", {GPU: 1})
    node.amend(operands=(replace(DRIVER, retired=True),))
    await node.waits("Emptying")
    assert node.status.operands == (DRIVER.name,)
    node.kubelet.release("job")
    await node.until(lambda: node.status.operands == () and not node.status.ask)
    assert host.names("/run/gpusteward/driver-ready") == []


async def test_a_driver_pod_that_restarts_evicts_nobody(bench):
    node = await bench("t4,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    await node.kubelet.admit("job", {GPU: 1})
    node.machine.stop_driver()
    assert "nvidia-driver to load its driver" in await node.waits("AwaitingOperands")
    node.machine.start_driver("compute")
    await node.settled("1/1")
    assert (node.disruptions, node.machine.journal) == ([], [])


async def test_a_driver_containers_late_files_do_not_unsettle_the_node(bench):
    node = await bench("t4,driver=container", operands=(DRIVER,))
    await node.settled("1/1")
    node.machine.put_file("/run/nvidia/validations/.driver-ctr-ready", b"")
    node.machine.put_file("/run/nvidia/driver/run/nvidia-fabricmanager/socket", b"")
    node.states.clear()
    await node.more_passes(10)
    assert node.states == {"success"}


async def test_a_host_driver_needs_no_driver_operand(bench):
    node = await bench("t4", operands=(EXPORTER, DRIVER))
    assert ((await node.settled()).operands, node.machine.journal) == ((EXPORTER.name,), [])
