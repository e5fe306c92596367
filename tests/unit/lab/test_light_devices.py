"""The stand-in device manager, against a small plugin of the test's own."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import pytest
from grpclib.client import Channel
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server

from gpusteward.kubelet.proto import deviceplugin_grpc, podresources_grpc, podresources_pb2
from gpusteward.kubelet.proto import deviceplugin_pb2 as pb
from gpusteward_lab.light.devices import AdmissionError, DeviceManager, PluginError

GPU = "example.com/gpu"


class LastFirstPlugin(deviceplugin_grpc.DevicePluginBase):
    def __init__(self):
        self.lists = asyncio.Queue()

    async def GetDevicePluginOptions(self, stream):
        await stream.send_message(
            pb.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
        )

    async def ListAndWatch(self, stream):
        while (health := await self.lists.get()) is not None:
            devices = [pb.Device(id=device_id, health=state) for device_id, state in health.items()]
            await stream.send_message(pb.ListAndWatchResponse(devices=devices))

    async def GetPreferredAllocation(self, stream):
        (request,) = (await stream.recv_message()).container_requests
        ids = sorted(request.available_ids)[-request.allocation_size :]
        await stream.send_message(
            pb.PreferredAllocationResponse(container_responses=[{"ids": ids}])
        )

    async def Allocate(self, stream):
        (request,) = (await stream.recv_message()).container_requests
        answer = {"envs": {"IDS": ",".join(request.ids)}}
        await stream.send_message(pb.AllocateResponse(container_responses=[answer]))

    async def PreStartContainer(self, stream):
        if "a" in (await stream.recv_message()).ids:
            raise GRPCError(Status.FAILED_PRECONDITION, "a is not ready")
        await stream.send_message(pb.PreStartContainerResponse())


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as path:  # short enough for socket addresses
        yield Path(path)


@pytest.fixture
async def manager(folder):
    async with DeviceManager(folder / "plugins", folder / "pods") as started:
        yield started


async def register(folder, **changes):
    request = {"version": "v1beta1", "endpoint": "gpu.sock", "resource_name": GPU} | changes
    async with Channel(path=str(folder / "plugins/kubelet.sock")) as channel:
        await deviceplugin_grpc.RegistrationStub(channel).Register(pb.RegisterRequest(**request))


@pytest.fixture
async def plugin(folder, manager):
    plugin = LastFirstPlugin()
    with contextlib.closing(Server([plugin])) as server:
        await server.start(path=str(folder / "plugins/gpu.sock"))
        await register(folder)
        plugin.lists.put_nowait({"a": "Healthy", "b": "Healthy", "c": "Unhealthy"})
        await manager.until(lambda: manager.history)
        yield plugin


async def test_allocates_the_preferred_healthy_device(manager, plugin):
    allocation = await manager.admit("train", {GPU: 1, "other.example/thing": 1})
    assert allocation.ids == {GPU: ["b"]}
    assert allocation.answer.envs == {"IDS": "b"}
    assert manager.counts() == {GPU: (3, 2)}


async def test_a_device_is_held_until_its_pod_is_released(manager, plugin):
    await manager.admit("first", {GPU: 1})
    with pytest.raises(AdmissionError, match="Requested: 2, Available: 1"):
        await manager.admit("second", {GPU: 2})
    manager.release("first")
    assert (await manager.admit("second", {GPU: 2})).ids == {GPU: ["a", "b"]}


async def test_pre_start_can_refuse(manager, plugin):
    await manager.admit("train", {GPU: 2})
    with pytest.raises(PluginError, match="a is not ready"):
        await manager.pre_start("train")


async def test_pod_resources_omit_init_containers_and_unhealthy_devices(folder, manager, plugin):
    await manager.admit("ml/train", {GPU: 2}, "prepare", init=True)
    await manager.admit("ml/train", {GPU: 1})
    async with Channel(path=str(folder / "pods/kubelet.sock")) as channel:
        stub = podresources_grpc.PodResourcesListerStub(channel)
        (pod,) = (await stub.List(podresources_pb2.ListPodResourcesRequest())).pod_resources
        offered = await stub.GetAllocatableResources(podresources_pb2.AllocatableResourcesRequest())
    assert (pod.namespace, pod.name, [c.name for c in pod.containers]) == ("ml", "train", ["main"])
    assert pod.containers[0].devices[0].device_ids == ["a"]
    assert [entry.device_ids for entry in offered.devices] == [["a"], ["b"]]


async def test_capacity_lingers_unhealthy_after_a_plugin_disconnects(manager, plugin):
    plugin.lists.put_nowait(None)
    await manager.until(lambda: not manager.healthy(GPU))
    assert manager.counts() == {GPU: (3, 0)}


async def test_a_restart_wipes_sockets_and_devices(folder, manager, plugin):
    await manager.restart()
    assert [path.name for path in (folder / "plugins").iterdir()] == ["kubelet.sock"]
    assert manager.counts() == {GPU: (0, 0)}
    with pytest.raises(AdmissionError, match="no healthy devices present"):
        await manager.admit("train", {GPU: 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "v2"}, "not supported"),
        ({"resource_name": "gpu"}, "invalid"),
        ({"endpoint": "absent.sock"}, "failed to dial"),
    ],
)
async def test_refuses_a_bad_registration(folder, manager, changes, message):
    with pytest.raises(GRPCError, match=message):
        await register(folder, **changes)
