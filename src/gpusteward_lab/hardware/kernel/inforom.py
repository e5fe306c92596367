"""The InfoROM of NVIDIA's boards, in which a setting outlasts a reboot."""

from pathlib import Path

import msgspec


class Inforom:
    """The InfoROMs of all a machine's GPUs, kept also in `file` if one is given."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        saved = file.read_bytes() if file and file.exists() else b"{}"
        self.mig_modes = msgspec.json.decode(saved, type=dict[str, bool])  # by the GPU's UUID

    def store_mig_mode(self, uuid: str, *, on: bool) -> None:
        self.mig_modes[uuid] = on
        if self._file:
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self.mig_modes))
            draft.replace(self._file)
