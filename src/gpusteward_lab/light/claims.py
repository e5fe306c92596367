"""The kubelet's DRA manager: it registers plugins, and has them prepare pods' claims."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from gpusteward.kubelet.proto import dra_pb2 as pb
from gpusteward.kubelet.proto import podresources_pb2 as shown
from gpusteward.kubelet.proto import registration_pb2 as registry
from gpusteward.kubelet.proto.dra_grpc import DRAPluginStub
from gpusteward.kubelet.proto.registration_grpc import RegistrationStub
from gpusteward_lab.light.plugin import PluginError

POLL_INTERVAL = 0.5
_CALL_TIMEOUT = 45
_WIPING_DELAY = 30  # how long a plugin's slices outlast it

# Each container's claims, by the pod's name for them, with the request that it wants of each.
Wants = Mapping[str, Sequence[tuple[str, str]]]


@dataclass
class _Known:
    claim: pb.Claim
    pods: set[str] = field(default_factory=set)
    devices: list[pb.Device] = field(default_factory=list)
    prepared: bool = False


class ClaimManager:
    """It knows one driver at a time. Pods are named `namespace/name`."""

    def __init__(self, folder: Path, wipe_slices: Callable[[], Awaitable[None]]) -> None:
        self.driver = ""  # empty while none is registered
        self._driver_seen = ""
        self._folder = folder
        self._wipe_slices = wipe_slices
        self._socket: tuple[Path, int] | None = None
        self._wipe_at: float | None = 0.0
        self._channels: set[Channel] = set()  # of the calls under way
        self._unpreparing = asyncio.Lock()
        self._claims: dict[str, _Known] = {}  # by UID
        self._pods: dict[str, tuple[Mapping[str, pb.Claim], Wants]] = {}

    def restart(self) -> None:
        """Like a kubelet that starts: it remembers claims, but not that they were prepared."""
        self.driver, self._socket, self._wipe_at = "", None, 0.0
        for each in self._claims.values():
            each.prepared = False

    async def run(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(PluginError, FileNotFoundError):
                if self._wipe_at is not None and asyncio.get_running_loop().time() >= self._wipe_at:
                    await self._wipe_slices()
                    self._wipe_at = None
            with contextlib.suppress(PluginError, FileNotFoundError):
                await self._follow_socket()
            await asyncio.sleep(POLL_INTERVAL)

    async def prepare(self, pod: str, claims: Mapping[str, pb.Claim], wants: Wants) -> None:
        """Raises PluginError."""
        async with self._unpreparing:  # A kubelet does not wait, and can then lose the claim.
            pass
        with self._plugin() as plugin:
            self._pods[pod] = claims, wants
            own = [self._claims.setdefault(each.uid, _Known(each)) for each in claims.values()]
            for each in own:
                each.pods.add(pod)
            if not (due := [each for each in own if not each.prepared]):
                return
            request = pb.Claims(claims=[each.claim for each in due])
            answer = await plugin.NodePrepareResources(request, timeout=_CALL_TIMEOUT)
        for each in due:
            if error := answer.claims[each.claim.uid].error:
                raise PluginError(f"cannot prepare ResourceClaim {each.claim.name}: {error}")
        for each in due:
            each.devices, each.prepared = list(answer.claims[each.claim.uid].devices), True

    async def unprepare(self, pod: str) -> None:
        """The plugin hears of a claim only when its last pod ends. Raises PluginError."""
        async with self._unpreparing:
            for each in self._claims.values():
                if len(each.pods) > 1:
                    each.pods.discard(pod)
            if last := [each.claim for each in self._claims.values() if pod in each.pods]:
                with self._plugin() as plugin:
                    request = pb.Claims(claims=last)
                    await plugin.NodeUnprepareResources(request, timeout=_CALL_TIMEOUT)
            for claim in last:
                del self._claims[claim.uid]
            self._pods.pop(pod, None)

    def cdi_devices(self, pod: str, container: str) -> list[str]:
        return [
            name
            for known, request in self._wanted(pod, container)
            for device in known.devices
            if not request or request in device.request_names
            for name in device.cdi_device_ids
        ]

    def resources(self) -> dict[str, dict[str, list[shown.DynamicResource]]]:
        """Return what the pod resources API shows, by pod and container."""

        def entry(known: _Known) -> shown.DynamicResource:
            claim = known.claim
            found = shown.DynamicResource(claim_name=claim.name, claim_namespace=claim.namespace)
            for each in known.devices:
                found.claim_resources.add(
                    driver_name=self._driver_seen,
                    pool_name=each.pool_name,
                    device_name=each.device_name,
                )
            return found

        return {
            pod: {name: [entry(known) for known, _ in self._wanted(pod, name)] for name in wants}
            for pod, (_, wants) in self._pods.items()
        }

    def _wanted(self, pod: str, container: str) -> Iterator[tuple[_Known, str]]:
        claims, wants = self._pods.get(pod, ({}, {}))
        for name, request in wants.get(container, ()):
            if known := self._claims.get(claims[name].uid):
                yield known, request

    async def _follow_socket(self) -> None:
        found = next(((each, each.stat().st_ctime_ns) for each in self._folder.iterdir()), None)
        if found == self._socket:
            return
        for channel in self._channels:  # An agent in this process leaves them open when it dies.
            channel.close()
        if self.driver:
            self.driver, self._wipe_at = "", asyncio.get_running_loop().time() + _WIPING_DELAY
        if found:
            with _calling(found[0]) as channel:
                stub = RegistrationStub(channel)
                info = await stub.GetInfo(registry.InfoRequest(), timeout=1)
                fits = info.type == "DRAPlugin" and "v1.DRAPlugin" in info.supported_versions
                if fits:
                    self.driver, self._driver_seen, self._wipe_at = info.name, info.name, None
                self._socket = found
                status = registry.RegistrationStatus(plugin_registered=fits)
                await stub.NotifyRegistrationStatus(status, timeout=1)
        self._socket = found

    @contextlib.contextmanager
    def _plugin(self) -> Iterator[DRAPluginStub]:
        if not (self.driver and self._socket):
            raise PluginError("no DRA driver is registered")
        with _calling(self._socket[0]) as channel:
            self._channels.add(channel)
            try:
                yield DRAPluginStub(channel)
            finally:
                self._channels.remove(channel)


@contextlib.contextmanager
def _calling(socket: Path) -> Iterator[Channel]:
    channel = Channel(path=str(socket))
    try:
        yield channel
    except (GRPCError, OSError, ProtocolError, StreamTerminatedError) as error:
        raise PluginError(str(error) or type(error).__name__) from error
    finally:
        channel.close()
