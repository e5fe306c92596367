"""amd-smi's `list`, `static` and `metric` with --json, as its release 10.1 prints them."""

import json
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.files.amd import kfd_memory
from gpusteward_lab.hardware.kernel import ras
from gpusteward_lab.hardware.kernel.module_table import MODULES
from gpusteward_lab.hardware.kernel.telemetry import read_sensors
from gpusteward_lab.hardware.models import MIB, AmdModel
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.state import BootState, DrmDevice, Gpu

_NO_VALUE = "N/A"
_OPTIONS = {
    "list": "-e",
    "static": "--asic --driver --partition",
    "metric": "--usage --power --temperature --ecc --mem-usage",
}


class _Partition(NamedTuple):
    gpu: Gpu
    model: AmdModel
    number: int
    drm: DrmDevice


def amd_smi(run: Invocation) -> list[str]:
    command = run.arguments[0] if run.arguments else ""
    options, operands = run.parse(f"--json {_OPTIONS.get(command, '')}")
    if command not in _OPTIONS or operands != [command] or "--json" not in options:
        raise ExitError("amd-smi: the lab simulates only list, static and metric with --json", 2)
    if "amdgpu" not in run.boot.modules:
        raise ExitError("ERROR:root:Drivers not loaded (amdgpu, amd_hsmp drivers not found)", 255)
    describe = {"list": _list_entry, "static": _static, "metric": _metric}[command]
    rows = [
        {"gpu": index, **describe(run.boot, partition)}
        for index, partition in enumerate(_partitions(run))
    ]
    return [json.dumps(rows if command == "list" else {"gpu_data": rows}, indent=4)]


def _partitions(run: Invocation) -> Iterator[_Partition]:
    """Yield the partitions whose render device the caller has."""
    nodes = {path for path, _ in run.machine.tree.walk("/dev")}
    for gpu in run.boot.driven_by("amdgpu"):
        assert isinstance(gpu.model, AmdModel)
        active = [device for device in gpu.drm if device.active]
        for number, device in enumerate(active):
            if f"/dev/dri/renderD{device.render}" in nodes and not run.boot.has(Fault.OFF_BUS, gpu):
                yield _Partition(gpu, gpu.model, number, device)


def _list_entry(boot: BootState, partition: _Partition) -> dict[str, object]:
    gpu, model, number, drm = partition
    serial = f"{0 if model.integrated else gpu.unique_id:016x}"
    digits = f"{serial[:2]}{number:02x}{model.device_id:04x}0000100080{serial[2:]}"
    return {
        "bdf": f"{gpu.address[:-1]}{number}",
        "uuid": str(uuid.UUID(digits)),
        "partition_id": number,
        "render": f"renderD{drm.render}",
        "card": f"card{drm.card}",
        "hip_uuid": f"GPU-{serial}",
    }


def _static(boot: BootState, partition: _Partition) -> dict[str, object]:
    gpu, model, number, _ = partition
    major, rest = divmod(model.gfx_target, 10000)
    minor, step = divmod(rest, 100)
    return {
        "asic": {
            "market_name": model.product,
            "device_id": hex(model.device_id),
            "asic_serial": f"0x{gpu.unique_id:016X}",
            "target_graphics_version": f"gfx{major}{minor:x}{step:x}",
        },
        "driver": {"name": "amdgpu", "version": MODULES["amdgpu"].version or boot.spec.kernel},
        "partition": {
            "accelerator_partition": (not number and gpu.partition) or _NO_VALUE,
            "memory_partition": (not number and gpu.partition and gpu.memory_mode) or _NO_VALUE,
            "partition_id": number,
        },
    }


def _metric(boot: BootState, partition: _Partition) -> dict[str, object]:
    """Return a partition's entry for `metric`.

    Only a GPU's first partition has sensors. The memory's size is KFD's, on an APU too.
    """
    gpu, model, number, _ = partition
    sensors, partitions = read_sensors(boot, gpu), sum(device.active for device in gpu.drm)
    total, used = kfd_memory(model) // partitions, sensors.memory_used(model.memory_mib * MIB)

    def measured(value: int, unit: str) -> object:
        return _NO_VALUE if number else {"value": value, "unit": unit}

    return {
        "usage": _NO_VALUE if number else {"gfx_activity": measured(sensors.percent, "%")},
        "power": {"socket_power": measured(sensors.watts, "W")},
        "temperature": {
            "edge": _NO_VALUE if model.dies > 1 else measured(sensors.degrees - 8, "C"),
            "hotspot": _NO_VALUE if model.integrated else measured(sensors.degrees, "C"),
        },
        "ecc": {
            "total_correctable_count": 0,
            "total_uncorrectable_count": sum(ras.errors(boot, gpu)),
        },
        "mem_usage": {
            "total_vram": {"value": total // MIB, "unit": "MB"},
            "used_vram": {"value": used // partitions // MIB, "unit": "MB"},
        },
    }
