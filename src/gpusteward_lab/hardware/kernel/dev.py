"""Records what programs change in the host's /dev and in the driver container's.

The kernel's own nodes follow from its drivers. `BootState.dev` lies over them.
"""

import errno
import posixpath

from gpusteward_lab.hardware.file_tree import CharDevice, Folder, Link, os_error
from gpusteward_lab.hardware.state import DRIVER_ROOT, BootState, DevEntry

FOLDERS = ("/dev", f"{DRIVER_ROOT}/dev")


def contains(path: str) -> bool:
    """Return whether a path is in one of the two /dev folders."""
    return posixpath.normpath(path).startswith(tuple(f"{folder}/" for folder in FOLDERS))


def put(boot: BootState, path: str, node: CharDevice | Link | Folder | None) -> None:
    """Replace what is at a path, or with None remove it. A link may also be in /run."""
    link_in_run = isinstance(node, Link) and path.startswith("/run/")
    if not (contains(path) or link_in_run or path in boot.dev):
        raise os_error(errno.EROFS, path)
    path = posixpath.normpath(path)
    discard_changes(boot, path)
    boot.dev[path] = DevEntry(node, next(boot.serials))


def ensure(boot: BootState, path: str, node: CharDevice | Link) -> None:
    """Put a node at a path, unless that very node is there already."""
    if path not in boot.dev or boot.dev[path].node != node:
        put(boot, path, node)


def discard_changes(boot: BootState, *paths: str) -> None:
    """Undo all that programs did at these paths and below them."""
    below = tuple(f"{path}/" for path in paths)
    boot.dev = {path: entry for path, entry in boot.dev.items() if not f"{path}/".startswith(below)}
