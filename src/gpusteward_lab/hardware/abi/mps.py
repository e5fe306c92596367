"""Compute modes and the Multi-Process Service, as NVIDIA's manual and real daemon have them.

A daemon's sockets and shared memory are empty files here. A process that sees them reaches it.
"""

import errno
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import (
    NVIDIACTL_MINOR,
    BootState,
    DeviceNumber,
    Gpu,
    OpenFile,
    Task,
)

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
NO_DAEMON = "Cannot find MPS control daemon process"

_MOST_CLIENTS = 48
_WAIT = 0.05

Alive = Callable[[], bool]


class ComputeMode(IntEnum):
    DEFAULT = 0
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


class Failure(IntEnum):
    """As in cuda.h."""

    DEVICE_UNAVAILABLE = 46
    MPS_CONNECTION_FAILED = 805
    MPS_RPC_FAILURE = 806
    MPS_MAX_CLIENTS_REACHED = 808


class RefusedError(Exception):
    def __init__(self, code: Failure) -> None:
        self.code = code


@dataclass(eq=False)
class Server:
    daemon: "Daemon"
    pid: int
    uid: int
    threads: float
    memory: dict[str, int]  # bytes for each client, by UUID
    clients: list[Alive] = field(default_factory=list)

    def alive(self) -> bool:
        return self.daemon.alive() and self.daemon.server is self


@dataclass(eq=False)
class Daemon:
    caller: Caller
    token: str
    gpus: list[Gpu]
    multi_user: bool
    threads: float = 100.0
    memory: dict[int, int] = field(default_factory=dict)  # in MiB, by ordinal
    server: Server | None = None
    quit: bool = False

    def alive(self) -> bool:
        return not self.quit and self.caller.alive()


@dataclass
class State:
    modes: dict[tuple[str, int], ComputeMode] = field(default_factory=dict)  # by address and bind
    contexts: list[tuple[str, object, Alive]] = field(default_factory=list)  # address and owner
    daemons: list[Daemon] = field(default_factory=list)


def _state(boot: BootState) -> State:
    state = boot.mps = boot.mps or State()
    state.contexts = [each for each in state.contexts if each[2]()]
    state.daemons = [each for each in state.daemons if each.alive()]
    return state


def compute_mode(machine: Machine, gpu: Gpu) -> ComputeMode:
    with machine.lock:
        key = (gpu.address, machine.boot.bindings.get(gpu.address, 0))
        return _state(machine.boot).modes.get(key, ComputeMode.DEFAULT)


def set_compute_mode(machine: Machine, gpu: Gpu, mode: ComputeMode) -> None:
    with machine.lock:
        _state(machine.boot).modes[gpu.address, machine.boot.bindings[gpu.address]] = mode


def daemons(machine: Machine) -> list[Daemon]:
    with machine.lock:
        return _state(machine.boot).daemons


def claim_context(machine: Machine, gpu: Gpu, owner: object, alive: Alive) -> None:
    """Raises RefusedError if the compute mode allows this process no context."""
    with machine.lock:
        state, mode = _state(machine.boot), compute_mode(machine, gpu)
        taken = any(at == gpu.address and other is not owner for at, other, _ in state.contexts)
        if mode is ComputeMode.PROHIBITED or (mode is ComputeMode.EXCLUSIVE_PROCESS and taken):
            raise RefusedError(Failure.DEVICE_UNAVAILABLE)
        state.contexts.append((gpu.address, owner, alive))


def _pipe(caller: Caller, token: str) -> str:
    return f"{caller.getenv('CUDA_MPS_PIPE_DIRECTORY') or '/tmp/nvidia-mps'}/control-{token}"


def _segment(token: str) -> str:
    return f"/dev/shm/cuda.shm.{token}"


def _find(machine: Machine, caller: Caller) -> Daemon | None:
    return next((each for each in daemons(machine) if caller.sees(_pipe(caller, each.token))), None)


def serve(machine: Machine, caller: Caller, gpus: list[Gpu], *, multi_user: bool) -> None:
    """Be the control daemon of these GPUs until it is told to quit. Raises OSError."""
    if _find(machine, caller):
        raise OSError(errno.EEXIST, "An instance of this daemon is already running")
    daemon = Daemon(caller, f"{machine.boot.id[:8]}.{next(machine.boot.serials)}", gpus, multi_user)
    for path in (_segment(daemon.token), _pipe(caller, daemon.token)):
        if not caller.touch(path):
            raise OSError(errno.EACCES, f"cannot create {path}")
    with machine.lock:
        _state(machine.boot).daemons.append(daemon)
        while daemon.alive():
            machine.lock.wait(_WAIT)
    machine.reap()


def command(machine: Machine, caller: Caller, line: str) -> str:
    """Answer one line of the front end's input. Raises OSError."""
    if not (daemon := _find(machine, caller)):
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


def _await_clients(machine: Machine, daemon: Daemon, caller: Caller) -> None:
    with machine.lock:
        while daemon.server and daemon.alive() and any(each() for each in daemon.server.clients):
            if not caller.alive():
                raise ProcessLookupError("the caller ended while it waited for MPS clients")
            machine.lock.wait(_WAIT)


def connect(machine: Machine, caller: Caller) -> Server | None:
    """Do a client's part of cuInit. With no daemon in reach, it goes on without MPS."""
    if not (daemon := _find(machine, caller)):
        return None
    if not caller.sees(_segment(daemon.token)):
        raise RefusedError(Failure.MPS_CONNECTION_FAILED)
    with machine.lock:
        # One user has the server at a time. Another's client waits until it has no clients.
        if daemon.server and daemon.server.uid != caller.uid and not daemon.multi_user:
            _await_clients(machine, daemon, caller)
            daemon.server = None
        server = daemon.server or _start_server(machine, daemon, caller.uid)
        server.clients = [each for each in server.clients if each()]
        if len(server.clients) >= _MOST_CLIENTS:
            raise RefusedError(Failure.MPS_MAX_CLIENTS_REACHED)
        server.clients.append(caller.alive)
        return server


def _start_server(machine: Machine, daemon: Daemon, uid: int) -> Server:
    """It takes the defaults as they are now, and keeps its GPUs after its last client has left."""
    boot, limits = machine.boot, daemon.memory
    memory = {gpu.uuid: limits[n] << 20 for n, gpu in enumerate(daemon.gpus) if limits.get(n)}
    daemon.server = server = Server(daemon, next(boot.pids), uid, daemon.threads, memory)
    try:
        if not daemon.gpus:
            raise RefusedError(Failure.MPS_CONNECTION_FAILED)
        for gpu in daemon.gpus:
            claim_context(machine, gpu, server, server.alive)
    except RefusedError:
        daemon.server = None
        raise RefusedError(Failure.MPS_CONNECTION_FAILED) from None
    task = Task(server.pid, SERVER, daemon.caller.task.cgroup)
    minors = {"/dev/nvidiactl": NVIDIACTL_MINOR}
    minors |= {f"/dev/nvidia{gpu.minor}": gpu.minor or 0 for gpu in daemon.gpus}
    for path, minor in minors.items():
        machine.open(OpenFile(task, path, DeviceNumber(boot.majors.nvidia, minor), server.alive))
    return server
