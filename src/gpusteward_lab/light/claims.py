"""The kubelet's DRA manager: it registers plugins, and has them prepare pods' claims."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from gpusteward.kubelet.proto import dra_pb2 as pb
from gpusteward.kubelet.proto import podresources_pb2 as podresources
from gpusteward.kubelet.proto import registration_pb2 as registry
from gpusteward.kubelet.proto.dra_grpc import DRAPluginStub
from gpusteward.kubelet.proto.registration_grpc import RegistrationStub
from gpusteward_lab.light.plugin import PluginError

POLL_INTERVAL = 0.5
_CALL_TIMEOUT = 45
_WIPE_DELAY = 30  # how long a plugin's slices outlast it

# Each container's claims, by the pod's name for them, with the request that it wants of each.
ContainerClaims = Mapping[str, Sequence[tuple[str, str]]]


@dataclass
class _ClaimState:
    """A claim that pods of this node use."""

    claim: pb.Claim
    pods: set[str] = field(default_factory=set)
    devices: list[pb.Device] = field(default_factory=list)
    prepared: bool = False


class ClaimManager:
    """Prepares claims through one DRA driver at a time. Pods are named `namespace/name`."""

    def __init__(self, folder: Path, wipe_slices: Callable[[], Awaitable[None]]) -> None:
        self.driver = ""  # empty while none is registered
        self._last_driver = ""
        self._folder = folder
        self._wipe_slices = wipe_slices
        self._socket: tuple[Path, int] | None = None
        self._wipe_at: float | None = 0.0
        self._channels: set[Channel] = set()  # of the calls under way
        self._unpreparing = asyncio.Lock()
        self._claims: dict[str, _ClaimState] = {}  # by UID
        self._pods: dict[str, tuple[Mapping[str, pb.Claim], ContainerClaims]] = {}

    def restart(self) -> None:
        """Forget the driver, and that claims were prepared, as a restarted kubelet does."""
        self.driver, self._socket, self._wipe_at = "", None, 0.0
        for state in self._claims.values():
            state.prepared = False

    async def run(self) -> None:
        """Follow the registry folder, and wipe the slices of a driver that has stayed away."""
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(PluginError, FileNotFoundError):
                if self._wipe_at is not None and asyncio.get_running_loop().time() >= self._wipe_at:
                    await self._wipe_slices()
                    self._wipe_at = None
            with contextlib.suppress(PluginError, FileNotFoundError):
                await self._follow_socket()
            await asyncio.sleep(POLL_INTERVAL)

    async def prepare(
        self, pod: str, claims: Mapping[str, pb.Claim], container_claims: ContainerClaims
    ) -> None:
        """Have the driver prepare those of a pod's claims that are not yet. Raises PluginError."""
        async with self._unpreparing:  # A kubelet does not wait, and can then lose the claim.
            pass
        with self._plugin() as plugin:
            self._pods[pod] = claims, container_claims
            states = [
                self._claims.setdefault(claim.uid, _ClaimState(claim)) for claim in claims.values()
            ]
            for state in states:
                state.pods.add(pod)
            if not (unprepared := [state for state in states if not state.prepared]):
                return
            request = pb.Claims(claims=[state.claim for state in unprepared])
            response = await plugin.NodePrepareResources(request, timeout=_CALL_TIMEOUT)
        for state in unprepared:
            if error := response.claims[state.claim.uid].error:
                raise PluginError(f"cannot prepare ResourceClaim {state.claim.name}: {error}")
        for state in unprepared:
            state.devices, state.prepared = list(response.claims[state.claim.uid].devices), True

    async def unprepare(self, pod: str) -> None:
        """Have the driver unprepare the claims that only this pod uses. Raises PluginError."""
        async with self._unpreparing:
            for state in self._claims.values():
                if len(state.pods) > 1:
                    state.pods.discard(pod)
            if last := [state.claim for state in self._claims.values() if pod in state.pods]:
                with self._plugin() as plugin:
                    request = pb.Claims(claims=last)
                    await plugin.NodeUnprepareResources(request, timeout=_CALL_TIMEOUT)
            for claim in last:
                del self._claims[claim.uid]
            self._pods.pop(pod, None)

    def cdi_devices(self, pod: str, container: str) -> list[str]:
        """Return the CDI devices that a container gets through its claims."""
        return [
            name
            for state, request in self._claims_of(pod, container)
            for device in state.devices
            if not request or request in device.request_names
            for name in device.cdi_device_ids
        ]

    def resources(self) -> dict[str, dict[str, list[podresources.DynamicResource]]]:
        """Return what the pod resources API shows, by pod and container."""

        def entry(state: _ClaimState) -> podresources.DynamicResource:
            claim = state.claim
            resource = podresources.DynamicResource(
                claim_name=claim.name, claim_namespace=claim.namespace
            )
            for device in state.devices:
                resource.claim_resources.add(
                    driver_name=self._last_driver,
                    pool_name=device.pool_name,
                    device_name=device.device_name,
                )
            return resource

        return {
            pod: {
                name: [entry(state) for state, _ in self._claims_of(pod, name)]
                for name in container_claims
            }
            for pod, (_, container_claims) in self._pods.items()
        }

    def _claims_of(self, pod: str, container: str) -> Iterator[tuple[_ClaimState, str]]:
        """Yield each claim of a container, with the request that it wants of the claim."""
        claims, container_claims = self._pods.get(pod, ({}, {}))
        for name, request in container_claims.get(container, ()):
            if state := self._claims.get(claims[name].uid):
                yield state, request

    async def _follow_socket(self) -> None:
        """Register the plugin whose socket has appeared, or drop the one whose socket has gone."""
        socket = next(((path, path.stat().st_ctime_ns) for path in self._folder.iterdir()), None)
        if socket == self._socket:
            return
        for channel in self._channels:  # An agent in this process leaves them open when it dies.
            channel.close()
        if self.driver:
            self.driver, self._wipe_at = "", asyncio.get_running_loop().time() + _WIPE_DELAY
        if socket:
            with _open_channel(socket[0]) as channel:
                stub = RegistrationStub(channel)
                info = await stub.GetInfo(registry.InfoRequest(), timeout=1)
                supported = info.type == "DRAPlugin" and "v1.DRAPlugin" in info.supported_versions
                if supported:
                    self.driver, self._last_driver, self._wipe_at = info.name, info.name, None
                self._socket = socket
                status = registry.RegistrationStatus(plugin_registered=supported)
                await stub.NotifyRegistrationStatus(status, timeout=1)
        self._socket = socket

    @contextlib.contextmanager
    def _plugin(self) -> Iterator[DRAPluginStub]:
        if not (self.driver and self._socket):
            raise PluginError("no DRA driver is registered")
        with _open_channel(self._socket[0]) as channel:
            self._channels.add(channel)
            try:
                yield DRAPluginStub(channel)
            finally:
                self._channels.remove(channel)


@contextlib.contextmanager
def _open_channel(socket: Path) -> Iterator[Channel]:
    """Yield a channel to a socket, and turn its errors into PluginError."""
    channel = Channel(path=str(socket))
    try:
        yield channel
    except (GRPCError, OSError, ProtocolError, StreamTerminatedError) as error:
        raise PluginError(str(error) or type(error).__name__) from error
    finally:
        channel.close()
