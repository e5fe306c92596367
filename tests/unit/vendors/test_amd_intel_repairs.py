"""Lasting faults of AMD's and Intel's GPUs, and their repairs, on a simulated machine."""

import pytest

from gpusteward.host import pci
from gpusteward.host.base import HostError
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.file_tree import CharDevice

EVERY_DRIVER = ["mi210", "flex-170", "arc-b60"]


async def problems(node):
    return [gpu.problem and gpu.problem.reason for gpu in (await node.discover()).gpus]


async def probe(node):
    discovery = await node.discover()
    [device] = discovery.gpus[0].devices
    edits = discovery.common_edits + device.edits
    return await node.vendor.probe(node.host, discovery.gpus[0], device, edits, "driver")


async def mend(node):
    await node.vendor.repairer.mend_nodes(node.context, node.functions())


async def reset(node):
    await node.vendor.repairer.reset(node.context, await node.gpu())


def logged_events(node):
    events = (node.vendor.parse_log_line(line) for _, line in node.host.kernel_log(-1))
    return [(event.address, event.reason) for event in events if event]


def unbind(node):
    function = node.function()
    node.host.write(f"/sys/bus/pci/drivers/{function.driver}/unbind", function.address)


async def test_a_gpu_returns_after_its_reset_with_its_count_and_leaves_at_the_next_error(rig):
    node = rig("mi210:2")
    assert await problems(node) == [None, None]
    for count in (1, 2):
        node.machine.fault("ecc", 0)
        assert await problems(node) == ["UncorrectableECC", None]
        await reset(node)
        assert f"ue: {count}" in node.host.text(f"{node.function().path}/ras/umc_err_count")
        assert await problems(node) == [None, None]
    assert (node.function().address, "UncorrectableECC") in logged_events(node)


@pytest.mark.parametrize("file", ["gfx_err_count", "aca_gfx"])
async def test_only_a_count_that_has_risen_is_a_fault(rig, file):
    node, reasons = rig("mi210"), []
    for text in ("ue: 7\nce: 1", "ue: 7\nce: 9", "Query currently inaccessible", "ue: 8", "ue: 0"):
        node.machine.override(f"{node.function().path}/ras/gfx_err_count", None)
        node.machine.override(f"{node.function().path}/ras/{file}", text)
        reasons += await problems(node)
    assert reasons == [None, None, None, "UncorrectableECC", None]
    node.machine.override(f"{node.function().path}/ras/{file}", "ue: 1")
    assert await problems(node) == ["UncorrectableECC"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("RR", None), ("RP", "BadPageInUse"), ("RPF", "RowRemapFailed"), ("FF", None)],
)
async def test_bad_pages_count_until_they_are_retired(rig, flags, reason):
    node = rig("mi210")
    pages = "".join(f"0x0000000{n} : 0x00001000 : {flag}\n" for n, flag in enumerate(flags))
    node.machine.override(f"{node.function().path}/ras/gpu_vram_bad_pages", pages)
    assert await problems(node) == [reason]


async def test_a_reset_takes_the_hive_and_no_more(rig):
    node = rig("mi210:5")
    addresses = [function.address for function in node.functions()]
    gpus = (await node.discover()).gpus
    assert (gpus[0].reset_with, gpus[4].reset_with) == (tuple(addresses[1:4]), ())
    node.machine.fault("ecc")
    await reset(node)
    assert await problems(node) == [None] * 4 + ["UncorrectableECC"]


async def test_a_reset_keeps_the_partitions(rig):
    node = rig("mi300x,partition=cpx")
    before = await node.gpu()
    node.machine.fault("ecc")
    await reset(node)
    assert await node.gpu() == before
    assert node.machine.usable(0)


async def test_a_reset_that_amdgpu_reports_as_failed_is_an_error(rig):
    node = rig("mi210")
    await node.discover()
    node.machine.fault("ecc")
    node.machine.fault("reset-fails")
    with pytest.raises(HostError, match="amdgpu could not reset it"):
        await reset(node)
    assert await problems(node) == ["UncorrectableECC"]
    assert logged_events(node)[-1][1] == "GPUWedged"


@pytest.mark.parametrize("hardware", ["mi210", "mi300x,partition=cpx"])
async def test_without_debugfs_a_lone_gpu_is_reset_during_a_reload(rig, hardware):
    node = rig(hardware)
    node.machine.override("/sys/kernel/debug", None)
    layout = (await node.gpu()).layout
    node.machine.fault("ecc")
    await reset(node)
    written = [write.path.rpartition("/")[2] for write in node.machine.journal]
    assert written[:3] == ["rmmod", "reset", "modprobe"]
    assert (node.machine.usable(0), (await node.gpu()).layout) == (True, layout)


async def test_without_debugfs_a_hive_is_left_alone(rig):
    node = rig("mi210:2")
    node.machine.override("/sys/kernel/debug", None)
    with pytest.raises(HostError, match="needs debugfs"):
        await reset(node)
    assert node.machine.journal == []


