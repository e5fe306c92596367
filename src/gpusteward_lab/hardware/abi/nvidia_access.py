"""Opens NVIDIA's device nodes for a process, to learn what it can reach. For NVML and CUDA."""

import errno
import re

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.syscalls import device_behind, open_file
from gpusteward_lab.hardware.device_numbers import NVIDIACTL_MINOR, DeviceNumber
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.models import NvidiaModel
from gpusteward_lab.hardware.state import Gpu, OpenFile

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?", re.I)


def model_of(gpu: Gpu) -> NvidiaModel:
    assert isinstance(gpu.model, NvidiaModel)
    return gpu.model


def open_control(machine: Machine, caller: Caller) -> OpenFile:
    return _open(machine, caller, "/dev/nvidiactl", machine.boot.majors.nvidia, NVIDIACTL_MINOR)


def open_uvm(machine: Machine, caller: Caller) -> OpenFile:
    return _open(machine, caller, "/dev/nvidia-uvm", machine.boot.majors.uvm, 0)


def open_gpu(machine: Machine, caller: Caller, gpu: Gpu) -> OpenFile:
    assert gpu.minor is not None
    return _open(machine, caller, f"/dev/nvidia{gpu.minor}", machine.boot.majors.nvidia, gpu.minor)


def reachable_gpus(machine: Machine, caller: Caller, *, include_lost: bool = False) -> list[Gpu]:
    """Return the GPUs whose nodes the caller can open, in PCI order."""
    gpus = []
    for gpu in machine.gpus:
        if gpu.minor is None:
            continue
        try:
            path = f"/dev/nvidia{gpu.minor}"
            device_behind(
                machine, _require_numbers(caller, path, machine.boot.majors.nvidia, gpu.minor)
            )
        except OSError as error:
            if not (include_lost and error.errno == errno.EIO):
                continue
        gpus.append(gpu)
    return gpus


def parse_bus_id(text: str) -> str | None:
    """Return a PCI bus id as sysfs spells it, or None if it is not valid."""
    if not (match := _BUS_ID.fullmatch(text)):
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def _open(machine: Machine, caller: Caller, path: str, major: int, minor: int) -> OpenFile:
    file = OpenFile(caller.task, path, _require_numbers(caller, path, major, minor), caller.alive)
    open_file(machine, file)
    return file


def _require_numbers(caller: Caller, path: str, major: int, minor: int) -> DeviceNumber:
    if (number := caller.open(path)) != DeviceNumber(major, minor):
        raise os_error(errno.ENXIO, path)
    return number
