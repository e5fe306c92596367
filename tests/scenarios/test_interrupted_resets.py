"""What a reset takes away comes back, even if the agent dies in the middle of it."""

import asyncio
import contextlib

import pytest

from gpusteward.agent.health import attempts
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import VGPU, Rule, Sriov
from gpusteward.host import pci, sriov
from gpusteward.vendors.nvidia import gpu_reset, repair
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.userspace import nvidia_driver
from tests.healing import GPU, eager
from tests.scenarios.deaths import until_despite_deaths

XE = "gpu.intel.com/xe"
MAY_RESET = DesiredConfig(rules=(Rule(allow_reset=True),))


def vfs(node):
    return len(node.machine.boot.vfs(node.machine.gpus[0].address))


async def test_vfs_that_no_profile_asks_for_come_back_if_the_agent_dies_at_each_write(bench):
    node = await bench("arc-b60,vfs=2", purpose=MAY_RESET, healing=eager())
    await node.until(lambda: node.offered() == {XE: 2})
    node.die_at_each_write()
    node.machine.fault("wedged", 0)
    await node.until(lambda: node.deaths)
    await node.until(lambda: node.machine.usable(0) and node.offered() == {XE: 2} and vfs(node))
    await node.settled()
    assert (vfs(node), node.offered()) == (2, {XE: 2})
    assert any(path.endswith("sriov_numvfs") for path, _ in node.deaths)


async def interrupted(bench, *writes, **spec):
    """Start an agent on what a killed one has left: its record, and these writes."""

    async def prepare(node):
        host, address = SimulatedHost(node.machine), node.machine.gpus[0].address
        sriov.remember_vfs(host, address)
        for name in writes:
            if name == "sriov_numvfs":
                await sriov.set_vfs(host, address, 2)
            else:
                await host.set(f"{pci.DRIVERS}/xe/{name}", address)

    return await bench("arc-b60,vfs=2", prepare=prepare, healing=eager(), **spec)


@pytest.mark.parametrize("writes", [("unbind",), ("unbind", "bind")])
async def test_the_physical_function_is_not_offered_in_place_of_its_vfs(bench, writes):
    node = await interrupted(bench, *writes)
    await node.until(lambda: node.offered() == {XE: 2})
    ever = {
        id
        for listing in node.kubelet.history
        for id, device in listing.devices.items()
        if device.healthy
    }
    assert (vfs(node), ever) == (2, set(node.kubelet.healthy(XE)))


@pytest.mark.parametrize("writes", [(), ("unbind", "bind", "sriov_numvfs")])
async def test_vfs_that_the_administrator_removes_afterwards_stay_away(bench, writes):
    node = await interrupted(bench, *writes)
    await node.until(lambda: node.offered() == {XE: 2})
    await sriov.set_vfs(SimulatedHost(node.machine), node.machine.gpus[0].address, 0)
    await node.until(lambda: node.offered() == {XE: 1})
    await node.more_passes()
    assert vfs(node) == 0


@pytest.mark.parametrize("count", [0, 3])
async def test_a_profiles_count_of_vfs_wins_over_the_one_before_the_reset(bench, count):
    purpose = DesiredConfig(profile="p", rules=(Rule(sriov=Sriov(vfs=count)),))
    node = await interrupted(bench, "unbind", "bind", purpose=purpose)
    await node.until(lambda: (vfs(node), node.offered()) == (count, {XE: count or 1}))
    assert (await node.settled()).state == "success"


@pytest.mark.parametrize("model", ["a100", "h100"])
async def test_a_mig_layout_that_was_adopted_comes_back_if_the_agent_dies(
    bench, monkeypatch, model
):
    monkeypatch.setattr(attempts, "MOST_UNFINISHED_RESETS", 100)  # it dies at each of many writes

    def layout():
        return [
            (instance.profile.name, instance.start) for instance in node.machine.gpus[0].instances
        ]

    node = await bench(f"{model},mig=3g.40gb:2", healing=eager())
    await node.settled("1/1")
    before, offered = layout(), node.offered()
    node.die_at_each_write()
    node.machine.fault("xid:119")
    await node.until(lambda: any(data.endswith(" -r") for _, data in node.deaths))
    await until_despite_deaths(node, lambda: layout() and node.verdicts() == ["Proven"])
    await node.settled("1/1")
    assert (layout(), node.offered()) == (before, offered)


