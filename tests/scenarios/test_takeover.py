"""Taking a node over from a vendor's operator, under running pods."""

import os
import socket

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node_operands import Build
from gpusteward.api.profile import PASSTHROUGH
from gpusteward.kubelet.device_plugin import SOCKET_PREFIX, DevicePlugin
from gpusteward.kubelet.types import AllocateResponse, ListedDevice
from gpusteward_lab.light.devices import AdmissionError
from tests.healing import DRIVER, GPU


class PermissiveAllocator:
    def objection(self, resource, ids, *, held):
        return ""

    async def pre_start(self, resource, ids):
        return ""

    def allocate(self, ids):
        return AllocateResponse()

    def prefer(self, available, required, size):
        return list(available)[:size]


def vendor_plugin(resource, socket_name, ids_of):
    """Start the vendor's plugin, and give a pod one of its devices."""

    async def prepare(node):
        node.other_plugin = DevicePlugin(
            resource, node.options.plugin_dir, PermissiveAllocator(), lambda: None
        )
        node.other_plugin._new_socket = lambda: node.options.plugin_dir / socket_name
        node.other_plugin.publish(
            tuple(ListedDevice(id, True, None) for id in ids_of(node.machine.gpus))
        )
        await node.other_plugin.register()
        await node.kubelet.until(lambda: node.kubelet.healthy(resource))
        await node.kubelet.admit("job", {resource: 1})

    return prepare


PLUGINS = {
    "t4:2": (GPU, "nvidia-gpu.sock", lambda gpus: [gpus[1].uuid]),
    "mi210:2": ("amd.com/gpu", "amd.com_gpu", lambda gpus: [gpus[1].address]),
    "flex-170:2": (
        "gpu.intel.com/i915",
        "gpu.intel.com-i915.sock",
        lambda gpus: [f"card{gpus[1].drm[0].card}-0"],
    ),
}


@pytest.mark.parametrize("hardware", PLUGINS)
async def test_a_pod_keeps_its_gpu_and_nobody_else_is_given_it(bench, hardware):
    resource = PLUGINS[hardware][0]
    node = await bench(hardware, prepare=vendor_plugin(*PLUGINS[hardware]))
    await node.waits("AnotherPlugin")
    await node.other_plugin.close()
    await node.until(lambda: node.status.state == "success")
    assert [gpu.holders for gpu in node.status.gpus] == [(), ("default/job",)]

    await node.kubelet.admit("next", {resource: 1})
    await node.until(lambda: node.status.gpus[0].holders == ("default/next",))
    assert (node.disruptions, node.machine.journal) == ([], [])


async def test_a_gpu_that_a_pod_has_by_its_index_is_not_changed_under_it(bench):
    node = await bench("t4:2", prepare=vendor_plugin(GPU, "nvidia-gpu.sock", lambda _: ["1"]))
    await node.waits("AnotherPlugin")
    await node.other_plugin.close()
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    assert "default/job" in await node.waits("Emptying")
    assert node.bindings() == ["nvidia", "nvidia"]


async def test_nothing_is_offered_twice_under_two_names(bench):
    plugin = vendor_plugin(
        "nvidia.com/gpu.shared", "other.sock", lambda gpus: [f"{gpus[0].uuid}::0"]
    )
    node = await bench("t4", prepare=plugin)
    await node.waits("AnotherPlugin")
    assert not node.kubelet.healthy(GPU)
    await node.other_plugin.close()
    assert "default/job" in await node.waits("Held")
    assert not node.kubelet.healthy(GPU)
    node.kubelet.release("job")
    await node.until(lambda: node.kubelet.healthy(GPU))


async def test_another_operators_driver_container_serves_until_it_is_stopped(bench):
    async def prepare(node):
        node.machine.start_driver("compute", version="550.1")

    build = Build(DRIVER.name, "ours", "580.20.02", "digest")
    node = await bench("t4,driver=container", prepare=prepare, operands=(DRIVER,), builds=(build,))
    status = await node.settled("1/1")
    await node.kubelet.admit("job", {GPU: 1})
    await node.more_passes()
    assert (node.driver_starts, node.disruptions, node.machine.journal) == (0, [], [])
    assert "another nvidia driver container serves" in status.warnings[0]

    node.machine.stop_driver(killed=True)
    await node.until(lambda: node.status.ask and node.status.ask.pods == ("default/job",))
    node.kubelet.release("job")
    await node.until(lambda: (node.status.state, node.driver_starts) == ("success", 1))
    assert node.status.gpus[0].driver_version == build.version


@pytest.fixture
async def displace(bench):
    """Return a function that has another plugin register after us, beside an unrelated plugin."""

    async def start(*, unrelated_is_old, keeps_endpoints=True):
        node = await bench("t4")
        node.kubelet.keeps_endpoints = keeps_endpoints
        await node.settled()
        unrelated.bind(str(node.options.plugin_dir / "kubevirt-kvm.sock"))
        unrelated.listen(socket.SOMAXCONN)
        if unrelated_is_old:
            os.utime(unrelated.getsockname(), (0, 0))
        await vendor_plugin(GPU, "nvidiaGPU-1.sock", lambda _: ["nvidia0"])(node)
        node.kubelet.release("job")
        assert "nvidiaGPU-1.sock" in await node.waits("AnotherPlugin")
        return node

    with socket.socket(socket.AF_UNIX) as unrelated:
        yield start


async def serves_again(node):
    await node.until(lambda: node.status.state == "success")
    assert (await node.kubelet.admit("next", {GPU: 1})).ids == {GPU: [node.machine.gpus[0].uuid]}


@pytest.mark.parametrize("keeps_endpoints", [False, True])
async def test_an_unrelated_plugin_is_not_taken_for_a_competitor_that_has_gone(
    displace, keeps_endpoints
):
    node = await displace(unrelated_is_old=True, keeps_endpoints=keeps_endpoints)
    assert "kubevirt" not in node.condition("Settled").message
    await node.other_plugin.close()
    await serves_again(node)


async def test_a_call_with_the_competitors_ids_shows_that_it_has_gone(displace):
    node = await displace(unrelated_is_old=False)
    await node.other_plugin.close()
    await node.until(lambda: "nvidiaGPU" not in node.condition("Settled").message)
    await node.more_passes()
    assert node.kubelet.healthy(GPU) == ["nvidia0"]
    with pytest.raises(AdmissionError, match="nvidia0 is not a"):
        await node.kubelet.admit("refused", {GPU: 1})
    await serves_again(node)


async def test_each_registration_has_a_new_socket_and_the_old_ones_are_removed(bench):
    def sockets():
        return list(node.options.plugin_dir.glob(f"{SOCKET_PREFIX}*"))

    node = await bench("t4")
    node.kubelet.keeps_endpoints = True
    await node.settled()
    [first] = sockets()
    await node.stop()
    first.touch()  # as an agent that is killed leaves it
    node.start()
    await serves_again(node)
    [second] = sockets()
    assert second != first
