import pytest

from gpusteward.host import pci, sriov, vfio
from gpusteward.host.base import HostError


async def test_any_count_is_reached_from_any_other(rig):
    for count, written in ((2, ["2"]), (2, []), (3, ["0", "3"]), (0, ["0"]), (0, [])):
        rig.writes.clear()
        await sriov.set_vfs(rig.host, rig.divisible, count)
        assert [text for _, text in rig.writes] == written
        vfs = [rig.function(vf) for vf in pci.virtual_functions(rig.host, rig.divisible)]
        assert [(vf.parent, vf.reachable) for vf in vfs] == [(rig.divisible, True)] * count
        assert rig.function(rig.divisible).enabled_vfs == count


async def test_a_bad_count_leaves_the_vfs_that_exist(rig):
    await sriov.set_vfs(rig.host, rig.divisible, 1)
    rig.writes.clear()
    for count in (200, -1):
        with pytest.raises(HostError, match=rf"can have 0 to \d+ VFs, not {count}"):
            await sriov.set_vfs(rig.host, rig.divisible, count)
    with pytest.raises(HostError, match="does not offer SR-IOV"):
        await sriov.set_vfs(rig.host, rig.audio, 1)
    assert rig.writes == []


async def test_a_function_on_vfio_cannot_be_divided(rig):
    await vfio.bind(rig.host, rig.divisible)
    with pytest.raises(HostError, match=r"ENOENT.*cannot configure SR-IOV"):
        await sriov.set_vfs(rig.host, rig.divisible, 1)


async def test_a_vf_goes_to_a_vm_by_itself(rig):
    await sriov.set_vfs(rig.host, rig.divisible, 2)
    first, second = pci.virtual_functions(rig.host, rig.divisible)
    native = [rig.binding(address) for address in (rig.divisible, first, second)]
    for address in (rig.divisible, first):
        topology = vfio.iommu_topology(rig.host, rig.function(address))
        assert (topology.companions, topology.neighbours) == ((), ())
    await vfio.bind(rig.host, first)
    assert await rig.probe(first) == vfio.GroupProbeResult()
    await vfio.restore(rig.host, first)
    assert [rig.binding(address) for address in (rig.divisible, first, second)] == native


async def test_removing_vfs_removes_their_nodes_and_overrides(rig):
    await sriov.set_vfs(rig.host, rig.divisible, 1)
    (vf,) = pci.virtual_functions(rig.host, rig.divisible)
    native = rig.binding(vf)
    await vfio.bind(rig.host, vf)
    node = rig.nodes(vf)["group"].path
    await sriov.set_vfs(rig.host, rig.divisible, 2)
    assert (rig.binding(vf), rig.host.find(node)) == (native, None)
