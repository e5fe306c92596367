"""Changes that NVIDIA's driver or its programs refuse, loudly or not."""

import pytest

from gpusteward.api.layouts import Mig
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.vendors.nvidia.mig import mode
from gpusteward_lab.hardware.file_tree import Link
from tests.unit.vendors.test_mig import calls, partition


@pytest.fixture(autouse=True)
def no_retry_delays(monkeypatch):
    monkeypatch.setattr(mode, "_RETRY_DELAYS", (0, 0))


async def failure(change):
    with pytest.raises(HostError) as caught:
        await change
    return type(caught.value) is RebootNeededError, str(caught.value)


@pytest.mark.parametrize("hardware", ["a100", "h100"])
async def test_a_gpu_that_refuses_mig_mode_is_neither_reset_nor_rebooted(rig, hardware):
    node = rig(hardware)
    node.machine.fault("mode-refused")
    reboots, message = await failure(partition(node, Mig()))
    assert "refuses to turn MIG mode on" in message
    assert message.endswith("Not Supported")
    assert (reboots, calls(node, " -r"), calls(node, "-pm")) == (False, [], [])


async def test_mps_does_not_start_without_exclusive_mode(rig):
    node = rig("t4")
    node.machine.fault("mode-refused")
    discovery = await node.discover()
    with pytest.raises(HostError, match=r"Unable to set the compute mode .*: Not Supported$"):
        await node.vendor.sharing_daemon.start_daemon(
            node.context, discovery.gpus[0], discovery.common_edits, 2
        )
    assert (await node.gpu()).daemon is None


async def test_an_a100_that_stays_in_use_with_no_process_needs_a_reboot_until_it_is_let_go(rig):
    node = rig("a100")
    node.machine.fault("kernel-client")
    reboots, message = await failure(partition(node, Mig()))
    assert reboots
    assert "stays in use by a kernel module such as nvidia_drm" in message
    node.machine.fault("kernel-client", clear=True)
    assert (await partition(node, Mig())).mig.enabled


async def test_a_user_that_may_only_be_hidden_costs_no_reboot(rig):
    node = rig("a100")
    node.machine.override("/proc/1/ns/pid", Link("pid:[4026532500]"))
    node.machine.start_process("trainer", 0)
    reboots, message = await failure(partition(node, Mig()))
    assert (reboots, "the GPU is in use" in message) == (False, True)


async def test_a_passing_user_that_cannot_be_found_costs_no_reboot(rig, monkeypatch):
    node = rig("a100")
    node.machine.fault("kernel-client")
    execute = node.host.execute

    async def letting_go_after_a_reset(argv, **options):
        try:
            return await execute(argv, **options)
        finally:
            if "-r" in argv:
                node.machine.fault("kernel-client", clear=True)

    monkeypatch.setattr(node.host, "execute", letting_go_after_a_reset)
    assert (await partition(node, Mig())).mig.enabled


async def test_a_gpu_that_would_forget_its_mode_is_not_rebooted_for_it(rig):
    node = rig("h100")
    node.machine.fault("kernel-client")
    node.machine.start_process("nvidia-powerd", 0)
    reboots, message = await failure(partition(node, Mig()))
    assert not reboots
    assert message.endswith("such as nvidia_drm, or the driver's nvidia-powerd")


async def test_an_a100_is_reset_beside_fabric_manager(rig):
    node = rig("a100:8")
    node.machine.start_process("nv-fabricmanager", *range(8))
    await node.vendor.repairer.reset(node.context, await node.gpu())
    assert node.machine.boot.resets == {node.function().address: 1}


async def test_without_fabric_manager_no_other_gpu_is_reset_and_the_cause_is_named(rig):
    node = rig("a100:8")
    gpu = await node.gpu()
    node.machine.fault("fabric-down")
    reboots, message = await failure(node.vendor.repairer.reset(node.context, gpu))
    assert "only while Fabric Manager runs" in message
    assert (reboots, node.machine.boot.resets) == (False, {})


async def test_a_gpu_that_a_daemon_of_the_driver_holds_is_still_not_unbound(rig):
    node = rig("a100")
    node.machine.start_process("nv-fabricmanager", 0)
    with pytest.raises(HostError, match="is open in nv-fabricmanage"):
        await node.vendor.driver_manager.release(node.context, node.function())
