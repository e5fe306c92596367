"""The server of a node's control socket."""

import socket
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from gpusteward_lab.hardware.control import ControlReply, ControlRequest
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.sockets import serving


def serve_control(machine: Machine, path: Path) -> AbstractContextManager[None]:
    """Answer `Control`'s requests on a socket for as long as the context lasts."""

    def handle(connection: socket.socket) -> None:
        with connection.makefile("rb") as stream:
            line = stream.readline()
        if not line:
            return  # Someone only wanted to know whether the node is up.
        try:
            reply = ControlReply(_perform(machine, msgspec.json.decode(line, type=ControlRequest)))
        except (FaultError, OSError, msgspec.DecodeError) as error:
            reply = ControlReply(refusal=str(error))
        connection.sendall(msgspec.json.encode(reply) + b"\n")

    return serving(path, handle, mode=0o600)


def _perform(machine: Machine, request: ControlRequest) -> object:
    match request.verb:
        case "fault":
            machine.fault(request.fault, request.gpu, request.clear)
            return None
        case "journal":
            return machine.journal
        case "modules":
            return dict(machine.boot.modules)
        case "launches":
            return machine.launches
        case "gpus":
            return machine.gpus
        case "usable":
            return machine.usable(request.gpu or 0)
        case "ground-truth":
            return machine.ground_truth()
        case "log":
            machine.log(request.line)
            return None
        case "reboot-requested":
            return machine.boot.reboot_requests > 0
        case "start-process":
            return machine.start_process(request.name, *request.held)
        case "end-process":
            machine.end_process(request.pid)
            return None
