"""Runs and parses amd-smi, for `validate --cross-check`.

Its JSON has changed in most releases since ROCm 6.0. It lists each partition as a GPU, with the
partition's number as the PCI function.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpusteward.host import pci
from gpusteward.vendors.amd import partition_modes
from gpusteward.vendors.common import tools
from gpusteward.vendors.common.telemetry import MIB, Reading
from gpusteward.vendors.common.tools import Tool, ToolError, ToolGpu, pick
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu, HostContext

_PROGRAM_FOLDERS = ("/opt/rocm/bin", "/usr/bin", "/usr/local/bin")
_METRIC_OPTIONS = ("--usage", "--power", "--temperature", "--ecc", "--mem-usage")
_MISSPELT_TARGETS = {
    "gfx9010": "gfx90a",
    "gfx9012": "gfx90c",
}  # by releases that print it in decimal
_PER_PARTITION_CHECKS = ("UUID", tools.MEMORY_SIZE, tools.MEMORY_USED)
_AMBIGUOUS = "some releases of amd-smi give the first partition's, and some the whole GPU's"
_UNIFIED = "this amd-smi counts the host's memory that an APU may use, and not the APU's own"
_NO_VRAM = "amdgpu does not count the memory in use of a GPU that has no VRAM"

Row = dict[str, Any]


class AmdSmi(Tool):
    """The host's amd-smi."""

    name = "amd-smi"

    def __init__(self, context: HostContext) -> None:
        super().__init__(context, tools.find_program(context, self.name, _PROGRAM_FOLDERS))

    def expected(self, gpu: DiscoveredGpu) -> dict[str, str]:
        # The model is left out: the board's own name and libdrm's differ on most cards.
        return {
            "UUID": gpu.uuid,
            "device id": gpu.function.device_hex,
            "architecture": gpu.architecture,
            "partition mode": gpu.layout,
            "partitions": str(len(gpu.devices)),
            # With the kernel's own amdgpu, which has no version, amd-smi prints the kernel's.
            **({"driver version": gpu.driver_version} if gpu.driver_version else {}),
        }

    async def list_gpus(self, discovered: Sequence[DiscoveredGpu]) -> list[ToolGpu]:
        listed = await self._run("list", "-e")
        if not listed:
            return []
        static = await self._run("static", "--asic", "--driver", "--partition")
        metrics = await self._run("metric", *_METRIC_OPTIONS)
        addresses = {gpu.function.address for gpu in discovered}  # a VF is a function of its own
        partitions: dict[str, dict[str, Row]] = {}
        for index, row in listed.items():
            address = pci.normal_address(str(pick(row, "bdf")))
            if address and address not in addresses:
                address = f"{address[:-1]}0"
            partitions.setdefault(address or f"index {index}", {})[index] = row
        gpus = (_tool_gpu(address, rows, static, metrics) for address, rows in partitions.items())
        by_address = {gpu.function.address: gpu for gpu in discovered}
        return [self._with_memory_skips(gpu, by_address.get(gpu.address)) for gpu in gpus]

    async def read_sensors(self, gpus: Sequence[ToolGpu]) -> dict[str, Reading]:
        metrics = await self._run("metric", *_METRIC_OPTIONS)
        return {gpu.address: _reading(metrics.get(gpu.ids[0], {})) for gpu in gpus}

    async def pod_view(
        self, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, listed: ToolGpu
    ) -> tuple[str, str]:
        """Compare the render node that a pod is given with those that amd-smi names.

        amd-smi reads sysfs, so run in a pod's view it would still list every GPU.
        """
        if not listed.nodes:
            raise ToolError("this amd-smi does not name render nodes; `amd-smi list -e` would")
        given = " ".join(node.source for node in edits.nodes if node.key == "render")
        return given, given if given in listed.nodes else " ".join(listed.nodes)

    def _with_memory_skips(self, listed: ToolGpu, gpu: DiscoveredGpu | None) -> ToolGpu:
        """Mark the memory checks that make no sense on an APU.

        Older releases give an APU the memory that firmware sets aside, and newer ones KFD's.
        """
        if gpu is None:
            return listed
        skipped = {}
        if gpu.unified_memory_mib and listed.memory_mib == gpu.unified_memory_mib:
            skipped = dict.fromkeys((tools.MEMORY_SIZE, tools.MEMORY_USED), _UNIFIED)
        elif not self.context.host.find(f"{gpu.function.path}/mem_info_vram_used"):  # an MI300A
            skipped = {tools.MEMORY_USED: _NO_VRAM}
        return replace(listed, skipped={**skipped, **listed.skipped})

    async def _run(self, command: str, *options: str) -> dict[str, Row]:
        """Run a subcommand, and return each GPU's row by its index.

        Old releases and those in VMs lack some options, so a failure is retried without any.
        """
        try:
            answer = await self.ask_json(command, *options, "--json")
        except ToolError:
            answer = await self.ask_json(command, "--json")
        if isinstance(answer, dict):  # newer releases have the CPUs' rows beside the GPUs'
            answer = answer.get("gpu_data", [answer])
        rows = tools.rows(answer)
        if not all("gpu" in row for row in rows):
            raise ToolError(f"`amd-smi {command}` printed JSON of an unknown form")
        return {str(row["gpu"]): row for row in rows}


