"""The types of tasks: code that touches a driver, and runs in a child process, never in the agent.

Vendor libraries can hang, pin their driver against unloading and go stale on an upgrade, so each
use of one is a *task*: a module-level function from a request to a result, both msgspec types.
A task that imports something only when it runs lists it in its module's `CHILD_IMPORTS`.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import msgspec

Request = TypeVar("Request")
Result = TypeVar("Result")


class View(msgspec.Struct, frozen=True):
    """The part of the host that a task sees, like a container. Values are paths on the host."""

    nodes: dict[str, str] = {}  # by the path that the task opens
    libraries: dict[str, str] = {}  # by SONAME
    env: dict[str, str] = {}
    folders: dict[str, str] = {}  # by the path that the task sees


class ProgramResult(msgspec.Struct, frozen=True):
    """How a program ended that ran in a view."""

    status: int
    output: str  # with its standard error
    isolated: bool  # as in `Native`


class DeviceFile(Protocol):
    """An open device node."""

    def ioctl(self, request: int, argument: ctypes.Structure) -> int | None:
        """Issue an ioctl, which may write to `argument`. Returns its result, or raises OSError."""


class Native(Protocol):
    """A task's only way to the libraries and the device nodes of its view."""

    @property
    def isolated(self) -> bool:
        """Whether the view's device nodes are the only ones in /dev."""

    def load(self, soname: str) -> Any:
        """Load one of the view's libraries, as `ctypes.CDLL` does. Raises OSError."""

    def open(self, path: str) -> AbstractContextManager[DeviceFile]:
        """Open one of the view's device nodes for reading and writing. Raises OSError."""


Task = Callable[[Native, Request], Result]


class TaskError(Exception):
    """A task gave no result: it crashed, or could not start."""


class TaskTimeoutError(TaskError):
    """A task passed its deadline."""
