"""The client of a node's control socket, which injects faults and reads the ground truth."""

import socket
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.ground_truth import GroundTruth
from gpusteward_lab.hardware.journal import Write
from gpusteward_lab.hardware.sockets import short_address
from gpusteward_lab.hardware.state import Gpu

_TIMEOUT = 30
T = TypeVar("T")


class ControlRequest(msgspec.Struct):
    """One request, sent as a line of JSON. Each verb uses only some of the fields."""

    verb: Literal[
        "fault",
        "journal",
        "modules",
        "launches",
        "gpus",
        "start-process",
        "end-process",
        "usable",
        "ground-truth",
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
    """The result of a request, or the message of its refusal."""

    result: Any = None
    refusal: str | None = None


class Control:
    """Calls the like methods of a node's `Machine`. Raises OSError if the node is not running."""

    def __init__(self, sock: Path) -> None:
        self._path = sock

    def fault(self, name: str, gpu: int | None = None, clear: bool = False) -> None:
        """Set or clear a fault, which shows everywhere by the time this returns."""
        self._request(ControlRequest("fault", name, gpu, clear), type(None))

    def journal(self) -> list[Write]:
        return self._request(ControlRequest("journal"), list[Write])

    def modules(self) -> dict[str, int]:
        """Return the loaded modules, each with a number that is new at every load."""
        return self._request(ControlRequest("modules"), dict[str, int])

    def launches(self) -> dict[int, int]:
        """Return how many kernels were launched on each GPU since the boot, by its index."""
        return self._request(ControlRequest("launches"), dict[int, int])

    def gpus(self) -> list[Gpu]:
        return self._request(ControlRequest("gpus"), list[Gpu])

    def usable(self, index: int) -> bool:
        """Return whether a workload that is given this GPU's nodes would work now."""
        return self._request(ControlRequest("usable", gpu=index), bool)

    def ground_truth(self) -> GroundTruth:
        return self._request(ControlRequest("ground-truth"), GroundTruth)

    def log(self, line: str) -> None:
        """Add a message of the kernel's own to /dev/kmsg."""
        self._request(ControlRequest("log", line=line), type(None))

    def reboot_requested(self) -> bool:
        """Return whether a program of the node has asked for a reboot since the last one."""
        return self._request(ControlRequest("reboot-requested"), bool)

    def start_process(self, name: str, *held: int | str) -> int:
        """Start a process that keeps GPUs (by index) or device nodes open, and return its pid."""
        return self._request(ControlRequest("start-process", name=name, held=held), int)

    def end_process(self, pid: int) -> None:
        self._request(ControlRequest("end-process", pid=pid), type(None))

    def _request(self, request: ControlRequest, result: type[T]) -> T:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            with short_address(self._path) as address:
                connection.connect(address)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line:
            raise ConnectionResetError(f"{self._path} closed without an answer")
        reply = msgspec.json.decode(line, type=ControlReply)
        if reply.refusal is not None:
            raise FaultError(reply.refusal)
        return msgspec.convert(reply.result, result, str_keys=True)
