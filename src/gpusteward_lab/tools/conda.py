"""Environments from conda-forge, with no conda installed."""

import os
import subprocess
import sys
from pathlib import Path

from gpusteward_lab.errors import LabError
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.cache import Cache, digest


def environment(cache: Cache, name: str) -> Path:
    """Return the prefix of one of `pins.environments`, fetching it on first use."""
    subdir = pins.architecture().conda
    pinned = pins.load().conda.get(subdir, {}).get(name)

    def install(prefix: Path) -> None:
        if pinned:
            note = f"{sum(package.size for package in pinned) / 1e6:.0f} MB"
        else:
            note = f"newest matching builds, since none are pinned for {subdir}"
        cache.report(f"Fetching {name} from conda-forge ({note})")
        process = subprocess.run(
            [sys.executable, "-Pm", "gpusteward_lab.tools.conda_install", name, prefix],
            env=os.environ | {"RATTLER_CACHE_DIR": str(cache.root / "conda-index")},
            stdout=subprocess.PIPE,
            text=True,
        )
        if process.returncode:
            raise LabError(f"cannot fetch {name} from conda-forge: {process.stdout.strip()}")

    # The path is part of the key because installing writes it into the files.
    key = digest(pinned or pins.environments(subdir)[name], str(cache.root))
    return cache.folder(name, key, install)
