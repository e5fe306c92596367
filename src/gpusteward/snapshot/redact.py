"""Decides what may leave the machine. Whatever no rule names stays behind."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from gpusteward.host import ldcache
from gpusteward.snapshot.rules import LIBRARIES, RULES

_KEPT_FILE = re.compile("|".join(pattern for rules in RULES for pattern in rules.kept_files))
_KEPT_ALIAS = "|".join(pattern for rules in RULES for pattern in rules.module_aliases).encode()
_MAX_FILE_BYTES = 256 << 10
_PCI_CONFIG_BYTES = (
    256  # A device's serial number is a capability in the extended space after these.
)
_KEPT_LOG_LINE = re.compile(
    "|".join(f"(?:{prefix})[ :]" for rules in RULES for prefix in rules.log_prefixes)
)
_MAX_LOG_LINES = 2000
# Of the agent's state: the request holds commands, and a fingerprint is a hash of masked values.
_DROPPED_KEYS = ("request", "pods", "stranded", "claims")


def content(path: str, data: bytes, devices: Collection[str], driver_root: str) -> bytes | None:
    """Return what is kept of a file. `devices` are the machine's PCI device ids, in hex."""
    name = path.rpartition("/")[2]
    if name == "pci.ids":
        return _pci_names(data, devices)
    if name == "os-release":  # An image's build may add anything.
        return _lines(data, rb"(PRETTY_NAME|NAME|ID|ID_LIKE|VERSION_ID)=.*")
    if name == "ld.so.cache":  # The rest tells what else the machine is used for.
        return ldcache.reduced(data, *LIBRARIES)
    if name == "modules.alias":
        return _lines(data, _KEPT_ALIAS)
    if path == "/proc/meminfo":  # A GPU with no memory of its own has this much.
        return _lines(data, rb"MemTotal:.*")
    if path == "/proc/1/mountinfo":
        return _mounts(data, driver_root)
    if name == "config":
        data = data[:_PCI_CONFIG_BYTES]
    return data if _KEPT_FILE.fullmatch(path) and len(data) <= _MAX_FILE_BYTES else None


def _lines(data: bytes, pattern: bytes) -> bytes:
    return b"".join(line + b"\n" for line in data.splitlines() if re.fullmatch(pattern, line))


def _pci_names(data: bytes, devices: Collection[str]) -> bytes:
    """Keep the lines of pci.ids that name these devices and their vendors."""
    kept, vendor = [], b""
    for line in data.splitlines(keepends=True):
        if re.match(rb"[0-9a-f]{4}  ", line):
            vendor = line
        elif line[:1] == b"\t" and line[1:5].decode(errors="replace") in devices:
            kept += [vendor, line]
            vendor = b""
    return b"".join(kept)


def _mounts(data: bytes, driver_root: str) -> bytes:
    """Keep that the driver's root is mounted, and neither from where nor how."""
    rows = (line.split(b" ") for line in data.splitlines())
    return b"".join(
        b" ".join([*row[:3], b"/", row[4], b"rw - none none rw\n"])
        for row in rows
        if row[4:5] == [driver_root.encode()]
    )


def kernel_log(messages: Iterable[tuple[int, str]], gpus: Collection[str]) -> list[tuple[int, str]]:
    """Keep the latest of what the GPUs' drivers said, and what others said of those addresses."""
    return [
        (number, line)
        for number, line in messages
        if _KEPT_LOG_LINE.match(line) or line.partition(" ")[2].partition(": ")[0] in gpus
    ][-_MAX_LOG_LINES:]


def agent_state(value: Any) -> Any:
    """Remove pods, claims, and the commands and output of the administrator's own checks."""
    if isinstance(value, dict):
        return {
            key: "" if key == "fingerprint" else agent_state(item)
            for key, item in value.items()
            if key not in _DROPPED_KEYS
        }
    if isinstance(value, list):
        return [agent_state(item) for item in value]
    if isinstance(value, str):
        value = re.sub(r"(?s)\b(check [^\s:]+): .*", r"\1: (removed)", value)
        value = re.sub(r" \(held by [^)]*\)?", "", value)
        return re.sub(r"\bpod [-a-z0-9]+/[-.a-z0-9]+", "pod (removed)", value)
    return value
