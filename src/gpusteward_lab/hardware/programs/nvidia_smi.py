"""nvidia-smi as root: listing, resets, and the persistence, compute and MIG modes."""

import errno

from gpusteward_lab.hardware.abi import mps
from gpusteward_lab.hardware.abi.mig_access import set_mode
from gpusteward_lab.hardware.abi.nvidia_access import parse_bus_id
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import mig
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.programs import kmod
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.state import BootState, ComputeMode, Gpu
from gpusteward_lab.hardware.userspace import nvidia_driver, nvidia_nodes

_IN_USE = "In use by another client"
_REFUSED = 255  # its exit status
_WARNED = "Treating as warning and moving on."  # after "Not Supported"; it then exits with 0
_TERMINATING = "Terminating early due to previous errors."


def nvidia_smi(run: Invocation) -> list[str]:
    """Run nvidia-smi, and return its lines. Exit codes follow its manual."""
    if {"-c", "--query-gpu=compute_mode"} & set(run.arguments):
        return _compute_mode(run)
    if "--query-gpu=persistence_mode" in run.arguments:
        options, _ = run.parse("", "-i|--id --query-gpu --format")
        states = (nvidia_driver.persistent(run.boot, gpu) for gpu in _reachable(run, options))
        return ["Enabled" if on else "Disabled" for on in states]
    valued = "-i|--id -pm|--persistence-mode -mig|--multi-instance-gpu"
    options, operands = run.parse("-L|--list-gpus -r|--gpu-reset", valued)
    changes = options.keys() & {"-pm", "-mig", "-r"}
    argument = options.get("-pm", options.get("-mig", "0"))
    mode = {"0": False, "DISABLED": False, "1": True, "ENABLED": True}.get(argument)
    if operands or len(changes) > 1 or mode is None:
        raise ExitError("Invalid combination of input arguments.", 2)
    try:
        kmod.load(run, "nvidia")
    except ExitError:
        reason = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
        raise ExitError(reason, 9) from None
    if run.machine.has(Fault.VERSION_MISMATCH):
        raise ExitError("Failed to initialize NVML: Driver/library version mismatch", 18)
    nvidia_nodes.make_for_nvml(run.boot, run.root)
    lines = [] if options.keys() - {"-i"} else [f"Driver Version: {run.boot.nvidia_version}"]
    lost = False
    for index, gpu in _selected(run.boot, options.get("-i")):
        run.machine.block_while(Fault.HANG, gpu, run.alive)
        if run.machine.has(Fault.OFF_BUS, gpu) and options.keys() == {"-L"}:
            lost = True
            lines.append(f"Unable to determine the device handle for gpu {index}: Unknown Error")
            continue
        if run.machine.has(Fault.OFF_BUS, gpu):
            reason = f"Unable to determine the device handle for GPU{gpu.address}: Unknown Error"
            raise ExitError(reason, 15)
        if not changes:
            lines.append(f"GPU {index}: {gpu.model.product} (UUID: {gpu.uuid})")
            lines += _mig_listing(gpu)
            continue
        run.record()
        if "-r" in changes:
            _check_peers(
                run.boot, gpu, [named for _, named in _selected(run.boot, options.get("-i"))]
            )
            lines.append(_reset(run.machine, gpu))
        elif "-mig" in changes:
            lines.append(_switch_mig(run.machine, gpu, on=mode))
        else:
            nvidia_driver.set_persistence(run.boot, gpu, on=mode)
            verb = "Enabled" if mode else "Disabled"
            lines.append(f"{verb} persistence mode for {_name(gpu)}.")
    if lost:  # The listing goes on past a lost GPU, and fails only at its end.
        raise ExitError("\n".join(lines), _REFUSED)
    return [*lines, "All done."] if changes else lines


