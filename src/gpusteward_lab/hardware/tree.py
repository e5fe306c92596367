"""A file tree in memory, whose lookups fail as the kernel's do."""

import copy
import errno
import functools
import os
import posixpath
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

_MAX_LINKS = 40


def os_error(number: int, path: str | None = None) -> OSError:
    return OSError(number, os.strerror(number), path)


@dataclass(frozen=True)
class File:
    content: bytes = b""
    permissions: int = 0o444
    error: int | None = None  # what reading it fails with
    artifact: str | None = None  # the compiled shim that it stands for
    # As in sysfs: what gives the content when it is read, and what takes a write.
    show: Callable[[], str] | None = field(default=None, compare=False)
    store: Callable[[str], None] | None = field(default=None, compare=False)
    # A write changes no setting: it only chooses what other files show, or runs a kernel.
    selector: bool = False


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class CharDevice:
    major: int
    minor: int
    permissions: int = 0o666
    group: int = 0


class Folder:
    """A folder. One that is given `fill` costs nothing until someone looks inside."""

    def __init__(self, fill: Callable[[], dict[str, "Node"]] = dict) -> None:
        self._fill = fill

    @functools.cached_property
    def entries(self) -> dict[str, "Node"]:
        return self._fill()


Node = File | Link | CharDevice | Folder


def attribute(value: object) -> File:
    """Return a file that holds one line, as sysfs attributes do."""
    return File(f"{value}\n".encode())


def setting(value: object, store: Callable[[str], None]) -> File:
    return File(f"{value}\n".encode(), 0o644, store=store)


def trigger(store: Callable[[str], None]) -> File:
    """Return an attribute that can only be written."""
    return File(permissions=0o200, error=errno.EACCES, store=store)


def mode_of(node: Node) -> int:
    match node:
        case File():
            return stat.S_IFREG | node.permissions
        case CharDevice():
            return stat.S_IFCHR | node.permissions
        case Link():
            return stat.S_IFLNK | 0o777
        case Folder():
            return stat.S_IFDIR | 0o755


class Tree:
    def __init__(self, epoch: str) -> None:
        """Trees of the same `epoch` give a path the same inode number."""
        self._root = Folder()
        self._epoch = zlib.crc32(epoch.encode())
        self.serials: dict[str, int] = {}  # by path; another serial gives another inode number

    def extended(self, top: str, entries: Mapping[str, Node]) -> "Tree":
        """Return a tree with more in one top folder, which shares all the rest with this one."""
        tree = copy.copy(self)
        folder = Folder(lambda: {**entries, **self.folder(f"/{top}").entries})
        tree._root = Folder(lambda: {**self._root.entries, top: folder})
        return tree

    def add(self, path: str, node: Node) -> None:
        """Put a node in place, creating the folders above it and following links among them."""
        parent, name = posixpath.split(path)
        self.folder(parent).entries[name] = node

    def folder(self, path: str) -> Folder:
        """Return a folder, creating it if need be."""
        try:
            node = self.lookup(path)[1]
        except FileNotFoundError:
            self.add(path, node := Folder())
        if not isinstance(node, Folder):
            raise os_error(errno.ENOTDIR, path)
        return node

    def add_attributes(self, folder: str, values: Mapping[str, object]) -> None:
        self.folder(folder).entries.update((name, attribute(v)) for name, v in values.items())

    def add_link(self, path: str, target: str) -> None:
        """Add a relative link, as sysfs and udev make them."""
        # sysfs always spells out the last part, since that is how it names a driver or a device.
        folder, name = posixpath.split(target)
        way = posixpath.relpath(folder, posixpath.dirname(path))
        self.add(path, Link(name if way == "." else f"{way}/{name}"))

    def remove(self, path: str) -> None:
        parent, name = posixpath.split(path)
        self.folder(parent).entries.pop(name, None)

    def lookup(self, path: str, *, follow: bool = True) -> tuple[str, Node]:
        """Return a node and its path without links. `follow` concerns only the last part."""
        names: list[str] = []
        nodes: list[Node] = [self._root]
        rest = path.split("/")[::-1]
        links = 0
        while rest:
            name, here = rest.pop(), nodes[-1]
            if not isinstance(here, Folder):
                raise os_error(errno.ENOTDIR, path)
            if name == ".." and names:
                del names[-1], nodes[-1]
            if name in ("", ".", ".."):
                continue
            if (node := here.entries.get(name)) is None:
                raise os_error(errno.ENOENT, path)
            if isinstance(node, Link) and (rest or follow):
                if (links := links + 1) > _MAX_LINKS:
                    raise os_error(errno.ELOOP, path)
                if node.target.startswith("/"):
                    del names[:], nodes[1:]
                rest += node.target.split("/")[::-1]
            else:
                names.append(name)
                nodes.append(node)
        return "/" + "/".join(names), nodes[-1]

    def inode(self, real_path: str) -> int:
        return 2 + zlib.crc32(
            os.fsencode(f"{real_path} {self.serials.get(real_path)}"), self._epoch
        )

    def read(self, path: str) -> bytes:
        node = self.lookup(path)[1]
        if not isinstance(node, File):
            raise os_error(errno.EISDIR if isinstance(node, Folder) else errno.EINVAL, path)
        if node.error is not None:
            raise os_error(node.error, path)
        return node.show().encode() if node.show else node.content

    def read_link(self, path: str) -> str:
        node = self.lookup(path, follow=False)[1]
        if not isinstance(node, Link):
            raise os_error(errno.EINVAL, path)
        return node.target

    def names(self, path: str) -> list[str]:
        node = self.lookup(path)[1]
        if not isinstance(node, Folder):
            raise os_error(errno.ENOTDIR, path)
        return list(node.entries)

    def walk(self, path: str) -> Iterator[tuple[str, Node]]:
        """Yield a node and everything below it, parents first."""
        node = self.lookup(path, follow=False)[1]
        yield path, node
        if isinstance(node, Folder):
            for name in node.entries:
                yield from self.walk(posixpath.join(path, name))
