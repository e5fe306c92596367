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
    """Run a program to its end and return its output. Raise LabError with its error output."""
    arguments = [str(argument) for argument in argv]
    try:
        process = subprocess.run(
            arguments, env=env, cwd=cwd, input=input or "", capture_output=True, text=True
        )
    except OSError as error:
        raise LabError(f"cannot run {arguments[0]}: {error.strerror}") from error
    if process.returncode:
        command = shlex.join([Path(arguments[0]).name, *arguments[1:]])
        output = process.stderr.strip() or process.stdout.strip()
        raise LabError(f"`{command}` ended with status {process.returncode}:\n{output}")
    return process.stdout
