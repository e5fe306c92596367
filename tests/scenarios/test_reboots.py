"""A node is rebooted only if the policy allows it, through the budget, and never for ever."""

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import Rule
from tests.healing import GPU, eager

HALVES = DesiredConfig(rules=(Rule(mig=Mig(devices={"3g.40gb": 2})),))


async def start(bench, hardware="t4", faults=(), **spec):
    """The machine takes requests to reboot, and the test says when it goes down."""
    requests = []

    async def prepare(node):
        node.machine.on_reboot_request = lambda: requests.append(node.status.boot_id)

    return await bench(hardware, faults, prepare, **spec), requests


async def test_a_lost_gpu_reboots_its_node_once_and_only_with_a_place(bench):
    node, requests = await start(bench, healing=eager(reboot=True))
    await node.finds("Proven")
    node.granting = False
    node.machine.fault("xid:79")
    assert "reboot the node for nvidia GPU 0" in await node.waits("Queued")
    assert (node.status.ask.repair, requests) == (True, [])
    node.granting = True
    await node.waits("Rebooting")
    await node.stop()
    node.start()
    await node.waits("Rebooting")
    assert len(requests) == 1

    await node.reboot()
    await node.until(lambda: node.offered() == {GPU: 1} and not node.status.ask)
    assert (len(requests), len(node.events("GPURepaired"))) == (1, 1)


async def test_a_reboot_waits_for_the_pods_of_every_gpu(bench):
    node, requests = await start(bench, "t4:2", healing=eager(reboot=True))
    await node.settled()
    node.machine.fault("xid:79", 0)
    node.granting = False
    await node.waits("Queued")
    await node.kubelet.admit("job", {GPU: 1})
    node.granting = True
    assert "pod default/job" in await node.waits("Emptying")
    assert requests == []


async def test_by_default_nothing_is_rebooted(bench):
    node, requests = await start(bench, healing=eager())
    await node.finds("Proven")
    node.machine.fault("xid:79")
    await node.finds("OffBus")
    await node.more_passes(10)
    assert (requests, node.disruptions) == ([], [])


async def test_a_request_that_fails_is_made_again(bench):
    node, requests = await start(bench, faults=["reboot-fails"], healing=eager(reboot=True))
    await node.finds("Proven")
    node.machine.fault("xid:79")
    await node.until(lambda: requests)
    await node.waits("Rebooting")
    assert (len(node.events("GPURepairFailed")), len(requests)) == (1, 1)


async def test_a_host_that_does_not_go_down_is_asked_again_but_not_for_ever(bench):
    node, requests = await start(bench, healing=eager(reboot=True, stall_after="0s"))
    await node.finds("Proven")
    node.machine.fault("xid:79")
    assert "not gone down" in (await node.finds("Quarantined")).gpus[0].repairs.outlook
    assert len(requests) == 2


async def test_reboots_that_do_not_help_end_in_a_call_for_a_person(bench):
    node, requests = await start(bench, faults=["off-bus"], healing=eager(reboot=True))
    for count in (1, 2):
        await node.until(lambda count=count: len(requests) == count)
        await node.reboot()
    await node.finds("Quarantined")
    await node.until(lambda: not node.status.ask)
    assert len(set(requests)) == len(requests) == 2


async def test_a_layout_that_needs_a_reboot_gets_one_and_resumes(bench):
    node, requests = await start(
        bench, "a100", ["mig-reset-ignored"], purpose=HALVES, healing=eager(reboot=True)
    )
    await node.waits("Rebooting")
    await node.reboot()
    await node.until(lambda: node.status.state == "success" and not node.status.ask)
    assert (node.offered(), len(requests)) == ({GPU: 2}, 1)


async def test_a_layout_never_gets_a_second_reboot(bench):
    node, requests = await start(
        bench, "a100", ["mig-reset-ignored"], purpose=HALVES, healing=eager(reboot=True)
    )
    await node.waits("Rebooting")
    await node.stop()
    node.machine.inforom = type(node.machine.inforom)(None)  # as a VM's GPU forgets the mode
    await node.reboot()
    await node.until(lambda: "a reboot is needed" in node.condition("Settled").message)
    await node.more_passes(10)
    assert len(requests) == 1
