"""Reads amdgpu's sensors from sysfs, and names them as AMD's device metrics exporter does.

This module is AMD's `Telemetry`.
"""

from collections.abc import Iterator, Sequence

from gpusteward.host.base import Host
from gpusteward.host.pci import Function
from gpusteward.vendors.amd import health
from gpusteward.vendors.common.telemetry import (
    MIB,
    Measured,
    Reading,
    Series,
    from_sysfs,
    hwmon,
    scaled,
    temperatures,
)
from gpusteward.vendors.types import DiscoveredGpu, HostContext

_METRIC_HELP = {
    "gfx_activity": "How busy the graphics engine is, in percent.",
    "umc_activity": "How busy the memory is, in percent.",
    "used_vram": "Memory in use, in MiB.",
    "free_vram": "Free memory, in MiB.",
    "total_vram": "All of its memory, in MiB.",
    "edge_temperature": "The temperature at the die's edge, in degrees Celsius.",
    "junction_temperature": "The temperature of the die's hottest spot, in degrees Celsius.",
    "memory_temperature": "The memory's temperature, in degrees Celsius.",
    "package_power": "The package's power now, in watts.",
    "average_package_power": "The package's mean power, in watts.",
    "ecc_correct_total": "Corrected errors since the driver was loaded.",
    "ecc_uncorrect_total": "Uncorrected errors since the driver was loaded.",
    "health": "1 if it holds a passing verdict, and 0 if it holds another.",
}


async def sample(context: HostContext, gpus: Sequence[DiscoveredGpu]) -> dict[str, Reading]:
    """Read each GPU's sensors. No device is opened, so this never holds up a repartition."""
    return await from_sysfs(context.host, gpus, _read)


def _read(host: Host, function: Function) -> Reading:
    folder, path = hwmon(host, function), function.path
    degrees = dict(temperatures(host, folder))
    power = scaled(host, f"{folder}/power1_input", 1e6)
    mean_power = scaled(host, f"{folder}/power1_average", 1e6)
    busy_percent = host.number(f"{path}/gpu_busy_percent")
    counts, bad_pages = (
        health.error_counts(host, function.address),
        health.bad_pages(host, function.address),
    )
    errors = {kind: sum(by_block.values()) for kind, by_block in counts.items() if by_block}
    values = {
        "gfx_activity": busy_percent,
        "umc_activity": host.number(f"{path}/mem_busy_percent"),
        "edge_temperature": degrees.get("edge"),
        "junction_temperature": degrees.get("junction"),
        "memory_temperature": degrees.get("mem"),
        "package_power": power,
        "average_package_power": mean_power,
    }
    return Reading(
        utilization=None if busy_percent is None else busy_percent / 100,
        memory_used=host.number(f"{path}/mem_info_vram_used"),
        memory_total=host.number(f"{path}/mem_info_vram_total"),
        temperature=degrees.get("junction", degrees.get("edge")),
        power=mean_power if power is None else power,
        corrected=errors.get("ce"),
        uncorrected=errors.get("ue"),
        deferred=errors.get("de"),
        bad_pages=None if bad_pages is None else len(bad_pages),
        exporter_values={name: value for name, value in values.items() if value is not None},
    )


def compat_metrics(measured: Measured) -> Iterator[Series]:
    """Yield a GPU's readings under the names and labels of AMD's exporter."""
    status, reading = measured.status, measured.reading
    labels = {
        "gpu_id": str(status.index),
        "gpu_uuid": status.uuid,
        "card_model": status.model,
        "hostname": measured.node,
        **measured.sole_holder(),
    }
    values = {
        **reading.exporter_values,
        "ecc_correct_total": reading.corrected,
        "ecc_uncorrect_total": reading.uncorrected,
        "health": status.usable if status.verdict else None,
    }
    if reading.memory_used is not None and reading.memory_total is not None:
        used, total = reading.memory_used // MIB, reading.memory_total // MIB
        values |= {"used_vram": used, "free_vram": total - used, "total_vram": total}
    for name, help_text in _METRIC_HELP.items():
        yield Series(f"gpu_{name}", help_text, labels, values.get(name))
