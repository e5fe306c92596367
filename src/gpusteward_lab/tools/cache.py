"""Folders that are built once and then only read.

A folder counts only once its stamp is written, so an interrupted build is simply done again, and
a lock makes a second lab wait for the first one's build. Builds happen in place, because conda
packages cannot be moved after they are installed.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpusteward_lab.errors import LabError

Report = Callable[[str], None]

_STAMP = ".complete"


def default_root() -> Path:
    if configured := os.environ.get("GPUSTEWARD_CACHE"):
        return Path(configured).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "gpusteward"


def digest(*inputs: object) -> str:
    """Return a short key for a cached folder's inputs."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Cache:
    """The folder that holds all cached folders, and where to report progress."""

    root: Path
    report: Report

    def has(self, name: str, key: str) -> bool:
        return (self.root / f"{name}-{key}" / _STAMP).exists()

    def folder(self, name: str, key: str, build: Callable[[Path], None]) -> Path:
        """Return the folder for these inputs, first calling `build` on it if it is not there."""
        folder = self.root / f"{name}-{key}"
        if not self.has(name, key):
            try:
                self._build(name, folder, build)
            except OSError as error:
                raise LabError(
                    f"cannot build {folder}: {error}. GPUSTEWARD_CACHE chooses another place."
                ) from error
        with contextlib.suppress(OSError):  # a cache may be read-only
            os.utime(folder / _STAMP)
        return folder

    def prune(self, name: str, unused_for: float) -> None:
        """Remove the folders of this name that nobody asked for in so many seconds."""
        for stamp in self.root.glob(f"{name}-*/{_STAMP}"):
            with contextlib.suppress(OSError):
                if time.time() - stamp.stat().st_mtime > unused_for:
                    stamp.unlink()
                    shutil.rmtree(stamp.parent)

    def _build(self, name: str, folder: Path, build: Callable[[Path], None]) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / f".{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.report(f"Waiting for another lab to finish preparing {name}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / _STAMP).exists():
                return
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / _STAMP).touch()
