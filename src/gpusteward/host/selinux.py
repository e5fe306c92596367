"""Lets unprivileged containers use files of ours where the node has SELinux."""

import os
from pathlib import Path

FOR_ANY_CONTAINER = "system_u:object_r:container_file_t:s0"
_ENFORCE = Path("/sys/fs/selinux/enforce")


def is_enabled() -> bool:
    return _ENFORCE.exists()


def share_folder(folder: Path) -> None:
    """Make a folder whose new files take a label that any container may read. Raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_enabled():
        os.setxattr(folder, "security.selinux", FOR_ANY_CONTAINER.encode())
