"""Serves the DRA plugin API, through which the kubelet has claims prepared and unprepared."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from grpclib.server import Server, Stream

from gpusteward.api.resources import DRA_DRIVER
from gpusteward.clock import Clock
from gpusteward.kubelet import health, rpc
from gpusteward.kubelet.proto import dra_pb2 as wire
from gpusteward.kubelet.proto import registration_pb2 as registry
from gpusteward.kubelet.proto.dra_grpc import DRAPluginBase
from gpusteward.kubelet.proto.registration_grpc import RegistrationBase
from gpusteward.kubelet.types import ClaimRef, PreparedDevice

# With no endpoint named, the kubelet looks for the plugin on the socket of its registration.
_INFO = registry.PluginInfo(
    type="DRAPlugin", name=DRA_DRIVER, supported_versions=["v1.DRAPlugin", *health.SERVICES]
)
# A kubelet that has not called within this time has missed the socket, or has refused it.
_REGISTRATION_TIMEOUT = 10.0


class PrepareError(Exception):
    """A claim cannot be prepared. The kubelet shows the message on the pod, and tries again."""


class Preparer(Protocol):
    """Answers the kubelet's calls about claims."""

    async def prepare(self, ref: ClaimRef) -> Sequence[PreparedDevice]:
        """Return a claim's devices once a container can use them. Raises PrepareError."""

    def unprepare(self, ref: ClaimRef) -> None:
        """Take a claim's devices back."""


class _Registration(RegistrationBase):
    """The service that the kubelet's plugin watcher calls when it finds the socket."""

    def __init__(self, on_status: Callable[[registry.RegistrationStatus], None]) -> None:
        self._on_status = on_status

    async def GetInfo(self, stream: Stream[registry.InfoRequest, registry.PluginInfo]) -> None:
        await rpc.receive(stream)
        await stream.send_message(_INFO)

    async def NotifyRegistrationStatus(
        self, stream: Stream[registry.RegistrationStatus, registry.RegistrationStatusResponse]
    ) -> None:
        self._on_status(await rpc.receive(stream))
        await stream.send_message(registry.RegistrationStatusResponse())


class DraPlugin(DRAPluginBase):
    """The gRPC server for claims, device health and registration, all on one socket."""

    def __init__(
        self, folder: Path, preparer: Preparer, clock: Clock, wake: Callable[[], None]
    ) -> None:
        self.registered = False
        self.error = ""  # why it is not registered; empty while the kubelet may yet call
        self.health = health.HealthService(clock)
        self._socket = folder / f"{DRA_DRIVER}-reg.sock"
        self._preparer = preparer
        self._clock = clock
        self._wake = wake
        self._server: Server | None = None
        self._opened_at = 0.0

    async def keep_open(self) -> None:
        """Start the server, or restart it if its socket is gone or the kubelet has not called."""
        if self._server and self._socket.exists():
            if self.registered or self._clock.monotonic() - self._opened_at < _REGISTRATION_TIMEOUT:
                return
            self.error = self.error or f"it has not taken up {self._socket}"
        await self.close()
        server = Server([self, self.health, _Registration(self._on_status)])
        self._opened_at = self._clock.monotonic()
        try:
            await server.start(path=str(self._socket))
        except OSError as error:
            self.error = f"cannot serve on {self._socket}: {error.strerror or error}"
        else:
            self._server = server

    async def close(self) -> None:
        self.registered = False
        if server := self._server:
            self._server = None
            self._socket.unlink(missing_ok=True)
            await rpc.stop(server)

    def _on_status(self, status: registry.RegistrationStatus) -> None:
        self.registered, self.error = status.plugin_registered, status.error
        self._wake()

    async def NodePrepareResources(self, stream: Stream[wire.Claims, wire.PrepareResponse]) -> None:
        refs = _refs(await rpc.receive(stream))
        results = await asyncio.gather(*map(self._prepare, refs))
        by_uid = {ref.uid: result for ref, result in zip(refs, results, strict=True)}
        await stream.send_message(wire.PrepareResponse(claims=by_uid))

    async def NodeUnprepareResources(
        self, stream: Stream[wire.Claims, wire.UnprepareResponse]
    ) -> None:
        refs = _refs(await rpc.receive(stream))
        for ref in refs:
            self._preparer.unprepare(ref)
        by_uid = {ref.uid: wire.Unprepared() for ref in refs}
        await stream.send_message(wire.UnprepareResponse(claims=by_uid))

    async def _prepare(self, ref: ClaimRef) -> wire.Prepared:
        try:
            prepared = await self._preparer.prepare(ref)
        except PrepareError as error:
            return wire.Prepared(error=str(error))
        return wire.Prepared(
            devices=[
                wire.Device(
                    request_names=[device.request],
                    pool_name=device.pool,
                    device_name=device.device,
                    cdi_device_ids=device.cdi_devices,
                )
                for device in prepared
            ]
        )


def _refs(request: wire.Claims) -> list[ClaimRef]:
    return [ClaimRef(claim.namespace, claim.name, claim.uid) for claim in request.claims]
