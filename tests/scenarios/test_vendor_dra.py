"""Beside a vendor's own DRA driver, the agent leaves that vendor's GPUs alone."""

import contextlib
import socket

import pytest

from gpusteward.agent.observe import vendor_dra
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.policy import Check
from gpusteward.api.profile import Rule, Selector
from gpusteward.clock import Clock
from gpusteward.kubelet.proto.podresources_pb2 import DynamicResource
from gpusteward.kubelet.types import KubeletView
from gpusteward_lab.light.plugin import PluginError
from tests.healing import DRIVER, GPU, eager, resets
from tests.support import until

NVIDIA, AMD, INTEL = "gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"
HALVES = Rule(Selector(vendor="nvidia"), mig=Mig(devices={"3g.40gb": 2}))
DPX = Rule(Selector(vendor="amd"), partition=Partition("DPX"))


class VendorDriver:
    """All that the agent can see of a DRA driver: its socket, and its pods' claims."""

    def __init__(self, name):
        self.name, self.socket = name, socket.socket(socket.AF_UNIX)

    async def listen(self, node, suffix="-reg.sock"):
        node.options.registry_dir.mkdir(exist_ok=True)
        self.socket.bind(str(node.options.registry_dir / f"{self.name}{suffix}"))
        self.socket.listen()

    def kill(self):
        """Stop listening, and leave the socket's file."""
        self.socket.close()

    async def attach(self, node):
        """Have the kubelet show a claim of this driver for the pod `theirs`, once there is one."""
        claim = DynamicResource(claim_resources=[{"driver_name": self.name}])
        claimed = {"default/theirs": {"main": [claim]}}
        node.kubelet._claimed = lambda: node.claims.resources() | claimed
        await node.kubelet.restart()

    async def serve_a_pod(self, node):
        await self.listen(node)
        await self.attach(node)
        await node.kubelet.admit("theirs", {})


@pytest.fixture
def driver(monkeypatch):
    """Return a function that makes a VendorDriver."""
    monkeypatch.setattr(vendor_dra, "TAKEOVER_DELAY", 0)
    with contextlib.ExitStack() as stack:

        def make(name=NVIDIA):
            stack.callback((made := VendorDriver(name)).kill)
            return made

        yield make


async def takes_over(node, offered):
    await node.until(lambda: node.status.state == "success" and node.offered() == offered)


@pytest.mark.parametrize(
    ("hardware", "name", "suffix", "resource"),
    [
        ("t4", NVIDIA, "-5f0c1d9e-7a54-4c0b-9d53-2f6f4c1b8a77-reg.sock", GPU),
        ("mi210", AMD, "-reg.sock", "amd.com/gpu"),
        ("flex-170", INTEL, ".sock", "gpu.intel.com/i915"),
    ],
)
async def test_nothing_is_offered_while_it_listens(bench, driver, hardware, name, suffix, resource):
    vendor_driver = driver(name)
    node = await bench(hardware, prepare=lambda node: vendor_driver.listen(node, suffix))
    assert name in await node.waits("AnotherPlugin")
    assert (node.status.state, node.condition("GPUReady").reason) == ("failed", "AnotherPlugin")
    assert (node.kubelet.devices, sum(node.machine.launches.values())) == ({}, 0)
    vendor_driver.kill()
    await takes_over(node, {resource: 1})


async def test_nor_while_a_pod_has_its_claim_or_the_kubelet_is_away(bench, driver):
    vendor_driver = driver()
    node = await bench("t4", prepare=vendor_driver.serve_a_pod)
    await node.waits("AnotherPlugin")
    vendor_driver.kill()
    await node.until(lambda: "still have its claims" in node.condition("Settled").message)
    await node.kubelet.stop()
    await node.more_passes()
    await node.kubelet.start()
    await node.more_passes()
    assert (node.offered(), node.machine.launches[0]) == ({}, 0)
    node.kubelet.release("theirs")
    await takes_over(node, {GPU: 1})
    await node.until(lambda: node.machine.launches[0])


