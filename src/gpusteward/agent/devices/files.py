"""The agent's links, device nodes and CDI specs on the node: their types, and their I/O."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpusteward.host.devices import Numbers


@dataclass(frozen=True)
class Symlink:
    """A symbolic link."""

    path: Path
    target: str


@dataclass(frozen=True)
class RegularFile:
    """A file with this content. With none, the file is removed."""

    path: Path
    content: bytes


@dataclass(frozen=True)
class DeviceFile:
    """A device node that any user may open, in a folder that only root may enter."""

    path: Path
    numbers: Numbers


File = Symlink | RegularFile | DeviceFile


def read(links: Path, nodes: Path, specs: Iterable[Path]) -> set[File]:
    found: set[File] = set()
    for path in links.glob("*/*"):
        with contextlib.suppress(OSError):
            found.add(Symlink(path, os.readlink(path)))
    for path in nodes.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            device = path.lstat().st_rdev
            found.add(DeviceFile(path, (os.major(device), os.minor(device))))
    return found | contents(specs)


def contents(paths: Iterable[Path]) -> set[RegularFile]:
    readable = set()
    for path in paths:
        with contextlib.suppress(OSError):
            readable.add(RegularFile(path, path.read_bytes()))
    return readable


def write(files: Iterable[File]) -> dict[type[File], str]:
    """Write as many as possible, and return what went wrong with each sort."""
    failures: dict[type[File], str] = {}
    for file in files:
        try:
            if isinstance(file, Symlink):
                _replace_link(file)
            elif isinstance(file, DeviceFile):
                _replace_node(file)
            elif file.content:
                replace_file(file.path, file.content)
            else:
                file.path.unlink(missing_ok=True)
        except OSError as error:
            sort = (
                RegularFile if isinstance(file, RegularFile) else Symlink
            )  # links lead to the nodes
            failures.setdefault(sort, f"cannot write {file.path}: {error.strerror}")
    return failures


def replace_file(path: Path, content: bytes) -> None:
    """Write so that a reader, or a power cut, finds either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a reboot that follows could undo the renaming
    finally:
        os.close(folder)


def _replace_link(link: Symlink) -> None:
    link.path.parent.mkdir(parents=True, exist_ok=True)
    draft = link.path.parent.with_name(".link.tmp")
    draft.unlink(missing_ok=True)
    draft.symlink_to(link.target)
    draft.replace(link.path)


def _replace_node(node: DeviceFile) -> None:
    node.path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = node.path.with_name(".node.tmp")
    draft.unlink(missing_ok=True)
    os.mknod(draft, stat.S_IFCHR, os.makedev(*node.numbers))
    draft.chmod(0o666)
    draft.replace(node.path)
