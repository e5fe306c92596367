"""Records a task's calls to libraries and devices, and replays their answers.

Calls are recorded at the C level: numbers and buffers in, a number and buffers out. Those stay
valid whatever a later release makes of them, and in whichever order it asks.
"""

import contextlib
import ctypes
import json
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpusteward.host.tasks import DeviceFile, Native
from gpusteward.snapshot.format import Call, error_name, named_error, pack, unpack
from gpusteward.snapshot.rules import LIBRARIES, RULES
from gpusteward.vendors.snapshot_rules import FunctionCall, RecordedLibrary

_MAX_BUFFER_BYTES, _MAX_CALLS = 1 << 20, 100_000
_IOCTL_POINTERS = {
    request: pointer for rules in RULES for request, pointer in rules.ioctl_pointers.items()
}

_thread = threading.local()


class _InterceptingNative(ABC):
    """A `Native` that gets all of this thread's library calls, while it is entered."""

    def __enter__(self) -> Self:
        _thread.native = self
        return self

    def __exit__(self, *_: object) -> None:
        del _thread.native

    def load(self, soname: str) -> Any:
        self.dlopen(soname)
        _library(soname).on_load()
        return _LibraryProxy(soname)

    @abstractmethod
    def dlopen(self, soname: str) -> None: ...

    @abstractmethod
    def dlsym(self, soname: str, name: str) -> None:
        """Raise AttributeError if the library lacks this function."""

    @abstractmethod
    def call(self, function: "Function", args: Sequence[Any]) -> int | bytes: ...


@dataclass
class Function:
    """Stands for a ctypes function."""

    soname: str
    name: str
    restype: Any = ctypes.c_int

    def __call__(self, *args: Any) -> Any:
        return _thread.native.call(self, args)


class _LibraryProxy:
    """Stands for a `ctypes.CDLL`. A binding holds it in a global, so it goes by the thread."""

    def __init__(self, soname: str) -> None:
        self._soname = soname

    def __getattr__(self, name: str) -> Function:
        _thread.native.dlsym(self._soname, name)
        return Function(self._soname, name)


class Recorder(_InterceptingNative):
    """Passes each call on to the real library or device, and records it."""

    def __init__(self, native: Native) -> None:
        self.isolated = native.isolated
        self._native = native
        self._libraries: dict[str, Any] = {}
        self._calls: dict[str, Call] = {}
        self._succeeded: list[FunctionCall] = []

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    def dlopen(self, soname: str) -> None:
        try:
            self._libraries[soname] = self._native.load(soname)
        except OSError as error:
            self._record(Call("dlopen", [soname], error=str(error)))
            raise
        self._record(Call("dlopen", [soname]))

    def dlsym(self, soname: str, name: str) -> None:
        if not hasattr(self._libraries[soname], name):
            self._record(Call("dlsym", [name], error="undefined symbol"))
            raise AttributeError(name)

    def call(self, function: Function, args: Sequence[Any]) -> int | bytes:
        if function.name == (library := _library(function.soname)).shutdown:
            library.query_more(tuple(self._succeeded))
        real = getattr(self._libraries[function.soname], function.name)
        real.restype, before = function.restype, _values(args)
        result: int | bytes = real(*args) or 0
        stored = pack(result) if isinstance(result, bytes) else result
        self._record(Call(function.name, before, stored, _changes(before, _values(args))))
        if result == 0:
            self._succeeded.append((function.name, args))
        return result

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[DeviceFile]:
        with contextlib.ExitStack() as opened:
            with self._recording(Call("open", [path])):
                device = opened.enter_context(self._native.open(path))
            yield _RecordedDevice(self, path, device)

    def ioctl(self, path: str, device: DeviceFile, request: int, argument: ctypes.Structure) -> int:
        memory = _IoctlMemory(request, argument)
        with self._recording(Call("ioctl", [path, request, *memory.values()])) as call:
            call.result = result = device.ioctl(request, argument) or 0
            call.wrote = _changes(call.args, [path, request, *memory.values()])
        return result

    @contextlib.contextmanager
    def _recording(self, call: Call) -> Iterator[Call]:
        try:
            yield call
        except OSError as error:
            call.errno = error_name(error)
            raise
        finally:
            self._record(call)

    def _record(self, call: Call) -> None:
        """Keep only the last answer to a repeated call: a task that polls acts on that one."""
        self._calls[_key(call.name, call.args)] = call


@dataclass(frozen=True)
class _RecordedDevice:
    recorder: Recorder
    path: str
    device: DeviceFile

    def ioctl(self, request: int, argument: ctypes.Structure) -> int:
        return self.recorder.ioctl(self.path, self.device, request, argument)


