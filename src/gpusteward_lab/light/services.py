"""The kubelet's gRPC services for device plugins and monitors: registration and pod resources."""

import asyncio
import re
import socket
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server, Stream

from gpusteward.kubelet.proto import podresources_pb2 as pb
from gpusteward.kubelet.proto.deviceplugin_grpc import RegistrationBase
from gpusteward.kubelet.proto.deviceplugin_pb2 import Empty, RegisterRequest
from gpusteward.kubelet.proto.podresources_grpc import PodResourcesListerBase
from gpusteward_lab.light.plugin import PluginError

DeviceIds = Mapping[str, Iterable[str]]  # by resource
Claimed = Callable[[], Mapping[str, Mapping[str, Iterable[pb.DynamicResource]]]]
_RESOURCE_NAME = re.compile(r"[a-z0-9.-]+/[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


def is_extended_resource(name: str) -> bool:
    """Return whether a device plugin may register a resource of this name."""
    return bool(_RESOURCE_NAME.fullmatch(name)) and "kubernetes.io/" not in name


class Registration(RegistrationBase):
    """The service at which device plugins register."""

    def __init__(self, connect: Callable[[str, str], Awaitable[None]]) -> None:
        self._connect = connect

    async def Register(self, stream: Stream[RegisterRequest, Empty]) -> None:
        request = await stream.recv_message()
        assert request is not None
        if request.version != "v1beta1":
            raise GRPCError(Status.UNKNOWN, f"API version {request.version!r} is not supported")
        if not is_extended_resource(request.resource_name):
            raise GRPCError(Status.UNKNOWN, f"resource name {request.resource_name!r} is invalid")
        try:
            # The kubelet dials back before it answers, so the plugin must be serving already.
            await self._connect(request.resource_name, request.endpoint)
        except PluginError as error:
            raise GRPCError(Status.UNKNOWN, f"failed to dial device plugin: {error}") from error
        await stream.send_message(Empty())


class RateLimit:
    """The token bucket that all clients of the pod resources API share."""

    RATE, BURST = 100, 10

    def __init__(self) -> None:
        self._tokens = float(self.BURST)
        self._counted_at = asyncio.get_running_loop().time()

    def admit(self) -> None:
        """Take a token, or raise the kubelet's error for a call that is rate limited."""
        now = asyncio.get_running_loop().time()
        self._tokens = min(self.BURST, self._tokens + (now - self._counted_at) * self.RATE)
        self._counted_at = now
        if self._tokens < 1:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "rejected by rate limit")
        self._tokens -= 1


class PodResources(PodResourcesListerBase):
    """The service that lists the allocatable devices, and which pod has which."""

    def __init__(
        self,
        held: Callable[[], Mapping[str, Mapping[str, DeviceIds]]],
        allocatable: Callable[[], DeviceIds],
        claimed: Claimed,
    ) -> None:
        """`held` and `claimed` give devices by `namespace/name` of the pod, then by container."""
        self._held = held
        self._claimed = claimed
        self._allocatable = allocatable
        self._limit = RateLimit()

    async def List(
        self, stream: Stream[pb.ListPodResourcesRequest, pb.ListPodResourcesResponse]
    ) -> None:
        await stream.recv_message()
        self._limit.admit()
        response = pb.ListPodResourcesResponse()
        claimed = self._claimed()
        for pod, containers in self._held().items():
            namespace, name = pod.split("/")
            entry = response.pod_resources.add(name=name, namespace=namespace)
            for container, ids in containers.items():
                claims = claimed.get(pod, {}).get(container, ())
                entry.containers.add(
                    name=container, devices=_entries(ids), dynamic_resources=claims
                )
        await stream.send_message(response)

    async def GetAllocatableResources(
        self, stream: Stream[pb.AllocatableResourcesRequest, pb.AllocatableResourcesResponse]
    ) -> None:
        await stream.recv_message()
        self._limit.admit()
        devices = _entries(self._allocatable())
        await stream.send_message(pb.AllocatableResourcesResponse(devices=devices))


def _entries(ids: DeviceIds) -> list[pb.ContainerDevices]:
    """Give each device an entry of its own, as the kubelet does though the type allows a list."""
    return [
        pb.ContainerDevices(resource_name=resource, device_ids=[device_id])
        for resource in ids
        for device_id in ids[resource]
    ]


class Listener(socket.socket):
    """Serves one service, and can hang up on its clients as a process that ends does."""

    def __init__(self, path: Path, service: Registration | PodResources) -> None:
        super().__init__(socket.AF_UNIX)
        self._path = path
        self._server = Server([service])
        self._clients: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    async def start(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        self.bind(str(self._path))
        await self._server.start(sock=self)

    def accept(self) -> tuple[socket.socket, Any]:
        client, address = super().accept()
        self._clients.add(client)
        return client, address

    def stop(self) -> None:
        self._server.close()  # This alone would go on answering those who are connected.
        for client in self._clients:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
