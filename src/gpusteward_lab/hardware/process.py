"""Runs a thread as a process of the simulated host, with the libraries behind ctypes."""

import ctypes
import errno
import functools
import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from gpusteward.host.tasks import DeviceFile, Native, View
from gpusteward_lab.hardware.abi import syscalls
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.library import Library
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.file_tree import CharDevice, File, os_error
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import OpenFile, Task

T = TypeVar("T")
_thread_local = threading.local()


class Process:
    """A simulated process. It implements `Native`, and reaches only what its view names."""

    isolated = True

    def __init__(self, machine: Machine, view: View, name: str, cgroup: str) -> None:
        self._machine = machine
        self._caller = _LocalCaller(machine, view, Task(next(machine.boot.pids), name, cgroup))
        self._libraries = {name: kind(machine, self._caller) for name, kind in LIBRARIES.items()}
        self._crash: Exception | None = None

    @property
    def caller(self) -> Caller:
        return self._caller

    def run(self, main: Callable[[Native], T]) -> T:
        """Run `main` on this thread, whose library calls count as this process's meanwhile."""
        _thread_local.process = self
        try:
            return main(self)
        finally:
            del _thread_local.process
            self.kill()
            if self._crash:
                raise self._crash

    def kill(self) -> None:
        """Make every call of the process fail, blocked calls included. A thread cannot be ended."""
        self._caller.killed = True
        self._machine.reap()

    def load(self, soname: str) -> Any:
        if (library := self._caller.find_library(soname)) is None:
            raise OSError(f"{soname}: cannot open shared object file: No such file or directory")
        return _SHARED_OBJECTS[library]

    @contextmanager
    def open(self, path: str) -> Iterator[DeviceFile]:
        file = OpenFile(self._caller.task, path, self._caller.open(path), self._caller.alive)
        try:
            syscalls.open_file(self._machine, file)
        except OSError as error:
            error.filename = path
            raise
        try:
            yield _OpenDevice(self._machine, self._caller, file.number)
        finally:
            self._machine.close(lambda other: other is file)

    def call(self, soname: str, symbol: str, registers: tuple[int, ...]) -> int:
        """Call a library function for this process."""
        try:
            if not self._caller.alive():
                raise ProcessLookupError("the process was killed")
            return self._libraries[soname].call(symbol, registers)
        except Exception as error:  # Nothing can be raised through C, so `run` raises it.
            self._crash = self._crash or error
            return self._libraries[soname].failure(symbol)


@dataclass(frozen=True)
class _OpenDevice:
    machine: Machine
    caller: Caller
    number: DeviceNumber

    def ioctl(self, request: int, argument: ctypes.Structure) -> None:
        syscalls.ioctl(self.machine, self.caller, self.number, request, ctypes.addressof(argument))


class _LocalCaller(Caller):
    """A caller that shares this Python process's memory."""

    def __init__(self, machine: Machine, view: View, task: Task) -> None:
        self.task = task
        self.killed = False
        self._machine = machine
        self._view = view
        self._boot = machine.boot

    def peek(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def peek_string(self, address: int) -> bytes:
        return ctypes.string_at(address)

    def poke(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def constant(self, text: str) -> int:
        buffer = _CONSTANTS.setdefault(text, ctypes.create_string_buffer(text.encode()))
        return ctypes.addressof(buffer)

    def open(self, path: str, *, read_only: bool = False) -> DeviceNumber:
        if path not in self._view.nodes:
            raise os_error(errno.ENOENT, path)
        node = self._machine.tree.lookup(self._view.nodes[path])[1]
        if not isinstance(node, CharDevice):
            raise os_error(errno.ENODEV, path)
        return DeviceNumber(node.major, node.minor)

    def is_admin(self) -> bool:
        return False

    def getenv(self, name: str) -> str | None:
        return self._view.env.get(name)

    def can_load(self, soname: str) -> bool:
        return self.find_library(soname) is LIBRARIES[soname]

    def sees(self, path: str) -> bool:
        return self._on_host(path) in self._boot.files

    def touch(self, path: str) -> bool:
        if source := self._on_host(path):
            self._machine.put_file(source, b"")
        return bool(source)

    def _on_host(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return f"{self._view.folders[folder]}/{name}" if folder in self._view.folders else ""

    def alive(self) -> bool:
        return not self.killed and self._machine.boot is self._boot

    def find_library(self, soname: str) -> type[Library] | None:
        try:
            node = self._machine.tree.lookup(self._view.libraries[soname])[1]
        except (KeyError, OSError):
            return None
        return LIBRARIES.get(node.artifact or "") if isinstance(node, File) else None


class _SharedObject:
    """Stands for a `ctypes.CDLL`. Each library has only one, since pynvml keeps its functions."""

    def __init__(self, library: type[Library]) -> None:
        self._callbacks = []
        for symbol, export in library.exports.items():
            prototype = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * len(export.masks))
            self._callbacks.append(prototype(functools.partial(_dispatch, library.soname, symbol)))
            # Callers get it without the prototype, to pass what they would pass to a real one.
            address = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value or 0
            function: Any = ctypes.CFUNCTYPE(ctypes.c_int)(address)
            function.__name__ = symbol
            setattr(self, symbol, function)

    def __getitem__(self, symbol: str) -> Any:
        return getattr(self, symbol)


def _dispatch(soname: str, symbol: str, *registers: int) -> int:
    """Pass a call from C to the simulated process that the current thread runs."""
    process: Process | None = getattr(_thread_local, "process", None)
    return process.call(soname, symbol, registers) if process else LIBRARIES[soname].failure(symbol)


# C keeps pointers into these, so they are never freed.
_SHARED_OBJECTS = {library: _SharedObject(library) for library in LIBRARIES.values()}
_CONSTANTS: dict[str, ctypes.Array[ctypes.c_char]] = {}
