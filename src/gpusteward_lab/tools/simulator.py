"""Compiles the simulated hardware's libraries and programs."""

from pathlib import Path

from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware import shims
from gpusteward_lab.tools import conda, pins
from gpusteward_lab.tools.cache import Cache, digest


def _target() -> str:
    return f"{pins.architecture().machine}-conda-linux-gnu"


def sysroot(cache: Cache) -> Path:
    """Return the C library that the simulator is linked against, and that the images carry."""
    return conda.environment(cache, "compiler") / _target() / "sysroot"


def gcc(cache: Cache) -> Path:
    return conda.environment(cache, "compiler") / "bin" / f"{_target()}-gcc"


def compiled(cache: Cache) -> Path:
    """Return the folder with the preloaded library, the vendors' libraries and `vectoradd`."""
    compiler = conda.environment(cache, "compiler")

    def build(folder: Path) -> None:
        cache.report("Compiling the simulated drivers")
        try:
            shims.build([str(gcc(cache))], folder)
        except shims.BuildError as error:
            raise LabError(str(error)) from error

    return cache.folder("simulator", digest(shims.fingerprint(), compiler.name), build)
