"""Notes what a task asks of libraries and devices, and answers the same questions later.

Calls are taken at the C level: numbers and buffers in, a number and buffers out. Those stay valid
whatever a later release makes of them, and in whichever order it asks.
"""

import contextlib
import ctypes
import json
import struct
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpusteward.host.native import DeviceFile, Native
from gpusteward.snapshot.format import Call, error_name, named_error, pack, unpack

_LARGEST_BUFFER, _MOST_CALLS = 1 << 20, 100_000
_NOT_SUPPORTED, _INSUFFICIENT_SIZE = 3, 7  # NVML's codes
# The ioctls whose argument points to more memory: where the pointer is, and where the 32-bit size.
_POINTERS = {
    0xC0406400: (24, 16),  # DRM_IOCTL_VERSION
    0x40206445: (0, 8),  # DRM_IOCTL_AMDGPU_INFO
    0xC0286440: (16, 12),  # DRM_IOCTL_XE_DEVICE_QUERY
    0xC0106479: (16, 8),  # DRM_IOCTL_I915_QUERY, in its item
}
# This argument only points to a list of items. The first, of 24 bytes, stands in its place.
_I915_QUERY = 0xC0106479

_thread = threading.local()


class _Tape(ABC):
    """A `Native`, while it is entered."""

    def __enter__(self) -> Self:
        _thread.tape = self
        return self

    def __exit__(self, *_: object) -> None:
        del _thread.tape

    def load(self, soname: str) -> Any:
        self.dlopen(soname)
        if binding := sys.modules.get("pynvml"):
            vars(binding)["_nvmlGetFunctionPointer_cache"] = _Forgetful()
        return _Library(soname)

    @abstractmethod
    def dlopen(self, soname: str) -> None: ...

    @abstractmethod
    def dlsym(self, soname: str, name: str) -> None:
        """Raises AttributeError."""

    @abstractmethod
    def call(self, function: "Function", args: Sequence[Any]) -> int | bytes: ...


class _Forgetful(dict[str, Any]):
    """pynvml keeps the functions of the first library for good, and one process may use several."""

    def __contains__(self, _: object) -> bool:
        return False


@dataclass
class Function:
    soname: str
    name: str
    restype: Any = ctypes.c_int

    def __call__(self, *args: Any) -> Any:
        return _thread.tape.call(self, args)


class _Library:
    """Like a `ctypes.CDLL`. A binding holds it in a global, so it serves the caller's tape."""

    def __init__(self, soname: str) -> None:
        self._soname = soname

    def __getattr__(self, name: str) -> Function:
        _thread.tape.dlsym(self._soname, name)
        return Function(self._soname, name)


class Recorder(_Tape):
    def __init__(self, native: Native) -> None:
        self.isolated = native.isolated
        self._native = native
        self._libraries: dict[str, Any] = {}
        self._calls: dict[str, Call] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    def dlopen(self, soname: str) -> None:
        try:
            self._libraries[soname] = self._native.load(soname)
        except OSError as error:
            self._note(Call("dlopen", [soname], error=str(error)))
            raise
        self._note(Call("dlopen", [soname]))

    def dlsym(self, soname: str, name: str) -> None:
        if not hasattr(self._libraries[soname], name):
            self._note(Call("dlsym", [name], error="undefined symbol"))
            raise AttributeError(name)

    def call(self, function: Function, args: Sequence[Any]) -> int | bytes:
        real = getattr(self._libraries[function.soname], function.name)
        real.restype, before = function.restype, _values(args)
        result: int | bytes = real(*args) or 0
        stored = pack(result) if isinstance(result, bytes) else result
        self._note(Call(function.name, before, stored, _changes(before, _values(args))))
        return result

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[DeviceFile]:
        with contextlib.ExitStack() as opened:
            with self._noting(Call("open", [path])):
                device = opened.enter_context(self._native.open(path))
            yield _RecordedDevice(self, path, device)

    def ioctl(self, path: str, device: DeviceFile, request: int, argument: ctypes.Structure) -> int:
        memory = _IoctlMemory(request, argument)
        with self._noting(Call("ioctl", [path, request, *memory.values()])) as call:
            call.result = result = device.ioctl(request, argument) or 0
            call.wrote = _changes(call.args, [path, request, *memory.values()])
        return result

    @contextlib.contextmanager
    def _noting(self, call: Call) -> Iterator[Call]:
        try:
            yield call
        except OSError as error:
            call.errno = error_name(error)
            raise
        finally:
            self._note(call)

    def _note(self, call: Call) -> None:
        """Keep the last answer: a task that waits, as for the NVSwitch fabric, acts on that one."""
        self._calls[_key(call.name, call.args)] = call