def test_a_driver_that_restarts_keeps_its_gpus(tmp_path, monkeypatch):
    drivers = vendor_dra.VendorDraDrivers(tmp_path, Clock())
    assert list(drivers.detect(KubeletView(other_drivers=frozenset({AMD})))) == ["amd"]
    assert "may be restarting" in drivers.detect(KubeletView())["amd"]
    monkeypatch.setattr(vendor_dra, "TAKEOVER_DELAY", 0)
    assert drivers.detect(KubeletView()) == {}


@pytest.mark.parametrize("name", ["compute-domain.nvidia.com", "gaudi.intel.com", AMD])
async def test_a_driver_of_other_devices_is_no_competitor(bench, driver, name):
    node = await bench("t4+flex-170", prepare=driver(name).serve_a_pod)
    await takes_over(node, {GPU: 1, "gpu.intel.com/i915": 1})
    assert node.machine.launches[0]


@pytest.mark.parametrize(
    ("name", "vendor_gpu", "other_gpu", "offered"),
    [(NVIDIA, 0, 1, {"amd.com/gpu": 2}), (AMD, 1, 0, {GPU: 2})],
)
async def test_only_another_vendors_change_goes_ahead(
    bench, driver, name, vendor_gpu, other_gpu, offered
):
    vendor_driver = driver(name)
    exporter = OperandUse("exporter", "DriverClient", (name.split(".")[1],))
    node = await bench("a100+mi300x", operands=(exporter,))
    before = [gpu.layout for gpu in (await node.settled("2/2")).gpus]
    await vendor_driver.listen(node)
    await node.waits("AnotherPlugin")
    node.amend(purpose=DesiredConfig(rules=(HALVES, DPX)))
    stops = []
    await node.until(
        lambda: (
            stops.append(not node.status.operands)
            or (node.offered() == offered and not node.status.ask)
        )
    )
    await node.waits("AnotherPlugin")
    after = [gpu.layout for gpu in node.status.gpus]
    assert (after[vendor_gpu] == before[vendor_gpu], after[other_gpu] == before[other_gpu]) == (
        True,
        False,
    )
    assert not any(stops)
    assert "Partition" in [step.action for step in node.status.steps]
    vendor_driver.kill()
    await takes_over(node, {GPU: 2, "amd.com/gpu": 2})


async def test_a_change_that_waits_gives_its_place_back_and_our_pod_runs_on(bench, driver):
    node, vendor_driver = await bench("a100:2"), driver()
    await node.settled()
    await node.kubelet.admit("job", {GPU: 1})
    await node.kubelet.pre_start("job")
    node.amend(purpose=DesiredConfig(rules=(HALVES,)))
    await node.waits("Emptying")
    writes = node.machine.journal
    await vendor_driver.listen(node)
    await node.waits("AnotherPlugin")
    await node.restart()
    await node.until(
        lambda: [resource.confirmed != "" for resource in node.status.resources] == [True]
    )
    assert (node.status.ask, node.status.stranded, node.offered()) == (None, (), {GPU: 0})
    await node.kubelet.pre_start("job")  # its container restarts
    assert node.machine.journal == writes


async def test_a_pod_that_has_not_started_waits_for_the_takeover(bench, driver):
    node, vendor_driver = await bench("t4"), driver()
    await node.settled()
    await node.kubelet.admit("job", {GPU: 1})
    await vendor_driver.listen(node)
    await node.waits("AnotherPlugin")
    with pytest.raises(PluginError, match=NVIDIA):
        await node.kubelet.pre_start("job")
    vendor_driver.kill()
    await takes_over(node, {GPU: 1})
    await node.kubelet.pre_start("job")


async def test_a_fault_is_reported_and_repaired_only_afterwards(bench, driver):
    vendor_driver = driver()
    node = await bench("t4", prepare=vendor_driver.listen, healing=eager())
    await node.waits("AnotherPlugin")
    node.machine.fault("xid:48")
    await node.finds("UncorrectableECC")
    await node.waits("AnotherPlugin")
    repairs = node.status.gpus[0].repairs
    assert (resets(node), node.disruptions, repairs.stage) == ([], [], None)
    assert NVIDIA in repairs.outlook
    vendor_driver.kill()
    await takes_over(node, {GPU: 1})
    assert len(resets(node)) == 1


