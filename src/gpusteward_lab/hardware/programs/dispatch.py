"""Runs one of the host's programs by name. An attempt to change the machine is journaled."""

import posixpath
from collections.abc import Callable, Sequence

from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.programs import (
    amd_smi,
    kmod,
    nsenter,
    nvidia_smi,
    nvidia_tools,
    xpu_smi,
)
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation, ProgramExit


def run_program(
    machine: Machine, argv: Sequence[str], root: str, alive: Callable[[], bool]
) -> ProgramExit:
    """Run a program that is confined to `root`. It may block, as the real one would."""
    name = posixpath.basename(argv[0])
    if name not in _PROGRAMS:
        return ProgramExit(126, f"{name}: the lab cannot run this program on the host\n")
    with machine.changing() as boot:
        requests = boot.reboot_requests
        try:
            lines = _PROGRAMS[name](
                Invocation(machine, boot, name, argv[1:], root.rstrip("/"), alive)
            )
        except ExitError as error:
            return error.exit
        except OSError as error:
            return ProgramExit(1, f"{error.strerror or error}\n")
        rebooting = boot.reboot_requests > requests
    if rebooting:
        machine.on_reboot_request()
    return ProgramExit(0, "".join(f"{line}\n" for line in lines or ()))


_PROGRAMS: dict[str, Callable[[Invocation], list[str] | None]] = {
    "amd-smi": amd_smi.amd_smi,
    "modinfo": kmod.modinfo,
    "modprobe": kmod.modprobe,
    "rmmod": kmod.rmmod,
    "umount": nsenter.umount,
    "nsenter": nsenter.nsenter,
    "nvidia-modprobe": nvidia_tools.nvidia_modprobe,
    "nvidia-smi": nvidia_smi.nvidia_smi,
    "sriov-manage": nvidia_tools.sriov_manage,
    "xpu-smi": xpu_smi.xpu_smi,
}
