"""Reads the API server's audit log for what gpusteward's own accounts write."""

from pathlib import Path
from typing import NamedTuple

import msgspec

_READS = ("get", "list", "watch")


class ApiWrite(NamedTuple):
    """One request that creates, changes or deletes an object."""

    time: str  # when the request arrived
    pod: str
    verb: str
    resource: str  # with its subresource, as pods/eviction
    name: str
    accepted: bool

    def __str__(self) -> str:
        return f"{self.verb} {self.resource} {self.name} by {self.pod}"


class LineReader:
    """Follows a file that another process appends lines to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[bytes]:
        """Return the lines that have been completed since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        return lines


class AuditLog:
    """Follows the audit log, which has only the requests of gpusteward's service accounts."""

    def __init__(self, path: Path) -> None:
        self._lines = LineReader(path)

    def read_new(self) -> list[ApiWrite]:
        """Return the writes that have been logged since the last call."""
        writes = []
        for line in self._lines.read_new():
            try:
                event = msgspec.json.decode(line)
            except msgspec.DecodeError:  # The server was killed in mid-line.
                continue
            if event["verb"] not in _READS:
                target, extra = event["objectRef"], event["user"].get("extra", {})
                resource = "/".join(filter(None, map(target.get, ("resource", "subresource"))))
                [pod] = extra.get("authentication.kubernetes.io/pod-name", [""])
                time, code = event["requestReceivedTimestamp"], event["responseStatus"]["code"]
                writes.append(
                    ApiWrite(time, pod, event["verb"], resource, target.get("name", ""), code < 300)
                )
        return writes
