"""Serves the device plugin API for one resource, and registers it with the kubelet."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.server import Server, Stream

from gpusteward.kubelet import rpc
from gpusteward.kubelet.proto import deviceplugin_pb2 as wire
from gpusteward.kubelet.proto.deviceplugin_grpc import DevicePluginBase, RegistrationStub
from gpusteward.kubelet.types import AllocateResponse, ListedDevice

KUBELET_SOCKET = "kubelet.sock"
SOCKET_PREFIX = "gpusteward-"

_OPTIONS = wire.DevicePluginOptions(
    pre_start_required=True, get_preferred_allocation_available=True
)


class Allocator(Protocol):
    """Answers the kubelet's calls for every resource."""

    def objection(self, resource: str, ids: Sequence[str], *, held: bool) -> str:
        """Say why a pod may not be given these devices now or, if `held`, use them."""

    async def pre_start(self, resource: str, ids: Sequence[str]) -> str:
        """Say why a container may not start now. It may wait, within the kubelet's deadline."""

    def shares_devices(self, resource: str, ids: Collection[str]) -> bool:
        """Whether any of another plugin's ids means a device that is offered as this resource."""

    def allocate(self, ids: Sequence[str]) -> AllocateResponse:
        """Hand these ids out, and return the response for their container."""

    def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Choose `size` of the available ids, with the `required` ids among them."""


class DevicePlugin(DevicePluginBase):
    """One resource's gRPC server, with the device list that it streams to the kubelet."""

    def __init__(
        self, resource: str, folder: Path, allocator: Allocator, wake: Callable[[], None]
    ) -> None:
        self.resource = resource
        self.devices: tuple[ListedDevice, ...] = ()
        self.revision = ""  # new for each list and each registration
        self.ever_listed: set[str] = set()
        self.asked_for_foreign_ids = False  # the kubelet has another plugin's list for it
        # A digest, because socket paths are limited to 108 bytes and resource names are long.
        self._stem = SOCKET_PREFIX + hashlib.sha256(resource.encode()).hexdigest()[:8]
        self._folder = folder
        self._socket = self._new_socket()
        self._allocator = allocator
        self._wake = wake
        self._server: Server | None = None
        self._watchers: set[asyncio.Event] = set()
        self._watched = asyncio.Event()
        self._unwatched = asyncio.Event()
        self._unwatched.set()

    @property
    def connected(self) -> bool:
        """Whether the kubelet watches the list, and the socket is still there.

        A starting kubelet deletes every plugin's socket, as a sign to register again.
        """
        return bool(self._watchers) and self._socket.exists()

    def publish(self, devices: tuple[ListedDevice, ...]) -> None:
        """Send a device list to the kubelet, if it differs from the last."""
        if devices != self.devices:
            self.devices, self.revision = devices, secrets.token_hex(4)
            self.ever_listed.update(device.id for device in devices)
            for watcher in self._watchers:
                watcher.set()

    async def register(self) -> None:
        """Serve on a new socket until the kubelet watches it. Call it through `rpc.call`."""
        await self.close()
        self.revision = secrets.token_hex(4)
        self._watched.clear()
        self.asked_for_foreign_ids = False
        for left_behind in self._folder.glob(f"{self._stem}*"):  # by an agent that was killed
            left_behind.unlink(missing_ok=True)
        self._socket = self._new_socket()
        server = Server([self])
        await server.start(path=str(self._socket))
        self._server = server
        request = wire.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=self.resource,
            options=_OPTIONS,
        )
        async with Channel(path=str(self._socket.with_name(KUBELET_SOCKET))) as channel:
            await RegistrationStub(channel).Register(request)
            await self._watched.wait()

    def _new_socket(self) -> Path:
        """Return a socket path that has not been used before.

        From 1.37, the kubelet refuses a path until it has seen the last connection to it end.
        """
        return self._folder / f"{self._stem}-{secrets.token_hex(3)}.sock"

    async def close(self) -> None:
        """End the kubelet's streams, stop the server and remove its socket."""
        if server := self._server:
            self._server = None
            # Closing the server would leave the streams open, and the kubelet would not notice.
            for watcher in self._watchers:
                watcher.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rpc.STOP_TIMEOUT):
                    await self._unwatched.wait()
            await rpc.stop(server)
            self._socket.unlink(missing_ok=True)

    async def GetDevicePluginOptions(
        self, stream: Stream[wire.Empty, wire.DevicePluginOptions]
    ) -> None:
        await rpc.receive(stream)
        await stream.send_message(_OPTIONS)

    async def ListAndWatch(self, stream: Stream[wire.Empty, wire.ListAndWatchResponse]) -> None:
        await rpc.receive(stream)
        changed, server = asyncio.Event(), self._server
        self._watchers.add(changed)
        self._unwatched.clear()
        try:
            while server and server is self._server:
                changed.clear()
                devices = [_device_message(device) for device in self.devices]
                await stream.send_message(wire.ListAndWatchResponse(devices=devices))
                self._watched.set()
                await changed.wait()
        finally:
            self._watchers.remove(changed)
            if not self._watchers:
                self._unwatched.set()
            self._wake()

    async def GetPreferredAllocation(
        self, stream: Stream[wire.PreferredAllocationRequest, wire.PreferredAllocationResponse]
    ) -> None:
        response = wire.PreferredAllocationResponse()
        for request in (await rpc.receive(stream)).container_requests:
            ids = self._allocator.prefer(
                request.available_ids, request.must_include_ids, request.allocation_size
            )
            response.container_responses.add(ids=ids)
        await stream.send_message(response)

    async def Allocate(self, stream: Stream[wire.AllocateRequest, wire.AllocateResponse]) -> None:
        response = wire.AllocateResponse()
        for request in (await rpc.receive(stream)).container_requests:
            if not self.ever_listed.issuperset(request.ids):
                self.asked_for_foreign_ids = True
                self._wake()
            _refuse(self._allocator.objection(self.resource, request.ids, held=False))
            response.container_responses.append(
                _response_message(self._allocator.allocate(request.ids))
            )
        await stream.send_message(response)

    async def PreStartContainer(
        self, stream: Stream[wire.PreStartContainerRequest, wire.PreStartContainerResponse]
    ) -> None:
        # A restarted container gets no new Allocate, so this is the only gate.
        _refuse(await self._allocator.pre_start(self.resource, (await rpc.receive(stream)).ids))
        await stream.send_message(wire.PreStartContainerResponse())


def _refuse(objection: str) -> None:
    if objection:
        raise GRPCError(Status.FAILED_PRECONDITION, objection)


def _device_message(listed: ListedDevice) -> wire.Device:
    device = wire.Device(id=listed.id, health="Healthy" if listed.healthy else "Unhealthy")
    if listed.numa_node is not None:
        device.topology.nodes.add(id=listed.numa_node)
    return device


def _response_message(response: AllocateResponse) -> wire.ContainerAllocateResponse:
    return wire.ContainerAllocateResponse(
        envs=response.env,
        devices=[
            wire.DeviceSpec(
                container_path=node.path, host_path=node.source, permissions=response.permissions
            )
            for node in response.nodes
        ],
        mounts=[
            wire.Mount(container_path=mount.path, host_path=mount.source, read_only=mount.read_only)
            for mount in response.mounts
        ],
        cdi_devices=[wire.CDIDevice(name=name) for name in response.cdi_devices],
    )
