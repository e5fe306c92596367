"""The interface to a vendor's command-line tool, and helpers that parse its output.

`validate --cross-check` compares what the tool says with what gpusteward finds.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpusteward.host.base import HostError, ProgramFailedError
from gpusteward.vendors.common.telemetry import Reading
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DiscoveredGpu,
    HostContext,
)

# The checks that a tool may have a reason to skip.
MEMORY_SIZE, MEMORY_USED, UTILIZATION = "memory size", "memory used", "utilization"
_SERIAL = re.compile(r'("\w*serial\w*": *)"[^"]*"')


class ToolError(Exception):
    """The tool gave no answer that can be used. The message says why."""


class ToolRun(msgspec.Struct, frozen=True):
    """One call of a tool, kept for a bug report, without serial numbers."""

    command: str
    output: str


@dataclass(frozen=True)
class ToolGpu:
    """A GPU as the tool lists it."""

    address: str
    properties: Mapping[str, str]  # spelt as `Tool.expected` spells them; empty for N/A
    memory_mib: float | None = None
    problem: str = ""  # what the tool says is wrong with it
    skipped: Mapping[str, str] = field(default_factory=dict)  # why a check makes no sense here
    ids: tuple[str, ...] = ()  # the tool's own, for the GPU and then its other partitions
    nodes: tuple[str, ...] = ()  # the device node of each of those, if it names them


class Tool(ABC):
    """One vendor's tool on one host. The coroutines only read, and raise ToolError."""

    name: str
    memory_tolerance = 0.0  # as a share of the memory's size

    def __init__(self, context: HostContext, path: str | None) -> None:
        self.context = context
        self.path = path  # on the host; None if it is not installed
        self.runs: list[ToolRun] = []

    @abstractmethod
    def expected(self, gpu: DiscoveredGpu) -> dict[str, str]:
        """Return the properties that the tool should give, by the check's name. No I/O."""

    @abstractmethod
    async def list_gpus(self, discovered: Sequence[DiscoveredGpu]) -> list[ToolGpu]:
        """Return the tool's GPUs. A GPU that is among `discovered` has the same address."""

    @abstractmethod
    async def read_sensors(self, gpus: Sequence[ToolGpu]) -> dict[str, Reading]:
        """Return a reading for each address."""

    @abstractmethod
    async def pod_view(
        self, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, listed: ToolGpu
    ) -> tuple[str, str]:
        """Return the device that a pod with these edits should see, and what the tool says."""

    def _keep(self, command: str, output: str) -> None:
        """Add a call to `runs`, without its serial numbers."""
        self.runs.append(ToolRun(command, _SERIAL.sub(r'\1"(removed)"', output)))

    async def ask_json(self, *arguments: str) -> Any:
        """Run the tool on the host, and return the JSON that follows any warnings."""
        assert self.path
        command = " ".join((self.name, *arguments))
        try:
            output = await self.context.host.execute([self.path, *arguments], deadline=TASK_TIMEOUT)
        except HostError as error:
            output = error.output if isinstance(error, ProgramFailedError) else str(error)
            self._keep(command, output)
            raise ToolError(str(error)) from None
        self._keep(command, output)
        start = re.search(r"^(\{|\[\s*[\]{])", output, re.MULTILINE)
        try:
            answer, _ = json.JSONDecoder().raw_decode(output, start.start() if start else 0)
        except ValueError:
            raise ToolError(f"`{command}` printed no JSON: {first_line(output)}") from None
        if refusal := pick(answer, "error"):  # amd-smi 6.1 exits with 0 even then
            raise ToolError(f"`{command}` failed: {refusal}")
        return answer


def find_program(context: HostContext, name: str, folders: Sequence[str]) -> str | None:
    """Return the path by which to call a program. A script may depend on its link's place."""
    paths = (f"{folder}/{name}" for folder in folders)
    return next((path for path in paths if context.host.locate(path)), None)


def first_line(output: str) -> str:
    """Return the start of a tool's output, for a message."""
    return output.strip().partition("\n")[0] or "(nothing)"


def pick(value: Any, *keys: str) -> Any:
    """Follow keys into JSON. None if a key is missing, or a tool has put "N/A" in any place."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return None if value == "N/A" else value


def rows(value: Any) -> list[dict[str, Any]]:
    """Return the objects in a JSON list."""
    return [row for row in value if isinstance(row, dict)] if isinstance(value, list) else []


def number(value: Any) -> float | None:
    """Read a number that may be text, have a unit after it, or be words such as [N/A]."""
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?)(?: \S+)?", str(value))
    return float(match[1]) if match else None


def count(value: Any, unit: int = 1) -> int | None:
    """Read a number as `number` does, multiply it by `unit`, and round it."""
    return None if (amount := number(value)) is None else round(amount * unit)


def share(percent: Any) -> float | None:
    """Read a percentage as a fraction from 0 to 1."""
    return None if (amount := number(percent)) is None else amount / 100


def device_id(value: Any) -> str:
    """Spell a PCI device id as `Function.device_hex` does."""
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{1,4})", str(value).lower())
    return match[1].zfill(4) if match else ""
