"""Runs and parses nvidia-smi, for `validate --cross-check`.

nvidia-smi always runs without privileges, or it would load modules and make device nodes.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpusteward.host import pci
from gpusteward.host.tasks import ProgramResult, TaskError, View
from gpusteward.vendors.common import tools
from gpusteward.vendors.common.telemetry import MIB, Reading
from gpusteward.vendors.common.tools import Tool, ToolError, ToolGpu
from gpusteward.vendors.nvidia import enumerator, userspace
from gpusteward.vendors.nvidia.mig.profiles import PROFILE_TRAIT
from gpusteward.vendors.types import (
    TASK_TIMEOUT,
    ContainerEdits,
    Device,
    DiscoveredGpu,
    HostContext,
)

# Every driver since 450 has these. The name comes last, since it could hold a comma.
_IDENTITY_FIELDS = (
    *("uuid", "pci.bus_id", "pci.device_id", "driver_version", "memory.total"),
    *("mig.mode.current", "temperature.gpu", "name"),
)
_SENSOR_FIELDS = (
    *("uuid", "temperature.gpu", "power.draw", "utilization.gpu", "memory.used"),
    *("ecc.errors.corrected.volatile.total", "ecc.errors.uncorrected.volatile.total"),
)
_ERROR_CELLS = ("[GPU requires reset]", "[GPU is lost]")
_LISTING_LINE = re.compile(
    r"^(?:GPU \d+: .*|\s+MIG (\S+) +Device +\d+:) \(UUID: (\S+)\)", re.MULTILINE
)


class NvidiaSmi(Tool):
    """The driver's nvidia-smi on one host."""

    name = "nvidia-smi"

    def __init__(self, context: HostContext) -> None:
        driver = userspace.find_driver(context)
        super().__init__(context, userspace.find_program(context.host, driver, self.name))

    def expected(self, gpu: DiscoveredGpu) -> dict[str, str]:
        mig_devices = (
            (device.traits[PROFILE_TRAIT], device.id)
            for device in gpu.devices
            if PROFILE_TRAIT in device.traits
        )
        return {
            "PCI address": pci.normal_address(gpu.function.address),
            "model": gpu.model,
            "UUID": gpu.uuid,
            "device id": gpu.function.device_hex,
            "driver version": gpu.driver_version,
            "MIG mode": "" if gpu.mig is None else "Enabled" if gpu.mig.enabled else "Disabled",
            "MIG devices": _format_mig_devices(mig_devices) if gpu.mig and gpu.mig.enabled else "",
        }

    async def list_gpus(self, ours: Sequence[DiscoveredGpu]) -> list[ToolGpu]:
        rows = await self._query(_IDENTITY_FIELDS)
        mig_devices: dict[str, list[tuple[str, str]]] = {}
        if any(row["mig.mode.current"] == "Enabled" for row in rows):
            mig_devices = parse_listing((await self._run("-L")).output)
        addresses = {gpu.uuid: gpu.function.address for gpu in ours if gpu.uuid}
        return [_tool_gpu(row, mig_devices.get(row["uuid"], []), addresses) for row in rows]

    async def read_sensors(self, gpus: Sequence[ToolGpu]) -> dict[str, Reading]:
        addresses = {gpu.properties["UUID"]: gpu.address for gpu in gpus}
        rows = [row for row in await self._query(_SENSOR_FIELDS) if row["uuid"] in addresses]
        return {addresses[row["uuid"]]: _reading(row) for row in rows}

    async def pod_view(
        self, gpu: DiscoveredGpu, device: Device, access: ContainerEdits, listed: ToolGpu
    ) -> tuple[str, str]:
        result = await self._run("-L", view=access.view())
        if not result.isolated:
            raise ToolError("this process may not have a mount namespace with a /dev of its own")
        seen = [
            uuid
            for parent, mig_devices in parse_listing(result.output).items()
            for uuid in (parent, *(uuid for _, uuid in mig_devices))
        ]
        wanted = dict.fromkeys((gpu.uuid, device.id))
        return " ".join(wanted), " ".join(seen) or tools.first_line(result.output)

    async def _query(self, fields: Sequence[str]) -> list[dict[str, str]]:
        result = await self._run(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
        rows = list(parse_rows(result.output, fields))
        # One lost GPU makes it fail, and it still lists the others.
        if not rows and "No devices were found" not in result.output:
            message = tools.first_line(result.output)
            raise ToolError(f"nvidia-smi lists no GPU (exit status {result.status}): {message}")
        return rows

    async def _run(self, *arguments: str, view: View | None = None) -> ProgramResult:
        assert self.path
        command = " ".join((self.name, *arguments))
        if view:
            command += f" # with only {' '.join(view.nodes)}"
        view = view or await asyncio.to_thread(enumerator.full_view, self.context)
        try:
            result = await self.context.host.execute_in(view, [self.path, *arguments], TASK_TIMEOUT)
        except TaskError as error:
            raise ToolError(f"nvidia-smi: {error}") from None
        self._keep(command, result.output)
        return result


def parse_rows(output: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    """Read the CSV of a query that begins with the UUID, and skip the error messages in it."""
    for line in output.splitlines():
        cells = line.split(", ", len(fields) - 1)
        if len(cells) == len(fields) and line.startswith(("GPU-", "[")):
            yield dict(zip(fields, cells, strict=True))


def parse_listing(output: str) -> dict[str, list[tuple[str, str]]]:
    """Read `nvidia-smi -L`: by each GPU's UUID, the profile and the UUID of its MIG devices."""
    gpus: dict[str, list[tuple[str, str]]] = {}
    mig_devices: list[tuple[str, str]] = []
    for profile, uuid in _LISTING_LINE.findall(output):
        if profile:
            mig_devices.append((profile, uuid))
        else:
            mig_devices = gpus[uuid] = []
    return gpus


def _tool_gpu(
    row: dict[str, str], mig_devices: Sequence[tuple[str, str]], addresses: Mapping[str, str]
) -> ToolGpu:
    known = {field: "" if cell.startswith("[") else cell for field, cell in row.items()}
    uuid, in_mig_mode = known["uuid"], known["mig.mode.current"] == "Enabled"
    address = pci.normal_address(known["pci.bus_id"])  # which a sandbox may hide
    return ToolGpu(
        address=addresses.get(uuid) or address or uuid,
        properties={
            "PCI address": address,
            "model": known["name"],
            "UUID": uuid,
            "device id": tools.device_id(known["pci.device_id"][:6]),  # the vendor's id follows
            "driver version": known["driver_version"],
            "MIG mode": known["mig.mode.current"],
            "MIG devices": _format_mig_devices(mig_devices) if in_mig_mode else "",
        },
        memory_mib=tools.number(known["memory.total"]),
        problem=next((cell.strip("[]") for cell in row.values() if cell in _ERROR_CELLS), ""),
    )


def _format_mig_devices(devices: Iterable[tuple[str, str]]) -> str:
    """List profiles and UUIDs. A suffix such as +me is left out: not every nvidia-smi prints it."""
    entries = (f"{profile.partition('gb')[0]}gb {uuid}" for profile, uuid in devices)
    return ", ".join(sorted(entries)) or "none"


def _reading(row: dict[str, str]) -> Reading:
    return Reading(
        utilization=tools.share(row["utilization.gpu"]),
        memory_used=tools.count(row["memory.used"], MIB),
        temperature=tools.number(row["temperature.gpu"]),
        power=tools.number(row["power.draw"]),
        corrected=tools.count(row["ecc.errors.corrected.volatile.total"]),
        uncorrected=tools.count(row["ecc.errors.uncorrected.volatile.total"]),
    )
