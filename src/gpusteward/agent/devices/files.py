"""Reads and atomically writes the agent's files on the node: links, device nodes and CDI specs."""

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
    """A file with this content. Empty content removes the file."""

    path: Path
    content: bytes


@dataclass(frozen=True)
class DeviceFile:
    """A device node that any user may open, in a folder that only root may enter."""

    path: Path
    numbers: Numbers


File = Symlink | RegularFile | DeviceFile


def read(links: Path, nodes: Path, specs: Iterable[Path]) -> set[File]:
    """Return the files that exist: in the folders `links` and `nodes`, and at the paths `specs`."""
    files: set[File] = set()
    for path in links.glob("*/*"):
        with contextlib.suppress(OSError):
            files.add(Symlink(path, os.readlink(path)))
    for path in nodes.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            device = path.lstat().st_rdev
            files.add(DeviceFile(path, (os.major(device), os.minor(device))))
    return files | contents(specs)


def contents(paths: Iterable[Path]) -> set[RegularFile]:
    """Return those of these regular files that can be read."""
    readable = set()
    for path in paths:
        with contextlib.suppress(OSError):
            readable.add(RegularFile(path, path.read_bytes()))
    return readable


def write(files: Iterable[File]) -> dict[type[File], str]:
    """Write as many files as possible. Return the first error of the links, and of the rest."""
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
            kind = (
                RegularFile if isinstance(file, RegularFile) else Symlink
            )  # links lead to the nodes
            failures.setdefault(kind, f"cannot write {file.path}: {error.strerror}")
    return failures


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file so that a reader, or a power cut, finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a reboot that follows could undo the renaming
    finally:
        os.close(folder)


def _replace_link(link: Symlink) -> None:
    link.path.parent.mkdir(parents=True, exist_ok=True)
    temporary = link.path.parent.with_name(".link.tmp")
    temporary.unlink(missing_ok=True)
    temporary.symlink_to(link.target)
    temporary.replace(link.path)


def _replace_node(node: DeviceFile) -> None:
    node.path.parent.mkdir(0o700, parents=True, exist_ok=True)
    temporary = node.path.with_name(".node.tmp")
    temporary.unlink(missing_ok=True)
    os.mknod(temporary, stat.S_IFCHR, os.makedev(*node.numbers))
    temporary.chmod(0o666)
    temporary.replace(node.path)
