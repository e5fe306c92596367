"""Runs and parses xpu-smi, for `validate --cross-check`.

Its statistics have one form in version 1, and another in version 2.
"""

from collections.abc import Sequence
from typing import Any

from gpusteward.host import pci
from gpusteward.vendors.common import tools
from gpusteward.vendors.common.telemetry import MIB, Reading
from gpusteward.vendors.common.tools import Tool, ToolError, ToolGpu, pick
from gpusteward.vendors.types import ContainerEdits, Device, DiscoveredGpu, HostContext

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin")
_INTEGRATED_SLOT = "0000:00:02."
_NOT_IDLE = "gpusteward counts the time awake, and xpu-smi the engines' busy time"
_SHARED_MEMORY = "an integrated GPU has no memory of its own"
_USE_HIDDEN = "the kernel's own i915 tells the memory in use only to a process with CAP_PERFMON"


class XpuSmi(Tool):
    """The host's xpu-smi."""

    name = "xpu-smi"
    memory_tolerance = 0.1  # it gives the physical size, of which the driver keeps some back

    def __init__(self, context: HostContext) -> None:
        super().__init__(context, tools.find_program(context, self.name, _PROGRAM_FOLDERS))

    def expected(self, gpu: DiscoveredGpu) -> dict[str, str]:
        # The model is left out: xpu-smi calls many cards only "Intel(R) Graphics [0xe211]".
        return {
            "device id": gpu.function.device_hex,
            "function type": "virtual" if gpu.function.virtual else "physical",
        }

    async def list_gpus(self, discovered: Sequence[DiscoveredGpu]) -> list[ToolGpu]:
        answer = await self._run("discovery")
        if "device_list" not in answer:
            raise ToolError("`xpu-smi discovery` printed JSON of an unknown form")
        return [await self._describe(row) for row in tools.rows(answer["device_list"])]

    async def read_sensors(self, gpus: Sequence[ToolGpu]) -> dict[str, Reading]:
        return {gpu.address: _reading(await self._run("stats", "-d", gpu.ids[0])) for gpu in gpus}

    async def pod_view(
        self, gpu: DiscoveredGpu, device: Device, edits: ContainerEdits, listed: ToolGpu
    ) -> tuple[str, str]:
        """Compare a pod's card node with the one that xpu-smi names. A pod gets no xpu-smi."""
        given = " ".join(node.source for node in edits.nodes if node.key == "card")
        if not (given and listed.nodes):
            raise ToolError("xpu-smi names no card node that a pod would get")
        return given, listed.nodes[0]

    async def _describe(self, row: dict[str, Any]) -> ToolGpu:
        index, node = str(row.get("device_id")), pick(row, "drm_device")
        address = pci.normal_address(str(row.get("pci_bdf_address"))) or f"index {index}"
        details = await self._run("discovery", "-d", index)
        size = tools.number(details.get("memory_physical_size_byte"))
        skipped = {tools.UTILIZATION: _NOT_IDLE}
        if address.startswith(_INTEGRATED_SLOT):
            skipped |= dict.fromkeys((tools.MEMORY_SIZE, tools.MEMORY_USED), _SHARED_MEMORY)
        elif self._hides_memory_use(address):
            skipped[tools.MEMORY_USED] = _USE_HIDDEN
        return ToolGpu(
            address=address,
            properties={
                "device id": tools.device_id(row.get("pci_device_id")),
                "function type": str(pick(row, "device_function_type") or ""),
            },
            memory_mib=size / MIB if size else None,
            skipped=skipped,
            ids=(index,),
            nodes=(str(node),) if node else (),
        )

    def _hides_memory_use(self, address: str) -> bool:
        """Whether a GPU is on the kernel's own i915. Intel's builds show memory use in sysfs."""
        host, drm = self.context.host, f"{pci.DEVICES}/{address}/drm"
        shown = any(host.find(f"{drm}/{name}/lmem_avail_bytes") for name in host.names(drm))
        return pci.driver_of(host, address) == "i915" and not shown

    async def _run(self, *arguments: str) -> dict[str, Any]:
        answer = await self.ask_json(*arguments, "-j")
        if not isinstance(answer, dict):
            raise ToolError(f"`xpu-smi {arguments[0]}` printed JSON of an unknown form")
        return answer


def _reading(stats: dict[str, Any]) -> Reading:
    power = _tile_values(stats, "XPUM_STATS_POWER", "power", "gpu_power_w")
    degrees = _tile_values(
        stats, "XPUM_STATS_GPU_CORE_TEMPERATURE", "temperature", "gpu_core_celsius"
    )
    used_mib = _tile_values(stats, "XPUM_STATS_MEMORY_USED", "memory", "used_mib")
    return Reading(
        power=sum(power) if power else None,
        temperature=max(degrees, default=None),
        memory_used=round(sum(used_mib) * MIB) if used_mib else None,
    )


def _tile_values(stats: dict[str, Any], metric: str, *keys: str) -> list[float]:
    """Return the device's one value, or else each tile's. `keys` lead to those of version 2."""

    def values(metrics: Any) -> list[Any]:
        return [
            row.get("value") for row in tools.rows(metrics) if row.get("metrics_type") == metric
        ]

    if isinstance(tiles := pick(stats, *keys), dict):
        printed = [pick(tile, "current") for tile in tiles.values()]
    else:
        printed = values(stats.get("device_level")) or [
            value
            for tile in tools.rows(stats.get("tile_level"))
            for value in values(tile.get("data_list"))
        ]
    return [amount for value in printed if (amount := tools.number(value)) is not None]
