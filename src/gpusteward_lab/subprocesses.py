"""Runs a program, and reports its failure as a LabError."""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpusteward_lab.errors import LabError


def run(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    input: str | None = None,
) -> str:
    """Run a program to its end and return its output, or raise with what it complained about."""
    words = [str(word) for word in argv]
    try:
        done = subprocess.run(
            words, env=env, cwd=cwd, input=input or "", capture_output=True, text=True
        )
    except OSError as error:
        raise LabError(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode:
        command = shlex.join([Path(words[0]).name, *words[1:]])
        complaint = done.stderr.strip() or done.stdout.strip()
        raise LabError(f"`{command}` ended with status {done.returncode}:\n{complaint}")
    return done.stdout
