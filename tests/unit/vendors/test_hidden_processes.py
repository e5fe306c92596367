"""A host whose pods share a PID namespace that leaves out its own services, as on Talos 1.14."""

import pytest

from gpusteward.host import vfio
from gpusteward.host.base import HostError
from gpusteward.host.devices import node_numbers
from gpusteward.host.holders import holders
from gpusteward_lab.hardware.file_tree import Link

SMI = "/usr/bin/nvidia-smi"


@pytest.fixture
def node(rig):
    node = rig("a10")
    gpu = [node_numbers(node.host, "/dev/nvidia0")]
    assert [process.name for process in holders(node.host, gpu)] == ["nvidia-persiste"]
    node.machine.override("/proc/1/ns/pid", Link("pid:[4026532500]"))
    assert holders(node.host, gpu) == []
    return node


async def test_the_persistence_daemon_is_made_to_let_go_although_it_is_not_seen(node):
    await node.vendor.driver_manager.release(node.context, node.function())
    await vfio.bind(node.host, node.function().address)
    assert vfio.is_vfio(node.function().driver)


async def test_a_gpu_is_not_released_if_the_daemon_could_not_be_told(node):
    node.machine.override(SMI, None)
    with pytest.raises(HostError, match=r"nvidia-persistenced may have .* open.*nvidia-smi"):
        await node.vendor.driver_manager.release(node.context, node.function())


async def test_a_daemon_that_is_seen_to_have_let_go_is_no_obstacle(rig):
    node = rig("a10")
    await node.vendor.driver_manager.release(node.context, node.function())
    node.machine.override(SMI, None)
    await node.vendor.driver_manager.release(node.context, node.function())
    await vfio.bind(node.host, node.function().address)
    assert vfio.is_vfio(node.function().driver)