async def test_no_reboot_is_made_for_another_vendors_gpu(bench, driver):
    vendor_driver = driver()
    node = await bench("t4+mi210", prepare=vendor_driver.listen, healing=eager(reboot=True))
    await node.waits("AnotherPlugin")
    node.machine.fault("off-bus", 1)
    await node.until(lambda: "Reboot" in [step.action for step in node.status.steps])
    await node.waits("AnotherPlugin")
    boot_id = node.status.boot_id
    assert (node.disruptions, node.verdicts()[1]) == ([], "OffBus")
    vendor_driver.kill()
    await node.until(lambda: node.status.boot_id != boot_id)


async def test_no_kernel_runs_to_see_whether_a_fault_has_ended(bench, driver):
    node = await bench("t4", ["compute-broken"], probe_interval="1s")
    await node.finds("WrongResult")
    await driver().listen(node)
    await node.waits("AnotherPlugin")
    probes, launches = node.agent.probes.counts, node.machine.launches[0]
    before = probes.total()
    await node.until(lambda: probes.total() > before)
    assert (node.machine.launches[0], node.verdicts()) == (launches, ["WrongResult"])


async def test_an_observing_agent_runs_no_kernel_and_no_check_on_its_gpus(bench, driver):
    check = Check("absent", ("/no/such/program",), vendors=("nvidia",))
    node = await bench("t4", prepare=driver().listen, observe_only=True, checks=(check,))
    [gpu] = (await node.until(lambda: all(node.verdicts()))).gpus
    assert (gpu.verdict.result, gpu.verdict.deferred) == ("Pass", ("compute",))
    assert node.machine.launches == {0: 0}


async def test_the_slices_are_emptied_and_no_instance_is_made_or_destroyed(dra_bench, driver):
    node = await dra_bench("h100", Rule(mig=Mig(on_demand=True)), prepare=driver().attach)
    first, second = (name for name in node.api.shown if "3g-40gb" in name)
    await node.prepare("pod", first)
    node.api.allocate("late", second)
    await node.settled()
    writes = node.machine.journal
    await node.kubelet.admit("theirs", {})
    await node.until(lambda: not node.api.shown)
    await node.waits("AnotherPlugin")
    assert node.view("pod").nodes
    await node.is_refused_with(NVIDIA, "late")
    for pod in ("late", "pod"):
        await node.end(pod)
    await node.more_passes()
    assert (node.machine.journal, len(node.instances())) == (writes, 1)
    node.kubelet.release("theirs")
    await node.until(lambda: node.api.shown and not node.instances())


async def test_our_driver_operand_starts_but_is_not_replaced(bench, driver):
    build, vendor_driver = Build(DRIVER.name, "one", "580.20.02", "digest"), driver()
    settings = {"operands": (DRIVER,), "builds": (build,), "prepare": vendor_driver.listen}
    node = await bench("t4,driver=container", **settings)
    await node.until(lambda: node.condition("DriverReady").holds)
    await node.waits("AnotherPlugin")
    node.amend(purpose=DesiredConfig("vm-passthrough"))
    await node.waits("AnotherPlugin")
    assert (node.driver_starts, node.status.operands, node.disruptions) == (1, (DRIVER.name,), [])
    assert node.bindings() == ["nvidia"]


async def test_gpus_that_are_excluded_are_left_to_it(bench, driver):
    node = await bench("t4+flex-170")
    await node.settled()
    await driver().listen(node)
    await node.waits("AnotherPlugin")
    node.amend(purpose=DesiredConfig(rules=(Rule(Selector(vendor="nvidia"), exclude=True),)))
    await takes_over(node, {"gpu.intel.com/i915": 1})


async def test_its_start_ends_the_agents_rest(bench, driver, monkeypatch):
    polls, poll = [], HardwareObserver.sees_no_change
    node = await bench("t4", probe_interval="24h")
    monkeypatch.setattr(
        HardwareObserver, "sees_no_change", lambda it: polls.append(node.passes) or poll(it)
    )
    await until(lambda: polls.count(node.passes) >= 10)
    await driver().listen(node)
    await node.until(lambda: node.offered() == {})
