"""NVIDIA's `Telemetry`: read sensors through NVML, and name them as the DCGM exporter does."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpusteward.host.tasks import Native, View
from gpusteward.vendors.common.telemetry import MIB, Measured, Reading, Series
from gpusteward.vendors.nvidia import container_edits, device_nodes, userspace
from gpusteward.vendors.nvidia.mig.profiles import PROFILE_TRAIT
from gpusteward.vendors.nvidia.nvml import handle_of
from gpusteward.vendors.types import TASK_TIMEOUT, DiscoveredGpu, HostContext

CHILD_IMPORTS = ("pynvml",)

_INSTANCE_ID = "GPU_I_ID"
_DCGM_HELP = {
    "GPU_UTIL": "The share of time in which a kernel ran, in percent.",
    "MEM_COPY_UTIL": "The share of time in which memory was read or written, in percent.",
    "FB_USED": "Memory in use, in MiB.",
    "FB_FREE": "Free memory, in MiB.",
    "GPU_TEMP": "The die's temperature, in degrees Celsius.",
    "MEMORY_TEMP": "The memory's temperature, in degrees Celsius.",
    "POWER_USAGE": "The board's power, in watts.",
    "TOTAL_ENERGY_CONSUMPTION": "Energy used since the driver was loaded, in millijoules.",
    "SM_CLOCK": "The multiprocessors' clock, in MHz.",
    "MEM_CLOCK": "The memory's clock, in MHz.",
    "ECC_SBE_VOL_TOTAL": "Corrected memory errors since the last reset.",
    "ECC_DBE_VOL_TOTAL": "Uncorrected memory errors since the last reset.",
    "XID_ERRORS": "The last XID since the agent started, or 0.",
}


async def sample(context: HostContext, gpus: Sequence[DiscoveredGpu]) -> dict[str, Reading]:
    """Read these GPUs and their MIG devices, by address. May raise TaskError."""
    request = {
        gpu.function.address: [
            device.id for device in gpu.devices if PROFILE_TRAIT in device.traits
        ]
        for gpu in gpus
    }
    view = await asyncio.to_thread(_view, context, gpus)
    return await context.host.run(read_sensors, request, view, TASK_TIMEOUT)


def _view(context: HostContext, gpus: Sequence[DiscoveredGpu]) -> View:
    """Return a view of only these GPUs, since NVML opens every GPU that it can see."""
    host, driver = context.host, userspace.find_driver(context)
    common = container_edits.common_edits(host, driver).view()
    nodes = {path: source for path, source in common.nodes.items() if path == "/dev/nvidiactl"}
    nodes |= {node.path: node.source for gpu in gpus for node in gpu.nodes}
    partitioned = (node for gpu in gpus if gpu.slices for node in gpu.nodes[:1])
    if minors := [node.numbers[1] for node in partitioned if node.numbers]:
        nodes |= device_nodes.existing_capability_nodes(host, driver, minors)
    return View(nodes, common.libraries)


def read_sensors(native: Native, request: dict[str, list[str]]) -> dict[str, Reading]:
    """The task that reads the sensors. `request` has each GPU's MIG UUIDs, by its address."""
    import pynvml as nvml

    nvml.nvmlLib = native.load(userspace.NVML)
    nvml.nvmlInit()
    readings = {}
    for address, mig_uuids in request.items():
        with contextlib.suppress(nvml.NVMLError):
            readings[address] = _read_gpu(nvml, handle_of(nvml, address))
        for uuid in mig_uuids if address in readings else ():
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
                readings[address].parts[uuid] = part = _read_memory(nvml, handle)
                part.exporter_values[_INSTANCE_ID] = nvml.nvmlDeviceGetGpuInstanceId(handle)
    nvml.nvmlShutdown()
    return readings


def _read_gpu(nvml: Any, handle: Any) -> Reading:
    def query(function: Callable[..., Any], *arguments: object) -> Any:
        with contextlib.suppress(nvml.NVMLError):
            return function(handle, *arguments)
        return None

    reading = _read_memory(nvml, handle)
    reading.temperature = query(nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU)
    if reading.temperature is None:  # that call is new, and this one is to be removed
        reading.temperature = query(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
    milliwatts = query(nvml.nvmlDeviceGetPowerUsage)
    reading.power = None if milliwatts is None else milliwatts / 1000
    reading.corrected, reading.uncorrected = (
        query(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    dcgm = {
        "TOTAL_ENERGY_CONSUMPTION": query(nvml.nvmlDeviceGetTotalEnergyConsumption),
        "SM_CLOCK": query(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        "MEM_CLOCK": query(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
    }
    if rates := query(nvml.nvmlDeviceGetUtilizationRates):  # a GPU in MIG mode has none
        reading.utilization = rates.gpu / 100
        dcgm |= {"GPU_UTIL": rates.gpu, "MEM_COPY_UTIL": rates.memory}
    fields = query(nvml.nvmlDeviceGetFieldValues, [nvml.NVML_FI_DEV_MEMORY_TEMP])
    if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS:
        dcgm["MEMORY_TEMP"] = fields[0].value.uiVal
    reading.exporter_values |= {name: value for name, value in dcgm.items() if value is not None}
    return reading


def _read_memory(nvml: Any, handle: Any) -> Reading:
    # The call's first version counts what the driver reserves as used.
    for version in (nvml.nvmlMemory_v2, None):
        with contextlib.suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version)
            dcgm = {"FB_USED": memory.used // MIB, "FB_FREE": memory.free // MIB}
            return Reading(memory_used=memory.used, memory_total=memory.total, exporter_values=dcgm)
    return Reading()


def compat_metrics(measured: Measured) -> Iterator[Series]:
    """Yield the series that the DCGM exporter would have for a GPU and its GPU instances."""
    gpu, reading = measured.gpu, measured.reading
    labels = {
        "gpu": str(measured.status.index),
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.function.address.upper().zfill(16),
        "device": gpu.nodes[0].path.rpartition("/")[2] if gpu.nodes else "",
        "modelName": gpu.model,
        "Hostname": measured.node,
        "DCGM_FI_DRIVER_VERSION": gpu.driver_version,
    }
    values = {
        **reading.exporter_values,
        "GPU_TEMP": reading.temperature,
        "POWER_USAGE": reading.power,
        "ECC_SBE_VOL_TOTAL": reading.corrected,
        "ECC_DBE_VOL_TOTAL": reading.uncorrected,
        "XID_ERRORS": measured.last_error,
    }
    # Compute instances share the memory of their GPU instance, which is reported once.
    by_instance: dict[float, list[str]] = {}
    for device_id, part in reading.parts.items():
        by_instance.setdefault(part.exporter_values.get(_INSTANCE_ID, 0), []).append(device_id)
        values |= dict.fromkeys(part.exporter_values)
    yield from _series(values, {**labels, **measured.sole_holder()})
    profiles = {device.id: device.traits.get(PROFILE_TRAIT, "") for device in gpu.devices}
    for instance_id, device_ids in by_instance.items():
        instance_labels = {
            **labels,
            _INSTANCE_ID: f"{instance_id:g}",
            "GPU_I_PROFILE": profiles.get(device_ids[0], "").split("c.")[-1],
            **measured.sole_holder(*device_ids),
        }
        yield from _series(reading.parts[device_ids[0]].exporter_values, instance_labels)


def _series(values: Mapping[str, float | None], labels: Mapping[str, str]) -> Iterator[Series]:
    for name, help_text in _DCGM_HELP.items():
        yield Series(f"DCGM_FI_DEV_{name}", help_text, labels, values.get(name))
