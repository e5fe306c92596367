"""No edit changes what a paused node offers."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import Check, ResourceName
from gpusteward.api.profile import PASSTHROUGH, Rule, Selector
from gpusteward.api.vendor_settings import IntelNodeSettings

GPU, I915 = "nvidia.com/gpu", "gpu.intel.com/i915"
SPARING = DesiredConfig(profile="p", rules=(Rule(Selector(index=(1,)), exclude=True),))
# The hardware, the request before the pause, and the edit.
EDITS = {
    "the physical function instead": (
        "flex-170,vfs=2",
        DesiredConfig(),
        DesiredConfig(sriov_report="pf"),
    ),
    "the physical function too": (
        "flex-170,vfs=2",
        DesiredConfig(),
        DesiredConfig(sriov_report="all"),
    ),
    "the virtual functions instead": (
        "flex-170,vfs=2",
        DesiredConfig(sriov_report="pf"),
        DesiredConfig(),
    ),
    "an exclusion lifted": ("t4:2", SPARING, DesiredConfig()),
    "an exclusion lifted that renames the rest": (
        "a100+t4,mig=3g.40gb:2",
        SPARING,
        DesiredConfig(),
    ),
    "a binding adopted": ("t4,vfio=all", DesiredConfig(), DesiredConfig(PASSTHROUGH)),
    "an adopted binding given up": ("t4,vfio=all", DesiredConfig(PASSTHROUGH), DesiredConfig()),
}


def listed(node):
    return {name: dict(devices) for name, devices in node.kubelet.devices.items() if devices}


@pytest.mark.parametrize(("hardware", "old", "new"), EDITS.values(), ids=list(EDITS))
async def test_an_edit_that_takes_no_step_waits_for_the_pause_to_end(bench, hardware, old, new):
    node = await bench(hardware, purpose=old)
    assert (await node.settled()).state == "success"
    before = listed(node)
    node.amend(purpose=new, paused=True)
    await node.waits("Paused")
    assert listed(node) == before

    await node.reboot()
    await node.waits("Paused")
    await node.until(lambda: listed(node) == before)

    node.amend(paused=False)
    assert (await node.settled()).state == "success"
    assert listed(node) != before


async def test_an_edit_that_concerns_none_of_its_gpus_leaves_a_paused_node_settled(bench):
    node = await bench("t4", paused=True)
    await node.settled()
    node.amend(purpose=DesiredConfig(sriov_report="all"))
    assert ((await node.settled()).state, node.offered()) == ("success", {GPU: 1})


async def test_a_paused_node_follows_its_hardware_by_the_request_from_before(bench):
    node = await bench("flex-170", paused=True)
    await node.settled()
    node.amend(purpose=DesiredConfig(sriov_report="all"))
    await node.settled()
    node.machine.write(f"/sys/bus/pci/devices/{node.machine.gpus[0].address}/sriov_numvfs", b"2")
    await node.waits("Paused")
    await node.until(lambda: node.offered() == {I915: 2})
    assert not node.status.gpus[0].in_service


SETTINGS = {
    "resourceNames": {"resource_names": (ResourceName("*", "gpusteward.io/any"),)},
    "intel": {"extras": IntelNodeSettings(monitoring="single")},
    "validation.checks": {"checks": (Check("absent", ("/no/such/program",)),)},
}


@pytest.mark.parametrize("setting", SETTINGS)
async def test_a_setting_of_the_policy_waits_for_the_pause_to_end(bench, setting):
    node = await bench("flex-170")
    await node.settled()
    before = listed(node)
    node.amend(paused=True, **SETTINGS[setting])
    await node.waits("Paused")
    await node.stop()
    node.start()
    await node.until(lambda: node.condition("GPUReady").holds)
    assert setting in await node.waits("Paused")
    assert listed(node) == before
    node.amend(paused=False)
    await node.until(lambda: listed(node) != before)
