"""Makes a Python class into a C library, with one instance for each process that loads it."""

import errno
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.machine import Machine

# A pointer, handle or size_t. A plain `int` parameter is a C int, whose upper half is garbage.
Word = Annotated[int, "64 bits"]

Method = TypeVar("Method", bound=Callable[..., int | None])


class StatusError(Exception):
    """Ends a library function with this return code."""

    def __init__(self, code: int) -> None:
        self.code = code


class Export(NamedTuple):
    """A method that C can call."""

    method: Callable[..., int | None]
    masks: tuple[int, ...]  # one for each argument


def export(*symbols: str) -> Callable[[Method], Method]:
    """Give a method its C names. Returning None from it means success."""

    def mark(method: Method) -> Method:
        vars(method)["symbols"] = symbols
        return method

    return mark


class Library:
    """The base of the simulated libraries. Methods marked with `export` are their C functions."""

    soname: ClassVar[str]
    null_argument: ClassVar[int]  # the return code for a null pointer
    no_driver: ClassVar[int]  # the return code when there is no simulator to talk to
    exports: ClassVar[dict[str, Export]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.exports = dict(getattr(cls, "exports", {}))
        for method in vars(cls).values():
            for symbol in getattr(method, "symbols", ()):
                _, *parameters = inspect.signature(method).parameters.values()
                widths = [64 if parameter.annotation == Word else 32 for parameter in parameters]
                cls.exports[symbol] = Export(method, tuple((1 << bits) - 1 for bits in widths))

    def __init__(self, machine: Machine, caller: Caller) -> None:
        self.machine = machine
        self.caller = caller

    @classmethod
    def failure(cls, symbol: str) -> int:
        """Return what a function gives when the simulator cannot answer: an error, or NULL."""
        returns_pointer = inspect.signature(cls.exports[symbol].method).return_annotation == Word
        return 0 if returns_pointer else cls.no_driver

    def call(self, symbol: str, registers: Sequence[int]) -> int:
        """Call a function with the argument registers of a C caller, and return its result."""
        method, masks = self.exports[symbol]
        try:
            return method(self, *(r & m for r, m in zip(registers, masks, strict=False))) or 0
        except StatusError as status:
            return status.code
        except OSError as error:
            if error.errno == errno.EFAULT:
                return self.null_argument
            raise
