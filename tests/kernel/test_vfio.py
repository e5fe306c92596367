import asyncio
import contextlib
import errno
import fcntl
import os
import struct

import pytest

from gpusteward.host import locked_attributes, modules, sriov, vfio
from gpusteward.host.base import HostError
from gpusteward.host.devices import character_majors, node_numbers
from tests.kernel import tasks
from tests.support import until

ON_VFIO = ("vfio-pci", "vfio-pci")


class KilledError(Exception):
    pass


def test_a_card_goes_with_its_audio_function(rig):
    topology = vfio.iommu_topology(rig.host, rig.function(rig.card))
    assert topology.group is not None
    assert (topology.companions, topology.neighbours) == ((rig.function(rig.audio),), ())


def test_a_stranger_in_the_group_is_a_neighbour_and_a_bridge_is_not(rig):
    neighbours = vfio.iommu_topology(rig.host, rig.function(rig.crowded)).neighbours
    assert neighbours == (rig.function(rig.stranger),)
    assert not vfio.leaves_group_viable(neighbours[0].driver)


async def test_there_and_back_with_no_write_when_repeated(rig):
    native = rig.binding(rig.card)
    for change, outcome in ((vfio.bind, ON_VFIO), (vfio.restore, native)):
        await change(rig.host, rig.card)
        assert rig.binding(rig.card) == outcome
        rig.writes.clear()
        await change(rig.host, rig.card)
        assert rig.writes == []


async def test_the_first_bind_loads_vfio(rig):
    await modules.unload(rig.host, "vfio_pci")
    await vfio.bind(rig.host, rig.card)
    assert rig.binding(rig.card) == ON_VFIO


async def test_a_function_that_waits_for_the_module_is_bound_by_loading_it(rig):
    await modules.unload(rig.host, "vfio_pci")
    path = rig.function(rig.card).path
    await rig.host.set(f"{path}/driver_override", "vfio-pci")
    await rig.host.set(f"{path}/driver/unbind", rig.card)
    rig.writes.clear()
    await vfio.bind(rig.host, rig.card)
    assert (rig.binding(rig.card), rig.writes) == (ON_VFIO, [])


@pytest.mark.parametrize("then", [vfio.bind, vfio.restore])
@pytest.mark.parametrize("writes", [1, 2])
@pytest.mark.parametrize("first", [vfio.bind, vfio.restore])
async def test_killed_anywhere_it_resumes_in_either_direction(rig, first, writes, then):
    native = rig.binding(rig.crowded)
    if first is vfio.restore:
        await vfio.bind(rig.host, rig.crowded)
    limit = len(rig.writes) + writes

    def kill(path):
        if len(rig.writes) == limit:
            raise KilledError

    rig.before_write = kill
    with pytest.raises(KilledError):
        await first(rig.host, rig.crowded)
    limit = None
    await then(rig.host, rig.crowded)
    if then is vfio.bind:
        assert rig.function(rig.crowded).driver == "vfio-pci"
    else:
        assert rig.binding(rig.crowded) == native


async def test_a_refused_function_returns_to_its_driver(rig):
    native = rig.binding(rig.crowded)

    def refuse(path):
        if path.endswith("vfio-pci/bind"):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    rig.before_write = refuse
    with pytest.raises(HostError, match=rf"'{rig.crowded}' to \S+/vfio-pci/bind: .*EINVAL"):
        await vfio.bind(rig.host, rig.crowded)
    assert rig.binding(rig.crowded) == native


async def test_a_function_with_vfs_is_not_touched(rig):
    await sriov.set_vfs(rig.host, rig.divisible, 1)
    rig.writes.clear()
    with pytest.raises(HostError, match="while it has 1 VFs"):
        await vfio.bind(rig.host, rig.divisible)
    assert rig.writes == []


async def test_a_function_that_is_gone_is_named(rig):
    with pytest.raises(HostError, match=r"0000:ee:00\.0 is not on the PCI bus"):
        await vfio.bind(rig.host, "0000:ee:00.0")


