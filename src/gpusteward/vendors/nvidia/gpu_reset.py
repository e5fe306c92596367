"""Resets GPUs. Only root may, and tasks have no privileges, so nvidia-smi does it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Mapping, Sequence

import msgspec

from gpusteward.host import pci, records
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.vendors.nvidia import handover, smi
from gpusteward.vendors.nvidia.nvml import SWITCH, NvmlGpu
from gpusteward.vendors.types import HostContext

IN_USE = re.compile(r"in use|being used", re.IGNORECASE)
_NEEDS_PEERS = "do not meet the reset criterion"
_ALONE_FROM = 8  # Ampere's compute capability


class InUseError(HostError):
    """Something has the GPU open."""


class NeedsPeersError(HostError):
    """The GPU cannot be reset alone just now."""


@contextlib.asynccontextmanager
async def persistence_suspended(
    context: HostContext, functions: Sequence[pci.Function]
) -> AsyncIterator[None]:
    """End persistence, which keeps a GPU open. Afterwards restore it, whatever happened.

    It is recorded on the host first, for the next agent if this one dies meanwhile.
    """
    for function in functions:
        if _recorded_persistence(context, function) is None:
            legacy = await handover.has_legacy_persistence(context, function.address)
            records.write(context.host, _record(function), msgspec.json.encode(legacy))

    async def restore() -> None:
        for function in functions:
            await restore_persistence(context, function)

    try:
        for function in functions:
            await handover.end_persistence(context, function.address)
        yield
    finally:
        await asyncio.shield(restore())


async def restore_persistence(context: HostContext, function: pci.Function) -> None:
    """Undo `persistence_suspended` for a GPU, if that is still to be done. It is tried once."""
    if (legacy := _recorded_persistence(context, function)) is None:
        return
    with contextlib.suppress(HostError):  # the next survey tells if nodes are missing
        await handover.adopt(context, function, persistent=legacy)
    records.write(context.host, _record(function), b"")


def _recorded_persistence(context: HostContext, function: pci.Function) -> bool | None:
    """Return whether persistence mode was on with no daemon; None if there is no record."""
    return records.read(context.host, _record(function), bool)


def _record(function: pci.Function) -> str:
    return f"/run/gpusteward/reset-persistence-{function.address}.json"


def check_possible(functions: Sequence[pci.Function]) -> None:
    for function in functions:
        who = "it" if function is functions[0] else f"its NVLink peer {function.address}"
        if not function.reachable:
            raise RebootNeededError(f"{who} is off the PCI bus, where no reset reaches it")
        if function.console:
            raise RebootNeededError(f"{who} has the console, so it is never reset")


async def trigger(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Reset these GPUs together, inside `persistence_suspended`."""
    check_possible(functions)
    try:
        await smi.change(context, ",".join(each.address for each in functions), "-r")
    except smi.RefusedError as error:
        if _NEEDS_PEERS in str(error):  # They have not been emptied, so they are not added.
            hint = "Ampere GPUs on NVSwitches are reset singly only while Fabric Manager runs"
            raise NeedsPeersError(f"{hint}: {error}") from error
        if IN_USE.search(str(error)):
            raise InUseError(str(error)) from error
        raise


def companions(address: str, gpus: Mapping[str, NvmlGpu]) -> tuple[str, ...]:
    """No I/O. Before Ampere, all the GPUs that NVLink joins are reset in one command.

    The GPU that needs it may not answer, so its peers' links count as its own.
    """

    def names(a: str, b: str) -> bool:
        own, other = gpus[a], gpus[b]
        switched = SWITCH in own.links and (SWITCH in other.links or other.capability is None)
        old = own.capability is not None and own.capability[0] < _ALONE_FROM
        return old and (b in own.links or switched)

    group = [address] if address in gpus else []
    for member in group:  # which grows meanwhile
        group += [e for e in gpus if e not in group and (names(member, e) or names(e, member))]
    return tuple(sorted(group[1:]))
