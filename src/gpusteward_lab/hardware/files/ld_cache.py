"""/etc/ld.so.cache, in the format of glibc's sysdeps/generic/dl-cache.h."""

import posixpath
import struct
from collections.abc import Sequence

PATH = "/etc/ld.so.cache"

_HEADER_SIZE, _ENTRY_SIZE = 48, 24
_LIBC6_X86_64, _LITTLE_ENDIAN = 0x0303, 2


def content(paths: Sequence[str]) -> bytes:
    """Return a cache that lists these libraries.

    A library's name is the end of its path, so the two share a string.
    """
    table, strings = b"", b""
    for path in sorted(paths, key=posixpath.basename, reverse=True):
        start = _HEADER_SIZE + _ENTRY_SIZE * len(paths) + len(strings)
        table += struct.pack("<iIIIQ", _LIBC6_X86_64, start + path.rindex("/") + 1, start, 0, 0)
        strings += path.encode() + b"\0"
    header = struct.pack("<IIB19x", len(paths), len(strings), _LITTLE_ENDIAN)
    return b"glibc-ld.so.cache1.1" + header + table + strings
