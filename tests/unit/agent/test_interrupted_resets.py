"""What a reset takes away comes back, even if the agent dies in the middle of it."""

import pytest

from gpusteward.api.change import Purpose
from gpusteward.api.profile import Rule, Sriov
from gpusteward.host import pci, sriov
from gpusteward_lab.hardware.host import SimulatedHost
from tests.healing import eager

XE = "gpu.intel.com/xe"
PERSISTENT = eager(attempts=100)  # each death costs one
MAY_RESET = Purpose(rules=(Rule(allow_reset=True),))


def vfs(node):
    return len(node.machine.boot.vfs(node.machine.gpus[0].address))


async def test_vfs_that_no_profile_asks_for_come_back_if_the_agent_dies_at_each_write(bench):
    node = await bench("arc-b60,vfs=2", purpose=MAY_RESET, healing=PERSISTENT)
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
    ever = {id for each in node.kubelet.history for id, one in each.devices.items() if one.healthy}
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
    purpose = Purpose(profile="p", rules=(Rule(sriov=Sriov(vfs=count)),))
    node = await interrupted(bench, "unbind", "bind", purpose=purpose)
    await node.until(lambda: (vfs(node), node.offered()) == (count, {XE: count or 1}))
    assert (await node.settled()).state == "success"


@pytest.mark.parametrize("model", ["a100", "h100"])
async def test_a_mig_layout_that_was_adopted_comes_back_if_the_agent_dies(bench, model):
    def layout():
        return [(each.profile.name, each.start) for each in node.machine.gpus[0].instances]

    node = await bench(f"{model},mig=3g.40gb:2", healing=PERSISTENT)
    await node.settled("1/1")
    before, offered = layout(), node.offered()
    node.die_at_each_write()
    node.machine.fault("xid:119")
    await node.until(lambda: any(data.endswith(" -r") for _, data in node.deaths))
    await node.until(lambda: layout() and node.verdicts() == ["Proven"])
    await node.settled("1/1")
    assert (layout(), node.offered()) == (before, offered)