def _compute_mode(run: Invocation) -> list[str]:
    options, _ = run.parse("", "-i|--id -c|--compute-mode --query-gpu --format")
    gpus = _reachable(run, options)
    if "-c" not in options:
        return [mps.compute_mode(run.machine, gpu).name.title() for gpu in gpus]
    modes = {spelling: mode for mode in ComputeMode for spelling in (mode.name, str(mode.value))}
    if (mode := modes.get(options["-c"])) is None:
        raise ExitError("Invalid combination of input arguments.", 2)
    run.record()
    lines = []
    for gpu in gpus:
        if run.machine.has(Fault.MODE_REFUSED, gpu):
            lines += [f"Unable to set the compute mode for {_name(gpu)}: Not Supported", _WARNED]
        else:
            mps.set_compute_mode(run.machine, gpu, mode)
            lines.append(f"Set compute mode to {mode.name} for {_name(gpu)}.")
    return [*lines, "All done."]


def _reachable(run: Invocation, options: dict[str, str]) -> list[Gpu]:
    """Return the selected GPUs, failing in all the ways that listing them would."""
    listing = ("-L", *(("-i", options["-i"]) if "-i" in options else ()))
    nvidia_smi(Invocation(run.machine, run.boot, run.name, listing, run.root, run.alive))
    return [gpu for _, gpu in _selected(run.boot, options.get("-i"))]


def _selected(boot: BootState, ids: str | None) -> list[tuple[int, Gpu]]:
    """Return the GPUs that the option -i names, each with its NVML index."""
    gpus = [gpu for gpu in boot.driven_by("nvidia") if gpu.address not in boot.unbinding]
    selected = [
        (index, gpu)
        for index, gpu in enumerate(sorted(gpus, key=lambda gpu: gpu.nvml_index or 0))
        if ids is None
        or any(
            x in (str(index), gpu.uuid) or parse_bus_id(x) == gpu.address for x in ids.split(",")
        )
    ]
    if not selected:
        raise ExitError("No devices were found", 6)
    return selected


def _mig_listing(gpu: Gpu) -> list[str]:
    return [
        f"  MIG {device.compute.profile.name:<11} Device {index:2}: (UUID: {device.uuid})"
        for index, device in enumerate(mig.devices(gpu))
    ]


def _switch_mig(machine: Machine, gpu: Gpu, *, on: bool) -> str:
    verb, name = "enable" if on else "disable", _name(gpu)
    unable = f"Unable to {verb} MIG Mode for {name}"
    if not mig.support(gpu) or machine.has(Fault.MODE_REFUSED, gpu):
        return f"{unable}: Not Supported\n{_WARNED}"
    try:
        pending_errno = set_mode(machine, gpu.address, None, on=on, admin=True)
    except OSError:
        raise ExitError(f"{unable}: {_IN_USE}\n{_TERMINATING}", _REFUSED) from None
    if not pending_errno:
        return f"{verb.title()}d MIG Mode for {name}"
    reason = _IN_USE if pending_errno == errno.EBUSY else "Not Supported"
    return f"Warning: MIG mode is in pending {verb} state for {name}:{reason}"


def _check_peers(boot: BootState, gpu: Gpu, named: list[Gpu]) -> None:
    """Refuse to reset a GPU without its NVLink peers while Fabric Manager is down.

    On Ampere's NVSwitch boards, it is Fabric Manager that lets a GPU be reset alone.
    """
    support = mig.support(gpu)
    if not (support and support.needs_reset and boot.has(Fault.FABRIC_DOWN, gpu)):
        return
    if others := [str(peer.nvml_index) for peer in boot.driven_by("nvidia") if peer not in named]:
        reason = "the specified devices do not meet the reset criterion"
        message = f"GPU Reset couldn't progress because {reason}. Add these:\n{','.join(others)}"
        raise ExitError(message, _REFUSED)


def _reset(machine: Machine, gpu: Gpu) -> str:
    name, failed = _name(gpu), "The following GPUs could not be reset:"
    if machine.boot.functions[gpu.address].boot_vga:
        raise ExitError(f"GPU Reset couldn't run because {name} is the primary GPU.", _REFUSED)
    if mig.has_clients(machine.boot, gpu.address):
        raise ExitError(f"{failed}\n  {name}: {_IN_USE}", _REFUSED)
    try:
        machine.reset_gpu(gpu)
    except OSError:
        raise ExitError(f"{failed}\n  {name}: Unknown Error", _REFUSED) from None
    return f"{name} was successfully reset."


def _name(gpu: Gpu) -> str:
    return f"GPU 0000{gpu.address.upper()}"
