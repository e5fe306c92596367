"""The two releases of containerd that full nodes run."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpusteward_lab.errors import LabError
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import debian
from gpusteward_lab.tools.cache import Cache


@dataclass(frozen=True)
class Containerd:
    """One release of containerd, unpacked."""

    programs: Path
    major: int  # as the program reports it, since apt may have fetched another than the pinned one


def newest(cache: Cache) -> Containerd:
    """Return containerd 2, or the older one where this machine cannot fetch or run that.

    Debian's testing suite drops a pinned file at its next upload. The successor can be checked
    only with apt and a recent keyring, and may need a newer C library than this machine's.
    """
    try:
        return _fetch(cache, "containerd-2")
    except LabError as error:
        cache.report(f"Using an older containerd, since containerd 2 is not available: {error}")
        return _fetch(cache, "containerd")


def version_1(cache: Cache) -> Containerd:
    """Return containerd 1.7. Raise LabError if the machine can fetch only a newer one."""
    containerd = _fetch(cache, "containerd")
    if containerd.major != 1:
        raise LabError(
            f"this machine's apt has containerd {containerd.major}, not 1.7: "
            f"set {debian.MIRROR_VARIABLE} to the address of any Debian mirror, "
            f"and remove {containerd.programs}"
        )
    return containerd


def _fetch(cache: Cache, name: str) -> Containerd:
    programs = debian.programs(cache, name)
    printed = run([programs / "containerd", "--version"])
    if not (version := re.search(r" v?(\d+)\.\d", printed)):
        raise LabError(f"{programs}/containerd does not tell its version: {printed.strip()!r}")
    return Containerd(programs, int(version[1]))
