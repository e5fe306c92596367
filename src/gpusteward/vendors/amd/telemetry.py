"""Reads amdgpu's sensors from sysfs, and names them as AMD's device metrics exporter does."""

from collections.abc import Iterator

from gpusteward.host.base import Host
from gpusteward.host.pci import Function
from gpusteward.vendors.amd import health
from gpusteward.vendors.common.telemetry import (
    MIB,
    Measured,
    Reading,
    Series,
    hwmon,
    scaled,
    temperatures,
)

_MEANINGS = {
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


def read(host: Host, function: Function) -> Reading:
    """No device is opened, so nothing here can stand in the way of a repartition."""
    folder, path = hwmon(host, function), function.path
    degrees = dict(temperatures(host, folder))
    now, mean = (scaled(host, f"{folder}/power1_{each}", 1e6) for each in ("input", "average"))
    busy = host.number(f"{path}/gpu_busy_percent")
    counts, bad_pages = (
        health.counts(host, function.address),
        health.bad_pages(host, function.address),
    )
    errors = {kind: sum(by_block.values()) for kind, by_block in counts.items() if by_block}
    own = {
        "gfx_activity": busy,
        "umc_activity": host.number(f"{path}/mem_busy_percent"),
        "edge_temperature": degrees.get("edge"),
        "junction_temperature": degrees.get("junction"),
        "memory_temperature": degrees.get("mem"),
        "package_power": now,
        "average_package_power": mean,
    }
    return Reading(
        utilization=None if busy is None else busy / 100,
        memory_used=host.number(f"{path}/mem_info_vram_used"),
        memory_total=host.number(f"{path}/mem_info_vram_total"),
        temperature=degrees.get("junction", degrees.get("edge")),
        power=mean if now is None else now,
        corrected=errors.get("ce"),
        uncorrected=errors.get("ue"),
        deferred=errors.get("de"),
        bad_pages=None if bad_pages is None else len(bad_pages),
        exporter_values={name: value for name, value in own.items() if value is not None},
    )


def compat_metrics(measured: Measured) -> Iterator[Series]:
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
    for name, meaning in _MEANINGS.items():
        yield Series(f"gpu_{name}", meaning, labels, values.get(name))
