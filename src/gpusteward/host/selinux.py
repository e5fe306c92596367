"""Lets unprivileged containers use files of ours where the node has SELinux.

A label that is refused is left off, since other policies than Red Hat's work without it.
Bottlerocket's lets no pod set a label at all.
"""

import logging
import os
import re
from pathlib import Path

from gpusteward.host import sandbox

log = logging.getLogger(__name__)

_FOR_ANY_CONTAINER = "system_u:object_r:container_file_t:s0"
_OWN_LABEL = Path("/proc/self/attr/current")


def is_enabled() -> bool:
    """Whether the node has an SELinux policy loaded.

    This process's label tells, since even a privileged pod has nothing in /sys/fs/selinux.
    With no policy loaded the label is `kernel`, and under AppArmor it is a profile's name.
    """
    try:
        return re.match(rb"[\w.]+:[\w.]+:[\w.]+", _OWN_LABEL.read_bytes()) is not None
    except OSError:
        return False


def share_folder(folder: Path) -> None:
    """Make a folder whose new files take a label that any container may read. Raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_enabled():
        try:
            os.setxattr(folder, "security.selinux", _FOR_ANY_CONTAINER.encode())
        except OSError as error:
            _warn_unlabelled(folder, error)


def mount_shared_memory(folder: Path) -> None:
    """Mount a tmpfs whose files any container may use. Raises OSError."""
    if is_enabled():
        try:
            sandbox.mount_memory(str(folder), f"context={_FOR_ANY_CONTAINER}")
        except OSError as error:
            _warn_unlabelled(folder, error)
        else:
            return
    sandbox.mount_memory(str(folder), "")


def _warn_unlabelled(folder: Path, error: OSError) -> None:
    log.warning("cannot give %s the SELinux label for containers: %s", folder, error.strerror)
