"""nvidia-smi without privileges: `-L` and `--query-gpu`, answered by NVML in the caller's view.

The formats follow captures of drivers 590 to 610, and the exit codes its manual.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpusteward.host.tasks import Native
from gpusteward_lab.hardware.programs.invocation import ProgramExit

_BAD_ARGUMENT, _NO_DEVICES, _NO_DRIVER, _NO_LIBRARY = 2, 6, 9, 12
_QUERY = "--query-gpu="
_ERRORS = {3: "[N/A]", 4: "[Insufficient Permissions]", 16: "[GPU requires reset]"}


def nvidia_smi(native: Native, arguments: Sequence[str]) -> ProgramExit:
    import pynvml as nvml

    match arguments:
        case ["-L"]:
            fields = []
        case [query, "--format=csv,noheader,nounits"] if query.startswith(_QUERY):
            fields = query.removeprefix(_QUERY).split(",")
        case _:
            return ProgramExit(_BAD_ARGUMENT, "Invalid combination of input arguments.\n")
    try:
        nvml.nvmlLib = native.load("libnvidia-ml.so.1")
        nvml.nvmlInit()
    except OSError:
        return ProgramExit(_NO_LIBRARY, "NVIDIA-SMI couldn't find libnvidia-ml.so library.\n")
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED:
            reason = "it couldn't communicate with the NVIDIA driver."
            return ProgramExit(_NO_DRIVER, f"NVIDIA-SMI has failed because {reason}\n")
        return ProgramExit(error.value, f"Failed to initialize NVML: {error}\n")
    try:
        return _report(nvml, fields)
    finally:
        nvml.nvmlShutdown()


def _report(nvml: Any, fields: Sequence[str]) -> ProgramExit:
    readers, count = _readers(nvml), nvml.nvmlDeviceGetCount()
    if unknown := [field for field in fields if field not in readers]:
        return ProgramExit(
            _BAD_ARGUMENT, f'Field "{unknown[0]}" is not a valid field to query.\n\n'
        )
    if not count:
        return ProgramExit(_NO_DEVICES, "No devices were found\n")

    def cell(field: str, gpu: Any) -> str:
        try:
            return str(readers[field](gpu))
        except nvml.NVMLError as error:
            return _ERRORS.get(error.value, "[Unknown Error]")

    status, lines = 0, []
    for index in range(count):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            status = error.value
            lines.append(f"Unable to determine the device handle for GPU{index}: {error}")
            continue
        if fields:
            lines.append(", ".join(cell(field, gpu) for field in fields))
        else:
            lines.append(f"GPU {index}: {cell('name', gpu)} (UUID: {cell('uuid', gpu)})")
            lines += _mig_devices(nvml, gpu)
    return ProgramExit(status, "".join(f"{line}\n" for line in lines))


def _readers(nvml: Any) -> dict[str, Callable[[Any], object]]:
    def ecc_errors(kind: int) -> Callable[[Any], object]:
        return lambda gpu: nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)

    return {
        "uuid": nvml.nvmlDeviceGetUUID,
        "name": nvml.nvmlDeviceGetName,
        "driver_version": lambda _: nvml.nvmlSystemGetDriverVersion(),
        "pci.bus_id": lambda gpu: nvml.nvmlDeviceGetPciInfo(gpu).busId,
        "pci.device_id": lambda gpu: f"0x{nvml.nvmlDeviceGetPciInfo(gpu).pciDeviceId:08X}",
        "mig.mode.current": lambda gpu: ("Disabled", "Enabled")[nvml.nvmlDeviceGetMigMode(gpu)[0]],
        "memory.total": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20,
        "memory.used": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used >> 20,
        "temperature.gpu": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, 0),
        "power.draw": lambda gpu: f"{nvml.nvmlDeviceGetPowerUsage(gpu) / 1000:.2f}",
        "utilization.gpu": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "ecc.errors.corrected.volatile.total": ecc_errors(0),
        "ecc.errors.uncorrected.volatile.total": ecc_errors(1),
    }


def _mig_devices(nvml: Any, gpu: Any) -> Iterator[str]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with suppress(nvml.NVMLError):
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
            profile = nvml.nvmlDeviceGetName(device).partition(" MIG ")[2]
            yield f"  MIG {profile:<11} Device {index:2}: (UUID: {nvml.nvmlDeviceGetUUID(device)})"
