"""The task that runs one of the host's programs, confined as any task is."""

import subprocess

from gpusteward.host import sandbox
from gpusteward.host.tasks import Native, ProgramResult


def run_program(native: Native, request: list[str]) -> ProgramResult:
    """Run the command line `request`, and return its status and output."""
    completed = subprocess.run(
        request,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        preexec_fn=sandbox.die_with_parent,  # which is killed at the deadline
    )
    return ProgramResult(completed.returncode, completed.stdout, native.isolated)
