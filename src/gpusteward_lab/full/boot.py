"""Run one full node: python -m gpusteward_lab.full.boot CONFIG

This process is the power switch: SIGTERM cuts the power. Its child is the node's first process,
which mounts the node's files and starts hardware, containerd and the kubelet in turn. The node
ends if any of those fails, so that a broken lab says so at once. If the simulated host is asked to
reboot, the node ends with a status that has it switched on again.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import msgspec

from gpusteward_lab import linux
from gpusteward_lab.cluster import cgroups, network
from gpusteward_lab.cluster.service_manager import REBOOT, ServiceManager
from gpusteward_lab.errors import LabError
from gpusteward_lab.full import filesystem
from gpusteward_lab.full.boot_config import RUNTIME_SOCKET, BootConfig
from gpusteward_lab.hardware.control import Control

_REBOOT_POLL_INTERVAL = 0.5


async def _boot(config: BootConfig) -> None:
    """Start the node's services in order, and return when the node is to reboot."""
    manager = ServiceManager()

    async def wait_for_path(path: str) -> None:
        while not os.path.exists(path):
            manager.check()
            await asyncio.sleep(0.02)

    manager.start(config.hardware)
    await wait_for_path(config.hardware_socket)
    filesystem.join_hardware()
    manager.start(config.containerd)
    await wait_for_path(RUNTIME_SOCKET)
    for image_import in config.image_imports:
        await manager.run_to_end(image_import)
    manager.start(config.kubelet)
    await manager.serve(Path(config.socket))
    if config.driver_import:  # The kubelet takes far longer to reach a pod.
        await manager.run_to_end(config.driver_import)
    hardware = Control(Path(config.hardware_socket))
    while True:
        manager.check()
        with contextlib.suppress(OSError):  # If the hardware has ended, the next check says why.
            if hardware.reboot_requested():
                return
        await asyncio.sleep(_REBOOT_POLL_INTERVAL)


def _first_process(config: BootConfig) -> int:
    """Be the node's PID 1: enter its namespaces, mount its files and boot it."""
    linux.signal_when_parent_dies(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    os.umask(0o022)
    try:
        linux.unshare(linux.NEW_MOUNT | linux.NEW_UTS | linux.NEW_IPC)
        socket.sethostname(config.name)
        network.connect_node(config.number)
        cgroups.enter_as_root([Path(path) for path in config.cgroups])
        filesystem.prepare(config)
        asyncio.new_event_loop().run_until_complete(_boot(config))
    except (LabError, OSError) as error:
        print(error, flush=True)
        return 1
    return REBOOT


def main(config_file: str) -> int:
    config = msgspec.json.decode(Path(config_file).read_bytes(), type=BootConfig)
    for stale in (config.socket, config.hardware_socket):
        Path(stale).unlink(missing_ok=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # until there is a child to kill
    linux.unshare(linux.NEW_PID)
    first = os.fork()
    if not first:
        return _first_process(config)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(first, signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    _, status = os.waitpid(first, 0)  # returns only when every process of the node is gone
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    cgroups.remove([Path(path) for path in config.cgroups])
    return REBOOT if os.waitstatus_to_exitcode(status) == REBOOT else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