@pytest.mark.parametrize(
    ("deaths", "verdict", "resets"), [(3, "Proven", 4), (99, "Quarantined", 5)]
)
async def test_a_reset_that_the_agent_dies_in_uses_up_no_attempt_unless_that_goes_on(
    bench, monkeypatch, deaths, verdict, resets
):
    monkeypatch.setattr(attempts, "MOST_UNFINISHED_RESETS", 3)
    begun, reset_gpu = [], repair.reset_gpu

    async def fatal(context, gpu):
        await reset_gpu(context, gpu)
        begun.append(gpu)
        if len(begun) <= deaths:
            node.deaths.add(len(begun))
            node._task.cancel()
            await asyncio.Event().wait()

    monkeypatch.setattr(repair, "reset_gpu", fatal)
    node = await bench("t4", healing=eager())
    await node.settled()
    node.machine.fault("xid:119")
    await node.until(lambda: begun and node.verdicts() in (["Proven"], ["Quarantined"]))
    assert (node.verdicts(), len(begun)) == ([verdict], resets)


@pytest.mark.parametrize("daemon", [True, False])
async def test_persistence_mode_comes_back_if_the_agent_dies_in_a_reset(bench, daemon):
    def persistent(node):
        return nvidia_driver.persistent(node.machine.boot, node.machine.gpus[0])

    async def prepare(node):
        if not daemon:
            node.machine.override("/run/nvidia-persistenced/socket", None)
        host = SimulatedHost(node.machine)
        function = pci.read_function(host, node.machine.gpus[0].address)
        await unfinished.enter_async_context(
            gpu_reset.persistence_suspended(HostContext(host, "/none"), [function])
        )
        assert not persistent(node)

    async with contextlib.AsyncExitStack() as unfinished:
        node = await bench("t4", prepare=prepare)
        await node.settled()
        assert (persistent(node), node.offered()) == (True, {GPU: 1})

        # It is restored once, and is the administrator's again after that.
        nvidia_driver.set_persistence(node.machine.boot, node.machine.gpus[0], on=False)
        await node.restart()
        assert not persistent(node)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
async def test_a_gpu_gets_its_vgpus_if_sriov_manage_dies_with_the_agent(bench, monkeypatch, steps):
    node = await bench("a10,driver=vgpu")
    await node.settled()
    address, execute = node.machine.gpus[0].address, SimulatedHost.execute
    device, stub = f"{pci.DEVICES}/{address}", f"{pci.DRIVERS}/pci-pf-stub"
    # The simulator has no new_id, so an override stands in for it.
    script = [
        [(f"{pci.DRIVERS}/nvidia/unbind", address)],
        [
            (f"{device}/driver_override", "pci-pf-stub"),
            (f"{stub}/bind", address),
            (f"{device}/driver_override", "\n"),
        ],
        [(f"{device}/sriov_numvfs", "32")],
        [(f"{stub}/unbind", address)],
    ]

    async def killed(host, argv, **options):
        if not argv[0].endswith("sriov-manage") or node.deaths:
            return await execute(host, argv, **options)
        await execute(host, ["modprobe", "pci-pf-stub"], **options)
        for path, text in (write for step in script[:steps] for write in step):
            host.write(path, text)
        node.deaths.add("sriov-manage")
        node._task.cancel()
        await asyncio.wait([node._task])
        return ""

    monkeypatch.setattr(SimulatedHost, "execute", killed)
    node.amend(purpose=DesiredConfig(VGPU))
    await node.until(lambda: node.deaths and node.status.state != "pending")
    await node.until(lambda: node.offered() or node.status.state == "failed")
    assert (node.bindings(), node.offered()) == (["nvidia"], {"nvidia.com/NVIDIA_A10-12Q": 2})
