"""The snapshot file: its types, and reading and writing it. Field names are the file's keys.

A replay uses only what the machine answered, and no conclusion of ours.
"""

import errno
import json
import os
import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

KIND, FORMAT = "GPUSnapshot", 1
MAX_BYTES = 32 << 20  # bytes

HEX = "hex:"
_PLAIN_TEXT = re.compile(rb"[\t\n -~]*")
_ERRNO_BY_NAME = {name: number for number, name in errno.errorcode.items()}
# How many levels under each of these keys get a line for each item.
_EXPANDED_LEVELS = {"agent": 4, "crossCheck": 2, "processes": 2, "calls": 1}

# Bytes, as themselves if they are plain ASCII and otherwise as "hex:" and their digits.
Data = Annotated[str, Meta(pattern=r"\A(hex:[0-9a-f]*|(?!hex:)[\t\n -~]*)\Z")]
Word = Annotated[int, Meta(ge=-(1 << 63))]
DeviceNumber = Annotated[int, Meta(ge=0, lt=1 << 20)]
PathText = Annotated[str, Meta(max_length=4096)]


class SnapshotError(Exception):
    """A file cannot be used as a snapshot. The message names it, and says why."""


class _Stored(msgspec.Struct, omit_defaults=True, rename="camel"):
    """A part of the file. Unknown fields are skipped, so that adding one needs no new format."""


class Entry(_Stored):
    """What is at one path: a file, a folder, a link or a device node."""

    type: Literal["file", "folder", "link", "char", "other", "unknown"] = "file"
    mode: Annotated[str, Meta(pattern=r"\A[0-7]{4}\Z")] = "0444"
    content: Data | None = None  # None: it was not saved
    target: PathText = ""
    device: tuple[DeviceNumber, DeviceNumber] = (0, 0)
    inode: int = 0  # only of a module's folder, where it tells one load from the next
    error: str = ""  # such as EIO: of reading it, or if its type is unknown of looking at it


class Call(_Stored):
    """One call of a C function. A buffer is given without the zeros at its end."""

    name: str
    args: list[Word | Data] = []
    result: Word | Data = 0
    wrote: dict[int, Data] = {}  # the buffers that it changed, by their places in `args`
    errno: str = ""
    error: str = ""  # the loader's words


class Process(_Stored):
    """A task's child process, with its calls to a driver. Handles are valid only within it."""

    nodes: list[str]  # the devices that it could open
    about: Any = None  # what it was asked, to tell it from another with the same nodes
    calls: list[Call] = []
    end: Literal["finished", "hung", "crashed"] = "finished"
    message: str = ""


class Program(_Stored):
    """A command that was run on the host, and what it printed."""

    argv: list[str]
    root: str = "/"
    output: str = ""
    error: str = ""


class Snapshot(_Stored, kw_only=True, omit_defaults=False):
    """The whole file."""

    kind: str = KIND
    format: int = FORMAT
    taken_at: str = ""
    taken_by: str = ""  # the version of gpusteward
    architecture: Annotated[str, Meta(pattern=r"\A\w{0,32}\Z")] = ""
    clock: float = 0.0  # the monotonic one, by which files under /run are dated
    driver_root: Annotated[str, Meta(pattern="^/", max_length=4096)]
    gaps: list[str] = []  # what could not be saved
    agent: dict[str, Any] | None = None  # its state file, which has a format of its own
    cross_check: dict[str, Any] | None = None  # the report of `validate --cross-check --save`
    kernel_log: list[tuple[int, str]] = []
    programs: list[Program] = []
    processes: list[Process] = []
    files: dict[PathText, Entry]  # by their paths without links


def pack(data: bytes) -> str:
    """Encode bytes as `Data`."""
    plain = _PLAIN_TEXT.fullmatch(data) and not data.startswith(HEX.encode())
    return data.decode() if plain else HEX + data.hex()


def unpack(data: str) -> bytes:
    """Decode `Data`."""
    return bytes.fromhex(data.removeprefix(HEX)) if data.startswith(HEX) else data.encode()


def error_name(error: OSError) -> str:
    """Return an errno's name, such as EIO. Numbers differ between architectures."""
    return errno.errorcode.get(error.errno or 0, "EIO")


def named_error(name: str, path: str | None = None) -> OSError:
    """Return the error that `error_name` gave this name."""
    number = _ERRNO_BY_NAME.get(name, errno.EIO)
    return OSError(number, os.strerror(number), path)


def dumps(snapshot: Snapshot) -> str:
    """Return ASCII JSON with a line for each file and call, so that grep and diff work on it."""

    def lay_out(value: Any, levels: int, indent: str = "") -> str:
        if not (levels and value and isinstance(value, dict | list | tuple)):
            return json.dumps(value)
        inner = indent + " "
        if isinstance(value, dict):
            rows = (
                f"{json.dumps(key)}: {lay_out(item, _EXPANDED_LEVELS.get(key, levels - 1), inner)}"
                for key, item in value.items()
            )
        else:
            rows = (lay_out(item, levels - 1, inner) for item in value)
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        return f"{opening}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{closing}"

    return lay_out(msgspec.to_builtins(snapshot), 2) + "\n"


def load(path: Path) -> Snapshot:
    """Read a snapshot from a file. Raises SnapshotError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from None
    return loads(content, str(path))


def loads(content: bytes, name: str) -> Snapshot:
    """Parse and check a snapshot. `name` stands for it in messages. Raises SnapshotError."""
    advice = "take it again with `gpusteward snapshot`"
    if len(content) > MAX_BYTES:
        raise SnapshotError(f"{name} is larger than any snapshot: over {MAX_BYTES >> 20} MiB")
    if not content.strip():
        raise SnapshotError(f"{name} is empty; {advice}")
    try:
        document = json.loads(content)  # which knows UTF-16, as PowerShell's > writes it
    except (ValueError, RecursionError) as error:
        if KIND.encode() in content.replace(b"\0", b""):
            raise SnapshotError(f"{name} is cut short or damaged ({error}); {advice}") from None
        document = None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise SnapshotError(
            f"{name} is not a snapshot, which is JSON as `gpusteward snapshot` writes it. "
            "Unpack it first if it is compressed"
        )
    if type(version := document.get("format")) is int and version > FORMAT:
        raise SnapshotError(
            f"{name} has format {version}, and this version reads up to {FORMAT}: "
            "upgrade gpusteward to open it"
        )
    try:
        if version != FORMAT:
            raise ValueError("it names no known format")
        snapshot = msgspec.convert(document, Snapshot, str_keys=True)
        _check(snapshot)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SnapshotError(f"{name} is damaged ({error}); {advice}") from None
    return snapshot


def _check(snapshot: Snapshot) -> None:
    """Raise ValueError unless the files form a tree, and all data can be decoded."""
    for path, entry in snapshot.files.items():
        if path != posixpath.normpath("/" + path.lstrip("/")):
            raise ValueError(f"{path!r} is not a plain absolute path")
        parent = snapshot.files.get(posixpath.dirname(path))
        if not parent or parent.type != "folder":
            raise ValueError(f"{path!r} is in no folder")
        unpack(entry.content or "")
    if "/" not in snapshot.files:
        raise ValueError("it has no files")
    for call in (call for process in snapshot.processes for call in process.calls):
        for data in (call.result, *call.wrote.values()):
            unpack(data if isinstance(data, str) else "")
