"""What a vendor's own tool says, in terms that fit every vendor. `--cross-check` compares it."""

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
    trouble: str = ""  # what the tool says is wrong with it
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
        """No I/O. Return the properties that the tool should give, by the check's name."""

    @abstractmethod
    async def list_gpus(self, ours: Sequence[DiscoveredGpu]) -> list[ToolGpu]:
        """Return its GPUs. One that is among `ours`, which discovery found, has that address."""

    @abstractmethod
    async def read_sensors(self, gpus: Sequence[ToolGpu]) -> dict[str, Reading]:
        """Return a reading for each address."""

    @abstractmethod
    async def pod_view(
        self, gpu: DiscoveredGpu, device: Device, access: ContainerEdits, listed: ToolGpu
    ) -> tuple[str, str]:
        """Return what a pod with this access should have, and what it has by the tool's word."""

    def _keep(self, command: str, output: str) -> None:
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
    return output.strip().partition("\n")[0] or "(nothing)"


def pick(value: Any, *keys: str) -> Any:
    """Follow keys into JSON. The tools print "N/A" in place of any part, so None is the answer."""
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
    return None if (amount := number(value)) is None else round(amount * unit)


def share(percent: Any) -> float | None:
    return None if (amount := number(percent)) is None else amount / 100


def device_id(value: Any) -> str:
    """Spell a PCI device id as `Function.device_hex` does."""
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{1,4})", str(value).lower())
    return match[1].zfill(4) if match else ""