def _tool_gpu(
    address: str, listed: dict[str, Row], static: dict[str, Row], metrics: dict[str, Row]
) -> ToolGpu:
    """Join the rows of one GPU's partitions, from `list`, `static` and `metric`."""
    first = next(iter(listed))
    details = static.get(first)
    partition = pick(details, "partition")
    compute = pick(partition, "accelerator_partition") or pick(partition, "compute_partition")
    memory = pick(partition, "memory_partition")
    target = str(pick(details, "asic", "target_graphics_version") or "")
    version = pick(details, "driver", "version") or pick(details, "driver", "driver_version")
    layout = (
        partition_modes.layout_name(str(compute), str(memory or ""))
        if compute in partition_modes.COMPUTE
        else ""
    )
    divided = len(listed) > 1 or compute not in (None, "SPX")
    lists_partitions = len(listed) > 1 or "partition_id" in listed[first]  # 6.1 does not
    renders = [pick(row, "render") for row in listed.values()]
    return ToolGpu(
        address=address,
        properties={
            "UUID": _uuid(pick(listed[first], "hip_uuid")),
            "device id": tools.device_id(pick(details, "asic", "device_id")),
            "architecture": _MISSPELT_TARGETS.get(target, target),
            "partition mode": layout,
            "partitions": str(len(listed)) if lists_partitions or not divided else "",
            "driver version": str(version or ""),
        },
        memory_mib=_value(metrics.get(first), "mem_usage", "total_vram"),
        skipped=dict.fromkeys(_PER_PARTITION_CHECKS, _AMBIGUOUS) if divided else {},
        ids=tuple(listed),
        nodes=tuple(f"/dev/dri/{name}" for name in renders) if all(renders) else (),
    )


def _uuid(printed: Any) -> str:
    """Spell a UUID as discovery does. Releases differ in case and padding; zero means none."""
    match = re.fullmatch(r"GPU-(?:0x)?([0-9a-f]{1,16})", str(printed), re.IGNORECASE)
    return f"GPU-{int(match[1], 16):016x}" if match and int(match[1], 16) else ""


def _reading(row: Row) -> Reading:
    def errors(kind: str) -> int | None:
        return tools.count(_value(row, "ecc", f"total_{kind}_count", f"total_{kind}"))

    return Reading(
        utilization=tools.share(_value(row, "usage", "gfx_activity", "gfx_usage")),
        memory_used=tools.count(_value(row, "mem_usage", "used_vram"), MIB),  # labelled MB
        temperature=_value(row, "temperature", "hotspot", "edge"),
        power=_value(row, "power", "socket_power", "current_power"),
        corrected=errors("correctable"),
        uncorrected=errors("uncorrectable"),
    )


def _value(row: Row | None, section: str, *names: str) -> float | None:
    """Return the value of the first field that has one. Since ROCm 6.1, it comes with its unit."""
    for name in names:
        value = pick(row, section, name)
        amount = tools.number(pick(value, "value") if isinstance(value, dict) else value)
        if amount is not None:
            return amount
    return None
