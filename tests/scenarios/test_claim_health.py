"""What the kubelet is told about the health of claimed devices."""

import asyncio
import contextlib

import pytest
from grpclib.client import Channel

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import PASSTHROUGH, Rule
from gpusteward.kubelet import health
from gpusteward.kubelet.proto import health_alpha_grpc, health_grpc, registration_pb2
from gpusteward.kubelet.proto.health_pb2 import HealthStatus, NodeWatchResourcesRequest
from gpusteward.kubelet.proto.registration_grpc import RegistrationStub
from tests.healing import OFF

STUBS = {
    "v1.DRAResourceHealth": health_grpc.DRAResourceHealthStub,
    "v1alpha1.DRAResourceHealth": health_alpha_grpc.DRAResourceHealthStub,
}


@contextlib.asynccontextmanager
async def watching(node, service="v1alpha1.DRAResourceHealth"):
    """Open the stream as a kubelet does, if the registration names the service."""
    [socket] = node.options.registry_dir.iterdir()
    async with Channel(path=str(socket)) as channel:
        info = await RegistrationStub(channel).GetInfo(registration_pb2.InfoRequest())
        assert service in info.supported_versions
        async with STUBS[service](channel).NodeWatchResources.open() as stream:
            await stream.send_message(NodeWatchResourcesRequest(), end=True)
            yield stream
            await stream.cancel()


async def next_with_status(stream, status):
    """Return the one device of the next message in which it has this status."""
    async with asyncio.timeout(8):  # sooner than the list is sent again
        async for message in stream:
            if [HealthStatus.Name(device.health) for device in message.devices] == [status]:
                return message.devices[0]
    pytest.fail("the stream has ended")


@pytest.mark.parametrize("service", STUBS)
async def test_a_claimed_device_is_reported_again_and_again(dra_bench, monkeypatch, service):
    monkeypatch.setattr(health, "RESEND_INTERVAL", 0.01)
    node = await dra_bench("t4:2")
    name = min(node.api.shown)
    await node.prepare("train", name)
    async with watching(node, service) as stream:
        for _ in range(3):
            device = (await next_with_status(stream, "HEALTHY")).device
            assert (device.pool_name, device.device_name) == ("n", name)


@pytest.mark.parametrize("rule", [Rule(), Rule(mig=Mig(on_demand=True))], ids=["whole", "MIG"])
@pytest.mark.parametrize(
    ("fault", "gpu", "status", "words"),
    [
        ("xid:48", 0, "UNHEALTHY", "48"),
        ("off-bus", 0, "UNHEALTHY", "bus"),
        ("library-missing", None, "UNKNOWN", "libcuda"),
    ],
)
async def test_only_a_fault_of_the_gpu_makes_it_unhealthy(
    dra_bench, rule, fault, gpu, status, words
):
    node = await dra_bench("h100", rule, healing=OFF)
    await node.prepare("train", min(node.api.shown))
    async with watching(node) as stream:
        await next_with_status(stream, "HEALTHY")
        node.machine.fault(fault, gpu)
        while words not in (await next_with_status(stream, status)).message:
            pass


async def test_a_device_that_is_being_emptied_stays_healthy(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("train", *node.api.shown)
    node.amend(purpose=DesiredConfig(PASSTHROUGH, default_allocation="dra"))
    await node.waits("Emptying")
    assert not node.api.shown
    async with watching(node) as stream:
        [device] = (await stream.recv_message()).devices
    assert device.health == HealthStatus.HEALTHY
