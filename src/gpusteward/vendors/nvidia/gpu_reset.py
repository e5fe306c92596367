"""Resets GPUs with nvidia-smi, for a repair or a change of MIG mode.

Only root may reset a GPU, and tasks have no privileges, so NVML cannot be used.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence

import msgspec

from gpusteward.host import pci, state_files
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.vendors.nvidia import driver_lifecycle, smi, userspace
from gpusteward.vendors.nvidia.nvml import SWITCH, NvmlGpu
from gpusteward.vendors.types import HostContext

IN_USE = re.compile(r"in use|being used", re.IGNORECASE)
_NEEDS_PEERS = "do not meet the reset criterion"
_AMPERE = 8  # its compute capability


class InUseError(HostError):
    """Something has the GPU open."""


class NeedsPeersError(HostError):
    """The GPU cannot be reset alone just now."""


def peers_reset_with(address: str, gpus: Mapping[str, NvmlGpu]) -> tuple[str, ...]:
    """Return the other GPUs that must be reset in the same command as this GPU. No I/O.

    Before Ampere, those are all that NVLink joins to it. The GPU that needs the reset may not
    answer, so a link counts if either end reports it.
    """

    def reports_link(source: str, target: str) -> bool:
        gpu, peer = gpus[source], gpus[target]
        switched = SWITCH in gpu.links and (SWITCH in peer.links or peer.capability is None)
        before_ampere = gpu.capability is not None and gpu.capability[0] < _AMPERE
        return before_ampere and (target in gpu.links or switched)

    group = [address] if address in gpus else []
    for member in group:  # which grows meanwhile
        group += [
            other
            for other in gpus
            if other not in group and (reports_link(member, other) or reports_link(other, member))
        ]
    return tuple(sorted(group[1:]))


def check_possible(functions: Sequence[pci.Function]) -> None:
    """Raise RebootNeededError if the first GPU, or one of its peers, must not be reset."""
    for function in functions:
        subject = "it" if function is functions[0] else f"its NVLink peer {function.address}"
        if not function.reachable:
            raise RebootNeededError(f"{subject} is off the PCI bus, where no reset reaches it")
        if function.console:
            raise RebootNeededError(f"{subject} has the console, so it is never reset")


async def trigger(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Reset these GPUs together. Call it inside `persistence_suspended`."""
    check_possible(functions)
    try:
        await smi.change(context, ",".join(function.address for function in functions), "-r")
    except smi.RefusedError as error:
        if _NEEDS_PEERS in str(error):  # The peers have not been drained, so they are not added.
            hint = "Ampere GPUs on NVSwitches are reset singly only while Fabric Manager runs"
            raise NeedsPeersError(f"{hint}: {error}") from error
        if IN_USE.search(str(error)):
            raise InUseError(str(error)) from error
        raise


@contextlib.asynccontextmanager
async def persistence_suspended(
    context: HostContext, functions: Sequence[pci.Function]
) -> AsyncIterator[None]:
    """Turn off persistence mode, which keeps a GPU open, and restore it whatever happens.

    The mode is recorded on the host first, for the next agent if this agent dies meanwhile.
    """
    for function in functions:
        if state_files.read(context.host, _record_path(function), bool) is None:
            legacy = await _has_legacy_persistence(context, function.address)
            state_files.write(context.host, _record_path(function), msgspec.json.encode(legacy))

    async def restore() -> None:
        for function in functions:
            await restore_persistence(context, function)

    try:
        for function in functions:
            await smi.disable_persistence(context, function.address)
        yield
    finally:
        await asyncio.shield(restore())


async def restore_persistence(context: HostContext, function: pci.Function) -> None:
    """Undo `persistence_suspended` for a GPU, if that is still to be done. It is tried once."""
    if (legacy := state_files.read(context.host, _record_path(function), bool)) is None:
        return
    with contextlib.suppress(HostError):  # the next discovery reports nodes that are missing
        await driver_lifecycle.adopt(context, function, persistent=legacy)
    state_files.write(context.host, _record_path(function), b"")


async def _has_legacy_persistence(context: HostContext, address: str) -> bool:
    """Whether persistence mode is on with no daemon, as `nvidia-smi -pm 1` at boot leaves it."""
    if userspace.persistence_daemon_runs(context.host, userspace.find_driver(context)):
        return False
    try:
        return await smi.persistence_mode(context, address)
    except HostError:
        return False


def _record_path(function: pci.Function) -> str:
    """Return the file that holds `_has_legacy_persistence` while persistence is suspended."""
    return f"/run/gpusteward/reset-persistence-{function.address}.json"
