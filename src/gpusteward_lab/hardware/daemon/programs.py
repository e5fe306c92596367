"""The simulator's end of shims/host-program.c, which stands for each of the host's programs.

A program is run confined to the host's root or the driver's, so each root has a socket of its own.
"""

import os
import socket
from pathlib import Path

from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.programs.dispatch import run_program
from gpusteward_lab.hardware.sockets import connected
from gpusteward_lab.hardware.state import DRIVER_ROOT

SOCKET = ".lab-programs"


def serve_program(machine: Machine, root: str, connection: socket.socket) -> None:
    """Run the program that a connection asks for.

    The request is a count and that many arguments, each ending in NUL. The answer is a status byte
    and the output.
    """
    received = b""
    while b"\0" not in received or received.count(0) <= int(received.partition(b"\0")[0]):
        if not (more := connection.recv(4096)):
            return
        received += more
    argv = [os.fsdecode(word) for word in received.split(b"\0")[1:-1]]
    status, output = run_program(machine, argv, root, lambda: connected(connection))
    if connected(connection):
        connection.sendall(bytes([status]) + os.fsencode(output))


def follow_driver_root(machine: Machine, host: Path, listening: Path) -> None:
    """Show a socket in the driver's root for as long as that is mounted."""
    link = host / DRIVER_ROOT.lstrip("/") / SOCKET
    if not machine.boot.container_flavour:
        link.unlink(missing_ok=True)
    elif not link.exists():
        link.hardlink_to(listening)
