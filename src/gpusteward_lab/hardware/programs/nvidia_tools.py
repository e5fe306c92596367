"""The programs nvidia-modprobe and sriov-manage."""

import re

from gpusteward_lab.hardware.abi.nvidia_access import parse_bus_id
from gpusteward_lab.hardware.device_numbers import NVIDIACTL_MINOR
from gpusteward_lab.hardware.kernel import caps, modules
from gpusteward_lab.hardware.programs import kmod
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.userspace import nvidia_driver, nvidia_nodes


def nvidia_modprobe(run: Invocation) -> None:
    """Load modules and create their nodes.

    It replaces a node that is wrong, links each in /dev/char, and fails without a message.
    """
    numbered = "-c|--create-nvidia-device-file"
    capability = "-f|--nvidia-capability-device-file"
    options, _ = run.parse("-u|--unified-memory -m|--modeset", f"{numbered} {capability}")
    minors = run.values(*numbered.split("|"))
    if not all(re.fullmatch("[0-9]+", minor) for minor in minors):
        raise ExitError("")

    def provide(module: str, *names: str) -> None:
        if module not in (*run.boot.modules, *modules.available(run.boot, run.root)):
            raise ExitError("")
        kmod.load(run, module)
        nvidia_nodes.make(run.boot, run.root, *names, linked=True)

    if "-u" in options:
        provide("nvidia_uvm", *(nvidia_nodes.UVM if minors else ()))
    else:
        names = ("nvidiactl" if n == NVIDIACTL_MINOR else f"nvidia{n}" for n in map(int, minors))
        provide("nvidia", *names)
    if "-m" in options:
        provide("nvidia_modeset", "nvidia-modeset")
    for path in run.values(*capability.split("|")):
        if (number := caps.present(run.boot).get(path)) is None:
            raise ExitError("")
        provide("nvidia", f"{caps.NODE_PREFIX}{number}")


def sriov_manage(run: Invocation) -> list[str]:
    options, operands = run.parse("", "-e -d")
    if len(options) != 1 or operands:
        raise ExitError("Usage: sriov-manage <-e|-d> <ssss:bb:dd.f|ALL>")
    [(flag, target)] = options.items()
    gpus = [
        gpu
        for gpu in run.boot.driven_by("nvidia")
        if target == "ALL" or parse_bus_id(target) == gpu.address
    ]
    if not gpus:
        raise ExitError(f"no GPU that matches {target} is bound to nvidia")
    run.record()
    for gpu in gpus:
        nvidia_driver.manage_vfs(run.boot, gpu, enable=flag == "-e")
    return [f"{'En' if flag == '-e' else 'Dis'}abling VFs on {gpu.address}" for gpu in gpus]
