"""The client of a node's control socket, through which its hardware is broken and examined."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from gpusteward_lab.hardware.faults import FaultError, parse_fault
from gpusteward_lab.hardware.ground_truth import GroundTruth
from gpusteward_lab.hardware.journal import Write
from gpusteward_lab.hardware.state import Gpu

__all__ = ["Control", "FaultError", "Gpu", "Write", "parse_fault"]

_TIMEOUT = 30
T = TypeVar("T")


class ControlRequest(msgspec.Struct):
    verb: Literal[
        "fault",
        "journal",
        "modules",
        "launches",
        "gpus",
        "start-process",
        "end-process",
        "usable",
        "census",
        "log",
        "reboot-requested",
    ]
    fault: str = ""
    gpu: int | None = None
    clear: bool = False
    name: str = ""
    held: tuple[int | str, ...] = ()
    pid: int = 0
    line: str = ""


class ControlReply(msgspec.Struct):
    result: Any = None
    refusal: str | None = None


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yield a name for `path` that fits the 108 bytes of a socket address, however deep it is."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Control:
    """Every method raises OSError if the node is not running."""

    def __init__(self, sock: Path) -> None:
        self._path = sock

    def fault(self, name: str, gpu: int | None = None, clear: bool = False) -> None:
        """Set or clear a fault, which shows everywhere by the time this returns."""
        self._ask(ControlRequest("fault", name, gpu, clear), type(None))

    def journal(self) -> list[Write]:
        return self._ask(ControlRequest("journal"), list[Write])

    def modules(self) -> dict[str, int]:
        """Return the loaded modules, each with a number that is new at every load."""
        return self._ask(ControlRequest("modules"), dict[str, int])

    def launches(self) -> dict[int, int]:
        """Return how many kernels were launched on each GPU since the boot, by its index."""
        return self._ask(ControlRequest("launches"), dict[int, int])

    def gpus(self) -> list[Gpu]:
        return self._ask(ControlRequest("gpus"), list[Gpu])

    def usable(self, index: int) -> bool:
        """Say whether a workload that is given this GPU's nodes would work now."""
        return self._ask(ControlRequest("usable", gpu=index), bool)

    def ground_truth(self) -> GroundTruth:
        return self._ask(ControlRequest("census"), GroundTruth)

    def log(self, line: str) -> None:
        """Add a message of the kernel's own to /dev/kmsg."""
        self._ask(ControlRequest("log", line=line), type(None))

    def reboot_requested(self) -> bool:
        """Say whether a program of the node has asked for a reboot since the last one."""
        return self._ask(ControlRequest("reboot-requested"), bool)

    def start_process(self, name: str, *held: int | str) -> int:
        """Start a process that keeps GPUs (by index) or device nodes open, and return its pid."""
        return self._ask(ControlRequest("start-process", name=name, held=held), int)

    def end_process(self, pid: int) -> None:
        self._ask(ControlRequest("end-process", pid=pid), type(None))

    def _ask(self, command: ControlRequest, result: type[T]) -> T:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            with short_address(self._path) as address:
                connection.connect(address)
            connection.sendall(msgspec.json.encode(command) + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line:
            raise ConnectionResetError(f"{self._path} closed without an answer")
        reply = msgspec.json.decode(line, type=ControlReply)
        if reply.refusal is not None:
            raise FaultError(reply.refusal)
        return msgspec.convert(reply.result, result, str_keys=True)