@pytest.mark.parametrize("hardware", ["flex-170", "arc-b60", "arrow-lake"])
async def test_a_wedged_device_fails_its_probe_until_it_is_reset(rig, hardware):
    node = rig(hardware)
    node.machine.fault("wedged")
    assert ((await probe(node)).result, (await probe(node)).reason) == ("Fault", "GPUWedged")
    assert logged_events(node) == [(node.function().address, "GPUWedged")]
    await reset(node)
    assert (await probe(node)).passed
    written = [write.path.rpartition("/")[2] for write in node.machine.journal]
    assert ("reset" in written) == (not node.function().console)


async def test_a_gpu_that_cannot_be_reset_is_back_on_its_driver(rig):
    node = rig("arc-b60")
    node.machine.fault("wedged")
    node.machine.fault("reset-fails")
    await reset(node)
    assert node.function().driver == "xe"
    assert node.machine.has(Fault.WEDGED)


async def test_vfs_go_with_their_gpus_reset_and_come_back(rig):
    node = rig("arc-b60,vfs=2")
    vfs = pci.virtual_functions(node.host, node.function().address)
    assert (await node.gpu()).reset_with == tuple(vfs)
    await reset(node)
    assert [pci.read_function(node.host, vf).driver for vf in vfs] == ["xe", "xe"]


async def test_a_vf_is_reset_without_its_siblings(rig):
    node = rig("arc-b60,vfs=2")
    vf = pci.read_function(node.host, pci.virtual_functions(node.host, node.function().address)[0])
    [gpu] = (await node.vendor.discover(node.context, [vf])).gpus
    before = dict(node.machine.boot.bindings)
    await node.vendor.repairer.reset(node.context, gpu)
    rebound = {address for address, _ in node.machine.boot.bindings.items() - before.items()}
    assert (gpu.reset_with, rebound) == ((), {vf.address})


@pytest.mark.parametrize("hardware", EVERY_DRIVER)
async def test_the_drivers_own_reset_is_seen(rig, hardware):
    node = rig(hardware)
    node.machine.fault("gpu-reset")
    assert logged_events(node)[-1] == (node.function().address, "DriverResetGPU")


@pytest.mark.parametrize("hardware", EVERY_DRIVER)
async def test_a_missing_module_is_loaded(rig, hardware):
    node = rig(hardware)
    node.machine.fault("module-unloaded")
    assert not node.machine.usable(0)
    await mend(node)
    assert node.machine.usable(0)


async def test_only_a_module_that_lists_the_device_is_loaded(rig):
    node = rig("arc-b60")
    aliases = "alias pci:v00008086d000056C0sv*sd*bc03sc*i* i915\n"
    aliases += "alias pci:v00008086d0000E211sv*sd*bc03sc*i* xe\n"
    node.machine.override(f"/usr/lib/modules/{node.machine.spec.kernel}/modules.alias", aliases)
    node.machine.fault("module-unloaded")
    await mend(node)
    assert node.machine.boot.modules.keys() & {"i915", "xe"} == {"xe"}


async def test_a_blacklisted_module_is_left_to_whoever_blacklisted_it(rig):
    node = rig("mi210")
    node.machine.fault("module-unloaded")
    node.machine.override("/etc/modprobe.d/blacklist-amdgpu.conf", "blacklist amdgpu\n")
    with pytest.raises(HostError, match="blacklists amdgpu"):
        await mend(node)
    assert "amdgpu" not in node.machine.boot.modules


@pytest.mark.parametrize("hardware", EVERY_DRIVER)
async def test_a_gpu_that_was_left_unbound_is_bound(rig, hardware):
    node = rig(hardware)
    unbind(node)
    await mend(node)
    assert node.function().driver == node.machine.gpus[0].model.driver
    assert node.machine.usable(0) == (hardware != "mi210")  # /dev/kfd is locked until a reload


async def test_a_gpu_on_its_way_to_vfio_and_a_guests_vfs_are_left_alone(rig):
    node = rig("mi210")
    node.host.write(f"{node.function().path}/driver_override", "vfio-pci")
    unbind(node)
    before = node.machine.journal
    await mend(node)
    assert node.machine.journal == before

    node = rig("mi210,driver=gim")
    [vf] = pci.virtual_functions(node.host, node.function().address)
    await node.vendor.repairer.mend_nodes(
        node.context, [node.function(), pci.read_function(node.host, vf)]
    )
    assert node.machine.journal == []


@pytest.mark.parametrize("hardware", ["mi300x,partition=cpx", "flex-170"])
async def test_only_the_nodes_that_are_wrong_are_made_again(rig, hardware):
    node = rig(hardware)
    discovery = await node.discover()
    *_, missing, stale = (*discovery.gpus[0].devices[-1].edits.nodes, *discovery.common_edits.nodes)
    node.host.remove_file(missing.source)
    node.machine.put_node(stale.source, CharDevice(1, 3))
    assert not node.machine.usable(0)
    before = len(node.machine.journal)
    await mend(node)
    assert node.machine.usable(0)
    made = {write.data.split()[0] for write in node.machine.journal[before:]}
    assert made == {missing.source, stale.source}
