"""xpu-smi's `discovery` and `stats` with -j, as its release 1.3 prints them."""

import json

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel.telemetry import read_sensors
from gpusteward_lab.hardware.models import MIB
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.state import BootState, Gpu, digest


def xpu_smi(run: Invocation) -> list[str]:
    options, operands = run.parse("-j|--json", "-d|--device")
    boot, nodes = run.boot, {path for path, _ in run.machine.tree.walk("/dev")}
    gpus = [
        gpu
        for _, gpu in sorted(boot.gpu_functions.items())
        if gpu.driver in ("i915", "xe") and not boot.has(Fault.OFF_BUS, gpu)
        if f"/dev/dri/renderD{gpu.drm[0].render}" in nodes
    ]
    by_id = {str(index): gpu for index, gpu in enumerate(gpus)}
    if (id := options.get("-d")) is not None and id not in by_id:
        raise ExitError(json.dumps({"error": "Device not found"}, indent=4))
    match operands, "-j" in options, id:
        case ["discovery"], True, None:
            listed = [_list_entry(boot, int(id), gpu) for id, gpu in by_id.items()]
            answer: dict[str, object] = {"device_list": listed or None}
        case ["discovery"], True, str(id):
            answer = _list_entry(boot, int(id), by_id[id]) | _details(by_id[id])
        case ["stats"], True, str(id):
            answer = {"device_id": int(id), "device_level": _statistics(boot, by_id[id])}
        case _:
            raise ExitError("xpu-smi: the lab simulates only discovery and stats with -j", 2)
    return [json.dumps(answer, indent=4, sort_keys=True)]


def _list_entry(boot: BootState, id: int, gpu: Gpu) -> dict[str, object]:
    return {
        "device_function_type": "virtual" if boot.functions[gpu.address].physfn else "physical",
        "device_id": id,
        "device_name": f"Intel(R) Graphics [0x{gpu.model.device_id:04x}]",
        "device_type": "GPU",
        "drm_device": f"/dev/dri/card{gpu.drm[0].card}",
        "pci_bdf_address": gpu.address,
        "pci_device_id": hex(gpu.model.device_id),
        "uuid": gpu.uuid.removeprefix("GPU-"),
        "vendor_name": "Intel(R) Corporation",
    }


def _details(gpu: Gpu) -> dict[str, object]:
    return {
        "memory_physical_size_byte": str(gpu.model.memory_mib * MIB),
        "serial_number": f"LQAC{digest(gpu.uuid).hex()[:8].upper()}",
    }


def _statistics(boot: BootState, gpu: Gpu) -> list[dict[str, object]]:
    """Return the metrics for `stats`, without those that the GPU does not have."""
    sensors, size = read_sensors(boot, gpu), gpu.model.memory_mib * MIB
    values: dict[str, float] = {}
    if not (gpu.model.integrated or boot.functions[gpu.address].physfn):
        values |= {"POWER": sensors.watts, "GPU_CORE_TEMPERATURE": sensors.degrees}
    if size:
        values["MEMORY_USED"] = sensors.memory_used(size) / MIB
    return [
        {"metrics_type": f"XPUM_STATS_{name}", "value": value} for name, value in values.items()
    ]
