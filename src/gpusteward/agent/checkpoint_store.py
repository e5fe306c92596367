"""Keeps the agent's state in two files, so that losing either of them loses nothing."""

import logging
from pathlib import Path

from gpusteward.agent import checkpoint
from gpusteward.agent.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class CheckpointStore:
    """The backup is read only if state.json is lost: earlier releases write state.json alone."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self._backup = folder / "state.backup.json"
        self._saved = Checkpoint()
        self._versions: list[tuple[int, int, int]] = []  # of the files, when both held `_saved`

    def load(self) -> tuple[Checkpoint, str]:
        """Return the state and a warning."""
        is_newer_format = checkpoint.has_other_format(self.path)
        state, warning = checkpoint.load(self.path)
        backup, _ = checkpoint.load(self._backup)
        if state != Checkpoint() or backup == Checkpoint() or is_newer_format:
            if state == backup:
                self._saved, self._versions = state, self._stat()
            return state, warning and f"{warning}; every GPU is proven afresh"
        log.warning("%s is lost, so %s is used", self.path, self._backup)
        return backup, warning and f"{warning}; its backup was used, and nothing is lost"

    def is_saved(self, state: Checkpoint) -> bool:
        """Whether both files hold this state, and nobody has removed or damaged one since."""
        return state == self._saved and len(self._versions) == 2 and self._stat() == self._versions

    def save(self, state: Checkpoint) -> None:
        """Write one file, and the other once that is on disk. It blocks, and raises OSError."""
        self._versions = []
        checkpoint.save(self.path, state)
        checkpoint.save(self._backup, state)
        self._saved, self._versions = state, self._stat()

    def _stat(self) -> list[tuple[int, int, int]]:
        try:
            files = [path.stat() for path in (self.path, self._backup)]
        except OSError:
            return []
        return [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files]
