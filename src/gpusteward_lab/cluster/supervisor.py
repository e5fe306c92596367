"""The two processes that hold a lab: python -m gpusteward_lab.cluster.supervisor HOME [LISTENER]

The *supervisor* runs the services. On a full lab it is also the first process of the lab's PID
namespace, so nothing can outlive it, and it forwards the API port into the lab's network. Its
parent, the *monitor*, stays outside and cleans up after it. If either is killed, the other ends the
lab. Both inherit the home's lock, so the lock is free only when the lab is gone.

Standard input is a pipe from whoever started the lab. If it closes, the lab ends, unless a byte
came through first to say that the lab may stay.
"""

import asyncio
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

from gpusteward_lab import linux
from gpusteward_lab.cluster import cgroups, network
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.cluster.relay import Relay
from gpusteward_lab.cluster.service_manager import ServiceManager

_ABANDONED = 3  # the supervisor's exit status after that pipe has closed


def release(home: Home, *, keep_logs: bool) -> None:
    """Remove what remains of a lab whose processes have ended."""
    if record := home.record():
        cgroups.remove([Path(path) for path in record.cgroups], record.borrowed_controllers)
        home.remove(keep_logs=keep_logs)


async def _supervise(home: Home, listener: socket.socket | None) -> int:
    """Serve requests until the lab is to end, stop all services, and return the exit status."""
    loop = asyncio.get_running_loop()
    exit_statuses: asyncio.Queue[int] = asyncio.Queue()

    def read_owner_pipe() -> None:
        loop.remove_reader(sys.stdin)
        if not os.read(sys.stdin.fileno(), 1):
            exit_statuses.put_nowait(_ABANDONED)

    loop.add_reader(sys.stdin, read_owner_pipe)
    loop.add_signal_handler(signal.SIGTERM, exit_statuses.put_nowait, 0)
    linux.signal_when_parent_dies(signal.SIGTERM)
    manager = ServiceManager()
    forward = Relay(network.API_PORT).forward
    servers = [await asyncio.start_server(forward, sock=listener)] if listener else []
    servers.append(await manager.serve(home.socket))
    status = await exit_statuses.get()
    for server in servers:
        server.close()
    await manager.stop_all()
    return status


def _run_supervisor(home: Home, listener: socket.socket | None) -> int:
    """Be the supervisor. With a listener the lab is a full one, and gets its own network."""
    if listener:
        # The listener stays in the machine's network, where it was made.
        linux.unshare(linux.NEW_NET | linux.NEW_MOUNT)
        linux.mount("proc", "/proc", "proc")
        linux.mount_tmpfs(home.memory)
        network.become_router()
    linux.adopt_orphans()
    status = asyncio.new_event_loop().run_until_complete(_supervise(home, listener))
    _kill_descendants()
    return status


def _kill_descendants() -> None:
    # Each round turns the orphans of the last one into our children.
    while children := linux.children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _monitor(home: Home, listener: socket.socket | None) -> None:
    """Fork the supervisor, wait for it to end, and clean up after it."""
    record = home.record()
    assert record
    cgroups.create([Path(path) for path in record.cgroups], record.borrowed_controllers)
    linux.adopt_orphans()
    if listener:
        linux.unshare(linux.NEW_PID)
    supervisor = os.fork()
    if not supervisor:
        try:
            os._exit(_run_supervisor(home, listener))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if listener:
        listener.close()
    signal.signal(signal.SIGTERM, lambda *_: os.kill(supervisor, signal.SIGTERM))
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _kill_descendants()
    release(home, keep_logs=status != _ABANDONED)


def main(home: str, listener: str | None = None) -> None:
    # The fork leaves the caller with no child to collect.
    if not os.fork():
        _monitor(Home(Path(home)), socket.socket(fileno=int(listener)) if listener else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
