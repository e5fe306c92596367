"""The kubelet's connection to one device plugin."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from gpusteward.kubelet.proto import deviceplugin_pb2 as pb
from gpusteward.kubelet.proto.deviceplugin_grpc import DevicePluginStub

_CONNECT_TIMEOUT = 10
_PRE_START_TIMEOUT = 30


class PluginError(Exception):
    """A call to a plugin failed."""


class Device(NamedTuple):
    """One entry of a plugin's list."""

    healthy: bool
    numa_nodes: tuple[int, ...] = ()


class Plugin:
    """A client of the device plugin API. Its calls raise PluginError."""

    def __init__(self, socket: Path) -> None:
        self._channel = Channel(path=str(socket))
        self._stub = DevicePluginStub(self._channel)
        self._closed = False
        self._options = pb.DevicePluginOptions()

    async def connect(self) -> None:
        # The kubelet asks for the options; those in the registration are ignored.
        with self._translating_errors():
            get_options = self._stub.GetDevicePluginOptions
            self._options = await get_options(pb.Empty(), timeout=_CONNECT_TIMEOUT)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    async def watch(self, on_list: Callable[[dict[str, Device]], None]) -> None:
        """Report each list of devices until the stream ends."""
        with self._translating_errors():
            async with self._stub.ListAndWatch.open() as stream:
                await stream.send_message(pb.Empty(), end=True)
                async for response in stream:
                    on_list({device.id: _device(device) for device in response.devices})

    async def prefer(self, available: Sequence[str], kept: Sequence[str], size: int) -> list[str]:
        """Return the plugin's preferred devices, or none if it has no such call."""
        if not self._options.get_preferred_allocation_available:
            return []
        request = pb.ContainerPreferredAllocationRequest(
            available_ids=available, must_include_ids=kept, allocation_size=size
        )
        with self._translating_errors():
            response = await self._stub.GetPreferredAllocation(
                pb.PreferredAllocationRequest(container_requests=[request])
            )
        return list(response.container_responses[0].ids) if response.container_responses else []

    async def allocate(self, ids: Sequence[str]) -> pb.ContainerAllocateResponse:
        request = pb.AllocateRequest(container_requests=[pb.ContainerAllocateRequest(ids=ids)])
        with self._translating_errors():
            response: pb.AllocateResponse = await self._stub.Allocate(request)
        if not response.container_responses:
            raise PluginError("no containers return in allocation response")
        return response.container_responses[0]

    async def pre_start(self, ids: Sequence[str]) -> None:
        if self._options.pre_start_required:
            with self._translating_errors():
                request = pb.PreStartContainerRequest(ids=ids)
                await self._stub.PreStartContainer(request, timeout=_PRE_START_TIMEOUT)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        if self._closed:  # grpclib would dial again, which the kubelet never does.
            raise PluginError("the plugin's endpoint has stopped")
        try:
            yield
        except GRPCError as error:
            raise PluginError(
                f"rpc error: code = {error.status.name} desc = {error.message}"
            ) from error
        except (OSError, ProtocolError, StreamTerminatedError) as error:
            raise PluginError(str(error) or type(error).__name__) from error


def _device(device: pb.Device) -> Device:
    return Device(device.health == "Healthy", tuple(node.id for node in device.topology.nodes))
