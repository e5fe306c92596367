"""Finds the repository's files that the lab needs: in the checkout, or else in the wheel."""

from pathlib import Path

from gpusteward_lab.errors import LabError

_HERE = Path(__file__).resolve().parent
_BUNDLED = _HERE / "bundled"  # pyproject.toml says what goes there


def find(relative: str) -> Path:
    """Return the file or folder at this path from the repository's root."""
    path = (_BUNDLED if _BUNDLED.is_dir() else _HERE.parents[1]) / relative
    if not path.exists():
        raise LabError(f"this installation lacks {path}: install gpusteward again")
    return path
