"""A settled agent only polls at its node, and still misses nothing that voids a proof."""

import pytest

from gpusteward.agent import reconcile
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.api.policy import Healing
from tests.healing import GPU, OFF, listed_as
from tests.support import until


@pytest.fixture
def idle_bench(bench, monkeypatch):
    """Return a function that starts a Bench, and waits for ten polls with no pass between."""
    polls, poll = [], HardwareObserver.sees_no_change

    async def start(hardware, pod=None):
        def counted(observer):
            polls.append(node.passes)
            return poll(observer)

        monkeypatch.setattr(HardwareObserver, "sees_no_change", counted)
        node = await bench(hardware, healing=Healing(), probe_interval="24h")
        await node.settled()
        if pod:
            await until(lambda: polls.count(node.passes) >= 10)
            await node.kubelet.admit(pod, {GPU: 1})
            await node.until(lambda: node.status.gpus[0].holders)
        await until(lambda: polls.count(node.passes) >= 10)
        return node

    return start


@pytest.mark.parametrize(
    ("hardware", "fault"),
    [
        ("t4", "uvm-missing"),
        ("t4", "node-closed"),
        ("t4", "library-missing"),
        ("t4", "version-mismatch"),
        ("t4", "xid:48"),
        ("t4,driver=container", "uvm-stale"),
        ("mi210", "module-unloaded"),
        ("mi210", "ecc"),
        ("flex-170", "off-bus"),
        ("flex-170", "wedged"),
    ],
)
async def test_a_fault_ends_the_rest(idle_bench, hardware, fault):
    node = await idle_bench(hardware)
    assert node.signals[-1].holds
    node.signals.clear()
    node.machine.fault(fault)
    await node.until(lambda: any(not condition.holds for condition in node.signals))


async def test_so_does_the_end_of_the_drivers_container(idle_bench):
    node = await idle_bench("t4,driver=container")
    node.machine.stop_driver()
    await node.until(lambda: node.offered() == {GPU: 0})


async def test_so_do_the_start_and_the_end_of_a_pod(idle_bench):
    node = await idle_bench("t4", pod="trainer")
    node.kubelet.release("trainer")
    await node.until(lambda: not node.status.gpus[0].holders)


async def test_an_error_in_the_kernels_log_does_not_wait_for_the_poll(bench, monkeypatch):
    monkeypatch.setattr(reconcile, "POLL_INTERVAL", 3600)
    node = await bench("t4", healing=OFF)
    await node.settled()
    node.machine.fault("xid:48")
    await node.until(lambda: node.offered() == {GPU: 0} and node.events("GPUFault"))
    assert len(node.events("GPUError")) == 1


async def test_a_fault_after_a_long_rest_does_not_interrupt_the_other_gpus(idle_bench):
    node = await idle_bench("t4:2")
    [plugin], other = node.kubelet._plugins.values(), node.machine.gpus[1].uuid
    node.kubelet.history.clear()
    node.clock.ahead += 30
    node.machine.fault("off-bus", 0)
    await node.finds("OffBus", "Proven")
    assert list(node.kubelet._plugins.values()) == [plugin]
    assert listed_as(node, other) == {True}
