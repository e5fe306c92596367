"""Faults of a light node's network, disk and agent. Those of its GPUs are the simulator's."""

import asyncio
import contextlib
import errno
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

import yaml

from gpusteward_lab.cluster.relay import Relay
from gpusteward_lab.hardware.sockets import short_address
from gpusteward_lab.light.pod_spec import LOOPBACK

NodeFault = Literal["kill-agent", "cut", "partition", "rejoin", "full", "read-only", "writable"]

_SOCKET = "faults.sock"
_DISK_ERRORS = {"full": errno.ENOSPC, "read-only": errno.EROFS, "writable": 0}


def inject(state: Path, fault: NodeFault) -> None:
    """Inject a fault into the node with this state folder. Raises OSError if it is not running."""
    with socket.socket(socket.AF_UNIX) as connection, short_address(state / _SOCKET) as address:
        connection.settimeout(30)
        connection.connect(address)
        connection.sendall(f"{fault}\n".encode())
        if not connection.recv(1):
            raise ConnectionResetError("the node has gone down")


class FaultServer:
    """Carries out the faults that `inject` sends, inside the node's process."""

    def __init__(self, state: Path, admin_kubeconfig: Path) -> None:
        self.kubeconfig = state / "kubeconfig"  # an administrator's, by way of the node's network
        self.agent: asyncio.Task[None] | None = None
        self._state = state
        self._config = yaml.safe_load(admin_kubeconfig.read_text())
        self._cluster = self._config["clusters"][0]["cluster"]
        self._uplink = Relay(int(self._cluster["server"].rpartition(":")[2]))
        self._disk_error: int | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve the fault socket, and the relay through which the node reaches the API server."""
        uplink = await asyncio.start_server(self._uplink.forward, LOOPBACK, 0)
        self._cluster["server"] = f"https://{LOOPBACK}:{uplink.sockets[0].getsockname()[1]}"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(self._config))
        with short_address(self._state / _SOCKET) as address:
            server = await asyncio.start_unix_server(self._serve_request, address)
            with contextlib.closing(uplink), contextlib.closing(server):
                yield

    async def _serve_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer):
            match (await reader.readline()).decode().strip():
                case "kill-agent" if self.agent:
                    self.agent.cancel()
                case "cut":
                    self._uplink.cut()
                case "partition":
                    self._uplink.block()
                case "rejoin":
                    self._uplink.unblock()
                case fault if fault in _DISK_ERRORS:
                    if self._disk_error is None:  # A hook slows the process, and stays for good.
                        sys.addaudithook(self._refuse_writes)
                    self._disk_error = _DISK_ERRORS[fault]
            writer.write(b"!")

    def _refuse_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Fail the agent's writes to its state folder, in place of a mount, which needs root."""
        if not self._disk_error:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = str(arguments[0])
        elif event == "os.symlink":
            path = str(arguments[1])
        else:
            return
        if path.startswith(f"{self._state}/agent/"):
            raise OSError(self._disk_error, os.strerror(self._disk_error), path)
