"""NVIDIA's compute modes and Multi-Process Service, following its manual and its real daemon.

A daemon's sockets and shared memory are empty files here. A process that sees them reaches it.
"""

import errno
import re
from collections.abc import Callable
from enum import IntEnum

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.device_numbers import NVIDIACTL_MINOR, DeviceNumber
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import (
    ComputeMode,
    CudaContext,
    Gpu,
    MpsDaemon,
    MpsServer,
    OpenFile,
    Task,
)

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
NO_DAEMON = "Cannot find MPS control daemon process"

_MAX_CLIENTS = 48
_POLL_INTERVAL = 0.05


class ErrorCode(IntEnum):
    """The CUresult codes with which a compute mode or MPS refuses a process."""

    DEVICE_UNAVAILABLE = 46
    MPS_CONNECTION_FAILED = 805
    MPS_RPC_FAILURE = 806
    MPS_MAX_CLIENTS_REACHED = 808


class ContextError(Exception):
    """The compute mode or MPS does not let a process use a GPU."""

    def __init__(self, code: ErrorCode) -> None:
        self.code = code


def compute_mode(machine: Machine, gpu: Gpu) -> ComputeMode:
    with machine.lock:
        key = (gpu.address, machine.boot.bindings.get(gpu.address, 0))
        return machine.boot.compute_modes.get(key, ComputeMode.DEFAULT)


def set_compute_mode(machine: Machine, gpu: Gpu, mode: ComputeMode) -> None:
    with machine.lock:
        machine.boot.compute_modes[gpu.address, machine.boot.bindings[gpu.address]] = mode


def daemons(machine: Machine) -> list[MpsDaemon]:
    """Return the control daemons that run."""
    with machine.lock:
        boot = machine.boot
        boot.mps_daemons = [daemon for daemon in boot.mps_daemons if daemon.alive()]
        return boot.mps_daemons


def claim_context(machine: Machine, gpu: Gpu, owner: object, alive: Callable[[], bool]) -> None:
    """Count a new context. Raises ContextError if the compute mode allows its owner none."""
    with machine.lock:
        boot, mode = machine.boot, compute_mode(machine, gpu)
        boot.cuda_contexts = [context for context in boot.cuda_contexts if context.alive()]
        taken = any(
            context.address == gpu.address and context.owner is not owner
            for context in boot.cuda_contexts
        )
        if mode is ComputeMode.PROHIBITED or (mode is ComputeMode.EXCLUSIVE_PROCESS and taken):
            raise ContextError(ErrorCode.DEVICE_UNAVAILABLE)
        boot.cuda_contexts.append(CudaContext(gpu.address, owner, alive))


def _pipe_path(caller: Caller, token: str) -> str:
    return f"{caller.getenv('CUDA_MPS_PIPE_DIRECTORY') or '/tmp/nvidia-mps'}/control-{token}"


def _shared_memory_path(token: str) -> str:
    return f"/dev/shm/cuda.shm.{token}"


def _reachable_daemon(machine: Machine, caller: Caller) -> MpsDaemon | None:
    return next(
        (daemon for daemon in daemons(machine) if caller.sees(_pipe_path(caller, daemon.token))),
        None,
    )


def serve(machine: Machine, caller: Caller, gpus: list[Gpu], *, multi_user: bool) -> None:
    """Run the control daemon for these GPUs until it is told to quit. Raises OSError."""
    if _reachable_daemon(machine, caller):
        raise OSError(errno.EEXIST, "An instance of this daemon is already running")
    token = f"{machine.boot.id[:8]}.{next(machine.boot.serials)}"
    daemon = MpsDaemon(caller.task, caller.alive, token, gpus, multi_user)
    for path in (_shared_memory_path(daemon.token), _pipe_path(caller, daemon.token)):
        if not caller.touch(path):
            raise OSError(errno.EACCES, f"cannot create {path}")
    with machine.lock:
        machine.boot.mps_daemons.append(daemon)
        while daemon.alive():
            machine.lock.wait(_POLL_INTERVAL)
    machine.reap()


