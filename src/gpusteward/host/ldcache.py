"""Reads /etc/ld.so.cache, glibc's index of the libraries that `ldconfig` has found."""

import contextlib
import os
import struct

from gpusteward.host.base import Host

PATH = "/etc/ld.so.cache"

_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("<20sII20x")  # the magic, the number of entries, the size of the strings
_ENTRY = struct.Struct("<iII12x")  # flags, and the offsets of the name and of the path
_64_BIT_FLAGS = (0x0303, 0x0A03)  # x86-64 and AArch64


def folders(host: Host, root: str, soname: str) -> list[str]:
    """Return the folders in which the cache of a root lists a 64-bit library."""
    try:
        cache = host.read_bytes(host.resolve(PATH, root))
    except OSError:
        return []
    return [os.fsdecode(os.path.dirname(path)) for _, path in _entries(cache, soname.encode())]


def reduced(cache: bytes, *sonames: str) -> bytes:
    """Return a cache that lists only these libraries, for a snapshot."""
    entries = [
        (name, *entry) for name in map(str.encode, sonames) for entry in _entries(cache, name)
    ]
    start = _HEADER.size + _ENTRY.size * len(entries)
    table, strings = b"", b""
    for name, flags, path in entries:
        name_offset = start + len(strings)
        table += _ENTRY.pack(flags, name_offset, name_offset + len(name) + 1)
        strings += name + b"\0" + path + b"\0"
    return _HEADER.pack(_MAGIC, len(entries), len(strings)) + table + strings


def _entries(cache: bytes, soname: bytes) -> list[tuple[int, bytes]]:
    """Return the flags and the path of each entry. A damaged cache lists what comes before."""
    # Before glibc 2.32 a table in an older format comes first. Offsets count from the magic.
    _, magic, rest = cache.partition(_MAGIC)
    cache, entries = magic + rest, []
    with contextlib.suppress(struct.error, ValueError):
        for index in range(_HEADER.unpack_from(cache)[1]):
            flags, name, path = _ENTRY.unpack_from(cache, _HEADER.size + index * _ENTRY.size)
            if flags in _64_BIT_FLAGS and cache.startswith(soname + b"\0", name):
                entries.append((flags, cache[path : cache.index(0, path)]))
    return entries
