"""The journal of attempts to write to the hardware, which outlasts reboots."""

from pathlib import Path

import msgspec


class Write(msgspec.Struct, frozen=True):
    """One attempt to change the hardware, whether or not it succeeded."""

    path: str  # of an attribute, without links; or a program's name
    data: str


class Journal:
    """The writes so far, kept also in `file` if one is given."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        lines = file.read_bytes().splitlines() if file and file.exists() else []
        self.writes = [msgspec.json.decode(line, type=Write) for line in lines]

    def record(self, write: Write) -> None:
        self.writes.append(write)
        if self._file:
            with self._file.open("ab") as stream:
                stream.write(msgspec.json.encode(write) + b"\n")
