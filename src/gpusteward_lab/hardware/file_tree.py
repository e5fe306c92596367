"""An in-memory file tree whose lookups fail with the kernel's errors."""

import copy
import errno
import functools
import os
import posixpath
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

_MAX_LINKS = 40
_SPECIAL_NAMES = frozenset({"", ".", ".."})  # parts of a path that name no entry
_CACHE_SIZE = 16384  # of the nodes that one build of a tree leaves for the next


def os_error(number: int, path: str | None = None) -> OSError:
    """Return the OSError for an errno, with the usual message."""
    return OSError(number, os.strerror(number), path)


@dataclass(frozen=True)
class File:
    """A regular file, or an attribute in sysfs or /proc."""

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
    """A symbolic link."""

    target: str


@dataclass(frozen=True)
class CharDevice:
    """A character device node."""

    major: int
    minor: int
    permissions: int = 0o666
    group: int = 0


class Folder:
    """A directory. With `fill`, its entries are made only when they are first asked for."""

    def __init__(self, fill: Callable[[], dict[str, "Inode"]] | None = None) -> None:
        self._fill = fill or dict
        if not fill:
            self.entries = {}

    @functools.cached_property
    def entries(self) -> dict[str, "Inode"]:
        return self._fill()


Inode = File | Link | CharDevice | Folder


def attribute(value: object) -> File:
    """Return a read-only attribute that holds one line."""
    return _text_file(f"{value}\n")


@functools.lru_cache(_CACHE_SIZE)
def _text_file(text: str) -> File:
    return File(text.encode())


@functools.lru_cache(_CACHE_SIZE)
def _relative_link(path: str, target: str) -> Link:
    # sysfs always spells out the last part, since that is how it names a driver or a device.
    folder, name = posixpath.split(target)
    way = posixpath.relpath(folder, posixpath.dirname(path))
    return Link(name if way == "." else f"{way}/{name}")


def rw_attribute(value: object, store: Callable[[str], None]) -> File:
    """Return an attribute that shows `value`, and passes what is written to `store`."""
    return File(f"{value}\n".encode(), 0o644, store=store)


def wo_attribute(store: Callable[[str], None]) -> File:
    """Return a write-only attribute, which passes what is written to `store`."""
    return File(permissions=0o200, error=errno.EACCES, store=store)


def mode_of(node: Inode) -> int:
    """Return a node's `st_mode`."""
    match node:
        case File():
            return stat.S_IFREG | node.permissions
        case CharDevice():
            return stat.S_IFCHR | node.permissions
        case Link():
            return stat.S_IFLNK | 0o777
        case Folder():
            return stat.S_IFDIR | 0o755


class FileTree:
    """A root folder and all below it. Errors are the OSErrors of the like system calls."""

    def __init__(self, epoch: str) -> None:
        """Make an empty tree. Trees of the same `epoch` give a path the same inode number."""
        self._root = Folder()
        self._epoch = zlib.crc32(epoch.encode())
        # As the kernel's dentry cache: folders by the path asked for, each with its real path.
        self._dentries: dict[str, tuple[str, Folder]] = {}
        self.serials: dict[str, int] = {}  # by path; another serial gives another inode number

    def extended(self, top: str, entries: Mapping[str, Inode]) -> "FileTree":
        """Return a tree that has more entries in one top folder, and shares all the rest."""
        tree = copy.copy(self)
        folder = Folder(lambda: {**entries, **self.folder(f"/{top}").entries})
        tree._root = Folder(lambda: {**self._root.entries, top: folder})
        tree._dentries = {}
        return tree

    def add(self, path: str, node: Inode) -> None:
        """Put a node in place, creating the folders above it and following links among them."""
        parent, _, name = path.rpartition("/")
        entries = (self._dentries.get(parent) or self._make_folder(parent))[1].entries
        if name in entries and isinstance(entries[name], (Folder, Link)):
            self._dentries.clear()
        entries[name] = node

    def folder(self, path: str) -> Folder:
        """Return a folder, creating it if need be."""
        return (self._dentries.get(path) or self._make_folder(path))[1]

    def add_attributes(self, folder: str, values: Mapping[str, object]) -> None:
        self.folder(folder).entries.update({name: attribute(v) for name, v in values.items()})

    def add_link(self, path: str, target: str) -> None:
        """Add a relative link, as sysfs and udev make them."""
        self.add(path, _relative_link(path, target))

    def remove(self, path: str) -> None:
        parent, _, name = path.rpartition("/")
        if isinstance(self.folder(parent).entries.pop(name, None), (Folder, Link)):
            self._dentries.clear()

    def lookup(self, path: str, *, follow: bool = True) -> tuple[str, Inode]:
        """Return a node and its path without links. `follow` concerns only the last part."""
        parent, _, name = path.rpartition("/")
        try:
            real_parent, folder = self._dentries.get(parent) or self._find_folder(parent)
        except OSError as error:
            error.filename = path
            raise
        node = folder.entries.get(name)
        if name in _SPECIAL_NAMES or (follow and isinstance(node, Link)):
            return self._resolve(path)
        if node is None:
            raise os_error(errno.ENOENT, path)
        return f"{real_parent}/{name}", node

    def _make_folder(self, path: str) -> tuple[str, Folder]:
        """Resolve a folder and cache it, creating what is missing."""
        parent, _, name = path.rpartition("/")
        if name in _SPECIAL_NAMES:
            return self._find_folder(path)
        real_parent, above = self._dentries.get(parent) or self._make_folder(parent)
        folder = above.entries.get(name)
        if not isinstance(folder, Folder):
            if folder:
                with suppress(FileNotFoundError):  # A dangling link is replaced.
                    return self._find_folder(path)
            folder = above.entries[name] = Folder()
        dentry = self._dentries[path] = f"{real_parent}/{name}", folder
        return dentry

    def _find_folder(self, path: str) -> tuple[str, Folder]:
        """Resolve a folder and cache it. The root's real path is "", ready to be joined."""
        real_path, node = self._resolve(path)
        if not isinstance(node, Folder):
            raise os_error(errno.ENOTDIR, path)
        dentry = self._dentries[path] = real_path.rstrip("/"), node
        return dentry

    def _resolve(self, path: str) -> tuple[str, Inode]:
        """Follow a path from the root, part by part and through every link."""
        names: list[str] = []
        nodes: list[Inode] = [self._root]
        rest = path.split("/")[::-1]
        links = 0
        while rest:
            name, here = rest.pop(), nodes[-1]
            if not isinstance(here, Folder):
                raise os_error(errno.ENOTDIR, path)
            if name in _SPECIAL_NAMES:
                if name == ".." and names:
                    del names[-1], nodes[-1]
            elif (node := here.entries.get(name)) is None:
                raise os_error(errno.ENOENT, path)
            elif isinstance(node, Link):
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
        """Return the inode number of a path that has no links in it."""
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
        """Return the names in a folder."""
        node = self.lookup(path)[1]
        if not isinstance(node, Folder):
            raise os_error(errno.ENOTDIR, path)
        return list(node.entries)

    def walk(self, path: str) -> Iterator[tuple[str, Inode]]:
        """Yield a node and everything below it, parents first."""
        pending = [(path, self.lookup(path, follow=False)[1])]
        while pending:
            path, node = pending.pop()
            yield path, node
            if isinstance(node, Folder):
                parent = path.removesuffix("/")
                pending += [(f"{parent}/{n}", child) for n, child in reversed(node.entries.items())]
