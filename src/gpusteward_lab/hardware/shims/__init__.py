"""Builds the C programs and libraries of a full node. They hold no hardware logic."""

import hashlib
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpusteward_lab.hardware.abi.registry import LIBRARIES

PRELOAD = "libgpusim.so"
_SOURCES = Path(__file__).parent
VECTORADD_PTX = _SOURCES / "vectoradd.ptx"
_FLAGS = ("-O2", "-Wall", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-fPIC", "-fvisibility=hidden")
_LINK_FLAGS = ("-s", "-Wl,--as-needed", "-ldl", "-lpthread")


class BuildError(Exception):
    """The compiler refused; the message holds what it said."""


def fingerprint() -> str:
    """Return a name for a cache that changes whenever `build` would give something else."""
    sources = sorted(path for path in _SOURCES.iterdir() if path.is_file())
    texts = [path.read_text() for path in sources] + list(_generated().values())
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def build(cc: Sequence[str], out: Path) -> None:
    """Write the preload, the libraries (under their SONAMEs) and the programs into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in _generated().items():
            Path(scratch, name).write_text(text)

        def compile_to(name: str, *sources: Path | str) -> None:
            shared = ("-shared", f"-Wl,-soname,{name}") if name.startswith("lib") else ()
            paths = ("-I", _SOURCES, "-I", scratch, "-o", out / name, *sources)
            command = [*cc, *_FLAGS, *shared, *map(str, paths), *_LINK_FLAGS]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise BuildError(f"{cc[0]} could not build {name}:\n{result.stderr}")

        wire = _SOURCES / "wire.c"
        compile_to(PRELOAD, _SOURCES / "preload.c", wire)
        for soname in LIBRARIES:
            compile_to(soname, Path(scratch, f"{soname}.c"), _SOURCES / "library.c", wire)
        for program in ("nvidia-smi", "nvidia-cdi-hook", "vectoradd"):
            compile_to(program, _SOURCES / f"{program}.c")
        control = "nvidia-cuda-mps-control"
        compile_to(control, _SOURCES / f"{control}.c", _SOURCES / "library.c", wire)
        embedded = f"-DNVIDIA_SMI={json.dumps(str(out / 'nvidia-smi'))}"
        compile_to("host-program", _SOURCES / "host-program.c", embedded, "-static")


def _generated() -> dict[str, str]:
    """Return the C that is derived from other files, by file name."""
    files = {"vectoradd_ptx.h": f"#define PTX {json.dumps(VECTORADD_PTX.read_text())}\n"}
    for soname, library in LIBRARIES.items():
        lines = [f'FORWARD("{soname}", {s}, {library.failure(s):d})' for s in library.exports]
        files[f"{soname}.c"] = "\n".join(['#include "library.h"', *lines, ""])
    return files
