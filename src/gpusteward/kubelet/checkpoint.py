"""Reads the device manager's checkpoint, the only record of what init containers were given."""

from pathlib import Path

import msgspec

_FILE_NAME = "kubelet_internal_checkpoint"


class CheckpointEntry(msgspec.Struct, frozen=True):
    """One container's devices of one resource. It outlasts its pod until the next write."""

    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    by_numa_node: dict[str, list[str]] = msgspec.field(name="DeviceIDs")

    @property
    def device_ids(self) -> set[str]:
        return {device_id for ids in self.by_numa_node.values() for device_id in ids}


class _Data(msgspec.Struct):
    entries: list[CheckpointEntry] | None = msgspec.field(default=None, name="PodDeviceEntries")


class _File(msgspec.Struct):
    data: _Data = msgspec.field(name="Data")


class DeviceCheckpoint:
    """The kubelet's checkpoint file. It is parsed again only when the kubelet has written it."""

    def __init__(self, plugin_dir: Path) -> None:
        self._path = plugin_dir / _FILE_NAME
        self._version: tuple[int, int, int] | None = None
        self._entries: list[CheckpointEntry] = []

    def entries(self) -> list[CheckpointEntry]:
        """Return the file's entries; none if it is missing, or has a format that is not known."""
        try:
            file = self._path.stat()
            if (version := (file.st_ino, file.st_mtime_ns, file.st_size)) != self._version:
                data = msgspec.json.decode(self._path.read_bytes(), type=_File).data
                self._version, self._entries = version, data.entries or []
        except (OSError, ValueError, msgspec.DecodeError):
            self._version, self._entries = None, []
        return self._entries
