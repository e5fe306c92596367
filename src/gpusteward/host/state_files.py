"""Reads and writes small files on the host, for what a change must remember across a restart."""

from typing import TypeVar

import msgspec

from gpusteward.host.base import Host, HostError

T = TypeVar("T")


def read(host: Host, path: str, kind: type[T]) -> T | None:
    """Return a JSON record; None if it is missing or cannot be used."""
    try:
        return msgspec.json.decode(host.read_bytes(path), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def write(host: Host, path: str, content: bytes) -> None:
    """Replace a record or, with no content, remove it. Raises HostError."""
    try:
        if content:
            host.put_file(path, content)
        else:
            host.remove_file(path)
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}") from error
