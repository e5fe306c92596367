"""Finds out whether the container runtime would act on a CDI device. It is only ever asked."""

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
_SOCKETS = (
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",  # RKE2's too
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
)


class _Config(msgspec.Struct):
    # Absent before containerd 1.7, which has no CDI, and from 2.4, which cannot turn it off.
    enabled: bool | None = msgspec.field(default=None, name="enableCDI")
    folders: list[str] | None = msgspec.field(default=None, name="cdiSpecDirs")


class CdiSupport:
    """Asks the runtime now and then, and at once when the Node names another."""

    def __init__(
        self, root: Path, is_on_host: Callable[[str], object], cdi_dir: Path, clock: Clock
    ) -> None:
        self._clock = clock
        self._root = root
        self._is_on_host = is_on_host
        self._cdi_dir = cdi_dir
        self._runtime = ""
        self._answer: bool | None = None
        self._ask_at = 0.0

    async def obstacle(self, runtime: str) -> str:
        """Say why a CDI device would not reach a container. Empty if it would."""
        if runtime != self._runtime:
            self._runtime, self._answer, self._ask_at = runtime, None, 0.0
        if self._clock.monotonic() >= self._ask_at:
            self._ask_at = self._clock.monotonic() + _RESYNC_PERIOD
            sockets = [self._root / path.lstrip("/") for path in _SOCKETS if self._is_on_host(path)]
            answer = await _ask_containerd(runtime, sockets, self._cdi_dir)
            self._answer = self._answer if answer is None else answer
        if _cdi_by_default(runtime) if self._answer is None else self._answer:
            return ""
        verb = "is not known to read" if self._answer is None else "does not read"
        return f"the runtime ({runtime or 'unknown'}) {verb} CDI specs in {self._cdi_dir}"


def _cdi_by_default(runtime: str) -> bool:
    """Judge by a Node's containerRuntimeVersion alone, such as `containerd://2.0.4`."""
    match = re.match(r"containerd://v?(\d+)", runtime)
    return int(match[1]) >= 2 if match else runtime.startswith("cri-o://")


async def _ask_containerd(runtime: str, sockets: Iterable[Path], cdi_dir: Path) -> bool | None:
    """Return whether the kubelet's containerd reads CDI specs from `cdi_dir`; None if unknown."""
    for socket in sockets:
        with contextlib.suppress(rpc.RpcError, msgspec.DecodeError):
            async with Channel(path=str(socket)) as channel:
                stub = RuntimeServiceStub(channel)
                found = await rpc.call(stub.Version(wire.VersionRequest()))
                # A host may run a second containerd, for Docker.
                if _release(f"{found.runtime_name}://{found.runtime_version}") != _release(runtime):
                    continue
                status = await rpc.call(stub.Status(wire.StatusRequest(verbose=True)))
            config = msgspec.json.decode(status.info["config"], type=_Config)
            enabled = _cdi_by_default(runtime) if config.enabled is None else config.enabled
            return enabled and _in_run(cdi_dir) in map(_in_run, config.folders or ())
    return None


def _release(runtime: str) -> str:
    """The kubelet tidies a version: `v2.0.4` and Debian's `2.0.4~ds1` both become `2.0.4`."""
    return re.sub(r"://v?([\d.]*).*", r"://\1", runtime)


def _in_run(folder: str | Path) -> str:
    return re.sub(r"^/var/run/", "/run/", os.path.normpath(folder))