def command(machine: Machine, caller: Caller, line: str) -> str:
    """Answer one line of the front end's input. Raises OSError."""
    if not (daemon := _reachable_daemon(machine, caller)):
        raise OSError(errno.ECONNREFUSED, NO_DAEMON)
    match line.split():
        case ["quit"]:
            _await_clients(machine, daemon, caller)
            daemon.quit = True
        case ["get_default_active_thread_percentage"]:
            return f"{daemon.threads:.1f}"
        case ["set_default_active_thread_percentage", text] if text.isdecimal():
            daemon.threads = float(text) if 0 < int(text) <= 100 else daemon.threads
            return f"{daemon.threads:.1f}"
        case ["set_default_device_pinned_mem_limit", device, text] if re.fullmatch(
            r"\d+[MG]", text
        ):
            if device.isdecimal():
                daemon.memory[int(device)] = int(text[:-1]) << (10 if text[-1] == "G" else 0)
            else:  # A UUID is taken without a word, and leaves no limit.
                daemon.memory.clear()
        case ["get_default_device_pinned_mem_limit", device]:
            if mib := device.isdecimal() and daemon.memory.get(int(device)):
                return f"{mib}M" if mib < 1024 else f"{mib >> 10}G"
        case ["get_server_list"]:
            return str(daemon.server.pid) if daemon.server else ""
        case _:
            raise OSError(errno.EINVAL, f"the lab does not simulate the command {line.strip()!r}")
    return ""


def _await_clients(machine: Machine, daemon: MpsDaemon, caller: Caller) -> None:
    with machine.lock:
        while daemon.server and daemon.alive() and any(alive() for alive in daemon.server.clients):
            if not caller.alive():
                raise ProcessLookupError("the caller ended while it waited for MPS clients")
            machine.lock.wait(_POLL_INTERVAL)


def connect(machine: Machine, caller: Caller) -> MpsServer | None:
    """Connect a client to the daemon's server, as cuInit does.

    With no daemon in reach, return None: the process goes on without MPS.
    """
    if not (daemon := _reachable_daemon(machine, caller)):
        return None
    if not caller.sees(_shared_memory_path(daemon.token)):
        raise ContextError(ErrorCode.MPS_CONNECTION_FAILED)
    with machine.lock:
        # One user has the server at a time. Another's client waits until it has no clients.
        if daemon.server and daemon.server.uid != caller.uid and not daemon.multi_user:
            _await_clients(machine, daemon, caller)
            daemon.server = None
        server = daemon.server or _start_server(machine, daemon, caller.uid)
        server.clients = [alive for alive in server.clients if alive()]
        if len(server.clients) >= _MAX_CLIENTS:
            raise ContextError(ErrorCode.MPS_MAX_CLIENTS_REACHED)
        server.clients.append(caller.alive)
        return server


def _start_server(machine: Machine, daemon: MpsDaemon, uid: int) -> MpsServer:
    """Start a server with the daemon's present defaults.

    The server keeps its GPUs after its last client has left.
    """
    boot, limits = machine.boot, daemon.memory
    memory = {gpu.uuid: limits[n] << 20 for n, gpu in enumerate(daemon.gpus) if limits.get(n)}
    daemon.server = server = MpsServer(daemon, next(boot.pids), uid, daemon.threads, memory)
    try:
        if not daemon.gpus:
            raise ContextError(ErrorCode.MPS_CONNECTION_FAILED)
        for gpu in daemon.gpus:
            claim_context(machine, gpu, server, server.alive)
    except ContextError:
        daemon.server = None
        raise ContextError(ErrorCode.MPS_CONNECTION_FAILED) from None
    task = Task(server.pid, SERVER, daemon.task.cgroup)
    minors = {"/dev/nvidiactl": NVIDIACTL_MINOR}
    minors |= {f"/dev/nvidia{gpu.minor}": gpu.minor or 0 for gpu in daemon.gpus}
    for path, minor in minors.items():
        machine.open(OpenFile(task, path, DeviceNumber(boot.majors.nvidia, minor), server.alive))
    return server