@dataclass(frozen=True)
class _RecordedDevice:
    recorder: Recorder
    path: str
    device: DeviceFile

    def ioctl(self, request: int, argument: ctypes.Structure) -> int:
        return self.recorder.ioctl(self.path, self.device, request, argument)


class Player(_Tape):
    """A question that was never put is answered as by a driver that lacks the feature."""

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
        if not (call := self._find(function.name, _values(args))):
            return b"not in the snapshot" if function.restype is ctypes.c_char_p else _NOT_SUPPORTED
        for place, buffer in enumerate(map(_buffer, args)):
            if buffer is not None and place in call.wrote:
                _fill(buffer, call.wrote[place])
                if call.result == _INSUFFICIENT_SIZE and len(buffer) == 4:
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
        if self._count > _MOST_CALLS:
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
        self._argument, self._beyond = memoryview(argument).cast("B"), memoryview(bytearray())
        self._pointer, self._size_at = slice(0, 0), None
        if request == _I915_QUERY:
            item = (ctypes.c_char * 24).from_address(struct.unpack_from("=8xQ", self._argument)[0])
            self._argument = memoryview(item).cast("B")
        if request in _POINTERS:
            at, self._size_at = _POINTERS[request]
            self._pointer = slice(at, at + 8)
            if address := int.from_bytes(self._argument[self._pointer], "little"):
                beyond = (ctypes.c_char * self._size()).from_address(address)
                self._beyond = memoryview(beyond).cast("B")

    def values(self) -> list[str]:
        argument = bytearray(self._argument)
        argument[self._pointer] = bytes(len(argument[self._pointer]))
        return [_trimmed(argument), _trimmed(self._beyond)]

    def fill(self, argument: str | None, beyond: str | None) -> None:
        if argument is not None:
            pointer = bytes(self._argument[self._pointer])
            _fill(self._argument, argument)
            self._argument[self._pointer] = pointer
            _check_size(self._size())  # the caller may allocate it
        if beyond is not None:
            _fill(self._beyond, beyond)

    def _size(self) -> int:
        at = self._size_at
        size = 0 if at is None else int(struct.unpack_from("=i", self._argument, at)[0])
        return max(size, 0)  # i915 puts a negative errno there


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
    def value(argument: Any) -> int | str:
        if (buffer := _buffer(argument)) is not None:
            return _trimmed(buffer)
        if isinstance(argument, ctypes._Pointer):
            argument = ctypes.cast(argument, ctypes.c_void_p)
        plain = getattr(argument, "value", argument)
        return pack(plain) if isinstance(plain, bytes) else int(plain or 0)

    return [value(each) for each in args]


def _trimmed(buffer: memoryview | bytearray) -> str:
    return pack(bytes(buffer).rstrip(b"\0"))


def _changes(before: Sequence[int | str], after: Sequence[int | str]) -> dict[int, str]:
    pairs = enumerate(zip(before, after, strict=True))
    return {place: str(new) for place, (old, new) in pairs if new != old}


def _fill(buffer: memoryview, data: str) -> None:
    buffer[:] = unpack(data)[: len(buffer)].ljust(len(buffer), b"\0")


def _check_size(size: int) -> None:
    if size > _LARGEST_BUFFER:
        raise ValueError(f"no driver's answer has a size of {size}")
