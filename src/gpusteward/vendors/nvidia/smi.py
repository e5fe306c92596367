"""Reads and changes a GPU's settings with nvidia-smi, whose exit status hides a refusal.

It takes "Not Supported" for a warning, and then ends with "All done." and status 0. After other
failures its last line is a stock phrase. So the cause is taken from all that it prints.
"""

import re

from gpusteward.host.base import HostError, ProgramFailedError
from gpusteward.vendors.nvidia import userspace
from gpusteward.vendors.types import HostContext

_REFUSAL = re.compile(r"^Unable to |^Treating as warning|is not supported|could not be reset", re.M)
_BOILERPLATE = (
    "All done.",
    "Treating as warning",
    "Terminating early",
    "Warning: persistence mode is disabled",
)


class RefusedError(HostError):
    """nvidia-smi has run, and has not made the change."""


async def run(context: HostContext, address: str, *arguments: str) -> str:
    """Run nvidia-smi on one GPU, and return its output. Raises HostError."""
    return await userspace.run(context, "nvidia-smi", "-i", address, *arguments)


async def change(context: HostContext, address: str, *arguments: str) -> str:
    """Ask for a change, and return what nvidia-smi says of it. The caller checks the result.

    Raises RefusedError if it refuses, whatever its exit status, and HostError if it cannot run.
    """
    failed = f"`nvidia-smi -i {address} {' '.join(arguments)}` failed"
    try:
        output = await run(context, address, *arguments)
    except ProgramFailedError as error:
        cause = _without_boilerplate(error.output)
        raise RefusedError(f"{failed}: {cause}" if cause else str(error)) from error
    if _REFUSAL.search(output):
        raise RefusedError(f"{failed}: {_without_boilerplate(output)}")
    return _without_boilerplate(output)


async def compute_mode(context: HostContext, address: str) -> str:
    return await _query(context, address, "compute_mode")


async def set_compute_mode(context: HostContext, address: str, mode: str) -> None:
    await _set(context, address, "compute_mode", mode, "-c", mode)


async def persistence_mode(context: HostContext, address: str) -> bool:
    return await _query(context, address, "persistence_mode") == "ENABLED"


async def set_persistence(context: HostContext, address: str, *, on: bool) -> None:
    wanted = "ENABLED" if on else "DISABLED"
    await _set(context, address, "persistence_mode", wanted, "-pm", f"{on:d}")


async def disable_persistence(context: HostContext, address: str) -> str:
    """Make nvidia-persistenced close a GPU. Return the error, which matters only if it runs."""
    try:
        await set_persistence(context, address, on=False)
    except HostError as error:
        return str(error)
    return ""


async def _set(
    context: HostContext, address: str, field: str, wanted: str, *arguments: str
) -> None:
    """Change a setting, and read it back."""
    output = await change(context, address, *arguments)
    if (actual := await _query(context, address, field)) != wanted:
        setting = field.replace("_", " ")
        raise RefusedError(f"its {setting} is {actual}, not {wanted}; nvidia-smi said: {output}")


async def _query(context: HostContext, address: str, field: str) -> str:
    output = await run(context, address, f"--query-gpu={field}", "--format=csv,noheader")
    return _without_boilerplate(output).upper()


def _without_boilerplate(output: str) -> str:
    lines = (line.strip() for line in output.splitlines())
    return " ".join(line for line in lines if line and not line.startswith(_BOILERPLATE))
