"""Changes a GPU's settings with nvidia-smi, whose exit status does not tell whether it did.

It takes "Not Supported" for a warning, and then ends with "All done." and status 0. After other
failures its last line is a stock phrase. So the cause is taken from all that it prints.
"""

import re

from gpusteward.host.base import HostError, ProgramFailedError
from gpusteward.vendors.nvidia import userspace
from gpusteward.vendors.types import HostContext

_REFUSAL = re.compile(r"^Unable to |^Treating as warning|is not supported|could not be reset", re.M)
_NO_CAUSE = (
    "All done.",
    "Treating as warning",
    "Terminating early",
    "Warning: persistence mode is disabled",
)


class RefusedError(HostError):
    """nvidia-smi has run, and has not made the change."""


async def change(context: HostContext, address: str, *words: str) -> str:
    """Ask for a change, and return what nvidia-smi says of it. The caller checks the result.

    Raises RefusedError if it refuses, whatever its exit status, and HostError if it cannot run.
    """
    refused = f"`nvidia-smi -i {address} {' '.join(words)}` failed"
    try:
        output = await userspace.smi(context, address, *words)
    except ProgramFailedError as error:
        cause = _without_stock_lines(error.output)
        raise RefusedError(f"{refused}: {cause}" if cause else str(error)) from error
    if _REFUSAL.search(output):
        raise RefusedError(f"{refused}: {_without_stock_lines(output)}")
    return _without_stock_lines(output)


async def compute_mode(context: HostContext, address: str) -> str:
    return await _query(context, address, "compute_mode")


async def set_compute_mode(context: HostContext, address: str, mode: str) -> None:
    await _set(context, address, "compute_mode", mode, "-c", mode)


async def persistence(context: HostContext, address: str) -> bool:
    return await _query(context, address, "persistence_mode") == "ENABLED"


async def set_persistence(context: HostContext, address: str, *, on: bool) -> None:
    await _set(
        context, address, "persistence_mode", "ENABLED" if on else "DISABLED", "-pm", f"{on:d}"
    )


async def _set(context: HostContext, address: str, field: str, wanted: str, *words: str) -> None:
    said = await change(context, address, *words)
    if (actual := await _query(context, address, field)) != wanted:
        setting = field.replace("_", " ")
        raise RefusedError(f"its {setting} is {actual}, not {wanted}; nvidia-smi said: {said}")


async def _query(context: HostContext, address: str, field: str) -> str:
    output = await userspace.smi(context, address, f"--query-gpu={field}", "--format=csv,noheader")
    return _without_stock_lines(output).upper()


def _without_stock_lines(output: str) -> str:
    lines = (line.strip() for line in output.splitlines())
    return " ".join(line for line in lines if line and not line.startswith(_NO_CAUSE))
