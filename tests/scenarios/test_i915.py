"""Intel's GPUs on the kernel's own drivers."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import Rule, Sriov
from gpusteward.host import pci
from gpusteward.vendors.common.telemetry import with_rates
from tests.healing import eager
from tests.unit.vendors.conftest import Rig

I915 = "gpu.intel.com/i915"


@pytest.mark.parametrize("model", ["flex-170", "arrow-lake"])
async def test_vfs_are_refused_before_any_eviction_if_the_driver_makes_none(bench, model):
    node = await bench(f"{model},i915=upstream")
    await node.settled()
    node.amend(purpose=DesiredConfig(profile="p", rules=(Rule(sriov=Sriov(vfs=4)),)))
    assert "can have no virtual functions" in await node.waits("TooManyVFs")
    assert (node.disruptions, node.machine.journal, node.offered()) == ([], [], {I915: 1})


@pytest.mark.parametrize(("model", "size"), [("flex-170", 14248), ("arrow-lake", 0)])
async def test_the_memory_size_is_asked_of_a_driver_that_does_not_show_it(model, size):
    assert (await Rig(f"{model},i915=upstream").gpu()).memory_mib == size


async def test_missing_firmware_is_not_charged_to_the_gpu(bench):
    node = await bench("flex-170", healing=eager(stall_after="0s", reboot=True))
    await node.finds("Proven")
    node.machine.fault("firmware-missing")
    [gpu] = (await node.finds("DriverStartFailed")).gpus
    assert (gpu.verdict.result, "firmware" in gpu.verdict.message) == ("CouldNotCheck", True)
    assert "i915/dg2_guc_70.bin" in node.events("GPUError")[0].message
    await node.more_passes()
    assert (node.disruptions, node.machine.journal) == ([], [])
    await node.reboot()  # with the firmware installed
    await node.finds("Proven")


@pytest.mark.parametrize("model", ["arrow-lake", "arc-b60", "flex-170"])
async def test_a_gpu_that_only_transcodes_is_busy(model):
    node = Rig(model)
    gpu = await node.gpu()
    node.machine.fault("video-busy")
    [before] = (await node.vendor.telemetry.sample(node.context, [gpu])).values()
    [now] = (await node.vendor.telemetry.sample(node.context, [gpu])).values()
    assert with_rates(now, before, 1.0).utilization == 1


async def test_a_vf_on_xe_tells_its_memory_in_use():
    node = Rig("arc-b60,vfs=2")
    vf = pci.read_function(node.host, pci.virtual_functions(node.host, node.function().address)[0])
    gpus = (await node.vendor.discover(node.context, [vf])).gpus
    reading = (await node.vendor.telemetry.sample(node.context, gpus))[vf.address]
    assert (reading.memory_used, reading.utilization) == (32 << 20, None)
