"""Finds out whether the container runtime reads CDI specs. It never changes the runtime."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from grpclib.client import Channel

from gpusteward.clock import Clock
from gpusteward.kubelet import rpc
from gpusteward.kubelet.proto import cri_pb2 as wire
from gpusteward.kubelet.proto.cri_grpc import RuntimeServiceStub

_RESYNC_PERIOD = 30.0
_CONTAINERD_SOCKETS = (
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",  # RKE2's too
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
)


class _ContainerdConfig(msgspec.Struct):
    # Absent before containerd 1.7, which has no CDI, and from 2.4, which cannot turn it off.
    enabled: bool | None = msgspec.field(default=None, name="enableCDI")
    folders: list[str] | None = msgspec.field(default=None, name="cdiSpecDirs")


class CdiSupport:
    """Caches the runtime's answer. It asks again at intervals, and when the runtime changes."""

    def __init__(
        self, root: Path, is_on_host: Callable[[str], object], cdi_dir: Path, clock: Clock
    ) -> None:
        self._clock = clock
        self._root = root
        self._is_on_host = is_on_host
        self._cdi_dir = cdi_dir
        self._runtime = ""
        self._reads_specs: bool | None = None
        self._ask_at = 0.0

    async def obstacle(self, runtime: str) -> str:
        """Say why a CDI device would not reach a container. Empty if it would."""
        if runtime != self._runtime:
            self._runtime, self._reads_specs, self._ask_at = runtime, None, 0.0
        if self._clock.monotonic() >= self._ask_at:
            self._ask_at = self._clock.monotonic() + _RESYNC_PERIOD
            sockets = [
                self._root / path.lstrip("/")
                for path in _CONTAINERD_SOCKETS
                if self._is_on_host(path)
            ]
            reads_specs = await _ask_containerd(runtime, sockets, self._cdi_dir)
            self._reads_specs = self._reads_specs if reads_specs is None else reads_specs
        if _cdi_by_default(runtime) if self._reads_specs is None else self._reads_specs:
            return ""
        verb = "is not known to read" if self._reads_specs is None else "does not read"
        return f"the runtime ({runtime or 'unknown'}) {verb} CDI specs in {self._cdi_dir}"


def _cdi_by_default(runtime: str) -> bool:
    """Whether a runtime has CDI on by default, by its version, such as `containerd://2.0.4`."""
    match = re.match(r"containerd://v?(\d+)", runtime)
    return int(match[1]) >= 2 if match else runtime.startswith("cri-o://")


async def _ask_containerd(runtime: str, sockets: Iterable[Path], cdi_dir: Path) -> bool | None:
    """Return whether the kubelet's containerd reads CDI specs from `cdi_dir`; None if unknown."""
    for socket in sockets:
        with contextlib.suppress(rpc.RpcError, msgspec.DecodeError):
            async with Channel(path=str(socket)) as channel:
                stub = RuntimeServiceStub(channel)
                version = await rpc.call(stub.Version(wire.VersionRequest()))
                # A host may run a second containerd, for Docker.
                if _release(f"{version.runtime_name}://{version.runtime_version}") != _release(
                    runtime
                ):
                    continue
                status = await rpc.call(stub.Status(wire.StatusRequest(verbose=True)))
            config = msgspec.json.decode(status.info["config"], type=_ContainerdConfig)
            enabled = _cdi_by_default(runtime) if config.enabled is None else config.enabled
            return enabled and _normalized(cdi_dir) in map(_normalized, config.folders or ())
    return None


def _release(runtime: str) -> str:
    """Cut a runtime's version to its numbers.

    The kubelet does the same: `v2.0.4` and Debian's `2.0.4~ds1` both become `2.0.4`.
    """
    return re.sub(r"://v?([\d.]*).*", r"://\1", runtime)


def _normalized(folder: str | Path) -> str:
    """Return a folder's path in one spelling. /var/run is a link to /run."""
    return re.sub(r"^/var/run/", "/run/", os.path.normpath(folder))
