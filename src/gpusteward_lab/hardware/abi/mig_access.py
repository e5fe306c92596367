"""Who may use a MIG instance, and changing the MIG mode. Shared by NVML, CUDA and nvidia-smi."""

import errno
from collections.abc import Sequence

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.syscalls import open_file
from gpusteward_lab.hardware.device_numbers import DeviceNumber
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import caps, mig
from gpusteward_lab.hardware.kernel.mig import MigDevice
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import Gpu, OpenFile, Task


def capable(machine: Machine, caller: Caller, *minors: int) -> bool:
    """Return whether the caller has the capabilities with all these minors."""
    try:
        return caller.is_admin() or all(
            caller.open(caps.node_path(minor), read_only=True) == (machine.boot.majors.caps, minor)
            for minor in minors
        )
    except OSError:
        return False


def usable_devices(machine: Machine, caller: Caller, gpus: Sequence[Gpu]) -> list[MigDevice]:
    return [d for gpu in gpus for d in mig.devices(gpu) if capable(machine, caller, *d.minors)]


def named(devices: Sequence[MigDevice], entry: str) -> list[MigDevice]:
    """Return the devices that an entry of CUDA_VISIBLE_DEVICES names.

    An entry is the start of a UUID, or the older spelling MIG-<GPU's UUID>/<GI>/<CI>.
    """
    return [
        device
        for device in devices
        if device.uuid.startswith(entry)
        or entry == f"MIG-{device.gpu.uuid}/{device.instance.id}/{device.compute.id}"
    ]


def hold(machine: Machine, caller: Caller, device: MigDevice) -> bool:
    """Keep an instance in use until the caller ends. Return False if it has gone."""
    with machine.lock:
        present = mig.devices(machine.boot.gpu_functions[device.gpu.address])
        if all(other.compute != device.compute for other in present):
            return False
        for minor in device.minors:
            number = DeviceNumber(machine.boot.majors.caps, minor)
            open_file(machine, OpenFile(caller.task, caps.node_path(minor), number, caller.alive))
        return True


def set_mode(machine: Machine, address: str, task: Task | None, *, on: bool, admin: bool) -> int:
    """Request a MIG mode. Return 0, or as an errno why it stays pending. Raises OSError."""
    boot = machine.boot
    mig.request_mode(boot, machine.inforom, address, on=on)
    gpu = boot.gpu_functions[address]
    if gpu.mig == on:
        return 0
    needs_reset = bool((support := mig.support(gpu)) and support.needs_reset)
    if mig.has_clients(
        boot, address, ignoring=[task] if needs_reset else [task, boot.nvidia_daemon]
    ):
        return errno.EBUSY
    if needs_reset and not admin:
        return errno.EPERM
    if machine.has(Fault.MIG_RESET_IGNORED, gpu):
        return errno.ERESTART
    mig.reset(boot, address)
    return 0
