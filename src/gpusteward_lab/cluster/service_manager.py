"""A small process manager with a unix socket for requests. The lab and each full node run one."""

import asyncio
import contextlib
import os
import signal
import socket
import struct
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpusteward_lab import linux
from gpusteward_lab.cluster.polling import tail
from gpusteward_lab.errors import LabError

_STOP_TIMEOUT = 15
REBOOT = 133  # the status with which a node ends, to be switched on again


class Service(msgspec.Struct, frozen=True):
    """A process to run, in systemd's sense of the word."""

    name: str
    argv: list[str]
    log: str
    env: dict[str, str] = {}
    # Most services hold nothing worth saving, and an API server takes a minute to leave politely.
    stop_signal: int = signal.SIGKILL
    restart_status: int | None = None  # It is started again if it ends with this.


class Start(msgspec.Struct, tag=True):
    """Starts a service."""

    service: Service


class Stop(msgspec.Struct, tag=True):
    """Stops a service, and waits until it has ended."""

    name: str


class Restart(msgspec.Struct, tag=True):
    """Restarts a service, or starts one that has been stopped."""

    name: str


class Signal(msgspec.Struct, tag=True):
    """Sends a signal to a service."""

    name: str
    number: int


class CheckAlive(msgspec.Struct, tag=True):
    """Fails if a service has ended without being told to."""


Request = Start | Stop | Restart | Signal | CheckAlive


@dataclass
class _Running:
    """A service that has been started, and its process."""

    service: Service
    process: subprocess.Popen[bytes]
    ended: asyncio.Event
    may_end: bool = False

    def describe_end(self) -> str:
        name, log = self.service.name, Path(self.service.log)
        return f"{name} ended with status {self.process.returncode}; from {log}:{tail(log)}"


class ServiceManager:
    """Starts, stops and reaps services.

    Create it inside the event loop. Nothing else in the process may wait for children.
    """

    def __init__(self) -> None:
        self._running: dict[str, _Running] = {}
        self._known: dict[str, Service] = {}
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)  # against concurrent restarts
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, service: Service) -> None:
        with open(service.log, "ab") as log:
            process = subprocess.Popen(
                service.argv,
                env=service.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: linux.signal_when_parent_dies(service.stop_signal),
            )
        self._running[service.name] = _Running(service, process, asyncio.Event())
        self._known[service.name] = service

    async def run_to_end(self, service: Service) -> None:
        """Run a program that is meant to end. Raise LabError if it fails."""
        self.start(service)
        running = self._running[service.name]
        running.may_end = True
        await running.ended.wait()
        del self._running[service.name]
        if running.process.returncode:
            raise LabError(running.describe_end())

    async def stop(self, name: str) -> None:
        if running := self._running.get(name):
            running.may_end = True
            self._signal(name, running.service.stop_signal)
            try:
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await running.ended.wait()
            except TimeoutError:
                self._signal(name, signal.SIGKILL)
                await running.ended.wait()
            self._running.pop(name, None)

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._running)))

    def check(self) -> None:
        """Raise LabError if a service has ended without being told to."""
        for running in self._running.values():
            if running.ended.is_set() and not running.may_end:
                raise LabError(running.describe_end())

    async def serve(self, path: Path) -> asyncio.Server:
        return await asyncio.start_unix_server(self._serve_request, path, limit=2**20)

    def _signal(self, name: str, number: int) -> None:
        running = self._running[name]
        if not running.ended.is_set():
            os.kill(running.process.pid, number)

    def _reap(self) -> None:
        """Collect every child that has ended, adopted orphans included."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                for running in self._running.values():
                    if running.process.pid == child[0] and not running.ended.is_set():
                        self._on_exit(running, os.waitstatus_to_exitcode(child[1]))

    def _on_exit(self, running: _Running, status: int) -> None:
        running.process.returncode = status
        running.ended.set()
        if status == running.service.restart_status and not running.may_end:
            self.start(running.service)

    async def _serve_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer):
            if line := await reader.readline():
                try:
                    await self._perform(msgspec.json.decode(line, type=Request))
                except (LabError, OSError) as error:
                    writer.write(msgspec.json.encode(str(error)))
                else:
                    writer.write(b"null")

    async def _perform(self, request: Request) -> None:
        match request:
            case Start(service):
                self.start(service)
            case Stop(name):
                async with self._locks[name]:
                    await self.stop(name)
            case CheckAlive():
                self.check()
            case Restart(name) if name in self._known:
                async with self._locks[name]:
                    await self.stop(name)
                    self.start(self._known[name])
            case Signal(name, number) if name in self._running:
                self._signal(name, number)
            case Restart(name) | Signal(name):
                raise LabError(f"{name} is not running")


def send(path: Path, request: Request) -> None:
    """Have the manager behind this socket carry out a request, and wait until it has."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(4 * _STOP_TIMEOUT)
            connection.connect(str(path))
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as response:
                error = msgspec.json.decode(response.read(), type=str | None)
    except (OSError, msgspec.DecodeError) as cause:
        raise LabError(f"the lab is not running: nothing answers at {path}") from cause
    if error:
        raise LabError(error)


def manager_pid(path: Path) -> int | None:
    """Return the pid that serves this socket, if any. Unlike a pid file, it is never stale."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        try:
            connection.connect(str(path))
        except OSError:
            return None
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0]) or None


def python_env() -> dict[str, str]:
    """Return what the lab's Python processes inherit: none of the user's kubeconfigs or proxies."""
    kept = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "TZ")
    return {name: os.environ[name] for name in kept if name in os.environ}
