"""One boot of a full node's hardware. Run it as root, in the node's own mount namespace."""

import argparse
import ctypes
import functools
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from gpusteward_lab.hardware import kmsg, shims
from gpusteward_lab.hardware.control_server import serve_control
from gpusteward_lab.hardware.daemon import fuse, programs
from gpusteward_lab.hardware.daemon.mirror import KERNEL_FOLDERS, Mirror
from gpusteward_lab.hardware.daemon.wire import serve_process
from gpusteward_lab.hardware.device_numbers import choose_majors
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.file_tree import os_error
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.sockets import serving
from gpusteward_lab.hardware.spec import SpecError
from gpusteward_lab.hardware.state import DRIVER_ROOT
from gpusteward_lab.hardware.userspace.driver_container import CONTROL_FILE

_IN_CONTAINERS = Path("/run/gpusim")  # where every container finds the kernel folder
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("gpusteward_lab.hardware.daemon", description=__doc__)
    add = functools.partial(parser.add_argument, required=True)
    add("--name", help="the node's name")
    add("--spec", help="its hardware, such as h100:8")
    add("--root", type=Path, help="where the simulated host appears")
    add("--state", type=Path, help="a folder for what outlasts a reboot")
    add("--shims", type=Path, help="the compiled shims")
    add("--kernel-dir", type=Path, help=f"the folder that containers see as {_IN_CONTAINERS}")
    add("--control", type=Path, help="the control socket, which appears once all is ready")
    add("--fault", action="append", default=[], required=False, metavar="NAME[@GPU]")
    options = parser.parse_args(argv)
    options.state.mkdir(parents=True, exist_ok=True)
    try:
        machine = Machine(
            f"{options.name}={options.spec}",
            faults=options.fault,
            majors=choose_majors(_real_majors()),
            state=options.state,
        )
    except (SpecError, FaultError) as error:
        parser.error(str(error))
    # Only the lab can restart the whole node. It learns of a request through the control socket.
    machine.on_reboot_request = lambda: None

    # Threads inherit the mask, which keeps these signals from libfuse's own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    os.umask(0o022)
    options.control.unlink(missing_ok=True)
    with ExitStack() as stack:
        _mount_host(machine, options.root, options.shims, stack)
        _serve_programs(machine, options.root, stack)
        _install_preload(options.shims, options.kernel_dir)
        handle = functools.partial(serve_process, machine)
        stack.enter_context(serving(options.kernel_dir / "kernel.sock", handle, mode=0o666))
        stack.enter_context(serve_control(machine, options.control))
        signal.sigwait(_STOP_SIGNALS)


def _real_majors() -> set[int]:
    """Return the character majors that the real kernel's drivers have taken."""
    characters = Path("/proc/devices").read_text().partition("Block devices:")[0]
    return {int(major) for major in re.findall(r"^ *(\d+) ", characters, re.M)}


def _mount_host(machine: Machine, root: Path, compiled: Path, stack: ExitStack) -> None:
    """Make the simulated host's files appear at `root`, until `stack` is closed."""
    root.mkdir(parents=True, exist_ok=True)
    # A tmpfs of its own, because the folder's file system may not allow device nodes.
    if _libc.mount(b"tmpfs", bytes(root), b"tmpfs", ctypes.c_ulong(0), b"mode=755"):
        raise os_error(ctypes.get_errno(), str(root))
    stack.callback(_libc.umount2, bytes(root), _MNT_DETACH)
    mirror = Mirror(root, compiled)
    mirror.update(machine.tree)
    machine.watchers.append(mirror.update)
    machine.sync_hooks.append(functools.partial(mirror.adopt, machine))
    for name in KERNEL_FOLDERS:
        (root / name).mkdir()
        fuse.mount(machine, f"/{name}", root / name)
    log_file = root / kmsg.PATH.lstrip("/")
    log_file.touch()
    fuse.mount(machine, kmsg.PATH, log_file)
    if machine.spec.driver_container:
        control_file = root / CONTROL_FILE.lstrip("/")
        control_file.touch()
        fuse.mount(machine, CONTROL_FILE, control_file)


def _serve_programs(machine: Machine, root: Path, stack: ExitStack) -> None:
    for_driver = root / f"{programs.SOCKET}-driver"
    for path, confined in ((root / programs.SOCKET, "/"), (for_driver, DRIVER_ROOT)):
        handle = functools.partial(programs.serve_program, machine, confined)
        stack.enter_context(serving(path, handle, mode=0o600))
    machine.watchers.append(lambda _: programs.follow_driver_root(machine, root, for_driver))


def _install_preload(compiled: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / shims.PRELOAD
    library.unlink(missing_ok=True)  # Overwriting would crash processes that have it loaded.
    shutil.copyfile(compiled / shims.PRELOAD, library)
    library.chmod(0o755)
    (folder / "ld.so.preload").write_text(f"{_IN_CONTAINERS / shims.PRELOAD}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
