"""Run a command inside a full node: python -m gpusteward_lab.full.enter PID COMMAND..."""

import contextlib
import os
import signal
import sys

from gpusteward_lab import linux
from gpusteward_lab.full.boot_config import HOST_ROOT, PRELOAD

_NAMESPACES = ("cgroup", "ipc", "uts", "net", "pid", "mnt")


def _execute(argv: list[str]) -> int:
    """Replace this process with the command, or return a shell's status for failing to."""
    linux.signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, os.environ | {"HOST_ROOT": HOST_ROOT, "LD_PRELOAD": PRELOAD})
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def main(pid: str, *argv: str) -> int:
    folder = os.getcwd()
    for descriptor in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in _NAMESPACES]:
        linux.setns(descriptor)
    with contextlib.suppress(OSError):
        os.chdir(folder)
    child = os.fork()  # only children are in the PID namespace
    if not child:
        return _execute(list(argv))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
