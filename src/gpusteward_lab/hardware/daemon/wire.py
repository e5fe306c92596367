"""The simulator's end of kernel.sock; shims/wire.c is the other.

A shim sends CALL, with its registers and the function's name. Until RETURN, the roles are then
reversed: the simulator asks, and the shim gives an ANSWER to everything but POKE.
"""

import os
import posixpath
import socket
import struct
import time
from contextlib import suppress
from enum import IntEnum

from gpusteward_lab.hardware.abi import syscalls
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.mps_control import MpsControl
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.daemon import peers
from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.sockets import connected
from gpusteward_lab.hardware.state import OpenFile

_FRAME = struct.Struct("<QqQQ")  # operation, value, count, size of the payload that follows
_REGISTERS = struct.Struct("<12Q")
_MAX_PAYLOAD = 1 << 28
_CLOSE_POLL_INTERVAL = 0.05


class _Op(IntEnum):
    CALL = 0
    RETURN = 1
    ANSWER = 2
    PEEK = 3
    PEEK_STRING = 4
    POKE = 5
    OPEN = 6
    GETENV = 7
    CONSTANT = 8
    LOAD = 9
    SEES = 10
    TOUCH = 11


class _GoneError(Exception):
    """The process ended. It is no OSError, so that no driver takes it for a device's answer."""


def serve_process(machine: Machine, connection: socket.socket) -> None:
    """Answer one connection's calls. The libraries' state ends with it, as with a process."""
    caller = _RemoteCaller(connection)
    libraries = {soname: kind(machine, caller) for soname, kind in LIBRARIES.items()}
    libraries[MpsControl.soname] = MpsControl(machine, caller)
    opened: list[OpenFile] = []
    with suppress(_GoneError, ProcessLookupError):
        while True:
            _, call = caller.receive(_Op.CALL)
            registers = _REGISTERS.unpack_from(call)
            soname, symbol = call[_REGISTERS.size :].decode().split()
            if soname == "kernel":
                result = _system_call(machine, caller, opened, symbol, *registers[:3])
            else:
                result = libraries[soname].call(symbol, registers)
            caller.send(_Op.RETURN, result)
    connection.close()
    # The preload does not see `close`, so watch the process's real descriptors.
    while any(file.alive() for file in opened):
        time.sleep(_CLOSE_POLL_INTERVAL)
    machine.reap()


def _system_call(
    machine: Machine,
    caller: Caller,
    opened: list[OpenFile],
    name: str,
    device: int,
    request: int,
    argument: int,
) -> int:
    """Answer an `open` or an `ioctl` from the preload with its result, or a negative errno."""

    def still_open() -> bool:
        return caller.alive() or peers.has_open(caller.task.pid, device)

    try:
        if name == "ioctl":
            return syscalls.ioctl(machine, caller, _number(device), request, argument)
        path = posixpath.join("/", caller.read_text(argument))
        syscalls.open_file(
            machine, file := OpenFile(caller.task, path, _number(device), still_open)
        )
        opened.append(file)
    except OSError as error:
        if error.errno is None:
            raise
        return -error.errno
    return 0


def _number(device: int) -> DeviceNumber:
    return DeviceNumber(os.major(device), os.minor(device))


class _RemoteCaller(Caller):
    """A caller in another process, whose memory and files are reached through its shim."""

    def __init__(self, connection: socket.socket) -> None:
        self.task = peers.task_of(connection)
        self.uid = peers.uid_of(connection)
        self._connection = connection
        self._constants: dict[str, int] = {}

    def peek(self, address: int, size: int) -> bytes:
        self.send(_Op.PEEK, address, count=size)
        return self.receive(_Op.ANSWER)[1]

    def peek_string(self, address: int) -> bytes:
        self.send(_Op.PEEK_STRING, address)
        return self.receive(_Op.ANSWER)[1]

    def poke(self, address: int, data: bytes) -> None:
        self.send(_Op.POKE, address, data)

    def constant(self, text: str) -> int:
        if text not in self._constants:
            self._constants[text] = self._request(_Op.CONSTANT, text)
        return self._constants[text]

    def open(self, path: str, *, read_only: bool = False) -> DeviceNumber:
        if (result := self._request(_Op.OPEN, path, os.O_RDONLY if read_only else os.O_RDWR)) < 0:
            raise os_error(-result, path)
        return _number(result)

    def is_admin(self) -> bool:
        return peers.is_admin(self.task.pid)

    def getenv(self, name: str) -> str | None:
        address = self._request(_Op.GETENV, name)
        return self.read_text(address) if address else None

    def can_load(self, soname: str) -> bool:
        return bool(self._request(_Op.LOAD, soname))

    def sees(self, path: str) -> bool:
        return bool(self._request(_Op.SEES, path))

    def touch(self, path: str) -> bool:
        return bool(self._request(_Op.TOUCH, path))

    def alive(self) -> bool:
        return connected(self._connection)

    def send(self, op: _Op, value: int = 0, payload: bytes = b"", count: int = 0) -> None:
        try:
            self._connection.sendall(_FRAME.pack(op, value, count, len(payload)) + payload)
        except (OSError, struct.error) as error:  # The second is a pointer beyond all memory.
            raise _GoneError from error

    def receive(self, expected: _Op) -> tuple[int, bytes]:
        op, value, _, size = _FRAME.unpack(self._read_exactly(_FRAME.size))
        if op != expected or size > _MAX_PAYLOAD:
            raise _GoneError
        return value, self._read_exactly(size)

    def _request(self, op: _Op, text: str, value: int = 0) -> int:
        self.send(op, value, text.encode())
        return self.receive(_Op.ANSWER)[0]

    def _read_exactly(self, size: int) -> bytes:
        try:
            data = self._connection.recv(size, socket.MSG_WAITALL) if size else b""
        except OSError as error:
            raise _GoneError from error
        if len(data) < size:
            raise _GoneError
        return data