class Player(_InterceptingNative):
    """Answers calls from a recording. Any other call fails as if the driver lacked the feature."""

    isolated = True

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = {_key(call.name, call.args): call for call in calls}
        self._count = 0

    def dlopen(self, soname: str) -> None:
        call = self._find("dlopen", [soname])
        if not call or call.error:
            raise OSError(call.error if call else f"the snapshot has no answers from {soname}")

    def dlsym(self, soname: str, name: str) -> None:
        if self._find("dlsym", [name]):
            raise AttributeError(name)

    def call(self, function: Function, args: Sequence[Any]) -> int | bytes:
        library = _library(function.soname)
        if not (call := self._find(function.name, _values(args))):
            returns_text = function.restype is ctypes.c_char_p
            return b"not in the snapshot" if returns_text else library.not_supported
        for index, buffer in enumerate(map(_buffer, args)):
            if buffer is not None and index in call.wrote:
                _fill(buffer, call.wrote[index])
                if call.result == library.insufficient_size and len(buffer) == 4:
                    _check_size(int.from_bytes(buffer, "little"))  # the caller will allocate it
        return unpack(call.result) if isinstance(call.result, str) else call.result

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[DeviceFile]:
        call = self._find("open", [path])
        if not call or call.errno:
            raise named_error(call.errno if call else "ENOENT", path)
        yield _PlayedDevice(self, path)

    def ioctl(self, path: str, request: int, argument: ctypes.Structure) -> int:
        memory = _IoctlMemory(request, argument)
        call = self._find("ioctl", [path, request, *memory.values()])
        if not call or call.errno:
            raise named_error(call.errno if call else "EINVAL")
        memory.fill(call.wrote.get(2), call.wrote.get(3))
        return int(call.result)

    def _find(self, name: str, args: Sequence[int | str]) -> Call | None:
        self._count += 1
        if self._count > _MAX_CALLS:
            raise ValueError("the snapshot's answers lead to questions without end")
        return self._calls.get(_key(name, args))


@dataclass(frozen=True)
class _PlayedDevice:
    player: Player
    path: str

    def ioctl(self, request: int, argument: ctypes.Structure) -> int:
        return self.player.ioctl(self.path, request, argument)


class _IoctlMemory:
    """An ioctl's argument less its pointer, and the memory that it pointed to before the call."""

    def __init__(self, request: int, argument: ctypes.Structure) -> None:
        self._argument, self._pointee = memoryview(argument).cast("B"), memoryview(bytearray())
        self._pointer, self._size_offset = slice(0, 0), None
        if layout := _IOCTL_POINTERS.get(request):
            if layout.item_size:
                (items,) = struct.unpack_from("=8xQ", self._argument)
                first_item = (ctypes.c_char * layout.item_size).from_address(items)
                self._argument = memoryview(first_item).cast("B")
            self._pointer = slice(layout.pointer_offset, layout.pointer_offset + 8)
            self._size_offset = layout.size_offset
            if address := int.from_bytes(self._argument[self._pointer], "little"):
                pointee = (ctypes.c_char * self._size()).from_address(address)
                self._pointee = memoryview(pointee).cast("B")

    def values(self) -> list[str]:
        argument = bytearray(self._argument)
        argument[self._pointer] = bytes(len(argument[self._pointer]))
        return [_trimmed(argument), _trimmed(self._pointee)]

    def fill(self, argument: str | None, pointee: str | None) -> None:
        if argument is not None:
            pointer = bytes(self._argument[self._pointer])
            _fill(self._argument, argument)
            self._argument[self._pointer] = pointer
            _check_size(self._size())  # the caller may allocate it
        if pointee is not None:
            _fill(self._pointee, pointee)

    def _size(self) -> int:
        offset = self._size_offset
        size = 0 if offset is None else int(struct.unpack_from("=i", self._argument, offset)[0])
        return max(size, 0)  # a driver may put a negative errno there


def _library(soname: str) -> RecordedLibrary:
    return LIBRARIES.get(soname) or RecordedLibrary(soname=soname)


def _key(name: str, args: Sequence[int | str]) -> str:
    return json.dumps([name, *args])


def _buffer(argument: Any) -> memoryview | None:
    """Return the memory that a function may write to through this argument."""
    target = getattr(argument, "_obj", None)  # of byref()
    if isinstance(argument, ctypes.Array):
        target = argument
    elif isinstance(argument, ctypes._Pointer) and argument and ctypes.sizeof(argument._type_):
        target = argument.contents  # A handle points to a structure without fields.
    if target is None:
        return None
    _check_size(size := ctypes.sizeof(target))
    return memoryview((ctypes.c_char * size).from_buffer(target)).cast("B")


def _values(args: Sequence[Any]) -> list[int | str]:
    """Return a call's arguments as they are stored: numbers, and the contents of buffers."""

    def value(argument: Any) -> int | str:
        if (buffer := _buffer(argument)) is not None:
            return _trimmed(buffer)
        if isinstance(argument, ctypes._Pointer):
            argument = ctypes.cast(argument, ctypes.c_void_p)
        plain = getattr(argument, "value", argument)
        return pack(plain) if isinstance(plain, bytes) else int(plain or 0)

    return [value(argument) for argument in args]


def _trimmed(buffer: memoryview | bytearray) -> str:
    return pack(bytes(buffer).rstrip(b"\0"))


def _changes(before: Sequence[int | str], after: Sequence[int | str]) -> dict[int, str]:
    """Return the arguments that a call has written to, by their indexes."""
    pairs = enumerate(zip(before, after, strict=True))
    return {index: str(new) for index, (old, new) in pairs if new != old}


def _fill(buffer: memoryview, data: str) -> None:
    buffer[:] = unpack(data)[: len(buffer)].ljust(len(buffer), b"\0")


def _check_size(size: int) -> None:
    if size > _MAX_BUFFER_BYTES:
        raise ValueError(f"no driver's answer has a size of {size}")
