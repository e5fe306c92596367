"""A user's own build of the operator's image, which the lab runs in place of its own."""

import tarfile
from pathlib import Path

from gpusteward_lab.errors import UsageError
from gpusteward_lab.workloads import REPOSITORY

TAG = "given"
NAME = f"{REPOSITORY}/gpusteward:{TAG}"

_HINT = "make one with `buildah push IMAGE oci-archive:FILE` or `docker save -o FILE IMAGE`"


def check(archive: Path, why_light: str | None) -> None:
    """Raise UsageError unless the archive holds an image and the lab has full nodes."""
    try:
        with tarfile.open(archive, "r:") as files:
            names = {Path(name) for name in files.getnames()}
    except OSError as error:
        raise UsageError(f"cannot read {archive}: {error.strerror}; {_HINT}") from error
    except tarfile.TarError as error:
        raise UsageError(f"{archive} is not a whole, uncompressed tar file: {_HINT}") from error
    if not names & {Path("index.json"), Path("manifest.json")}:
        raise UsageError(f"{archive} holds no image: {_HINT}")
    if why_light:
        raise UsageError(f"only full nodes can run an image, and {why_light}")
