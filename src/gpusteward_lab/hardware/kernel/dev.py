"""What programs do to the host's /dev and to the driver container's.

The kernel's own nodes follow from its drivers. `BootState.dev` lies over them.
"""

import errno
import posixpath

from gpusteward_lab.hardware.file_tree import CharDevice, Folder, Link, os_error
from gpusteward_lab.hardware.state import DRIVER_ROOT, BootState, DevEntry

FOLDERS = ("/dev", f"{DRIVER_ROOT}/dev")


def holds(path: str) -> bool:
    return posixpath.normpath(path).startswith(tuple(f"{folder}/" for folder in FOLDERS))


def put(boot: BootState, path: str, node: CharDevice | Link | Folder | None) -> None:
    """Replace what is at a path, or with None remove it. A link may also be in /run."""
    link_in_run = isinstance(node, Link) and path.startswith("/run/")
    if not (holds(path) or link_in_run or path in boot.dev):
        raise os_error(errno.EROFS, path)
    path = posixpath.normpath(path)
    forget(boot, path)
    boot.dev[path] = DevEntry(node, next(boot.serials))


def ensure(boot: BootState, path: str, node: CharDevice | Link) -> None:
    """Leave a node that is right as it is, and replace any other."""
    if path not in boot.dev or boot.dev[path].node != node:
        put(boot, path, node)


def forget(boot: BootState, *paths: str) -> None:
    """Undo all that programs did at these paths and below them."""
    below = tuple(f"{path}/" for path in paths)
    boot.dev = {path: each for path, each in boot.dev.items() if not f"{path}/".startswith(below)}
