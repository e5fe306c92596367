"""Follows the API server's record of what gpusteward's own accounts write."""

from pathlib import Path
from typing import NamedTuple

import msgspec

_READS = ("get", "list", "watch")


class ApiWrite(NamedTuple):
    time: str  # when the request arrived
    pod: str
    verb: str
    resource: str  # with its subresource, as pods/eviction
    name: str
    accepted: bool

    def __str__(self) -> str:
        return f"{self.verb} {self.resource} {self.name} by {self.pod}"


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def news(self) -> list[ApiWrite]:
        lines, self._offset = finished_lines(self._path, self._offset)
        found = []
        for line in lines:
            try:
                event = msgspec.json.decode(line)
            except msgspec.DecodeError:  # The server was killed in mid-line.
                continue
            if event["verb"] not in _READS:
                target, extra = event["objectRef"], event["user"].get("extra", {})
                resource = "/".join(filter(None, map(target.get, ("resource", "subresource"))))
                [pod] = extra.get("authentication.kubernetes.io/pod-name", [""])
                time, code = event["requestReceivedTimestamp"], event["responseStatus"]["code"]
                found.append(
                    ApiWrite(time, pod, event["verb"], resource, target.get("name", ""), code < 300)
                )
        return found


def finished_lines(path: Path, offset: int) -> tuple[list[bytes], int]:
    """Return the lines from an offset on, and where the next one begins."""
    with path.open("rb") as file:
        file.seek(offset)
        *lines, unfinished = file.read().split(b"\n")
        return lines, file.tell() - len(unfinished)
