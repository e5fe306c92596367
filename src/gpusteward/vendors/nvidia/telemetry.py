"""Reads NVIDIA's sensors through NVML, and names them as the DCGM exporter does."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpusteward.host.native import Native, View
from gpusteward.vendors import types
from gpusteward.vendors.common.telemetry import MIB, Measured, Reading, Series
from gpusteward.vendors.nvidia import userspace
from gpusteward.vendors.nvidia.mig import caps
from gpusteward.vendors.nvidia.mig.discovery import PROFILE
from gpusteward.vendors.nvidia.nvml import handle_of
from gpusteward.vendors.types import DiscoveredGpu, HostContext

CHILD_IMPORTS = ("pynvml",)

_INSTANCE = "GPU_I_ID"
_MEANINGS = {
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
    request = {
        gpu.function.address: [each.id for each in gpu.devices if PROFILE in each.traits]
        for gpu in gpus
    }
    view = await asyncio.to_thread(_view, context, gpus)
    return await context.host.run(read, request, view, types.TASK_TIMEOUT)


def _view(context: HostContext, gpus: Sequence[DiscoveredGpu]) -> View:
    """NVML opens every GPU that it can see, so it is shown only these."""
    found = userspace.find_driver(context)
    shared = userspace.shared_access(context.host, found).view()
    nodes = {path: source for path, source in shared.nodes.items() if path == "/dev/nvidiactl"}
    nodes |= {node.path: node.source for gpu in gpus for node in gpu.nodes}
    divided = (node for gpu in gpus if gpu.slices for node in gpu.nodes[:1])
    if minors := [node.numbers[1] for node in divided if node.numbers]:
        nodes |= caps.in_view(context.host, found, minors)
    return View(nodes, shared.libraries)


def read(native: Native, request: dict[str, list[str]]) -> dict[str, Reading]:
    """The task. It takes each GPU's address, with the UUIDs of its MIG devices."""
    import pynvml as nvml

    nvml.nvmlLib = native.load(userspace.NVML)
    nvml.nvmlInit()
    found = {}
    for address, instances in request.items():
        with contextlib.suppress(nvml.NVMLError):
            found[address] = _of_gpu(nvml, handle_of(nvml, address))
        for uuid in instances if address in found else ():
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
                found[address].parts[uuid] = part = _memory(nvml, handle)
                part.exporter_values[_INSTANCE] = nvml.nvmlDeviceGetGpuInstanceId(handle)
    nvml.nvmlShutdown()
    return found


def _of_gpu(nvml: Any, handle: Any) -> Reading:
    def ask(question: Callable[..., Any], *more: object) -> Any:
        with contextlib.suppress(nvml.NVMLError):
            return question(handle, *more)
        return None

    found = _memory(nvml, handle)
    found.temperature = ask(nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU)
    if found.temperature is None:  # that call is new, and this one is to be removed
        found.temperature = ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
    milliwatts = ask(nvml.nvmlDeviceGetPowerUsage)
    found.power = None if milliwatts is None else milliwatts / 1000
    found.corrected, found.uncorrected = (
        ask(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    own = {
        "TOTAL_ENERGY_CONSUMPTION": ask(nvml.nvmlDeviceGetTotalEnergyConsumption),
        "SM_CLOCK": ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        "MEM_CLOCK": ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
    }
    if rates := ask(nvml.nvmlDeviceGetUtilizationRates):  # a GPU in MIG mode has none
        found.utilization = rates.gpu / 100
        own |= {"GPU_UTIL": rates.gpu, "MEM_COPY_UTIL": rates.memory}
    fields = ask(nvml.nvmlDeviceGetFieldValues, [nvml.NVML_FI_DEV_MEMORY_TEMP])
    if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS:
        own["MEMORY_TEMP"] = fields[0].value.uiVal
    found.exporter_values |= {name: value for name, value in own.items() if value is not None}
    return found


def _memory(nvml: Any, handle: Any) -> Reading:
    """The call's first version counts what the driver reserves as used."""
    for version in (nvml.nvmlMemory_v2, None):
        with contextlib.suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, version)
            own = {"FB_USED": memory.used // MIB, "FB_FREE": memory.free // MIB}
            return Reading(memory_used=memory.used, memory_total=memory.total, exporter_values=own)
    return Reading()


def compat_metrics(measured: Measured) -> Iterator[Series]:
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
    # Compute instances share the memory of their GPU instance, which is told once.
    instances: dict[float, list[str]] = {}
    for id, part in reading.parts.items():
        instances.setdefault(part.exporter_values.get(_INSTANCE, 0), []).append(id)
        values |= dict.fromkeys(part.exporter_values)
    yield from _series(values, {**labels, **measured.sole_holder()})
    profiles = {each.id: each.traits.get(PROFILE, "") for each in gpu.devices}
    for number, ids in instances.items():
        which = {
            _INSTANCE: f"{number:g}",
            "GPU_I_PROFILE": profiles.get(ids[0], "").split("c.")[-1],
        }
        yield from _series(
            reading.parts[ids[0]].exporter_values, {**labels, **which, **measured.sole_holder(*ids)}
        )


def _series(values: Mapping[str, float | None], labels: Mapping[str, str]) -> Iterator[Series]:
    for name, meaning in _MEANINGS.items():
        yield Series(f"DCGM_FI_DEV_{name}", meaning, labels, values.get(name))
