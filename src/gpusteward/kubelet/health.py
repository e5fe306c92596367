"""The DRA resource health service, from which the kubelet shows devices' health on their pods."""

import asyncio
import contextlib
from collections.abc import Sequence

from grpclib.const import Handler
from grpclib.server import Stream

from gpusteward.clock import Clock
from gpusteward.kubelet import rpc
from gpusteward.kubelet.proto import health_alpha_grpc, health_grpc
from gpusteward.kubelet.proto import health_pb2 as wire
from gpusteward.kubelet.types import DeviceHealth

SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
# The kubelet shows a device as Unknown once it has heard nothing of it for 30 seconds.
RESEND_INTERVAL = 10.0

_STATUSES = {True: wire.HEALTHY, False: wire.UNHEALTHY, None: wire.UNKNOWN}


class HealthService(health_grpc.DRAResourceHealthBase, health_alpha_grpc.DRAResourceHealthBase):
    """Streams the health of claimed devices, at each change and every RESEND_INTERVAL."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._devices: Sequence[DeviceHealth] = ()
        self._changed = asyncio.Event()  # replaced at each change, so that every stream sees it

    def __mapping__(self) -> dict[str, Handler]:
        """Serve both versions. They have the same messages."""
        alpha = health_alpha_grpc.DRAResourceHealthBase.__mapping__(self)
        return {**super().__mapping__(), **alpha}

    def publish(self, devices: Sequence[DeviceHealth]) -> None:
        if devices != self._devices:
            self._changed.set()
            self._devices, self._changed = devices, asyncio.Event()

    async def NodeWatchResources(
        self, stream: Stream[wire.NodeWatchResourcesRequest, wire.NodeWatchResourcesResponse]
    ) -> None:
        await rpc.receive(stream)
        while True:
            changed, now = self._changed, self._clock.wall()
            devices = (_message(device, now) for device in self._devices)
            await stream.send_message(wire.NodeWatchResourcesResponse(devices=devices))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESEND_INTERVAL):
                    await changed.wait()


def _message(health: DeviceHealth, now: float) -> wire.DeviceHealth:
    return wire.DeviceHealth(
        device=wire.DeviceIdentifier(pool_name=health.pool, device_name=health.device),
        health=_STATUSES[health.healthy],
        last_updated_time=int(now),
        message=health.message,
    )
