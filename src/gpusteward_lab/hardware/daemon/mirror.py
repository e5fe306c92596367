"""Keeps real files in step with a machine, where FUSE will not do: device nodes and libraries."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpusteward_lab.hardware.file_tree import (
    CharDevice,
    File,
    FileTree,
    Folder,
    Inode,
    Link,
    mode_of,
)
from gpusteward_lab.hardware.kernel import dev
from gpusteward_lab.hardware.machine import Machine

KERNEL_FOLDERS = ("sys", "proc")  # served through FUSE instead


class Mirror:
    """Writes a machine's files under a real folder.

    It touches only what changed in the machine, so whatever others put there stays.
    """

    def __init__(self, root: Path, shims: Path) -> None:
        self._root = root
        self._shims = shims
        self._created: dict[Path, Inode] = {}
        self._serials: dict[str, int] = {}  # Another serial means another file, however alike.
        self._inodes: dict[Path, int] = {}
        self._adopting = False

    def adopt(self, machine: Machine) -> None:
        """Tell the machine what real processes have changed in each /dev."""
        if self._adopting:
            return
        tops = [self._root / folder.lstrip("/") for folder in dev.FOLDERS]
        on_disk = {path: (node, inode) for top in tops for path, node, inode in _scan(top)}
        changes: dict[Path, CharDevice | Link | Folder | None] = {
            path: None
            for path, node in reversed(self._created.items())
            if path not in on_disk
            and not isinstance(node, File)
            and dev.contains(self._on_host(path))
        }
        for path, (node, _) in on_disk.items():
            created = self._created.get(path)
            if not (isinstance(created, Folder) if isinstance(node, Folder) else node == created):
                changes[path] = node
        if not changes:
            return
        self._adopting = True
        try:
            with machine.changing() as boot:
                for path, change in changes.items():
                    name = self._on_host(path)
                    dev.put(boot, name, change)
                    self._serials[name] = boot.dev[name].serial
                    if change is None:
                        del self._created[path]
                        continue
                    self._created[path], inode = on_disk[path]
                    # After a chmod, it is still the same file.
                    if isinstance(change, CharDevice) and inode != self._inodes.get(path):
                        machine.record("mknod", f"{name} c {change.major} {change.minor}")
                    self._inodes[path] = inode
        finally:
            self._adopting = False

    def update(self, tree: FileTree) -> None:
        """Create, replace and remove real files so that they match the tree."""
        wanted = {
            self._root / path.lstrip("/"): node
            for name in tree.names("/")
            if name not in KERNEL_FOLDERS
            for path, node in tree.walk(f"/{name}")
            if not (isinstance(node, File) and node.store)  # It needs FUSE too.
        }
        for path, node in reversed(self._created.items()):
            if path not in wanted:
                _remove(path, node)
        for path, node in wanted.items():
            name = self._on_host(path)
            if node != self._created.get(path) or tree.serials.get(name) != self._serials.get(name):
                self._create(path, node)
        self._created, self._serials = wanted, dict(tree.serials)

    def _on_host(self, path: Path) -> str:
        return str(path).removeprefix(str(self._root))

    def _create(self, path: Path, node: Inode) -> None:
        if isinstance(node, Folder):
            path.mkdir(0o755, exist_ok=True)
            return
        # Readers see the old file or the new, never half of one.
        draft = self._root / ".draft"
        match node:
            case Link(target):
                draft.symlink_to(target)
            case CharDevice(major, minor):
                os.mknod(draft, mode_of(node), os.makedev(major, minor))
            case File(artifact=str(artifact)):
                shutil.copyfile(self._shims / artifact, draft)
            case File(content):
                draft.write_bytes(content)
        if not isinstance(node, Link):
            draft.chmod(node.permissions)
        self._inodes[path] = draft.lstat().st_ino
        with suppress(OSError):  # An empty folder may have taken its place.
            path.rmdir()
        draft.replace(path)


def _scan(folder: Path) -> Iterator[tuple[Path, CharDevice | Link | Folder, int]]:
    """Yield what is below a folder, with its inode number, less hidden drafts and plain files."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        # Asking about a file that we serve through FUSE would call back into us.
        if entry.name.startswith(".") or entry.is_file(follow_symlinks=False):
            continue
        path = Path(entry.path)
        with suppress(OSError):  # It went meanwhile.
            mode, device, inode = (status := path.lstat()).st_mode, status.st_rdev, status.st_ino
            if stat.S_ISLNK(mode):
                yield path, Link(os.readlink(path)), inode
            elif stat.S_ISCHR(mode):
                yield path, CharDevice(os.major(device), os.minor(device), mode & 0o777), inode
            elif stat.S_ISDIR(mode):
                yield path, Folder(), inode
                yield from _scan(path)


def _remove(path: Path, node: Inode) -> None:
    if isinstance(node, Folder):
        with suppress(OSError):  # It holds someone else's files.
            path.rmdir()
    else:
        path.unlink(missing_ok=True)