async def test_the_nodes_exist_while_it_is_bound(rig):
    await vfio.bind(rig.host, rig.card)
    nodes = rig.nodes(rig.card)
    group = vfio.iommu_topology(rig.host, rig.function(rig.card)).group
    assert nodes["container"].numbers == (character_majors(rig.host)["misc"], 196)
    assert nodes["group"].path == f"/dev/vfio/{group}"
    for node in nodes.values():
        assert node_numbers(rig.host, node.path) == node.numbers
    await vfio.restore(rig.host, rig.card)
    assert rig.nodes(rig.card)["group"].numbers is None
    assert not rig.host.find(nodes["group"].path)


async def test_a_group_is_viable_only_once_every_function_has_left_the_host(rig):
    await vfio.bind(rig.host, rig.card)
    assert "not viable" in (await rig.probe(rig.card)).fault
    await vfio.bind(rig.host, rig.audio)
    assert await rig.probe(rig.card) == vfio.GroupProbeResult()


async def test_a_neighbour_with_no_driver_leaves_the_group_viable(rig):
    await vfio.bind(rig.host, rig.crowded)
    await rig.host.set(f"{rig.function(rig.stranger).path}/driver/unbind", rig.stranger)
    assert await rig.probe(rig.crowded) == vfio.GroupProbeResult()


async def test_an_open_group_is_busy_and_not_faulty(rig):
    await vfio.bind(rig.host, rig.divisible)
    assert await rig.probe(rig.divisible, tasks.probe_while_open) == vfio.GroupProbeResult(
        busy=True
    )


@contextlib.contextmanager
def held_as_by_a_vm(rig, address):
    set_iommu, set_container, get_device, type1v2 = 0x3B66, 0x3B68, 0x3B6A, 3
    with contextlib.ExitStack() as stack:
        container, group = (
            stack.enter_context(open(f"/host{rig.nodes(address)[key].path}", "r+b", buffering=0))
            for key in ("container", "group")
        )
        fcntl.ioctl(group, set_container, struct.pack("i", container.fileno()))
        fcntl.ioctl(container, set_iommu, type1v2)
        stack.callback(os.close, fcntl.ioctl(group, get_device, bytearray(f"{address}\0".encode())))
        yield


async def test_an_unbind_waits_for_a_vm_but_the_agent_need_not(real_kernel, rig, monkeypatch):
    native = rig.binding(rig.divisible)
    await vfio.bind(rig.host, rig.divisible)
    assert locked_attributes.latest(rig.host, rig.divisible, "sriov_numvfs") == "0"
    with held_as_by_a_vm(rig, rig.divisible), monkeypatch.context() as patch:
        restoring = asyncio.create_task(vfio.restore(rig.host, rig.divisible))
        await until(lambda: rig.function(rig.divisible).driver is None)
        # The kernel now holds the device's lock. Nothing that the agent reads may wait for it.
        assert vfio.iommu_topology(rig.host, rig.function(rig.divisible)).group is not None
        assert (
            locked_attributes.latest(rig.host, rig.divisible, "sriov_numvfs") == "0"
        )  # as last seen
        assert not restoring.done()
        restoring.cancel()
        patch.setattr(locked_attributes, "LOCK_TIMEOUT", 0.1)
        with pytest.raises(HostError, match="has not finished an earlier change"):
            await sriov.set_vfs(rig.host, rig.divisible, 1)
    await vfio.restore(rig.host, rig.divisible)
    assert rig.binding(rig.divisible) == native


async def test_a_function_whose_id_the_host_gave_to_vfio(real_kernel, rig):
    function = rig.function(rig.divisible)
    ids = f"{function.vendor_id:04x} {function.device_hex}"
    await vfio.bind(rig.host, rig.divisible)
    await rig.host.set("/sys/bus/pci/drivers/vfio-pci/new_id", ids)
    # The first driver to be loaded is asked first, and such hosts load VFIO early.
    await modules.unload(rig.host, function.driver)
    await modules.load(rig.host, function.driver)
    try:
        with pytest.raises(HostError, match=r"remove it from `vfio-pci\.ids`"):
            await vfio.restore(rig.host, rig.divisible)
    finally:
        await rig.host.set("/sys/bus/pci/drivers/vfio-pci/remove_id", ids)
