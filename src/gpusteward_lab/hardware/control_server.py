"""The node's end of the control socket."""

import socket
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from gpusteward_lab.hardware.control import ControlReply, ControlRequest
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.sockets import serving


def serve_control(machine: Machine, path: Path) -> AbstractContextManager[None]:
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


def _perform(machine: Machine, command: ControlRequest) -> object:
    match command.verb:
        case "fault":
            machine.fault(command.fault, command.gpu, command.clear)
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
            return machine.usable(command.gpu or 0)
        case "census":
            return machine.ground_truth()
        case "log":
            machine.log(command.line)
            return None
        case "reboot-requested":
            return machine.boot.reboot_requests > 0
        case "start-process":
            return machine.start_process(command.name, *command.held)
        case "end-process":
            machine.end_process(command.pid)
            return None
